"""A CUDA GPU gives the CPU's results. Without one, these are skipped."""

import math
from pathlib import Path

import pytest
import torch
from conftest import (
    FACTS,
    assert_same_metrics,
    assert_same_weights,
    read_jsonl,
    save_tiny,
    signal_during,
    write_jsonl,
)
from launched import train

import generate
from evaluate import evaluate_models
from support.errors import Stopped

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _own_folder_and_cpu(tmp_path, monkeypatch):
    """Replaces the fixture that hides the GPU."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(
    params=["pretrain", "sft", "dpo", "reward", "sft-lora", "dpo-llama", "sft-checkpointing"]
)
def job(request, story, pairs, tiny):
    method, _, extra = request.param.partition("-")
    job = {"method": method, "max_steps": 6, "log_every": 1, "learning_rate": 1e-3}
    if method == "pretrain":
        return job | {"data": story}
    job |= {"data": pairs, "model": save_tiny("llama", "llama") if extra == "llama" else tiny}
    job |= {"check_prompts": 0} if method == "dpo" else {}
    return job | {"lora_rank": 2 * (extra == "lora"), "gradient_checkpointing": "check" in extra}


def test_fp32_gives_the_figures_of_the_cpu(job):
    for device in ("cpu", "cuda"):
        train(**job, output_dir=device, device=device, precision="fp32")
    assert_same_metrics("cpu", "cuda", 1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_learn_and_resume(job, precision):
    job |= {"device": "cuda", "precision": precision, "max_steps": 20}
    train(**job, output_dir="straight")
    lines = read_jsonl(Path("straight/metrics.jsonl"))
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.1
    if job["method"] == "dpo":
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    with signal_during(4), pytest.raises(Stopped):
        train(**job, output_dir="resumed")
    train(**job, output_dir="resumed", resume=True)
    assert_same_metrics("straight", "resumed", 1e-2)  # a GPU adds up in no fixed order
    assert_same_weights("straight", "resumed", 1e-2)


def test_the_default_settings_learn_replies_sample_pairs_and_evaluate(facts, tiny, capsys):
    train("sft", facts, tiny, "sft", learning_rate=1e-2, max_steps=150, val_fraction=0)
    assert "on cuda" in capsys.readouterr().out
    for question, answer in FACTS:
        generate.main(generate.GenerateSettings(model="sft", prompt=question))
        assert capsys.readouterr().out == answer + "\n"
    train("dpo", facts, "sft", "dpo", max_steps=2, pairs_from="temperature")
    new = write_jsonl(Path("new.jsonl"), [{"instruction": "What is a heap?", "response": "No."}])
    on_gpu, on_cpu = (
        evaluate_models(new, models=["sft", "dpo"], device=device)["models"]["sft"]["figures"]
        for device in ("cuda", "cpu")
    )
    assert on_gpu["stops"]["value"] == 1
    assert on_gpu["perplexity"]["value"] == pytest.approx(on_cpu["perplexity"]["value"], rel=0.02)
