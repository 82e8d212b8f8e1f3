"""Step 0, the model: it is GPT-2, and it cannot see ahead."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import load_plainly, save_tiny

import gpt
from gpt import GPT, GPTConfig, attention, fused_attention
from pretrain import next_token_loss
from support.errors import UserError
from support.lm.hub import model_folder
from support.lm.tokenizer import character_tokenizer
from support.run.processes import Engine
from support.settings import GPT2, TrainSettings

SMALL = GPTConfig(vocab_size=98, block_size=16, n_layer=2, n_head=2, n_embd=32)


def test_gpt2_gives_the_known_ids(gpt2_tokenizer):
    ids = gpt2_tokenizer.encode("First Citizen:\nBefore we proceed")
    assert ids == [5962, 22307, 25, 198, 8421, 356, 5120]


@pytest.mark.slow
@torch.no_grad()
def test_with_gpt2s_weights_the_logits_are_hugging_faces(gpt2_tokenizer):
    ids = torch.tensor([gpt2_tokenizer.encode("First Citizen:\nBefore we proceed any further")])
    expected = load_plainly(model_folder(GPT2, weights=True))(ids).logits
    for fused in (True, False):
        logits = GPT.from_pretrained(GPT2, fused)(ids)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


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
    tokens, engine = torch.randint(vocab_size, (4, 65)), Engine(TrainSettings())
    guessing = math.log(vocab_size)
    assert next_token_loss(model, tokens, engine).item() == pytest.approx(guessing, abs=0.1)
    assert next_token_loss(model, tokens[:, :1].expand(4, 65), engine) < guessing - 0.5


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


def test_a_saved_model_and_its_tokenizer_load_with_plain_transformers():
    model, tokenizer = GPT(SMALL), character_tokenizer(set())
    model.save_pretrained("saved", tokenizer)
    plain, text = transformers.AutoTokenizer.from_pretrained("saved"), "A  b .\n\tc"
    ids = plain.encode(text)
    assert ids == tokenizer.encode(text)
    assert len(ids) == len(text)
    assert plain.decode(ids) == text
    loaded, ids = load_plainly("saved"), torch.tensor([ids])
    torch.testing.assert_close(loaded(ids).logits, model(ids))
    assert loaded.generation_config.eos_token_id == plain.eos_token_id == 97
    assert torch.equal(GPT.from_pretrained("saved")(ids), model(ids))
    with pytest.raises(Exception, match="not found in the vocabulary"):  # and not dropped
        plain.encode("é")


def test_generating_reads_only_the_last_block(lively):
    model = GPT.from_pretrained(lively)
    greedy = load_plainly(lively).generate(torch.tensor([[5, 6]]), max_new_tokens=8)[0].tolist()
    assert model.generate([5, 6], 8, temperature=1e-6) == greedy
    assert len(GPT(SMALL).generate([1], 40)) == 41


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gpt2", {"activation_function": "relu"}), ("gpt2", {"n_inner": 7})],
)
def test_another_architecture_is_refused(kind, changes):
    with pytest.raises(UserError, match="is not built as GPT-2 is"):
        GPT.from_pretrained(save_tiny("other", kind, **changes))


def test_the_script_counts_parameters_and_predicts(lively, capsys):
    gpt.main(gpt.TourSettings(model=lively))
    out = capsys.readouterr().out
    assert f"{load_plainly(lively).num_parameters():,}" in out
    assert out.count("%  ") == 5
