"""Set everything up and run the tutorial.

python quickstart.py         makes .venv, installs into it, and runs steps 1 to 4
python quickstart.py test    does the same set-up, then runs the tests
"""

import argparse
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parent
VENV = PROJECT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STEPS = ("data_loader.py", "sft_train.py", "dpo_train.py", "evaluate.py")
PYTEST = ("-m", "pytest", "-n", "logical", "--maxprocesses", "4", "--dist", "worksteal")
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--prefer-binary")
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
NVIDIA_DEVICE = Path("/dev/nvidiactl")


def run(python: object, *arguments: str, remedy: str) -> None:
    # Ctrl-C reaches the script too. Wait while it saves, where subprocess.run would kill it.
    earlier = signal.signal(signal.SIGINT, lambda *_: None)
    code = subprocess.run([str(python), *arguments], cwd=PROJECT, check=False).returncode
    signal.signal(signal.SIGINT, earlier)
    if code:
        sys.exit(remedy)


def _torch_for_this_machine() -> str:
    """The release of PyTorch to take where the tested one has no wheel, or else "".

    If there is none at all, it exits with what is supported.
    """
    python, build, macos = sys.version_info[:2], sysconfig.get_platform(), platform.mac_ver()[0]
    if not (3, 11) <= python <= (3, 15):
        sys.exit("This needs Python 3.11 to 3.15. Get one from python.org, and run this with it.")
    if build.startswith("win") and build != "win-amd64":
        sys.exit(
            "On Windows, PyPI has PyTorch only for 64-bit x86 Python. Install that one from "
            "python.org. Windows 11 on Arm runs it too, more slowly."
        )
    if macos and platform.machine() != "arm64":
        sys.exit(
            "PyTorch no longer supports Intel Macs. This needs Apple silicon, Windows or Linux. On "
            "Apple silicon, install a Python for arm64 from python.org, and run this with it."
        )
    if macos and int(macos.split(".")[0]) < 14:
        if python == (3, 15):
            sys.exit("Before macOS 14, PyTorch needs Python 3.11 to 3.14. Run this with one.")
        return "2.11.0"
    return "2.15.0" if python == (3, 15) else ""


def _wants_cpu_build() -> bool:
    """On Linux, PyPI's PyTorch brings several GB of CUDA, which only an NVIDIA GPU can use."""
    if sys.platform != "linux" or shutil.which("nvidia-smi") or NVIDIA_DEVICE.exists():
        return False
    # A source that the user chose is obeyed. pip lists its files' settings and the environment's.
    command = [str(PYTHON), "-m", "pip", "config", "list"]
    loud = os.environ | {"PIP_QUIET": "0"}  # a quiet pip lists nothing
    settings = subprocess.run(command, env=loud, capture_output=True, check=False).stdout
    source = rb"^(global|install|:env:)\.((extra-)?index-url|pypi-url|no-index|find-links)=(?!'')"
    return not re.search(source, settings, re.MULTILINE)


def _install_cpu_build(pin: str) -> None:
    """PyTorch alone. The install that follows keeps it, as 2.13.0+cpu satisfies ==2.13.0."""
    print(f"No NVIDIA GPU was found, so PyTorch's CPU build comes from {CPU_INDEX}.", flush=True)
    flags = ("--no-deps", "--retries", "2", "--index-url", CPU_INDEX)
    if subprocess.run([str(PYTHON), *PIP_INSTALL, *flags, pin], check=False).returncode:
        print("That failed. Taking PyPI's build, which works too but is several GB.", flush=True)


def install() -> None:
    wanted = (PROJECT / "requirements.txt").read_bytes()
    installed = VENV / "installed-requirements.txt"
    if PYTHON.exists() and installed.exists() and installed.read_bytes() == wanted:
        return
    pins = [line for line in wanted.decode().splitlines() if line and not line.startswith("#")]
    other = _torch_for_this_machine()  # no := here, so that any Python 3 can say what it needs
    if other:
        print(
            f"The tested PyTorch has no build for this system. Taking {other}, which is untested."
        )
        # The pinned PyYAML has no wheel for Python 3.15 either.
        loose = [pin.split("==")[0] if pin.startswith("PyYAML") else pin for pin in pins]
        pins = [f"torch=={other}" if pin.startswith("torch==") else pin for pin in loose]
    print("Installing into .venv. This takes a few minutes, the first time only.", flush=True)
    if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
        remedy = "Could not make .venv. On Debian or Ubuntu, install python3-venv and try again."
        run(sys.executable, "-m", "venv", str(VENV), remedy=remedy)
    if _wants_cpu_build():
        _install_cpu_build(next(pin for pin in pins if pin.startswith("torch==")))
    remedy = (
        "The installation failed, and pip's message is above. If .venv was made by another "
        "Python, delete it and try again."
    )
    if sys.platform == "win32":
        remedy += " Windows limits a path to 260 characters: try a short folder, such as C:\\llm."
    run(PYTHON, *PIP_INSTALL, *pins, remedy=remedy)
    installed.write_bytes(wanted)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="?", choices=["test"])
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER, help="passed on to pytest")
    arguments = parser.parse_args()
    install()
    if arguments.command == "test":
        run(PYTHON, *PYTEST, *arguments.pytest_arguments, remedy="The tests did not pass.")
        return
    start = time.monotonic()
    for number, script in enumerate(STEPS, start=1):
        print(f"\n=== Step {number} of {len(STEPS)}: python {script} ===\n", flush=True)
        run(PYTHON, script, remedy=f"{script} stopped. Its message is above.")
    activate = r".venv\Scripts\activate" if os.name == "nt" else "source .venv/bin/activate"
    print(f"\nThe four steps took {(time.monotonic() - start) / 60:.1f} minutes.")
    print(f"To run the scripts yourself, first run: {activate}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
