"""Each mistake is what it claims to be, and the check that its chapter names catches it."""

import math
from pathlib import Path

import pytest
import torch
from conftest import FACTS, load, load_plainly

import break_it
import data_loader
from break_it import SFT_MISTAKES, BreakSettings
from dpo_train import train_dpo
from generate import answer
from sft_train import train_sft
from support.checkpoint.run_file import read_metrics
from support.rows.reading import read_data_file
from support.run.run import Run

X, END = -100, 9


@pytest.mark.parametrize(
    ("mistake", "labels"),
    [
        ("shift-twice", [[3, END, X, X], [2, 3, END, X]]),
        ("no-end-token", [[X, 3, X, X], [X, 2, 3, X]]),
        ("learn-the-prompt", [[2, 3, END, X], [1, 2, 3, END]]),
        ("mask-by-pad-id", [[X, 3, X, X], [X, 2, 3, X]]),
    ],
)
def test_each_mistake_gives_the_labels_worked_out_on_paper(mistake, labels):
    rows = [([1, 2, 3], [X, 3, END]), ([5, 1, 2, 3], [X, 2, 3, END])]
    batch = data_loader.collate_fn(rows, END)
    assert SFT_MISTAKES[mistake](batch, END).tolist() == labels


@pytest.fixture
def make_mistake(monkeypatch):
    """From then on, the real loader makes that mistake. With None it makes none."""
    collate = data_loader.collate_fn

    def make(mistake):
        def spoiled(rows, pad_token_id=50256):
            batch = collate(rows, pad_token_id)
            return batch | {"labels": SFT_MISTAKES[mistake](batch, pad_token_id)}

        if mistake:
            monkeypatch.setattr(data_loader, "collate_fn", spoiled)

    return make


@pytest.mark.parametrize("mistake", [None, "shift-twice", "learn-the-prompt"])
def test_hugging_faces_loss_exposes_wrong_labels(mistake, make_mistake, facts, lively):
    peer, total, tokens = load_plainly(lively), 0, 0
    for example in data_loader.build_examples(read_data_file(facts).records, load(lively)[1], 256):
        ids, labels = (torch.tensor([list(side)]) for side in example)
        total += peer(ids, labels=labels).loss.item() * example.learned_tokens
        tokens += example.learned_tokens

    make_mistake(mistake)
    train_sft(facts, "out", batch_size=8, max_steps=1, model=lively, val_fraction=0)
    agrees = read_metrics("out")[0]["loss"] == pytest.approx(total / tokens, rel=1e-5)
    assert agrees == (mistake is None)


@pytest.mark.parametrize("mistake", [None, "no-end-token"])
def test_overfitting_exposes_a_missing_end_token(mistake, make_mistake, facts, tiny):
    make_mistake(mistake)
    train_sft(facts, "out", learning_rate=1e-2, max_steps=120, model=tiny, val_fraction=0)
    questions, replies = map(list, zip(*FACTS, strict=True))
    assert (answer(questions, "out") == replies) == (mistake is None)


@pytest.mark.parametrize("dropout", [False, True])
def test_the_first_dpo_loss_exposes_dropout(dropout, pairs, tiny, monkeypatch):
    load_model = Run.load_model
    monkeypatch.setattr(Run, "load_model", lambda run: load_model(run).train(dropout))
    train_dpo(tiny, "out", pairs, max_steps=1)
    assert (read_metrics("out")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)) != dropout


def test_the_script_runs_each_mistake_beside_the_right_run(tiny, monkeypatch):
    drawn, plot = {}, break_it.plot_curves
    monkeypatch.setattr(
        break_it, "plot_curves", lambda curves: drawn.update(curves) or plot(curves)
    )
    monkeypatch.setattr(break_it, "held_out_loss", lambda *_: 0.0)  # the slowest part
    break_it.main(BreakSettings(model=tiny, max_steps=4, max_rows=2))
    sft, dpo = drawn["SFT"], drawn["DPO"]
    assert all(sft[name] != sft["right"] for name in SFT_MISTAKES)
    assert sft["no-end-token"] == sft["mask-by-pad-id"]
    ln_2 = pytest.approx(math.log(2))
    assert dpo["right"][0] == dpo["high-rate"][0] == ln_2
    assert dpo["dropout"][0] != ln_2
    assert dpo["high-rate"][1] != dpo["right"][1]
    assert drawn["Tools"]["learn-the-tool"] != drawn["Tools"]["right"]
    assert Path("reports/break_it.png").is_file()
