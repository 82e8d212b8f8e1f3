"""Step 4: what the metrics measure, and how sure a difference between two models is."""

import math

import numpy as np
import pytest
import torch
from conftest import load, load_plainly

from data_loader import create_dataloader
from evaluate import compute_perplexity
from support.evaluation.metrics import difference, estimate, mean_of
from support.evaluation.text_metrics import rouge_l
from utils import Sampling, choose_tokens


@pytest.mark.parametrize("batch_size", [1, 3])
def test_perplexity_is_exp_of_the_mean_loss_per_token_however_rows_are_batched(
    facts, lively, batch_size
):
    model, template = load(lively)
    loader = create_dataloader(facts, template.tokenizer, batch_size)
    peer, losses = load_plainly(lively), []
    for input_ids, labels in loader.dataset:
        table = peer(input_ids[None]).logits[0].log_softmax(-1)  # [time, vocab]
        losses += [-table[t, label].item() for t, label in enumerate(labels) if label != -100]
    expected = math.exp(sum(losses) / len(losses))
    assert compute_perplexity(model, loader, max_batches=None) == pytest.approx(expected, rel=1e-4)


def test_a_model_that_only_guesses_has_the_size_of_its_vocabulary_as_perplexity(facts, tiny):
    model, template = load(tiny)
    torch.nn.init.zeros_(model.lm_head.weight)
    perplexity = compute_perplexity(model, create_dataloader(facts, template.tokenizer))
    assert perplexity == pytest.approx(template.tokenizer.n_vocab, rel=1e-4)


@pytest.mark.parametrize(
    ("top_p", "expected"),
    [(1.0, [0.15, 0.5, 0.05, 0.3]), (0.7, [0, 5 / 8, 0, 3 / 8]), (0.4, [0, 1, 0, 0])],
)
def test_top_p_draws_from_the_fewest_tokens_that_reach_p(top_p, expected):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(1000, 4)
    draws = (torch.arange(1000) + 0.5) / 1000  # evenly spread, in place of random ones
    tokens = choose_tokens(logits, Sampling(temperature=1, top_p=top_p), draws)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected)


def test_rouge_l_is_the_f1_of_the_words_that_come_in_the_same_order():
    # Both have "the cat on mat": 4 of the reply's 6 words, and 4 of the reference's 5.
    precision, recall = 4 / 6, 4 / 5
    expected = 2 * precision * recall / (precision + recall)
    assert rouge_l("The cat sat on the mat.", "the cat lay on mat") == pytest.approx(expected)
    assert rouge_l("one two three", "three two one") == pytest.approx(1 / 3)


def test_the_bootstraps_interval_is_about_two_standard_errors_either_way():
    scores = np.random.default_rng(1).normal(size=400)
    found, reach = estimate(mean_of(scores)), 1.96 * scores.std() / math.sqrt(400)
    assert found["value"] == pytest.approx(scores.mean())
    assert found["value"] - found["low"] == pytest.approx(reach, rel=0.1)
    assert found["high"] - found["value"] == pytest.approx(reach, rel=0.1)


def test_a_paired_difference_is_clear_even_where_the_two_intervals_overlap():
    """Rows differ far more than the models do, but the second model is better on each."""
    draws = np.random.default_rng(1)
    scores, gains = draws.normal(size=50), draws.uniform(0.05, 0.15, size=50)
    before, after = mean_of(scores), mean_of(scores + gains)
    assert estimate(after)["low"] < estimate(before)["high"]
    found = difference(before, after)
    assert found["value"] == pytest.approx(gains.mean())
    assert 0.05 < found["low"] < found["high"] < 0.15
