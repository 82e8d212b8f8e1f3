"""How a run's folder names a file or a model, without saying where on the machine it lies.

A path is relative to the folder, and starts with a dot. A file of this project starts with
"shipped:", so any checkout finds it. Anything else is a name on the Hugging Face hub.
"""

import os
from pathlib import Path

from support.rows.reading import PROJECT, is_shipped

SHIPPED = "shipped:"


def stored_path(full: str | Path, folder: Path) -> str:
    path = Path(full)
    if not path.is_absolute():
        return path.as_posix() if full else ""
    if is_shipped(path):
        return SHIPPED + path.relative_to(PROJECT).as_posix()
    if path.anchor != folder.resolve().anchor:  # on Windows, it is on another drive
        return f"./{path.name}"
    relative = Path(os.path.relpath(path, folder.resolve())).as_posix()
    return relative if relative.startswith(".") else f"./{relative}"


def found_path(stored: str, folder: Path) -> str:
    if stored.startswith(SHIPPED):
        return str(PROJECT / stored.removeprefix(SHIPPED))
    return os.path.normpath(folder.resolve() / stored) if stored.startswith(".") else stored
