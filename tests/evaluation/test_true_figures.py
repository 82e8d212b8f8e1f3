"""A score is on whole, unseen rows, by the model's own reward, and no surer than its evidence."""

import json
import math
import shlex
import shutil
from itertools import product
from pathlib import Path

import pytest
from conftest import assistant, pretrain, save_tiny, user, write_jsonl

import compare_methods
import evaluate
from dpo_train import train_dpo
from evaluate import evaluate_models
from grpo_train import train_grpo
from reward_train import train_reward
from rewards import REWARDS
from sft_train import train_sft
from support.errors import UserError
from support.evaluation.lineup import choose_lineup
from support.evaluation.metrics import (
    FIGURES,
    Reply,
    difference,
    estimate,
    judged_difference,
    mean_by_prompt,
    mean_of,
)
from support.evaluation.settings import EvaluateSettings

SFT = "checkpoints/sft"


def rows_of(numbers, answer="Yes.", **keys):
    return [{"instruction": f"Question {n}?", "response": answer, **keys} for n in numbers]


def file_of(rows, name="rows.jsonl"):
    return write_jsonl(Path(name), rows)


def sft(rows, model, **options):
    train_sft(file_of(rows), model=model, **{"max_steps": 1, "val_fraction": 0} | options)


def lineup_of(*models, **options):
    return choose_lineup(EvaluateSettings(models=list(models), **options), REWARDS, [Path(SFT)])


def share(right, rows):
    return mean_of([1] * right + [0] * (rows - right))


def bounds(found):
    return pytest.approx((found["low"], found["high"]), abs=1e-4)


def reading(gains, losses, rows):
    same = [0] * (rows - gains - losses)
    before, after = ([old] * gains + [1 - old] * losses + same for old in (0, 1))
    return judged_difference(mean_of(before), mean_of(after), FIGURES["exact_match"])["reading"]


# Intervals


@pytest.mark.parametrize(
    ("right", "rows", "low", "high"),
    [
        (0, 20, 0, 0.1611),  # 3.8415 / 23.8415
        (20, 20, 0.8389, 1),
        (10, 20, 0.2993, 0.7007),  # 0.5 +- 1.96 * sqrt(5 + 0.9604) / 23.8415
        (1, 10, 0.0179, 0.4042),  # (2.9207 +- 1.96 * sqrt(0.9 + 0.9604)) / 13.8415
        (1, 1, 0.2065, 1),  # 1 / 4.8415
    ],
)
def test_a_share_gets_wilsons_interval(right, rows, low, high):
    found = estimate(share(right, rows))
    assert found["value"] == right / rows
    assert bounds(found) == (low, high)


@pytest.mark.parametrize("right", [0, 3, 10])
def test_repeats_of_a_prompt_add_no_certainty(right):
    repeated = mean_by_prompt([n < right for n in range(20)] * 5, [str(n) for n in range(20)] * 5)
    assert estimate(repeated) == pytest.approx(estimate(share(right, 20)))


def test_rows_of_one_prompt_that_disagree_count_for_more_but_never_for_more_than_all():
    found = estimate([(1, 4), (2, 4), (3, 4), (2, 4)] * 5)
    assert found == pytest.approx(estimate(share(40, 80)))


def test_other_means_keep_the_bootstrap():
    before = mean_of([10, 80, 30, 60, 20, 90, 40, 70, 50, 50])
    after = mean_of([13, 82, 34, 61, 25, 92, 43, 69, 54, 57])
    assert [round(end) for end in estimate(before).values()] == [50, 35, 66]
    assert [round(end) for end in difference(before, after).values()] == [3, 2, 4]
    assert estimate(share(0, 20), may_be_share=False)["high"] == 0


def test_a_difference_of_shares():
    # With one gain and one loss added: 4/22 +- 1.96 * sqrt((6/22 - (4/22)^2) / 22)
    found = difference(share(0, 20), share(4, 20))
    assert found["value"] == 0.2
    assert bounds(found) == (-0.0228, 0.3864)


def test_it_takes_six_changes_to_call_one_real():
    assert {reading(gains, 0, rows) for gains in (4, 5) for rows in (10, 200)} <= {
        "within noise",
        "too few rows to tell",
    }
    assert (reading(6, 0, 200), reading(0, 6, 20)) == ("better", "worse")
    few = mean_of([0.3] * 5 + [0] * 45)
    assert (
        judged_difference(share(0, 50), few, FIGURES["reward"])["reading"] == "too few rows to tell"
    )


@pytest.mark.parametrize("changed", range(1, 21))
def test_luck_is_called_real_one_time_in_twenty_at_most(changed):
    real = [n for n in range(changed + 1) if reading(n, changed - n, 20) in ("better", "worse")]
    assert sum(math.comb(changed, gains) for gains in real) / 2**changed <= 0.05


def test_the_report_gives_wilson_for_rewards_and_baselines_but_not_for_kl(tiny, capsys):
    sft(rows_of(range(5), "No."), tiny)
    found = evaluate_models(file_of(rows_of(range(5, 25)), "new.jsonl"), models=[SFT])
    figures = found["models"]["sft"]["figures"]
    for each in (figures["exact_match"], figures["reward"], found["nearest_row"]["exact_match"]):
        assert bounds(each) == (0, 0.1611)
    assert bounds(figures["kl"]) == (0, 0)
    assert "0% (0% to 16%)" in capsys.readouterr().out


# Rows that were trained on


def test_trained_rows_are_left_out_of_any_file_and_under_any_system_prompt(tiny):
    sft(rows_of(range(4), system="Be kind."), tiny, output_dir="a")
    sft(rows_of(range(4, 6)), tiny, output_dir="b")
    test = file_of(rows_of(range(9), system="Be curt."), "test.jsonl")
    found = evaluate_models(test, models=["a", "b"], max_new_tokens=2)
    assert (found["rows"], found["left_out"]["rows_trained_on"]) == (3, 6)
    assert "leave out 6 rows that a model trained on" in Path("reports/report.html").read_text()


def test_so_are_pairs(tiny, pairs):
    sft(rows_of(range(50)), tiny)
    lineup = lineup_of(SFT, data=file_of(rows_of([99]), "test.jsonl"), pairs=pairs)
    assert (len(lineup.pairs), lineup.left_out["pairs_trained_on"]) == (10, 50)


def test_with_none_left_it_stops(tiny, pairs):
    sft(rows_of(range(60)), tiny)
    with pytest.raises(UserError, match=r"every row of rows.jsonl.*--data FILE.*--val-fraction"):
        evaluate_models()
    with pytest.raises(UserError, match=r"every pair of pairs.jsonl.*--pairs FILE"):
        evaluate_models(file_of(rows_of([99]), "test.jsonl"), pairs=pairs)


@pytest.mark.parametrize("choice", [{"keep_best": True}, {"patience": 2}, {}])
def test_rows_that_chose_the_weights_are_no_clean_test_even_of_a_later_model(tiny, choice):
    sft(rows_of(range(30)), tiny, val_fraction=0.3, **choice)
    train_sft(file_of(rows_of([50]), "more.jsonl"), "later", model=SFT, max_steps=1, val_fraction=0)
    for model in (SFT, "later"):
        lineup = lineup_of(model, data=file_of(rows_of(range(32)), "test.jsonl"))
        note = f"not a clean test. Training used {len(lineup.rows) - 2} of the {len(lineup.rows)} "
        assert [note in each for each in lineup.warnings] == [True] * len(choice)
    assert not lineup_of(SFT, data=file_of(rows_of([99]), "new.jsonl")).warnings


def test_a_pretraining_text_is_no_test(story):
    pretrain(story)
    with pytest.raises(UserError, match=r"pretrained on story\.txt"):
        evaluate_models(story, models=["out"])


# Lengths


def test_the_shipped_data_gets_64_tokens(gpt2_tokenizer):
    base = save_tiny("base", tokenizer=gpt2_tokenizer.hf, n_embd=8, n_layer=1, n_head=1)
    train_sft(model=base, max_steps=1, batch_size=1, val_fraction=0.01)
    assert lineup_of().max_new_tokens == lineup_of(base).max_new_tokens == 64
    assert lineup_of(max_new_tokens=9).max_new_tokens == 9


def test_all_models_score_the_same_whole_rows(tiny):
    short = save_tiny("short", "llama")  # it reads 256 tokens
    talk = [user("~" * 300), assistant("Noted."), user("Why?"), assistant("Because.")]
    rows = [*rows_of([1], "~" * 99), *rows_of([2], input="~" * 300), {"messages": talk}]
    lineup = lineup_of(tiny, short, data=file_of(rows))
    assert [[turn.text for turn in row.prompt] for row in lineup.rows] == [
        ["Question 1?"],
        ["Why?"],
    ]
    assert (lineup.left_out["rows_too_long"], lineup.max_new_tokens) == (1, 125)
    with pytest.raises(UserError, match=r"No row of rows\.jsonl fits the 256 tokens of short"):
        lineup_of(tiny, short, data=file_of(rows[1:2]))


# Replies that were cut off


def by_length(prompt, reply, answer):
    return len(reply)


@pytest.mark.parametrize("reward", ["exact-match", "no-repeats", by_length])
def test_a_reply_that_was_cut_off_never_comes_out_ahead(tiny, monkeypatch, capsys, reward):
    def write(model, template, prompts, *_):
        """One model ends on a wrong answer. The other has the right one when it is cut off."""
        ends = Path(model.name_or_path).name == "ends"
        text = "No." if ends else "Yes, it is."
        return [Reply(template.encode_reply(text, ends=ends), text, ends) for _ in prompts]

    monkeypatch.setattr(evaluate, "write_replies", write)
    models = [shutil.copytree(tiny, name) for name in ("ends", "goes-on")]
    found = evaluate_models(
        file_of(rows_of(range(12), "Yes, it is.")), models=models, reward=reward
    )
    figures = found["models"]["goes-on"]["figures"]
    assert figures["reward"]["value"] == figures["exact_match"]["value"] == 0
    lost = 0 if reward == "exact-match" else 3  # a reply that was wrong has nothing to lose
    assert (found["verdict"][0]["gained"], len(found["verdict"][0]["lost"])) == ([], lost)
    replies = found["replies"][-1]["replies"].values()
    assert [(r["stops"], r["sampled_stops"]) for r in replies] == [(True, True), (False, False)]
    assert "Sampled, does not stop" in Path("reports/report.html").read_text()
    assert "[does not stop]" in capsys.readouterr().out


def test_best_of_n_keeps_a_reply_that_ended(tiny, monkeypatch):
    sft(rows_of(range(20), "~" * 99), tiny, val_fraction=0.3)
    limits = []

    def sample(model, prompts, stop_ids, sampling, seed, unread):
        limits.append(sampling.max_new_tokens)
        return product(range(len(prompts)), [40, stop_ids[0]] if seed else [40] * 9)

    monkeypatch.setattr("rollouts.stream_tokens", sample)
    options = {"reward": by_length, "num_samples": 2, "dpo_betas": (), "grpo_betas": ()}
    compare_methods.main(compare_methods.MethodSettings(**options))
    results = json.loads(Path("reports/methods/results.json").read_text())["models"]
    assert limits == [125, 125]
    assert [(r["reward"]["value"], r["stops"]["value"]) for r in results.values()] == [
        (0.5, 0.5),
        (1, 1),
    ]


# The reward


@pytest.mark.parametrize(
    ("answer", "expected"),
    [('{"a": 1, "b": 2, "c": 3}', "exact-match"), ("It is a long story to tell.", "no-repeats")],
)
def test_a_model_with_no_reward_gets_the_default_of_dpo(tiny, answer, expected):
    assert lineup_of(tiny, data=file_of(rows_of(range(3), answer))).reward.name == expected


def grpo(model, reward, output_dir="grpo"):
    options = {"max_steps": 1, "max_new_tokens": 3, "group_size": 2, "val_fraction": 0.4}
    rows = file_of(rows_of(range(100, 112)))
    train_grpo(model, output_dir, rows, reward=reward, check_prompts=0, **options)


def test_a_model_is_judged_on_its_own_shipped_reward(tiny):
    grpo(tiny, "valid-json", "first")
    grpo(tiny, "rouge-l", "second")
    lineup = lineup_of("first", "second")
    assert lineup.reward.name == "rouge-l"
    assert lineup.warnings[-1].endswith("evaluate.py --models first second --reward valid-json")
    assert lineup_of("second", data=file_of([{"instruction": "New?"}], "new.jsonl")).reward is None


def test_a_reward_file_is_not_run_and_nothing_is_scored_in_its_place(tiny):
    source = "open('ran', 'w').close()\ndef size(prompt, reply, answer): return len(reply)\n"
    Path("mine.py").write_text(source)
    grpo(tiny, "mine.py:size")
    Path("ran").unlink()
    found = evaluate_models(models=[tiny, "grpo"], max_rows=3)
    assert not Path("ran").exists()
    assert found["reward"] is None
    assert "reward" not in found["models"]["grpo"]["figures"]
    words = shlex.split(found["warnings"][-1].partition("run: ")[2])
    assert words[-5:-1] == ["grpo", "--max-rows", "3", "--reward"]
    assert (
        "reward" in evaluate_models(models=["grpo"], reward=words[-1])["models"]["grpo"]["figures"]
    )


def test_a_reward_model_is_used_while_it_is_there_and_unchanged(tiny, pairs):
    train_reward(tiny, "judge", pairs, max_steps=1)
    grpo(tiny, "judge")
    lineup = lineup_of("grpo", pairs=pairs)
    assert Path(lineup.reward.name).name == "judge"
    assert lineup.left_out["pairs_trained_on"] == 60 - len(lineup.pairs) > 40
    train_reward(tiny, "judge", pairs, max_steps=2)
    assert lineup_of("grpo").reward is None
    shutil.rmtree("judge")
    assert "--reward" in lineup_of("grpo").warnings[-1]


def test_pairs_that_dpo_saved_are_still_ranked(tiny, pairs):
    train_dpo(tiny, jsonl_path=pairs, max_steps=1, check_prompts=0)
    lineup = lineup_of("checkpoints/dpo", data=file_of(rows_of([99])))
    assert lineup.pairs
    assert lineup.left_out["pairs_trained_on"] == 0
