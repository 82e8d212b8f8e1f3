"""Each model is evaluated behind the system prompt that it was trained with."""

from pathlib import Path

import pytest
from conftest import save_tiny, write_jsonl

from dpo_train import train_dpo
from evaluate import evaluate_models
from sft_train import train_sft

QUICK = {"max_new_tokens": 3, "max_rows": 4}


def figure(results, label, name):
    return results["models"][label]["figures"][name]["value"]


@pytest.mark.parametrize("systems", [("Be kind.", "Be curt."), ("Be kind.", None), (None, "Hm.")])
def test_a_model_scores_the_same_beside_one_with_another_system_prompt(lively, pairs, systems):
    for name, system in zip("ab", systems, strict=True):
        train_sft(pairs, name, model=lively, max_steps=1, system=system)
    both, alone = (evaluate_models(models=list(names), **QUICK) for names in ("ab", "b"))
    for name in ("perplexity", "chosen_perplexity"):
        assert figure(both, "b", name) == pytest.approx(figure(alone, "b", name))
        assert figure(both, "b", name) != pytest.approx(figure(both, "a", name))
    ours, theirs = ([row["replies"]["b"] for row in each["replies"]] for each in (both, alone))
    assert ours == theirs and not both["warnings"]
    told = evaluate_models(models=["a", "b"], system="Be exact.", **QUICK)
    assert figure(told, "b", "perplexity") != pytest.approx(figure(alone, "b", "perplexity"))


def test_the_reference_reads_a_models_pairs_behind_that_models_system_prompt(lively, pairs):
    train_sft(pairs, "sft", model=lively, max_steps=1, system="Be kind.")
    still = {"learning_rate": 1e-30, "max_steps": 1, "check_prompts": 0}
    train_dpo("sft", "dpo", system="Be curt, and then some.", **still)
    results = evaluate_models(models=["sft", "dpo"], **QUICK)
    assert figure(results, "dpo", "kl") == pytest.approx(0, abs=1e-4)
    assert figure(results, "dpo", "preference_accuracy") == 0.5  # every margin is 0


def test_a_row_must_fit_behind_each_models_system_prompt(facts):
    base = save_tiny("base", n_positions=128)
    train_sft(facts, "a", model=base, max_steps=1)
    train_sft(facts, "b", model=base, max_steps=1, system="~" * 50)
    rows = [{"instruction": "~" * length, "response": "No."} for length in (5, 90)]
    results = evaluate_models(write_jsonl(Path("new.jsonl"), rows), models=["a", "b"], **QUICK)
    assert (results["rows"], results["left_out"]["rows_too_long"]) == (1, 1)
