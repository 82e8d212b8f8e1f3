"""data_loader.py as a script, and its loader in other people's code."""

import pickle

import pytest
import torch
from conftest import read_jsonl, write_jsonl

import data_loader
from data_loader import (
    LoaderSettings,
    create_dataloader,
    plan_steps,
)
from support.errors import UserError
from support.rows.reading import read_data_file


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
        reply = [label for label in row["labels"] if label != -100]
        assert row["input_ids"][-len(reply) :] == row["labels"][-len(reply) :] == reply


def test_an_export_never_replaces_other_data(facts, pairs, tiny):
    for path in (facts, pairs):
        before = path.read_text()
        with pytest.raises(UserError, match="another --export"):
            data_loader.main(LoaderSettings(data=facts, model=tiny, export=path))
        assert path.read_text() == before


def test_ids_from_another_vocabulary_are_refused(tmp_path, tiny):
    path = write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [1, 9999], "labels": [-100, 9999]}])
    with pytest.raises(UserError, match="line 1: token 9999"):
        data_loader.main(LoaderSettings(data=path, model=tiny, val_fraction=0))


@pytest.mark.parametrize("max_steps", [None, 3])
def test_a_plan_for_no_items_is_refused(max_steps):
    with pytest.raises(UserError, match="nothing to train on"):
        plan_steps([], items_per_step=4, epochs=1, max_steps=max_steps, seed=0)
