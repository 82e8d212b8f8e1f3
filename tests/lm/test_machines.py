"""What quickstart.py and the choice of device do on other machines, which are simulated."""

import os
import socket
import subprocess
import sys
import venv
import zipfile
from importlib.util import find_spec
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
        monkeypatch.setattr(quickstart, "_wants_cpu_build", lambda: False)  # it runs pip itself
        quickstart.main()
        return commands

    return on


def test_it_installs_once_and_runs_the_four_steps_or_the_tests(start):
    make, install, *steps = start()
    assert make[:2] == ("-m", "venv")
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


def publish(index, name, version, needs=""):
    """Puts a wheel that knows only its version into a folder that pip can read as an index."""
    wheel, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    Path(index, name).mkdir(parents=True)
    Path(index, name, "index.html").write_text(f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>')
    with zipfile.ZipFile(Path(index, name, wheel), "w") as files:
        files.writestr(f"{name}.py", f"print({version!r})")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files.writestr(f"{info}/METADATA", metadata + (needs and f"Requires-Dist: {needs}\n"))
        files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr(f"{info}/RECORD", "")


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """No GPU, an empty .venv with the real pip, and a folder in place of each index."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    Path("requirements.txt").write_text("torch==2.13.0\nrich==15.0.0\n")
    publish("cpu", "torch", "2.13.0+cpu", needs="sympy")
    publish("cpu", "sympy", "0.1")
    publish("pypi", "torch", "2.13.0", needs="sympy")
    publish("pypi", "sympy", "1.14")
    publish("pypi", "rich", "15.0.0")

    venv.create(".venv", symlinks=True)  # lending it our pip is far quicker than installing one
    [packages] = Path(".venv").glob("lib/*/site-packages")
    (packages / "pip").symlink_to(find_spec("pip").submodule_search_locations[0])
    Path(".venv/bin/pip").touch()
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)  # then pip reads no file
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    run, pypi = quickstart.run, ("--index-url", (tmp_path / "pypi").as_uri())
    monkeypatch.setattr(quickstart, "run", lambda *words, remedy: run(*words, *pypi, remedy=remedy))
    monkeypatch.setattr(quickstart, "CPU_INDEX", (tmp_path / "cpu").as_uri())
    monkeypatch.setattr(quickstart, "PROJECT", tmp_path)
    monkeypatch.setattr(quickstart, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(quickstart, "PYTHON", tmp_path / ".venv/bin/python")
    monkeypatch.setattr(quickstart, "NVIDIA_DEVICE", Path("nvidiactl"))
    monkeypatch.setenv("PATH", str(tmp_path))


def installed_versions():
    quickstart.install()
    command = [quickstart.PYTHON, "-I", "-c", "import torch, sympy, rich"]
    return subprocess.check_output(command, text=True).split()


@pytest.mark.usefixtures("linux")
def test_without_a_gpu_pytorch_and_nothing_else_comes_from_the_cpu_index(capsys):
    assert installed_versions() == ["2.13.0+cpu", "1.14", "15.0.0"]
    assert "failed" not in capsys.readouterr().out


@pytest.mark.usefixtures("linux")
def test_where_the_cpu_index_is_out_of_reach_it_says_so_and_takes_pypis_build(monkeypatch, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it does not listen, so it refuses every connection
        monkeypatch.setattr(quickstart, "CPU_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert installed_versions() == ["2.13.0", "1.14", "15.0.0"]
    assert "Taking PyPI's build" in capsys.readouterr().out


@pytest.mark.usefixtures("linux")
@pytest.mark.parametrize("sign", ["nvidia-smi", "nvidiactl"])
def test_beside_an_nvidia_gpu_the_cpu_build_is_not_taken(sign):
    Path(sign).touch(mode=0o755)
    assert not quickstart._wants_cpu_build()


@pytest.mark.usefixtures("linux")
@pytest.mark.parametrize(
    ("variable", "value", "is_a_source"),
    [
        ("PIP_INDEX_URL", "file:///mirror", True),
        ("PIP_EXTRA_INDEX_URL", "file:///mirror", True),
        ("PIP_FIND_LINKS", "wheels", True),
        ("PIP_NO_INDEX", "1", True),
        ("PIP_INDEX_URL", "", False),  # pip ignores an empty value
        ("PIP_TIMEOUT", "60", False),
    ],
)
def test_a_source_in_the_environment_is_obeyed(variable, value, is_a_source, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert quickstart._wants_cpu_build() != is_a_source


@pytest.mark.usefixtures("linux")
def test_a_source_in_pips_file_is_obeyed_even_if_the_file_silences_pip(monkeypatch):
    # This machine's own file is read as well, so ours empties any source that it may set.
    emptied = "index-url =\nextra-index-url =\nno-index =\nfind-links =\n"
    settings = f"[global]\nquiet = 1\n{emptied}[install]\n{emptied}"
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    Path("pip.conf").write_text(settings)
    assert quickstart._wants_cpu_build()
    Path("pip.conf").write_text(f"{settings}    wheels\n")  # the value of the last find-links
    assert not quickstart._wants_cpu_build()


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
