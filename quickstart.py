"""Set everything up and run the tutorial.

python quickstart.py         makes .venv, installs into it, and runs steps 1 to 4
python quickstart.py test    does the same set-up, then runs the tests
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parent
VENV = PROJECT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STEPS = ("data_loader.py", "sft_train.py", "dpo_train.py", "evaluate.py")


def run(python: object, *arguments: str, remedy: str) -> None:
    # Ctrl-C reaches the script too. Wait while it saves, where subprocess.run would kill it.
    earlier = signal.signal(signal.SIGINT, lambda *_: None)
    code = subprocess.run([str(python), *arguments], cwd=PROJECT, check=False).returncode
    signal.signal(signal.SIGINT, earlier)
    if code:
        sys.exit(remedy)


def install() -> None:
    wanted = (PROJECT / "requirements.txt").read_bytes()
    installed = VENV / "installed-requirements.txt"
    if PYTHON.exists() and installed.exists() and installed.read_bytes() == wanted:
        return
    print("Installing into .venv. This takes a few minutes, the first time only.", flush=True)
    if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
        remedy = "Could not make .venv. On Debian or Ubuntu, install python3-venv and try again."
        run(sys.executable, "-m", "venv", str(VENV), remedy=remedy)
    remedy = "The installation failed. Check the connection and pip's message, then try again."
    run(PYTHON, "-m", "pip", "install", "--quiet", "-r", "requirements.txt", remedy=remedy)
    installed.write_bytes(wanted)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="?", choices=["test"])
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER, help="passed on to pytest")
    arguments = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may be the one that starts this file)
        sys.exit("This needs Python 3.11 or newer. Get it from python.org, and run this with it.")
    install()
    if arguments.command == "test":
        run(PYTHON, "-m", "pytest", *arguments.pytest_arguments, remedy="The tests did not pass.")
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
