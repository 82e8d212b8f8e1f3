"""A file so small that no prompt falls in the validation share still gets a validation set."""

from pathlib import Path

import pytest
from conftest import write_jsonl

from evaluate import evaluate_models
from sft_train import train_sft
from support.data.loading import is_held_out, load_data
from support.rows.records import Record, ask, prompt_text
from support.settings import DataSettings


def key(question):
    return Record(ask(question), "").key


# None of them falls in the share. The lowest hash comes first.
QUESTIONS = sorted((q for n in range(6) if not is_held_out(key(q := f"Q{n}?"), 0.1)), key=key)


def file_of(questions):
    rows = [{"instruction": q, "response": reply} for q in questions for reply in ("Yes.", "No.")]
    return write_jsonl(Path("rows.jsonl"), rows)


def held_out(questions, model, **options):
    data = load_data(DataSettings(data=file_of(questions), **options), model)
    assert len(data.train) + len(data.held_out) == 2 * len(questions)
    return [prompt_text(row.prompt) for row in data.held_out]


def test_the_prompt_with_the_lowest_hash_is_held_out_and_evaluated(tiny):
    assert held_out(QUESTIONS, tiny) == held_out(QUESTIONS[::-1], tiny) == QUESTIONS[:1] * 2
    train_sft(file_of(QUESTIONS), "sft", model=tiny, max_steps=1)
    assert held_out(QUESTIONS, "sft") == QUESTIONS[:1] * 2
    assert evaluate_models(models=["sft"], max_new_tokens=2)["rows"] == 2


def test_a_prompt_that_the_parent_trained_on_is_not_held_out(tiny):
    train_sft(file_of(QUESTIONS[:2]), "sft", model=tiny, max_steps=1, val_fraction=0)
    assert held_out(QUESTIONS[:2], "sft", val_fraction=0.1) == []
    assert held_out(QUESTIONS, "sft", val_fraction=0.1) == QUESTIONS[2:3] * 2


@pytest.mark.parametrize(("prompts", "options"), [(1, {}), (3, {"val_fraction": 0})])
def test_an_only_prompt_and_a_share_of_0_hold_out_none(tiny, prompts, options):
    assert held_out(QUESTIONS[:prompts], tiny, **options) == []
