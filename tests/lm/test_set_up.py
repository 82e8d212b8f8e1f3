"""Only a script's first call changes anything for the whole process."""

from types import SimpleNamespace

from conftest import load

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
