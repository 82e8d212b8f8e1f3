"""--tools in each script that takes it, and the tasks of chapter 9."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import (
    ADDING,
    MARKUP,
    adding,
    assert_same_metrics,
    assert_same_weights,
    read_jsonl,
    signal_during,
    trim_extras,
    write_jsonl,
)

import generate
from evaluate import evaluate_models
from grpo_train import train_grpo
from rejection_train import train_rejection
from sft_train import train_sft
from support.checkpoint.run_file import read_metrics, read_run
from support.errors import Stopped, UserError
from tool_use import cars, course, sums
from tool_use.cars_tools import query
from tool_use.reward import says_the_answer
from tool_use.sums_tools import calculate

PRACTICE = {"tools": "tools.py", "max_steps": 3, "batch_size": 2, "group_size": 4}
PRACTICE |= {"val_fraction": 0, "check_prompts": 0, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def _taught(tmp_path_factory, tiny):
    """A tiny model that has learned to call `add`, though not always with the right numbers."""
    folder = tmp_path_factory.mktemp("caller")
    (folder / "tools.py").write_text(ADDING)
    rows = [{"messages": adding(a, b)} for a in (1, 2) for b in (1, 2, 3)]
    with pytest.MonkeyPatch.context() as patch:
        trim_extras(patch)
        patch.chdir(folder)
        options = {"max_steps": 120, "learning_rate": 1e-2, "batch_size": 2, "precision": "fp32"}
        options |= {"template": "instruction", "val_fraction": 0, "device": "cpu"}
        train_sft(
            write_jsonl(Path("w.jsonl"), rows), "sft", model=tiny, tools="tools.py", **options
        )
    return folder


@pytest.fixture
def questions(_taught):
    shutil.copytree(_taught, ".", dirs_exist_ok=True)
    rows = [{"question": f"{a}+{b}", "answer": str(a + b)} for a in (3, 4) for b in (1, 2, 3)]
    return write_jsonl(Path("q.jsonl"), rows)


def varied(reply, messages):
    return sum(map(ord, json.dumps(messages))) % 7


@pytest.mark.parametrize("train", [train_grpo, train_rejection])
def test_a_stopped_run_with_tools_resumes_to_the_same_weights(train, questions):
    train("sft", "straight", questions, reward=varied, **PRACTICE)
    with signal_during(2), pytest.raises(Stopped):
        train("sft", "stopped", questions, reward=varied, **PRACTICE)
    Path("tools.py").write_text(ADDING + "# changed")
    with pytest.raises(UserError, match="the file of --tools changed"):
        train("sft", "stopped", questions, reward=varied, resume=True, **PRACTICE)
    Path("tools.py").write_text(ADDING)
    train("sft", "stopped", questions, reward=varied, resume=True, **PRACTICE)

    assert_same_weights("straight", "stopped", tolerance=0)
    assert_same_metrics("straight", "stopped")
    first = read_metrics("straight")[0]
    assert first["calls"] > 0.5 and first["grad_norm"] > 0
    assert read_run("straight").settings["tools"] == str(Path("tools.py").resolve())
    assert str(Path.cwd()) not in Path("straight/run.json").read_text()


def test_a_reward_may_ask_for_the_messages_and_gets_each_episodes_own(questions):
    def note(reply, messages):
        seen.append((reply, messages))
        return len(seen) % 2

    seen = []
    train_rejection("sft", "out", questions, reward=note, **PRACTICE)
    worked = [(reply, chat) for reply, chat in seen if "tool_calls" in chat[1]]
    assert len(worked) > 6
    for reply, (asked, call, result, *_, last) in worked:
        assert asked["role"] == "user" and last == {"role": "assistant", "content": reply}
        if not result["content"].startswith("Error"):
            numbers = call["tool_calls"][0]["function"]["arguments"].values()
            assert result["content"] == str(sum(numbers))


@pytest.mark.parametrize("tools", ["tools.py", None])
def test_a_reward_sees_a_worked_rows_calls_only_if_the_model_did(tools, questions, capsys):
    def note(prompt, reply, messages):
        seen.append((prompt, messages[-1]["content"] == reply, len(messages)))
        return len(seen) % 2

    seen, rows = [], [{"messages": adding(7, 7), "tools": [{"name": "add"}]}]
    options = PRACTICE | {"tools": tools, "max_steps": 1, "max_turns": 3}
    train_rejection("sft", "out", write_jsonl(Path("t.jsonl"), rows), reward=note, **options)
    prompt, is_the_episodes, turns = seen[-1]
    assert (prompt == "7+7" and is_the_episodes) if tools else ("14" in prompt and turns == 4)
    assert ("--tools tools.py --max-turns 3" in capsys.readouterr().out) == bool(tools)


def test_the_report_shows_calls_as_text_and_a_worked_row_gives_nothing_away(questions):
    Path("tools.py").write_text(
        ADDING.replace("return a + b", f"raise ValueError({MARKUP[:40]!r})")
    )
    worked = write_jsonl(Path("t.jsonl"), [{"messages": adding(3, n)} for n in (1, 2)])
    found = evaluate_models(worked, models=["sft"], tools="tools.py", max_turns=2, samples=2)
    figures, row = found["models"]["sft"]["figures"], found["replies"][-1]
    assert (figures["calls"]["value"], figures["failed_calls"]["value"]) == (1, 1)
    assert {"calls", "failed_calls"} <= {*found["leading"]} and row["prompt"] == "3+2"
    call, result = row["replies"]["sft"]["transcript"]
    assert call.startswith("<call>add {") and result == f"<result>Error: {MARKUP[:40]}"
    page = Path("reports/report.html").read_text(encoding="utf-8")
    assert "&lt;result&gt;Error: &lt;img" in page and MARKUP[:12] not in page


def test_a_file_of_tools_runs_only_when_it_is_named(questions, capsys):
    Path("tools.py").write_text(ADDING + "open('ran', 'w').close()")
    found = evaluate_models(questions, models=["sft"])
    generate.answer(["1+2"], "sft")
    assert not Path("ran").exists() and "calls" not in found["leading"]
    assert capsys.readouterr().err.count("pass --tools tools.py") == 2


def test_generate_shows_each_call_apart_from_the_reply_and_answers_a_file(questions, capsys):
    usual = {"model": "sft", "tools": Path("tools.py")}
    generate.main(generate.GenerateSettings(prompt="1+2", **usual))
    said = capsys.readouterr()
    call, result = said.err.splitlines()
    assert result == f"<result>{sum(json.loads(call.removeprefix('<call>add ')).values())}"
    assert [said.out.strip()] == generate.answer(["1+2"], **usual)
    generate.main(generate.GenerateSettings(data=(questions,), **usual))
    assert all(row["stops"] and row["reply"].isdigit() for row in read_jsonl(Path("answers.jsonl")))


def test_a_model_that_knows_labels_may_still_call_its_tools(tiny):
    Path("tools.py").write_text(ADDING)
    rows = [{"question": f"Is {n} odd?", "answer": "yes" if n % 2 else "no"} for n in range(20)]
    train_sft(write_jsonl(Path("d.jsonl"), rows), "out", model=tiny, max_steps=1, val_fraction=0)
    assert generate.answer(["?"], "out")[0] in ("yes", "no")
    assert generate.answer(["?"], "out", tools="tools.py", max_new_tokens=9)[0] not in ("yes", "no")


@pytest.mark.parametrize("task", [cars, sums])
def test_a_task_shares_no_question_between_files_and_has_no_answer_worth_guessing(
    task, monkeypatch
):
    monkeypatch.setattr("practice.main", lambda settings: None)
    monkeypatch.setattr(course, "ROWS", {"worked": 24, "test": 120})
    settings = cars.CarsSettings() if task is cars else sums.SumsSettings()
    task.main(settings)
    worked, test = (read_jsonl(settings.task / f"{name}.jsonl") for name in course.ROWS)
    assert not {row["messages"][0]["content"] for row in worked} & {r["question"] for r in test}
    answers = [row["answer"] for row in test]
    assert max(map(answers.count, answers)) <= 4
    for row in worked:
        *_, result, reply = row["messages"]
        assert result["content"] == row["answer"]
        assert says_the_answer(reply["content"], row["answer"])


def test_neither_a_list_of_guesses_nor_the_whole_table_pays():
    assert says_the_answer("They cost $1,234.5 in all.", "1234.5")
    assert not any(
        says_the_answer(each, "12") for each in ("11, 12 or 13", "112", "AB-0012", "-12")
    )
    cars.write_database()
    with pytest.raises(ValueError, match="more than 5 rows"):
        query("SELECT * FROM cars")


def test_the_calculator_does_arithmetic_and_nothing_else():
    assert (calculate("(2 + 3) * -4"), calculate("7 / 2"), calculate("8 / 2")) == (
        "-20",
        "3.5",
        "4",
    )
    for text in ("9 ** 9 ** 9", "open('x')", "'a' * 9"):
        with pytest.raises(ValueError, match="use only numbers"):
            calculate(text)
