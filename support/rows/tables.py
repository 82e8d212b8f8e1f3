"""Reads a table into rows: CSV, TSV or a sheet of an Excel workbook.

A title above known column names is passed over. An unclosed quote hides where its row ends, so it
stops the run even with --skip-bad-rows.
"""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from support.console import count
from support.errors import RowError, UserError
from support.rows.files import (
    MAX_ROW_CHARS,
    TOO_LONG,
    Rows,
    check_data_file,
    check_size,
    file_type,
    need_package,
    unreadable,
)
from support.rows.names import plain_key, recognised

_TITLE_LINES = 20  # how far down a header is looked for
_SHEET_ROWS = 1_048_576  # the most that Excel allows
_PYTHON_TURNS = re.compile(r"\[\s*\{\s*'(role|content|from)'\s*:")

_Lines = Iterable[tuple[int, list[str]]]


def _header_at(path: Path, top: list[list[str]], named: Collection[str], notes: list[str]) -> int:
    """The first line, unless a later one has more names that we know. Above it is a title."""
    filled = [[cell for cell in cells if cell.strip()] for cells in top]
    scores = [min(recognised(cells, named), 2) for cells in filled]
    best = scores.index(max(scores)) if scores else 0
    above = [cells for cells in filled[:best] if cells]
    if not above or {*named, "text"} & set(map(plain_key, above[0])):
        return 0
    is_wider = len(filled[best]) > max(map(len, above))
    if scores[best] < 2 and not is_wider and (len(above[0]) > 1 or " " not in above[0][0]):
        return 0
    notes.append(f"passed over {count(len(above), 'line')} above the header of {path.name}.")
    return best


def _under_header(path: Path, lines: _Lines, notes: list[str], separator: str = "") -> Rows:
    header: list[str] = []
    repeats = 0
    for line, cells in lines:
        if not any(cell.strip() for cell in cells):
            continue
        if not header:
            header, named = cells, [plain_key(cell) for cell in cells if cell.strip()]
            if len(set(named)) < len(named):
                raise UserError(f"{path}, line {line}: two columns share a name. Rename one.")
        elif cells == header and len(named) > 1:  # tables that were joined
            repeats += 1
        elif sum(map(len, cells)) > MAX_ROW_CHARS:
            yield line, RowError(TOO_LONG)
        elif any(_PYTHON_TURNS.match(cell) for cell in cells):
            fault = "a cell holds a list of turns that is not JSON. Save the data as JSON Lines"
            yield line, RowError(fault)
        elif any(cell.strip() for cell in cells[len(header) :]):
            remedy = f"Quote cells that hold {separator!r}" if separator else "Name each column"
            fault = (
                f"{len(cells)} cells, but the header has {len(header)}. {remedy}, and delete any "
                "title above the column names"
            )
            yield line, RowError(fault)
        else:
            cells += [""] * (0 if separator else len(header) - len(cells))  # a sheet omits them
            yield line, {n: cell for n, cell in zip(header, cells, strict=False) if n.strip()}
    if repeats:
        notes.append(f"passed over {count(repeats, 'repeat')} of the header of {path.name}.")


def table_rows(path: Path, text: str, named: Collection[str], notes: list[str]) -> Rows:
    """`named` are the columns that flags name, and `notes` receives what the user should know."""
    if hint := re.match(r"\s*(sep=(.))\n", text):  # a line that Excel reads as the separator
        text = text.replace(hint[1], "", 1)
    lines = text.split("\n", _TITLE_LINES)
    top = [re.split("[,;\t]", line[:10_000].replace('"', "")) for line in lines[:_TITLE_LINES]]
    if start := _header_at(path, top, named, notes):
        text = "\n" * start + "\n".join(lines[start:])
    first = text.lstrip().partition("\n")[0]
    unquoted = re.sub('"[^"]*"', "", first)
    usual = ",;\t" if file_type(path) == ".csv" else "\t,;"
    separator = hint[2] if hint else max(usual, key=unquoted.count)
    if separator == "\t" and len({line.count("\t") for line in text.split("\n") if line}) == 1:
        # One row to a line. Programs write these with no quoting, so a stray quote is only text.
        text = re.sub(r"[^\t\n]+", _quoted_cell, text)
    cells = _csv_lines(path, text, separator, spaced=separator + " " in first)
    return _under_header(path, cells, notes, separator)


def _quoted_cell(cell: re.Match[str]) -> str:
    as_is = '"' not in cell[0] or re.fullmatch(r' ?"(?:[^"]|"")*+"', cell[0])
    return cell[0] if as_is else '"' + cell[0].replace('"', '""') + '"'


def _csv_lines(path: Path, text: str, separator: str, spaced: bool) -> _Lines:
    csv.field_size_limit(MAX_ROW_CHARS)
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        quotes = 'a quote is not closed. Put the whole cell in quotes, with "" for each " in it'
        fault = TOO_LONG if "field limit" in str(error) else quotes
        raise UserError(f"{path}, line {line}: {fault}.") from None


def open_sheets(path: Path, named: Collection[str]) -> dict[str, Any]:
    """The workbook's visible sheets that have cells, by name. Those with a header come first."""
    check_data_file(path)
    need_package(path, "openpyxl")
    from openpyxl import load_workbook

    content = io.BytesIO(path.read_bytes())  # so that no file stays open
    try:
        check_size(path, sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles that it does not know
            sheets = load_workbook(content, read_only=True, data_only=True).worksheets
            known = {}
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state a wrong size
                top = list(islice(_sheet_lines(path, sheet, []), _TITLE_LINES))
                if top and sheet.sheet_state == "visible":
                    known[sheet] = max(min(recognised(cells, named), 2) for _, cells in top)
        return {sheet.title: sheet for sheet in sorted(known, key=lambda sheet: -known[sheet])}
    except UserError:
        raise
    except Exception as error:  # a damaged workbook can raise nearly anything
        raise unreadable(path, "an Excel workbook", error) from None


def sheet_rows(path: Path, sheet: Any, named: Collection[str], notes: list[str]) -> Rows:
    try:
        with warnings.catch_warnings(action="ignore"):
            lines = list(_sheet_lines(path, sheet, notes))
    except UserError:
        raise
    except Exception as error:
        raise unreadable(path, "an Excel workbook", error) from None
    start = _header_at(path, [cells for _, cells in lines[:_TITLE_LINES]], named, notes)
    return _under_header(path, lines[start:], notes)


def _sheet_lines(path: Path, sheet: Any, notes: list[str]) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape

    size, styled = 0, None
    for line, row in zip(range(1, _SHEET_ROWS + 1), sheet.iter_rows(), strict=False):
        cells = [_cell_text(cell) for cell in row]
        # Many cells can share one stored string, and a gap takes no room in the file.
        check_size(path, size := size + sum(map(len, cells)) + 64 * len(cells))
        styled = styled or next(filter(_is_shown_otherwise, row), None)
        if any(cells):
            yield line, [unescape(c).replace("\r\n", "\n") if "_x" in c else c for c in cells]
    if styled:
        notes.append(
            f"numbers and dates in {path.name} are read without their format: cell "
            f'{styled.coordinate} as "{_cell_text(styled)}". For the text as shown, save it as CSV.'
        )


def _is_shown_otherwise(cell: Any) -> bool:
    is_number = cell.value is not None and cell.data_type in "nd"
    return is_number and cell.number_format not in ("General", "0", "@")


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # such as #N/A
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits
