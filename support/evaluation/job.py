"""Chooses the few metrics that a report leads with, from the job that the models were given."""

from typing import Any

from support.evaluation.lineup import Lineup
from support.evaluation.metrics import FIGURES, estimates_by_metric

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
    names = [*rewarded, *lineup.asked_for, *common, *added]
    names += usual[: max(places - len(rewarded), 1)]
    return [name for name in dict.fromkeys(names) if name in measured]


def _rewarded(lineup: Lineup) -> list[str]:
    reward, check = lineup.reward, lineup.check
    names = [check.metric] if check else []
    names += [f"pass@{k}" for k in sorted({1, lineup.samples}) if lineup.samples]
    if reward and not (check and "reward" in check.judges):  # or it would say the same again
        names += ["reward", *reward.part_names]
    return names
