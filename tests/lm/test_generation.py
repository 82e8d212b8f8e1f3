"""The sampler."""

import random

import pytest
import torch
from conftest import ARCHITECTURES, load, load_plainly, save_tiny

from utils import Sampling, choose_tokens, generate_text, generate_tokens

PROMPTS = [list(range(5, 5 + length)) for length in (10, 3, 40)]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_greedy_output_is_model_generates_alone_or_batched_with_or_without_cache(tmp_path, kind):
    folder = save_tiny(tmp_path, kind, initializer_range=0.3)
    peer, (model, _) = load_plainly(folder), load(folder)

    def expected(stop):
        options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": stop, "pad_token_id": 0}
        return [peer.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in PROMPTS]

    stop = expected(9999)[1][2]  # one row then leaves the batch early
    replies, greedy = expected(stop), Sampling(max_new_tokens=8)
    assert len(replies[1]) <= 3 < max(map(len, replies))
    for each in (model, peer):
        assert generate_tokens(each, PROMPTS, [stop], greedy) == replies
    assert generate_tokens(model, PROMPTS, [stop], greedy, use_cache=False) == replies
    assert [generate_tokens(model, [p], [stop], greedy)[0] for p in PROMPTS] == replies


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1000, 4)
    tokens = choose_tokens(logits, Sampling(**options), draws=torch.arange(1000) / 1000)
    shares = (tokens.bincount(minlength=4) / 1000).tolist()
    assert shares == pytest.approx(expected, abs=0.002)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


def test_a_seed_fixes_the_samples_whatever_the_batch_size(lively, monkeypatch):
    model, sampling = load(lively)[0], Sampling(temperature=1, max_new_tokens=8)
    first, other = (generate_tokens(model, PROMPTS, [], sampling, seed) for seed in (1, 2))
    monkeypatch.setattr("support.lm.decoding.MAX_ROWS", 1)
    assert generate_tokens(model, PROMPTS, [], sampling, seed=1) == first != other


def test_finished_rows_leave_the_batch(lively):
    model, rows = load(lively)[0], []
    greedy = Sampling(max_new_tokens=4)
    stop = generate_tokens(model, PROMPTS, [], greedy)[1][0]
    model.base_model.h[0].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[:2]))
    generate_tokens(model, PROMPTS, [stop], greedy)
    assert rows == [(1, 48), (2, 1), (2, 1), (2, 1)]  # the prompts share 40 tokens, rounded up


@pytest.mark.parametrize("length", [1024, 1100])
def test_a_prompt_that_fills_the_context_keeps_its_end_and_leaves_room_for_the_reply(
    lively, length
):
    model, greedy = load(lively)[0], Sampling(max_new_tokens=100)
    prompt = [1 + index % 300 for index in range(length)]
    reply, same = generate_tokens(model, [prompt, prompt[-924:]], [], greedy)
    assert len(reply) == 100
    assert reply == same


def test_a_reply_ends_where_the_context_does(tmp_path):
    model, _ = load(save_tiny(tmp_path, n_positions=32))
    replies = generate_tokens(model, PROMPTS, [], Sampling(max_new_tokens=500))
    assert [len(reply) for reply in replies] == [22, 29, 16]


def test_generate_text_returns_prompt_and_continuation_without_dropout(lively):
    model, tokenizer = load_plainly(lively), load(lively)[1].tokenizer
    ids = model.generate(
        torch.tensor([tokenizer.encode("Why ")]), do_sample=False, max_new_tokens=6
    )
    assert generate_text(model.train(), tokenizer, "Why ", 6, 0) == tokenizer.decode(
        ids[0].tolist()
    )
    assert model.training


@pytest.mark.parametrize("kind", ["gpt2", "qwen3"])
def test_rows_that_finish_in_any_order_leave_the_others_as_they_were(tmp_path, kind):
    folder, draws = save_tiny(tmp_path, kind, initializer_range=0.3), random.Random(0)
    prompts = [[5, 6, *draws.choices(range(300), k=draws.randrange(12))] for _ in range(24)]
    sampling, stops = Sampling(temperature=1, max_new_tokens=70), range(0, 300, 25)
    ours, plain = (
        generate_tokens(model, prompts, stops, sampling, seed=0)
        for model in (load(folder)[0], load_plainly(folder))
    )
    assert len(set(map(len, ours))) > 10 and max(map(len, ours)) > 50  # so the cache had to grow
    assert ours == plain
