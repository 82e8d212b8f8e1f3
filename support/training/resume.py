"""Saves a run as it goes, and takes it up again from the last save.

Saves lie in saves-<hash of the recipe>/step-<N>. So a run with other data or settings neither
replaces nor resumes them.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from torch.optim.lr_scheduler import LambdaLR

from support.atomic import DRAFT, discard, move_finished_run_up, seal, writing_to
from support.console import say, warn
from support.errors import Stopped, UserError
from support.history.recipe import (
    Recipe,
    brought_up_to_date,
    describe_changes,
    fingerprint,
    make_recipe,
)
from support.history.run_file import read_run_file
from support.lm.hub import full_name
from support.training.data import Prepared
from support.training.engine import Engine
from support.training.metrics_log import RunLog
from support.training.resume_tensors import read_state, write_state
from support.training.signals import deferred_signals

FORMAT_VERSION = 1

Value = TypeVar("Value")


class Saves:
    def __init__(self, method: str, data: Prepared[Any], engine: Engine, **facts: object) -> None:
        self.data, self.engine = data, engine
        settings = self.settings = data.settings
        if settings.keep_best and not data.held_out_fingerprint:
            raise UserError("--keep-best needs held-out rows. See --val-fraction.")
        self.recipe = make_recipe(
            settings,
            method=method,
            model=data.parent.id if data.parent else settings.model and full_name(settings.model),
            data=data.fingerprint,
            held_out=data.held_out_fingerprint,
            processes=engine.processes,
            sharding=engine.sharding,
            fp16=engine.machine.fp16,
            **facts,
        )
        self.folder = self._own_folder()
        self.resumed: dict[str, Any] = {}  # the state.json of the save to go on from
        self.is_finished = False
        self.while_training = ExitStack()  # holds back signals, and keeps the progress bar up
        self._total = 0  # steps, while training is under way
        if engine.is_main:
            move_finished_run_up(settings.output_dir)
        engine.accelerator.wait_for_everyone()
        others = [
            save
            for folder in settings.output_dir.glob("saves-*")
            if folder != self.folder
            for save in _saves_in(folder)[-1:]
        ]
        if settings.resume:
            self._find_where_to_go_on(others)
        elif own := _saves_in(self.folder):
            warn(f"starting afresh, though --resume would go on from {own[-1]}.")
        for save in others:
            warn(f"{save.parent} holds another run's saves. Delete it if you need the space.")
        self._remembered: dict[str, Any] = self.resumed.get("remembered", {})

    def _own_folder(self) -> Path:
        """An earlier release had fewer settings, and so gave the same run another hash."""
        usual = self.settings.output_dir / f"saves-{fingerprint(self.recipe)[:8]}"
        for folder in (usual, *sorted(usual.parent.glob("saves-*"))):
            for save in _saves_in(folder):
                with suppress(UserError):  # a damaged save is reported if it comes to be needed
                    if folder == usual or not self._changes(_read_progress(save)["recipe"]):
                        return folder
        return usual

    def _changes(self, stored: Recipe) -> str:
        return describe_changes(brought_up_to_date(stored, self.recipe, self.settings), self.recipe)

    def _find_where_to_go_on(self, others: list[Path]) -> None:
        run_file = self.settings.output_dir / "run.json"
        finished = read_run_file(run_file).get("recipe") if run_file.is_file() else None
        if finished and not self._changes(finished):
            self.is_finished = True
        elif own := _saves_in(self.folder):
            self.resumed = _read_progress(own[-1])
        elif others or finished:
            newest = max(others, key=lambda save: save.stat().st_mtime, default=None)
            changes = self._changes(_read_progress(newest)["recipe"] if newest else finished or {})
            raise UserError(
                f"Cannot resume the run in {self.settings.output_dir}: {changes}. "
                "Put that back, or drop --resume to start afresh."
            )
        else:
            warn(f"{self.settings.output_dir} holds no save, so the run starts from its beginning.")

    def remembers(self, name: str) -> bool:
        return name in self._remembered

    def remember(self, name: str, compute: Callable[[], Value]) -> Value:
        """Compute a JSON value once. Every process, and a resumed run, gets that same value."""
        if name not in self._remembered:
            self._remembered[name] = self.engine.from_main(compute())
        return self._remembered[name]

    def start_or_resume(self, total_steps: int, scheduler: LambdaLR, log: RunLog) -> int:
        self._total, self._scheduler, self._log = total_steps, scheduler, log
        if self.resumed:
            save = self._path(self.resumed["log"]["step"])
            read_state(save, self.engine)
            scheduler.load_state_dict(self.resumed["scheduler"])
            log.restore(self.resumed["log"])
            say(f"Resuming from {save}.")
        self._signals = self.while_training.enter_context(deferred_signals())
        self.while_training.enter_context(log.tracking(total_steps))
        return log.step + 1

    def save_if_due(self, step: int) -> None:
        every, is_last = self.settings.save_every, step == self._total
        stop = any(self.engine.sum([len(self._signals)])) and not is_last
        is_best = self.settings.keep_best and self._log.best_step == step and not is_last
        if stop or is_best or (every and step % every == 0):
            self._save(self._scheduler, self._log)
        if stop:
            raise Stopped(step, self._path(step), self._signals[0] if self._signals else None)

    def end_training(self) -> None:
        """With --keep-best, go back to the best step. A second call does nothing."""
        with self.while_training:
            total, self._total = self._total, 0
            if total and self.settings.keep_best and self._log.best_step not in (None, total):
                best = self._log.best_step
                read_state(self._path(best), self.engine)
                say(f"Keeping the model of step {best}, whose held-out loss was lowest.")

    def resumable(
        self, steps: Sequence[Value], scheduler: LambdaLR, log: RunLog
    ) -> Iterator[tuple[int, Value]]:
        """The three calls above as one iterator, for scripts of earlier releases."""
        with self.while_training:
            for step in range(self.start_or_resume(len(steps), scheduler, log), len(steps) + 1):
                yield step, steps[step - 1]
                self.save_if_due(step)
            self.end_training()

    def _path(self, step: int | None) -> Path:
        return self.folder / f"step-{step}"

    def _save(self, scheduler: LambdaLR, log: RunLog) -> None:
        draft, engine = self.folder / DRAFT, self.engine
        progress = {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe,
            "scheduler": scheduler.state_dict(),
            "log": log.state(),
            "remembered": self._remembered,
            "pinned": log.best_step if self.settings.keep_best else None,
        }
        with writing_to(self.settings.output_dir):
            try:
                if engine.is_main:
                    shutil.rmtree(draft, ignore_errors=True)  # left by a kill
                    draft.mkdir(parents=True)
                engine.accelerator.wait_for_everyone()
                write_state(draft, engine, self.data.template)
                engine.accelerator.wait_for_everyone()
                if engine.is_main:
                    (draft / "state.json").write_text(json.dumps(progress), encoding="utf-8")
                    if not self._path(log.step).exists():  # else this recipe has saved it before
                        seal(draft, self._path(log.step))
                    self._prune(also_keep=progress["pinned"])
            finally:
                if engine.is_main:
                    shutil.rmtree(draft, ignore_errors=True)
        engine.accelerator.wait_for_everyone()

    def _prune(self, also_keep: Any = None) -> None:
        saves = _saves_in(self.folder)
        pinned = {self._path(also_keep), self._path(_read_progress(saves[-1])["pinned"])}
        for save in saves[: -self.settings.keep_last]:
            if save not in pinned:
                discard(save)

    def tidy_up(self) -> None:
        """Once the run has finished, only saves that were asked for stay."""
        if not self.settings.save_every and self.folder.is_dir():
            for save in _saves_in(self.folder):
                discard(save)
            shutil.rmtree(self.folder / DRAFT, ignore_errors=True)
            if not any(self.folder.iterdir()):
                self.folder.rmdir()


def _saves_in(folder: Path) -> list[Path]:
    """Earliest first."""
    found = (path.parent for path in folder.glob("step-*/state.json"))
    steps = {int(save.name[5:]): save for save in found if save.name[5:].isdecimal()}
    return [steps[step] for step in sorted(steps)]


def _read_progress(save: Path) -> dict[str, Any]:
    path = save / "state.json"
    try:
        progress = json.loads(path.read_bytes())
        newer = progress["format_version"] > FORMAT_VERSION
        if not newer and not {"recipe", "scheduler", "log", "pinned"} <= progress.keys():
            raise KeyError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is damaged. Delete {save} to use the save before it.") from None
    if newer:
        raise UserError(f"{path} was written by a newer fine-tune-llm. Update this copy.")
    return progress
