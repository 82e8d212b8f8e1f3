"""Step 1: which tokens are learned."""

import random

import pytest
import torch
from conftest import write_jsonl

from data_loader import JSONLDataset, collate_fn, create_dataloader, plan_steps

END = 50256


def one_item(tmp_path, tokenizer, row, max_length=256):
    [(ids, labels)] = JSONLDataset(write_jsonl(tmp_path / "d.jsonl", [row]), tokenizer, max_length)
    return ids.tolist(), labels.tolist()


def learned(labels):
    return [label for label in labels if label != -100]


def test_labels_are_the_next_token_and_cover_only_the_reply(tmp_path, gpt2_tokenizer):
    ids, labels = one_item(tmp_path, gpt2_tokenizer, {"instruction": "Hi", "response": "Hello!"})
    prompt = [21017, 46486, 25, 198, 17250, 198, 198, 21017, 18261, 25, 198]
    assert gpt2_tokenizer.decode(prompt) == "### Instruction:\nHi\n\n### Response:\n"
    assert ids == [*prompt, 15496, 0]
    assert labels == [-100] * 10 + [15496, 0, END]


def test_the_end_token_is_learned_and_padding_with_the_same_id_is_not():
    short = (torch.tensor([1, 2]), torch.tensor([2, END]))
    long = (torch.tensor([1, 2, 3, 4]), torch.tensor([-100, 3, 4, END]))
    batch = collate_fn([short, long])
    assert batch["input_ids"].tolist() == [[1, 2, END, END], [1, 2, 3, 4]]
    assert batch["labels"].tolist() == [[2, END, -100, -100], [-100, 3, 4, END]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize(("prompt", "reply"), [("Say ", "hello"), ("See http:", "//a.example")])
def test_no_token_straddles_prompt_and_reply(tmp_path, gpt2_tokenizer, prompt, reply):
    encode = gpt2_tokenizer.encode
    assert encode(prompt + reply) != encode(prompt) + encode(reply)
    ids, labels = one_item(tmp_path, gpt2_tokenizer, {"prompt": prompt, "completion": reply})
    assert ids[: len(encode(prompt))] == encode(prompt)
    assert gpt2_tokenizer.decode(learned(labels)) == reply + "<|endoftext|>"


def test_a_typed_end_token_is_text_unless_it_closes_the_completion(tmp_path, gpt2_tokenizer):
    row = {"prompt": "a<|endoftext|>", "completion": "b<|endoftext|>c<|endoftext|>"}
    ids, labels = one_item(tmp_path, gpt2_tokenizer, row)
    assert END not in ids
    assert labels[-1] == END
    assert gpt2_tokenizer.decode(learned(labels)[:-1]) == "b<|endoftext|>c"


@pytest.mark.parametrize("words", [25, 300])
def test_a_row_whose_prompt_cannot_fit_is_left_out_and_counted(
    tmp_path, gpt2_tokenizer, capsys, words
):
    rows = [{"instruction": text, "response": "Yes."} for text in ("word " * words, "Why?")]
    [(ids, _)] = JSONLDataset(write_jsonl(tmp_path / "d.jsonl", rows), gpt2_tokenizer, 32)
    assert "Why?" in gpt2_tokenizer.decode(ids.tolist())
    assert "left out 1 row" in capsys.readouterr().out


def test_a_cut_reply_gets_no_end_token_and_is_counted(tmp_path, gpt2_tokenizer, capsys):
    row = {"instruction": "Go", "response": "on " * 99}
    ids, labels = one_item(tmp_path, gpt2_tokenizer, row, max_length=32)
    assert len(ids) == 31
    assert END not in labels
    assert "in 1 row of over 32 tokens, the reply is cut" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["story.txt", "story.jsonl"])
def test_long_text_is_learned_whole_in_windows(tmp_path, gpt2_tokenizer, name):
    text = "".join(f"Line {n} of the tale,\nand its echo.\n\n" for n in range(400))
    path = tmp_path / name
    path.write_text(text) if name.endswith("txt") else write_jsonl(path, [{"text": text}])
    items = list(JSONLDataset(path, gpt2_tokenizer, max_length=64))
    assert max(len(ids) for ids, _ in items) == 63
    everything = [token for _, labels in items for token in learned(labels.tolist())]
    assert everything == [*gpt2_tokenizer.encode(text)[1:], END]


def test_a_batch_is_three_tensors_as_long_as_its_longest_row(facts, gpt2_tokenizer):
    loader = create_dataloader(facts, gpt2_tokenizer, batch_size=3, shuffle=False)
    batch, lengths = next(iter(loader)), [len(loader.dataset[row][0]) for row in range(3)]
    assert len(set(lengths)) > 1
    for name in ("input_ids", "labels", "attention_mask"):
        assert batch[name].shape == (3, max(lengths))
    assert batch["attention_mask"].sum(dim=1).tolist() == lengths


def test_tiktoken_gives_the_ids_of_gpt2s_own_tokenizer(gpt2_tokenizer):
    parts = [*"ab Z09'.\n\t\r\u00a0\u00ad\u2028é漢🙂\x00", "'ll", "  ", " the", "\n\n"]
    draw = random.Random(0)
    assert gpt2_tokenizer.encoding is not None
    for _ in range(300):
        text = "".join(draw.choices(parts, k=12))
        assert gpt2_tokenizer.encode(text) == gpt2_tokenizer.hf.encode(text)


def test_each_epoch_visits_every_item_once_in_a_new_order():
    steps = plan_steps(range(10), items_per_step=4, epochs=2, max_steps=None, seed=0)
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    order = [item for step in steps for item in step]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
