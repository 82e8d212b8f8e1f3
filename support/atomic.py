"""Changes folders so that a kill, a power cut or a full disk never leaves half a checkpoint."""

import errno
import json
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from support.console import warn
from support.errors import UserError, first_line, is_out_of_memory
from support.siblings import beside, old_place

DRAFT = ".in-progress"
PLAN = ".make-way.json"  # in a draft: what must leave before it moves up. See run/overwriting.py.
# Where a finished run may wait to be moved up. Only format version 1 used the first.
_WAITING = (".finished", DRAFT)
_TOO_LARGE_FOR_FAT = 2**32  # bytes. No file system has a limit just above it.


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
    """Wait until the files and their names are on the disk."""
    paths = [folder / name for name in file_names(folder)]
    for path in paths:
        with suppress(FileNotFoundError):  # another process may be moving a finished run up
            _sync_file(path)
    for parent in {path.parent for path in paths}:
        _sync_names(parent)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows flushes only what is open for writing
        _flush(file.fileno())


def _sync_names(folder: Path) -> None:
    """Until then, a power cut may undo a rename, and yet keep the deletion that followed it."""
    with suppress(OSError):  # Windows opens no folder, and some file systems flush none
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # network shares and some external drives lack it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def give_usual_mode(folder: Path) -> None:
    """safetensors writes files that only their owner can read. The folder shows the umask."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):  # some file systems have no modes
            path.chmod(folder.stat().st_mode & 0o666)


def seal(draft: Path, final: Path) -> None:
    """Give a complete folder its name in one move."""
    give_usual_mode(draft)
    sync(draft)
    _patiently(draft.rename, final)
    _sync_names(final.parent)


def _patiently(change: Callable[[Path], object], path: Path) -> None:
    """Windows neither moves nor deletes what a virus scanner or an indexer has open just then."""
    for wait in (0.1, 0.3, 1, 2):
        with suppress(PermissionError):
            change(path)
            return
        time.sleep(wait)
    change(path)


def _delete(path: Path) -> None:
    with suppress(FileNotFoundError):
        _patiently(Path.unlink, path)


def move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        _patiently(path.replace, target)
        _sync_names(target.parent)
    except OSError as error:
        if error.errno != errno.EXDEV:  # what lies beside a mounted folder is on another disk
            raise
        with replacing(target) as draft:
            shutil.copyfile(path, draft)
        with suppress(OSError):  # some file systems have no modes
            shutil.copystat(path, target)  # last, since a read-only draft could not be flushed
        _delete(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for any other process that holds this lock."""
    with FileLock(path):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows may refuse. A file that stays blocks nothing.
                path.unlink()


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
    _sync_file(draft)
    _patiently(draft.replace, path)
    _sync_names(path.parent)


def finished_files(draft: Path) -> list[str] | None:
    """What a draft's run.json lists. It is written last, so without one the run is unfinished."""
    try:
        return json.loads((draft / "run.json").read_bytes())["files"]
    except (OSError, ValueError):
        return None


def move_finished_run_up(folder: Path) -> None:
    """Put a finished run in the earlier one's place. If cut short, the next call goes on."""
    for draft in (folder / name for name in _WAITING):
        if finished_files(draft) is None:
            continue
        try:
            with locked(folder / ".moving"):
                if (listed := finished_files(draft)) is not None:  # else another process moved it
                    _make_way(folder, draft / PLAN)
                    _move_up(draft, folder, listed)
        except OSError as error:
            raise UserError(
                f"A finished run could not be moved from {draft} ({first_line(error)}). Nothing is "
                f"lost. Close any program that has {folder} open, and the next script that uses "
                "the folder completes the move."
            ) from None


def _make_way(folder: Path, plan_file: Path) -> None:
    """Move aside, or delete, what the plan lists and is really in the folder or beside it."""
    if not plan_file.is_file():
        return
    plan = json.loads(plan_file.read_bytes())
    old = old_place(folder, int(plan["number"] or 0))
    inside = sorted(set(file_names(folder)) & set(plan["inside"]), key=_run_file_last)
    moves = {beside(folder, name): beside(old, name) for name in _row_files(plan["beside"])}
    for path, target in (moves | {folder / name: old / name for name in inside}).items():
        if plan["number"] and path.is_file():
            move(path, target)
        _delete(path)
    _drop_empty_folders(folder, inside)
    _delete(plan_file)
    _sync_names(plan_file.parent)  # if the plan came back, it would clear the new model away


def _move_up(draft: Path, folder: Path, listed: list[str]) -> None:
    earlier = {path.relative_to(folder).as_posix() for path in files_of_run(folder)}
    for name in (unwanted := earlier - {*listed, "run.json"}):
        _delete(folder / name)
    _drop_empty_folders(folder, unwanted)
    rows = _row_files(json.loads((draft / "run.json").read_bytes()).get("beside", []))
    for name in sorted(file_names(draft), key=_run_file_last):
        move(draft / name, beside(folder, name) if name in rows else folder / name)
    shutil.rmtree(draft, ignore_errors=True)


def _run_file_last(name: str) -> bool:
    return name == "run.json"


def _row_files(names: list[str]) -> list[str]:
    """A folder may come from anyone, and must not reach further than this."""
    return [name for name in names if re.fullmatch(r"\w+\.jsonl", name)]


def _drop_empty_folders(folder: Path, emptied: Iterable[str]) -> None:
    for name in emptied:
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def discard(folder: Path) -> None:
    """Renamed first, so that half of it is never left under its own name."""
    draft = folder.with_name(DRAFT)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        _patiently(folder.rename, draft)
        _patiently(shutil.rmtree, draft)
    except PermissionError as error:  # no reason to end a run
        warn(f"an old save in {folder.parent} could not be deleted ({first_line(error)}).")


@contextmanager
def writing_to(folder: Path, can_resume: bool = True) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each library reports a full disk with a type of its own
        if is_out_of_memory(error):
            raise
        remedy = "Free some disk space"
        if isinstance(error, PermissionError):
            remedy = "Close any program that has it open, or make it writable"
        raise UserError(
            f"Could not save in {folder} ({first_line(error)}). What was saved there before is "
            f"whole. {remedy}, and run again{' with --resume' * can_resume}."
        ) from None


def check_room(
    folder: Path,
    total: int = 0,
    largest: int = 1,
    files: Sequence[str] = (),
    flag: str = "--output-dir",
) -> None:
    """Before the work: that `total` bytes, a file of `largest`, and these files can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.exists, (folder / name for name in files)):
            path.open("rb+").close()
        free = shutil.disk_usage(folder).free
        if free >= total:  # else the probe might fill the disk, and hide the cause
            _try_writing(folder, largest)
    except OSError as error:
        what = error.filename or f"a file of {largest / 1e6:,.1f} MB in {folder}"
        raise UserError(
            f"Cannot write {what} ({error.strerror}). Lift that limit, close any program that has "
            f"it open, or choose another {flag}."
        ) from None
    if free < total:
        raise UserError(
            f"The run needs {total / 1e9:,.2f} GB in {folder}, and {free / 1e9:,.2f} GB are free. "
            "Free some disk space, or choose another --output-dir."
        )


def _try_writing(folder: Path, size: int) -> None:
    """Not with tempfile: where Windows denies access, that tries name after name for hours."""
    path = folder / f".{uuid.uuid4().hex}{DRAFT}"
    try:
        probe = path.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, f"in {folder}") from None
    try:
        with probe:
            # Windows writes out every zero, and limits a file's size only on FAT.
            if sys.platform != "win32" or size >= _TOO_LARGE_FOR_FAT:
                probe.truncate(min(size, _TOO_LARGE_FOR_FAT))
    finally:
        _delete(path)
