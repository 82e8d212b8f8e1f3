"""What a save remembers of the rows, such as sampled pairs. It lies beside the model's folder.

For checkpoints/dpo/saves-X/step-5 it is checkpoints/dpo.resume/saves-X.step-5.json.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from support.atomic import replacing
from support.errors import UserError
from support.siblings import beside


def _folder(output_dir: Path) -> Path:
    return beside(output_dir, "resume")


def _file(save: Path) -> Path:
    return _folder(save.parent.parent) / f"{save.parent.name}.{save.name}.json"


def write_remembered(save: Path, remembered: dict[str, Any]) -> None:
    if remembered:
        with replacing(_file(save)) as draft:
            draft.write_text(json.dumps(remembered), encoding="utf-8")


def read_remembered(save: Path) -> dict[str, Any]:
    try:
        return json.loads(_file(save).read_bytes())
    except (FileNotFoundError, ValueError):
        raise UserError(
            f"{save} needs {_file(save)}, which is missing or damaged. Put that back, or drop "
            "--resume to start afresh."
        ) from None


def forget_deleted_saves(output_dir: Path) -> None:
    for file in _folder(output_dir).glob("saves-*.step-*.json"):
        if not output_dir.joinpath(*file.stem.split(".")).exists():
            file.unlink()
    with suppress(OSError):
        _folder(output_dir).rmdir()  # if it is now empty
