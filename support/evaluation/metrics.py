"""The rows that evaluation measures, the figures that are read off them, and how sure each one is.

A figure is a ratio of two sums over rows, such as loss over tokens. Its interval comes from the
bootstrap: draw as many rows with replacement, recompute, repeat, and keep the middle 95%.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from support.evaluation.text_metrics import loops, repetition, rouge_l, same_text
from support.rows.records import IGNORE, Record

RESAMPLES = 2000
MIN_ROWS = 10  # on fewer, the bootstrap is far too sure of itself

Tally = list[tuple[float, float]]  # for each row, what it adds above and below the line


class Reply(NamedTuple):
    ids: list[int]  # with the stop token, if it stops
    text: str
    stops: bool

    @property
    def length(self) -> int:
        return len(self.ids) - self.stops


@dataclass
class PromptRow:
    """What one model did with one prompt."""

    record: Record
    prompt_ids: list[int]  # as the model read them, after any cut
    greedy: Reply
    sample: Reply
    reward: float  # of the greedy reply
    has_habit: bool  # the greedy reply matches --habit
    sample_log_probs: list[float] = field(default_factory=list)  # only where KL needs them
    kl: float | None = None  # None if the reference cannot read this model's tokens


@dataclass
class Side:
    """The chosen or the rejected reply of a pair, behind its prompt."""

    input_ids: Sequence[int]
    labels: Sequence[int]
    log_probs: list[float]  # of each token of the reply
    moves: list[float] = field(default_factory=list)  # each token's log model - log reference

    @property
    def reply_ids(self) -> list[int]:
        return [label for label in self.labels if label != IGNORE]


@dataclass
class PairRow:
    """How one model scores one preference pair."""

    record: Record
    chosen: Side
    rejected: Side
    margin: float | None = None  # None if the reference cannot read this model's tokens


class LossRow(NamedTuple):
    """How well one model predicts a record's own text. A long text has a row for each window."""

    record: Record
    loss: float  # summed over the tokens
    tokens: float


class ChoiceRow(NamedTuple):
    """Whether one model picks a multiple-choice question's right answer, by each rule."""

    key: str  # of the question's group
    plain: bool
    calibrated: bool


class Figure(NamedTuple):
    title: str
    style: str  # a format specification
    better: int = 0  # +1 if more is better, -1 if less is, 0 if neither
    exponential: bool = False
    per_token: bool = False  # so not comparable between tokenizers
    of_prompt: Callable[[PromptRow], float | None] | None = None  # a row with None is left out


def _against_the_answer(
    metric: Callable[[str, str], float], reply: Reply, record: Record
) -> float | None:
    return metric(reply.text, record.reply) if record.reply else None


# To add a metric of generated replies, add an entry with `of_prompt`. Its mean and interval then
# appear in results.json, the tables, the chart and the verdict.
FIGURES = {
    "perplexity": Figure("Reply perplexity", ",.1f", -1, exponential=True, per_token=True),
    "reward": Figure("Reward", ".3f", +1, of_prompt=lambda row: row.reward),
    "loops": Figure("Share that loops", ".0%", -1, of_prompt=lambda row: loops(row.greedy.text)),
    "exact_match": Figure(
        "Exact match",
        ".0%",
        +1,
        of_prompt=lambda row: _against_the_answer(same_text, row.greedy, row.record),
    ),
    "stops": Figure("Share that stops", ".0%", +1, of_prompt=lambda row: row.greedy.stops),
    "length": Figure(
        "Reply length in tokens", ".1f", per_token=True, of_prompt=lambda row: row.greedy.length
    ),
    "rouge_l_greedy": Figure(
        "Greedy ROUGE-L",
        ".3f",
        +1,
        of_prompt=lambda row: _against_the_answer(rouge_l, row.greedy, row.record),
    ),
    "rouge_l_sampled": Figure(
        "Sampled ROUGE-L",
        ".3f",
        +1,
        of_prompt=lambda row: _against_the_answer(rouge_l, row.sample, row.record),
    ),
    "repetition": Figure(
        "Repetition", ".1%", -1, of_prompt=lambda row: repetition(row.greedy.text)
    ),
    "habit": Figure("Share with the habit", ".0%", of_prompt=lambda row: row.has_habit),
    "general_perplexity": Figure("General-text perplexity", ",.1f", -1, True, per_token=True),
    "multiple_choice": Figure("Multiple choice, plain", ".0%", +1),
    "calibrated_choice": Figure("Multiple choice, calibrated", ".0%", +1),
    "chosen_perplexity": Figure("Chosen-reply perplexity", ",.2f", -1, True, per_token=True),
    "preference_accuracy": Figure("Preference accuracy", ".0%", +1),
    "kl": Figure("KL from the reference", ".2f", of_prompt=lambda row: row.kl),
}


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def written(value: float, style: str, signed: bool = False) -> str:
    """A collapsed model's perplexity can have dozens of digits, so it gets an exponent."""
    return f"{value:{'+' * signed}z{style if abs(value) < 1e6 else '.1e'}}"


def estimates_by_metric(models: dict[str, Any]) -> dict[str, list[Estimate | None]]:
    """Each metric of results.json, for each model. What holds by definition is left out."""
    table = {
        name: [
            None if name in model["by_definition"] else model["figures"].get(name)
            for model in models.values()
        ]
        for name in FIGURES
    }
    return {name: estimates for name, estimates in table.items() if any(estimates)}


def mean_of(values: Iterable[float]) -> Tally:
    return [(float(value), 1.0) for value in values]


def wins(first: float, second: float) -> float:
    return 0.5 if first == second else float(first > second)


def by_prompt(tally: Tally, keys: Sequence[str]) -> Tally:
    """Rows with one prompt get one reply, so they are no independent draws. Add them up."""
    sums: dict[str, tuple[float, float]] = {}
    for key, (above, below) in zip(keys, tally, strict=True):
        so_far = sums.get(key, (0, 0))
        sums[key] = (so_far[0] + above, so_far[1] + below)
    return list(sums.values())


def counted_rows(tally: Tally) -> int:
    return sum(below > 0 for _, below in tally)


def in_common(first: Tally, second: Tally) -> tuple[Tally, Tally]:
    """Only the rows that count for both."""
    both = [rows for rows in zip(first, second, strict=True) if rows[0][1] and rows[1][1]]
    return [rows[0] for rows in both], [rows[1] for rows in both]


def estimate(tally: Tally, exponential: bool = False) -> Estimate:
    return _interval(_resampled(tally, exponential))


def difference(before: Tally, after: Tally, exponential: bool = False) -> Estimate:
    """Paired: both models are scored on the same draws, so a hard row weighs on both alike."""
    before, after = in_common(before, after)
    return _interval(_resampled(after, exponential) - _resampled(before, exponential))


def _resampled(tally: Tally, exponential: bool) -> NDArray[np.float64]:
    """The figure on the rows as they are, followed by its value on each resample."""
    rows = np.array([row for row in tally if row[1]], dtype=np.float64)
    draws = np.random.default_rng(0)
    resamples = (rows[draws.integers(len(rows), size=len(rows))] for _ in range(RESAMPLES))
    sums = np.array([rows.sum(axis=0), *(resample.sum(axis=0) for resample in resamples)])
    ratios = sums[:, 0] / sums[:, 1]
    return np.exp(ratios.clip(max=700)) if exponential else ratios


def _interval(values: NDArray[np.float64]) -> Estimate:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return {"value": float(values[0]), "low": float(low), "high": float(high)}
