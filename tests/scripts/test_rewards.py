"""The shipped rewards, the user's own, and the pairs that are made by them."""

import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_jsonl, write_jsonl

from dpo_train import DPOSettings, train_dpo
from evaluate import evaluate_models
from rewards import REWARDS
from support.cli import run_script
from support.errors import UserError
from support.evaluation.scoring import check_yield, load_reward
from support.evaluation.text_metrics import loops, repetition, rouge_l, words
from support.rows.records import Record, ask
from support.run.data import load_data
from support.run.run_file import read_run

ROW = Record(ask("Why?"), "Because.")


@pytest.mark.parametrize(
    ("name", "reply", "answer", "expected"),
    [
        ("no-repeats", "a b c a b c a", "", 3 / 5),
        ("no-repeats", "It is a tree.", "", 1),
        ("no-repeats", " \n", "", 0),
        ("one-sentence", " A stack holds 2.5 items, or more.\n", "", 1),
        ("one-sentence", 'It then prints the word "done."', "", 1),
        ("one-sentence", "A stack is a list. It has one open end.", "", 0),
        ("one-sentence", "A stack is a list with one end. It", "", 0),
        ("one-sentence", "A stack is a list with one", "", 0),
        ("one-sentence", "A stack is a list\nwith one open end.", "", 0),
        ("one-sentence", "Last in, first out.", "", 0),
        ("one-sentence", "and " * 25 + "on.", "", 0),
        ("one-sentence", "", "", 0),
        ("exact-match", " Cafe\u0301\nau lait\n", "Café\r\nau lait", 1),
        ("exact-match", "yes", "Yes", 0),
        ("valid-json", ' {"a": [1, null]}\n', "", 1),
        ("valid-json", '{"a": NaN}', "", 0),
        ("valid-json", '{"a": 1} Done.', "", 0),
        ("valid-json", "7", "", 0),
        ("valid-json", "[" * 100_000, "", 0),
        ("final-number", "3 boxes cost $1,200.50.", "#### 1200.5", 1),
        ("final-number", "It is 8-3", "3", 1),
        ("final-number", "It is -3", "3", 0),
        ("final-number", "x = \u22123", "-3", 1),
        ("final-number", "about .5", "0.50", 1),
        ("final-number", "1,2", "2", 1),
        ("final-number", "No idea.", "None.", 0),
        ("rouge-l", "b a", "a b", 0.5),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_each_reward_gives_the_value_worked_out_on_paper(name, reply, answer, expected):
    assert REWARDS[name]("", reply, answer) == pytest.approx(expected)


def test_words_are_found_in_chinese_japanese_and_hindi():
    assert words("栈是一种LIFO结构。") == ["栈", "是", "一", "种", "lifo", "结", "构"]
    assert words("データです") == list("データです")
    assert words("यह किताब है।") == ["यह", "किताब", "है"]
    assert words("Don't re-use snake_case, 2x!") == ["don", "t", "re", "use", "snake_case", "2x"]
    assert rouge_l("我喜欢猫", "我喜欢狗") == 0.75
    assert rouge_l("काम", "कीमा") == 0  # the same consonants
    assert repetition("我喜欢我喜欢") == 0.25
    assert loops("a b c d, a b c d") and not loops("a b c, a b c")


def test_a_reward_file_gets_prompt_reply_and_answer_and_may_import_its_neighbours(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my rules").mkdir()
    Path("my rules/beside_it.py").write_text("SEEN = ('Why?', 'So.', 'Because.')")
    source = "import beside_it\r\ndef f(*texts):\r\n    return texts == beside_it.SEEN\r\n"
    Path("my rules/own.py").write_text(source, encoding="utf-8-sig")
    assert load_reward(f"{Path('my rules/own.py').resolve()}:f", REWARDS)(ROW, "So.") == 1
    assert load_reward("Exact_Match", REWARDS).name == "exact-match"
    for number in (np.float32(2), torch.tensor(2.0), 2):
        assert load_reward(lambda *_, number=number: number, REWARDS)(ROW, "") == 2


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("exact", "folder, FILE.py:FUNCTION, or no-repeats, one-sentence"),
        ("own.py", "folder, FILE.py:FUNCTION"),
        ("none.py:f", "none.py does not exist"),
        ("own.py:g", 'no function "g"'),
        ("own.py:two", r"Make them \(prompt, reply, answer\)"),
        ("broken.py:f", r"broken.py does not run: SyntaxError .*line 1"),
    ],
)
def test_a_reward_that_cannot_be_used_is_refused_before_any_model_is_read(wanted, message):
    Path("own.py").write_text("def two(prompt, reply): return 1")
    Path("broken.py").write_text("def f(:")
    for step in (train_dpo, evaluate_models):
        with pytest.raises(UserError, match=message):
            step(reward=wanted)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (sys.exit, "raised SystemExit"),
        (lambda: math.nan, "returned nan"),
        (lambda: -math.inf, "returned -inf"),
        (lambda: "0.5", "returned '0.5'"),
        (lambda: None, "returned None"),
        (lambda: torch.ones(2), "returned tensor"),
    ],
)
def test_a_faulty_reward_is_named_with_the_reply(result, message):
    def judge(prompt, reply, answer):
        return result()

    with pytest.raises(UserError, match=f'judge {message}.* for the reply "So."'):
        load_reward(judge, REWARDS)(ROW, "So.")


@pytest.fixture
def questions(tmp_path):
    rows = [{"instruction": f"Question {n}?", "response": f"Answer {n}."} for n in range(80)]
    return write_jsonl(tmp_path / "questions.jsonl", rows)


def letters(prompt, reply, answer):
    return sum(map(str.isalpha, reply))


def test_dpo_raises_a_reward_that_is_given_as_a_function(questions, lively):
    options = {"max_new_tokens": 4, "reward": letters}
    train_dpo(lively, "dpo", questions, learning_rate=3e-3, epochs=4, val_fraction=0.3, **options)
    pairs = read_jsonl(Path("dpo/pairs.jsonl"))
    assert all(letters("", p["chosen"], "") > letters("", p["rejected"], "") for p in pairs)
    assert read_run("dpo").settings["reward"] == "letters"

    summary = evaluate_models(models=[lively, "dpo"], **options)
    rows = [row["replies"] for row in summary["replies"][3:]]
    expected = np.mean([letters("", replies["dpo"]["greedy"], "") for replies in rows])
    assert summary["models"]["dpo"]["figures"]["reward"]["value"] == pytest.approx(expected)
    assert summary["differences"][0]["figures"]["reward"]["reading"] == "better"
    rejected = {pair["rejected"] for pair in read_jsonl(Path("dpo/held_out_pairs.jsonl"))}
    assert rejected
    assert rejected <= {replies[Path(lively).name]["greedy"] for replies in rows}


def test_a_reward_file_runs_only_when_the_command_names_it(questions, tiny, capsys):
    source = "open('ran', 'w').close()\ndef f(p, reply, a): return sum(map(str.isalpha, reply))\n"
    Path("own.py").write_text(source)
    flags = {"max_steps": 1, "max_new_tokens": 3}
    train_dpo(tiny, "dpo", questions, reward="own.py:f", **flags)
    Path("ran").unlink()
    summary = evaluate_models(models=["dpo"], max_new_tokens=2)
    with pytest.raises(UserError, match="The reward no-repeats gave 0 pairs"):
        train_dpo("dpo", "again", **flags)
    assert not Path("ran").exists()
    assert summary["reward"] == "no-repeats"
    assert "trained for the reward own.py:f" in capsys.readouterr().out

    Path("own.py").write_text(source + "# edited")
    with pytest.raises(UserError, match="the file of --reward changed"):
        train_dpo(tiny, "dpo", questions, reward="own.py:f", resume=True, **flags)

    path = Path("dpo/run.json")
    path.write_text(path.read_text().replace("own.py:f", "valid-json"))
    assert evaluate_models(models=["dpo"], max_new_tokens=2)["reward"] == "valid-json"
    assert json.loads(Path("reports/results.json").read_bytes())["reward"] == "valid-json"


@pytest.mark.parametrize(
    ("reward", "message"),
    [("exact-match", "no sample scored higher.*--pairs-from data"), ("no-repeats", "full marks")],
)
def test_a_named_reward_with_too_few_pairs_says_why(questions, tiny, monkeypatch, reward, message):
    monkeypatch.setattr("support.lm.templates.Template.decode_reply", lambda *_: "Fine.")
    with pytest.raises(UserError, match=f"gave 0 pairs.*{message}"):
        train_dpo(tiny, "out", questions, reward=reward, max_new_tokens=2)


def test_a_model_that_never_repeats_stops_the_default_run_with_that_cause(questions, lively):
    with pytest.raises(UserError, match=r"no-repeats gave 0 pairs.*full marks"):
        train_dpo(lively, "out", questions, max_new_tokens=2)  # too short to repeat three words
    assert not Path("out/model.safetensors").exists()


def test_with_a_reward_the_files_answer_is_chosen_only_where_it_scores_higher(questions, tiny):
    def odd(prompt, reply, answer):
        return reply == answer and int(answer[7:-1]) % 2

    flags = {"pairs_from": "data", "max_new_tokens": 4, "val_fraction": 0}
    train_dpo(tiny, "out", questions, reward=odd, **flags)
    numbers = [int(pair["chosen"][7:-1]) for pair in read_jsonl(Path("out/pairs.jsonl"))]
    assert len(numbers) > 30
    assert all(number % 2 for number in numbers)
    with pytest.raises(UserError, match="temperature pairs are not scored"):
        train_dpo(tiny, "out", questions, reward=odd, pairs_from="temperature")


@pytest.mark.parametrize(("unmended", "warns"), [(1, False), (3, True)])
def test_pairs_for_only_a_few_of_the_faults_are_pointed_out(instruction, capsys, unmended, warns):
    right, wrong = instruction.encode_reply(ROW.reply), instruction.encode_reply("No.")
    sides = [(right, wrong)] * 2 + [(right, right)] * 9 + [(wrong, wrong)] * unmended
    report_yield([ROW] * len(sides), sides, instruction, load_reward("exact-match", REWARDS))
    said = capsys.readouterr().out
    assert f"2 of the {len(sides)} prompts" in said
    assert (f"{unmended} more lack full marks" in said) == warns


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pairs_from": "reward"}, (2, 0.5, 4e-5)),
        ({"pairs_from": "reward", "epochs": 1}, (1, 0.5, 4e-5)),
        ({"pairs_from": "temperature"}, (1, 0, 1e-5)),
        ({}, (1, 0, 1e-5)),
    ],
)
def test_only_pairs_by_reward_train_longer_and_faster_by_default(pairs, tiny, options, expected):
    settings = load_data(DPOSettings(data=pairs, **options), tiny).settings
    assert (settings.epochs, settings.sft_weight, settings.learning_rate) == expected


def test_a_run_that_names_no_source_of_pairs_gets_the_defaults_of_the_one_it_uses(
    questions, lively, monkeypatch
):
    monkeypatch.setitem(REWARDS, "no-repeats", letters)  # on which this model's replies differ
    flags = {"max_new_tokens": 4, "batch_size": 1, "num_pairs": 12, "log_every": 1}
    train_dpo(lively, "dpo", questions, **flags)
    steps = [line for line in read_jsonl(Path("dpo/metrics.jsonl")) if "loss" in line]
    assert len(steps) == 2 * len(read_jsonl(Path("dpo/pairs.jsonl")))
    assert max(line["learning_rate"] for line in steps) == pytest.approx(4e-5)
    assert steps[0]["loss"] == pytest.approx(math.log(2) + 0.5 * steps[0]["sft_loss"], abs=1e-4)

    stored = json.loads(Path("dpo/run.json").read_bytes())
    expected = {"epochs": 2, "sft_weight": 0.5, "learning_rate": 4e-5}
    assert expected.items() <= stored["settings"].items()
    assert expected.items() <= stored["defaults"].items()
    with pytest.raises(UserError, match=r"--epochs was 2\.0 and is now 1\.0"):
        train_dpo(lively, "dpo", questions, epochs=1, resume=True, **flags)


def test_help_gives_the_defaults_that_pairs_by_reward_get(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["dpo_train.py", "--help"])
    with pytest.raises(SystemExit):
        run_script(pytest.fail, DPOSettings, "")
    said = capsys.readouterr().out
    for flag, value in (("epochs", "2"), ("sft-weight", "0.5"), ("learning-rate", "4e-5")):
        own = re.search(rf"--{flag} \{{None\}}.*?\(default:", said, re.DOTALL)
        assert value in own[0].split()
