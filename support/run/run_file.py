"""run.json: what a checkpoint was trained from, on and with, for the steps that come after it."""

import json
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from support.errors import UserError
from support.lm.hub import is_local, model_folder
from support.run.recipe import fingerprint
from support.settings import SFT_DIR, STAGES, TemplateName

FORMAT_VERSION = 1
ROLES = {"pretrain": (True, False), "dpo": (False, True)}


@dataclass
class Run:
    """The file also has "format_version", and "files": what the run wrote, and a later one may
    replace. A prompt's key is its hash, Record.key."""

    method: str  # as the training script names it
    parent: str  # the model that this run started from, or "" for random weights
    parent_id: str  # the `id` of the parent's run, or "" if it had none
    base: str  # the model that post-training started from
    template: TemplateName  # the one that was used
    settings: dict[str, Any]  # every flag
    recipe: dict[str, Any]  # what --resume compares
    step: int  # the step whose weights the folder holds
    data_fingerprint: str  # SHA-256 of the data file's text
    held_out: list[str]  # keys of the prompts that this run held out
    trained_on: list[str]  # keys of the prompts that this run, or one before it, trained on
    initial_metrics: dict[str, float]  # on held-out data, before the first step
    is_base_model: bool | None = None  # then it hands no data or template on
    has_reference: bool | None = None  # whether it was trained against its parent

    def __post_init__(self) -> None:
        if self.is_base_model is None:
            self.is_base_model, self.has_reference = ROLES.get(self.method, (False, False))

    @property
    def id(self) -> str:
        """Changes when the folder is trained again with other data or settings."""
        return fingerprint(self.recipe)

    @property
    def is_post_training(self) -> bool:
        return not self.is_base_model

    def write(self, folder: Path, files: list[str]) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self), "files": files}
        text = json.dumps(content, indent=1, default=str)
        (folder / "run.json").write_text(text + "\n", encoding="utf-8")


def latest_checkpoint() -> str:
    made = (path for path in reversed(STAGES) if (path / "config.json").is_file())
    return str(next(made, SFT_DIR))


def read_run(model: str | Path) -> Run | None:
    """None for a model that was not trained here."""
    if not is_local(model):
        return None
    path = model_folder(model) / "run.json"
    return parse_run(path) if path.is_file() else None


def parse_run(path: Path) -> Run:
    """A field with a default came after the first release, so a file may lack it."""
    content = read_run_file(path)
    present = [
        field
        for field in fields(Run)
        if field.name in content or field.default is field.default_factory is MISSING
    ]
    for field in present:
        value = content.get(field.name)
        if field.name == "template":
            sound = value in get_args(TemplateName)
        else:
            sound = isinstance(value, _outermost(field.type))
        if not sound:
            raise UserError(f'{path}: "{field.name}" is damaged. Train again, or delete the file.')
    return Run(**{field.name: content[field.name] for field in present})


def _outermost(annotation: Any) -> Any:
    """list for list[str], and so on: what isinstance can test."""
    if isinstance(annotation, UnionType):
        return tuple(map(_outermost, get_args(annotation)))
    return get_origin(annotation) or annotation


def read_run_file(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is damaged or another program's. Move it away.") from None
    if newer:
        raise UserError(f"{path} was written by a newer fine-tune-llm. Update this copy.")
    return content


def read_metrics(folder: str | Path) -> list[dict[str, float]]:
    path = Path(folder) / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError:
        raise UserError(f"{path} is damaged. Delete it to go on without its curves.") from None


def held_out_losses(lines: list[dict[str, float]]) -> list[tuple[int, float]]:
    """(step, loss) at each check. For a run that learns by a reward, it is minus the reward."""
    return [
        (int(line["step"]), float(line["val_loss"] if "val_loss" in line else -line["val_reward"]))
        for line in lines
        if "val_loss" in line or "val_reward" in line
    ]
