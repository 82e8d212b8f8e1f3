"""Where answers can be checked: can the last model be shipped?

It must beat what needs no language model. Then it matters where it goes wrong, and whether its
confidence tells which rows to hand over to a person.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from support.console import count
from support.evaluation.baselines import classified_answers, commonest_answer
from support.evaluation.lineup import Lineup
from support.evaluation.metrics import (
    FIGURES,
    PromptRow,
    Tally,
    estimate,
    judged_difference,
    mean_by_prompt,
)
from support.reward.answers import as_compared, as_text, closed_set, is_an_answer
from support.rows.records import DEMO_PROMPTS, Record

GOALS = (0.95, 0.99)  # a threshold is for the first of these that the model misses without one
FEWEST_KEPT, LEAST_SHARE_KEPT = 20, 0.1  # a few confident prompts may all be right by luck
MOST_CONFUSIONS = 20
_ABSENT = "(nothing)"


class Part(NamedTuple):
    """A row's class, or one field of its JSON."""

    name: str
    record: Record
    right: bool
    confusion: tuple[str, str] | None  # the answer, and what a reply gave in its place


def standing(
    marked: dict[str, list[PromptRow]], lineup: Lineup, copied: list[str]
) -> dict[str, Any] | None:
    """Each model has a row for each question, and `copied` the nearest training row's reply."""
    if not (lineup.check and lineup.has_right_answers):
        return None
    questions, metric, [*_, (label, rows)] = lineup.questions, lineup.check.metric, marked.items()
    keys = [record.key for record in questions]
    cheap = _cheap_replies(lineup, copied)
    baselines = {
        name: mean_by_prompt(map(lineup.check.passes, questions, replies), keys)
        for name, (_, replies) in cheap.items()
    }
    best = max(baselines, key=lambda name: estimate(baselines[name])["value"], default=None)
    models: dict[str, Any] = {}
    for name, own in marked.items():
        tally = _right(own)
        gain = best and judged_difference(baselines[best], tally, FIGURES[metric])
        models[name] = {"right": estimate(tally), "over_baseline": gain}
        models[name]["reading"] = gain and _reading(gain)

    kind, parts, faults = _diagnosis(rows, lineup)
    confusions = Counter(part.confusion for part in parts if part.confusion)
    wrong = [place for place, row in enumerate(rows) if not row.right]
    wrong.sort(key=lambda place: -rows[place].greedy.confidence)
    found = {
        "model": label,
        "metric": metric,
        "models": models,
        "baselines": {
            name: {"title": cheap[name][0], "right": estimate(tally)}
            for name, tally in baselines.items()
        },
        "best_baseline": best,
        "beats_baseline": models[label]["reading"] == "better",
        "parts_are": kind,
        "parts": _weakest_first(parts),
        "confusions": [
            {"answer": answer, "reply": reply, "rows": times}
            for (answer, reply), times in confusions.most_common(MOST_CONFUSIONS)
        ],
        "wrong": [{"place": len(DEMO_PROMPTS) + place, "fault": faults[place]} for place in wrong],
        "faults": _about_faults([faults[place] for place in wrong]),
        "hand_over": hand_over(rows),
    }
    return {"verdict": _verdict(found, len(rows))} | found


def points(change: float) -> str:
    return f"{100 * change:+z.1f}"


def _right(rows: Sequence[PromptRow | Part]) -> Tally:
    return mean_by_prompt([bool(row.right) for row in rows], [row.record.key for row in rows])


def _cheap_replies(lineup: Lineup, copied: list[str]) -> dict[str, tuple[str, list[str]]]:
    """Each baseline's title and replies. The simplest comes first, and so wins a tie."""
    questions, found = lineup.questions, {}
    if usual := commonest_answer(questions):
        is_short = len(usual.answer_text) <= 30
        title = "always answering " + (f'"{usual.answer_text}"' if is_short else "the same")
        found["commonest"] = title, [usual.reply or usual.answer_text] * len(questions)
    if copied:
        found["nearest_row"] = "copying the nearest training row", copied
    if lineup.may_classify:
        found["linear"] = "a linear classifier", classified_answers(questions, lineup.trained_on)
    return found


def _reading(gain: dict[str, Any]) -> str:
    if gain["reading"] in ("better", "worse"):
        return gain["reading"]
    return "not clearly better" if gain["value"] > 0 else "not better"


def _verdict(found: dict[str, Any], rows: int) -> str:
    label, best = found["model"], found["baselines"].get(found["best_baseline"])
    model = found["models"][label]
    score = f"{model['right']['value']:.1%} of {count(rows, 'row')} right"
    if not best:
        return f"{label} gets {score}. The rows have no answers, so no baseline was scored."
    verdict = (
        f"{label} is {model['reading']} than {best['title']}: it gets {score}, against "
        f"{best['right']['value']:.1%}."
    )
    missed = [part["name"] for part in found["parts"] if not part["right"]]
    if missed and found["parts_are"] == "classes":
        names = ", ".join(f'"{name}"' for name in missed[:3])
        verdict += f" It never finds {names}" + f" or {len(missed) - 3:,} more" * (len(missed) > 3)
        verdict += "."
    return verdict


# Where it goes wrong


def _diagnosis(
    rows: list[PromptRow], lineup: Lineup
) -> tuple[str | None, list[Part], list[str | None]]:
    """What the answers consist of, those parts of every row, and what makes each reply invalid."""
    questions, run = lineup.questions, lineup.entrants[-1].run
    known = [*questions, *lineup.trained_on]
    answers = {as_text(answer) for row in known for answer in row.answers}
    faults = [None if row.greedy.stops else "cut off" for row in rows]
    # A reply may only lead to its answer, as a query does to its result.
    if not all(row.reply and is_an_answer(row.reply, row) for row in questions):
        return None, [], faults

    parts: list[Part] = []
    if all(_fields(row.answer_text) is not None for row in questions):
        names = {name for answer in answers for name in _fields(answer) or ()}
        for place, (row, record) in enumerate(zip(rows, questions, strict=True)):
            given = _fields(row.greedy.text) if row.greedy.stops else None
            if given is None:
                faults[place] = faults[place] or "not a JSON object"
            elif given.keys() - names:
                faults[place] = "with an unknown key"
            parts += [part for part in _field_parts(given, record) if part.name in names]
        return "fields", parts, faults

    if labels := (run and run.labels) or closed_set(known, None):
        valid = set(map(as_compared, {*labels, *answers}))
        for place, (row, record) in enumerate(zip(rows, questions, strict=True)):
            answer, reply = as_compared(record.answer_text), as_compared(row.greedy.text)
            if reply not in valid:
                faults[place] = faults[place] or "not a label"
            confusion = None if row.right or faults[place] else (answer, reply)
            parts.append(Part(answer, record, bool(row.right), confusion))
        return "classes", parts, faults
    return None, [], faults


def _fields(text: str) -> dict[str, str] | None:
    """A JSON object's values by their paths, such as "address.city". None for any other text."""

    def leaves(value: dict[str, Any], path: str) -> Iterator[tuple[str, str]]:
        for key, inner in value.items():
            if isinstance(inner, dict):
                yield from leaves(inner, f"{path}{key}.")
            else:
                yield path + key, as_json(inner)

    def as_json(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    with suppress(ValueError, RecursionError):
        value = json.loads(spelled := as_compared(text))
        if isinstance(value, dict) and as_json(value) == spelled:  # else a key stood twice
            return dict(leaves(value, ""))
    return None


def _field_parts(given: dict[str, str] | None, record: Record) -> Iterator[Part]:
    """A field counts where the answer or the reply has it. Of several answers, the nearest does."""
    said = given or {}
    answers = (_fields(as_text(answer)) or {} for answer in record.answers)
    wanted = min(answers, key=lambda fields: len(fields.items() ^ said.items()))
    for name in wanted | said:
        answer, reply = wanted.get(name, _ABSENT), said.get(name, _ABSENT)
        is_confused = answer != reply and given is not None
        confusion = (f"{name}: {answer}", reply) if is_confused else None
        yield Part(name, record, answer == reply, confusion)


def _weakest_first(parts: list[Part]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for part in parts:
        groups[part.name].append(part)
    found: list[dict[str, Any]] = [
        {
            "name": name,
            "rows": len(group),
            "right": sum(part.right for part in group),
            "share": estimate(_right(group)),
        }
        for name, group in groups.items()
    ]
    return sorted(found, key=lambda each: (each["share"]["value"], -each["rows"], each["name"]))


def _about_faults(faults: list[str | None]) -> str:
    causes = Counter(filter(None, faults))
    named = ", ".join(f"{times:,} {fault}" for fault, times in causes.most_common())
    return f"Wrong replies: {len(faults):,}. Invalid among them: {named or 'none'}."


# When to hand over to a person


def hand_over(rows: Sequence[PromptRow]) -> dict[str, Any]:
    """What each threshold on confidence keeps, and the lowest one that is good enough."""
    confidence = np.array([row.greedy.confidence for row in rows])
    right = np.array([bool(row.right) for row in rows])
    prompts = np.unique([row.record.key for row in rows], return_inverse=True)[1]
    goal = next((goal for goal in GOALS if right.mean() < goal), None)

    curve, chosen = [], None
    for threshold in sorted({0.0, *map(_rounded, confidence.tolist())}, reverse=True):
        if (kept := confidence >= threshold).any():
            share, accuracy = float(kept.mean()), float(right[kept].mean())
            curve.append({"threshold": threshold, "kept": share, "right": accuracy})
            is_enough = share >= LEAST_SHARE_KEPT and len(set(prompts[kept])) >= FEWEST_KEPT
            if goal and accuracy >= goal and is_enough:
                chosen = curve[-1]

    if chosen:
        sure = estimate(_right([r for r in rows if r.greedy.confidence >= chosen["threshold"]]))
        advice = (
            f"For {goal:.0%} right, hand over replies whose confidence is below "
            f"{chosen['threshold']}. That keeps {chosen['kept']:.0%} of the rows, of which "
            f"{sure['value']:.1%} ({sure['low']:.0%} to {sure['high']:.0%}) are right. The "
            "threshold was read off these rows, so expect a little less on new ones."
        )
    elif len(set(prompts)) < FEWEST_KEPT:
        advice = f"It takes at least {FEWEST_KEPT} prompts to choose a threshold on confidence."
    elif goal:
        advice = (
            f"No threshold on confidence is good enough: none that keeps at least {FEWEST_KEPT} "
            f"prompts and {LEAST_SHARE_KEPT:.0%} of the rows gets {goal:.0%} of them right."
        )
    else:
        advice = f"At least {GOALS[-1]:.0%} of these rows are right without any threshold."
    advice += " Confidence does not detect prompts of another kind: some get a high one too."
    return {"goal": goal, "chosen": chosen, "advice": advice, "curve": curve}


def _rounded(confidence: float) -> float:
    """A number that one can type, such as 0.0042, 0.87 or 0.9993."""
    if confidence < 0.99:
        return float(f"{confidence:.2g}")
    return round(1 - float(f"{1 - confidence:.1g}"), 7)
