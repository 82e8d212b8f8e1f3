"""Changes folders so that a kill, a power cut or a full disk never leaves half a checkpoint."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from support.errors import UserError, first_line, is_out_of_memory

DRAFT = ".in-progress"
# Where a finished run may wait to be moved up. Only format version 1 used the first.
_WAITING = (".finished", DRAFT)


def file_names(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def files_of_run(folder: Path) -> list[Path]:
    """What run.json lists: only what is really inside the folder, whatever the list says."""
    if not (folder / "run.json").is_file():
        return []
    listed = [*json.loads((folder / "run.json").read_bytes()).get("files", []), "run.json"]
    return [folder / name for name in file_names(folder) if name in listed]


def sync(folder: Path) -> None:
    """Wait until the files are on the disk."""
    for name in file_names(folder):
        # Another process may be moving a finished run up.
        with suppress(FileNotFoundError), (folder / name).open("rb+") as file:
            os.fsync(file.fileno())


def seal(draft: Path, final: Path) -> None:
    """Give a complete folder its name in one move."""
    sync(draft)
    _patiently(draft.rename, final)


def _patiently(move: Callable[[Path], Path], target: Path) -> Path:
    """Windows refuses to move what a virus scanner or an indexer has open for a moment."""
    for wait in (0.1, 0.3, 1, 2):
        with suppress(PermissionError):
            return move(target)
        time.sleep(wait)
    return move(target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. It takes the file's place only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}{DRAFT}")
    try:
        yield draft
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    _patiently(draft.replace, path)


def finished_files(draft: Path) -> list[str] | None:
    """What a draft's run.json lists. It is written last, so without one the run is unfinished."""
    try:
        return json.loads((draft / "run.json").read_bytes())["files"]
    except (OSError, ValueError):
        return None


def move_finished_run_up(folder: Path) -> None:
    """Put a finished run in the earlier one's place. If cut short, the next call goes on."""
    for draft in (folder / name for name in _WAITING):
        if (listed := finished_files(draft)) is None:
            continue
        try:
            for path in files_of_run(folder):
                if path.relative_to(folder).as_posix() not in [*listed, "run.json"]:
                    path.unlink(missing_ok=True)
                    with suppress(OSError):
                        path.parent.rmdir()  # a subfolder that is now empty
            for name in sorted(file_names(draft), key=lambda name: name == "run.json"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # another process has just moved it
                    _patiently((draft / name).replace, folder / name)
        except OSError as error:
            raise UserError(
                f"A finished run could not be moved from {draft} ({first_line(error)}). Nothing is "
                f"lost. Close any program that has {folder} open, and the next script that uses "
                "the folder completes the move."
            ) from None
        shutil.rmtree(draft, ignore_errors=True)


def discard(folder: Path) -> None:
    """Renamed first, so that half of it is never left under its own name."""
    draft = folder.with_name(DRAFT)
    shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(_patiently(folder.rename, draft))


@contextmanager
def writing_to(folder: Path, can_resume: bool = True) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each library reports a full disk with a type of its own
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"Could not save in {folder} ({first_line(error)}). What was saved there before is "
            f"whole. Free some disk space, and run again{' with --resume' * can_resume}."
        ) from None


def check_room(folder: Path, total: int = 0, largest: int = 1, files: Sequence[str] = ()) -> None:
    """Before the work: that `total` bytes, a file of `largest`, and these files can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.exists, (folder / name for name in files)):
            path.open("rb+").close()
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.truncate(min(largest, 2**32))  # no file system has a limit just above FAT's
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or f'a file of {largest / 1e6:,.1f} MB in {folder}'} "
            f"({error.strerror}). Lift that limit, or choose another --output-dir."
        ) from None
    if free < total:
        raise UserError(
            f"The run needs {total / 1e9:,.2f} GB in {folder}, and {free / 1e9:,.2f} GB are free. "
            "Free some disk space, or choose another --output-dir."
        )
