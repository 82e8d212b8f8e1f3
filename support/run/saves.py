"""Saves a run as it goes, and takes it up again from the last save.

A save holds the weights, optimizer, schedule, random state, metrics, and what a script asked it to
remember, such as DPO's pairs and reference scores. It is written under another name, then renamed.

Saves lie in saves-<hash of the recipe>/step-<N>. So a run with other data or settings neither
replaces nor resumes them. A run that starts afresh beside saves of its own recipe takes a folder
with the next number, saves-<hash>-2, so it never reads or prunes those either.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from torch.optim.lr_scheduler import LambdaLR

from support.atomic import DRAFT, check_room, discard, move_finished_run_up, seal, writing_to
from support.console import only_a_note, say, warn
from support.errors import Stopped, UserError
from support.lm.hub import full_name, weights_fingerprint
from support.run.data import Prepared
from support.run.log import RunLog
from support.run.processes import Engine
from support.run.recipe import (
    Recipe,
    brought_up_to_date,
    describe_changes,
    fingerprint,
    make_recipe,
)
from support.run.run_file import read_run_file
from support.run.save_tensors import read_state, write_state
from support.run.signals import deferred_signals

FORMAT_VERSION = 1
_UNFINISHED = "unfinished"  # a file among the saves of a run that is still under way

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
            weights=weights_fingerprint(settings.model) if settings.model else None,
            data=data.fingerprint,
            held_out=data.held_out_fingerprint,
            processes=engine.processes,
            sharding=engine.sharding,
            fp16=engine.machine.fp16,
            **facts,
        )
        self.resumed: dict[str, Any] = {}  # the state.json of the save to go on from
        self.is_finished = False
        self.while_training = ExitStack()  # holds back signals, and keeps the progress bar up
        self._total = 0  # steps, while training is under way
        self.signals: list[int] = []
        if engine.is_main:
            move_finished_run_up(settings.output_dir)
        engine.accelerator.wait_for_everyone()
        folders = sorted(settings.output_dir.glob("saves-*"), key=lambda f: (len(f.name), f.name))
        self._alike = [folder for folder in folders if self._has_this_recipe(folder)]
        others = [save for f in folders if f not in self._alike for save in _saves_in(f)[-1:]]
        self.folder = self._unused_folder()
        if settings.resume:
            self._find_where_to_go_on(others)
        elif self._alike and (self._alike[-1] / _UNFINISHED).exists():
            last = _saves_in(self._alike[-1])[-1]
            warn(f"starting afresh, though --resume would go on from {last}.")
        for save in others:
            warn(f"{save.parent} holds another run's saves. Delete it if you need the space.")
        self._remembered: dict[str, Any] = self.resumed.get("remembered", {})

    @property
    def can_resume(self) -> bool:
        return bool(_saves_in(self.folder))

    def _has_this_recipe(self, folder: Path) -> bool:
        """An earlier release had fewer settings, and so gave the same run another hash."""
        for save in _saves_in(folder):
            with suppress(UserError):  # a damaged save is reported if it comes to be needed
                return not self._changes(_read_progress(save)["recipe"])
        return folder.name.startswith(self._name) and bool(_saves_in(folder))

    @property
    def _name(self) -> str:
        return f"saves-{fingerprint(self.recipe)[:8]}"

    def _unused_folder(self) -> Path:
        numbers = [folder.name.removeprefix("saves-").partition("-")[2] for folder in self._alike]
        last = max((int(number) if number.isdecimal() else 1 for number in numbers), default=0)
        return self.settings.output_dir / (f"{self._name}-{last + 1}" if last else self._name)

    def _changes(self, stored: Recipe) -> str:
        return describe_changes(brought_up_to_date(stored, self.recipe, self.settings), self.recipe)

    def _find_where_to_go_on(self, others: list[Path]) -> None:
        run_file = self.settings.output_dir / "run.json"
        finished = read_run_file(run_file).get("recipe") if run_file.is_file() else None
        came_later = self._alike and (self._alike[-1] / _UNFINISHED).exists()
        if finished and not self._changes(finished) and not came_later:
            self.is_finished = True
        elif self._alike:
            self.folder = self._alike[-1]
            self.resumed = _read_progress(_saves_in(self.folder)[-1])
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

    def keep(self, name: str, value: Any) -> None:
        """Replace what `remember` gives. Every process must pass the same value."""
        self._remembered[name] = value

    def start_or_resume(self, total_steps: int, scheduler: LambdaLR, log: RunLog) -> int:
        self._total, self._scheduler, self._log = total_steps, scheduler, log
        self._check_room()
        if self.resumed:
            save = self._path(self.resumed["log"]["step"])
            read_state(save, self.engine)
            scheduler.load_state_dict(self.resumed["scheduler"])
            log.restore(self.resumed["log"])
            say(f"Resuming from {save}.")
        self.signals = self.while_training.enter_context(deferred_signals())
        self.while_training.enter_context(log.tracking(total_steps))
        return log.step + 1

    def _check_room(self) -> None:
        """For the model, and for saves, which also hold AdamW's two means. All are fp32."""
        weights, settings = list(self.engine.model.parameters()), self.settings
        model = 4 * sum(weight.numel() for weight in weights)
        trained = 4 * sum(weight.numel() for weight in weights if weight.requires_grad)
        due = self._total // settings.save_every if settings.save_every else 0
        held = min(due, settings.keep_last + 1) + settings.keep_best
        new = max(held - len(_saves_in(self.folder)), 0)
        largest = max(model, 2 * trained if held else 0)
        check_room(settings.output_dir, model + new * 3 * trained, largest)

    def save_if_due(self, step: int) -> None:
        every, is_last = self.settings.save_every, step == self._total
        stop = any(self.engine.sum([len(self.signals)])) and not is_last
        is_best = self.settings.keep_best and self._log.best_step == step and not is_last
        if stop or is_best or (every and step % every == 0):
            # After the last step there is a model to save, which matters more.
            with only_a_note("the last save failed") if is_last else nullcontext():
                self._save(self._scheduler, self._log)
        if stop:
            raise Stopped(step, self._path(step), self.signals[0] if self.signals else None)

    def end_training(self) -> None:
        """With --keep-best, go back to the best step. A second call does nothing."""
        total, self._total = self._total, 0
        if total and self.settings.keep_best and self._log.best_step not in (None, total):
            read_state(self._path(best := self._log.best_step), self.engine)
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
        with writing_to(self.settings.output_dir, self.can_resume):
            try:
                if engine.is_main:
                    shutil.rmtree(draft, ignore_errors=True)  # left by a kill
                    draft.mkdir(parents=True)
                engine.accelerator.wait_for_everyone()
                write_state(draft, engine, self.data.template)
                engine.accelerator.wait_for_everyone()
                if engine.is_main:
                    (draft / "state.json").write_text(json.dumps(progress), encoding="utf-8")
                    (self.folder / _UNFINISHED).touch()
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
        for folder in filter(Path.is_dir, dict.fromkeys([*self._alike, self.folder])):
            (folder / _UNFINISHED).unlink(missing_ok=True)
            if folder != self.folder or not self.settings.save_every:
                for save in _saves_in(folder):
                    discard(save)
                shutil.rmtree(folder / DRAFT, ignore_errors=True)
                if not any(folder.iterdir()):
                    folder.rmdir()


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
