"""Says what each stage changed: the metrics that fit the job, and the rows that moved most."""

from typing import Any

from support.evaluation.lineup import Lineup
from support.evaluation.metrics import FIGURES, estimates_by_metric, figure_named, written
from support.evaluation.text_metrics import ENDS_WITH_EXAMPLE, rouge_l

_CLEAR = ("better", "worse", "changed")
_UNCLEAR = ("no clear change", "too few rows to tell", "not comparable")
_EXTREMES = 3  # of the gains, and of the losses

# How many metrics such a job leads with, and what fills the places that its reward leaves.
_FOR_ANSWERS = 4, ("stops", "length", "perplexity")
_FOR_PROSE = 6, ("perplexity", "stops", "loops", "general_perplexity", "length")
_IF_COMMON = ("exact_match", "habit")  # these lead if most of some model's replies count
# An entry of FIGURES that is named nowhere here, such as a reader's own, leads once it is measured.
_NEED_A_REASON = (
    *_FOR_PROSE[1],
    *_IF_COMMON,
    *("reward", "full_marks", "rouge_l_greedy", "rouge_l_sampled", "repetition"),
    *("chosen_perplexity", "preference_accuracy", "kl"),
)


def leading_metrics(lineup: Lineup, models: dict[str, Any]) -> list[str]:
    """What is rewarded, then what was asked for, then what usually matters in such a job."""
    measured, rewarded = estimates_by_metric(models), _rewarded(lineup)
    common = [
        name for name in _IF_COMMON if any(e and e["value"] > 0.5 for e in measured.get(name, ()))
    ]
    added = [name for name in FIGURES if name not in _NEED_A_REASON]
    places, usual = _FOR_ANSWERS if lineup.has_right_answers else _FOR_PROSE
    names = [*rewarded, *_asked_for(lineup), *common, *added]
    names += usual[: max(places - len(rewarded), 1)]
    return [name for name in dict.fromkeys(names) if name in measured]


def _rewarded(lineup: Lineup) -> list[str]:
    reward, check, samples = lineup.reward, lineup.check, lineup.settings.samples
    names = [check.metric] if check else []
    names += [f"pass@{k}" for k in sorted({1, samples})] if samples else []
    if reward and not (check and "reward" in check.judges):  # or it would say the same again
        names += ["reward", *reward.parts]
    return names


def _asked_for(lineup: Lineup) -> list[str]:
    """An aligned run that had no reward learned from a file of pairs, so ranking was its job."""
    settings, run = lineup.settings, lineup.aligned and lineup.aligned.run
    ranks = settings.pairs or (run and not run.settings.get("reward"))
    return ["habit"] * (settings.habit != ENDS_WITH_EXAMPLE) + ["preference_accuracy"] * bool(ranks)


def verdict(
    changes: dict[str, Any],
    models: dict[str, Any],
    pairs: dict[str, Any] | None,
    leading: list[str],
    standing: dict[str, Any] | None,
) -> dict[str, Any]:
    """The table has the leading metrics, and names any other that got worse. Before them all
    comes a baseline that the model has not beaten."""
    before, after = (models[changes[end]] for end in ("from", "to"))
    # The reference's KL is 0 and its accuracy a half, whatever it has learned. And the pairs tell
    # nothing about a stage that came before them.
    left_out = {*before["by_definition"], *after["by_definition"]}
    left_out |= {"chosen_perplexity"} if after["by_definition"] else set()
    rows = {
        name: _row(name, change["reading"], before["figures"][name], after["figures"][name])
        for name, change in changes["figures"].items()
        if name not in left_out
    }
    beyond = pairs and pairs["model"] == changes["to"] and pairs["beyond_length"]
    if pairs and beyond and before["by_definition"]:
        name, baseline = "preference_accuracy", pairs["length_baseline"]
        rule = f'"{pairs["length_rule"]}"'
        rows[name] = _row(name, beyond["reading"], baseline, after["figures"][name], rule)
    for row in rows.values():
        if row["reading"] not in _CLEAR + _UNCLEAR:
            row["reading"] = "no clear change"

    shown = [rows.pop(name) for name in leading if name in rows]
    table = _unbeaten(changes["to"], standing)
    table += [row for reading in _CLEAR for row in shown if row["reading"] == reading]
    shared = {
        reading: [row["metric"] for row in shown if row["reading"] == reading]
        for reading in _UNCLEAR
    }
    shared["worse elsewhere"] = [r["metric"] for r in rows.values() if r["reading"] == "worse"]
    table += [
        {"reading": reading, "metric": "; ".join(titles), "before": "", "after": ""}
        for reading, titles in shared.items()
        if titles
    ]
    return {
        "title": f"From {changes['from']} to {changes['to']}",
        "from": changes["from"],
        "to": changes["to"],
        "table": table,
        "sentences": [
            f"{row['reading'].capitalize()}: {row['metric']}"
            + (f", from {row['before']} to {row['after']}." if row["before"] else ".")
            for row in table
        ],
    }


def _unbeaten(label: str, standing: dict[str, Any] | None) -> list[dict[str, str]]:
    if not (standing and standing["best_baseline"]):
        return []
    model, baseline = standing["models"][label], standing["baselines"][standing["best_baseline"]]
    if model["reading"] == "better":
        return []
    old, new = baseline["right"], model["right"]
    return [_row(standing["metric"], model["reading"], old, new, against=baseline["title"])]


def _row(name: str, reading: str, old: Any, new: Any, against: str = "") -> dict[str, str]:
    title, style = figure_named(name)[:2]
    return {
        "reading": reading,
        "metric": f"{title}, against {against}" if against else title,
        "before": written(old["value"], style),
        "after": written(new["value"], style),
    }


def extremes(changes: dict[str, Any], replies: list[dict[str, Any]]) -> dict[str, list[int]]:
    """Places in `replies`: all that were fixed and broken, and those that gained and lost most."""
    gains, flips = {}, {}
    for place, row in enumerate(replies):
        old, new = (row["replies"][changes[end]] for end in ("from", "to"))
        if row["answer"] is None or not (old["answered"] and new["answered"]):
            continue
        if new["right"] is not None:
            flips[place] = new["right"] - old["right"]
        # Wording breaks ties between rows, but makes no gain of an equal score.
        elif new["reward"] is None or new["reward"] != old["reward"]:
            both = zip(_merits(old, row), _merits(new, row), strict=True)
            gains[place] = tuple(after - before for before, after in both)
    fixed, broke = ([place for place in flips if flips[place] == way] for way in (1, -1))
    ranked = sorted(gains, key=gains.__getitem__)  # none, if replies are right or wrong
    gained = fixed or [place for place in reversed(ranked) if gains[place] > (0, 0, 0)]
    lost = broke or [place for place in ranked if gains[place] < (0, 0, 0)]
    return {"gained": gained[:_EXTREMES], "lost": lost[:_EXTREMES], "fixed": fixed, "broke": broke}


def _merits(reply: dict[str, Any], row: dict[str, Any]) -> tuple[float, float, float]:
    overlap = rouge_l(reply["greedy"], row["response"] or row["answer"])
    return reply["reward"] or 0, reply["stops"], overlap
