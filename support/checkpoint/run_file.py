"""run.json: what a checkpoint was trained from, on and with, for the steps that come after it.

It names a file or a model without saying where on the machine that lies. A path is relative to the
run's folder, and starts with a dot. A file of this project starts with "shipped:", so any checkout
finds it. Where the way from the folder would spell out the user's home, the path starts with "~/".
Anything else is a name on the Hugging Face hub, or of a reward.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from support.checkpoint.migration import FORMAT_VERSION, SHIPPED, migrate
from support.errors import UserError
from support.lm.hub import is_local, model_folder
from support.outputs import beside
from support.rows.reading import PROJECT, is_shipped
from support.rows.records import Record
from support.settings import TemplateName


@dataclass(frozen=True, kw_only=True)
class RunFile:
    """A prompt's key is its hash, Record.key."""

    id: str  # a hash of the recipe. `is_parent` compares the weights as well.
    method: str  # as the training script names it
    parent: str  # the model that this run started from, or "" for random weights
    parent_id: str  # the `id` of the parent's run, or "" if it had none
    base: str  # the model that post-training started from
    template: TemplateName  # the one that was used
    settings: dict[str, Any]  # every flag, resolved
    defaults: dict[str, Any]  # those of them that the run chose itself
    recipe: dict[str, Any]  # what --resume compares
    step: int  # the step whose weights the folder holds
    reply_limit: int | None  # tokens for the longest answer that it was shown, with room to spare
    data_fingerprint: str  # SHA-256 of the data file's text
    held_out: list[str]  # keys of the prompts that this run held out
    trained_on: set[str]  # keys of the prompts that this run, or one before it, trained on
    trained_openings: set[str]  # those of them that stand for every row with that opening_key
    initial_metrics: dict[str, float]  # on validation data, before the first step
    is_base_model: bool  # then it hands no data or template on
    has_reference: bool  # whether it was trained against its parent
    files: list[str]  # what the run wrote in the folder, and a later one moves aside
    beside: list[str]  # its files of rows. For pairs.jsonl, that is FOLDER.pairs.jsonl.
    held_out_pairs: str | None  # the one of them that evaluation ranks
    titles: dict[str, str]  # of the panels of its plot, by metric
    multi_turn: bool | None = None  # whether it, or a run before it, was trained on conversations
    labels: list[str] | None = None  # the only answers that it was taught, if they are a closed set
    separators: tuple[str, str] | None = None  # of the JSON that it was taught, if all had the same

    def has_trained_on(self, row: Record) -> bool:
        """In whichever file, and under whichever system prompt."""
        return row.is_among(self.trained_on) or self.has_opening_of(row)

    def has_opening_of(self, row: Record) -> bool:
        return bool(self.trained_openings) and row.opening_key in self.trained_openings

    def rows_file(self, folder: str | Path, name: str) -> Path:
        folder = Path(folder).expanduser()
        return beside(folder, name) if name in self.beside else folder / name

    def to_json(self, folder: Path) -> str:
        """As it is to stand in `folder`."""
        fields = asdict(self._with_paths(partial(stored_path, folder=folder)))
        content = {"format_version": FORMAT_VERSION, **fields}
        return json.dumps(content, indent=1, default=sorted) + "\n"

    def _with_paths(self, convert: Callable[[str], str]) -> "RunFile":
        settings = dict(self.settings)
        settings["data"] = list(map(convert, settings["data"]))
        for name in ("val_data", "tools"):
            settings[name] = settings.get(name) and convert(settings[name])
        settings["reward"] = [(convert(name), w) for name, w in settings.get("reward", ())]
        parent, base = convert(self.parent), convert(self.base)
        return replace(self, parent=parent, base=base, settings=settings)


_RUN_FILE = TypeAdapter(RunFile)


def read_run(model: str | Path) -> RunFile | None:
    """None for a model that was not trained here."""
    return run_in(model_folder(model)) if is_local(model) else None


def run_in(folder: Path) -> RunFile | None:
    """The finished run in a folder, whose weights may be gone."""
    path = folder / "run.json"
    if not path.is_file():
        return None
    content = read_stored(path, f"{path} is damaged or another program's. Move it away.")
    try:
        return _RUN_FILE.validate_python(content)._with_paths(partial(found_path, folder=folder))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        name = error.errors()[0]["loc"][0] if isinstance(error, ValidationError) else "settings"
        raise UserError(f'{path}: "{name}" is damaged. Train again, or delete the file.') from None


def read_stored(path: Path, if_damaged: str) -> dict[str, Any]:
    """A run.json or a state.json, in today's format."""
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] <= FORMAT_VERSION:
            return migrate(content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(if_damaged) from None
    raise UserError(f"{path} was written by a newer fine-tune-llm. Update this copy.")


def saves_in(folder: Path) -> list[Path]:
    """Earliest first."""
    found = (path.parent for path in folder.glob("step-*/state.json"))
    steps = {int(save.name[5:]): save for save in found if save.name[5:].isdecimal()}
    return [steps[step] for step in sorted(steps)]


def read_metrics(folder: str | Path) -> list[dict[str, float]]:
    path = Path(folder) / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError:
        raise UserError(f"{path} is damaged. Delete it to go on without its curves.") from None


# Paths


def stored_path(full: str | Path, folder: Path) -> str:
    path = Path(full)
    if not path.is_absolute():
        return path.as_posix() if full else ""
    if is_shipped(path):
        return SHIPPED + path.relative_to(PROJECT).as_posix()
    if path.is_relative_to(home := _home()) and not folder.resolve().is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    if path.anchor != folder.resolve().anchor:  # on Windows, it is on another drive
        return f"./{path.name}"
    relative = Path(os.path.relpath(path, folder.resolve())).as_posix()
    return relative if relative.startswith(".") else f"./{relative}"


def found_path(stored: str, folder: Path) -> str:
    if stored.startswith(SHIPPED):
        return str(PROJECT / stored.removeprefix(SHIPPED))
    if stored.startswith("~/"):
        return str(_home() / stored[2:])
    return os.path.normpath(folder.resolve() / stored) if stored.startswith(".") else stored


def shown_path(name: str | Path) -> str:
    """For a file that people read: the way from the working directory, or else the last part."""
    path = Path(name)
    if not (path.is_absolute() or ".." in path.parts):
        return str(name)
    path, here = path.resolve(), Path.cwd().resolve()
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else path.name


def _home() -> Path:
    return Path(os.path.expanduser("~")).resolve()  # noqa: PTH111 (never raises)
