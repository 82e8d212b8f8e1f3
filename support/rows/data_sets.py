"""Reads a Parquet file, or a split of a Hugging Face data set from the hub or from a folder.

The library finds the split's files and fetches them. It would also guess a type for each column of
a CSV or JSON file, and turn 02134 into 2134.0. So those are read as if they were given directly.

For the same reason, the library's own copy will not do when the hub is out of reach. The files that
it fetched will, so a list of them is kept in its cache.
"""

import glob
import hashlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy

from support.console import excerpt
from support.errors import RowError, UserError, first_line
from support.outputs import writing
from support.rows import files
from support.rows.fields import Binary, Numeral, Unreadable
from support.rows.files import Row, Rows, check_data_file, check_size, unreadable
from support.rows.json_rows import held_row, parsed
from support.settings import require

_BYTES_A_VALUE = 8  # at the least, once it is a Python object
_NARROW_FLOATS = {"halffloat": numpy.float16, "float": numpy.float32}

# Gives a text file's rows, from its path, whether it is a table, and which of its lists to read.
TextReader = Callable[[Path, bool, str | None], Rows]
_Rows = Iterator[Row | RowError]
_NO_OPTIONS = ("name", "version", "description", "data_dir", "data_files", "features")


def parquet_rows(path: Path) -> _Rows:
    """Once the file is known to unpack within the limit."""
    check_data_file(path)
    require(f"Reading {path}", "pyarrow")
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(path.read_bytes()))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        stated = sum(chunk.total_uncompressed_size for chunk in chunks)
        check_size(path, max(stated, _BYTES_A_VALUE * sum(chunk.num_values for chunk in chunks)))
        # A value that repeats is stored once, so only unpacking shows the size.
        most = [chunk.total_uncompressed_size * chunk.num_values for chunk in chunks]
        per_row = math.ceil(sum(most) / max(file.metadata.num_rows, 1))
        batch_size, size = min(max(files.MAX_FILE_BYTES // max(per_row, 1), 1), 256), 0
        for batch in file.iter_batches(batch_size):
            check_size(path, size := size + batch.nbytes)
    except (pyarrow.ArrowException, OSError) as error:
        raise unreadable(path, "Parquet", error) from None
    return _batch_rows(file.iter_batches(batch_size))


def _batch_rows(batches: Iterable[Any]) -> Iterator[Row | RowError]:
    for batch in batches:
        if batch.nbytes > files.MOST_HELD:  # find the long row without making it a Python object
            singles = (batch.slice(index, 1) for index in range(batch.num_rows))
            is_one = batch.num_rows == 1
            yield from [RowError(files.TOO_LONG)] if is_one else _batch_rows(singles)
            continue
        about = (batch.schema.metadata or {}).get(b"huggingface", b"").decode(errors="replace")
        features = _inner(_inner(parsed(about), "info"), "features")
        columns = {
            field.name: [_as_json(cell, field.type) for cell in _cells(column)]
            for field, column in zip(batch.schema, batch.columns, strict=True)
        }
        for cells in zip(*columns.values(), strict=True):
            yield _with_class_names(held_row(dict(zip(columns, cells, strict=True))), features)


def _cells(column: Any) -> list[Any]:
    """Python has no value for some times: too fine, too far off, or in a zone that it lacks."""
    try:
        column.validate(full=True)
        return list(column.to_pylist())
    except (ValueError, OverflowError, KeyError) as error:
        if len(column) > 1:
            return [cell for row in range(len(column)) for cell in _cells(column.slice(row, 1))]
        cell = Unreadable(column[0].value if hasattr(column.type, "unit") else "")
        cell.cause = f"a {column.type} cannot be read ({first_line(error)}). Store it as text"
        return [cell]


def _inner(about: Any, key: str) -> Any:
    return about.get(key) if isinstance(about, dict) else None


def _with_class_names(value: Any, feature: Any) -> Any:
    """A ClassLabel is stored as a number. `feature` is the value's type, as `datasets` has it."""
    if not feature or isinstance(value, RowError):
        return value
    if _inner(feature, "_type") == "ClassLabel" and isinstance(names := feature.get("names"), list):
        is_number = type(value) is int or (isinstance(value, str) and value not in names)
        if is_number and re.fullmatch(r"-?\d{1,9}", str(value)) and int(value) < len(names):
            return names[int(value)] if int(value) >= 0 else None  # -1 is a row with no label
    elif isinstance(value, list):
        each = feature[0] if isinstance(feature, list) else _inner(feature, "feature")
        return [_with_class_names(item, each) for item in value]
    elif type(value) is dict:
        return {key: _with_class_names(item, _inner(feature, key)) for key, item in value.items()}
    return value


def _as_json(value: Any, kind: Any, depth: int = 0) -> Any:
    """`kind` is the value's Arrow type."""
    if depth > files.MAX_NESTING:
        return []  # too deep already
    if isinstance(value, str):
        return parsed(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    inner = partial(_as_json, depth=depth + 1)
    if isinstance(value, dict):  # Arrow gives each object the keys of all the others, as nulls
        kinds = {field.name: field.type for field in getattr(kind, "fields", ())}
        filled = ((key, item) for key, item in value.items() if item is not None)
        return {key: inner(item, kinds.get(key)) for key, item in filled}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map, as (key, item) pairs
        return {str(key): inner(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [inner(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, float | numpy.floating):
        return _number(float(value), str(getattr(kind, "value_type", kind)))
    if isinstance(value, Decimal):
        return Numeral(f"{value:f}")
    if isinstance(value, bytes):
        return Binary(bytes=len(value))
    return value if isinstance(value, int | None) else str(value)  # such as a date


def _number(value: float, kind: str) -> float | None:
    """With the fewest digits that its type needs. pandas stores whole numbers as floats as soon as
    one of a column is missing."""
    if not math.isfinite(value):
        return None
    if value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return float(str(_NARROW_FLOATS[kind](value))) if kind in _NARROW_FLOATS else value


def is_data_set(folder: Path) -> bool:
    """Whether `datasets` saved the folder, or a data set card says which files make each split."""
    card = folder / "README.md"
    has_card = card.is_file() and card.stat().st_size < files.MAX_ROW_CHARS
    return _was_saved(folder) or (has_card and b"\nconfigs:" in card.read_bytes())


def _was_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or any(folder.glob("data-*.arrow"))


def data_set_rows(name: Path, config: str | None, split: str, read_text: TextReader) -> _Rows:
    """`split` is in the library's notation, as in train[:100]. From version 4 on, the library runs
    no script."""
    if not name.exists() and not find_spec("datasets"):
        raise UserError(
            f"{name} does not exist. Check the path. For a data set of that name on the hub, run: "
            "pip install datasets"
        )
    require(f"Reading {name}", "datasets")
    import datasets

    if int(datasets.__version__.partition(".")[0]) < 4:
        raise UserError(f"Reading {name} needs a newer package. Run: pip install -U datasets")
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    wanted = split or "train"
    splits = [each.partition("[")[0].strip() for each in wanted.split("+")]
    try:
        saved = _Saved(name, config, split) if _was_saved(name) else None
        source = saved or _Files(name, config, splits, read_text)
        instruction = datasets.ReadInstruction.from_spec(wanted)
        if absent := [each for each in splits if each not in source.splits]:
            known = excerpt(", ".join(source.splits))
            raise UserError(f'{name} has no split "{absent[0]}", only {known}. Name one of those.')
        needs_count = bool(re.search("[-%]", wanted))
        if needs_count or "[" not in wanted:  # else only the start is read, of a split of any size
            for size in accumulate(chain.from_iterable(map(source.sizes, splits))):
                check_size(name, size)
        lengths = dict.fromkeys(splits, sys.maxsize)
        if needs_count:
            lengths = {each: sum(1 for _ in source.rows(each)) for each in splits}
        for part in instruction.to_absolute(lengths):
            yield from islice(source.rows(part.splitname), part.from_, part.to)
    except UserError:
        raise
    except Exception as error:  # the library has many kinds, and passes on those of others
        what = "does not load" if name.exists() else "is no file, and does not load from the hub"
        raise UserError(
            f'The split "{wanted}" of {name} {what} ({first_line(error)}). Check the '
            "name, and give it as NAME:SPLIT or NAME:CONFIG:SPLIT."
        ) from None


class _Saved:
    """What save_to_disk wrote."""

    def __init__(self, folder: Path, config: str | None, split: str) -> None:
        import datasets

        self.splits = saved = datasets.load_from_disk(str(folder))
        if config:
            raise UserError(f'{folder} has no configurations. Leave out ":{config}".')
        if not isinstance(saved, dict):
            own = str(saved.split or "train").partition("[")[0] if split else "train"
            if split.partition("[")[0] not in ("", own):
                raise UserError(f'{folder} has no splits. Leave out ":{split}".')
            self.splits = {own: saved}

    def sizes(self, split: str) -> Iterable[int]:
        return [self.splits[split].data.nbytes]

    def rows(self, split: str) -> _Rows:
        return _batch_rows(self.splits[split].data.to_batches(256))


def _builder(name: Path, config: str | None, splits: list[str]) -> Any:
    import datasets

    location = (name.resolve() if name.is_dir() else name).as_posix()
    try:
        builder = datasets.load_dataset_builder(location, config)
        if not builder.config.data_files:  # offline, it offers its copy with guessed types
            raise ConnectionError("the hub cannot be reached")
    except Exception:
        lists = {split: _list_of_files(name, config, split) for split in splits}
        if name.is_dir() or not all(path.is_file() for path in lists.values()):
            raise
        kept = {split: json.loads(path.read_bytes()) for split, path in lists.items()}
        return _local_builder({split: kept[split]["files"] for split in kept}, kept[splits[0]])
    return builder


def _list_of_files(name: Path, config: str | None, split: str) -> Path:
    import datasets

    key = hashlib.sha256(f"{name.as_posix()}:{config}:{split}".encode()).hexdigest()[:16]
    return Path(datasets.config.HF_DATASETS_CACHE, "fine-tune-llm", f"{key}.json")


def _how_it_reads(builder: Any) -> dict[str, Any]:
    """The files' format, and what the card says about them, as JSON."""
    usual, features = vars(type(builder.config)()), builder.info.features
    given = (item for item in vars(builder.config).items() if item[0] not in _NO_OPTIONS)
    options = {key: value for key, value in given if value != usual.get(key)}
    return {"kind": builder.name, "options": options, "features": features and features.to_dict()}


def _local_builder(paths: dict[str, list[str]], how: dict[str, Any]) -> Any:
    import datasets

    patterns = {split: list(map(glob.escape, each)) for split, each in paths.items()}
    features = datasets.Features.from_dict(how["features"]) if how["features"] else None
    options = how["options"] | {"data_files": patterns, "features": features}
    return datasets.load_dataset_builder(how["kind"], **options)


class _Files:
    """The files that a data set's card, or their names, assign to each split."""

    def __init__(self, name: Path, config: str | None, splits: list[str], read: TextReader) -> None:
        self._name, self._config, self._read_text = name, config, read
        self._builder = _builder(name, config, splits)
        self.splits = {str(key): urls for key, urls in self._builder.config.data_files.items()}

    def sizes(self, split: str) -> Iterable[int]:
        from datasets.utils.file_utils import xgetsize

        stated = self._builder.info.splits or {}
        if split in stated:
            check_size(self._name, stated[split].num_bytes or 0)
        return map(xgetsize, self.splits[split])

    def rows(self, split: str) -> _Rows:
        features = self._builder.info.features
        described = features.to_dict() if features else None
        return (_with_class_names(row, described) for row in self._rows(split))

    def _rows(self, split: str) -> _Rows:
        kind, config = self._builder.name, self._builder.config
        if kind not in ("csv", "json", "parquet", "text", "arrow"):
            yield from _streamed(self._builder, split)
            return
        for path in self._fetched(split):
            if kind in ("text", "arrow") or getattr(config, "filters", None):
                one_file = _local_builder({split: [str(path)]}, _how_it_reads(self._builder))
                yield from _streamed(one_file, split)
            elif kind == "csv" and _has_own_dialect(config):
                yield from _rows_in_dialect(path, config)
            elif kind == "parquet":
                yield from parquet_rows(path)
            else:
                rows = self._read_text(path, kind == "csv", getattr(config, "field", None))
                yield from (row for _, row in rows)

    def _fetched(self, split: str) -> Iterator[Path]:
        from datasets import DownloadManager
        from datasets.utils.file_utils import xgetsize

        manager, fetched = DownloadManager(), []
        for url in self.splits[split]:
            check_size(self._name, xgetsize(url))
            fetched.append(path := manager.download(url))
            if len(fetched) == len(self.splits[split]) and not self._name.is_dir():
                kept = _list_of_files(self._name, self._config, split)
                with suppress(OSError), writing([kept], True) as [draft]:  # it may be read-only
                    content = _how_it_reads(self._builder) | {"files": fetched}
                    draft.write_text(json.dumps(content), encoding="utf-8")
            if not url.endswith(".gz"):  # we unpack those ourselves, within the limit
                path = manager.extract(path)
            yield from map(Path, manager.iter_files(path))


def _streamed(builder: Any, split: str) -> _Rows:
    return _batch_rows(builder.as_streaming_dataset(split).with_format("arrow").iter(256))


def _has_own_dialect(config: Any) -> bool:
    """Whether the card says how to read its CSV files, as it must for those with no header."""
    usual = type(config)(sep=config.sep).pd_read_csv_kwargs
    return config.sep not in (",", ";", "\t") or config.pd_read_csv_kwargs != usual


def _rows_in_dialect(path: Path, config: Any) -> _Rows:
    import pandas  # type: ignore[import-untyped]

    check_data_file(path)
    options = config.pd_read_csv_kwargs | {"dtype": str, "na_filter": False}
    with pandas.read_csv(path, iterator=True, **options) as tables:
        for table in tables:
            yield from map(held_row, table.rename(columns=str).to_dict("records"))
