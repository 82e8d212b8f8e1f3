"""The values of a row that are more than plain JSON."""

import json
from typing import Any

from support.errors import RowError


class Numeral(str):
    """A number that is learned as it was typed: 1.50, not 1.5."""

    __slots__ = ()


class Unreadable(str):
    """A cell that cannot be learned as its owner sees it. It spoils only a row that needs it."""

    cause: str


class Binary(dict[str, int]):
    """Stands for bytes, which are never text to learn."""


def unreadable_cell(text: str, cause: str) -> Unreadable:
    cell = Unreadable(text)
    cell.cause = cause
    return cell


def readable(value: Any) -> Any:
    if isinstance(value, Unreadable):
        raise RowError(value.cause)
    return value


def with_numbers(value: Any) -> Any:
    """A copy with its numerals as numbers again, ready to be written as JSON."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, Numeral) else value
