"""Writes answers, reports and exports so that nothing is lost.

Before its work a script calls `check_outputs`, and after it `writing`. We know our own files by
their checksums, which a hidden file in their folder lists: a user's file may look just like ours.
"""

import filecmp
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from support.atomic import DRAFT, check_room, move, put_in_place
from support.console import say
from support.errors import UserError
from support.siblings import next_number, old_place

LEDGER = ".written-by-fine-tune-llm"
# How the results of an evaluation or an experiment began, before there was a ledger.
_OUR_RESULTS = re.compile(rb'\{\r?\n "format_version": 1,\r?\n "(data|reward|models|law)": ')


def check_outputs(
    paths: Sequence[Path],
    overwrite: bool,
    inputs: Iterable[Path | str | None] = (),
    models: Iterable[Path | str] = (),
    flag: str = "--output-dir",
) -> None:
    """Refuses to replace an input or a model's file, and without `overwrite` anyone else's."""
    read = _existing(inputs)
    folders = _existing(models)
    is_our_report = any(map(_is_unlisted_report, paths))
    for path in filter(Path.exists, paths):
        if not path.is_file():
            raise UserError(f"{path} is no ordinary file. Choose another {flag}.")
        if _lies_in(path, read):
            raise UserError(f"{path} is an input, and would be replaced. Choose another {flag}.")
        if is_our_report or not path.stat().st_size or is_ours(path):
            continue
        if _lies_in(path, folders):
            raise UserError(f"{path} is part of the model. Choose another {flag}.")
        if not overwrite:
            raise not_ours(path, flag)
    check_room(paths[0].parent, files=[path.name for path in paths], flag=flag)


def not_ours(path: Path, flag: str = "--output-dir") -> UserError:
    return UserError(
        f"{path} would be overwritten, and is not known as this program's. Move it, choose "
        f"another {flag}, or pass --overwrite."
    )


@contextmanager
def writing(paths: Sequence[Path], overwrite: bool, listed: bool = True) -> Iterator[list[Path]]:
    """Yields a draft for each path. They take their places only if the block ends well.

    Files that carry a signature of their own need not be `listed` in the ledger.
    """
    targets = list(map(behind_link, paths))
    drafts = [path.with_name(f".{path.name}{DRAFT}") for path in targets]
    for draft in drafts:
        draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield drafts
        deliver(dict(zip(targets, drafts, strict=True)), overwrite, listed)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def deliver(drafts: dict[Path, Path], overwrite: bool, listed: bool = True) -> None:
    """Put each finished draft at its path. What stood there is kept, unless it is the same."""
    earlier = [path for path in drafts if path.is_file() and path.stat().st_size]
    if not (overwrite or all(filecmp.cmp(path, drafts[path], shallow=False) for path in earlier)):
        _move_aside(earlier, together=len(drafts) > 1)
    for path, draft in drafts.items():
        if listed:
            note_as_ours(path, draft)
        put_in_place(draft, path)


def _move_aside(paths: list[Path], together: bool) -> None:
    """Files that belong together keep their names, since one may name another."""
    stem = paths[0].with_name(paths[0].stem)
    place = old_place(stem, next_number(stem))
    if not together:
        place = place.with_name(place.name + paths[0].suffix)
    size = sum(path.stat().st_size for path in paths)
    for path in paths:
        move(path, place / path.name if together else place)
    say_moved(", ".join(path.name for path in paths), place, size)


def say_moved(what: str, place: Path, size: int) -> None:
    room = f" to free {size / 1e6:,.0f} MB" if size >= 10**6 else " if you do not need it"
    say(f"Moved the earlier {what} to {place}. Delete that{room}; --overwrite keeps no copy.")


def behind_link(path: Path) -> Path:
    """Written there, a link stays a link."""
    return path.resolve() if path.is_symlink() else path


def note_as_ours(path: Path, draft: Path) -> None:
    with path.with_name(LEDGER).open("ab") as ledger:
        ledger.write(_entry(path, draft) + b"\n")


def is_ours(path: Path) -> bool:
    """Whether we wrote it, and nobody has changed it since."""
    path = behind_link(path)
    return bool(entries := _entries(path)) and _entry(path, path) in entries


def _entry(path: Path, content: Path) -> bytes:
    with content.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]} {path.name!a}".encode()


def _entries(path: Path) -> list[bytes]:
    ledger = path.with_name(LEDGER)
    lines = ledger.read_bytes().splitlines() if ledger.is_file() else []
    return [line for line in lines if line.endswith(f" {path.name!a}".encode())]


def _is_unlisted_report(path: Path) -> bool:
    if path.suffix != ".json" or not path.is_file() or _entries(behind_link(path)):
        return False
    with path.open("rb") as file:
        return bool(_OUR_RESULTS.match(file.read(100)))


def _existing(names: Iterable[Path | str | None]) -> list[Path]:
    """Of NAME:SPLIT and FILE.py:FUNCTION too."""
    paths = [Path(name).expanduser() for name in names if isinstance(name, Path | str)]
    bare = [path.parent / path.name.partition(":")[0] for path in paths]
    return list(filter(Path.exists, paths + bare))


def _lies_in(path: Path, places: Sequence[Path]) -> bool:
    return any(own.samefile(place) for own in (path, *path.resolve().parents) for place in places)
