"""Reads JSON Lines, a JSON array, or a JSON object that wraps the list of rows.

Broken syntax in an array hides where its row ends, so it stops the run even with --skip-bad-rows.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from support.errors import RowError, UserError
from support.rows.files import (
    MAX_NESTING,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LONG,
    Row,
    Rows,
    repeated_key,
)
from support.rows.names import QUESTION, SPEAKER, TOOLS, TURNS, plain_key, recognised

_SPACE = re.compile(r"\s*")


class _Decimal(str):
    """A number that is learned as it was typed: 1.50, not 1.5."""


class _Faulty(dict[str, Any]):
    fault: RowError


def _object(items: list[tuple[str, Any]]) -> Row:
    found = dict(items)
    if len(found) < len(items):
        found = _Faulty(found)
        found.fault = repeated_key([key for key, _ in items])
    return found


# The NaN that pandas writes is a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_Decimal, parse_constant=lambda name: None
)


def with_numbers(value: Any) -> Any:
    """A value with its decimals as numbers again, ready to be written as JSON."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return float(value) if isinstance(value, _Decimal) else value


def parsed(text: str) -> Any:
    """JSON that a row holds as a string. None if it is not JSON, or breaks a row's limits."""
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return None if isinstance(_checked({"": value}, 0), RowError) else value


def held_row(value: Any) -> Row | RowError:
    """A row that did not come with a text of its own to measure."""
    row = _checked(value, 0)
    if isinstance(row, dict) and len(json.dumps(row, ensure_ascii=False)) > MAX_ROW_CHARS:
        return RowError(TOO_LONG)
    return row


def _checked(value: Any, size: int) -> Row | RowError:
    if size > MAX_ROW_CHARS:
        return RowError(TOO_LONG)
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inside: list[Any] = []
        nests = False
        for item in level:
            if isinstance(item, _Faulty):
                return item.fault
            if isinstance(item, (dict, list)):
                nests = True
                inside += item.values() if isinstance(item, dict) else item
        if not nests:
            break
        level = inside
    else:
        return RowError(TOO_DEEP)
    if not isinstance(value, dict):
        return RowError('the row is not a JSON object. Write it as {"key": "value", ...}')
    return value


def wrapper(text: str, named: Collection[str]) -> tuple[dict[str, list[Any]], Row] | None:
    """If the text is one object around lists of rows: those lists, and its other keys."""
    if not re.match(r"\s*\{", text):
        return None
    try:
        whole = _DECODER.decode(text)  # of JSON Lines, this reads only the first
    except (ValueError, RecursionError):
        return None
    lists = {key: value for key, value in whole.items() if _holds_rows(plain_key(key), value)}
    rest = {key: value for key, value in whole.items() if key not in lists}
    # A file of one row may hold a list of objects too, such as its tags.
    inner = max((recognised(rows[0], named) for rows in lists.values()), default=0)
    is_a_row = recognised(rest, named) > min(inner, 1)
    is_a_row |= any(plain_key(key) in QUESTION + TURNS for key in rest)
    return (lists, rest) if lists and not is_a_row and not isinstance(whole, _Faulty) else None


def _holds_rows(key: str, value: Any) -> bool:
    if key in (*TOOLS, "segments") or not (isinstance(value, list) and value):
        return False
    first = value[0] if isinstance(value[0], dict) else {}
    is_turn = any(plain_key(name) in SPEAKER for name in first) and recognised(first) < 2
    return bool(first) and not is_turn and (not recognised([key]) or recognised(first) > 0)


def json_rows(path: Path, text: str) -> Rows:
    if re.match(r'\s*(\[|\{\s*\n|\{\s*"[^"\n]*"\s*:\s*\[\s*\n)', text):
        return _document_rows(path, text)
    return _line_rows(text)


def _fault(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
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


def _line_rows(text: str) -> Rows:
    # Not splitlines(), which also breaks at a U+2028 inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > MAX_ROW_CHARS:
            yield number, RowError(TOO_LONG)
        elif line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their marks
            try:
                yield number, _checked(_DECODER.decode(line), len(line))
            except (ValueError, RecursionError) as error:
                yield number, RowError(_fault(error))


def _document_rows(path: Path, text: str) -> Rows:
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
        raise UserError(f"{path}, line {where}: {_fault(error)}.") from None
