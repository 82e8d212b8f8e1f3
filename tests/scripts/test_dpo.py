"""Whole runs of dpo_train.py: its pairs and its reference."""

import math
import re
import time
from pathlib import Path

import pytest
import torch
from conftest import load, read_jsonl, snapshot, write_jsonl

import dpo_train
from dpo_pairs import (
    SOURCES,
    Pairs,
    Sampler,
    as_pairs,
    build_pairs,
    draw_seeds,
    make_pair,
    on_topic,
)
from dpo_train import (
    DPOSettings,
    create_preference_pairs,
    train_dpo,
)
from rewards import REWARDS
from sft_train import train_sft
from support.checkpoint.run_file import read_run
from support.data.loading import load_data
from support.errors import UserError
from support.evaluation.text_metrics import ENDS_WITH_EXAMPLE
from support.reward.loading import Scorer, Term, load_reward
from support.rows.reading import SHIPPED_PAIRS, read_data_file
from support.rows.records import Record, ask
from support.run.plot import plot_run
from support.run.run import Run


def metrics(folder="out"):
    return read_jsonl(Path(folder, "metrics.jsonl"))


def sample_pairs(model, template, records, source, reward=None, samples=2, max_new_tokens=64):
    sampler = Sampler(model, template, max_new_tokens, draw_seeds(0, samples))
    return as_pairs(records, SOURCES[source](sampler, records, reward), template)


@pytest.fixture
def chosen_from(instruction, monkeypatch):
    """The sides that a source makes of a first reply and all later ones. ... marks a cut."""

    def ids(text):
        whole = instruction.encode_reply(text.removesuffix("..."))
        return whole[:-1] if text.endswith("...") else whole

    def choose(source, reward, first, later, answer=""):
        left, prompt = iter([first]), instruction.encode_prompt(ask("Q"))

        def generate(_, prompts, *__):
            """One that is begun for it can only repeat the first reply."""
            is_begun = [isinstance(each, list) and len(each) > len(prompt) for each in prompts]
            return [ids(first)[-1:] if begun else ids(next(left, later)) for begun in is_begun]

        def generate_replies(model, _, prompts, *__):
            return generate(model, prompts)

        monkeypatch.setattr("dpo_pairs.generate_tokens", generate)
        monkeypatch.setattr("dpo_pairs.generate_replies", generate_replies)
        records, scorer = [Record(ask("Q"), answer)], load_reward(reward, REWARDS)
        [pair] = sample_pairs(None, instruction, records, source, scorer, samples=4)
        return pair.reply, pair.rejected

    return choose


def length(prompt, reply, answer):
    return len(reply)


@pytest.mark.parametrize(
    ("reward", "answer", "sample", "chosen"),
    [
        ("valid-json", "[1]", "Maybe", "[1]"),
        ("valid-json", "[1]", "[2]", "[2]"),  # a sample is accepted
        ("valid-json", "[1", "Maybe", "No"),  # the answer is not
        (["valid-json", "one-sentence"], "[1]", "Maybe", "[1]"),  # it wins, without full marks
        (length, "Certainly", "Maybe", "Certainly"),
        (length, "Yes", "Maybe", "Maybe"),
    ],
)
def test_the_answer_is_chosen_only_if_the_reward_accepts_it_and_no_sample(
    chosen_from, reward, answer, sample, chosen
):
    assert chosen_from("reward", reward, "No", sample, answer) == (chosen, "No")


@pytest.mark.parametrize("reward", ["exact-match", "rouge-l", ["exact-match", "valid-json=0.2"]])
@pytest.mark.parametrize("greedy", ["No", "Yes sir"])
def test_a_right_answer_is_set_against_a_sample_even_where_the_greedy_reply_is_right(
    instruction, monkeypatch, reward, greedy
):
    def generate(_, prompts, __, sampling, *___):
        return [instruction.encode_reply("Yes" if sampling.temperature else greedy)]

    monkeypatch.setattr("dpo_pairs.generate_tokens", generate)
    monkeypatch.setattr("dpo_pairs.generate_replies", generate)
    records, scorer = [Record(ask("Q"), "Yes sir")], load_reward(reward, REWARDS)
    [pair] = sample_pairs(None, instruction, records, "reward", scorer)
    assert (pair.reply, pair.rejected) == ("Yes sir", "Yes")


@pytest.mark.parametrize("source", ["reward", "best-of-n"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_reply_that_was_cut_off_is_never_chosen_over_one_that_ended(chosen_from, source, order):
    chosen, rejected = chosen_from(source, length, *["Interesting...", "No"][::order])
    assert chosen == "No"
    assert rejected == ("No" if (source, order) == ("reward", -1) else "Interesting")


def test_with_nothing_to_learn_it_names_a_command_and_writes_nothing(facts, tiny):
    train_sft(facts, max_steps=1, model=tiny)
    train_dpo(reward="exact-match", max_steps=1, max_new_tokens=2)
    before = snapshot(".")
    for folder in ("checkpoints/dpo", "new"):
        with pytest.raises(UserError, match=r"nothing to learn.* with --reward rouge-l"):
            train_dpo(output_dir=folder, reward=lambda *_: 1, max_new_tokens=2)
    assert snapshot(".") == before
    assert not Path("new").exists()


@pytest.mark.parametrize("options", [{}, {"sft_weight": 1.0, "loss": "ipo"}])
def test_accumulating_gives_the_step_of_one_large_batch(tmp_path, tiny, options):
    rows = [{"prompt": f"Q{n}", "chosen": "~" * (1 + 9 * n), "rejected": "no"} for n in range(5)]
    data, lines = write_jsonl(tmp_path / "d.jsonl", rows), []
    for size, accum in ((5, 1), (2, 3)):
        train_dpo(tiny, "out", data, batch_size=size, grad_accum=accum, val_fraction=0, **options)
        lines.append({name: metrics()[0][name] for name in ("loss", "grad_norm", "chosen_logp")})
    assert lines[0] == pytest.approx(lines[1], rel=1e-4)


def test_the_reference_scores_each_pair_once_however_many_epochs(pairs, tiny, monkeypatch):
    scored, original = [], dpo_train.reply_log_probs

    def spy(model, batch):
        scored.extend(pair.record.line for pair in batch if not torch.is_grad_enabled())
        return original(model, batch)

    monkeypatch.setattr("dpo_train.reply_log_probs", spy)
    train_dpo(tiny, "out", pairs, epochs=3, batch_size=32, val_fraction=0, check_prompts=0)
    assert sorted(scored) == list(range(1, 61))


def test_the_reference_sees_the_batches_that_the_policy_will(pairs, tiny, monkeypatch):
    """In other batches, bf16 would round differently, and the first margins would not be zero."""
    batches, original = [], dpo_train.reply_log_probs

    def spy(model, batch):
        batches.append(tuple(pair.record.line for pair in batch))
        return original(model, batch)

    monkeypatch.setattr("dpo_train.reply_log_probs", spy)
    train_dpo(tiny, "out", pairs, epochs=1, batch_size=13, val_fraction=0.3, check_prompts=0)
    assert sum(len(batch) < 13 for batch in set(batches)) == 2  # training's last and validation's
    assert sum(map(len, set(batches))) == 60


def test_after_lora_sft_the_reference_is_the_sft_model(pairs, tiny):
    pytest.importorskip("peft")
    train_sft(pairs, "sft", learning_rate=1e-2, max_steps=10, model=tiny, lora_rank=4)
    train_dpo("sft", "out", max_steps=1, batch_size=64, lora_rank=4)
    assert metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    def mean_chosen_logp(folder):
        model, template = load(folder)
        made = build_pairs(read_data_file("out.pairs.jsonl").records, template, 256)
        return dpo_train.reply_log_probs(model, made)[0].mean().item()

    assert metrics()[0]["chosen_logp"] == pytest.approx(mean_chosen_logp("sft"), abs=1e-3)
    assert mean_chosen_logp("sft") > mean_chosen_logp(tiny) + 1


def test_both_sides_fit_and_share_the_whole_prompt(instruction):
    record = Record(" a" * 100, " b" * 5, " c" * 300)
    pair, was_cut = make_pair(record, instruction, max_length=128)
    prompts = [side.input_ids[: -side.learned_tokens] for side in (pair.chosen, pair.rejected)]
    assert was_cut
    assert prompts[0] == prompts[1]
    assert len(prompts[0]) == 100
    assert (pair.chosen.learned_tokens, pair.chosen.input_ids[-1]) == (6, 50256)
    assert len(pair.rejected.input_ids) == 128
    assert 50256 not in pair.rejected.input_ids


def test_equal_sides_are_left_out_and_counted(instruction, capsys):
    sides = [("a", "a"), (" a" * 50 + "b", " a" * 50 + "c"), ("a", "b")]
    made = build_pairs([Record(ask("Q"), *both) for both in sides], instruction, max_length=32)
    assert [pair.record.rejected for pair in made] == ["b"]
    assert "left out 2 pairs" in capsys.readouterr().out


def test_a_sampled_pair_keeps_its_ids_with_half_a_character(instruction, monkeypatch):
    half = instruction.tokenizer.encode("🙂")[0]
    replies = iter([[[64, half, 50256]], [[64, 64]]])  # "a", "a" would encode again as "aa"
    monkeypatch.setattr("dpo_pairs.generate_replies", lambda *_: next(replies))
    sampled = sample_pairs(None, instruction, [Record(ask("Q"), "")], "temperature")
    [pair] = build_pairs(sampled, instruction, 64)
    assert pair.record.reply == "a\ufffd"
    assert list(pair.chosen.labels[-4:]) == [-100, 64, half, 50256]
    assert list(pair.rejected.labels[-3:]) == [-100, 64, 64]


def test_an_edited_pair_is_encoded_from_its_text(instruction):
    pair, _ = make_pair(Record(ask("Q"), "b", "a", ids=([64], [64])), instruction, 64)
    assert list(pair.chosen.labels[-2:]) == [65, 50256]


def test_pairs_are_sampled_for_training_prompts_with_the_flags_of_the_sft_run(tmp_path, tiny):
    rows = [{"ask": f"Question {n}?", "tell": "Yes."} for n in range(30)]
    flags = {"prompt_column": "ask", "response_column": "tell", "val_fraction": 0.4}
    train_sft(write_jsonl(tmp_path / "d.jsonl", rows), max_steps=1, model=tiny, **flags)
    train_dpo(max_new_tokens=8, pairs_from="temperature")
    sft = read_run("checkpoints/sft")
    for name, keys in (("pairs", sft.trained_on), ("held_out_pairs", sft.held_out)):
        made = read_data_file(f"checkpoints/dpo.{name}.jsonl").records
        assert {record.key for record in made} <= set(keys)
    assert read_run("checkpoints/dpo").base == tiny


def test_the_other_sources_choose_the_files_reply_or_the_best_score(tiny):
    model, template = load(tiny)
    records, scores = [Record(ask("Q"), "Mine.")], []
    [pair] = sample_pairs(model, template, records, "data", max_new_tokens=8)
    assert pair.reply == "Mine." != pair.rejected

    def noted_length(prompt, reply, answer):
        scores.append(len(reply))
        return len(reply)

    [pair] = sample_pairs(
        model,
        template,
        records,
        "best-of-n",
        Scorer(Term("length", noted_length)),
        samples=5,
        max_new_tokens=3,
    )
    assert len(scores) == 5
    assert len(pair.reply) == max(scores) > min(scores) == len(pair.rejected)
    assert on_topic("What is a heap?", "A heap is a tree.", "") == 0.75


def test_create_preference_pairs_returns_texts(tiny):
    model, template = load(tiny)
    made = create_preference_pairs(
        model, template.tokenizer, ["A", "B"], 3, max_new_tokens=6, seed=0
    )
    assert [pair["prompt"] for pair in made] == ["A", "B", "A"]
    assert all(
        set(p) == {"prompt", "chosen", "rejected"} and p["chosen"] != p["rejected"] for p in made
    )


def test_text_rows_cannot_make_pairs(tmp_path, tiny):
    with pytest.raises(UserError, match="no prompt"):
        train_dpo(tiny, "out", write_jsonl(tmp_path / "d.jsonl", [{"text": "Hi"}]), val_fraction=0)


def test_the_shipped_pairs_differ_in_the_habit_and_not_in_length(instruction):
    made = build_pairs(read_data_file(SHIPPED_PAIRS).records, instruction, 256)
    assert all(re.search(ENDS_WITH_EXAMPLE, pair.record.reply) for pair in made)
    assert not any(re.search(ENDS_WITH_EXAMPLE, pair.record.rejected) for pair in made)
    assert not re.search(ENDS_WITH_EXAMPLE, "For example, a list. That is all.")
    longer = sum(pair.chosen.learned_tokens > pair.rejected.learned_tokens for pair in made)
    assert 0.45 < longer / len(made) < 0.55


def test_dpo_never_trains_on_a_prompt_that_sft_held_out(tmp_path, facts, pairs, tiny):
    rows = [{"instruction": f"Question {n}?", "response": "Yes."} for n in range(30)]
    val_data = write_jsonl(tmp_path / "v.jsonl", rows)
    train_sft(facts, "sft", max_steps=1, model=tiny, val_data=val_data)
    train_dpo("sft", "out", pairs, max_steps=1)
    assert len(read_run("sft").held_out) == 2 * 30  # a row's key, and that of its near copies
    assert not set(read_run("sft").held_out) & set(read_run("out").trained_on)


@pytest.mark.parametrize("options", [{}, {"sft_weight": 0.5}, {"loss": "ipo"}])
def test_the_loop_and_validation_work_out_the_same_metrics(pairs, tiny, options):
    """The validation pairs are the training pairs, so a check foretells the next step."""
    flags = {"batch_size": 60, "max_steps": 3, "eval_every": 1, "learning_rate": 1e-3}
    flags |= {"val_fraction": 0, "check_prompts": 0}
    data = load_data(DPOSettings(data=pairs, model=tiny, **flags, **options), tiny)
    made = build_pairs(data.train, data.template, 256)
    with Run("dpo", data) as run:
        dpo_train.training_loop(run.load_model(), Pairs(made, made, []), data, None, run)
        _, checked, trained = metrics(run.folder)
    shared = {name[4:]: value for name, value in checked.items() if name.startswith("val_")}
    assert shared["margin"] > 0.1
    assert {name: trained[name] for name in shared} == pytest.approx(shared, rel=1e-4)


def test_the_checks_reward_is_not_drawn_among_the_implicit_rewards():
    line = {"step": 1, "chosen_reward": 2.0, "rejected_reward": -3.0, "check_reward": 0.5}
    drawn = [
        [curve.get_ydata()[0] for curve in panel.lines] for panel in plot_run({}, [line], {}).axes
    ]
    assert drawn == [[2.0, -3.0], [0.5], []]


def test_a_runs_seconds_include_the_sampling_of_its_pairs(lively, monkeypatch):
    def takes_an_hour(sampler, records, reward):
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600)
        return [([5], [6])] * len(records)

    clock = time.perf_counter
    monkeypatch.setattr("dpo_pairs.SOURCES", {"temperature": takes_an_hour})
    data = write_jsonl(Path("asked.jsonl"), [{"instruction": f"Say {n}."} for n in range(8)])
    train_dpo(lively, "out", data, pairs_from="temperature", max_steps=1, check_prompts=0)
    assert read_jsonl(Path("out/metrics.jsonl"))[-1]["seconds"] >= 3600
