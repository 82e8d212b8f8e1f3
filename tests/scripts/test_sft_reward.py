"""sft_train.py --reward scores the model's own replies, and --keep-best follows that score."""

import json
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from conftest import (
    assert_same_weights,
    load,
    load_plainly,
    write_jsonl,
)

from dpo_train import train_dpo
from grpo_train import train_grpo
from rewards import REWARDS
from sft_train import train_sft
from support.checkpoint.run_file import read_metrics, read_run
from support.errors import UserError
from support.evaluation.experiments import read_summary
from support.reward.loading import load_reward
from support.rows.reading import PROJECT
from support.rows.records import ask
from support.run.plot import plot_run

WORKED = [{"instruction": f"Q{n}?", "response": f"SELECT {n}", "answer": [[n]]} for n in range(12)]
ASKED = [{"instruction": f"New {n}?", "answer": [[n]]} for n in (2, 4)]
REPLIED = [row | {"response": f"SELECT {row['answer'][0][0]}"} for row in ASKED]


@pytest.fixture
def sft(tiny):
    def train(folder="out", rows=WORKED, held_out=REPLIED, **options):
        usual = {"model": tiny, "max_steps": 3, "warmup_steps": 0, "learning_rate": 1e-3}
        if held_out:
            usual["val_data"] = write_jsonl(Path("val.jsonl"), held_out)
        train_sft(write_jsonl(Path("rows.jsonl"), rows), folder, **usual | options)

    return train


def logged(name, folder="out"):
    lines = [read_run(folder).initial_metrics, *read_metrics(folder)]
    return [line[name] for line in lines if name in line]


def in_turn(*scores):
    """A reward that gives both validation rows these scores, one at each check."""
    left = iter([score for score in scores for _ in range(2)])
    return lambda reply: next(left)


def test_the_logged_reward_is_that_of_greedy_replies_by_transformers(sft, lively):
    def spelling(reply):
        return sum(map(ord, reply))

    sft(model=lively, reward=spelling, max_steps=1)
    model, template, scores = load_plainly("out"), load("out")[1], []
    for row in REPLIED:
        prompt = template.encode_prompt(ask(row["instruction"]))
        ids = torch.tensor([prompt])
        written = model.generate(ids, do_sample=False, max_new_tokens=read_run("out").reply_limit)
        scores.append(spelling(template.decode_reply(written[0, len(prompt) :].tolist())))
    assert logged("val_reward")[-1] == sum(scores) / 2 != logged("val_reward")[0]


def test_a_reward_and_the_rows_that_it_skips_change_neither_weights_nor_losses(sft, capsys):
    held_out = [*REPLIED, {"instruction": "No answer?", "response": "SELECT"}]
    options = {"held_out": held_out, "reward": lambda reply, answer: answer[0][0] + 0}
    with pytest.raises(UserError, match=r"val\.jsonl, line 3.*--skip-bad-rows"):
        sft(**options)
    assert not Path("out").exists()

    rows = [*WORKED, {"instruction": "Nor here?", "response": "No"}]
    sft(rows=rows, skip_bad_rows=True, **options)
    assert "2 of the 3 validation rows" in capsys.readouterr().out
    sft("plain", rows, held_out)
    assert_same_weights("out", "plain", tolerance=0)
    assert logged("val_loss") == logged("val_loss", "plain")
    assert (logged("val_reward"), logged("val_reward", "plain")) == ([3] * 4, [])
    assert read_summary(Path("out")).yardstick == read_summary(Path("plain")).yardstick


def test_a_held_out_answer_has_a_loss_only_if_the_model_learns_to_write_answers(sft, capsys):
    sft(held_out=ASKED, reward=["valid-json", (lambda reply, answer: answer[0][0], 0.5)])
    assert (logged("val_loss"), logged("val_reward")) == ([], [1.5] * 4)
    shown = capsys.readouterr()
    assert "validation:  reward 1.500  reward_valid_json 0.000" in shown.out
    assert "learned as JSON" not in shown.out + shown.err
    panels = plot_run(read_run("out").initial_metrics, read_metrics("out"), {}).axes
    assert list(panels[1].lines[0].get_ydata()) == [1.5] * 4

    bare = [{"instruction": row["instruction"], "answer": row["answer"]} for row in WORKED]
    sft("bare", bare, ASKED, reward="exact-match", max_steps=1)
    assert len(logged("val_loss", "bare")) == 2


@pytest.mark.parametrize(
    ("scores", "held_out", "rate", "kept"),
    [
        ((0, 3, 2, 0), REPLIED, 1e-3, 1),  # though the loss goes on falling
        ((3, 2, 2, 2), REPLIED, 1e-3, 0),
        ((0, 0, 0, 0), REPLIED, 3.0, 0),  # of equal rewards, the lowest loss
        ((0, 2, 2, 0), ASKED, 1e-3, 2),  # and with no loss, the latest
    ],
)
def test_keep_best_goes_by_reward_then_loss_then_step(sft, scores, held_out, rate, kept):
    sft(held_out=held_out, reward=in_turn(*scores), keep_best=True, learning_rate=rate)
    assert (logged("val_reward"), read_run("out").step) == (list(scores), kept)


def test_a_model_that_never_stops_gets_no_credit_for_saying_the_answer_on_the_way(sft):
    rows = [row | {"response": "Yes."} for row in WORKED]
    held_out = [{"instruction": f"New {n}?", "response": "Yes."} for n in range(2)]
    options = {"keep_best": True, "max_steps": 30, "learning_rate": 1e-2}
    sft(rows=rows, held_out=held_out, reward=lambda reply: "" in reply, **options)
    assert (logged("val_stops")[0], logged("val_reward")[0]) == (0, 0)
    assert (logged("val_reward")[-1], read_run("out").step) == (1, 30)


def test_a_check_answers_100_prompts_at_most(sft):
    prompts = []
    many = [{"instruction": f"New {n}?"} for n in range(103)]
    sft(held_out=many, reward=lambda prompt, reply: prompts.append(prompt) or 0, max_steps=1)
    assert (len(prompts), len(set(prompts))) == (200, 100)


def test_a_run_that_could_score_nothing_is_refused(sft, monkeypatch):
    with pytest.raises(UserError, match="--reward needs validation rows"):
        sft(held_out=None, reward="no-repeats", val_fraction=0)
    with pytest.raises(UserError, match="plain text"):
        sft(rows=[{"text": f"Day {n}."} for n in range(9)], held_out=None, reward="no-repeats")

    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(UserError, match="sharded model writes no replies"):
        sft(reward="no-repeats")


def test_a_reward_file_is_named_in_the_next_command_and_run_by_no_later_step(tiny, capsys):
    source = "open('ran', 'w').close()\ndef same(reply, answer): return 1"
    file = Path("check.py").resolve()
    file.write_text(source)
    flags = ["--data", write_jsonl(Path("rows.jsonl"), WORKED), "--model", tiny, "--max-steps", 1]
    flags += ["--val-data", write_jsonl(Path("val.jsonl"), ASKED), "--reward", "check.py:same"]
    with patch("sys.argv", ["sft_train.py", *map(str, flags)]):
        runpy.run_path(str(PROJECT / "sft_train.py"), run_name="__main__")
    assert "TEST_FILE --reward check.py:same" in capsys.readouterr().out
    stored = Path("checkpoints/sft/run.json").read_text()
    assert json.loads(stored)["settings"]["reward"] == [["../../check.py:same", 1]]
    assert json.dumps(str(file.parent))[1:-1] not in stored

    Path("ran").unlink()
    train_sft(model="checkpoints/sft", output_dir="again", max_steps=1, val_fraction=0)
    train_dpo(pairs_from="data", max_steps=1, max_new_tokens=2)
    assert not Path("ran").exists()
    assert read_run("again").settings["reward"] == []


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_columns_that_the_reward_takes_are_not_listed_as_unused(tiny, method, capsys):
    def fits(reply, numbers, the_target=0):
        raise UserError("That is far enough.")

    more = {"numbers": [1, 2], "The Target": 3, "level": 1}
    files = {"data": WORKED, "val_data": REPLIED}
    options = {
        name: write_jsonl(Path(f"{name}.jsonl"), [row | more for row in rows])
        for name, rows in files.items()
    }
    train = {"sft": train_sft, "dpo": train_dpo, "grpo": train_grpo}[method]
    with pytest.raises(UserError, match="far enough"):
        train(model=tiny, reward=["no-repeats", fits], **options)
    assert "".join(capsys.readouterr()).count("these keys are not used: level.") == 2


def test_a_reward_takes_every_column_by_double_star_and_none_by_position():
    assert load_reward(lambda reply, **row: 0, REWARDS).takes("level")
    assert not load_reward(lambda level, text, right: 0, REWARDS).takes("level")
