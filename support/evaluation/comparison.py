"""Turns what was measured on each model into figures, paired differences and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from support.evaluation.lineup import Entrant, EvaluateSettings, Lineup
from support.evaluation.metrics import (
    FIGURES,
    MIN_ROWS,
    Tally,
    by_prompt,
    counted_rows,
    difference,
    estimate,
    mean_of,
    wins,
    written,
)
from support.rows.records import IGNORE, Record, prompt_text

FORMAT_VERSION = 1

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

    def tally_pairs(self, name: str, tally: Tally, lineup: Lineup) -> None:
        """A pair that was left out for this model weighs nothing, so the rows still line up."""
        found = dict(zip(map(id, self.pair_records), tally, strict=True))
        self.tallies[name] = [found.get(id(record), (0, 0)) for record in lineup.pairs]


def compare(results: list[Measured], lineup: Lineup, settings: EvaluateSettings) -> dict[str, Any]:
    """The content of results.json."""
    scored_on = {"perplexity": lineup.rows, "general_perplexity": lineup.general_text}
    scored_on |= dict.fromkeys(("chosen_perplexity", "preference_accuracy"), lineup.pairs)
    for result in results:
        for name, tally in result.tallies.items():
            records = scored_on.get(name, lineup.questions)
            result.tallies[name] = by_prompt(tally, [record.key for record in records])
    models = {
        result.entrant.label: {
            "model": result.entrant.name,
            "template": result.entrant.template.name,
            "figures": {
                name: estimate(tally, figure.exponential)
                for name, figure in FIGURES.items()
                if counted_rows(tally := result.tallies.get(name, []))
            },
        }
        for result in results
    }
    differences = [_differences(before, after) for before, after in pairwise(results)]
    return {
        "format_version": FORMAT_VERSION,
        "data": lineup.data.name,
        "rows": len(lineup.rows),
        "reference": lineup.reference.label,
        "habit": settings.habit,
        "max_new_tokens": settings.max_new_tokens,
        "seed": settings.seed,
        "warnings": lineup.warnings,
        "models": models,
        "pairs": _describe_pairs(results),
        "differences": differences,
        "verdict": [_verdict(each, models) for each in differences],
        "replies": _replies(results, lineup),
    }


def _differences(before: Measured, after: Measured) -> dict[str, Any]:
    tokenizers = {result.entrant.template.tokenizer.fingerprint for result in (before, after)}
    figures = {}
    for name, figure in FIGURES.items():
        tallies = before.tallies.get(name, []), after.tallies.get(name, [])
        if not (rows := min(map(counted_rows, tallies))):
            continue
        change = difference(*tallies, figure.exponential)
        if figure.per_token and len(tokenizers) > 1:
            reading = "not comparable"
        elif tallies[0] == tallies[1]:
            reading = "no difference"
        elif rows < MIN_ROWS:
            reading = "too few rows to tell"
        elif change["low"] <= 0 <= change["high"]:
            reading = "within noise"
        elif figure.better:
            reading = "better" if change["value"] * figure.better > 0 else "worse"
        else:
            reading = "changed"
        figures[name] = {**change, "reading": reading}
    return {"from": before.entrant.label, "to": after.entrant.label, "figures": figures}


def _verdict(changes: dict[str, Any], models: dict[str, Any]) -> dict[str, Any]:
    """One sentence for each reading that some figure has."""
    before, after = (models[changes[end]]["figures"] for end in ("from", "to"))
    sentences = []
    real = ("better", "worse", "changed")
    for reading in (
        *real,
        "within noise",
        "too few rows to tell",
        "not comparable",
        "no difference",
    ):
        parts = []
        for name, change in changes["figures"].items():
            if change["reading"] == reading:
                title, style = FIGURES[name].in_a_sentence, FIGURES[name].style
                old, new = before[name]["value"], after[name]["value"]
                moved = " rose" if new > old else " fell"
                moved += f" from {written(old, style)} to {written(new, style)}"
                parts.append(title + moved * (reading in real))
        if parts:
            sentences.append(f"{reading.capitalize()}: {'; '.join(parts)}.")
    return {"title": f"From {changes['from']} to {changes['to']}", "sentences": sentences}


def _describe_pairs(results: list[Measured]) -> dict[str, Any] | None:
    last = results[-1]
    lengths = [len(side) for side in last.log_probs[len(last.sampled_ids) :]]
    chosen, rejected = lengths[::2], lengths[1::2]
    if not chosen:
        return None
    keys = [record.key for record in last.pair_records]
    return {
        "count": len(chosen),
        "chosen_length": estimate(by_prompt(mean_of(chosen), keys)),
        "rejected_length": estimate(by_prompt(mean_of(rejected), keys)),
        "pick_the_longer": estimate(by_prompt(mean_of(map(wins, chosen, rejected)), keys)),
    }


def _replies(results: list[Measured], lineup: Lineup) -> list[dict[str, Any]]:
    demos = len(lineup.demo_prompts)
    asked = [(prompt, None) for prompt in lineup.demo_prompts]
    rows = []
    for index, (prompt, answer) in enumerate(
        [*asked, *((q.prompt, q.reply) for q in lineup.questions)]
    ):
        replies = {}
        for result in results:
            template, ids = result.entrant.template, result.greedy_ids[index]
            sampled = result.sampled_ids[index - demos] if index >= demos else None
            replies[result.entrant.label] = {
                "greedy": template.decode_reply(ids),
                "stops": template.has_stopped(ids),
                "sampled": None if sampled is None else template.decode_reply(sampled),
            }
        rows.append({"prompt": prompt_text(prompt), "answer": answer, "replies": replies})
    return rows
