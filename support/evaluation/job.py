"""Chooses the few metrics that a report leads with, from the job that the models were given."""

from typing import Any

from support.evaluation.lineup import Lineup
from support.evaluation.metrics import FIGURES, estimates_by_metric

_FEWEST, _MOST = 4, 6
# What fills the places that are left, in this order.
_FOR_ANSWERS = ("stops", "length", "perplexity", "kl", "general_perplexity")
_FOR_PROSE = ("perplexity", "stops", "loops", "general_perplexity", "length", "reward")
# These lead only where there is a reason. An entry of FIGURES that no list here names always does.
_OF_WORDING = ("rouge_l_greedy", "rouge_l_sampled", "repetition", "habit")
_OTHERS = ("full_marks", "exact_match", *_OF_WORDING, "chosen_perplexity", "preference_accuracy")


def leading_metrics(lineup: Lineup, models: dict[str, Any]) -> list[str]:
    """What is rewarded, then what was asked for, then what usually matters in such a job."""
    measured = estimates_by_metric(models)
    first = [*_rewarded(lineup), *lineup.asked_for]
    if any(found and found["value"] > 0.5 for found in measured.get("habit", ())):
        first.append("habit")
    first += [name for name in FIGURES if name not in _FOR_ANSWERS + _FOR_PROSE + _OTHERS]

    usual, places = (_FOR_ANSWERS, _FEWEST) if lineup.has_right_answers else (_FOR_PROSE, _MOST)
    first = [name for name in dict.fromkeys(first) if name in measured]
    rest = [name for name in usual if name in measured and name not in first]
    return first + rest[: max(places - len(first), 1)]


def _rewarded(lineup: Lineup) -> list[str]:
    reward, check, names = lineup.reward, lineup.check, []
    if check:
        names.append("exact_match" if check.is_exact_match else "full_marks")
    names += [f"pass@{k}" for k in lineup.ks[:1] + lineup.ks[-1:]]
    if reward and not (check and "reward" in check.judges):  # or it would say the same again
        names += ["reward", *reward.part_names] if reward.name != "no-repeats" else []
    return names
