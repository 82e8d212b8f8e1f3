"""Saves a run as it goes, and takes it up again from the last save.

A save is the folder saves/step-<N> in the output folder. It holds the weights, optimizer, schedule,
random state and metrics, and the best weights if they are of an earlier step. The saves there are
of one run. Before another run writes its first, it moves them aside, as it will the earlier model.

What a script asked a save to remember, such as sampled pairs, may hold rows. So it lies beside the
model's folder, in NAME.resume.
"""

import json
import math
import random
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from support.checkpoint.migration import FORMAT_VERSION, UNFINISHED, saves_folder, with_remembered
from support.checkpoint.recipe import Recipe, describe_changes, is_mended, rows_differ
from support.checkpoint.run_file import read_stored, run_in, saves_in
from support.console import only_a_note, say, warn
from support.data.loading import Data
from support.errors import Stopped, UserError, first_line, is_out_of_memory
from support.lm.models import save_description
from support.outputs import DRAFT, beside, check_room, delete, draft_of, make_way, seal, writing_to
from support.run.log import RunLog
from support.run.weights import BestWeights, read_weights, write_weights


class Saves:
    """The run keeps `is_whole` and `unchecked` up to date as it goes through each step."""

    def __init__(self, data: Data, recipe: Recipe, log: RunLog, best: BestWeights) -> None:
        self._data, self._recipe, self._log, self._best = data, recipe, log, best
        self._processes, self._settings = log.processes, data.settings
        self._output_dir = data.settings.output_dir
        self._weights_name = "lora.safetensors" if data.settings.lora_rank else "model.safetensors"
        self._mark = self._processes.from_main(uuid.uuid4().hex)  # tells its saves from others
        self._remembered: dict[str, Any] = {}
        self.folder = self._output_dir / "saves"
        self.scheduler: Any = None  # until the run has made one
        self.resumed: dict[str, Any] = {}  # the state of the save to go on from
        self._is_mended = self._rows_differ = False  # since that save
        self.is_whole = False  # whether weights, optimizer and log could be saved this instant
        self.unchecked: dict[str, Any] | None = None  # what a step measured, until it is logged

    # Going on

    def find_where_to_go_on(self) -> bool:
        """Returns whether --resume has found nothing left to do."""
        folder = saves_folder(self._output_dir)
        is_unfinished, saves = (folder / UNFINISHED).exists(), saves_in(folder)[-1:]
        if not self._settings.resume:
            if saves and is_unfinished:
                warn(f"starting afresh, though {saves[0]} holds an unfinished run for --resume.")
            return False
        run = run_in(self._output_dir)
        states = [_read_state(save) for save in saves if is_unfinished or not run]
        recipes = [state["recipe"] for state in states] + ([run.recipe] if run else [])
        changes = [describe_changes(recipe, self._recipe) for recipe in recipes]
        if changes and all(changes):
            raise UserError(
                f"Cannot resume the run in {self._output_dir}: {changes[0]}. Put that back, or "
                "drop --resume to start afresh."
            )
        if states and not changes[0]:
            self._go_on_from(saves[0], states[0])
        elif not run:
            warn(f"{self._output_dir} holds no save, so the run starts from its beginning.")
        # A reward that only measured a run has left no trace in its weights.
        elif is_mended(run.recipe, self._recipe) and (run.has_reference or self._best.is_wanted):
            say("The file of --reward has changed since this run finished, so it starts again.")
        else:
            return True
        return False

    def _go_on_from(self, save: Path, state: dict[str, Any]) -> None:
        file, remembered = self._file_beside(save), state.get("remembered", {})
        try:
            remembered = json.loads(file.read_bytes()) if state["remembers_beside"] else remembered
        except (FileNotFoundError, ValueError):
            raise UserError(
                f"{save} needs {file}, which is missing or damaged. Put that back, or drop "
                "--resume to start afresh."
            ) from None
        self.folder, self.resumed = save.parent, with_remembered(state, remembered)
        self._is_mended = is_mended(self.resumed["recipe"], self._recipe)
        self._rows_differ = rows_differ(self.resumed["recipe"], self._recipe)
        if not (self._is_mended or self._rows_differ):  # else its samples and scores are outdated
            self._remembered = self.resumed["remembered"]

    def _file_beside(self, save: Path) -> Path:
        return beside(self._output_dir, "resume") / f"{save.parent.name}.{save.name}.json"

    def remember(self, name: str, compute: Callable[[], Any], afresh: bool) -> Any:
        if afresh or name not in self._remembered:
            value = self._remembered[name] = self._processes.from_main(compute())
            is_plan = self.resumed and not self.scheduler  # made before the first step
            if is_plan and self._is_mended:
                earlier = self.resumed["remembered"].get(name, value)
                if _as_json(earlier) != _as_json(value):
                    say(f"The mended --reward gives other {name}, so the run starts again.")
                    self.folder, self.resumed = self._output_dir / "saves", {}
        return self._remembered[name]

    def restore(self, validate: Callable[[], dict[str, float]]) -> None:
        """The model still holds the starting weights."""
        state, save = self.resumed, saves_in(self.folder)[-1]
        if self._is_mended:
            say("The file of --reward has changed. The steps taken so far stay as they were.")
        if self._rows_differ:
            lost = " It may have trained on any of them, so none is held out."
            was_held_out = state["recipe"].get("held_out") and not self._recipe["held_out"]
            warn(f"the data gives other rows than the run began with.{lost * bool(was_held_out)}")
        try:
            self._log.restore(state["log"])
            self._restore_best(save / state["best_file"], validate)
            self.scheduler.load_state_dict(state["scheduler"])
            self._read_tensors(save)
        except Exception as error:  # a damaged file raises errors of many kinds
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"{save} does not load ({first_line(error)}). Delete it to use the save before it."
            ) from None
        say(f"Resuming from {save}.")

    def _restore_best(self, file: Path, validate: Callable[[], dict[str, float]]) -> None:
        """Scores on another scale cannot be compared with the next. Then the weights that the run
        can still go back to are scored again: the starting ones, and the best so far."""
        best, processes, step = self._best, self._processes, self.resumed["best_step"]
        is_lost = step and not file.is_file()
        if best.is_wanted and (self._is_mended or self._rows_differ or is_lost):
            self._log.rescore(0, processes.from_main(validate()))
            best.offer(0)
            if step and not (is_lost or processes.sharding):
                read_weights(file, processes.model)
                self._log.rescore(step, processes.from_main(validate()))
                best.offer(step)
            return
        best.step, best.checked = step, self.resumed["checked"]
        if step == 0 or is_lost:
            best.copy_from_model()
        elif step and processes.is_main:
            shutil.copyfile(file, best.file)

    # Saving

    def check_room(self, total_steps: int) -> None:
        """For the model, the best weights, and saves, which also hold AdamW's two means."""
        weights, settings = list(self._processes.model.parameters()), self._settings
        model = 4 * sum(weight.numel() for weight in weights)  # all are fp32
        trained = 4 * sum(weight.numel() for weight in weights if weight.requires_grad)
        best = trained * self._best.is_wanted
        due = total_steps // settings.save_every if settings.save_every else 0
        held = min(due, settings.keep_last + 1)  # an old save goes only once the new one is whole
        new = max(held - len(self.own), 0)
        total = max(model, best) + new * (3 * trained + best)
        check_room(self._output_dir, total, largest=max(model, 2 * trained if held else 0))

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    @property
    def own(self) -> list[Path]:
        marker = self.folder / UNFINISHED
        is_own = self.resumed or (marker.is_file() and marker.read_text("utf-8") == self._mark)
        return saves_in(self.folder) if is_own else []

    def save(self, step: int) -> None:
        """All processes call this together."""
        # A step that was saved before its check is not saved again.
        if not self._processes.from_main(self.path(step) in self.own):
            with writing_to(self._output_dir, can_resume=bool(self.own)):
                self._write(step, alone=False)
        self._processes.accelerator.wait_for_everyone()

    def can_save_alone(self) -> bool:
        """Each process holds the whole state, unless they shard."""
        return self.is_whole and not self._processes.sharding

    def save_after(self, error: BaseException, signals: list[int]) -> None:
        """Save the last whole step, if there is one, and add to the error how to go on. The other
        processes may know nothing of the failure."""
        can_save, self.is_whole = self.can_save_alone(), False
        step, is_saved = self._log.step + bool(self.unchecked), False
        with only_a_note("the run could not be saved"):
            if can_save and step and self._is_finite():
                with FileLock(self._best.file.with_name(".saving")):
                    if self.path(step) not in self.own:
                        self._write(step, alone=True)
                is_saved = True
        # When one process stops, the others learn of it by an error.
        is_told = signals and self._processes.count > 1 and isinstance(error, RuntimeError)
        if is_saved and (is_told or isinstance(error, KeyboardInterrupt)):
            raise Stopped(step, self.path(step), signals) from None
        if is_saved:
            error.add_note(
                f"Step {step} is saved in {self.path(step)}. To go on from there, run the "
                "same command with --resume."
            )
        elif self._log.step and self.own:
            error.add_note(f"The last save is {self.own[-1]}.")

    def _is_finite(self) -> bool:
        metrics = self.unchecked["metrics"].values() if self.unchecked else ()
        sums = (weight.sum().item() for weight in self._processes.trained_weights.values())
        return all(map(math.isfinite, (*metrics, *sums)))

    def _write(self, step: int, alone: bool) -> None:
        """A process that is `alone` writes for all, and waits for none."""
        draft, is_writer = self.folder / DRAFT, alone or self._processes.is_main
        wait = (lambda: None) if alone else self._processes.accelerator.wait_for_everyone
        with ExitStack() as afterwards:
            if is_writer:
                if not self.own:
                    self.move_others_aside()
                shutil.rmtree(draft, ignore_errors=True)  # left by a kill
                draft.mkdir(parents=True)
                afterwards.callback(shutil.rmtree, draft, ignore_errors=True)
            wait()
            self._write_tensors(draft, is_writer, alone)
            wait()
            if is_writer:
                self._write_state(draft, step)
                if not (self.own and (self.folder / UNFINISHED).exists()):
                    (self.folder / UNFINISHED).write_text(self._mark, encoding="utf-8")
                seal(draft, self.path(step))
                self._delete(self.own[: -self._settings.keep_last])

    def _write_state(self, draft: Path, step: int) -> None:
        best = self._best
        holds_best = best.step == step and not self._processes.sharding
        if best.step and not holds_best:  # a resumed run has the starting weights anyway
            shutil.copyfile(best.file, draft / best.file.name)
        if self._remembered:
            remembered = draft_of(file := self._file_beside(self.path(step)))
            remembered.write_text(_as_json(self._remembered), encoding="utf-8")
            seal(remembered, file)
        state = {
            "format_version": FORMAT_VERSION,
            "recipe": self._recipe,
            "defaults": self._data.defaults,
            "scheduler": self.scheduler.state_dict(),
            "log": self._log.state(),
            "unchecked": self.unchecked,
            "remembers_beside": bool(self._remembered),
            "best_step": best.step,
            "checked": best.checked,
            "best_file": self._weights_name if holds_best else best.file.name,
        }
        (draft / "state.json").write_text(json.dumps(state), encoding="utf-8")

    def _delete(self, saves: list[Path]) -> None:
        for save in saves:
            with only_a_note(f"{save} could not be deleted"):  # no reason to end a run
                delete(save)
                delete(self._file_beside(save))

    def move_others_aside(self) -> None:
        """With --output-dir NAME.old-N, such a run can still be resumed."""
        folders = filter(saves_in, self._output_dir.glob("saves*"))
        inside = {each: f"/{each.name}" for each in folders if each != self.folder or not self.own}
        remembered = beside(self._output_dir, "resume")
        outside = {remembered: ".resume"} if inside and not self.own and remembered.is_dir() else {}
        make_way("saves", self._output_dir, outside | inside, self._settings.overwrite)

    def tidy_up(self) -> None:
        """Once the run has finished, only saves that were asked for stay."""
        self._delete([] if self._settings.save_every else self.own)
        delete(self.folder / UNFINISHED)
        for folder in (self.folder / DRAFT, self.folder, beside(self._output_dir, "resume")):
            with suppress(OSError):
                folder.rmdir()  # if it is empty

    # Tensors

    def _write_tensors(self, draft: Path, is_writer: bool, alone: bool) -> None:
        processes, settings = self._processes, self._settings
        accelerator = processes.accelerator
        # accelerate would write the frozen weights too, and under its wrappers' names.
        with accelerator.register_save_state_pre_hook(lambda _, weights, __: weights.clear()):
            accelerator.save_state(str(draft))
        if alone:
            own = draft / f"random_states_{accelerator.process_index}.pkl"
            for other in {draft / f"random_states_{i}.pkl" for i in range(processes.count)} - {own}:
                shutil.copyfile(own, other)
            if not processes.is_main:  # accelerate leaves this file to the main process
                torch.save(processes.optimizer.state_dict(), draft / "optimizer.bin")
        if is_writer and not processes.sharding:
            write_weights(processes.trained_weights, draft / self._weights_name)
            if not settings.lora_rank:  # then the save is a model folder as well
                save_description(processes.model, self._data.template, draft, settings.system)

    def _read_tensors(self, save: Path) -> None:
        from accelerate.utils import load, patch_environment

        processes, accelerator = self._processes, self._processes.accelerator
        with (
            # DeepSpeed asks torch.load to run whatever a file holds.
            patch_environment(torch_force_weights_only_load=1),
            torch.serialization.safe_globals(_plain_classes(processes.sharding)),
            accelerator.register_load_state_pre_hook(lambda models, _: models.clear()),
        ):
            # accelerate goes on without a word if this file does not load.
            states = load(save / f"random_states_{accelerator.process_index}.pkl")
            random.Random().setstate(states["random_state"])
            np.random.RandomState().set_state(states["numpy_random_seed"])
            torch.Generator().set_state(states["torch_manual_seed"])
            accelerator.load_state(str(save))
        if not processes.sharding:  # else only the launcher knows where each shard goes
            read_weights(save / self._weights_name, processes.model)


def _plain_classes(sharding: str | None) -> list[Any]:
    """What a save may hold besides tensors."""
    if sharding != "DeepSpeed":
        return []
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum

    return [DynamicLossScaler, LossScaler, ZeroStageEnum]


def _read_state(save: Path) -> dict[str, Any]:
    damaged = f"{save / 'state.json'} is damaged. Delete {save} to use the save before it."
    state = read_stored(save / "state.json", damaged)
    needed = {"recipe", "scheduler", "log", "best_step", "best_file", "checked", "unchecked"}
    if not {*needed, "remembers_beside"} <= state.keys():
        raise UserError(damaged)
    return state


def _as_json(value: Any) -> str:
    return json.dumps(value, default=list)  # an example's tokens are arrays
