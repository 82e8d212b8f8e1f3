"""Reads a table into rows: CSV, TSV or a sheet of an Excel workbook.

A title above known column names is passed over. An unclosed quote hides where its row ends, so it
stops the run even with --skip-bad-rows.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from support.console import count
from support.errors import RowError, UserError
from support.rows.files import MAX_ROW_CHARS, MOST_HELD, TOO_LONG, Rows, TextFile, file_type
from support.rows.names import plain_key, recognised

TITLE_LINES = 20  # how far down a header is looked for
_PYTHON_TURNS = re.compile(r"\[\s*\{\s*'(role|content|from)'\s*:")

_Lines = Iterable[tuple[int, list[str]]]


def header_at(path: Path, top: list[list[str]], named: Collection[str], notes: list[str]) -> int:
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


def under_header(path: Path, lines: _Lines, notes: list[str], separator: str = "") -> Rows:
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


def table_rows(text: TextFile, named: Collection[str], notes: list[str]) -> Rows:
    """`named` are the columns that flags name, and `notes` receives what the user should know."""
    path, top = text.path, text.start.split("\n", TITLE_LINES)[:TITLE_LINES]
    hint = re.match(r"(\s*)sep=(.)\n", text.start)  # a line that Excel reads as the separator
    start = hint[1].count("\n") + 1 if hint else 0
    split = [re.split("[,;\t]", line[:10_000].replace('"', "")) for line in top[start:]]
    start += header_at(path, split, named, notes)
    first = text.start.split("\n", start)[-1].lstrip().partition("\n")[0]
    unquoted = re.sub('"[^"]*"', "", first)
    usual = "\t,;" if file_type(path) in (".tsv", ".txt") else ",;\t"
    separator = hint[2] if hint else max(usual, key=unquoted.count)
    lines: Iterator[str] = islice(text.lines(), start, None)
    if separator == "\t" and _has_a_row_to_a_line(path, start):
        # Programs write these with no quoting, so a stray quote is only text.
        lines = (re.sub("[^\t]+", _quoted_cell, line) if '"' in line else line for line in lines)
    cells = _csv_lines(path, chain([""] * start, lines), separator, separator + " " in first)
    return under_header(path, cells, notes, separator)


def _has_a_row_to_a_line(path: Path, start: int) -> bool:
    tabs = (line.count("\t") for line in islice(TextFile(path).lines(), start, None) if line)
    first = next(tabs, 0)
    return all(each == first for each in tabs)


def _quoted_cell(cell: re.Match[str]) -> str:
    as_is = '"' not in cell[0] or re.fullmatch(r' ?"(?:[^"]|"")*+"', cell[0])
    return cell[0] if as_is else '"' + cell[0].replace('"', '""') + '"'


def _csv_lines(path: Path, lines: Iterable[str], separator: str, spaced: bool) -> _Lines:
    line, held = 1, 0

    def within_limit(text: str) -> str:
        nonlocal held
        if (held := held + len(text) + 1) > MOST_HELD:
            raise UserError(f"{path}, line {line}: {TOO_LONG}.")
        return text + "\n"

    csv.field_size_limit(MAX_ROW_CHARS)
    reader = csv.reader(
        map(within_limit, lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    try:
        for cells in reader:
            yield line, cells
            line, held = reader.line_num + 1, 0
    except csv.Error as error:
        quotes = 'a quote is not closed. Put the whole cell in quotes, with "" for each " in it'
        fault = TOO_LONG if "field limit" in str(error) else quotes
        raise UserError(f"{path}, line {line}: {fault}.") from None
