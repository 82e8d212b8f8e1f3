"""What quickstart.py and the choice of device do on other machines, which are simulated."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import quickstart
from support.errors import UserError, is_out_of_memory
from support.lm.devices import choose_machine
from support.settings import MachineSettings


@pytest.fixture
def start(monkeypatch):
    """Runs quickstart.py as on that machine. Returns the commands that it would have run."""

    def on(python=(3, 12), build="linux-x86_64", macos="", processor="x86_64", words=()):
        commands = []
        pretended = SimpleNamespace(**vars(sys) | {"version_info": python})
        monkeypatch.setattr(quickstart, "sys", pretended)
        monkeypatch.setattr("sys.argv", ["quickstart.py", *words])
        monkeypatch.setattr("sysconfig.get_platform", lambda: build)
        monkeypatch.setattr("platform.mac_ver", lambda: (macos, "", ""))
        monkeypatch.setattr("platform.machine", lambda: processor)
        monkeypatch.setattr(quickstart, "VENV", Path())
        monkeypatch.setattr(quickstart, "PYTHON", Path("python"))
        monkeypatch.setattr(quickstart, "run", lambda _, *words, remedy: commands.append(words))
        quickstart.main()
        return commands

    return on


def test_it_installs_once_and_runs_the_four_steps_or_the_tests(start):
    venv, install, *steps = start()
    assert venv[:2] == ("-m", "venv")
    assert "torch==2.13.0" in install
    assert steps == [("data_loader.py",), ("sft_train.py",), ("dpo_train.py",), ("evaluate.py",)]
    Path("python").touch()
    [tests] = start(words=["test", "-k", "loss"])
    assert (tests[:2], tests[-2:]) == (("-m", "pytest"), ("-k", "loss"))


@pytest.mark.parametrize(
    ("machine", "pin"),
    [
        ({"python": (3, 15)}, "torch==2.15.0"),
        ({"macos": "13.6", "processor": "arm64"}, "torch==2.11.0"),
        ({"macos": "26.1", "processor": "arm64"}, "torch==2.13.0"),
        ({"build": "win-amd64"}, "torch==2.13.0"),
    ],
)
def test_it_takes_a_pytorch_that_has_a_wheel(start, machine, pin):
    assert [word for word in start(**machine)[1] if word.startswith("torch")] == [pin]


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"python": (3, 9)}, "Python 3.11 to 3.15"),
        ({"python": (3, 16)}, "Python 3.11 to 3.15"),
        ({"macos": "15.1"}, "Intel Macs"),
        ({"python": (3, 15), "macos": "13.6", "processor": "arm64"}, "3.11 to 3.14"),
        ({"build": "win-arm64"}, "64-bit x86 Python"),
        ({"build": "win32"}, "64-bit x86 Python"),
    ],
)
def test_it_says_what_is_supported_before_any_download(start, machine, message, capsys):
    with pytest.raises(SystemExit, match=message):
        start(**machine)
    assert "Installing" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("capability", "device"),
    [((6, 1), "cpu"), ((7, 0), "cpu"), ((8, 9), "cuda"), ((13, 0), "cuda")],
)
def test_a_gpu_that_pytorch_has_no_kernels_for_is_named(monkeypatch, capsys, capability, device):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_86", "compute_120"])
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "GTX")
    assert choose_machine(MachineSettings()).device.type == device
    if device == "cpu":
        assert "no kernels for the GTX" in capsys.readouterr().out
        with pytest.raises(UserError, match="no kernels"):
            choose_machine(MachineSettings(device="cuda"))


def test_a_cpu_only_pytorch_beside_a_gpu_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("shutil.which", lambda name: name == "nvidia-smi")
    choose_machine(MachineSettings(device="cpu"))
    assert not capsys.readouterr().out
    choose_machine(MachineSettings())
    assert "CPU-only" in capsys.readouterr().out


def test_mps_hands_back_its_cache_once_that_is_large(monkeypatch):
    from support.lm.models import _empty_mps_cache

    emptied = []
    for held in (3, 9):
        sizes = {"driver_allocated": held, "current_allocated": 2, "recommended_max": 8}
        for name, size in sizes.items():
            monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
        monkeypatch.setattr(torch.mps, "empty_cache", lambda held=held: emptied.append(held))
        _empty_mps_cache()
    assert emptied == [9]
    for message in ("MPS backend out of memory", "Invalid buffer size: 12.00 GB"):
        assert is_out_of_memory(RuntimeError(message))
