"""A text becomes a stream of tokens, a validation end, and windows."""

import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    pretrain,
    read_jsonl,
)

from pretrain import PretrainSettings
from support.data.loading import load_data
from support.errors import UserError
from support.pretraining.corpus import prepare_text
from support.pretraining.windows import Plan, Windows
from support.settings import DataSettings


def prepare(path, **options):
    return prepare_text(PretrainSettings(data=path or (), block_size=16, **options))


def text_of(corpus, windows):
    return corpus.template.tokenizer.decode(windows.tokens.tolist())


def test_the_last_tenth_is_held_out():
    Path("t.txt").write_text("a" * 900 + "b" * 100)
    corpus = prepare("t.txt")
    assert text_of(corpus, corpus.windows) == "a" * 900
    assert text_of(corpus, corpus.held_out_windows) == "b" * 100
    assert isinstance(corpus.windows.tokens, np.memmap)


def test_val_data_is_held_out_whole_and_a_fraction_of_0_holds_out_nothing(story):
    Path("other.txt").write_text("ß" * 40, encoding="utf-8")
    corpus = prepare(story, val_data=Path("other.txt"))
    assert text_of(corpus, corpus.windows) == story.read_text()
    assert text_of(corpus, corpus.held_out_windows) == "ß" * 40
    pretrain(story, val_fraction=0)
    assert not any("val_loss" in line for line in read_jsonl(Path("out/metrics.jsonl")))


def test_the_shipped_text_holds_out_the_rows_that_sft_will(tiny):
    corpus, data = prepare(None), load_data(DataSettings(), tiny)
    assert [row.key for row in corpus.held_out] == [row.key for row in data.held_out]
    seen = text_of(corpus, corpus.windows)
    assert not any(row.prompt[0].text + "\n" + row.reply in seen for row in data.held_out)
    assert (corpus.windows.tokens == corpus.template.tokenizer.eot_token).sum() == len(data.train)


def test_cutting_a_text_into_pieces_changes_no_token(gpt2_tokenizer, monkeypatch):
    parts = ["word", " ", "  ", "\n", "\n\n", "'s", "é", "42", "!?", "\u2003", "\x1c", " \n "]
    text = "".join(random.Random(0).choices(parts, k=5000)) + "<|endoftext|>"
    Path("t.txt").write_text(text, encoding="utf-8")
    monkeypatch.setattr("support.pretraining.windows.PIECE", 200)
    assert prepare("t.txt", tokenizer="bpe", val_fraction=0).windows.tokens.tolist() == (
        gpt2_tokenizer.hf.encode(text, split_special_tokens=True)
    )


def test_text_is_tokenized_once_until_it_changes(story):
    prepare(story, output_dir=Path("out"))
    [first] = Path("out.tokens").iterdir()
    written = first.stat().st_mtime_ns
    prepare(story, output_dir=Path("out"))
    assert first.stat().st_mtime_ns == written
    story.write_text("other words " * 50)
    corpus = prepare(story, output_dir=Path("out"))
    assert text_of(corpus, corpus.windows).startswith("other words")
    assert not first.exists()


@pytest.mark.parametrize("word", ["word ", "nospace"])
def test_a_large_text_is_never_in_memory(word, story, monkeypatch):
    prepare(story)  # so that imports are not counted
    monkeypatch.setattr("support.pretraining.windows.PIECE", 2_000)
    Path("large.txt").write_text(word * 200_000)
    tracemalloc.start()
    corpus = prepare("large.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(corpus.windows.tokens) / 3


def test_a_byte_order_mark_and_crlf_change_nothing(story):
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + story.read_bytes().replace(b"\n", b"\r\n"))
    assert prepare("windows.txt").windows.tokens.tolist() == prepare(story).windows.tokens.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "t.txt is empty"),
        (b" \n" * 99, "t.txt is empty"),
        (b"short", "gives 4 tokens to train on, but one window takes 17"),
        (b"x" * 100, "gives 10 tokens held out, but one window takes 17.*--val-fraction 0"),
        (b"a\nb\ncaf\xe9\n" * 99, "t.txt, line 3: this is not UTF-8"),
        ("text".encode("utf-16-le") * 99, "line 1: this is not UTF-8"),
    ],
)
def test_unusable_text_is_refused_with_its_cause(content, message):
    Path("t.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        pretrain("t.txt")


def test_a_model_with_a_short_context_sets_the_block_size(story):
    pretrain(story, "base")
    assert prepare_text(PretrainSettings(data=story, model="base")).windows.block_size == 16


def test_a_spreadsheets_txt_is_read_as_rows_and_a_text_is_not_held_out_from_itself(story):
    Path("sheet.txt").write_text("question\tanswer\nWhy so long?\tBecause of the window.\n")
    corpus = prepare("sheet.txt", val_fraction=0)
    assert text_of(corpus, corpus.windows) == "Why so long?\nBecause of the window.<|endoftext|>"
    with pytest.raises(UserError, match="same text"):
        prepare(story, val_data=story)


def test_an_epoch_reads_nearly_every_token_once_and_never_past_the_end():
    windows = Windows(np.arange(801), block_size=8)
    plan = Plan(windows, items_per_step=10, epochs=3, max_steps=None, seed=0)
    assert len(plan) == 30
    read = torch.cat([windows.read(starts) for starts in plan]).view(3, 100, 9)
    assert (read.diff(dim=-1) == 1).all()
    assert all(len(epoch[:, 1:].unique()) > 800 - 8 for epoch in read)
    assert not torch.equal(read[0], read[1])
    assert Windows(np.arange(9), 8).spread(10) == [0]
    assert windows.spread(4) == [0, 200, 400, 600]
