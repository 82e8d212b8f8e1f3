"""Finds what --data names (files, a folder or a data set), and opens each part of it.

NAME:SPLIT chooses among the splits of a folder or a data set, the sheets of a workbook, or the
lists of a JSON object.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from support.console import excerpt
from support.errors import UserError
from support.rows.data_sets import data_set_rows, is_data_set, parquet_rows
from support.rows.files import Rows, Tally, TextFile, check_size, file_type, is_table
from support.rows.json_rows import held_row, json_rows, wrapper
from support.rows.names import SYSTEM, plain_key, recognised
from support.rows.tables import Workbook, table_rows

ROW_TYPES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx")

_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "devset", "valset"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "testset", "eval", "evaluation"), "test"),
    **dict.fromkeys(("testdata", "holdout", "heldout", "held"), "test"),
}
_ABOUT_THE_DATA = re.compile(r"(dataset_infos?|readme|licen[cs]e|requirements)\.", re.IGNORECASE)


@dataclass
class Part:
    path: Path
    rows: Rows
    tally: Tally  # complete once the rows have been read
    unit: str = "line"  # what the rows' numbers count
    is_table: bool = False
    text: str = ""  # of a plain text, which has no rows


def _located(path: Path) -> tuple[Path, list[str]]:
    if path.exists():
        return path, []
    name, *choices = re.split(r":(?![^\[]*\])", path.name)  # but not the one in train[:100]
    return path.parent / name, choices


def _is_on_hub(path: Path) -> bool:
    """OWNER/NAME, unless it could be a mistyped path. A name alone could be one of the library's
    own loaders, some of which run code."""
    name = _located(path)[0]
    is_a_file = name.suffix[1:].isalpha() or file_type(name) in ROW_TYPES
    has_owner = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name.as_posix())
    return bool(has_owner) and not is_a_file and not Path(name.parts[0]).exists()


def is_there(path: Path) -> bool:
    return _located(path)[0].exists() or _is_on_hub(path)


def full_path(path: Path) -> Path:
    """A name that finds the same data from any working directory."""
    return path if _is_on_hub(path) else path.resolve()


def open_parts(paths: Sequence[Path], named: Collection[str], notes: list[str]) -> Iterator[Part]:
    """`named` are the columns that flags name, and `notes` receives what the user should know."""
    if len(set(map(full_path, paths))) < len(paths):
        raise UserError("--data names the same file twice. Give it once.")
    whole, size = paths[0] if len(paths) == 1 else Path("--data"), 0
    check_size(whole, sum(path.stat().st_size for path in paths if path.is_file()))
    for path in paths:
        if len(paths) > 1 and _split_of(path.name) == "test":
            notes.append(f"{path.name} is named like a test set, but is read with the rest.")
        for part in _parts_of(path, named, notes):
            yield part
            check_size(whole, size := size + part.tally.size)


def _parts_of(path: Path, named: Collection[str], notes: list[str]) -> Iterator[Part]:
    name, choices = _located(path)
    split = choices[-1] if choices else None
    if _is_on_hub(path) or (name.is_dir() and is_data_set(name)):
        config = choices[0] if len(choices) > 1 else None

        def read_text(file: Path, table: bool, field: str | None) -> Rows:
            return _open_text(TextFile(file), table, field, named, notes).rows

        yield _stored(path, enumerate(data_set_rows(name, config, split or "", read_text), start=1))
    elif name.is_dir():
        for file in _files_in(name, split, notes):
            yield _open_file(file, None, named, notes)
    else:
        yield _open_file(name, split, named, notes)


def _split_of(name: str) -> str | None:
    """A name that has both "train" and "test" in it counts as a test set."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = {_SPLITS.get(word) for word in words}
    return next((split for split in ("test", "validation", "train") if split in found), None)


def _of_split(whole: Path, names: list[str], split: str | None) -> list[str]:
    """Unless a split is asked for: those for training, or else those of no split."""
    if split is None:
        kept = [name for name in names if _split_of(name) == "train"]
        kept = kept or [name for name in names if not _split_of(name)]
    else:
        wanted = _SPLITS.get(split.lower(), split)
        word = re.compile(rf"(?<![^\W_]){re.escape(split)}(?![^\W_])", re.IGNORECASE)
        kept = [name for name in names if name.casefold() == split.casefold()]
        kept = kept or [name for name in names if _split_of(name) == wanted]
        kept = kept or [name for name in names if split not in _SPLITS and word.search(name)]
    if not kept:
        example = whole / names[0] if whole.is_dir() else f"{whole}:{names[0]}"
        raise UserError(
            f'{whole} has no split "{split or "train"}", only {excerpt(", ".join(names))}. '
            f'To read one of those, name it, as in "{example}".'
        )
    return kept


def _files_in(folder: Path, split: str | None, notes: list[str]) -> list[Path]:
    found = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    found = [
        path
        for path in found
        if not any(part.startswith((".", "~$")) for part in path.parts)  # ~$ is Excel's lock
        and not _ABOUT_THE_DATA.match(path.name)
    ]
    usable = [path for path in found if file_type(path) in ROW_TYPES]
    usable = usable or [path for path in found if file_type(path) == ".txt"]
    if not usable:
        raise UserError(f"{folder} holds no data file. Add {', '.join(ROW_TYPES)} or .txt files.")
    kept = _of_split(folder, [path.as_posix() for path in usable], split)
    if others := sorted({path.as_posix() for path in found} - set(kept)):
        notes.append(f"in {folder}, these files are not read: {excerpt(', '.join(others))}.")
    check_size(folder, sum((folder / name).stat().st_size for name in kept))
    return [folder / name for name in kept]


def _one_of(path: Path, known: dict[str, int], split: str | None, notes: list[str]) -> str:
    """Which sheet of a workbook, or which list of a JSON object, to read. `known` says how many of
    each one's columns are recognised."""
    if not (names := sorted(known, key=lambda name: -known[name])):
        raise UserError(f"{path} has no rows. Add at least one.")
    chosen, *rest = _of_split(path, names, split) if split or len(names) > 1 else names
    if alike := [name for name in rest if known[name] == known[chosen]]:
        each = excerpt(" ".join(f'"{path}:{name}"' for name in (chosen, *alike)), 1000)
        raise UserError(f"{path} has rows under several names. Give one or more of these: {each}.")
    if not split and (others := [name for name in names if name != chosen]):
        notes.append(
            f'of {path.name}, "{excerpt(chosen)}" is read, and not {excerpt(", ".join(others))}. '
            f'To choose, give it as "{path}:{excerpt(others[0])}".'
        )
    return chosen


def _open_file(path: Path, split: str | None, named: Collection[str], notes: list[str]) -> Part:
    if path.suffix.lower() == ".xlsx":
        book = Workbook(path)
        sheet = _one_of(path, book.sheets(named), split, notes)
        return _stored(path, book.rows(sheet, named, notes), is_table=True)
    if path.suffix.lower() == ".parquet":
        _refuse_split(path, split)
        return _stored(path, enumerate(parquet_rows(path), start=1))
    text = TextFile(path)
    return _open_text(text, is_table(path, text.start), split, named, notes)


def _refuse_split(path: Path, split: str | None) -> None:
    if split:
        raise UserError(f'{path} has no splits. Leave out ":{split}".')


def _open_text(
    text: TextFile, table: bool, split: str | None, named: Collection[str], notes: list[str]
) -> Part:
    path = text.path
    if not table and (wrapped := wrapper(text, named)):
        lists, rest = wrapped
        shared = {key: rest.pop(key) for key in list(rest) if plain_key(key) in SYSTEM}
        if rest:
            notes.append(f"beside the rows, these keys are not used: {excerpt(', '.join(rest))}.")
        known = {name: min(recognised(rows[0], named), 2) for name, rows in lists.items()}
        rows = lists[_one_of(path, known, split, notes)]
        held = (held_row(shared | row if shared and type(row) is dict else row) for row in rows)
        return _stored(path, enumerate(held, start=1))
    _refuse_split(path, split)
    if table:
        return Part(path, table_rows(text, named, notes), text.tally, is_table=True)
    if file_type(path) == ".txt" and not re.match(r'\s*+\[?\s*\{\s*"', text.start):
        return Part(path, iter(()), text.tally, text="".join(text.pieces()))
    return Part(path, json_rows(text), text.tally)


def _stored(path: Path, rows: Rows, is_table: bool = False) -> Part:
    """Rows that are no lines of a text. Saving the same rows again keeps their fingerprint."""
    tally = Tally()

    def tallied() -> Rows:
        for number, row in rows:
            text = json.dumps(row, default=str, ensure_ascii=False)
            tally.add(path, text.encode(errors="surrogatepass"))
            yield number, row

    return Part(path, tallied(), tally, "row", is_table)
