"""Reads a table into rows: CSV, TSV or a sheet of an Excel workbook.

A title above known column names is passed over. An unclosed quote hides where its row ends, so it
stops the run even with --skip-bad-rows.
"""

import csv
import io
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from support.console import count, excerpt
from support.errors import RowError, UserError
from support.rows import files
from support.rows.fields import Numeral, Unreadable
from support.rows.files import MAX_ROW_CHARS, MOST_HELD, TOO_LONG, Rows, TextFile, check_size
from support.rows.names import plain_key, recognised
from support.rows.number_formats import general, shown_number, shown_text
from support.settings import require

TITLE_LINES = 20  # how far down a header is looked for

_Lines = Iterable[tuple[int, list[str]]]

_XML = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
# What writers escape: a control character, the _ of a text that looks like an escape, and halves of
# a character. Any other, such as the _x1024_ of a file's name, is text that was left unescaped.
_ESCAPE = re.compile("_x((?i:00[01][0-9a-f]|005f|d[89a-f][0-9a-f]{2}|fff[ef]))_")
_ERROR = re.compile(r"#(N/A|NAME\?|(NULL|DIV/0|VALUE|REF|NUM|SPILL|CALC|ERROR)!)")
_LOCAL_DATES = (14, 22)  # built-in formats that follow the computer's region
_CELL_BYTES = 64  # a gap takes no room in the file, but does in memory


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
        elif any(cell.strip() for cell in cells[len(header) :]):
            remedy = f"Quote cells that hold {separator!r}" if separator else "Name each column"
            remedy += ", and delete any title above the column names"
            yield line, RowError(f"{len(cells)} cells, but the header has {len(header)}. {remedy}")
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
    start += _header_at(path, split, named, notes)
    first = text.start.split("\n", start)[-1].lstrip().partition("\n")[0]
    unquoted = re.sub('"[^"]*"', "", first)
    usual = "\t,;" if files.file_type(path) in (".tsv", ".txt") else ",;\t"
    separator = hint[2] if hint else max(usual, key=unquoted.count)
    lines: Iterator[str] = islice(text.lines(), start, None)
    if separator == "\t" and _has_a_row_to_a_line(path, start):
        # Programs write these with no quoting, so a stray quote is only text.
        lines = (re.sub("[^\t]+", _quoted_cell, line) if '"' in line else line for line in lines)
    cells = _csv_lines(path, chain([""] * start, lines), separator, separator + " " in first)
    return _under_header(path, cells, notes, separator)


def _has_a_row_to_a_line(path: Path, start: int) -> bool:
    lines = islice(TextFile(path).lines(), start, None)
    return len({line.count("\t") for line in lines if line}) < 2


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


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles that it does not know
            yield
    except UserError:
        raise
    except Exception as error:  # a damaged workbook can raise nearly anything
        raise files.unreadable(path, "an Excel workbook", error) from None


class Workbook:
    """Gives each cell of an Excel file as its owner sees it.

    openpyxl's own cells do not tell which are merged (unless the whole workbook is held in memory),
    or that a value stands for a formula. So its parser is called here directly.
    """

    def __init__(self, path: Path) -> None:
        files.check_data_file(path)
        require(f"Reading {path}", "openpyxl")
        from openpyxl.reader.excel import ExcelReader

        self.path, content = path, io.BytesIO(path.read_bytes())  # so that no file stays open
        with _reading(path):
            check_size(path, sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
            reader = ExcelReader(content, read_only=True, data_only=True, keep_links=False)
            reader.read_strings = lambda: None  # it would undo some escapes, and not others
            reader.read()
            self._book, self._strings = reader.wb, _shared_strings(reader)
            # A program that cannot calculate stores a 0 for each formula, and sets this.
            about = reader.archive.read(reader.parser.workbook_part_name)
            self._is_uncalculated = bool(re.search(rb"""fullCalcOnLoad=["'](1|true)""", about))

    def sheets(self, named: Collection[str]) -> dict[str, int]:
        """The visible ones that have cells, and how many known names each has, up to two."""
        known = {}
        with _reading(self.path):
            for sheet in self._book.worksheets:
                top = list(islice(self._lines(self._parser(sheet)), TITLE_LINES))
                if top and sheet.sheet_state == "visible":
                    known[sheet.title] = max(min(recognised(cells, named), 2) for _, cells in top)
        return known

    def rows(self, name: str, named: Collection[str], notes: list[str]) -> Rows:
        with _reading(self.path):
            parser = self._parser(self._book[name])
            lines = list(self._lines(parser))
            if parser.merged_cells:
                self._fill_merged(lines, parser.merged_cells.mergeCell)
        about = (parser.row_dimensions.get(str(line), {}) for line, _ in lines)
        if hidden := sum(each.get("hidden") in ("1", "true") for each in about):
            rows = count(hidden, "row")
            notes.append(f"{self.path.name} hides {rows}. Hidden rows are read too.")
        start = _header_at(self.path, [cells for _, cells in lines[:TITLE_LINES]], named, notes)
        return _under_header(self.path, lines[start:], notes)

    def _parser(self, sheet: Any) -> Any:
        from openpyxl.worksheet._reader import WorkSheetParser

        parser = WorkSheetParser(sheet._get_source(), self._strings, data_only=True)
        parse = parser.parse_cell
        parser.parse_cell = lambda xml: parse(xml) | {"formula": xml.findtext(f"{_XML}f")}
        return parser

    def _lines(self, parser: Any) -> Iterator[tuple[int, list[str]]]:
        size = 0
        for line, row in parser.parse():
            texts = {cell["column"]: text for cell in row if (text := self._text(cell))}
            cells = [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]
            # Many cells can share one stored string.
            size += sum(map(len, cells)) + _CELL_BYTES * (len(cells) + 1)
            check_size(self.path, size)
            if cells:
                yield line, cells

    def _fill_merged(self, lines: list[tuple[int, list[str]]], areas: Any) -> None:
        """A merged cell counts for every row beside it that has a cell of its own."""
        numbers, size = [line for line, _ in lines], 0
        for area in areas:
            top, end = bisect_left(numbers, area.min_row), bisect_right(numbers, area.max_row)
            first, text = area.min_col - 1, ""
            for line, cells in lines[top:end]:
                cells += [""] * (area.min_col - len(cells))
                text = cells[first] if line == area.min_row else text
                # Some programs keep what the merged cell covers.
                cells[first : area.max_col] = [text] + [""] * len(cells[first + 1 : area.max_col])
                check_size(self.path, size := size + len(text) + _CELL_BYTES * len(cells))

    def _text(self, cell: dict[str, Any]) -> str:
        value, kind, has_formula = cell["value"], cell["data_type"], cell["formula"] is not None
        is_missing = value is None and kind != "str"  # the formula's result may be ""
        if has_formula and (is_missing or (self._is_uncalculated and kind == "n" and value == 0)):
            cause = "has a formula with no stored value. Recalculate it in Excel, and save"
            return _refused(cell, f"={cell['formula']}", cause)
        if value is None:
            return ""
        if kind == "e" or (has_formula and _ERROR.fullmatch(str(value))):
            return _refused(cell, value, f"shows the error {excerpt(value, 20)}. Mend it")
        if isinstance(value, bool):
            return str(value).upper()
        number, code = self._format(cell["style_id"] or 0)
        if isinstance(value, str):
            return shown_text(_unescaped(value), code)
        return self._number_text(cell, number, code)

    def _format(self, style: int) -> tuple[int, str]:
        """Its number and its code. Some regions have built-in ones whose code is not known."""
        from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE

        number = self._book._cell_styles[style].numFmtId
        if number >= BUILTIN_FORMATS_MAX_SIZE:
            return number, self._book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE]
        # openpyxl's codes lack the semicolons of the accounting format, and the colon of mm:ss.0.
        return number, BUILTIN_FORMATS.get(number, "").replace(")_(", ");_(").replace("mms", "mm:s")

    def _number_text(self, cell: dict[str, Any], number: int, code: str) -> str:
        from openpyxl.utils.datetime import from_excel, to_excel

        epoch, value = self._book.epoch, cell["value"]
        value = to_excel(value, epoch) if cell["data_type"] == "d" else value
        if code == "General":
            return Numeral(general(value))
        text, remedy = general(value), 'Choose another, or save the sheet as "CSV UTF-8"'
        cause = f"has a number format that is not understood ({excerpt(code, 40) or number})"
        with suppress(ValueError, ArithmeticError):
            if number in _LOCAL_DATES:
                text = str(from_excel(value, epoch)).removesuffix(" 00:00:00")
                cause = "has a date format that each computer shows in its own way"
                remedy = 'Give it the custom format yyyy-mm-dd, or save the sheet as "CSV UTF-8"'
            elif code:
                shown = shown_number(value, code, epoch)
                return Numeral(shown) if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", shown) else shown
        return _refused(cell, text, f"{cause}. {remedy}")


def _shared_strings(reader: Any) -> list[str]:
    """As they are stored, with their escapes."""
    from openpyxl.cell.text import Text
    from openpyxl.xml.constants import SHARED_STRINGS
    from openpyxl.xml.functions import iterparse

    strings, part = [], reader.package.find(SHARED_STRINGS)
    for _, node in iterparse(reader.archive.open(part.PartName[1:])) if part else ():
        if node.tag == f"{_XML}si":
            strings.append(Text.from_tree(node).content)
            node.clear()
    return strings


def _unescaped(text: str) -> str:
    if "_x" in text:
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return text.replace("\r\n", "\n")


def _refused(cell: dict[str, Any], text: str, cause: str) -> str:
    from openpyxl.utils import get_column_letter

    refused = Unreadable(text)
    refused.cause = f"cell {get_column_letter(cell['column'])}{cell['row']} {cause}"
    return refused
