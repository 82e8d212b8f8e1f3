"""Step 1: which tokens are learned."""

import pickle
import random
from collections import Counter

import pytest
import torch
from conftest import read_jsonl, write_jsonl

import data_loader
from data_loader import (
    JSONLDataset,
    LoaderSettings,
    collate_fn,
    create_dataloader,
    fit,
    plan_steps,
    tokenize,
)
from support.errors import UserError
from support.rows.reading import read_data_file
from support.rows.records import Record, ask
from support.settings import TrainSettings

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


@pytest.mark.parametrize("words", [21, 300])
def test_an_overlong_prompt_loses_its_start_and_is_counted(instruction, words):
    record, cuts = Record(ask("word " * words), "Yes."), Counter()
    [example] = fit(record, *tokenize(record, instruction), 32, cuts)
    assert len(example.input_ids) == 32
    assert instruction.tokenizer.decode(example.input_ids).endswith("Response:\nYes.<|endoftext|>")
    assert +cuts == {"prompt": 1}


def test_a_cut_reply_gets_no_end_token_and_is_counted(tmp_path, gpt2_tokenizer, capsys):
    row = {"instruction": "Go", "response": "on " * 99}
    ids, labels = one_item(tmp_path, gpt2_tokenizer, row, max_length=32)
    assert len(ids) == 31
    assert END not in labels
    assert "in 1 row, at --max-length 32, the reply is cut" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["story.txt", "story.jsonl"])
def test_long_text_is_learned_whole_in_windows(tmp_path, gpt2_tokenizer, name):
    text = "".join(f"Line {n} of the tale,\nand its echo.\n\n" for n in range(400))
    path = tmp_path / name
    path.write_text(text) if name.endswith("txt") else write_jsonl(path, [{"text": text}])
    items = list(JSONLDataset(path, gpt2_tokenizer, max_length=64))
    assert max(len(ids) for ids, _ in items) == 63
    everything = [token for _, labels in items for token in learned(labels.tolist())]
    assert everything == [*gpt2_tokenizer.encode(text)[1:], END]


def test_a_plain_tiktoken_encoding_gives_the_same_batches(facts, gpt2_tokenizer):
    ours, theirs = (
        next(iter(create_dataloader(facts, tokenizer, shuffle=False)))
        for tokenizer in (gpt2_tokenizer, gpt2_tokenizer.encoding)
    )
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_the_loader_can_be_sent_to_a_spawned_worker(facts, gpt2_tokenizer):
    loader = create_dataloader(facts, gpt2_tokenizer, batch_size=2, shuffle=False)
    dataset, collate = pickle.loads(pickle.dumps((loader.dataset, loader.collate_fn)))
    assert torch.equal(collate([dataset[0], dataset[1]])["labels"], next(iter(loader))["labels"])


def test_tiktoken_gives_the_ids_of_gpt2s_own_tokenizer(gpt2_tokenizer):
    parts = [*"ab Z09'.\n\t\r\u00a0\u00ad\u2028é漢🙂\x00", "'ll", "  ", " the", "\n\n"]
    draw = random.Random(0)
    assert gpt2_tokenizer.encoding is not None
    for _ in range(300):
        text = "".join(draw.choices(parts, k=12))
        assert gpt2_tokenizer.encode(text) == gpt2_tokenizer.hf.encode(text)


def test_each_epoch_visits_every_item_once_in_a_new_order():
    steps = plan_steps(range(10), TrainSettings(epochs=2, batch_size=2, grad_accum=2))
    assert [[len(batch) for batch in step] for step in steps] == [[2, 2], [2, 2], [2]] * 2
    order = [item for step in steps for batch in step for item in batch]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]


def test_the_script_shows_the_mask_without_colour(facts, capsys):
    data_loader.main(LoaderSettings(data=facts, row=7))
    assert "[No][.][<|endoftext|>]" in capsys.readouterr().out


def test_an_export_is_unshifted_and_reads_back_the_same(tmp_path, facts, tiny):
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    data_loader.main(LoaderSettings(data=facts, model=tiny, export=first, val_fraction=0))
    data_loader.main(LoaderSettings(data=first, model=tiny, export=second, val_fraction=0))
    assert first.read_text() == second.read_text()
    assert len(read_data_file(first).records) == 8
    for row in read_jsonl(first):
        reply = learned(row["labels"])
        assert row["input_ids"][-len(reply) :] == row["labels"][-len(reply) :] == reply


def test_an_export_never_replaces_other_data(facts, pairs, tiny):
    for path in (facts, pairs):
        before = path.read_text()
        with pytest.raises(UserError, match="overwrite"):
            data_loader.main(LoaderSettings(data=facts, model=tiny, export=path))
        assert path.read_text() == before


def test_ids_from_another_vocabulary_are_refused(tmp_path, tiny):
    path = write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [1, 9999], "labels": [-100, 9999]}])
    with pytest.raises(UserError, match="line 1: token 9999"):
        data_loader.main(LoaderSettings(data=path, model=tiny, val_fraction=0))
