"""The progress bar, metrics.jsonl and any tracker of a training run."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from support.checkpoint.recipe import OF_TEACHER
from support.checkpoint.run_file import shown_path
from support.console import only_a_note, progress_bar, say
from support.errors import UserError
from support.run.processes import Processes

Line = dict[str, float]  # metrics by name, as in a line of metrics.jsonl

_CHECKS_SHOWN = ("reward", "loss", "exact_match")


def _prefixed(metrics: Line) -> Line:
    """Those of a run's own check have their prefix already."""
    return {name if name.startswith("check_") else f"val_{name}": v for name, v in metrics.items()}


def _shown(value: object) -> str:
    """A setting for a tracker, with no path of this machine."""
    if isinstance(value, tuple | list):
        return ", ".join(map(_shown, value))
    return shown_path(str(value))


class RunLog:
    def __init__(self, folder: Path, processes: Processes, shown: Sequence[str]) -> None:
        self.path, self.processes = folder / "metrics.jsonl", processes
        self.settings = processes.settings
        self.step, self._shown = 0, shown
        self.initial: Line = {}
        self.lines: list[Line] = []
        self._unlogged: list[Line] = []
        self._bar = progress_bar()
        self._times: list[float] = []  # at which the first steps ended
        self.earlier_seconds = 0.0  # before the loop, or before a --resume

    def before_training(self, held_out: Line) -> None:
        self.initial = _prefixed(held_out)
        if held_out:
            say(f"Before training, {self._validation(held_out)}")

    @contextmanager
    def tracking(self, total: int) -> Iterator[None]:
        self._total, accelerator = total, self.processes.accelerator
        self._task = self._bar.add_task("Training", total=total, completed=self.step)
        flags = {k: _shown(v) for k, v in vars(self.settings).items() if k not in OF_TEACHER}
        redone = {"tensorboard": {"purge_step": self.step + 1}}  # hides steps that a kill undid
        self._write_lines(self.lines)  # of the run that is resumed
        accelerator.init_trackers("fine-tune-llm", flags, redone)
        try:
            with self._bar:
                yield
        finally:
            for tracker in accelerator.trackers:
                with only_a_note(f"{tracker.name} did not finish"):
                    tracker.finish()

    def is_time_to_validate(self, step: int) -> bool:
        validations = 8 if self.settings.patience else 3
        every = self.settings.eval_every or math.ceil(self._total / validations)
        return step % every == 0 or step == self._total

    def line_at(self, step: int) -> Line:
        lines = [{"step": 0, **self.initial}, *self.lines]
        return next((line for line in lines if line["step"] == step), {"step": step})

    def write(self, step: int, metrics: Line, learning_rate: float, held_out: Line) -> None:
        """A line holds the mean of each metric over the steps since the line before it."""
        for name, value in (*metrics.items(), *held_out.items()):
            if not math.isfinite(value):
                raise UserError(
                    f"Training diverged at step {step}: {name} is {value}. Any earlier checkpoint "
                    "is as it was. Lower --learning-rate"
                    + (", or use --precision fp32." if self.processes.machine.fp16 else ".")
                )
        self.step = step
        self._unlogged.append(metrics)
        self._say_how_long()
        main = next((name for name in self._shown if name in metrics), "loss")
        self._bar.update(self._task, advance=1, description=f"{main} {metrics[main]:.3f}")
        if not (held_out or step in (1, self._total) or step % self.settings.log_every == 0):
            return
        steps, self._unlogged = self._unlogged, []
        means = {name: fmean(each[name] for each in steps if name in each) for name in metrics}
        line = means | {"learning_rate": learning_rate} | _prefixed(held_out)
        with only_a_note("the tracker missed this step"):
            self.processes.accelerator.log(line, step)
        self.lines.append({"step": step, **line, "seconds": self._seconds()})
        self._write_lines(self.lines[-1:])
        beside = f"  | {self._validation(held_out)}" if held_out else ""
        say(f"step {step:>{len(str(self._total))}}/{self._total}  {self._brief(means)}{beside}")

    def _say_how_long(self) -> None:
        """Once, from the pace of a few steps. The very first is slower than the rest."""
        self._times = [*self._times, time.perf_counter()][:5]
        if len(self._times) == 4:
            pace = (self._times[-1] - self._times[0]) / 3
            if (minutes := pace * (self._total - self.step) / 60) >= 1.5:
                may_stop = bool(self.settings.patience and self.initial)  # else there are no checks
                sooner = ", or less if the scores stop rising" * may_stop
                say(f"The remaining steps take about {minutes:.0f} minutes{sooner}.")

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "initial": self.initial,
            "lines": self.lines,
            "unlogged": self._unlogged,
            "seconds": self._seconds(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self.initial, self._unlogged = state["step"], state["initial"], state["unlogged"]
        self.earlier_seconds, self.lines = state["seconds"], state["lines"]

    def rescore(self, step: int, held_out: Line) -> None:
        line = self.line_at(step) if step else self.initial
        for name in [name for name in line if name.startswith(("val_", "check_"))]:
            del line[name]
        line |= _prefixed(held_out)

    def _seconds(self) -> float:
        return round(self.earlier_seconds + time.perf_counter() - self.processes.ready_at, 3)

    def _write_lines(self, lines: list[Line]) -> None:
        if self.processes.is_main:
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)

    def _validation(self, metrics: Line) -> str:
        checks = (name for name in _CHECKS_SHOWN if f"check_{name}" in metrics)
        parts = {
            "validation": self._brief(metrics),
            "selection": "  ".join(f"{name} {metrics[f'check_{name}']:.3f}" for name in checks),
        }
        return "  | ".join(f"{title}:  {text}" for title, text in parts.items() if text)

    def _brief(self, metrics: Line) -> str:
        return "  ".join(f"{name} {metrics[name]:.3f}" for name in self._shown if name in metrics)
