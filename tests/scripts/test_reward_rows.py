"""What a reward gets from a row, and the rows that it cannot score."""

import re
import sys
from itertools import product
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
from conftest import load, read_jsonl, read_rows, write_jsonl

from dpo_train import DPOSettings, record_reference, recorded_log_probs, reply_log_probs, train_dpo
from evaluate import evaluate_models
from grpo_train import train_grpo
from rewards import REWARDS
from rollouts import greedy_metrics
from support.checkpoint.run_file import read_run
from support.data.loading import load_data
from support.errors import UserError
from support.reward.answers import is_an_answer
from support.reward.loading import load_reward
from support.rows.records import Record, ask

WORKED = [
    {"question": f"Halve {2 * n}.", "solution": f"Half of it is {n}.", "answer": str(n)}
    for n in range(40)
]


def file_of(rows):
    return write_jsonl(Path("rows.jsonl"), rows)


def test_rewards_and_exact_match_get_the_answer_beside_a_worked_reply(tiny, monkeypatch):
    [record] = read_rows(WORKED[7]).records
    assert load_reward("exact-match", REWARDS).of_each(record, ["7", record.reply]) == [1, 0]

    template = load(tiny)[1]
    monkeypatch.setattr(
        "rollouts.stream_tokens",
        lambda _, prompts, *__, **___: product(range(len(prompts)), template.encode_reply("7")),
    )
    run = MagicMock(template=template, tools=None)
    assert greedy_metrics([record], None, 4, run)["exact_match"] == 1
    summary = evaluate_models(file_of(WORKED[6:8]), models=[tiny], reward="exact-match")
    [figures] = (model["figures"] for model in summary["models"].values())
    assert figures["exact_match"]["value"] == figures["reward"]["value"] == 0.5
    assert [row["answer"] for row in summary["replies"][-2:]] == ["6", "7"]


@pytest.mark.parametrize(
    ("reward", "key"), [("final-number", "solution"), ("exact-match", "answer")]
)
def test_dpo_chooses_the_worked_reply_if_the_reward_accepts_it_and_else_the_answer(
    tiny, monkeypatch, reward, key
):
    wrong = load(tiny)[1].encode_reply("No.")
    monkeypatch.setattr("dpo_pairs.generate_tokens", lambda _, asked, *__: [wrong] * len(asked))
    train_dpo(tiny, "out", file_of(WORKED), reward=reward, max_steps=1, check_prompts=0)
    chosen = {pair["prompt"]: pair["chosen"] for pair in read_jsonl(Path("out.pairs.jsonl"))}
    assert len(chosen) == 8
    assert chosen.items() <= {row["question"]: row[key] for row in WORKED}.items()


@pytest.mark.parametrize(("answer", "reward"), [("12", "final-number"), ("even", "no-repeats")])
def test_worked_replies_do_not_get_exact_match_by_default(tiny, answer, reward):
    data = file_of([row | {"answer": answer} for row in WORKED])
    assert load_data(DPOSettings(data=data), tiny).settings.reward == ((reward, 1),)


ROW = {"question": "Reach 11.", "response": "2 + 9", "Numbers": [2, 5, 9], "the target": 11}
QUICK = {"max_steps": 1, "group_size": 2, "max_new_tokens": 3, "check_prompts": 0}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("reply, numbers, the_target", ["So.", [2, 5, 9], 11]),
        ("numbers, reply, the_target", [[2, 5, 9], "So.", 11]),
        ("answer, /, *, reply, prompt", ["2 + 9", "So.", "Reach 11."]),
        ("reply, scale=2, the_target=0", ["So.", 2, 11]),
        ("reply", ["So."]),
        ("p, reply, gold", ["Reach 11.", "So.", "2 + 9"]),
        ("question, response, numbers", ["Reach 11.", "So.", "2 + 9"]),  # all three are columns
        ("question, answer, reference", ["Reach 11.", "So.", "2 + 9"]),
    ],
)
def test_parameters_are_filled_by_name_and_three_without_a_reply_by_order(parameters, expected):
    seen, names = [], ", ".join(re.findall(r"[a-z_]+", parameters))
    reward = eval(f"lambda {parameters}: seen.extend([{names}]) or 1", {"seen": seen})
    load_reward(reward, REWARDS)(read_rows(ROW).records[0], "So.")
    assert seen == expected


def test_a_first_parameter_called_instruction_gets_the_whole_prompt():
    [record] = read_rows({"instruction": "Add.", "input": "2, 9", "output": "11"}).records
    assert load_reward(lambda instruction, reply, a: "2, 9" in instruction, REWARDS)(record, "")


def test_keyword_arguments_take_the_rest_of_the_row():
    reward = load_reward(lambda reply, **row: row["the_target"] + len(row["prompt"]), REWARDS)
    assert reward(read_rows(ROW).records[0], "So.") == 11 + 9


@pytest.mark.parametrize(
    "reward",
    [
        lambda completions, **kwargs: 0,
        lambda prompts, completions, answer, **kwargs: 0,
        lambda data_source, solution_str, ground_truth, extra_info=None: 0,
        lambda solution_str, ground_truth, method="strict": 0,
        lambda completion, answer, prompt: 0,
        lambda prompt, answer, response: 0,
    ],
)
def test_a_function_for_another_tool_is_refused(reward):
    with pytest.raises(UserError, match="call one of them reply"):
        load_reward(reward, REWARDS)


@pytest.mark.parametrize("reward", [lambda reply, target: 0, lambda prompt, reply, target: 0])
def test_a_row_without_a_column_that_the_reward_takes_is_named(tiny, reward):
    data = file_of([{"question": "Reach 3.", "target": 3}, {"question": "Reach it."}])
    with pytest.raises(UserError, match=r'line 2: .* takes "target"'):
        train_grpo(tiny, "out", data, reward=reward, val_fraction=0, **QUICK)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ([1, 7], "[1,7]", "[7, 1]"),
        ({"a": 1, "b": "é"}, '{"b":"é", "a":1}', '{"a": true, "b": "é"}'),
    ],
)
def test_an_answer_may_be_a_list_or_an_object(answer, right, wrong):
    [record] = read_rows(
        {"question": "Which?", "answer": answer}, needs_reply=False, answer_list="one"
    ).records
    assert load_reward(lambda p, r, given: given == answer, REWARDS)(record, "") == 1
    assert load_reward("exact-match", REWARDS).of_each(record, [right, wrong, "["]) == [1, 0, 0]
    assert load_reward("rouge-l", REWARDS)(record, record.answer_text) == 1


def near(reply, answer):
    return -abs(len(reply) - int(answer))


@pytest.mark.parametrize("train", [train_dpo, train_grpo])
@pytest.mark.parametrize(
    ("reward", "answer"), [(near, "odd"), ("final-number", "odd"), ("exact-match", None)]
)
def test_a_row_that_cannot_be_scored_is_found_before_training_or_skipped(
    lively, capsys, train, reward, answer
):
    rows = [{"question": f"Count to {n}.", "answer": str(n)} for n in range(20)]
    data = file_of([*rows, {"question": "Is 7 odd?", "answer": answer}])
    options = {"reward": reward, "val_fraction": 0, "check_prompts": 0, "max_new_tokens": 3}
    options |= {"batch_size": 21, "max_steps": 1}
    with pytest.raises(UserError, match=r"line 21: .*--skip-bad-rows to go on without 1 such row"):
        train(lively, "out", data, **options)
    assert not Path("out").exists()

    with patch("support.reward.feedback.GroupReport.watch"):  # a random model gets none right
        train(lively, "out", data, skip_bad_rows=True, **options)
    assert "skipped 1 bad row" in capsys.readouterr().out
    trained_on = read_run("out").trained_on
    assert trained_on
    assert Record(ask("Is 7 odd?"), "").key not in trained_on


def test_rows_are_not_skipped_if_none_would_be_left(tiny):
    with pytest.raises(UserError, match=r"line \d+: The reward near raised ValueError") as caught:
        data = file_of([row | {"answer": "odd"} for row in WORKED])
        train_grpo(tiny, "out", data, reward=near, skip_bad_rows=True)
    assert "--skip-bad-rows" not in str(caught.value)


def test_evaluation_skips_a_row_that_cannot_be_scored_if_told_to(tiny):
    data = file_of([*WORKED[:2], {"question": "Is 7 odd?", "answer": "odd"}])
    options = {"models": [tiny], "reward": near, "max_new_tokens": 2}
    with pytest.raises(UserError, match="line 3"):
        evaluate_models(data, **options)
    assert evaluate_models(data, skip_bad_rows=True, **options)["rows"] == 2


def test_a_resume_that_skips_a_row_scores_its_new_pairs_by_the_reference(lively):
    def reward(reply, question):
        if question == unreadable or fails:
            raise ValueError
        return len(reply)

    def check(*_):
        nonlocal fails
        fails, checks[:] = len(checks) == 1, [*checks, 1]
        return {"check_reward": reward("", ""), "check_stops": 1.0}

    def record(model, steps, others, run):
        record_reference(model, steps, others, run)
        pairs = [pair for step in steps for pair in step]
        own = reply_log_probs(model, pairs).flatten().tolist()
        assert recorded_log_probs(pairs).flatten().tolist() == pytest.approx(own, abs=1e-3)
        trained.append(pairs)

    unreadable, fails, checks, trained = None, False, [], []
    flags = {"reward": reward, "max_steps": 2, "max_new_tokens": 3, "check_prompts": 2}
    with patch("dpo_train.record_reference", record), patch("dpo_train.self_check", check):
        with pytest.raises(ValueError):
            train_dpo(lively, "out", file_of(WORKED), **flags)
        unreadable, fails = trained[0][0].record.columns["question"], False
        train_dpo(lively, "out", "rows.jsonl", resume=True, skip_bad_rows=True, **flags)
    assert len(trained) == 2


@pytest.mark.parametrize(
    "reward", ["exact-match", "rouge-l", lambda reply, answer: reply == answer]
)
@pytest.mark.parametrize("key", ["answers", "answer"])
def test_any_of_several_right_answers_is_right(key, reward):
    row = {"question": "Who wrote it?", key: ["Ann Lee", "Lee"]}
    [record] = read_rows(row, answer_list="several").records
    assert load_reward(reward, REWARDS).of_each(record, ["Ann Lee", "Lee", "Bo"]) == [1, 1, 0]
    assert [is_an_answer(reply, record) for reply in ("Lee", "Ann")] == [True, False]


def test_a_reward_gets_the_worked_reply_as_response_under_any_name():
    [record] = read_rows({"instruction": "Q", "output": "SELECT 1", "answer": [[1]]}).records
    assert load_reward(lambda reply, response=None: reply == response, {})(record, "SELECT 1") == 1


@pytest.mark.parametrize("score", [-sys.float_info.max, 1e16, 10**400])
def test_a_reward_too_large_to_average_is_refused_in_words(score):
    with pytest.raises(UserError, match=r"no further from 0 than 1e\+15"):
        load_reward(lambda reply: score, {})(read_rows(WORKED[0]).records[0], "a")
