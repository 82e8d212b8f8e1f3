"""Writes a run's folder. An earlier checkpoint there stays whole until the new one is complete."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from support.errors import UserError
from support.hub import full_name
from support.lora import merge_adapters
from support.models import Model, save_model
from support.plots import plot_run
from support.preparing import Data
from support.records import Record
from support.run_log import RunLog
from support.runs import Run, read_run_file

DRAFT = ".in-progress"

# What a run may write. Found in a folder, and not listed in its run.json, they are someone else's.
_OUR_NAMES = (
    "config.json generation_config.json model*.safetensors* tokenizer*.json chat_template.jinja "
    "metrics.jsonl pairs.jsonl held_out_pairs.jsonl loss.png reward_margin.png adapter/adapter_*"
)


def check_output_dir(folder: Path, model: str | Path, data: Data[Any]) -> None:
    if str(folder.resolve()) == full_name(model):
        raise UserError(f"{folder} holds the model to start from. Choose another --output-dir.")
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a folder for --output-dir.")
    ours = {path.resolve() for path in _files_of_earlier_run(folder)}
    if ours & {data.settings.data, data.settings.val_data}:
        raise UserError(f"The data in {folder} would be replaced. Choose another --output-dir.")
    for pattern in _OUR_NAMES.split():
        for path in folder.glob(pattern):
            if path.resolve() not in ours:
                raise UserError(f"{path} would be overwritten. Choose another --output-dir.")


@contextmanager
def draft_folder(folder: Path, model: str | Path, data: Data[Any]) -> Iterator[Path]:
    """A place for the files of a run. They move up into `folder` only if the run succeeds."""
    check_output_dir(folder, model, data)
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # left by a run that was killed
    draft.mkdir(parents=True)
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    stale = set(_files_of_earlier_run(folder))
    for name in _names(draft):  # if a move fails, the rest of the finished run stays in the draft
        (folder / name).parent.mkdir(exist_ok=True)
        (draft / name).replace(folder / name)
        stale.discard(folder / name)
    for path in stale:
        path.unlink()
    shutil.rmtree(draft)
    with suppress(OSError):
        (folder / "adapter").rmdir()


def save_run(
    draft: Path, method: str, model: Model, data: Data[Any], trained: list[Record], log: RunLog
) -> Model:
    """Save the model, its plots and run.json. Returns the model, with any adapters merged."""
    model = merge_adapters(model, draft)
    save_model(model, data.template, draft)
    parent = full_name(data.settings.model)
    trained_before = data.parent.trained_on if data.parent else []
    run = Run(
        method=method,
        parent=parent,
        parent_id=data.parent.id if data.parent else "",
        base=data.parent.base if data.parent else parent,
        template=data.template.name,
        settings=asdict(data.settings),
        data_fingerprint=data.file.fingerprint,
        held_out=sorted({record.key for record in data.held_out}),
        trained_on=sorted({record.key for record in trained}.union(trained_before)),
        initial_metrics=log.initial,
    )
    plot_run(run, log.lines).savefig(
        draft / ("loss.png" if method == "sft" else "reward_margin.png")
    )
    run.write(draft, files=_names(draft))
    return model


def _names(folder: Path) -> list[str]:
    """Its files, run.json first: once that is in place, it marks the others as ours."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(names, key=lambda name: (name != "run.json", name))


def _files_of_earlier_run(folder: Path) -> list[Path]:
    if not (folder / "run.json").is_file():
        return []
    listed = read_run_file(folder / "run.json").get("files", [])
    # Only what is really inside the folder, whatever the list says.
    return [folder / name for name in _names(folder) if name in listed]
