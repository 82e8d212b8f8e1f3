"""The progress bar and metrics.jsonl of a training run."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from support.console import progress_bar, say
from support.errors import UserError
from support.settings import TrainSettings

Step = TypeVar("Step")

_SHOWN = ("loss", "margin", "accuracy")


class RunLog:
    def __init__(self, folder: Path, settings: TrainSettings) -> None:
        self.path, self.settings = folder / "metrics.jsonl", settings
        self.initial: dict[str, float] = {}
        self.lines: list[dict[str, float]] = []
        self._unlogged: list[dict[str, float]] = []
        self._bar = progress_bar()
        self._start = time.perf_counter()

    def before_training(self, held_out: dict[str, float]) -> None:
        self.initial = {f"val_{name}": value for name, value in held_out.items()}
        if held_out:
            say(f"Before training, held out:  {_brief(held_out)}")

    def track(self, steps: Sequence[Step]) -> Iterator[tuple[int, Step]]:
        """Number the steps from 1, with a progress bar."""
        self._total = len(steps)
        self._task = self._bar.add_task("Training", total=len(steps))
        with self._bar:
            yield from enumerate(steps, start=1)

    def is_time_to_evaluate(self, step: int) -> bool:
        every = self.settings.eval_every or math.ceil(self._total / 3)
        return step % every == 0 or step == self._total

    def write(
        self, step: int, metrics: dict[str, float], learning_rate: float, held_out: dict[str, float]
    ) -> None:
        """A line holds the mean of each figure over the steps since the line before it."""
        for name, value in (*metrics.items(), *held_out.items()):
            if not math.isfinite(value):
                raise UserError(
                    f"Training diverged at step {step}: {name} is {value}. Nothing was saved, and "
                    "any earlier checkpoint is as it was. Lower --learning-rate."
                )
        self._unlogged.append(metrics)
        self._bar.update(self._task, advance=1, description=f"loss {metrics['loss']:.3f}")
        if not (held_out or step in (1, self._total) or step % self.settings.log_every == 0):
            return
        means = {name: fmean(each[name] for each in self._unlogged) for name in metrics}
        self._unlogged.clear()
        line = {"step": step, **means, "learning_rate": learning_rate}
        line |= {f"val_{name}": value for name, value in held_out.items()}
        line["seconds"] = round(time.perf_counter() - self._start, 3)
        self.lines.append(line)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        beside = f"  | held out:  {_brief(held_out)}" if held_out else ""
        say(f"step {step:>{len(str(self._total))}}/{self._total}  {_brief(means)}{beside}")


def add_share(totals: dict[str, float], figures: dict[str, float], share: float) -> None:
    """Build a weighted mean over batches."""
    for name, value in figures.items():
        totals[name] = totals.get(name, 0.0) + share * value


def _brief(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {metrics[name]:.3f}" for name in _SHOWN if name in metrics)
