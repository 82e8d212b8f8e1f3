"""Turns what was measured on each model into metrics, paired differences and baselines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from support.evaluation.baselines import length_baseline, nearest_answers
from support.evaluation.entrants import Entrant
from support.evaluation.lineup import Lineup
from support.evaluation.metrics import (
    FIGURES,
    ChoiceRow,
    LossRow,
    PairRow,
    PromptRow,
    Reply,
    Side,
    Tally,
    by_prompt,
    counted_rows,
    estimate,
    figure_named,
    judged_difference,
    mean_of,
    wins,
)
from support.evaluation.standing import standing
from support.evaluation.text_metrics import rouge_l
from support.evaluation.verdict import extremes, leading_metrics, verdict
from support.reward.answers import is_an_answer
from support.reward.scorer import Scorer, cut_off_last
from support.rows.records import Record, prompt_text

FORMAT_VERSION = 1


@dataclass
class Measured:
    """One model's rows."""

    entrant: Entrant
    demos: list[Reply]  # greedy replies to lineup.demo_prompts
    prompts: dict[int, PromptRow]  # by place in lineup.questions; a base model may skip some
    pairs: list[PairRow]  # without those whose sides are equal in this model's tokens
    data_losses: list[LossRow]
    general_losses: list[LossRow]
    choices: list[ChoiceRow]
    parameters: int = 1
    replies_per_second: float = 0.0  # greedy ones, in batches

    @property
    def sides(self) -> list[Side]:
        return [side for pair in self.pairs for side in (pair.chosen, pair.rejected)]


def compare(results: list[Measured], lineup: Lineup, habit: str, seed: int) -> dict[str, Any]:
    """The content of results.json. A verdict names rows by their places in "replies"."""
    reward, rows = lineup.reward, [row for result in results for row in result.prompts.values()]
    if lineup.check and not (lineup.samples or lineup.check.is_pass_or_fail(rows)):
        lineup = replace(lineup, check=None)  # the reward has turned out to be graded
        for row in rows:
            row.right = None
    if reward:
        _put_cut_off_last(rows, reward)
    tallies = {result.entrant.label: _tallies(result, lineup) for result in results}
    models = {
        result.entrant.label: _describe_model(
            result, tallies[result.entrant.label], lineup.reference
        )
        for result in results
    }
    if len({round(result.parameters / results[0].parameters, 1) for result in results}) > 1:
        for each in results:  # models of one size would differ only by the clock's noise
            cost = {"parameters": each.parameters, "replies_per_second": each.replies_per_second}
            models[each.entrant.label] |= cost
    differences = [_differences(*both, tallies) for both in lineup.stages]
    leading = leading_metrics(lineup, models)
    pairs = _describe_pairs(results[-1], reward)
    replies = _replies(results, lineup)
    copied = nearest_answers(lineup.questions, lineup.trained_on) if lineup.trained_on else []
    marked = {result.entrant.label: list(result.prompts.values()) for result in results}
    stands = standing(marked, lineup, copied)
    detailed = len(lineup.detailed)
    guesses = [1 / len(question.choices) for question in lineup.multiple_choice]
    return {
        "format_version": FORMAT_VERSION,
        "data": lineup.data.name,
        "rows": len(lineup.rows),
        "left_out": lineup.left_out,
        "reference": lineup.reference.label,
        "habit": habit,
        "reward": reward and reward.shown_name,
        "right_by": list(lineup.check.judges) if lineup.check else [],
        "has_right_answers": lineup.has_right_answers,
        "samples": lineup.samples or None,
        "sampled_rows": len(lineup.sampled) or None,
        "detailed_rows": detailed if detailed < len(lineup.questions) else None,
        "leading": leading,
        "max_new_tokens": lineup.max_new_tokens,
        "seed": seed,
        "warnings": lineup.warnings,
        "models": models,
        "pairs": pairs,
        "nearest_row": _copying(copied, lineup, stands),
        "standing": stands,
        "chance": fmean(guesses) if guesses else None,
        "differences": differences,
        "verdict": [
            verdict(each, models, pairs, leading, stands) | extremes(each, replies)
            for each in differences
        ],
        "replies": replies,
    }


def _put_cut_off_last(rows: list[PromptRow], reward: Scorer) -> None:
    """Across all of the models, or one could win by its replies that never end."""
    stops = [row.greedy.stops for row in rows]
    tops = {name: term.traits.full_marks for name, term in reward.parts.items()}
    for name, full_marks in {"reward": reward.full_marks, **tops}.items():
        scores = cut_off_last([row.scores[name] for row in rows], stops, full_marks)
        for row, score in zip(rows, scores, strict=True):
            row.scores[name] = score


def _tallies(result: Measured, lineup: Lineup) -> dict[str, Tally]:
    """A tally for each metric. Its entries stand for the same prompts in every model's."""
    tallies = {}
    for name in (
        *FIGURES,
        *(f"pass@{k}" for k in lineup.ks),
        *(lineup.reward.parts if lineup.reward else ()),
    ):
        if of_prompt := figure_named(name).of_prompt:
            values = [(row.record, of_prompt(row)) for row in result.prompts.values()]
            found = [(record, value, 1) for record, value in values if value is not None]
            tallies[name] = _lined_up(found, lineup.questions)

    if lineup.check and lineup.check.metric != "full_marks":  # it would say the same again
        tallies["full_marks"] = _lined_up([], lineup.questions)

    tallies["perplexity"] = _lined_up(result.data_losses, lineup.rows)
    tallies["general_perplexity"] = _lined_up(result.general_losses, lineup.general_text)

    groups = [row.key for row in result.choices]
    tallies["multiple_choice"] = by_prompt(mean_of(row.plain for row in result.choices), groups)
    tallies["calibrated_choice"] = by_prompt(
        mean_of(row.calibrated for row in result.choices), groups
    )

    losses = [
        (row.record, -sum(row.chosen.log_probs), len(row.chosen.log_probs)) for row in result.pairs
    ]
    correct = [
        (row.record, wins(row.margin, 0), 1) for row in result.pairs if row.margin is not None
    ]
    tallies["chosen_perplexity"] = _lined_up(losses, lineup.pairs)
    tallies["preference_accuracy"] = _lined_up(correct, lineup.pairs)
    return tallies


def _lined_up(found: Iterable[tuple[Record, float, float]], records: Sequence[Record]) -> Tally:
    """What was found, added up for each prompt of `records`. One with nothing weighs nothing."""
    sums = {record.key: (0.0, 0.0) for record in records}
    for record, above, below in found:
        so_far = sums[record.key]
        sums[record.key] = (so_far[0] + above, so_far[1] + below)
    return list(sums.values())


def _describe_model(
    result: Measured, tallies: dict[str, Tally], reference: Entrant
) -> dict[str, Any]:
    figures = {name: figure_named(name) for name, tally in tallies.items() if counted_rows(tally)}
    return {
        "model": result.entrant.name,
        "template": result.entrant.template.name,
        "answered": len(result.prompts),
        "by_definition": ["kl", "preference_accuracy"] if result.entrant is reference else [],
        "figures": {
            name: estimate(tallies[name], figure.exponential, may_be_share=figure.may_be_share)
            for name, figure in figures.items()
        },
    }


def _differences(
    before: Entrant, after: Entrant, tallies: dict[str, dict[str, Tally]]
) -> dict[str, Any]:
    same_tokens = before.template.tokenizer.fingerprint == after.template.tokenizer.fingerprint
    figures = {}
    for name in dict.fromkeys([*FIGURES, *tallies[before.label]]):
        figure = figure_named(name)
        old, new = tallies[before.label][name], tallies[after.label][name]
        if change := judged_difference(old, new, figure):
            is_comparable = same_tokens or not figure.per_token
            figures[name] = change if is_comparable else change | {"reading": "not comparable"}
    return {"from": before.label, "to": after.label, "figures": figures}


def _describe_pairs(result: Measured, reward: Scorer | None) -> dict[str, Any] | None:
    """How far length alone ranks the pairs, and whether this model does better than that."""
    rows = result.pairs
    if not rows:
        return None

    def tally(values: Iterable[float]) -> Tally:
        return by_prompt(mean_of(values), [row.record.key for row in rows])

    chosen = [len(row.chosen.log_probs) for row in rows]
    rejected = [len(row.rejected.log_probs) for row in rows]
    rule, scores = length_baseline(chosen, rejected)
    beyond_length = reward_accuracy = None
    if correct := [wins(row.margin, 0) for row in rows if row.margin is not None]:
        figure = FIGURES["preference_accuracy"]
        beyond_length = judged_difference(tally(scores), tally(correct), figure)
    if reward and reward.model:
        records = [row.record for row in rows]
        rewards = [reward.of_each(each, [each.reply, each.rejected or ""]) for each in records]
        reward_accuracy = estimate(tally(wins(*both) for both in rewards))
    return {
        "count": len(rows),
        "chosen_length": estimate(tally(chosen), may_be_share=False),
        "rejected_length": estimate(tally(rejected), may_be_share=False),
        "pick_the_longer": estimate(tally(map(wins, chosen, rejected))),
        "pick_the_shorter": estimate(tally(map(wins, rejected, chosen))),
        "reward_accuracy": reward_accuracy,
        "length_rule": rule,
        "length_baseline": estimate(tally(scores)),
        "model": result.entrant.label,
        "beyond_length": beyond_length,
    }


def _copying(
    copied: list[str], lineup: Lineup, stands: dict[str, Any] | None
) -> dict[str, Any] | None:
    """What it scores to copy the answer of the nearest training row."""
    both = [(reply, row) for reply, row in zip(copied, lineup.questions, strict=False) if row.reply]
    if not both:
        return None
    scores = {
        "rouge_l": mean_of(rouge_l(reply, row.reply) for reply, row in both),
        "exact_match": mean_of(is_an_answer(reply, row) for reply, row in both),
    }
    keys = [row.key for _, row in both]
    found = {name: estimate(by_prompt(each, keys)) for name, each in scores.items()}
    if stands:
        found[stands["metric"]] = stands["baselines"]["nearest_row"]["right"]
    return found


def _replies(results: list[Measured], lineup: Lineup) -> list[dict[str, Any]]:
    """Each prompt with every model's reply to it: the demo prompts, then the questions."""
    demos = [
        {
            "prompt": prompt_text(prompt),
            "answer": None,
            "response": None,
            "replies": {
                each.entrant.label: _describe_greedy(each.demos[place]) for each in results
            },
        }
        for place, prompt in enumerate(lineup.demo_prompts)
    ]
    questions = [
        {
            "prompt": prompt_text(record.prompt),
            "answer": record.answer_text,
            "response": record.reply if record.reply not in ("", record.answer_text) else None,
            "replies": {
                each.entrant.label: _describe_row(each.prompts.get(place)) for each in results
            },
        }
        for place, record in enumerate(lineup.questions)
    ]
    return [*demos, *questions]


def _describe_greedy(reply: Reply) -> dict[str, Any]:
    return {
        "answered": True,
        "greedy": reply.text,
        "transcript": reply.transcript,
        "stops": reply.stops,
        "confidence": reply.confidence,
        "sampled": None,
        "sampled_stops": None,
        "reward": None,
        "reward_parts": {},
        "right": None,
        "right_samples": None,
    }


def _describe_row(row: PromptRow | None) -> dict[str, Any]:
    if row is None:
        return _describe_greedy(Reply([], "", False)) | {"answered": False}
    return _describe_greedy(row.greedy) | {
        "sampled": row.sample and row.sample.text,
        "sampled_stops": row.sample and row.sample.stops,
        "reward": row.scores.get("reward"),
        "reward_parts": {name: score for name, score in row.scores.items() if name != "reward"},
        "right": row.right,
        "right_samples": row.right_samples,
    }
