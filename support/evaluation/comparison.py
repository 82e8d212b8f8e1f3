"""Turns what was measured on each model into metrics, paired differences and baselines."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from support.evaluation.baselines import length_baseline, nearest_answers
from support.evaluation.entrants import Entrant, compared_with
from support.evaluation.lineup import Lineup
from support.evaluation.metrics import (
    FIGURES,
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
    mean_by_prompt,
    wins,
)
from support.evaluation.multiple_choice import CHANCE
from support.evaluation.standing import standing
from support.evaluation.text_metrics import rouge_l
from support.evaluation.verdict import extremes, leading_metrics, verdict
from support.reward.answers import is_an_answer
from support.reward.scorer import Scorer, cut_off_last
from support.rows.records import DEMO_PROMPTS, Record, prompt_text

FORMAT_VERSION = 1


@dataclass
class Measured:
    """One model's rows."""

    entrant: Entrant
    demos: list[PromptRow]
    prompts: dict[int, PromptRow]  # by place in lineup.questions; a base model may skip some
    pairs: list[PairRow]  # without those whose sides are equal in this model's tokens
    tallies: dict[str, Tally]  # of the metrics that are not read off those rows
    cost: dict[str, float]  # its "parameters", and its greedy "replies_per_second" in batches

    @property
    def sides(self) -> list[Side]:
        return [side for pair in self.pairs for side in (pair.chosen, pair.rejected)]


def compare(results: list[Measured], lineup: Lineup) -> dict[str, Any]:
    """The content of results.json. A verdict names rows by their places in "replies"."""
    settings, reward, entrants = lineup.settings, lineup.reward, lineup.entrants
    marked = {each.entrant.label: list(each.prompts.values()) for each in results}
    rows = [row for own in marked.values() for row in own]
    if lineup.check and not (settings.samples or lineup.check.is_pass_or_fail(rows)):
        lineup = replace(lineup, check=None)  # the reward has turned out to be graded
        for row in rows:
            row.right = None
    if reward:
        _put_cut_off_last(rows, reward)

    tallies = {each.entrant.label: _tallies(each, lineup) for each in results}
    # Models of one size would differ in their cost only by the clock's noise.
    sizes = {round(each.cost["parameters"] / results[0].cost["parameters"], 1) for each in results}
    models = {
        label: _describe_model(each, own, lineup.reference) | (each.cost if len(sizes) > 1 else {})
        for each, (label, own) in zip(results, tallies.items(), strict=True)
    }
    differences = [
        _differences(compared_with(entrant, entrants[:place]), entrant, tallies)
        for place, entrant in enumerate(entrants[1:], start=1)
    ]
    leading = leading_metrics(lineup, models)
    pairs = _describe_pairs(results[-1], reward)
    replies = _replies(results, lineup)
    copied = nearest_answers(lineup.questions, lineup.trained_on) if lineup.trained_on else []
    stands = standing(marked, lineup, copied)
    detailed = len(lineup.detailed)
    return {
        "format_version": FORMAT_VERSION,
        "data": lineup.files[0].name,
        "rows": len(lineup.rows),
        "left_out": lineup.left_out,
        "reference": lineup.reference.label,
        "habit": settings.habit,
        "reward": reward and reward.shown_name,
        "right_by": list(lineup.check.judges) if lineup.check else [],
        "has_right_answers": lineup.has_right_answers,
        "samples": settings.samples,
        "sampled_rows": len(lineup.sampled) or None,
        "detailed_rows": detailed if detailed < len(lineup.questions) else None,
        "leading": leading,
        "max_new_tokens": lineup.max_new_tokens,
        "seed": settings.seed,
        "warnings": lineup.warnings,
        "models": models,
        "pairs": pairs,
        "nearest_row": _copying(copied, lineup.questions, stands),
        "standing": stands,
        "chance": CHANCE if settings.multiple_choice else None,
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
    """Of each metric that it has. The entries stand for the same prompts in every model's."""
    names = [*FIGURES, *(f"pass@{k}" for k in lineup.ks)]
    names += lineup.reward.parts if lineup.reward else ()
    if lineup.check and lineup.check.metric != "full_marks":  # it would say the same again
        names.remove("full_marks")
    tallies = {}
    for name in names:
        if of_prompt := figure_named(name).of_prompt:
            values = [(row.record.key, of_prompt(row)) for row in result.prompts.values()]
            found = [(key, value, 1) for key, value in values if value is not None]
            tallies[name] = by_prompt(found, lineup.questions)
    tallies |= result.tallies

    losses, correct = [], []
    for pair in result.pairs:
        losses.append((pair.record.key, -sum(pair.chosen.log_probs), len(pair.chosen.log_probs)))
        if pair.margin is not None:
            correct.append((pair.record.key, wins(pair.margin, 0), 1))
    tallies["chosen_perplexity"] = by_prompt(losses, lineup.pairs)
    tallies["preference_accuracy"] = by_prompt(correct, lineup.pairs)
    return {name: tally for name, tally in tallies.items() if counted_rows(tally)}


def _describe_model(
    result: Measured, tallies: dict[str, Tally], reference: Entrant
) -> dict[str, Any]:
    figures = {name: figure_named(name) for name in tallies}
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
        old, new = tallies[before.label].get(name, []), tallies[after.label].get(name, [])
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
        return mean_by_prompt(values, [row.record.key for row in rows])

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
    copied: list[str], questions: list[Record], stands: dict[str, Any] | None
) -> dict[str, Any] | None:
    """What it scores to copy the answer of the nearest training row."""
    both = [(reply, row) for reply, row in zip(copied, questions, strict=False) if row.reply]
    if not both:
        return None
    scores: dict[str, list[float]] = {
        "rouge_l": [rouge_l(reply, row.reply) for reply, row in both],
        "exact_match": [is_an_answer(reply, row) for reply, row in both],
    }
    keys = [row.key for _, row in both]
    found = {name: estimate(mean_by_prompt(each, keys)) for name, each in scores.items()}
    if stands:
        found[stands["metric"]] = stands["baselines"]["nearest_row"]["right"]
    return found


def _replies(results: list[Measured], lineup: Lineup) -> list[dict[str, Any]]:
    """Each prompt with every model's reply to it: the demo prompts, then the questions."""
    places = range(len(lineup.questions))
    rows = {each.entrant.label: [*each.demos, *map(each.prompts.get, places)] for each in results}
    return [
        {
            "prompt": prompt_text(record.prompt),
            "answer": record.answer_text if place >= len(DEMO_PROMPTS) else None,
            "response": record.reply if record.reply not in ("", record.answer_text) else None,
            "replies": {label: _describe_reply(own[place]) for label, own in rows.items()},
        }
        for place, record in enumerate([*lineup.demos, *lineup.questions])
    ]


def _describe_reply(found: PromptRow | None) -> dict[str, Any]:
    row = found or PromptRow(Record("", ""), Reply([], "", stops=False))
    return {
        "answered": found is not None,
        "greedy": row.greedy.text,
        "transcript": row.greedy.transcript,
        "stops": row.greedy.stops,
        "confidence": row.greedy.confidence,
        "sampled": row.sample and row.sample.text,
        "sampled_stops": row.sample and row.sample.stops,
        "reward": row.scores.get("reward"),
        "reward_parts": {name: score for name, score in row.scores.items() if name != "reward"},
        "right": row.right,
        "right_samples": row.right_samples,
    }
