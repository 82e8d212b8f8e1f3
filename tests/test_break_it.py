"""Each mistake is what it claims to be, and the test that its chapter names catches it."""

import inspect
from pathlib import Path

import pytest
import test_dpo
import test_labels
import test_sft
import torch

import break_it
import data_loader
import dpo_train
import sft_train
from break_it import SFT_MISTAKES, BreakSettings

X, END = -100, 9


def run(test, request):
    test(*(request.getfixturevalue(name) for name in inspect.signature(test).parameters))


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


@pytest.mark.parametrize(
    ("mistake", "test"),
    [
        ("shift-twice", test_sft.test_the_loss_and_gradient_of_a_step_are_hugging_faces),
        ("learn-the-prompt", test_sft.test_the_loss_and_gradient_of_a_step_are_hugging_faces),
        ("no-end-token", test_sft.test_eight_overfitted_replies_come_back_exactly_and_stop),
        (
            "mask-by-pad-id",
            test_labels.test_the_end_token_is_learned_and_padding_with_the_same_id_is_not,
        ),
    ],
)
def test_a_test_fails_when_the_loader_makes_the_mistake(mistake, test, request, monkeypatch):
    collate = data_loader.collate_fn

    def spoiled(rows, pad_token_id=50256):
        batch = collate(rows, pad_token_id)
        return batch | {"labels": SFT_MISTAKES[mistake](batch, pad_token_id)}

    for module in (data_loader, test_labels):
        monkeypatch.setattr(module, "collate_fn", spoiled)
    with pytest.raises(AssertionError):
        run(test, request)


def test_a_test_fails_when_dpo_has_dropout(request, monkeypatch):
    monkeypatch.setattr(
        dpo_train, "load_trainable", lambda *a: sft_train.load_trainable(*a).train()
    )
    with pytest.raises(AssertionError, match=r"0\.693"):
        run(test_dpo.test_first_dpo_loss_is_ln_2_and_then_the_preference_is_learned, request)


def test_the_script_runs_each_mistake_beside_the_right_run(tiny, monkeypatch):
    drawn, plot = {}, break_it.plot_curves
    monkeypatch.setattr(
        break_it, "plot_curves", lambda curves: drawn.update(curves) or plot(curves)
    )
    monkeypatch.setattr(break_it, "validate", lambda *_: {"loss": 0.0})  # the slowest part
    break_it.main(BreakSettings(model=tiny, max_steps=4, max_rows=2))
    sft, dpo = drawn["SFT"], drawn["DPO"]
    assert all(sft[name] != sft["right"] for name in SFT_MISTAKES)
    assert sft["no-end-token"] == sft["mask-by-pad-id"]
    ln_2 = pytest.approx(torch.tensor(2.0).log().item())
    assert dpo["right"][0] == dpo["high-rate"][0] == ln_2
    assert dpo["dropout"][0] != ln_2
    assert dpo["high-rate"][1] != dpo["right"][1]
    assert Path("reports/break_it.png").is_file()
