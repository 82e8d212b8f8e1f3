"""A run's output folder: taking it, filling a draft in it, and moving that up at the end."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from support.checkpoint.recipe import OF_TEACHER, Recipe, fingerprint
from support.checkpoint.run_file import RunFile, run_in
from support.console import only_a_note, say
from support.data.loading import Data, stored_keys
from support.errors import UserError, first_line
from support.lm.constraints import separators_of
from support.lm.hub import full_name
from support.lm.models import Model, save_model
from support.outputs import (
    DRAFT,
    beside,
    check_outputs,
    check_room,
    file_names,
    finished_draft,
    make_way,
    move,
    note_as_ours,
    sync,
)
from support.reward.answers import closed_set
from support.rows.records import Record, system_and_questions
from support.run.log import RunLog
from support.run.plot import plot_run

_UNSTORED = ("model", "output_dir", "tokens_dir", *OF_TEACHER)  # places, and what may be private
# What a run may write. Found in a folder, and not listed in its run.json, they are someone else's.
_OUR_NAMES = (
    "config.json generation_config.json model*.safetensors* tokenizer*.json chat_template.jinja "
    "metrics.jsonl run.json adapter/adapter_* adapter/README.md"
)


@contextmanager
def sole_use(folder: Path) -> Iterator[bool]:
    """Yields whether no other run is using the folder. The system frees a killed run's lock."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(OSError):  # Windows may refuse. A file that stays blocks nothing.
            Path(lock.lock_file).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # if the run wrote nothing


def check_output_dir(settings: Any, plot: str = "loss.png", rows: Sequence[str] = ()) -> None:
    """Refuses a folder in which a run would destroy something. `rows` are written beside it."""
    folder = settings.output_dir
    if settings.model and str(folder.resolve()) == full_name(settings.model):
        raise UserError(f"{folder} holds the model to start from. Choose another --output-dir.")
    if str(folder.resolve()) in dict(getattr(settings, "reward", ())):
        raise UserError(f"{folder} holds the reward model. Choose another --output-dir.")
    if hasattr(settings, "teacher") and str(folder.resolve()) == full_name(settings.teacher):
        raise UserError(f"{folder} holds the teacher. Choose another --output-dir.")
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a folder for --output-dir.")
    if finished_draft(folder):  # it is checked once that has moved up
        return
    if not settings.overwrite:
        run_in(folder)  # refuses another program's run.json
    ours, our_rows = _files_of_run(folder)
    listed = [*(folder / name for name in ours), *(beside(folder, name) for name in our_rows)]
    paths = [*(folder / n for n in _in_the_way(folder, [plot])), *(beside(folder, n) for n in rows)]
    inputs = [*settings.data, settings.val_data]
    check_outputs(listed + paths, settings.overwrite, inputs, listed=listed)
    if ours and not settings.overwrite:
        check_room(folder.resolve().parent)


def _files_of_run(folder: Path) -> tuple[list[str], list[str]]:
    """The names that its run.json lists, in the folder and beside it. A folder may come from
    anyone, so only what really lies there counts."""
    with suppress(UserError):
        if run := run_in(folder):
            inside = [name for name in file_names(folder) if name in (*run.files, "run.json")]
            return inside, [name for name in run.beside if _is_rows(name)]
    return [], []


def _is_rows(name: str) -> bool:
    return name.endswith(".jsonl") and name.removesuffix(".jsonl").isidentifier()


def _in_the_way(folder: Path, names: Iterable[str]) -> set[str]:
    found = (path for name in (*_OUR_NAMES.split(), *names) for path in folder.glob(name))
    return {path.relative_to(folder).as_posix() for path in found}


def move_finished_run_up(folder: Path, overwrite: bool) -> None:
    """Put a finished run in the earlier one's place. If cut short, the next call goes on.

    Files move one by one, since the folder may be a mount, or hold files of the user's.
    """
    if not (draft := finished_draft(folder)):
        return
    content, waiting = json.loads((draft / "run.json").read_bytes()), file_names(draft)
    rows = list(filter(_is_rows, content.get("beside", ())))
    moved = {*content["files"], *rows} - set(waiting)
    ours, our_rows = _files_of_run(folder)
    leaving = {*ours, *_in_the_way(folder, set(waiting) - set(rows))} - moved
    inside = {folder / name: f"/{name}" for name in sorted(leaving, key=_run_file_last)}
    outside = {beside(folder, name): f".{name}" for name in sorted({*rows, *our_rows} - moved)}
    try:
        outside = {path: ending for path, ending in outside.items() if path.is_file()}
        make_way("model", folder, outside | inside, overwrite)
        for parent in sorted({path.parent for path in inside} - {folder}, reverse=True):
            with suppress(OSError):
                parent.rmdir()  # if it is now empty
        for name in sorted(waiting, key=_run_file_last):
            if name in rows:  # so that they are known even once the folder has been deleted
                note_as_ours(beside(folder, name), draft / name)
            if name in (*content["files"], *rows, "run.json"):
                move(draft / name, beside(folder, name) if name in rows else folder / name)
    except OSError as error:
        raise UserError(
            f"A finished run could not be moved from {draft} ({first_line(error)}). Nothing is "
            f"lost. Close any program that has {folder} open, and run again with --resume."
        ) from None
    shutil.rmtree(draft, ignore_errors=True)


def _run_file_last(name: str) -> bool:
    return name == "run.json"


@dataclass(frozen=True, kw_only=True)
class Output:
    """What a script says about its folder."""

    plot: str = "loss.png"  # the file for the curves of its metrics
    titles: dict[str, str] | None = None  # for those whose names will not do
    files: Sequence[str] = ()  # rows that it writes in the draft. They end up beside the folder.
    held_out_pairs: str | None = None  # the one of them for evaluation to rank
    has_reference: bool = False  # evaluation then measures from the starting model
    is_base_model: bool = False  # later steps then take neither its data nor its template

    def complete_draft(
        self, model: Model, data: Data, recipe: Recipe, log: RunLog, step: int, trained_on: set[str]
    ) -> None:
        """run.json comes last, since it marks the draft as complete."""
        settings, earlier, draft = data.settings, data.parent, data.settings.output_dir / DRAFT
        save_model(model, data.template, draft, settings.system, data.reply_limit)
        with only_a_note(f"{self.plot} could not be drawn"):
            plot_run(log.initial, log.lines, self.titles or {}).savefig(draft / self.plot)
        parent = full_name(settings.model) if settings.model else ""
        rows = [name for name in self.files if (draft / name).is_file()]
        tuned = earlier if earlier and not earlier.is_base_model else None
        stored = {name: value for name, value in vars(settings).items() if name not in _UNSTORED}
        run_file = RunFile(
            id=fingerprint(recipe),
            method=recipe["method"],
            parent=parent,
            parent_id=earlier.id if earlier else "",
            base=tuned.base if tuned else parent,
            template=data.template.name,
            settings=stored,
            defaults=data.defaults,
            recipe=recipe,
            step=step,
            reply_limit=data.reply_limit,
            data_fingerprint=recipe["data"],
            held_out=sorted(stored_keys(data.held_out)),
            trained_on=trained_on | (earlier.trained_on if earlier else set()),
            trained_openings=earlier.trained_openings if earlier else set(),
            initial_metrics=log.initial,
            is_base_model=self.is_base_model,
            has_reference=self.has_reference,
            files=[name for name in file_names(draft) if name not in rows],
            beside=rows,
            held_out_pairs=self.held_out_pairs,
            titles=self.titles or {},
            labels=closed_set(data.train, earlier),
            separators=separators_of(
                (row.reply for row in data.train), earlier.separators if earlier else None
            ),
            multi_turn=_has_seen_conversations(data.train, tuned),
        )
        (last := draft / ".run.json").write_text(run_file.to_json(settings.output_dir), "utf-8")
        sync(draft)
        move(last, draft / "run.json")

    def say_where(self, folder: Path) -> None:
        has_plot = (folder / self.plot).is_file()
        drawn = f", metrics.jsonl and {self.plot}" if has_plot else " and metrics.jsonl"
        say(f"\nSaved the model{drawn} in {folder}.")
        if self.files:
            say(f"Beside it: {', '.join(str(beside(folder, name)) for name in self.files)}.")


def _has_seen_conversations(rows: Sequence[Record], earlier: RunFile | None) -> bool | None:
    """None if that is not known. Rows of ready-made tokens cannot tell."""
    before = earlier.multi_turn if earlier else False
    if before or any(len(system_and_questions(row.prompt)[1]) > 1 for row in rows):
        return True
    return before if rows and all(row.kind != "tokens" for row in rows) else None
