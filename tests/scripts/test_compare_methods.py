"""compare_methods.py: best-of-n, DPO and GRPO on one plot."""

import json
import math
from pathlib import Path

import pytest
import torch
from conftest import write_jsonl

import compare_methods
from compare_methods import MethodSettings
from sft_train import train_sft
from support.checkpoint.run_file import read_run
from support.errors import UserError


@pytest.mark.parametrize("n", [1, 2, 16])
def test_the_kl_of_best_of_n_is_that_of_many_distinct_replies(n):
    # Of 10,000 equally likely replies, the k-th worst wins with chance (k^n - (k-1)^n) / 10,000^n.
    wins = torch.linspace(0, 1, 10_001, dtype=torch.float64).pow(n).diff()
    kl = (wins * (wins * 10_000).log()).sum().item()
    assert compare_methods.best_of_n_kl(n) == pytest.approx(kl, abs=1e-4)


def test_each_method_is_measured_from_the_same_model(lively, monkeypatch):
    rows = [{"instruction": f"Count to {n}.", "response": "One, two."} for n in range(40)]
    train_sft(write_jsonl(Path("rows.jsonl"), rows), model=lively, max_steps=1, val_fraction=0.3)
    Path("mine.py").write_text("def long(prompt, reply, answer): return len(reply)")
    rounds, sample = [], compare_methods._Judge.sample
    monkeypatch.setattr(
        compare_methods._Judge, "sample", lambda *a: rounds.append(sample(*a)) or rounds[-1]
    )
    sizes = {"num_samples": 5, "max_steps": 3, "max_new_tokens": 4}
    compare_methods.main(MethodSettings(reward="mine.py:long", grpo_betas=(0,), **sizes))

    found = json.loads(Path("reports/methods/results.json").read_text())["models"]
    assert list(found) == ["SFT", "best of 2", "best of 4", "DPO, beta 0.3", "GRPO, beta 0"]
    rewards = torch.tensor([each.rewards for each in rounds[:5]])  # [samples, prompts]
    assert found["SFT"]["reward"]["value"] == pytest.approx(rewards.mean().item())
    best = rewards[:4].amax(dim=0).mean().item()
    assert found["best of 4"]["reward"]["value"] == pytest.approx(best)
    assert best > rewards.mean()
    assert found["best of 2"]["kl"]["value"] == pytest.approx(math.log(2) - 0.5)
    assert all(found[name]["kl"]["value"] != 0 for name in list(found)[-2:])
    for name in ("dpo-beta-0.3", "grpo-beta-0"):
        run = read_run(Path("reports/methods", name))
        assert (run.step, run.settings["check_prompts"]) == (3, 0)
    assert Path("reports/methods/reward_vs_kl.png").stat().st_size


def test_a_model_with_no_held_out_rows_is_refused(tiny, facts):
    train_sft(facts, model=tiny, max_steps=1, val_fraction=0)
    with pytest.raises(UserError, match="no validation rows"):
        compare_methods.main(MethodSettings())
