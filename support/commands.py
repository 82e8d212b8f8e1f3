"""The installed `fine-tune-llm` command, and what a message should call each script.

A wheel holds the checkout's files, unchanged, in the folder fine_tune_llm. The command puts that
folder on the path of its own process and runs a script from it. So `utils`, `evaluate` and
`support` never become importable in any other program.

This file is imported under both names, and so imports nothing from the project.
"""

import argparse
import os
import runpy
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

PROGRAM = "fine-tune-llm"
SCRIPTS = {
    "data": ("data_loader.py", "see which tokens of a file would be learned"),
    "sft": ("sft_train.py", "teach a model to answer and stop"),
    "dpo": ("dpo_train.py", "teach it to prefer one reply to another"),
    "evaluate": ("evaluate.py", "compare the models in a report"),
    "generate": ("generate.py", "talk to a checkpoint"),
    "export": ("export.py", "write a model for llama.cpp and Ollama"),
    "reward": ("reward_train.py", "train a model that scores replies"),
    "grpo": ("grpo_train.py", "teach a model by the rewards of its own replies"),
    "rejection": ("rejection_train.py", "teach it by the best of its own replies"),
    "distill": ("distill_train.py", "teach it by a larger model, on unlabelled questions"),
    "pretrain": ("pretrain.py", "train a small GPT from nothing"),
    "compare": ("compare_runs.py", "overlay the validation loss of runs"),
    "scaling-laws": ("scaling_laws.py", "fit loss against size and tokens"),
}


def is_installed() -> bool:
    return "fine_tune_llm.support.commands" in sys.modules


def script(file: str) -> str:
    """sft_train.py in a checkout, and `fine-tune-llm sft` under the installed command."""
    names = {file: f"{PROGRAM} {name}" for name, (file, _) in SCRIPTS.items()}
    return names.get(Path(file).name, file) if is_installed() else file


def command(file: str, *arguments: object) -> str:
    """What to type to run a script, quoted for this system's shell."""
    start = script(file).split() if is_installed() else ["python", file]
    return shell_line(*start, *arguments)


def typed_path(path: str | Path) -> Path:
    """For such a command: short where it can be, and right from the working directory."""
    full, here = Path(path).resolve(), Path.cwd().resolve()
    return full.relative_to(here) if full.is_relative_to(here) else full


def shell_line(*arguments: object) -> str:
    words = list(map(str, arguments))
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Post-train a language model on a laptop's CPU.",
        epilog=f"{PROGRAM} COMMAND --help lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=version(PROGRAM))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, purpose) in SCRIPTS.items():
        commands.add_parser(name, help=purpose)
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command

    folder = Path(__file__).resolve().parent.parent
    sys.path.insert(0, str(folder))
    del sys.argv[1]
    runpy.run_path(str(folder / SCRIPTS[name][0]), run_name="__main__")
