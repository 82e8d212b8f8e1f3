"""The one way to write a result: fill a draft, move what stands in its place aside, and rename.

So a kill, a power cut or a full disk never leaves half a file, and nothing is lost. What was moved
aside is NAME.old-1, NAME.old-2 and so on. A bare number would not do, since beta-0.2 is no earlier
beta-0.

A user's file may look just like ours. We know ours by their checksums, which a hidden ledger in
their folder lists. For a model's folder, its run.json is that list.
"""

import errno
import filecmp
import hashlib
import json
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from support.console import say
from support.errors import UserError, first_line, is_out_of_memory

DRAFT = ".in-progress"
LEDGER = ".written-by-fine-tune-llm"
_OLD = r"\.old-([0-9]+)"
_TOO_LARGE_FOR_FAT = 2**32  # bytes. No file system has a limit just above it.


# Before the work


def check_outputs(
    paths: Sequence[Path],
    overwrite: bool,
    inputs: Iterable[Path | str | None] = (),
    models: Iterable[Path | str] = (),
    flag: str = "--output-dir",
    listed: Collection[Path] = (),  # by a run.json
) -> None:
    """Refuses to replace an input or a model's file, and without `overwrite` anyone else's."""
    read, folders = _existing(inputs), _existing(models)
    for path in filter(Path.exists, paths):
        if not path.is_file():
            raise UserError(f"{path} is no ordinary file. Choose another {flag}.")
        if _lies_in(path, read):
            raise UserError(f"{path} is an input, and would be replaced. Choose another {flag}.")
        if path in listed or not path.stat().st_size or is_ours(path):
            continue
        if _lies_in(path, folders):
            raise UserError(f"{path} is part of the model. Choose another {flag}.")
        if not overwrite:
            raise UserError(
                f"{path} would be overwritten, and is not known as this program's. Move it, "
                f"choose another {flag}, or pass --overwrite."
            )
    for folder in {path.parent for path in paths}:
        check_room(folder, flag=flag)


def _existing(names: Iterable[Path | str | None]) -> list[Path]:
    """Of NAME:SPLIT and FILE.py:FUNCTION too."""
    paths = [Path(name).expanduser() for name in names if isinstance(name, Path | str)]
    bare = [path.parent / path.name.partition(":")[0] for path in paths]
    return list(filter(Path.exists, paths + bare))


def _lies_in(path: Path, places: Sequence[Path]) -> bool:
    return any(own.samefile(place) for own in (path, *path.resolve().parents) for place in places)


def check_room(folder: Path, total: int = 0, largest: int = 1, flag: str = "--output-dir") -> None:
    """That `total` bytes, and a file of `largest`, can be written."""
    # Not tempfile: where Windows denies access, that tries name after name for hours.
    probe = folder / f".{uuid.uuid4().hex}{DRAFT}"
    what = f"in {folder}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(folder).free) < total:
            raise UserError(
                f"The run needs {total / 1e9:,.2f} GB in {folder}, and {free / 1e9:,.2f} GB are "
                "free. Free some disk space, or choose another --output-dir."
            )
        with probe.open("xb") as file:
            what = f"a file of {largest / 1e6:,.1f} MB in {folder}"
            # Windows writes out every zero, and limits a file's size only on FAT.
            if sys.platform != "win32" or largest >= _TOO_LARGE_FOR_FAT:
                file.truncate(min(largest, _TOO_LARGE_FOR_FAT))
    except OSError as error:
        raise UserError(
            f"Cannot write {what} ({error.strerror}). Lift that limit, or choose another {flag}."
        ) from None
    finally:
        with suppress(OSError):
            delete(probe)


# After it


@contextmanager
def writing(paths: Sequence[Path], overwrite: bool) -> Iterator[list[Path]]:
    """Yields a draft for each path. They take their places only if the block ends well."""
    drafts = {path: draft_of(path) for path in map(behind_link, paths)}
    try:
        yield list(drafts.values())
        deliver(drafts, overwrite)
    finally:
        for draft in drafts.values():
            delete(draft)


def write_results(files: Sequence[Path], results: object, figure: Any, overwrite: bool) -> None:
    """An experiment's two files: its numbers as JSON, and its plot."""
    with writing(files, overwrite) as (numbers, plot):
        numbers.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        figure.savefig(plot, format="png")


def deliver(drafts: Mapping[Path, Path], overwrite: bool) -> None:
    """Put each finished draft at its path. What stood there is kept, unless it is the same."""
    earlier = [path for path in drafts if path.is_file() and path.stat().st_size]
    if not all(filecmp.cmp(path, drafts[path], shallow=False) for path in earlier):
        # Files that belong together keep their names, since one may name another.
        endings = {path: f"/{path.name}" if len(drafts) > 1 else path.suffix for path in earlier}
        what = ", ".join(path.name for path in earlier)
        make_way(what, earlier[0].with_name(earlier[0].stem), endings, overwrite)
    for path, draft in drafts.items():
        note_as_ours(path, draft)
        seal(draft, path)


def make_way(what: str, name: Path, endings: Mapping[Path, str], overwrite: bool) -> None:
    """Delete these paths, or else move each to NAME.old-N plus its ending, such as /run.json.

    If a call is cut short, the next one with the paths that are left goes on in the same place.
    """
    if overwrite:
        for path in endings:
            delete(path)
    elif endings:
        old = old_place(name, number := max(old_numbers(name), default=1))
        if any(Path(f"{old}{ending}").exists() for ending in ("/run.json", *endings.values())):
            old = old_place(name, number + 1)
        size = sum(file.stat().st_size for path in endings for file in files_in(path))
        for path, ending in endings.items():
            move(path, Path(f"{old}{ending}"))
        places = sorted({f"{old}{ending.partition('/')[0]}" for ending in endings.values()})
        room = f" to free {size / 1e6:,.0f} MB" if size >= 10**6 else " if you do not need it"
        say(
            f"Moved the earlier {what} to {', '.join(places)}. Delete that{room}; "
            "--overwrite keeps no copy."
        )


@contextmanager
def writing_to(folder: Path, can_resume: bool) -> Iterator[None]:
    """Names the remedy if a run cannot write."""
    try:
        yield
    except Exception as error:  # each library reports a full disk with a type of its own
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        remedy = "Free some disk space"
        if isinstance(error, PermissionError):
            remedy = "Close any program that has it open, or make it writable"
        raise UserError(
            f"Could not save in {folder} ({first_line(error)}). What was saved there before is "
            f"whole. {remedy}, and run again{' with --resume' * can_resume}."
        ) from None


# The ledger


def note_as_ours(path: Path, draft: Path) -> None:
    with path.with_name(LEDGER).open("ab") as ledger:
        ledger.write(_entry(path, draft) + b"\n")


def is_ours(path: Path) -> bool:
    """Whether we wrote it, and nobody has changed it since."""
    path = behind_link(path)
    ledger = path.with_name(LEDGER)
    return ledger.is_file() and _entry(path, path) in ledger.read_bytes().splitlines()


def _entry(path: Path, content: Path) -> bytes:
    with content.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]} {path.name!a}".encode()


# Names


def draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}{DRAFT}")


def finished_draft(folder: Path) -> Path | None:
    """A run that has finished, but has not yet moved up into its folder. run.json comes last."""
    drafts = (folder / DRAFT, folder / ".finished")  # as the first release called it
    return next((draft for draft in drafts if (draft / "run.json").is_file()), None)


def behind_link(path: Path) -> Path:
    """Written there, a link stays a link."""
    return path.resolve() if path.is_symlink() else path


def beside(folder: Path, name: str) -> Path:
    """For checkpoints/dpo and pairs.jsonl, checkpoints/dpo.pairs.jsonl."""
    if folder.name in ("", "..") or folder.is_symlink():
        folder = folder.resolve()
    return folder.with_name(f"{folder.name}.{name}")


def old_place(path: Path, number: int) -> Path:
    return beside(path, f"old-{number}")


def old_numbers(path: Path) -> list[int]:
    """Those that a folder or a file has taken, the latest first."""
    first = old_place(path, 1)
    pattern = re.compile(re.escape(first.name.removesuffix(".old-1")) + _OLD + r"(\..*)?")
    found = (pattern.fullmatch(each.name) for each in first.parent.glob("*.old-*"))
    return sorted({int(match[1]) for match in found if match}, reverse=True)


def is_old(path: Path) -> bool:
    return any(re.search(f"{_OLD}$", part) for part in path.parts)


def files_in(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, (path, *path.rglob("*"))))


def file_names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in files_in(folder)]


# Changes that survive a power cut, by the rules of each system. A path is a file or a folder.


def seal(draft: Path, path: Path) -> None:
    """Give a complete draft its name, once it is on the disk."""
    sync(draft)
    move(draft, path)


def move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        _patiently(path.replace, target)
        _sync_names(target.parent)
    except OSError as error:
        if error.errno != errno.EXDEV:  # what lies beside a mounted folder is on another disk
            raise
        delete(draft := draft_of(target))
        if path.is_dir():
            shutil.copytree(path, draft, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(path, draft)
        seal(draft, target)
        with suppress(OSError):  # some file systems have no modes
            shutil.copystat(path, target)  # last, since a read-only draft could not be flushed
        delete(path)


def delete(path: Path) -> None:
    """A folder is renamed first, so that half of it is never left under its own name."""
    if not path.is_dir():
        with suppress(FileNotFoundError):
            _patiently(Path.unlink, path)
        return
    shutil.rmtree(rubbish := path.with_name(".deleted"), ignore_errors=True)
    _patiently(path.rename, rubbish)
    _patiently(shutil.rmtree, rubbish)


def sync(path: Path) -> None:
    """Wait until the files and their names are on the disk."""
    for each in files_in(path):
        # safetensors writes files that only their owner can read. The folder shows the umask.
        if each.suffix == ".safetensors":
            with suppress(OSError):  # some file systems have no modes
                each.chmod(each.parent.stat().st_mode & 0o666)
        with each.open("rb+") as file:  # Windows flushes only what is open for writing
            _flush(file.fileno())
    for folder in filter(Path.is_dir, (path, *path.rglob("*"))):
        _sync_names(folder)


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


def _patiently(change: Callable[[Path], object], path: Path) -> None:
    """Windows neither moves nor deletes what a virus scanner or an indexer has open just then."""
    for wait in (0.1, 0.3, 1, 2):
        with suppress(PermissionError):
            change(path)
            return
        time.sleep(wait)
    change(path)
