"""Whole runs of pretrain.py, and the later steps on the model that it leaves."""

from pathlib import Path

import pytest
import torch
from conftest import (
    assert_same_metrics,
    assert_same_weights,
    load_plainly,
    pretrain,
    read_jsonl,
    signal_during,
    snapshot,
    write_jsonl,
)

import generate
from dpo_train import train_dpo
from evaluate import evaluate_models
from pretrain import PretrainSettings, train
from sft_train import train_sft
from support.checkpoint.run_file import read_run
from support.data.loading import load_data
from support.errors import Stopped, UserError
from support.pretraining.corpus import prepare_text
from support.pretraining.windows import Plan
from support.settings import DataSettings
from utils import load_tokenizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_layer": 4}, "has --n-layer 2. Drop"),
        ({"block_size": 2000}, "reads 1024 tokens"),
        ({"tokenizer": "char"}, "keeps its own tokenizer"),
        ({"model": None, "n_head": 3}, "cannot share out"),
    ],
)
def test_flags_that_do_not_fit_the_model_are_refused(story, tiny, options, message):
    with pytest.raises(UserError, match=message):
        pretrain(story, **{"model": tiny} | options)


def test_the_losses_and_gradient_are_hugging_faces(story, lively):
    options = {"model": lively, "max_steps": 1, "batch_size": 3, "grad_accum": 2}
    pretrain(story, eval_windows=999, **options)
    [line] = read_jsonl(Path("out/metrics.jsonl"))
    corpus = prepare_text(PretrainSettings(data=story, block_size=16, **options))
    [starts] = Plan(corpus.windows, items_per_step=6, epochs=1, max_steps=1, seed=0)
    ids, peer = corpus.windows.read(starts), load_plainly(lively)
    loss = peer(ids, labels=ids).loss
    loss.backward()
    norm = torch.cat([weight.grad.flatten() for weight in peer.parameters()]).norm()
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    ids = torch.tensor(corpus.held_out_windows.tokens.tolist()).unfold(0, 17, 16).contiguous()
    expected = load_plainly("out")(ids, labels=ids).loss.item()
    assert line["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("width", "rate"), [(16, 5e-3), (128, 5e-3), (256, 2.5e-3)])
def test_a_wide_model_gets_a_lower_default_rate(story, width, rate):
    pretrain(story, n_embd=width, max_steps=1)
    assert read_jsonl(Path("out/metrics.jsonl"))[0]["learning_rate"] == rate
    assert read_run("out").settings["learning_rate"] == rate


def test_a_resumed_run_equals_a_straight_one(story):
    options = {"max_steps": 8, "log_every": 1}
    pretrain(story, "straight", **options)
    with signal_during(3), pytest.raises(Stopped) as stop:
        pretrain(story, **options)
    assert load_plainly(str(stop.value).split()[-1][:-1]).config.n_embd == 16
    pretrain(story, resume=True, **options)
    assert_same_weights("out", "straight", 0)
    assert_same_metrics("out", "straight")
    finished = snapshot("out")
    pretrain(story, resume=True, **options)
    assert snapshot("out") == finished


def test_a_run_that_diverges_says_so_and_draws_no_sample(story):
    with pytest.raises(UserError, match="diverged"):
        train(PretrainSettings(data=story, n_layer=1, n_embd=16, learning_rate=1e30, max_steps=3))


def test_a_pattern_is_learned_shown_and_continued_past_the_context(capsys):
    Path("t.txt").write_text("abcdefg " * 200)
    sizes = {"n_layer": 1, "n_embd": 32, "block_size": 8}
    train(PretrainSettings(data=Path("t.txt"), max_steps=120, eval_every=120, **sizes))
    out = capsys.readouterr().out
    assert "a|b|c|d|e|f|g| \n" in out
    assert "b|c|d|e|f|g| |a\n" in out
    assert read_jsonl(Path("checkpoints/pretrain/metrics.jsonl"))[-1]["val_loss"] < 0.2
    generate.main(generate.GenerateSettings(prompt="ab", max_new_tokens=30))
    assert capsys.readouterr().out.startswith("cdefg " + "abcdefg " * 3 + "\n")


@pytest.mark.parametrize("template", ["instruction", "chatml"])
def test_a_pretrained_model_goes_through_every_later_step(story, pairs, template, capsys):
    pretrain(story, "base", block_size=96)
    train_sft(pairs, model="base", max_steps=2, template=template)
    train_dpo(max_steps=2)
    results = evaluate_models(max_rows=3, max_new_tokens=4)
    assert results["models"]["base"]["model"] == "base"
    assert list(results["models"]) == ["base", "SFT", "DPO"]
    assert results["data"] == pairs.name
    assert results["models"]["base"]["template"] == "instruction"
    generate.main(generate.GenerateSettings(prompt="Why?", max_new_tokens=4))


def test_sft_does_not_inherit_the_pretraining_text(story):
    pretrain(story, "base", val_fraction=0.5, block_size=512)
    data = load_data(DataSettings(), "base")
    assert (data.settings.data[0].name, len(data.held_out)) == ("training_data.jsonl", 103)
    assert data.template.name == "instruction"
    assert read_run("base").parent == ""


def test_a_character_that_the_vocabulary_lacks_is_named_with_its_row(story):
    pretrain(story, "base")
    assert load_tokenizer("base").n_vocab == 98
    rows = [{"instruction": "Drink?", "response": reply} for reply in ("Tea.", "Café.")]
    data, named = write_jsonl(Path("d.jsonl"), rows), r'"é" \(U\+00E9\) is not among the 97'
    Path("more.txt").write_text("Tea.\n" * 99 + "Café.\n", encoding="utf-8")
    with pytest.raises(UserError, match=f"d.jsonl, line 2: {named}"):
        train_sft(data, model="base")
    with pytest.raises(UserError, match=f"d.jsonl, line 2: {named}"):
        evaluate_models(data, models=["base"])
    with pytest.raises(UserError, match=f"more.txt, line 100: {named}"):
        pretrain("more.txt", model="base")
    with pytest.raises(UserError, match=named):
        generate.main(generate.GenerateSettings(model="base", prompt="Café"))
