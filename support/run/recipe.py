"""A run's recipe: everything that decides which weights it ends with."""

import hashlib
import json
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from support.settings import flag, flag_values

Recipe = dict[str, Any]

# These may change when a run is resumed. The files and the model count by content, not by path.
_FREE = (
    "data more_data val_data model output_dir device resume save_every keep_last log_every "
    "eval_every report_to gradient_checkpointing skip_bad_rows attention tokens_dir"
)
_CONTENTS = {
    "data": "the text of --data",
    "held_out": "the held-out rows",
    "model": "--model",
    "weights": "the weights of --model",
    "reward_file": "the file of --reward",
}


def make_recipe(settings: Any, **facts: object) -> Recipe:
    free = _FREE.split()
    flags = {name: value for name, value in flag_values(settings).items() if name not in free}
    if settings.keep_best:
        flags["eval_every"] = settings.eval_every
    return _as_stored(facts | {flag(name): value for name, value in flags.items()})


def brought_up_to_date(stored: Recipe, now: Recipe, settings: Any) -> Recipe:
    """`stored`, with what did not exist yet filled in as such a run behaved.

    That is a setting's default, or else the value under "older" in its field's metadata. A fact
    that was not recorded is taken to be unchanged.
    """
    older = {
        flag(field.name): field.metadata.get("older", _default(field)) for field in fields(settings)
    }
    filled = _as_stored({name: older.get(name, now[name]) for name in now} | stored)
    if now.keys() - stored.keys():  # a flag that is now unset by default then had that value
        filled |= {
            name: None for name in now if now[name] is None and filled[name] == older.get(name)
        }
    return filled


def stored_recipes(folder: Path) -> bytes:
    """The files that hold a recipe, of the folder's saves and its finished run, to search in."""
    paths = [*folder.glob("saves-*/*/state.json"), *folder.glob("run.json")]
    return b"".join(path.read_bytes() + b"\n" for path in paths)


def began_before(folder: Path, name: str) -> bool:
    """Whether the folder holds only runs that were made before this setting existed."""
    stored = stored_recipes(folder)
    return bool(stored) and flag(name).encode() not in stored


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _as_stored(recipe: Recipe) -> Recipe:
    return json.loads(json.dumps(recipe, default=str))


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def describe_changes(earlier: Recipe, now: Recipe) -> str:
    def shown(value: object) -> str:
        return "not set" if value is None else str(value)

    return "; ".join(
        f"{_CONTENTS[name]} changed"
        if name in _CONTENTS
        else f"{name} was {shown(earlier.get(name))} and is now {shown(now.get(name))}"
        for name in {**earlier, **now}
        if earlier.get(name) != now.get(name)
    )
