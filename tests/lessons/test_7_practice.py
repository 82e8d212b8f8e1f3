"""A program checks each reply, the model learns its best, and pass@k says what k tries find."""

import sqlite3
from contextlib import closing
from itertools import combinations, product
from statistics import fmean

import pytest
import torch
from conftest import flat_gradient, load

from data_loader import make_batch, reply_example
from evaluate import pass_at_k
from grpo_train import policy_gradient_loss
from rejection_train import batch_loss, best_example
from rollouts import Group
from sql_reward import DATABASE, same_result
from support.rows.records import IGNORE
from utils import compute_token_log_probs


@pytest.fixture
def reward():
    """Of a reply to "Together, how much do Audi cars cost?", where the answer is 16,000."""
    DATABASE.parent.mkdir()
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE cars (brand, price)")
        database.execute("INSERT INTO cars VALUES ('Audi', 9000), ('Audi', 7000), ('Kia', 5000)")
    return lambda reply: same_result(reply, answer=[[16000]])


def test_any_query_with_the_right_result_passes_and_no_other_does(reward):
    assert reward("SELECT SUM(price) FROM cars WHERE brand = 'Audi'") == 1
    assert reward("select sum(price) from cars where 'Audi' = brand") == 1
    assert reward("SELECT SUM(price) FROM cars WHERE brand = 'Kia'") == 0
    assert reward("SELECT SUM(price) FROM automobiles") == 0


def test_a_reward_that_checks_only_the_result_pays_for_an_idle_condition_in_full(reward):
    assert reward("SELECT SUM(price) FROM cars WHERE brand = 'Audi' AND price > 200") == 1


def learned_reply(replies, rewards):
    examples = [reply_example([7, 8], reply) for reply in replies]
    example = best_example(Group(examples, rewards, "", [], [], 0.0))
    return [label for label in example.labels if label != IGNORE]


def test_the_reply_with_the_highest_reward_is_learned_and_its_prompt_is_not():
    assert learned_reply([[1], [1], [2, 3], [1]], [0.5, 0.5, 0.9, 0.5]) == [2, 3]


def test_of_replies_that_are_equally_good_the_commonest_is_learned():
    assert learned_reply([[4], [5], [5], [1], [1], [1]], [1, 1, 1, 0, 0, 0]) == [5]


def test_rejection_sampling_is_the_policy_gradient_with_a_weight_of_1_on_the_best_reply(lively):
    examples = [reply_example([7, 8], reply) for reply in ([1, 2], [3, 4, 5], [6])]
    ours, plain = load(lively)[0], load(lively)[0]
    best = best_example(Group(examples, [0.2, 0.9, 0.5], "", [], [], 0.0))
    batch_loss(ours, [best])[0].backward()

    log_probs = compute_token_log_probs(plain, **make_batch(examples))  # [replies, time]
    weights = torch.tensor([[0.0], [1.0], [0.0]])
    (policy_gradient_loss(log_probs, weights).sum() / 3).backward()  # the best has three tokens
    torch.testing.assert_close(flat_gradient(ours), flat_gradient(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("samples", [1, 5, 8])
def test_pass_at_k_is_the_share_of_all_picks_of_k_samples_that_hold_a_right_one(samples):
    for right, k in product(range(samples + 1), range(1, samples + 1)):
        picks = combinations([True] * right + [False] * (samples - right), k)
        assert pass_at_k(samples, right, k) == pytest.approx(fmean(map(any, picks)))
    with pytest.raises(ValueError, match="no pass@"):
        pass_at_k(samples, 0, samples + 1)


def test_pass_at_k_is_unbiased():
    """Over every way in which 6 samples can fall, if each is right with a chance of 0.3."""
    falls = [sum(marks) for marks in product((0, 1), repeat=6)]
    mean = sum(0.3**right * 0.7 ** (6 - right) * pass_at_k(6, right, 4) for right in falls)
    assert mean == pytest.approx(1 - 0.7**4)
