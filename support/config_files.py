"""--config FILE: settings from a file, checked as the same flags would be."""

import difflib
import json
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from support.errors import UserError, first_line
from support.settings import as_declared

MAX_BYTES = 100_000


def _each_once(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Left alone, the parsers would keep the last of two values without a word."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("a name is not one word")
        if key in found:
            raise ValueError(f'"{key}" stands twice')
        found[key] = value
    return found


class _Loader(yaml.BaseLoader):
    """Makes only strings, lists and mappings. The other loaders take 1e-4 for a word anyway."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _each_once(self.construct_pairs(node, deep))


_PARSERS: dict[str, Any] = {
    ".json": lambda text: json.loads(text, object_pairs_hook=_each_once),
    ".toml": tomllib.loads,
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _Loader)),
}
_NOTHING = ("", "~", "null", "None")  # as YAML and the flags spell None


def read_config(path: Path, settings: type) -> dict[str, Any]:
    """The file's values, by the names of the fields of `settings`."""
    known = {field.name: field for field in fields(settings) if field.name != "config"}
    values: dict[str, Any] = {}
    for key, value in _parse(path).items():
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f'Did you mean "{close[0]}"?' if close else "See --help for the names."
            raise UserError(f'{path}: "{key}" is not a setting. {remedy}')
        if name in values:
            raise UserError(f'{path}: "{key}" stands twice. Keep one.')
        try:
            values[name] = as_declared(name, None if value in _NOTHING else value, known[name].type)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    return values


def _parse(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in _PARSERS:
        raise UserError(f"{path} is no settings file. Name it .yaml, .toml or .json.")
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give --config the path of a settings file.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes. Pass a data file as --data.")
    try:
        content = _PARSERS[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{path}{where} does not parse ({problem}). Correct it.") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} holds no settings. Give each a name and a value.")
    return content or {}
