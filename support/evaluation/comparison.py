"""Turns what was measured on each model into metrics, paired differences and baselines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

from support.evaluation.baselines import length_baseline, nearest_answers
from support.evaluation.learned_reward import LearnedReward
from support.evaluation.lineup import Entrant, EvaluateSettings, Lineup
from support.evaluation.metrics import (
    FIGURES,
    MIN_ROWS,
    Figure,
    Tally,
    by_prompt,
    counted_rows,
    difference,
    estimate,
    in_common,
    mean_of,
    wins,
)
from support.evaluation.multiple_choice import Question
from support.evaluation.text_metrics import rouge_l, same_text
from support.evaluation.verdict import extremes, verdict
from support.rows.records import IGNORE, Record, prompt_text

FORMAT_VERSION = 1
_AGAINST_THE_ANSWER = ("exact_match", "rouge_l_greedy", "rouge_l_sampled")

TokenRow = tuple[Sequence[int], Sequence[int]]  # input_ids and labels


@dataclass
class RankedPair:
    record: Record
    sides: Sequence[TokenRow]  # chosen, rejected
    moves: Sequence[list[float]]  # for each side, each token's log model - log reference

    @property
    def margin(self) -> float:
        return sum(self.moves[0]) - sum(self.moves[1])

    def reply_ids(self, side: int) -> list[int]:
        return [label for label in self.sides[side][1] if label != IGNORE]


@dataclass
class Measured:
    entrant: Entrant
    greedy_ids: list[list[int]]  # replies to the demo prompts, then to the questions
    sampled_ids: list[list[int]]  # replies to the questions
    tallies: dict[str, Tally] = field(default_factory=dict)
    pair_records: list[Record] = field(default_factory=list)
    sequences: list[Any] = field(default_factory=list)
    log_probs: list[list[float]] = field(default_factory=list)
    ranked: list[RankedPair] = field(default_factory=list)
    answered: list[int] | None = None  # which of the questions, if not all

    def tally_replies(self, name: str, values: Iterable[float], lineup: Lineup) -> None:
        """A question that this model did not answer weighs nothing."""
        rows = range(len(lineup.questions))
        found = dict(zip(self.answered or rows, mean_of(values), strict=True))
        if name in _AGAINST_THE_ANSWER:  # nor, for these, does one that has no answer
            found = {
                row: found[row]
                for row, q in enumerate(lineup.questions)
                if q.reply and row in found
            }
        self.tallies[name] = [found.get(row, (0, 0)) for row in rows]

    def tally_pairs(self, name: str, tally: Tally, lineup: Lineup) -> None:
        """A pair that was left out for this model weighs nothing, so the rows still line up."""
        found = dict(zip(map(id, self.pair_records), tally, strict=True))
        self.tallies[name] = [found.get(id(record), (0, 0)) for record in lineup.pairs]


def compare(results: list[Measured], lineup: Lineup, settings: EvaluateSettings) -> dict[str, Any]:
    """The content of results.json. A verdict's "gained" and "lost" are places in "replies"."""
    replies = _replies(results, lineup)
    scored_on: dict[str, Sequence[Record | Question]] = {
        "perplexity": lineup.rows,
        "general_perplexity": lineup.general_text,
        "multiple_choice": lineup.multiple_choice,
        "calibrated_choice": lineup.multiple_choice,
    }
    scored_on |= dict.fromkeys(("chosen_perplexity", "preference_accuracy"), lineup.pairs)
    for result in results:
        for name, tally in result.tallies.items():
            records = scored_on.get(name, lineup.questions)
            result.tallies[name] = by_prompt(tally, [record.key for record in records])
    models = {
        result.entrant.label: {
            "model": result.entrant.name,
            "template": result.entrant.template.name,
            "answered": len(result.sampled_ids),
            "by_definition": ["kl", "preference_accuracy"] * (result.entrant is lineup.reference),
            "figures": {
                name: estimate(tally, figure.exponential)
                for name, figure in FIGURES.items()
                if counted_rows(tally := result.tallies.get(name, []))
            },
        }
        for result in results
    }
    differences = [_differences(before, after) for before, after in pairwise(results)]
    pairs = _describe_pairs(results, lineup)
    guesses = [1 / len(question.choices) for question in lineup.multiple_choice]
    return {
        "format_version": FORMAT_VERSION,
        "data": lineup.data.name,
        "rows": len(lineup.rows),
        "reference": lineup.reference.label,
        "habit": settings.habit,
        "reward": lineup.reward.name if lineup.reward else None,
        "max_new_tokens": settings.max_new_tokens,
        "seed": settings.seed,
        "warnings": lineup.warnings,
        "models": models,
        "pairs": pairs,
        "nearest_row": _copying(lineup),
        "chance": fmean(guesses) if guesses else None,
        "differences": differences,
        "verdict": [verdict(each, models, pairs) | extremes(each, replies) for each in differences],
        "replies": replies,
    }


def _differences(before: Measured, after: Measured) -> dict[str, Any]:
    tokenizers = {result.entrant.template.tokenizer.fingerprint for result in (before, after)}
    figures = {}
    for name, figure in FIGURES.items():
        tallies = before.tallies.get(name), after.tallies.get(name)
        if tallies[0] and tallies[1] and (change := _change(tallies[0], tallies[1], figure)):
            is_comparable = len(tokenizers) == 1 or not figure.per_token
            figures[name] = change if is_comparable else change | {"reading": "not comparable"}
    return {"from": before.entrant.label, "to": after.entrant.label, "figures": figures}


def _change(before: Tally, after: Tally, figure: Figure) -> dict[str, Any] | None:
    before, after = in_common(before, after)
    if not before:
        return None
    change = difference(before, after, figure.exponential)
    if before == after:
        reading = "no difference"
    elif len(before) < MIN_ROWS:
        reading = "too few rows to tell"
    elif change["low"] <= 0 <= change["high"]:
        reading = "within noise"
    elif figure.better:
        reading = "better" if change["value"] * figure.better > 0 else "worse"
    else:
        reading = "changed"
    return {**change, "reading": reading}


def _describe_pairs(results: list[Measured], lineup: Lineup) -> dict[str, Any] | None:
    last = results[-1]
    lengths = [len(side) for side in last.log_probs[len(last.sampled_ids) :]]
    chosen, rejected = lengths[::2], lengths[1::2]
    if not chosen:
        return None
    keys = [record.key for record in last.pair_records]
    rule, scores = length_baseline(chosen, rejected)
    baseline = by_prompt(mean_of(scores), keys)
    correct = [wins(pair.margin, 0) for pair in last.ranked]
    accuracy = by_prompt(mean_of(correct), keys) if correct else None
    ranked = None
    if (reward := lineup.reward) and isinstance(reward.function, LearnedReward):
        ranked = [wins(*reward.of_each(r, [r.reply, r.rejected or ""])) for r in last.pair_records]
    return {
        "count": len(chosen),
        "chosen_length": estimate(by_prompt(mean_of(chosen), keys)),
        "rejected_length": estimate(by_prompt(mean_of(rejected), keys)),
        "pick_the_longer": estimate(by_prompt(mean_of(map(wins, chosen, rejected)), keys)),
        "pick_the_shorter": estimate(by_prompt(mean_of(map(wins, rejected, chosen)), keys)),
        "reward_accuracy": ranked and estimate(by_prompt(mean_of(ranked), keys)),
        "length_rule": rule,
        "length_baseline": estimate(baseline),
        "model": last.entrant.label,
        "beyond_length": accuracy and _change(baseline, accuracy, FIGURES["preference_accuracy"]),
    }


def _copying(lineup: Lineup) -> dict[str, Any] | None:
    """What it scores to copy the answer of the nearest training row."""
    questions = [row for row in lineup.questions if row.reply]
    if not (questions and lineup.trained_on):
        return None
    copied = nearest_answers(questions, lineup.trained_on)
    answers, keys = [row.reply for row in questions], [row.key for row in questions]
    return {
        name: estimate(by_prompt(mean_of(map(metric, copied, answers)), keys))
        for name, metric in (("rouge_l", rouge_l), ("exact_match", same_text))
    }


def _replies(results: list[Measured], lineup: Lineup) -> list[dict[str, Any]]:
    demos = len(lineup.demo_prompts)
    asked = [(p, None) for p in lineup.demo_prompts] + [
        (q.prompt, q.reply) for q in lineup.questions
    ]
    rows: list[dict[str, Any]] = [
        {"prompt": prompt_text(prompt), "answer": answer, "replies": {}} for prompt, answer in asked
    ]
    for result in results:
        label, template = result.entrant.label, result.entrant.template
        for row in rows:
            row["replies"][label] = {"answered": False, "greedy": "", "stops": False}
            row["replies"][label] |= {"sampled": None, "reward": None}
        questions = result.answered or range(len(lineup.questions))
        places = [*range(demos), *(demos + question for question in questions)]
        samples = [None] * demos + [template.decode_reply(ids) for ids in result.sampled_ids]
        for place, ids, sample in zip(places, result.greedy_ids, samples, strict=True):
            rewards = result.tallies.get("reward") if place >= demos else None
            rows[place]["replies"][label] = {
                "answered": True,
                "greedy": template.decode_reply(ids),
                "stops": template.has_stopped(ids),
                "sampled": sample,
                "reward": rewards[place - demos][0] if rewards else None,
            }
    return rows
