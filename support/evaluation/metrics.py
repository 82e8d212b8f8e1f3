"""The rows that evaluation measures, the figures that are read off them, and how sure each one is.

A figure is a ratio of two sums over rows, such as loss over tokens. Its interval comes from the
bootstrap: draw as many rows with replacement, recompute, repeat, and keep the middle 95%. But 0 of
20 is 0 in every redraw, so a share gets Wilson's interval, which there reaches 16%.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from support.evaluation.text_metrics import loops, repetition, rouge_l
from support.lm.tool_turns import as_short_text, call_counts
from support.reward.answers import is_an_answer
from support.rows.records import IGNORE, Record, Turn

RESAMPLES = 2000
MIN_ROWS = 10  # on fewer, the bootstrap is far too sure of itself
Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations

Tally = list[tuple[float, float]]  # for each row, what it adds above and below the line
Keyed = tuple[str, float, float]  # the key of a row's prompt, and the same


class Reply(NamedTuple):
    ids: list[int]  # with the stop token, if it stops
    text: str
    stops: bool
    confidence: float = 0.0  # its probability under the model alone, or 0 if it was cut off
    labels: Sequence[int] = ()  # the ids, but IGNORE where a tool wrote them
    turns: Sequence[Turn] | None = None  # with tools, the calls and results before `text`

    @property
    def length(self) -> int:
        return len(self.ids) - self.labels.count(IGNORE) - self.stops

    @property
    def calls(self) -> dict[str, int]:
        return {} if self.turns is None else call_counts(self.turns)

    @property
    def transcript(self) -> list[str]:
        return list(map(as_short_text, self.turns or ()))


@dataclass
class Side:
    """The chosen or the rejected reply of a pair, behind its prompt."""

    input_ids: Sequence[int]
    labels: Sequence[int]
    log_probs: list[float]  # of each token of the reply
    moves: list[float] = field(default_factory=list)  # each token's log model - log reference


@dataclass
class PromptRow:
    """What one model did with one prompt."""

    record: Record
    greedy: Reply
    has_habit: bool = False  # the greedy reply matches --habit
    scores: dict[str, float] = field(default_factory=dict)  # its reward, and any parts of that
    right: bool | None = None  # None if nothing tells a right reply from a wrong one
    right_samples: int | None = None  # with --samples
    pass_at: dict[int, float] = field(default_factory=dict)  # by k
    sample: Reply | None = None  # None if the row is not among those that are measured in detail
    prompt_ids: list[int] = field(default_factory=list)  # before the sample, after any cut
    sample_log_probs: list[float] = field(default_factory=list)  # only where KL needs them
    kl: float | None = None  # None if the reference cannot read this model's tokens


@dataclass
class PairRow:
    """How one model scores one preference pair."""

    record: Record
    chosen: Side
    rejected: Side
    margin: float | None = None  # None if the reference cannot read this model's tokens


class Figure(NamedTuple):
    title: str
    style: str  # a format specification
    better: int = 0  # +1 if more is better, -1 if less is, 0 if neither
    of_prompt: Callable[[PromptRow], float | None] | None = None  # a row with None is left out
    exponential: bool = False
    per_token: bool = False  # so not comparable between tokenizers
    may_be_share: bool = True  # false if it can pass 1, even where every row has 0


_perplexity = partial(Figure, better=-1, exponential=True, per_token=True)
_amount = partial(Figure, may_be_share=False)


def _overlap(row: PromptRow, reply: Reply | None) -> float | None:
    """With the row's own wording, which is its worked reply if it has one."""
    return rouge_l(reply.text, row.record.reply) if reply and row.record.reply else None


def _matches(row: PromptRow) -> float | None:
    """A reply that was cut off might have gone on to say anything."""
    if not row.record.answer_text:
        return None
    return row.greedy.stops and is_an_answer(row.greedy.text, row.record)


# To add a metric of generated replies, add an entry with `of_prompt`. Its mean and interval then
# appear in results.json, the tables, the chart and the verdict.
FIGURES = {
    "perplexity": _perplexity("Reply perplexity", ",.1f"),
    "reward": Figure("Reward", ".3f", +1, lambda row: row.scores.get("reward")),
    "full_marks": Figure("Share with full marks", ".0%", +1, lambda row: row.right),
    "loops": Figure("Share that loops", ".0%", -1, lambda row: loops(row.greedy.text)),
    "exact_match": Figure("Exact match", ".0%", +1, _matches),
    "stops": Figure("Share that stops", ".0%", +1, lambda row: row.greedy.stops),
    "length": _amount(
        "Reply length in tokens", ".1f", 0, lambda row: row.greedy.length, per_token=True
    ),
    "calls": _amount("Tool calls per reply", ".2f", 0, lambda row: row.greedy.calls.get("calls")),
    "failed_calls": _amount(
        "Failed calls per reply", ".2f", -1, lambda row: row.greedy.calls.get("failed_calls")
    ),
    "rouge_l_greedy": Figure("Greedy ROUGE-L", ".3f", +1, lambda row: _overlap(row, row.greedy)),
    "rouge_l_sampled": Figure("Sampled ROUGE-L", ".3f", +1, lambda row: _overlap(row, row.sample)),
    "repetition": Figure("Repetition", ".1%", -1, lambda row: repetition(row.greedy.text)),
    "habit": Figure("Share with the habit", ".0%", 0, lambda row: row.has_habit),
    "general_perplexity": _perplexity("General-text perplexity", ",.1f"),
    "multiple_choice": Figure("Multiple choice, plain", ".0%", +1),
    "calibrated_choice": Figure("Multiple choice, calibrated", ".0%", +1),
    "chosen_perplexity": _perplexity("Chosen-reply perplexity", ",.2f"),
    "preference_accuracy": Figure("Preference accuracy", ".0%", +1),
    "kl": _amount("KL from the reference", ".2f", 0, lambda row: row.kl),
}


def figure_named(name: str) -> Figure:
    """An entry of FIGURES, pass@K, or reward_NAME for a part of a summed reward."""
    if name in FIGURES:
        return FIGURES[name]
    if name.startswith("pass@"):
        k = int(name.removeprefix("pass@"))
        return Figure(name, ".0%", +1, lambda row: row.pass_at.get(k))
    title = f"Reward part: {name.removeprefix('reward_')}"
    return Figure(title, ".3f", 0, lambda row: row.scores[name])


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def written(value: float, style: str, signed: bool = False) -> str:
    """A collapsed model's perplexity can have dozens of digits, so it gets an exponent."""
    return f"{value:{'+' * signed}z{style if abs(value) < 1e6 else '.1e'}}"


def estimates_by_metric(models: dict[str, Any]) -> dict[str, list[Estimate | None]]:
    """Each metric of results.json, for each model. What holds by definition is left out."""
    stored = (name for model in models.values() for name in model["figures"])
    table = {
        name: [
            None if name in model["by_definition"] else model["figures"].get(name)
            for model in models.values()
        ]
        for name in (*FIGURES, *stored)
    }
    return {name: estimates for name, estimates in table.items() if any(estimates)}


def mean_of(values: Iterable[float]) -> Tally:
    return [(float(value), 1.0) for value in values]


def wins(first: float, second: float) -> float:
    return 0.5 if first == second else float(first > second)


def by_prompt(rows: Iterable[Keyed], among: Iterable[Record] = ()) -> Tally:
    """Rows with one prompt get one reply, so they are no independent draws. Add them up.

    Each prompt `among` those records has an entry, so that the tallies of two models line up.
    """
    sums = {record.key: (0.0, 0.0) for record in among}
    for key, above, below in rows:
        so_far = sums.get(key, (0.0, 0.0))
        sums[key] = (so_far[0] + above, so_far[1] + below)
    return list(sums.values())


def mean_by_prompt(values: Iterable[float], keys: Iterable[str]) -> Tally:
    return by_prompt((key, value, 1) for key, value in zip(keys, values, strict=True))


def counted_rows(tally: Tally) -> int:
    return sum(below > 0 for _, below in tally)


def is_share(tally: Tally) -> bool:
    """Whether it counts rows that are right or wrong. A tie counts half."""
    return all(0 <= above <= below and (2 * above) % 1 == 0 for above, below in tally)


def estimate(tally: Tally, exponential: bool = False, *, may_be_share: bool = True) -> Estimate:
    if may_be_share and not exponential and is_share(tally):
        return _wilson(tally)
    return _interval(_resampled(tally, exponential))


def difference(
    before: Tally, after: Tally, exponential: bool = False, *, may_be_share: bool = True
) -> Estimate:
    """Paired: both models are scored on the same draws, so a hard row weighs on both alike.

    It is always the one figure less the other, even where a model has skipped some rows.
    """
    if [bool(below) for _, below in before] != [bool(below) for _, below in after]:
        old, new = (estimate(t, exponential, may_be_share=may_be_share) for t in (before, after))
        return _unpaired(old, new)
    before, after = ([row for row in tally if row[1]] for tally in (before, after))
    if may_be_share and not exponential and is_share(before + after):
        return _change_of_share(before, after)
    return _interval(_resampled(after, exponential) - _resampled(before, exponential))


def judged_difference(before: Tally, after: Tally, figure: Figure) -> dict[str, Any] | None:
    """With its "reading". None unless both have the figure."""
    if not (rows := min(counted_rows(before), counted_rows(after))):
        return None
    change = difference(before, after, figure.exponential, may_be_share=figure.may_be_share)
    if before == after:
        reading = "no difference"
    elif rows < MIN_ROWS:
        reading = "too few rows to tell"
    elif change["low"] <= 0 <= change["high"]:
        reading = "within noise"
    elif could_be_luck(before, after):
        reading = "too few rows to tell"
    elif figure.better:
        reading = "better" if change["value"] * figure.better > 0 else "worse"
    else:
        reading = "changed"
    return {**change, "reading": reading}


def could_be_luck(before: Tally, after: Tally) -> bool:
    """The sign test: would a coin split the rows that changed this unevenly, one time in 20?

    Four gains and no loss are four heads in a row. It takes six.
    """
    moves = [a / b - c / d for (c, d), (a, b) in zip(before, after, strict=True) if b and d]
    gains, losses = sum(move > 0 for move in moves), sum(move < 0 for move in moves)
    # Where rows change by different amounts, a few large gains may outweigh many small losses.
    fewer = min(gains, losses) if is_share(before + after) else 0
    ways = sum(math.comb(gains + losses, heads) for heads in range(fewer + 1))
    return 2 * ways * 20 > 2 ** (gains + losses)


def _wilson(tally: Tally) -> Estimate:
    """Every true share from which the measured one lies within Z standard deviations."""
    right, rows = np.array([row for row in tally if row[1]], dtype=np.float64).T
    share = float(right.sum() / rows.sum())
    n = _independent_rows(right / rows, rows, share)
    middle = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    reach = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    low, high = middle - reach if share > 0 else 0.0, middle + reach if share < 1 else 1.0
    return {"value": share, "low": low, "high": high}


def _independent_rows(
    shares: NDArray[np.float64], rows: NDArray[np.float64], share: float
) -> float:
    """Rows with one prompt count as one, and as more only so far as they are seen to disagree."""
    prompts = rows.sum() ** 2 / (rows**2).sum()  # fewer, if some have more rows than others
    between = np.average((shares - share) ** 2, weights=rows)
    if len(rows) < MIN_ROWS or between < 1e-12:
        return float(prompts)
    return float(min(prompts * share * (1 - share) / between, rows.sum()))


def _change_of_share(before: Tally, after: Tally) -> Estimate:
    """Bonett and Price (2012): the normal interval, after adding one gain and one loss."""
    (old, old_rows), (new, rows) = (np.array(each, dtype=np.float64).T for each in (before, after))
    value = float(new.sum() / rows.sum() - old.sum() / old_rows.sum())
    moves = np.append(new / rows - old / old_rows, [1, -1])
    weights = np.append(rows, [rows.mean()] * 2) / (rows.sum() + 2 * rows.mean())
    middle = float(weights @ moves)
    reach = Z * float(np.linalg.norm(weights * (moves - middle)))
    return {"value": value, "low": max(middle - reach, -1.0), "high": min(middle + reach, 1.0)}


def _unpaired(old: Estimate, new: Estimate) -> Estimate:
    """Newcombe (1998): how far each figure may be off, squared and added."""
    value = new["value"] - old["value"]
    down = math.hypot(new["value"] - new["low"], old["high"] - old["value"])
    up = math.hypot(new["high"] - new["value"], old["value"] - old["low"])
    return {"value": value, "low": value - down, "high": value + up}


def _resampled(tally: Tally, exponential: bool) -> NDArray[np.float64]:
    """The figure on the rows as they are, followed by its value on each resample."""
    rows = np.array([row for row in tally if row[1]], dtype=np.float64)
    draws = np.random.default_rng(0)
    # A hundred resamples at a time, each [100, rows]. All at once might not fit in memory.
    picks = (draws.integers(len(rows), size=(100, len(rows))) for _ in range(RESAMPLES // 100))
    resampled = (rows.T.take(picked, axis=1).sum(axis=2).T for picked in picks)
    sums = np.vstack([rows.sum(axis=0), *resampled])
    ratios = sums[:, 0] / sums[:, 1]
    return np.exp(ratios.clip(max=700)) if exponential else ratios


def _interval(values: NDArray[np.float64]) -> Estimate:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return {"value": float(values[0]), "low": float(low), "high": float(high)}
