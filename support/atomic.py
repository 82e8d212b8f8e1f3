"""Changes folders so that a kill, a power cut or a full disk never leaves half a checkpoint."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from support.errors import UserError, first_line, is_out_of_memory

DRAFT = ".in-progress"
FINISHED = ".finished"


def file_names(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def files_of_run(folder: Path) -> list[Path]:
    """What run.json lists: only what is really inside the folder, whatever the list says."""
    if not (folder / "run.json").is_file():
        return []
    listed = [*json.loads((folder / "run.json").read_bytes()).get("files", []), "run.json"]
    return [folder / name for name in file_names(folder) if name in listed]


def seal(draft: Path, final: Path) -> None:
    """Wait until the files are on the disk, then give the folder its name in one move."""
    for name in file_names(draft):
        with (draft / name).open("rb+") as file:
            os.fsync(file.fileno())
    draft.rename(final)


def move_finished_run_up(folder: Path) -> None:
    """Put a sealed run in the earlier one's place. If this is cut short, the next call goes on."""
    finished = folder / FINISHED
    if (finished / "run.json").is_file():
        listed = json.loads((finished / "run.json").read_bytes())["files"]
        for path in files_of_run(folder):
            if path.relative_to(folder).as_posix() not in [*listed, "run.json"]:
                path.unlink(missing_ok=True)
        for name in sorted(file_names(finished), key=lambda name: name == "run.json"):
            (folder / name).parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):  # another process has just moved it
                (finished / name).replace(folder / name)
    if finished.is_dir():
        for emptied in (finished / "adapter", finished, folder / "adapter"):
            with suppress(OSError):
                emptied.rmdir()


def discard(folder: Path) -> None:
    """Renamed first, so that half of it is never left under its own name."""
    draft = folder.with_name(DRAFT)
    shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(folder.rename(draft))


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """PyTorch and safetensors each report a full disk with an error type of their own."""
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"Could not save in {folder} ({first_line(error)}). What was saved there before is "
            "whole. Free some disk space, and run again with --resume."
        ) from None
