"""practice.py: one SFT model, the methods and their control, scored on the same rows."""

import json
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from conftest import write_jsonl

import practice
import rejection_train
from practice import PracticeSettings
from support.checkpoint.run_file import read_run
from support.errors import UserError
from support.evaluation.metrics import Reply

FILES = ("worked", "practice", "validation", "test", "hard")


@pytest.fixture
def settings(tiny, monkeypatch):
    Path("task").mkdir()
    for name in FILES:
        rows = [{"instruction": f"{name} {n}?", "response": f"It is {n}."} for n in range(12)]
        rows = [row | {"kind": "early" if n < 4 else "late"} for n, row in enumerate(rows)]
        write_jsonl(Path("task", f"{name}.jsonl"), rows)
    Path("mine.py").write_text("def odd(reply): return len(reply) % 2")
    for name, method in practice.METHODS.items():
        short = {"max_steps": 2, "batch_size": 4}
        # Long enough for replies to end, as only those can be right.
        short |= {"max_steps": 30, "learning_rate": 5e-3} if name == "sft" else {}
        monkeypatch.setitem(practice.METHODS, name, partial(method, **short))
    usual = {"task": Path("task"), "model": str(tiny), "reward": "mine.py:odd"}
    return lambda **changes: PracticeSettings(**usual | changes)


def reply(template, text, stops=True):
    return Reply(template.encode_reply(text)[: None if stops else -1], text, stops)


@pytest.mark.untrimmed
def test_every_method_starts_from_one_sft_model_and_is_scored_on_the_same_rows(
    settings, monkeypatch
):
    def write_replies(model, template, prompts, sampling, tools):
        right = next(counts)
        return [reply(template, "x" if n < right else "xx", n != 0) for n in range(len(prompts))]

    counts = iter([4, 7, 10, 4, 1] * 2)  # but the first reply never ends
    monkeypatch.setattr(practice, "write_replies", write_replies)
    practice.main(settings(methods=("rejection", "dpo", "grpo")))

    folder = Path("reports/practice")
    results = json.loads((folder / "results.json").read_text())
    test = results["files"]["test"]
    assert list(results["files"]) == ["test", "hard"]
    assert [12 * each["right"]["value"] for each in test.values()] == pytest.approx([3, 6, 9, 3, 0])
    assert test["rejection"]["over_sft"]["value"] == pytest.approx(6 / 12)
    assert test["rejection"]["over_control"]["value"] == pytest.approx(3 / 12)
    assert [each["value"] for each in test["sft"]["kinds"].values()] == [0.75, 0]
    assert "over_control" not in test["control"]
    assert test["dpo"]["replies"][1] == {"prompt": "test 1?", "reply": "x", "right": True}
    for name in ("control", "rejection", "dpo", "grpo"):
        run = read_run(folder / name)
        assert Path(run.parent).name == "sft"
        assert ("worked" if name == "control" else "practice") in Path(run.settings["data"][0]).name
        assert results["runs"][name]["seconds"] > 0
    assert (folder / "right_vs_time.png").stat().st_size


def test_under_a_sum_of_rewards_the_one_that_checks_the_answer_decides(settings, monkeypatch):
    def write_replies(model, template, prompts, sampling, tools):
        return [reply(template, f"It is {min(n, 4)}.") for n in range(len(prompts))]

    monkeypatch.setattr(practice, "write_replies", write_replies)
    practice.train_sft(
        "task/worked.jsonl", "reports/practice/sft", model=settings().model, max_steps=1
    )
    both = settings(reward=("exact-match", "one-sentence"))  # a right reply earns 2, a wrong one 1
    found = practice.examine(Path("task/test.jsonl"), ["sft"], both)
    assert [row["right"] for row in found["sft"]["replies"]] == [True] * 5 + [False] * 7


def test_it_resumes_once_its_reward_is_mended_and_keeps_the_supervised_models(settings, capsys):
    def fail_in_the_second_step(step, *rest):
        return sample(step, *rest) if step == 1 else int("broken")

    sample = rejection_train.sample_step
    with patch("rejection_train.sample_step", fail_in_the_second_step):
        with pytest.raises(ValueError) as failure:
            practice.main(settings())
        assert "--resume" in failure.value.__notes__[0]
    Path("mine.py").write_text("def odd(reply): return 1 - len(reply) % 2")
    practice.main(settings(resume=True))
    said = capsys.readouterr().out
    assert said.count("has already finished") == 2 and "Resuming from" in said


def test_a_task_that_lacks_a_file_is_refused_before_any_training(settings):
    Path("task/test.jsonl").unlink()
    with pytest.raises(UserError, match=r"task has no test\.jsonl"):
        practice.main(settings())
    assert not Path("reports/practice/sft").exists()
