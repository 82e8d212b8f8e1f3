"""Step 0: text becomes windows, windows train a model, and the later steps take that model."""

import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    assert_same_metrics,
    assert_same_weights,
    load_plainly,
    pretrain,
    read_jsonl,
    signal_during,
    snapshot,
    write_jsonl,
)

import generate
from dpo_train import train_dpo
from evaluate import evaluate_models
from pretrain import PretrainSettings, train
from sft_train import train_sft
from support.errors import Stopped, UserError
from support.pretraining import token_files
from support.pretraining.corpus import prepare_text
from support.pretraining.windows import Windows, plan_windows
from support.run.data import load_data
from support.run.run_file import read_run
from support.settings import DataSettings
from utils import load_tokenizer


def prepare(path, **options):
    return prepare_text(PretrainSettings(data=path and Path(path), block_size=16, **options))


def text_of(corpus, windows):
    return corpus.template.tokenizer.decode(windows.tokens.tolist())


def test_the_last_tenth_is_held_out():
    Path("t.txt").write_text("a" * 900 + "b" * 100)
    corpus = prepare("t.txt")
    assert text_of(corpus, corpus.train) == "a" * 900
    assert text_of(corpus, corpus.held_out) == "b" * 100
    assert isinstance(corpus.train.tokens, np.memmap)


def test_val_data_is_held_out_whole_and_a_fraction_of_0_holds_out_nothing(story):
    Path("other.txt").write_text("ß" * 40, encoding="utf-8")
    corpus = prepare(story, val_data=Path("other.txt"))
    assert text_of(corpus, corpus.train) == story.read_text()
    assert text_of(corpus, corpus.held_out) == "ß" * 40
    pretrain(story, val_fraction=0)
    assert not any("val_loss" in line for line in read_jsonl(Path("out/metrics.jsonl")))


def test_the_shipped_text_holds_out_the_rows_that_sft_will(tiny):
    corpus, data = prepare(None), load_data(DataSettings(), tiny)
    assert corpus.held_out_keys == data.held_out_keys
    seen = text_of(corpus, corpus.train)
    assert not any(row.prompt[0].text + "\n" + row.reply in seen for row in data.held_out)
    assert (corpus.train.tokens == corpus.template.tokenizer.eot_token).sum() == len(data.train)


def test_cutting_a_text_into_pieces_changes_no_token(gpt2_tokenizer, monkeypatch):
    parts = ["word", " ", "  ", "\n", "\n\n", "'s", "é", "42", "!?", "\u2003", "\x1c", " \n "]
    text = "".join(random.Random(0).choices(parts, k=5000)) + "<|endoftext|>"
    Path("t.txt").write_text(text, encoding="utf-8")
    monkeypatch.setattr(token_files, "PIECE", 200)
    assert prepare("t.txt", tokenizer="bpe", val_fraction=0).train.tokens.tolist() == (
        gpt2_tokenizer.hf.encode(text, split_special_tokens=True)
    )


def test_text_is_tokenized_once_until_it_changes(story):
    prepare(story, output_dir=Path("out"))
    [first] = Path("out").iterdir()
    written = first.stat().st_mtime_ns
    prepare(story, output_dir=Path("out"))
    assert first.stat().st_mtime_ns == written
    story.write_text("other words " * 50)
    corpus = prepare(story, output_dir=Path("out"))
    assert text_of(corpus, corpus.train).startswith("other words")
    assert not first.exists()


@pytest.mark.parametrize("word", ["word ", "nospace"])
def test_a_large_text_is_never_in_memory(word, story, monkeypatch):
    prepare(story)  # so that imports are not counted
    monkeypatch.setattr(token_files, "PIECE", 2_000)
    Path("large.txt").write_text(word * 200_000)
    tracemalloc.start()
    corpus = prepare("large.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(corpus.train.tokens) / 3


def test_a_byte_order_mark_and_crlf_change_nothing(story):
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + story.read_bytes().replace(b"\n", b"\r\n"))
    assert prepare("windows.txt").train.tokens.tolist() == prepare(story).train.tokens.tolist()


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_layer": 4}, "has --n-layer 2. Drop"),
        ({"block_size": 2000}, "reads 1024 tokens"),
        ({"tokenizer": "char"}, "keeps its own tokenizer"),
        ({"model": None, "n_head": 3}, "cannot share out"),
    ],
)
def test_flags_that_do_not_fit_the_model_are_refused(story, tiny, options, message):
    with pytest.raises(UserError, match=message):
        pretrain(story, **{"model": tiny} | options)


def test_a_model_with_a_short_context_sets_the_block_size(story):
    pretrain(story, "base")
    assert prepare_text(PretrainSettings(data=story, model="base")).train.block_size == 16


def test_a_spreadsheets_txt_is_read_as_rows_and_a_text_is_not_held_out_from_itself(story):
    Path("sheet.txt").write_text("question\tanswer\nWhy so long?\tBecause of the window.\n")
    corpus = prepare("sheet.txt", val_fraction=0)
    assert text_of(corpus, corpus.train) == "Why so long?\nBecause of the window.<|endoftext|>"
    with pytest.raises(UserError, match="same text"):
        prepare(story, val_data=story)


def test_an_epoch_reads_nearly_every_token_once_and_never_past_the_end():
    windows = Windows(np.arange(801), block_size=8)
    plan = plan_windows(windows, PretrainSettings(epochs=3, batch_size=5, grad_accum=2))
    assert len(plan) == 30
    read = torch.cat([windows.read(batch) for step in plan for batch in step]).view(3, 100, 9)
    assert (read.diff(dim=-1) == 1).all()
    assert all(len(epoch[:, 1:].unique()) > 800 - 8 for epoch in read)
    assert not torch.equal(read[0], read[1])
    assert Windows(np.arange(9), 8).spread(10, 4) == [[0]]
    assert windows.spread(4, 3) == [[0, 200, 400], [600]]


def test_the_losses_and_gradient_are_hugging_faces(story, lively):
    options = {"model": lively, "max_steps": 1, "batch_size": 3, "grad_accum": 2}
    pretrain(story, eval_windows=999, **options)
    [line], corpus = read_jsonl(Path("out/metrics.jsonl")), prepare(story, **options)
    [batches], peer = plan_windows(corpus.train, corpus.settings), load_plainly(lively)
    ids = torch.cat([corpus.train.read(batch) for batch in batches])
    loss = peer(ids, labels=ids).loss
    loss.backward()
    norm = torch.cat([weight.grad.flatten() for weight in peer.parameters()]).norm()
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    ids = torch.tensor(corpus.held_out.tokens.tolist()).unfold(0, 17, 16).contiguous()
    expected = load_plainly("out")(ids, labels=ids).loss.item()
    assert line["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("width", "rate"), [(16, 5e-3), (128, 5e-3), (256, 2.5e-3)])
def test_a_wide_model_gets_a_lower_default_rate(story, width, rate):
    pretrain(story, n_embd=width, max_steps=1)
    assert read_jsonl(Path("out/metrics.jsonl"))[0]["learning_rate"] == rate
    assert read_run("out").settings["learning_rate"] == rate


def test_a_resumed_run_equals_a_straight_one(story):
    options = {"max_steps": 8, "log_every": 1}
    pretrain(story, "straight", **options)
    with signal_during(3), pytest.raises(Stopped) as stop:
        pretrain(story, **options)
    assert load_plainly(str(stop.value).split()[-1][:-1]).config.n_embd == 16
    pretrain(story, resume=True, **options)
    assert_same_weights("out", "straight", 0)
    assert_same_metrics("out", "straight")
    finished = snapshot("out")
    pretrain(story, resume=True, **options)
    assert snapshot("out") == finished


def test_a_pattern_is_learned_shown_and_continued_past_the_context(capsys):
    Path("t.txt").write_text("abcdefg " * 200)
    sizes = {"n_layer": 1, "n_embd": 32, "block_size": 8}
    train(PretrainSettings(data=Path("t.txt"), max_steps=120, eval_every=120, **sizes))
    out = capsys.readouterr().out
    assert "a|b|c|d|e|f|g| \n" in out
    assert "b|c|d|e|f|g| |a\n" in out
    assert read_jsonl(Path("checkpoints/pretrain/metrics.jsonl"))[-1]["val_loss"] < 0.2
    generate.main(generate.GenerateSettings(prompt="ab", max_new_tokens=30))
    assert capsys.readouterr().out.startswith("cdefg " + "abcdefg " * 3 + "\n")


@pytest.mark.parametrize("template", ["instruction", "chatml"])
def test_a_pretrained_model_goes_through_every_later_step(story, pairs, template, capsys):
    pretrain(story, "base", block_size=96)
    train_sft(pairs, model="base", max_steps=2, template=template)
    train_dpo(max_steps=2)
    results = evaluate_models(max_rows=3, max_new_tokens=4)
    assert Path(results["models"]["base"]["model"]) == Path("base").resolve()
    assert list(results["models"]) == ["base", "SFT", "DPO"]
    assert results["data"] == pairs.name
    assert results["models"]["base"]["template"] == "instruction"
    generate.main(generate.GenerateSettings(prompt="Why?", max_new_tokens=4))


def test_sft_does_not_inherit_the_pretraining_text(story):
    pretrain(story, "base", val_fraction=0.5)
    data = load_data(DataSettings(), "base")
    assert (data.file.path.name, len(data.held_out)) == ("training_data.jsonl", 103)
    assert data.template.name == "instruction"
    assert read_run("base").parent == ""


def test_a_character_that_the_vocabulary_lacks_is_named_with_its_row(story):
    pretrain(story, "base")
    assert load_tokenizer("base").n_vocab == 98
    rows = [{"instruction": "Drink?", "response": reply} for reply in ("Tea.", "Café.")]
    data, named = write_jsonl(Path("d.jsonl"), rows), r'"é" \(U\+00E9\) is not among the 97'
    Path("more.txt").write_text("Tea.\n" * 99 + "Café.\n", encoding="utf-8")
    with pytest.raises(UserError, match=f"d.jsonl, line 2: {named}"):
        train_sft(data, model="base")
    with pytest.raises(UserError, match=f"d.jsonl, line 2: {named}"):
        evaluate_models(data, models=["base"])
    with pytest.raises(UserError, match=f"more.txt, line 100: {named}"):
        pretrain("more.txt", model="base")
    with pytest.raises(UserError, match=named):
        generate.main(generate.GenerateSettings(model="base", prompt="Café"))
