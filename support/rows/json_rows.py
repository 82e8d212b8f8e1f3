"""Reads JSON Lines, a JSON array, or a JSON object that wraps the list of rows.

Broken syntax in an array hides where its row ends, so it stops the run even with --skip-bad-rows.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from support.errors import RowError, UserError
from support.rows import files
from support.rows.fields import Numeral
from support.rows.files import MAX_ROW_CHARS, TOO_LONG, Row, Rows, TextFile
from support.rows.names import QUESTION, SPEAKER, TOOLS, TURNS, plain_key, recognised

_SPACE = re.compile(r"\s*")
_NO_OBJECT = 'the row is not a JSON object. Write it as {"key": "value", ...}'


class _Faulty(dict[str, Any]):
    fault: RowError


def _object(items: list[tuple[str, Any]]) -> Row:
    found = dict(items)
    if len(found) < len(items):
        found = _Faulty(found)
        found.fault = files.repeated_key([key for key, _ in items])
    return found


# The NaN that pandas writes is a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=Numeral, parse_constant=lambda name: None
)


def parsed(text: str) -> Any:
    """JSON that a row holds as a string. None if it is not JSON, or breaks a row's limits."""
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return None if isinstance(_checked({"": value}), RowError) else value


def held_row(value: Any) -> Row | RowError:
    """A row that did not come with a text of its own to measure."""
    row = _checked(value)
    is_long = isinstance(row, dict) and len(json.dumps(row, ensure_ascii=False)) > MAX_ROW_CHARS
    return RowError(TOO_LONG) if is_long else row


def _checked(value: Any) -> Row | RowError:
    level = [value]
    for _ in range(files.MAX_NESTING + 1):
        if not (nests := [item for item in level if isinstance(item, (dict, list))]):
            return value if isinstance(value, dict) else RowError(_NO_OBJECT)
        level = []
        for nest in nests:
            if isinstance(nest, _Faulty):
                return nest.fault
            level += nest.values() if isinstance(nest, dict) else nest
    return RowError(files.TOO_DEEP)


class _Cursor:
    """A place in a JSON text, of which only the next stretch is held. A fault names its line."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._position, self._is_whole = pieces, "", 0, False
        self.line = 1

    def _read_on(self) -> None:
        # Keep the start of the line, if it is near, so that an error can name its column.
        start = self._text.rfind("\n", max(self._position - 10_000, 0), self._position) + 1
        start = start or self._position
        piece = next(self._pieces, "")
        self._text, self._position = self._text[start:] + piece, self._position - start
        self._is_whole = not piece

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def next_character(self) -> str:
        """Goes past any space. At the end of the text it is ""."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._move_to(space.end() if space else self._position)
            if self._position < len(self._text) or self._is_whole:
                return self._text[self._position : self._position + 1]
            self._read_on()

    def _broken(self, error: ValueError | RecursionError) -> RowError:
        line = self.line + self._text.count("\n", self._position, getattr(error, "pos", 0))
        return RowError(f"line {line}: {_fault(error)}")

    def take(self, *expected: str) -> str:
        if (found := self.next_character()) not in expected:
            wanted = "Expecting " + " or ".join(map(repr, expected))
            raise self._broken(json.JSONDecodeError(wanted, self._text, self._position))
        self._position += 1
        return found

    def peek(self, skip: int = 0) -> tuple[Any, int]:
        """The value that starts `skip` characters on, and its length."""
        self.next_character()
        for ahead in (MAX_ROW_CHARS, files.MOST_HELD):
            while len(self._text) - self._position <= ahead and not self._is_whole:
                self._read_on()
            space = _SPACE.match(self._text, self._position + skip)
            try:
                value, end = _DECODER.raw_decode(self._text, space.end() if space else 0)
                return value, end - self._position
            except (ValueError, RecursionError) as error:
                is_near_end = getattr(error, "pos", 0) > len(self._text) - 20
                if self._is_whole or not (is_near_end or str(error).startswith("Unterminated")):
                    raise self._broken(error) from None
        raise RowError(f"line {self.line}: {TOO_LONG}")

    def value(self) -> tuple[int, Any, int]:
        """The line that the next value starts on, the value, and its length."""
        value, size = self.peek()
        line = self.line
        self._move_to(self._position + size)
        return line, value, size

    def items(self) -> Iterator[tuple[int, Any, int]]:
        """Each value of the array that comes next."""
        self.take("[")
        mark = self.take("]") if self.next_character() == "]" else ","
        while mark == ",":
            yield self.value()
            mark = self.take(",", "]")


def _only_object(cursor: _Cursor) -> Row | None:
    """Only a list of rows may be longer than a row."""
    members: list[tuple[str, Any]] = []
    cursor.take("{")
    while not members or cursor.take(",", "}") == ",":
        key, value = cursor.value()[1], None
        cursor.take(":")
        if not isinstance(key, str):
            return None
        if cursor.next_character() == "[":
            with suppress(RowError):  # an empty list has no first item
                value = [cursor.peek(skip=1)[0]]
        is_rows = _holds_rows(plain_key(key), value)
        value = [item for _, item, _ in cursor.items()] if is_rows else cursor.value()[1]
        members.append((key, value))
    return None if cursor.next_character() else _object(members)


def wrapper(text: TextFile, named: Collection[str]) -> tuple[dict[str, list[Any]], Row] | None:
    """If the text is one object around lists of rows: those lists, and its other keys."""
    whole = None
    with suppress(RowError):  # it is then read as rows, which names the fault
        whole = _only_object(_Cursor(text.ahead())) if re.match(r"\s*\{", text.start) else None
    if whole is None or isinstance(whole, _Faulty):
        return None
    lists = {key: value for key, value in whole.items() if _holds_rows(plain_key(key), value)}
    rest = {key: value for key, value in whole.items() if key not in lists}
    # A file of one row may hold a list of objects too, such as its tags.
    inner = max((recognised(rows[0], named) for rows in lists.values()), default=0)
    is_a_row = recognised(rest, named) > min(inner, 1)
    is_a_row |= any(plain_key(key) in QUESTION + TURNS for key in rest)
    return (lists, rest) if lists and not is_a_row else None


def _holds_rows(key: str, value: Any) -> bool:
    if key in (*TOOLS, "segments") or not (isinstance(value, list) and value):
        return False
    first = value[0] if isinstance(value[0], dict) else {}
    is_turn = any(plain_key(name) in SPEAKER for name in first) and recognised(first) < 2
    return bool(first) and not is_turn and (not recognised([key]) or recognised(first) > 0)


def json_rows(text: TextFile) -> Rows:
    if re.match(r'\s*(\[|\{\s*\n|\{\s*"[^"\n]*"\s*:\s*\[\s*\n)', text.start):
        return _document_rows(text)
    return _line_rows(text)


def _fault(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return files.TOO_DEEP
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


def _line_rows(text: TextFile) -> Rows:
    for number, line in enumerate(text.lines(), start=1):
        if len(line) > MAX_ROW_CHARS:
            yield number, RowError(TOO_LONG)
        elif line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their marks
            try:
                yield number, _checked(_DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield number, RowError(_fault(error))


def _document_rows(text: TextFile) -> Rows:
    """Rows of arrays, or indented objects one after another."""
    cursor = _Cursor(text.pieces())
    try:
        while first := cursor.next_character():
            for line, value, size in cursor.items() if first == "[" else [cursor.value()]:
                yield line, RowError(TOO_LONG) if size > MAX_ROW_CHARS else _checked(value)
    except RowError as fault:
        raise UserError(f"{text.path}, {fault}.") from None
