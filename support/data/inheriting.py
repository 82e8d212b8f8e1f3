"""Fills in the settings that were not given, from the run that made the model or is resumed.

Column flags also carry over to a new file, if it has those columns.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from support.checkpoint.migration import saves_folder
from support.checkpoint.recipe import FREE, Recipe, make_recipe
from support.checkpoint.run_file import RunFile, found_path, read_stored, saves_in
from support.console import say
from support.errors import UserError
from support.lm.templates import has_chat_template
from support.lm.tokenizer import read_tokenizer
from support.outputs import finished_draft
from support.rows.names import CHOSEN, QUESTION, REJECTED, REPLY, TURNS, plain_key, recognised
from support.rows.reading import SHIPPED_DATA, Source, data_paths, find_data, first_keys
from support.rows.sources import full_path, is_there
from support.settings import DataSettings, TemplateName, filled_in, flag, unset

Settings = TypeVar("Settings", bound=DataSettings)

# Each column flag, and the keys that make it needless.
_COLUMNS = {
    "prompt_column": (*QUESTION, *TURNS),
    "response_column": (*REPLY, *TURNS),
    "chosen_column": CHOSEN,
    "rejected_column": REJECTED,
}


def as_resumed(settings: Any) -> tuple[Any, dict[str, Any], Recipe]:
    """With --resume: the settings with the defaults that the run chose when it began, those
    defaults, and its recipe. The run is the one in the last save, or the finished one."""
    if not getattr(settings, "resume", False):
        return settings, {}, {}
    folder, runs = settings.output_dir, []
    states = [save / "state.json" for save in saves_in(saves_folder(folder))[-1:]]
    for path in (*states, (finished_draft(folder) or folder) / "run.json"):
        with suppress(UserError, KeyError, FileNotFoundError):  # `Saves` reports a damaged file
            stored = read_stored(path, "")
            runs.append((stored["recipe"], stored["defaults"]))
    open_flags = set(map(flag, unset(settings)))
    given = {name: v for name, v in make_recipe(settings).items() if name not in open_flags}

    def changes(run: tuple[Recipe, Any]) -> int:
        return sum(run[0].get(name, value) != value for name, value in given.items())

    # If even the nearer one differs, --resume is refused later, with only the real differences.
    recipe, chosen = min(runs, key=changes, default=({}, dict[str, Any]()))
    named = list(map(full_path, data_paths(settings.data)))
    if "data" in chosen and named in ([], [SHIPPED_DATA]):  # the shipped rows as they were then
        settings = replace(settings, data=found_path(chosen["data"], folder))
    free = (*FREE, "val_fraction") if settings.val_data else FREE
    defaults = {name: value for name, value in chosen.items() if name not in free}
    return filled_in(settings, defaults), defaults, recipe


def _earlier(run: RunFile | None) -> dict[str, Any]:
    return run.settings if run and not run.is_base_model else {}


def inherit(settings: Settings, run: RunFile | None, model: str | Path | None = None) -> Settings:
    """Settings that were not given, taken from the run that made the `model`."""
    earlier = _earlier(run)
    trained_on = earlier.get("data", [SHIPPED_DATA])
    paths = data_paths(settings.data or trained_on)
    if gone := [path for path in paths if not (settings.data or is_there(path))]:
        raise UserError(f"The model was trained on {gone[0]}, which is gone. Pass --data FILE.")
    is_same = [str(full_path(path)) for path in paths] == trained_on
    names = ["max_length", "val_fraction", "system"]
    values: dict[str, Any] = {"data": paths}
    if is_same:  # these describe that one file
        names += [*_COLUMNS, "label_is", "answer_list", "other_text"]
        names += ["val_data"] * (settings.val_fraction is None)
        values["ignore_keys"] = settings.ignore_keys or tuple(earlier.get("ignore_keys", ()))
        values["skip_bad_rows"] = settings.skip_bad_rows or bool(earlier.get("skip_bad_rows"))
    values |= {name: earlier.get(name) for name in names if name in unset(settings)}
    # A wrong path is to be reported before any tokenizer is fetched.
    if not settings.template and all(map(is_there, paths)):
        values["template"] = own_template(run, model)
    if settings.val_data or values.get("val_data"):
        values.pop("val_fraction", None)
    settings = _with_values(settings, values)
    return settings if is_same else _with_columns_of(earlier, settings, paths)


def own_template(run: RunFile | None, model: str | Path | None) -> TemplateName | None:
    """The one that a model was trained in. Prompt/completion rows get it too."""
    if run and not run.is_base_model:
        return run.template
    return "model" if model and has_chat_template(read_tokenizer(model)) else None


def _with_values(settings: Settings, values: dict[str, Any]) -> Settings:
    """Leaves out the settings that this script does not have."""
    own = {field.name for field in fields(settings)}
    return replace(settings, **{name: value for name, value in values.items() if name in own})


def for_another_file(settings: Settings, run: RunFile | None, path: Path | str) -> Settings:
    """A file beside --data, such as --val-data, may have other columns than that."""
    if given := {name: key for name in _COLUMNS if (key := getattr(settings, name))}:
        keys = first_keys(find_data(path), settings)
        if recognised(keys):
            settings = _with_values(settings, dict.fromkeys(given) | _fitting(given, keys))
    return _with_columns_of(_earlier(run), settings, path)


def _named(given: str | Sequence[str]) -> Sequence[str]:
    """The columns of a flag. --prompt-column may name several."""
    return [given] if isinstance(given, str) else given


def _plain(given: str | Sequence[str]) -> set[str]:
    return set(map(plain_key, _named(given)))


def _fitting(columns: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    """All of the flags if the file has all of their columns. Else those that it has and needs."""
    found = {name: key for name, key in columns.items() if _plain(key) <= keys}
    if found == columns:
        return found
    return {name: key for name, key in found.items() if keys.isdisjoint(_COLUMNS[name])}


def _with_columns_of(earlier: dict[str, Any], settings: Settings, source: Source) -> Settings:
    given = {key for name in _COLUMNS for key in _plain(getattr(settings, name) or ())}
    open_flags = (name for name in _COLUMNS if earlier.get(name) and not getattr(settings, name))
    columns = {name: earlier[name] for name in open_flags if not given & _plain(earlier[name])}
    keys = first_keys(source, replace(settings, **columns)) if columns else set()
    if settings.chosen_column or not keys.isdisjoint(REJECTED):  # it would hide the pairs
        columns.pop("response_column", None)
    if found := _fitting(columns, keys):
        flags = ", ".join(f"{flag(name)} {' '.join(_named(key))}" for name, key in found.items())
        say(f"Reading {data_paths(source)[0].name} as the model's own data was: {flags}.")
    return replace(settings, **found)
