"""Saves the last whole step of a run that fails, so that --resume loses no finished work."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from support.console import only_a_note
from support.errors import Stopped
from support.lm.templates import Template
from support.run.log import RunLog
from support.run.saves import Saves


class Rescue:
    """The run keeps `is_whole` and `unchecked` up to date as it goes through each step."""

    def __init__(self, saves: Saves, log: RunLog, template: Template) -> None:
        self._saves, self._log, self._template = saves, log, template
        self._processes = saves.processes
        self.is_whole = False  # whether weights, optimizer and log could be saved this instant
        self.unchecked: dict[str, Any] | None = None  # of a step that awaits its validation

    def can_save(self) -> bool:
        """Without the help of any other process."""
        return self.is_whole and not self._processes.sharding

    def save_after(self, error: BaseException, scheduler: LambdaLR, signals: Sequence[int]) -> None:
        """Save the last whole step, if there is one, and add to the error how to go on."""
        saves, log = self._saves, self._log
        can_save, self.is_whole, step = self.can_save(), False, None
        if can_save and (log.step or self.unchecked):
            with only_a_note("the run could not be saved"):
                if self._is_finite():
                    step = saves.save_alone(scheduler, log, self._template, self.unchecked)
        # When one process stops, the others learn of it by an error.
        is_told = signals and self._processes.count > 1 and isinstance(error, RuntimeError)
        if step and (is_told or isinstance(error, KeyboardInterrupt)):
            raise Stopped(step, saves.path(step), next(iter(signals), None)) from None
        if step:
            error.add_note(
                f"Step {step} is saved in {saves.path(step)}. To go on from there, run the "
                "same command with --resume."
            )
        elif log.step and (save := saves.latest):
            error.add_note(f"The last save is {save}.")

    def _is_finite(self) -> bool:
        metrics = self.unchecked["metrics"] if self.unchecked else {}
        fp16 = self._processes.machine.fp16  # then a gradient may overflow, and its step is skipped
        values = [value for name, value in metrics.items() if name != "grad_norm" or not fp16]
        weights = (weight for weight in self._processes.model.parameters() if weight.requires_grad)
        return all(map(math.isfinite, values)) and all(w.sum().isfinite() for w in weights)
