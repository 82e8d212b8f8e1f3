"""A run on an earlier release's training_data.jsonl, and what follows it, keeps those rows."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from support.console import say
from support.rows.reading import PROJECT, SHIPPED_DATA, DataFile, data_paths, read_data_file
from support.rows.sources import full_path
from support.run.recipe import stored_recipes
from support.settings import DataSettings

EARLIER_DATA = PROJECT / "support" / "data" / "training_data_239a786.jsonl"


def shipped_edition(fingerprint: str) -> Path:
    """The shipped rows of a run with this fingerprint. Today's may reword what it trained on."""
    return EARLIER_DATA if read_data_file(EARLIER_DATA).fingerprint == fingerprint else SHIPPED_DATA


def read_training_file(
    settings: DataSettings,
    needs_reply: bool = True,
    recorded: Callable[[DataFile], str] = lambda file: file.fingerprint,
) -> DataFile:
    """`recorded` gives the fingerprint that a run on that file would have stored."""
    file = read_data_file(settings.sources, settings, needs_reply)
    folder = getattr(settings, "resume", False) and getattr(settings, "output_dir", None)
    if not folder or list(map(full_path, data_paths(settings.sources))) != [SHIPPED_DATA]:
        return file
    stored = stored_recipes(folder)
    if not stored or recorded(file).encode() in stored:
        return file
    earlier = read_data_file(EARLIER_DATA, settings, needs_reply)
    if recorded(earlier).encode() not in stored:
        return file
    say(f"This run began on an earlier {SHIPPED_DATA.name}, so it keeps those rows.")
    return replace(earlier, path=file.path, files=file.files)
