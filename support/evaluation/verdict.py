"""Says what each stage changed: a short table, and the replies that gained and lost most."""

from typing import Any

from support.evaluation.metrics import FIGURES, written
from support.evaluation.text_metrics import rouge_l

_CLEAR = ("better", "worse", "changed")
_UNCLEAR = ("no clear change", "too few rows to tell", "not comparable")
_EXTREMES = 3  # of the gains, and of the losses


def verdict(
    changes: dict[str, Any], models: dict[str, Any], pairs: dict[str, Any] | None
) -> dict[str, Any]:
    before, after = (models[changes[end]] for end in ("from", "to"))
    # The reference's KL is 0 and its accuracy a half, whatever it has learned. And the pairs tell
    # nothing about a stage that came before them.
    left_out = {*before["by_definition"], *after["by_definition"]}
    left_out |= {"chosen_perplexity"} if after["by_definition"] else set()
    found = [
        (name, FIGURES[name].title, before["figures"][name], change["reading"])
        for name, change in changes["figures"].items()
        if name not in left_out
    ]
    if (
        before["by_definition"]
        and pairs
        and pairs["beyond_length"]
        and pairs["model"] == changes["to"]
    ):
        title = f'Preference accuracy, against "{pairs["length_rule"]}"'
        reading = pairs["beyond_length"]["reading"]
        found.append(("preference_accuracy", title, pairs["length_baseline"], reading))

    rows = [
        {
            "reading": reading if reading in _CLEAR + _UNCLEAR else _UNCLEAR[0],
            "metric": title,
            "before": written(earlier["value"], FIGURES[name].style),
            "after": written(after["figures"][name]["value"], FIGURES[name].style),
        }
        for name, title, earlier, reading in found
    ]
    table = [row for reading in _CLEAR for row in rows if row["reading"] == reading]
    for reading in _UNCLEAR:  # these share a line
        if titles := [row["metric"] for row in rows if row["reading"] == reading]:
            table.append(
                {"reading": reading, "metric": "; ".join(titles), "before": "", "after": ""}
            )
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


def extremes(changes: dict[str, Any], replies: list[dict[str, Any]]) -> dict[str, list[int]]:
    """Places in `replies`, ranked by the change in reward, in stopping, and then in ROUGE-L."""
    gains = {}
    for place, row in enumerate(replies):
        both = [row["replies"][changes[end]] for end in ("from", "to")]
        if row["answer"] is not None and all(reply["answered"] for reply in both):
            before, after = (
                (reply["reward"] or 0, reply["stops"], rouge_l(reply["greedy"], row["answer"]))
                for reply in both
            )
            gains[place] = tuple(new - old for old, new in zip(before, after, strict=True))
    ranked = sorted(gains, key=gains.__getitem__)
    return {
        "gained": [place for place in reversed(ranked) if gains[place] > (0, 0, 0)][:_EXTREMES],
        "lost": [place for place in ranked if gains[place] < (0, 0, 0)][:_EXTREMES],
    }
