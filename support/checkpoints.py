"""Writes a run's folder. An earlier checkpoint there stays whole until the new one is complete."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from support.errors import UserError
from support.folders import (
    DRAFT,
    FINISHED,
    file_names,
    files_of_run,
    move_finished_run_up,
    seal,
    writing_to,
)
from support.hub import full_name
from support.models import Model, save_model
from support.plots import plot_run
from support.preparing import Data
from support.records import Record
from support.run_log import RunLog
from support.runs import Run, read_run_file
from support.saves import Saves
from support.signals import deferred_signals
from support.trainable import whole_model

# What a run may write. Found in a folder, and not listed in its run.json, they are someone else's.
_OUR_NAMES = (
    "config.json generation_config.json model*.safetensors* tokenizer*.json chat_template.jinja "
    "metrics.jsonl pairs.jsonl held_out_pairs.jsonl loss.png reward_margin.png adapter/adapter_* "
    "adapter/README.md"
)


def check_output_dir(data: Data[Any]) -> None:
    folder = data.settings.output_dir
    if str(folder.resolve()) == full_name(data.settings.model):
        raise UserError(f"{folder} holds the model to start from. Choose another --output-dir.")
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a folder for --output-dir.")
    if (folder / "run.json").is_file():
        read_run_file(folder / "run.json")  # refuses another program's
    ours = {path.resolve() for path in files_of_run(folder)}
    if ours & {data.settings.data, data.settings.val_data}:
        raise UserError(f"The data in {folder} would be replaced. Choose another --output-dir.")
    for pattern in _OUR_NAMES.split():
        for path in folder.glob(pattern):
            if path.resolve() not in ours:
                raise UserError(f"{path} would be overwritten. Choose another --output-dir.")


@contextmanager
def draft_folder(saves: Saves) -> Iterator[Path]:
    """A place for the files of a run. save_run moves them up into the output folder."""
    check_output_dir(saves.data)
    draft, is_main = saves.settings.output_dir / DRAFT, saves.engine.is_main
    if is_main:
        shutil.rmtree(draft, ignore_errors=True)  # left by a run that was killed
        draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        if is_main:
            shutil.rmtree(draft, ignore_errors=True)


def save_run(draft: Path, saves: Saves, trained: list[Record], log: RunLog) -> Model:
    """Save the model, its plots and run.json. Returns the model, with any adapters merged."""
    data, engine, folder = saves.data, saves.engine, draft.parent
    with deferred_signals():  # stopping now would throw the whole run away
        with writing_to(folder):
            model = whole_model(data, engine, draft)
            if engine.is_main:
                save_model(model, data.template, draft)
                run = _describe(saves, trained, log)
                plot = "loss.png" if run.method == "sft" else "reward_margin.png"
                plot_run(run, log.lines).savefig(draft / plot)
                run.write(draft, files=file_names(draft))
                seal(draft, folder / FINISHED)
        if engine.is_main:
            move_finished_run_up(folder)
            saves.tidy_up()
        engine.accelerator.wait_for_everyone()
    return model


def _describe(saves: Saves, trained: list[Record], log: RunLog) -> Run:
    data = saves.data
    parent = full_name(data.settings.model)
    trained_before = data.parent.trained_on if data.parent else []
    return Run(
        method=saves.method,
        parent=parent,
        parent_id=data.parent.id if data.parent else "",
        base=data.parent.base if data.parent else parent,
        template=data.template.name,
        settings=asdict(data.settings),
        recipe=saves.recipe,
        step=(data.settings.keep_best and log.best_step) or log.step,
        data_fingerprint=data.file.fingerprint,
        held_out=sorted({record.key for record in data.held_out}),
        trained_on=sorted({record.key for record in trained}.union(trained_before)),
        initial_metrics=log.initial,
    )
