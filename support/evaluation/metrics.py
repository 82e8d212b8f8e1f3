"""The figures that evaluation reports, and how sure each one is.

A figure is a ratio of two sums over rows, such as loss over tokens. Its interval comes from the
bootstrap: draw as many rows with replacement, recompute, repeat, and keep the middle 95%.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
MIN_ROWS = 10  # on fewer, the bootstrap is far too sure of itself

Tally = list[tuple[float, float]]  # for each row, what it adds above and below the line


class Figure(NamedTuple):
    title: str
    style: str  # a format specification
    better: int = 0  # +1 if more is better, -1 if less is, 0 if neither
    exponential: bool = False
    per_token: bool = False  # so not comparable between tokenizers

    @property
    def in_a_sentence(self) -> str:
        return self.title if self.title[:2].isupper() else self.title[0].lower() + self.title[1:]


FIGURES = {
    "perplexity": Figure("Reply perplexity", ",.1f", -1, exponential=True, per_token=True),
    "reward": Figure("Reward", ".3f", +1),
    "loops": Figure("Share that loops", ".0%", -1),
    "exact_match": Figure("Exact match", ".0%", +1),
    "stops": Figure("Share that stops", ".0%", +1),
    "length": Figure("Reply length in tokens", ".1f", per_token=True),
    "rouge_l_greedy": Figure("Greedy ROUGE-L", ".3f", +1),
    "rouge_l_sampled": Figure("Sampled ROUGE-L", ".3f", +1),
    "repetition": Figure("Repetition", ".1%", -1),
    "habit": Figure("Share with the habit", ".0%"),
    "general_perplexity": Figure("General-text perplexity", ",.1f", -1, True, per_token=True),
    "multiple_choice": Figure("Multiple choice, plain", ".0%", +1),
    "calibrated_choice": Figure("Multiple choice, calibrated", ".0%", +1),
    "chosen_perplexity": Figure("Chosen-reply perplexity", ",.2f", -1, True, per_token=True),
    "preference_accuracy": Figure("Preference accuracy", ".0%", +1),
    "kl": Figure("KL from the reference", ".2f"),
}


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def written(value: float, style: str, signed: bool = False) -> str:
    """A collapsed model's perplexity can have dozens of digits, so it gets an exponent."""
    return f"{value:{'+' * signed}z{style if abs(value) < 1e6 else '.1e'}}"


def measured(models: dict[str, Any]) -> dict[str, list[Estimate | None]]:
    """Each metric of results.json, for each model. What holds by definition is left out."""
    table = {
        name: [
            None if name in model.get("by_definition", ()) else model["figures"].get(name)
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
