"""Refuses an output folder in which a run would destroy something, or meet another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from support.atomic import files_of_run, move_finished_run_up
from support.errors import UserError
from support.lm.hub import full_name
from support.run.run_file import run_in

# What a run may write. Found in a folder, and not listed in its run.json, they are someone else's.
_OUR_NAMES = (
    "config.json generation_config.json model*.safetensors* tokenizer*.json chat_template.jinja "
    "metrics.jsonl adapter/adapter_* adapter/README.md"
)


def check_output_dir(settings: Any, also_written: Sequence[str] = ()) -> None:
    folder = settings.output_dir
    if settings.model and str(folder.resolve()) == full_name(settings.model):
        raise UserError(f"{folder} holds the model to start from. Choose another --output-dir.")
    reward = getattr(settings, "reward", None)
    if reward and (folder / "config.json").is_file() and str(folder.resolve()) == full_name(reward):
        raise UserError(f"{folder} holds the reward model. Choose another --output-dir.")
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a folder for --output-dir.")
    move_finished_run_up(folder)  # in case its run was killed at the very last moment
    run_in(folder)  # refuses another program's run.json
    ours = {path.resolve() for path in files_of_run(folder)}
    if ours & {*settings.data, settings.val_data}:
        raise UserError(f"The data in {folder} would be replaced. Choose another --output-dir.")
    for pattern in (*_OUR_NAMES.split(), *also_written):
        for path in folder.glob(pattern):
            if path.resolve() not in ours:
                raise UserError(f"{path} would be overwritten. Choose another --output-dir.")


@contextmanager
def sole_use(folder: Path) -> Iterator[bool]:
    """Yields whether no other run is using the folder. The system frees a killed run's lock."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(OSError):  # Windows may refuse. A file that stays blocks nothing.
            Path(lock.lock_file).unlink()
        lock.release()
