"""Reads a data file into rows: JSON Lines, a JSON array, CSV, TSV or plain text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.console import excerpt
from support.errors import RowError, UserError

MAX_FILE_BYTES = 1_000_000_000
MAX_ROW_CHARS = 1_000_000
MAX_NESTING = 32

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row | RowError]]  # a row, or its fault, with the line that it starts on

_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it"
_TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels. Flatten it"
_TURNS_IN_A_CELL = re.compile(r"""\[\s*\{\s*['"](role|content|from)['"]\s*:""")
_SPACE = re.compile(r"\s*")


def plain_key(key: str) -> str:
    """'Best Answer ' and 'best_answer' name the same field."""
    return re.sub(r"[\s_-]+", "_", key.strip().casefold())


def check_data_file(path: Path) -> None:
    if not path.exists() or path.is_dir():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Give the path of a data file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Use part of it.")


def read_text(path: Path) -> str:
    check_data_file(path)
    remedy = 'Save it as UTF-8 JSON Lines, JSON, CSV or text (in a spreadsheet: "CSV UTF-8").'
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. {remedy}") from None
    if "\0" in text[:2]:  # UTF-16 without a byte-order mark passes for UTF-8 with NULs in it
        raise UserError(f"{path}, line 1: this is not UTF-8 text. {remedy}")
    if not text.strip():
        raise UserError(f"{path} is empty. Add at least one row.")
    return text


def read_rows(path: Path, text: str) -> Rows:
    if is_table(path, text):
        return _table_rows(path, text)
    if re.match(r'\s*(\[|\{\s*\n|\{\s*"[^"\n]*"\s*:\s*\[\s*\n)', text):
        return _json_document_rows(path, text)
    return _json_line_rows(text)


def is_table(path: Path, text: str) -> bool:
    """Spreadsheets save tab-separated text as .txt. A row of short names gives it away."""
    if path.suffix.lower() == ".txt":
        return bool(re.match(r"(\w[\w -]{0,30}\t)+\w[\w -]{0,30}\n[^\n]*\t", text[:10_000]))
    return path.suffix.lower() in (".csv", ".tsv")


class _JSONObject(dict[str, Any]):
    """A JSON object with plain keys, which remembers a key that stood twice."""

    def __init__(self, items: list[tuple[str, Any]]) -> None:
        self.repeated = ""
        for key, value in items:
            key = plain_key(key)
            if key in self:
                self.repeated = key
            self[key] = value


# Decimals stay as typed (1.50, not 1.5), and the NaN that pandas writes is a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_JSONObject, parse_float=str, parse_constant=lambda name: None
)


def _checked(value: Any, size: int) -> Row | RowError:
    if size > MAX_ROW_CHARS:
        return RowError(_TOO_LONG)
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            break
        for item in level:
            if isinstance(item, _JSONObject) and item.repeated:
                return RowError(f'the key "{excerpt(item.repeated, 40)}" stands twice. Keep one')
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    else:
        return RowError(_TOO_DEEP)
    if not isinstance(value, dict):
        return RowError('the row is not a JSON object. Write it as {"key": "value", ...}')
    return value


def _json_fault(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if after.startswith("```"):
        return "a Markdown code fence (```) is not JSON. Delete that line"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Delete the comment"
    if re.match(r",\s*([\]}]|$)", after) or (before.endswith(",") and after.startswith(("]", "}"))):
        return "JSON allows no trailing comma after the last item. Delete the comma"
    detail = error.msg.removesuffix(" at")
    return f"not valid JSON ({detail} at column {error.colno}). Check its quotes and brackets"


def _json_line_rows(text: str) -> Rows:
    # Not splitlines(), which also breaks at a U+2028 inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > MAX_ROW_CHARS:
            yield number, RowError(_TOO_LONG)
        elif line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their marks
            try:
                yield number, _checked(_DECODER.decode(line), len(line))
            except (ValueError, RecursionError) as error:
                yield number, RowError(_json_fault(error))


def _json_document_rows(path: Path, text: str) -> Rows:
    """Rows of arrays, or indented objects in a row. Broken syntax hides where a row ends, so it
    stops the reading."""
    position, line = 0, 1

    def move_to(target: int) -> str:
        """Go to the first character from `target` on that is not a space, and return it."""
        nonlocal position, line
        space = _SPACE.match(text, target)
        target = space.end() if space else target
        line += text.count("\n", position, target)
        position = target
        return text[position : position + 1]

    try:
        while first := move_to(position):
            in_array = first == "["
            more = not in_array or move_to(position + 1) != "]"
            while more:
                value, end = _DECODER.raw_decode(text, position)
                yield line, _checked(value, end - position)
                following = move_to(end)
                if in_array and following not in (",", "]"):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
                more = in_array and following == ","
                if more:
                    move_to(position + 1)
            if in_array:
                move_to(position + 1)
    except (ValueError, RecursionError) as error:
        where = getattr(error, "lineno", line)
        raise UserError(f"{path}, line {where}: {_json_fault(error)}.") from None


def _quoted_cell(cell: re.Match[str]) -> str:
    as_is = '"' not in cell[0] or re.fullmatch(r' ?"(?:[^"]|"")*+"', cell[0])
    return cell[0] if as_is else '"' + cell[0].replace('"', '""') + '"'


def _table_rows(path: Path, text: str) -> Rows:
    first = text.lstrip().partition("\n")[0]
    if hint := re.fullmatch("sep=(.)", first):  # a line that Excel reads as the separator
        separator, text = hint[1], text.replace(first, "", 1)
    else:
        unquoted = re.sub('"[^"]*"', "", first)
        separator = max(",;\t" if path.suffix.lower() == ".csv" else "\t,;", key=unquoted.count)
    if separator == "\t" and len({line.count("\t") for line in text.split("\n") if line}) == 1:
        # One row to a line. Programs write these with no quoting, so a stray quote is only text.
        text = re.sub(r"[^\t\n]+", _quoted_cell, text)
    csv.field_size_limit(MAX_ROW_CHARS)
    spaced = separator + " " in first
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    header: list[str] = []
    next_line = 1
    try:
        for cells in reader:
            line, next_line = next_line, reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [plain_key(cell) for cell in cells]
                named = [name for name in header if name]
                if len(set(named)) < len(named):
                    raise UserError(f"{path}, line {line}: two columns share a name. Rename one.")
            elif sum(map(len, cells)) > MAX_ROW_CHARS:
                yield line, RowError(_TOO_LONG)
            elif any(_TURNS_IN_A_CELL.match(cell) for cell in cells):
                yield line, RowError("a cell holds a list of turns. Save the data as JSON Lines")
            elif any(cell.strip() for cell in cells[len(header) :]):
                fault = (
                    f"{len(cells)} cells, but the header has {len(header)}. Quote cells that hold "
                    f"{separator!r}, and delete any title above the column names"
                )
                yield line, RowError(fault)
            else:
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        quotes = 'a quote is not closed. Put the whole cell in quotes, with "" for each " in it'
        fault = _TOO_LONG if "field limit" in str(error) else quotes
        raise UserError(f"{path}, line {next_line}: {fault}.") from None
