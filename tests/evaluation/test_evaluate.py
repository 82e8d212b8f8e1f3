"""Step 4: the figures, their intervals and the report."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    FACTS,
    MARKUP,
    load,
    load_plainly,
    read_jsonl,
    save_tiny,
    small_tokenizer,
    write_jsonl,
)
from rich.console import Console

from data_loader import create_dataloader
from dpo_train import train_dpo
from evaluate import compute_perplexity, evaluate_models
from sft_train import train_sft
from support.data.loading import load_data
from support.evaluation import multiple_choice
from support.evaluation.baselines import length_baseline, nearest_answers
from support.evaluation.metrics import FIGURES, Figure, difference, estimate, mean_of, written
from support.evaluation.text_metrics import repetition, rouge_l
from support.evaluation.verdict import extremes
from support.rows.records import Record, ask
from support.settings import DataSettings
from utils import Sampling, generate_tokens


def value(summary, model, figure):
    return summary["models"][model]["figures"][figure]["value"]


def test_rouge_l_and_repetition_on_paper():
    # "the cat on mat" is common: 4 of 6 and 4 of 5 words.
    assert rouge_l("The cat sat on the mat.", "the cat on a mat") == pytest.approx(8 / 11)
    assert rouge_l("b a", "a b") == 0.5
    assert rouge_l("", "a") == rouge_l("", "") == 0
    assert repetition("a b c a b c a") == pytest.approx(2 / 5)
    assert repetition("a b") == 0


def test_the_bootstrap_interval_of_a_mean_is_the_textbook_one():
    values = np.random.default_rng(1).normal(5, 2, size=400)
    found, half = estimate(mean_of(values)), 1.96 * values.std() / 20
    assert found["value"] == pytest.approx(values.mean())
    assert found["high"] - found["low"] == pytest.approx(2 * half, rel=0.08)


def test_pairing_finds_a_small_steady_gain_among_very_different_rows():
    values = np.arange(50.0)
    change = difference(mean_of(values), mean_of(values + 0.1))
    assert list(change.values()) == pytest.approx([0.1, 0.1, 0.1])


def test_perplexity_weighs_tokens_not_batches(facts, lively):
    model, tokenizer = load_plainly(lively), load(lively)[1].tokenizer
    [batch] = create_dataloader(facts, tokenizer, batch_size=8)
    logits = model(batch["input_ids"]).logits
    expected = math.exp(torch.nn.functional.cross_entropy(logits.mT, batch["labels"]).item())
    loader = create_dataloader(facts, tokenizer, batch_size=3, shuffle=False)
    assert compute_perplexity(model, loader, None) == pytest.approx(expected, rel=1e-4)
    assert compute_perplexity(model, loader, 1) != pytest.approx(expected, rel=1e-2)


def test_the_report_agrees_with_what_training_measured(pairs, tiny):
    train_sft(pairs, learning_rate=3e-3, max_steps=30, model=tiny, val_fraction=0.3)
    summary = evaluate_models(max_new_tokens=16)
    assert list(summary["models"]) == ["base", "SFT"]
    assert "DPO has not been run" in summary["warnings"][0]

    train_dpo(learning_rate=1e-3, max_steps=5)
    summary = evaluate_models(max_new_tokens=16)
    assert summary == json.loads(Path("reports/results.json").read_text())
    assert (summary["warnings"], summary["reference"]) == ([], "SFT")
    assert summary["rows"] == len(load_data(DataSettings(), "checkpoints/sft").held_out)
    sft, dpo = (read_jsonl(Path(f"checkpoints/{n}/metrics.jsonl"))[-1] for n in ("sft", "dpo"))
    assert value(summary, "SFT", "perplexity") == pytest.approx(math.exp(sft["val_loss"]), rel=1e-4)
    assert value(summary, "DPO", "preference_accuracy") == pytest.approx(dpo["val_accuracy"])
    assert value(summary, "base", "kl") > value(summary, "DPO", "kl") > 0
    assert value(summary, "SFT", "stops") == 1
    assert summary["differences"][0]["figures"]["perplexity"]["reading"] == "better"
    assert summary["replies"][0]["prompt"] == "Explain what a pure function is."


def test_kl_matches_the_exact_sum_for_one_token_replies(tmp_path, tiny):
    other = save_tiny(tmp_path / "other", initializer_range=0.2)
    data = write_jsonl(tmp_path / "d.jsonl", [{"instruction": "Q", "response": "A"}] * 1000)
    summary = evaluate_models(
        data, models=[tiny, other], max_new_tokens=1, max_rows=1000, all_metrics=True
    )
    ids = torch.tensor([load(tiny)[1].tokenizer.encode("### Instruction:\nQ\n\n### Response:\n")])
    p, q = (load_plainly(name)(ids).logits[0, -1].log_softmax(-1) for name in (other, tiny))
    exact = (p.exp() * (p - q)).sum().item()
    standard_error = ((p.exp() * (p - q - exact) ** 2).sum().item() / 1000) ** 0.5
    assert exact > 10 * standard_error
    assert value(summary, "other", "kl") == pytest.approx(exact, abs=3 * standard_error)


def test_kl_is_the_log_ratio_of_whole_samples_under_plain_transformers(tiny, lively, facts):
    summary = evaluate_models(facts, models=[tiny, lively], max_new_tokens=5, seed=7)
    (model, template), ratios = load(lively), []
    prompts = [template.encode_prompt(ask(question)) for question, _ in FACTS]
    sampling = Sampling(max_new_tokens=5, temperature=1)
    replies = generate_tokens(model, prompts, template.stop_ids, sampling, seed=7)
    peers = load_plainly(lively), load_plainly(tiny)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
        ours, theirs = (peer(ids, labels=labels).loss.item() * len(reply) for peer in peers)
        ratios.append(theirs - ours)
    assert np.mean(ratios) > 1
    assert value(summary, Path(lively).name, "kl") == pytest.approx(np.mean(ratios), rel=1e-4)


def test_a_model_compared_with_itself_shows_no_difference(pairs, lively):
    summary = evaluate_models(pairs, models=[lively, lively], max_new_tokens=6, max_rows=20)
    [changes] = summary["differences"]
    assert len(changes["figures"]) == 14
    for change in changes["figures"].values():
        assert (change["value"], change["reading"]) == (0, "no difference")
        assert change["low"] == pytest.approx(-change["high"])


def test_it_warns_of_other_tokenizers_and_length(tmp_path, facts, tiny):
    other = save_tiny(tmp_path / "other", tokenizer=small_tokenizer(300))
    rows = [
        {"prompt": f"Q{n}", "chosen": "~" * (9 if n else 1), "rejected": "^^"} for n in range(4)
    ]
    pairs = write_jsonl(tmp_path / "p.jsonl", rows)
    summary = evaluate_models(facts, models=[tiny, other], pairs=pairs, max_new_tokens=2)
    assert "different tokenizers" in summary["warnings"][0]
    changes = summary["differences"][0]["figures"]
    assert changes["perplexity"]["reading"] == "not comparable"
    assert "kl" not in changes
    assert summary["pairs"]["pick_the_longer"]["value"] == 0.75
    assert summary["pairs"]["chosen_length"]["value"] == 8


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_other_architectures_go_through_every_step(tmp_path, facts, kind):
    base = save_tiny(tmp_path / "base", kind)
    train_sft(
        facts,
        learning_rate=1e-2,
        max_steps=10,
        model=base,
        val_data=write_jsonl(
            tmp_path / "v.jsonl", [{"question": "What is a list?", "answer": "The oldest item."}]
        ),
    )
    train_dpo(max_steps=2, max_new_tokens=8, pairs_from="temperature")
    summary = evaluate_models(max_new_tokens=4)
    assert summary["data"] == "v.jsonl"
    assert value(summary, "SFT", "perplexity") < value(summary, "base", "perplexity")


@pytest.mark.untrimmed
def test_the_page_works_offline_in_a_browser_and_markup_stays_text(tmp_path, tiny, page):
    rows = [{"prompt": f"{n}{MARKUP}", "chosen": MARKUP, "rejected": "x" * 99} for n in range(6)]
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    train_dpo(tiny, "dpo", data, max_steps=1, val_fraction=0)
    evaluate_models(models=[tiny, "dpo"], max_new_tokens=4)

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    url = Path("reports/report.html").resolve().as_uri()
    page.goto(url)
    assert [each for each in requests if not each.startswith("data:")] == [url]
    assert page.locator("script, img[onerror]").count() == 0
    assert MARKUP in page.inner_text("#replies")
    assert page.locator("#pairs .reply").first.inner_text() == MARKUP + "<|endoftext|>"
    assert page.evaluate("document.images[0].naturalWidth") > 0
    assert (
        page.evaluate(
            "new Set([...document.querySelectorAll('#pairs .reply span')]"
            ".map(span => getComputedStyle(span).backgroundColor)).size"
        )
        > 1
    )
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_repeats_of_a_prompt_do_not_narrow_an_interval(tmp_path, lively):
    rows = [{"instruction": f"Q{n}", "response": "~" * (n + 1)} for n in range(12)]
    found = []
    for repeats in (1, 5):
        data = write_jsonl(tmp_path / "d.jsonl", rows * repeats)
        summary = evaluate_models(data, models=[lively], max_new_tokens=1, reward="rouge-l")
        found.append(next(iter(summary["models"].values()))["figures"]["perplexity"])
    assert found[0] == pytest.approx(found[1], rel=1e-4)


@pytest.mark.parametrize(
    "value, signed, text",
    [
        (1234.56, False, "1,234.6"),
        (-0.01, True, "+0.0"),
        (1.87e25, False, "1.9e+25"),
        (-2e6, True, "-2.0e+06"),
    ],
)
def test_a_collapsed_models_perplexity_stays_readable(value, signed, text):
    assert written(value, ",.1f", signed) == text


def test_the_verdict_leaves_out_what_is_true_by_definition(pairs, tiny, capsys):
    train_sft(pairs, learning_rate=3e-3, max_steps=30, model=tiny, val_fraction=0.3)
    train_dpo(learning_rate=1e-3, max_steps=5)
    capsys.readouterr()
    summary = evaluate_models(max_new_tokens=16)
    sft, dpo = ({row["metric"]: row for row in each["table"]} for each in summary["verdict"])
    assert not re.search("KL|Preference|Chosen", " ".join(sft))
    assert "KL" not in " ".join(dpo)
    stops = {"reading": "better", "metric": "Share that stops", "before": "0%", "after": "100%"}
    assert sft["Share that stops"] == stops
    [accuracy] = [row for name, row in dpo.items() if "Preference accuracy, against" in name]
    assert accuracy["before"] in ("", f"{summary['pairs']['length_baseline']['value']:.0%}")
    assert not re.search(r"0\.00 \(0\.00 to 0\.00\)", capsys.readouterr().out)
    replies = [row["replies"]["SFT"]["greedy"] for row in summary["replies"][3:]]
    assert (
        value(summary, "SFT", "exact_match") == replies.count("Yes, gladly.") / len(replies) > 0.5
    )
    assert summary["nearest_row"]["exact_match"]["value"] == 1
    assert value(summary, "base", "exact_match") == 0


def test_the_length_baseline_is_the_better_of_two_rules():
    assert length_baseline([5, 5, 2], [3, 5, 1]) == ("pick the longer", [1, 0.5, 1])
    assert length_baseline([1, 2, 9], [3, 5, 1]) == ("pick the shorter", [1, 1, 0])


def test_for_the_nearest_row_a_rare_word_outweighs_common_ones():
    rows = [
        Record(ask(f"What is a {thing}?"), thing) for thing in ("stack", "queue", "tree", "set")
    ]
    rows += [Record(ask("Heap?"), "short"), Record(ask("Sort the list with one heap."), "long")]
    # With idf = ln(1 + 6 / rows): "stack" scores 3 * 0.92^2 / 2.51 = 1.00, and "short" 1.39.
    asked = [Record(ask(text), "") for text in ("What is a heap?", "Is a set a tree or a set?")]
    assert nearest_answers(asked, rows) == ["short", "tree"]


def test_copying_is_scored_from_training_rows_only(tmp_path, tiny):
    rows = [{"ask": f"Q{n}", "tell": f"A{n}"} for n in range(40)]
    flags = {"prompt_column": "ask", "response_column": "tell", "val_fraction": 0.4}
    train_sft(write_jsonl(tmp_path / "d.jsonl", rows), "sft", max_steps=1, model=tiny, **flags)
    assert evaluate_models(models=["sft"], max_new_tokens=1)["nearest_row"]["rouge_l"]["value"] == 0
    test = [{"question": f"{row['ask']} please", "answer": row["tell"]} for row in rows]
    summary = evaluate_models(write_jsonl(Path("t.jsonl"), test), models=["sft"], max_new_tokens=1)
    assert (
        summary["nearest_row"]["rouge_l"]["value"]
        == len(load_data(DataSettings(), "sft").train) / 40
    )


def test_replies_are_ranked_by_their_change_in_reward_and_then_in_rouge_l():
    moves = [(0.5, 1, "x"), (0.5, 1, "a"), (1, 1, "x"), (1, 0, "a"), (1, 1, "a"), (None, None, "x")]

    def reply(reward, text):
        return {"answered": True, "stops": True, "reward": reward, "greedy": text, "right": None}

    replies = [
        {"answer": "a", "response": None, "replies": {"A": reply(old, "x"), "B": reply(new, text)}}
        for old, new, text in moves
    ]
    found = extremes({"from": "A", "to": "B"}, replies)
    assert found == {"gained": [1, 0], "lost": [3], "fixed": [], "broke": []}


def test_only_a_base_model_that_never_stops_is_spared_most_prompts(pairs, lively, monkeypatch):
    def replies(reward="rouge-l", **options):
        summary = evaluate_models(max_new_tokens=3, reward=reward, **options)
        found = (next(iter(row["replies"].values())) for row in summary["replies"])
        return [reply | {"confidence": None} for reply in found]  # its last digits vary by batch

    train_sft(pairs, max_steps=1, model=lively, val_fraction=0.6)
    few, whole = replies(), replies(models=[lively, "checkpoints/sft"])
    assert all(reply["answered"] for reply in whole) and len(whole) > 30
    same = [a["greedy"] == b["greedy"] for a, b in zip(few, whole, strict=True) if a["answered"]]
    assert same == [True] * 23
    assert all(reply["answered"] for reply in replies("exact-match"))  # each may be fixed

    monkeypatch.setattr("support.lm.templates.Template.has_stopped", lambda _, ids: ids[-1] % 2)
    assert replies() == replies(models=[lively, "checkpoints/sft"])


@pytest.mark.untrimmed
def test_one_entry_adds_a_metric_to_the_whole_report(facts, tiny, lively, monkeypatch, capsys):
    def characters(row):
        return None if row.record.reply == "No." else len(row.greedy.text)

    monkeypatch.setitem(FIGURES, "characters", Figure("Characters", ".1f", of_prompt=characters))
    summary = evaluate_models(facts, models=[tiny, lively], max_new_tokens=4)
    label = Path(lively).name
    counted = [row for row in summary["replies"] if row["answer"] not in (None, "No.")]
    lengths = [len(row["replies"][label]["greedy"]) for row in counted]
    assert len(lengths) == 7
    assert value(summary, label, "characters") == pytest.approx(np.mean(lengths))
    assert "characters" in summary["differences"][0]["figures"]
    assert "Characters" in capsys.readouterr().out
    assert "Characters" in Path("reports/report.html").read_text(encoding="utf-8")


def test_a_reference_gives_the_same_metrics_whether_or_not_it_is_compared(pairs, tiny, lively):
    options = {"reference": tiny, "max_new_tokens": 4, "max_rows": 12}
    among, apart = (
        evaluate_models(pairs, models=models, **options)["models"][Path(lively).name]["figures"]
        for models in ([tiny, lively], [lively])
    )
    assert {"kl", "preference_accuracy"} <= apart.keys()
    assert among == apart


def test_a_difference_is_one_figure_less_the_other_even_if_a_model_skipped_rows():
    # Newcombe (1998), table II: 56 of 70 less 48 of 80 is 0.2, from 0.0524 to 0.3339.
    before = mean_of([1] * 48 + [0] * 32)
    after = mean_of([0] * 14 + [1] * 56) + [(0, 0)] * 10
    expected = {"value": 0.2, "low": 0.0524, "high": 0.3339}
    assert difference(before, after) == pytest.approx(expected, abs=1e-4)


def test_every_row_of_the_table_adds_up(pairs, lively):
    train_sft(pairs, learning_rate=3e-3, max_steps=5, model=lively, val_fraction=0.6)
    summary = evaluate_models(max_new_tokens=6, reward="rouge-l")
    assert summary["models"]["base"]["answered"] < summary["models"]["SFT"]["answered"]
    for name, change in summary["differences"][0]["figures"].items():
        before, after = (value(summary, model, name) for model in ("base", "SFT"))
        assert change["value"] == pytest.approx(after - before), name


def test_sampling_and_scoring_show_progress_on_a_terminal(facts, tiny, monkeypatch, capsys):
    monkeypatch.setattr("support.console.console", Console(force_terminal=True, width=100))
    monkeypatch.setenv("TERM", "xterm")
    evaluate_models(facts, models=[tiny], max_new_tokens=2)
    shown = capsys.readouterr().out
    assert re.search("Sampling.*11/11", shown) and re.search("Scoring.*8/8", shown)


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    """Each fact is asked with its own answer among three others."""
    groups = [FACTS[:4], FACTS[4:8]]
    rows = [
        {"question": question, "choices": [answer for _, answer in group], "answer": place}
        for group in groups
        for place, (question, _) in enumerate(group)
    ]
    file = write_jsonl(tmp_path / "quiz.jsonl", rows)
    monkeypatch.setattr("support.evaluation.multiple_choice._FILE", file)
    return rows


@pytest.mark.parametrize("metric", ["multiple_choice", "calibrated_choice"])
def test_multiple_choice_picks_as_the_naive_formula_does(facts, lively, quiz, metric):
    model, tokenizer = load_plainly(lively), load(lively)[1].tokenizer

    def log_prob(question, choice):
        prompt = tokenizer.encode(f"### Instruction:\n{question}\n\n### Response:\n")
        reply = tokenizer.encode(choice)
        labels = torch.tensor([[-100] * len(prompt) + reply])
        return -model(torch.tensor([prompt + reply]), labels=labels).loss.item() * len(reply)

    def score(question, choice):
        if metric == "multiple_choice":
            return log_prob(question, choice) / len(choice)
        usual = [log_prob(row["question"], choice) for row in quiz if choice in row["choices"]]
        return log_prob(question, choice) - np.mean(usual)

    for row in quiz:  # so that only the same pick as ours is right, on all eight
        row["answer"] = int(np.argmax([score(row["question"], each) for each in row["choices"]]))
    write_jsonl(multiple_choice._FILE, quiz)
    summary = evaluate_models(facts, models=[lively], max_new_tokens=2, multiple_choice=True)
    assert value(summary, Path(lively).name, metric) == 1


def test_multiple_choice_finds_facts_that_were_learned_and_is_off_by_default(facts, tiny, quiz):
    train_sft(facts, learning_rate=3e-3, max_steps=120, batch_size=8, model=tiny, val_fraction=0)
    new = write_jsonl(Path("new.jsonl"), [{"instruction": "Why?", "response": "So."}])
    summary = evaluate_models(new, max_new_tokens=2, multiple_choice=True)
    assert value(summary, "base", "multiple_choice") <= 0.5
    assert value(summary, "SFT", "multiple_choice") == 1
    assert value(summary, "SFT", "calibrated_choice") == 1
    assert "chance is 25%" in Path("reports/report.html").read_text(encoding="utf-8")
    summary = evaluate_models(new, max_new_tokens=2)
    assert "multiple_choice" not in summary["models"]["SFT"]["figures"]
    assert summary["chance"] is None
