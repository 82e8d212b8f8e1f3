"""Step 0: the model is GPT-2, it cannot see ahead, and a text is its own label."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import load_plainly

from gpt import GPT, GPTConfig, attention, fused_attention
from pretrain import batch_loss
from support.pretraining.windows import Windows


def test_gpt2_gives_the_known_ids(gpt2_tokenizer):
    ids = gpt2_tokenizer.encode("First Citizen:\nBefore we proceed")
    assert ids == [5962, 22307, 25, 198, 8421, 356, 5120]


@pytest.mark.parametrize("fused", [True, False])
def test_logits_and_gradients_are_hugging_faces(lively, fused):
    ours, theirs = GPT.from_pretrained(lively, fused), load_plainly(lively)
    ids = torch.randint(300, (3, 20), generator=torch.Generator().manual_seed(0))
    logits, expected = ours(ids), theirs(ids, labels=ids)
    torch.testing.assert_close(logits, expected.logits, atol=1e-4, rtol=1e-4)
    F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    expected.loss.backward()
    for name, weight in theirs.transformer.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad, weight.grad, atol=1e-5, rtol=1e-3)


def test_written_out_attention_is_the_fused_kernel():
    query, key, value = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(attention(query, key, value), fused_attention(query, key, value))


@pytest.mark.parametrize("fused", [True, False])
def test_changing_a_later_token_changes_no_earlier_output(lively, fused):
    model, ids = GPT.from_pretrained(lively, fused), torch.arange(12)[None]
    for place in range(12):
        changed = ids.clone()
        changed[0, place] = 99
        moved = (model(changed) - model(ids)).abs().amax(dim=-1)[0]
        assert not moved[:place].any()
        assert moved[place:].all()


@pytest.mark.parametrize("vocab_size", [98, 50257])
def test_an_untrained_model_spreads_its_bets_but_favours_the_token_that_it_reads(vocab_size):
    """Its tied table scores a token's own embedding highest, so unshifted targets look too easy."""
    torch.manual_seed(0)
    model = GPT(GPTConfig(vocab_size, block_size=64, n_layer=4, n_head=4, n_embd=128))
    tokens, starts = torch.randint(vocab_size, (4, 65)).numpy(), [0, 65, 130, 195]
    on_noise, _ = batch_loss(model, Windows(tokens.flatten(), block_size=64), starts)
    on_repeats, _ = batch_loss(model, Windows(tokens[:, 0].repeat(65), block_size=64), starts)
    guessing = math.log(vocab_size)
    assert on_noise.item() == pytest.approx(guessing, abs=0.1)
    assert on_repeats < guessing - 0.5


def test_the_target_at_each_position_is_the_next_token(lively):
    text = Windows(np.array([5, 6, 7, 8, 9, 10]), block_size=3)
    loss, _ = batch_loss(GPT.from_pretrained(lively), text, starts=[1])
    table = load_plainly(lively)(torch.tensor([[6, 7, 8]])).logits[0].log_softmax(-1)
    expected = -(table[0, 7] + table[1, 8] + table[2, 9]) / 3
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_the_weights_start_as_gpt2s_do():
    torch.manual_seed(0)
    weights = GPT(GPTConfig(200, 200, n_layer=8, n_head=4, n_embd=128)).state_dict()
    spreads = {"wte": 0.02, "wpe": 0.01, "h.0.attn.c_attn": 0.02, "h.7.mlp.c_fc": 0.02}
    spreads |= {"h.0.attn.c_proj": 0.005, "h.7.mlp.c_proj": 0.005}  # 0.02 / sqrt(16)
    for name, spread in spreads.items():
        assert weights[f"{name}.weight"].std().item() == pytest.approx(spread, rel=0.03)
    assert not any(weight.any() for name, weight in weights.items() if name.endswith("bias"))


def test_gpt2_has_124_million_parameters():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in GPT(GPTConfig()).parameters()) == 124_439_808
