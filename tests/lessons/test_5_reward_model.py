"""A reward model scores a whole reply, and learns only from which of two scores is higher."""

import math
from pathlib import Path

import pytest
import torch
from conftest import (
    load,
    read_jsonl,
)

from dpo_pairs import make_pair
from dpo_train import dpo_loss
from reward_train import batch_loss, bradley_terry_loss, train_reward
from support.rows.records import Record, ask


def test_the_loss_is_the_one_worked_out_on_paper():
    # A margin of ln 3 means odds of 3 to 1.
    chosen, rejected = torch.tensor([math.log(3), 5.0]), torch.tensor([0.0, 5 + math.log(3)])
    expected = -(math.log(3 / 4) + math.log(1 / 4)) / 2
    assert bradley_terry_loss(chosen, rejected).item() == pytest.approx(expected)


def test_adding_the_same_to_every_reward_changes_no_loss():
    chosen, rejected = torch.tensor([1.0, -2.0]), torch.tensor([0.5, 3.0])
    shifted = bradley_terry_loss(chosen + 100, rejected + 100)
    torch.testing.assert_close(shifted, bradley_terry_loss(chosen, rejected))


def test_dpos_loss_is_this_loss_on_its_implicit_rewards():
    log_probs = torch.tensor([[-8.0, -6.0], [-12.0, -4.0], [-10.0, -5.0], [-11.0, -7.0]])
    loss, chosen_rewards, rejected_rewards = dpo_loss(*log_probs, beta=0.5)
    torch.testing.assert_close(loss, bradley_terry_loss(chosen_rewards, rejected_rewards))


def test_the_first_loss_is_ln_2_and_then_the_chosen_reply_scores_higher(tiny, pairs):
    train_reward(tiny, "out", pairs, max_steps=12, warmup_steps=1, learning_rate=1e-2)
    first, *_, last = read_jsonl(Path("out/metrics.jsonl"))
    assert first["loss"] == pytest.approx(math.log(2))
    assert last["val_chosen_reward"] > last["val_rejected_reward"]


def test_the_reward_is_the_head_at_the_replys_eos_token(lively, pairs):
    model = train_reward(lively, "out", pairs, max_steps=1, warmup_steps=0, learning_rate=1e-2)
    template = load(lively)[1]
    pair, _ = make_pair(Record(ask("Why?"), "Because it is so.", "No."), template, max_length=64)
    _, metrics = batch_loss(model, [pair])
    for name, side in (("chosen_reward", pair.chosen), ("rejected_reward", pair.rejected)):
        assert side.input_ids[-1] == template.tokenizer.eot_token
        hidden = model.transformer(torch.tensor([side.input_ids])).last_hidden_state[0, -1]
        torch.testing.assert_close(metrics[name], model.score.weight @ hidden)
