"""What a reward gets from a row, and the rows that it cannot score."""

from pathlib import Path

import pytest
from conftest import load, read_jsonl, read_rows, write_jsonl

from dpo_train import DPOSettings, train_dpo
from evaluate import evaluate_models
from rewards import REWARDS
from support.evaluation.scoring import load_reward
from support.run.data import load_data
from utils import greedy_metrics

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
    for module in ("utils", "evaluate"):
        monkeypatch.setattr(
            f"{module}.generate_replies",
            lambda _, __, prompts, *rest: [template.encode_reply("7")] * len(prompts),
        )
    assert greedy_metrics(None, template, [record], None, 4)["exact_match"] == 1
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
    assert load_data(DPOSettings(data=data), tiny).settings.reward == reward
