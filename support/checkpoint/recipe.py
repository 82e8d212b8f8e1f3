"""A run's recipe: everything that decides which weights it ends with."""

import hashlib
import json
from pathlib import Path
from typing import Any

from support.settings import TrainSettings, flag

Recipe = dict[str, Any]

OF_TEACHER = ("teacher", "teacher_url", "teacher_system")  # a run stores only their fingerprint
# These may change when a run is resumed. The files and the model count by content, not by path.
FREE = (
    *("data", "val_data", "skip_bad_rows", "model", "output_dir", "tokens_dir"),
    *("resume", "save_every", "keep_last", "log_every", "eval_every", "report_to"),
    *("device", "gradient_checkpointing", "attention", "overwrite", *OF_TEACHER),
)
_CONTENTS = {
    "data": "the text of --data",
    "val_data": "the text of --val-data",
    "held_out": "the validation rows",
    "model": "--model",
    "weights": "the weights of --model",
    "teacher": "the teacher or its system prompt",
    "reward_file": "the file of --reward",
    "tools_file": "the file of --tools",
}
# What became of the data's text. These differ only if the code that reads it has changed.
_ROWS = ("held_out", "rows", "rows_left_out", "templated_completions")


def chooses_best(settings: TrainSettings) -> bool:
    """Whether the run may end with the weights of an earlier step."""
    return bool(settings.keep_best or settings.patience or getattr(settings, "check_prompts", 0))


def make_recipe(settings: TrainSettings, **facts: object) -> Recipe:
    flags = {name: value for name, value in vars(settings).items() if name not in FREE}
    if "reward" in flags:  # its file or folder counts by content too
        flags["reward"] = [(Path(name).name, weight) for name, weight in flags["reward"]]
    if flags.get("tools"):
        flags["tools"] = flags["tools"].name
    if chooses_best(settings):
        flags["eval_every"] = settings.eval_every
    return json.loads(json.dumps(facts | {flag(name): value for name, value in flags.items()}))


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _differing(stored: Recipe, now: Recipe) -> list[str]:
    """Only what both record can be compared."""
    return [name for name in stored if name in now and stored[name] != now[name]]


def rows_differ(stored: Recipe, now: Recipe) -> bool:
    return not set(_ROWS).isdisjoint(_differing(stored, now))


def is_mended(stored: Recipe, now: Recipe) -> bool:
    """Whether the text of the reward's Python file has changed."""
    return ".py:" in str(now.get("--reward")).lower() and "reward_file" in _differing(stored, now)


def describe_changes(stored: Recipe, now: Recipe) -> str:
    """What keeps a run from going on. Other rows do not, unless they are held out."""
    allowed = set(_ROWS) - ({"held_out"} if now["held_out"] else set())
    allowed |= {"reward_file"} if is_mended(stored, now) else set()

    def shown(value: object) -> str:
        return "not set" if value in (None, []) else str(value)

    return "; ".join(
        f"{_CONTENTS[name]} changed"
        if name in _CONTENTS
        else f"{name} was {shown(stored[name])} and is now {shown(now[name])}"
        for name in _differing(stored, now)
        if name not in allowed
    )
