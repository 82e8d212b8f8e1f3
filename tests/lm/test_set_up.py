"""Only a script's first call changes anything for the whole process."""

import runpy
from types import SimpleNamespace
from unittest.mock import patch

import torch
from conftest import load

from support.fast import allocator
from support.fast.allocator import release_freed_memory
from support.lm.devices import choose_machine, set_up_machine
from support.settings import MachineSettings


def test_only_setting_up_seeds_and_tunes_the_allocator(tiny, monkeypatch):
    calls = []
    glibc = SimpleNamespace(mallopt=lambda *_: calls.append("allocator"), malloc_trim=lambda _: 0)
    monkeypatch.setattr("support.fast.allocator._GLIBC", glibc)
    monkeypatch.setattr("torch.manual_seed", calls.append)
    choose_machine(MachineSettings(seed=5))
    load(tiny)
    assert not calls
    set_up_machine(MachineSettings(seed=5))
    assert calls == [5, "allocator", "allocator"]


def test_sampling_hands_memory_back_now_and_then_but_loading_always(monkeypatch):
    clock, released = SimpleNamespace(), []
    glibc = SimpleNamespace(malloc_trim=lambda _: released.append(clock.monotonic()))
    mocks = {"_GLIBC": glibc, "time": clock, "_released_at": -100, "_LEFT_ALONE": 0}
    for name, value in mocks.items():
        monkeypatch.setattr(f"support.fast.allocator.{name}", value)
    for now, gap in [(0, 20), (15, 20), (25, 20), (26, 0), (45, 20)]:
        clock.monotonic = lambda now=now: now
        release_freed_memory(unless_within=gap)
    assert released == [0, 25, 26]
    monkeypatch.setattr("support.fast.allocator._LEFT_ALONE", 1e15)
    release_freed_memory()
    assert len(released) == 3  # a small process keeps what it has


def test_setting_up_keeps_attention_away_from_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    set_up_machine(MachineSettings())
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_windows_starts_though_pythons_own_executable_cannot_be_opened():
    with patch("sys.platform", "win32"), patch("platform.libc_ver", side_effect=OSError):
        assert runpy.run_path(allocator.__file__)["_GLIBC"] is None
