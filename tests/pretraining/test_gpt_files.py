"""gpt.py reads and writes the folders that transformers does."""

import pytest
import torch
import transformers
from conftest import load_plainly, save_tiny

import gpt
from gpt import GPT, GPTConfig
from support.errors import UserError
from support.lm.hub import model_folder
from support.lm.tokenizer import character_tokenizer
from support.settings import GPT2

SMALL = GPTConfig(vocab_size=98, block_size=16, n_layer=2, n_head=2, n_embd=32)


@pytest.mark.slow
@torch.no_grad()
def test_with_gpt2s_weights_the_logits_are_hugging_faces(gpt2_tokenizer):
    ids = torch.tensor([gpt2_tokenizer.encode("First Citizen:\nBefore we proceed any further")])
    expected = load_plainly(model_folder(GPT2, weights=True))(ids).logits
    for fused in (True, False):
        logits = GPT.from_pretrained(GPT2, fused)(ids)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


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
