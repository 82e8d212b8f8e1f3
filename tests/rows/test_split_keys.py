"""Which rows count as one prompt, and so stay on one side of the split."""

import hashlib
import json
import random
from pathlib import Path

import pytest
from conftest import assistant, read_rows, user, write_jsonl

from dpo_train import train_dpo
from sft_train import train_sft
from support.data.loading import load_data, stored_keys
from support.settings import DataSettings

SHOTS = [user("Plural of cat?"), assistant("cats"), user("Plural of ox?"), assistant("oxen")]
GREETING = [user("Hello!"), assistant("Good day.")]


def chat(*questions, opening=(), system=None):
    turns = [turn for each in questions for turn in (user(each), assistant(f"On {each}"))]
    first = [{"role": "system", "content": system}] if system else []
    return {"messages": [*first, *opening, *turns]}


def keys_of(rows, **options):
    return [record.key for record in read_rows(*rows, **options).records]


def sides(rows, model, **options):
    """The line numbers of the training rows, and of the validation ones."""
    data = load_data(DataSettings(data=write_jsonl(Path("rows.jsonl"), rows), **options), model)
    return [{record.line - 1 for record in part} for part in (data.train, data.held_out)]


@pytest.mark.parametrize("opening", [SHOTS, GREETING])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_shared_opening_does_not_make_rows_one_prompt(tiny, opening, system):
    rows = [chat(f"Word {n}?", opening=opening, system=system) for n in range(40)]
    assert len(set(keys_of(rows))) == 40
    assert 5 <= len(sides(rows, tiny, val_fraction=0.3)[1]) <= 20
    assert len({record.opening_key for record in read_rows(*rows).records}) == 1


@pytest.mark.parametrize("opening", [(), GREETING])
def test_turns_of_one_conversation_stay_together(opening):
    talks = [(f"Topic {n}?", "Why?", "And then?") for n in range(12)]
    keys = keys_of([chat(*talk[:turns], opening=opening) for talk in talks for turns in (1, 2, 3)])
    assert keys[0::3] == keys[1::3] == keys[2::3]
    assert len(set(keys)) == 12


def test_one_question_under_two_system_prompts_is_one_prompt():
    keys = keys_of([chat(f"Q{n}?", system=s) for n in range(9) for s in ("Be kind.", "Be curt.")])
    assert keys[0::2] == keys[1::2] == keys_of([chat(f"Q{n}?") for n in range(9)])


def test_so_it_is_where_every_row_has_a_persona_of_its_own():
    rows = [chat(f"Q{n % 19}?", system=f"You are clerk {n}.") for n in range(20)]
    assert keys_of(rows) == keys_of([chat(f"Q{n % 19}?") for n in range(20)])


def test_system_prompts_that_hold_the_task_tell_rows_apart(tiny):
    rows = [chat("Sum this up.", system=f"Report {n}.") for n in range(20)]
    assert len(set(keys_of(rows))) == 20
    train, _ = sides(rows, tiny, val_data=write_jsonl(Path("one.jsonl"), rows[:1]))
    assert train == set(range(1, 20))


def test_reordering_changes_no_key():
    rows = [chat(f"A{n}?", opening=SHOTS) for n in range(9)]
    rows += [chat(f"B{n}?", "Why?", system=f"Rule {n % 2}.") for n in range(9)]
    order = random.Random(0).sample(range(18), 18)
    keys = keys_of(rows)
    assert keys_of([rows[place] for place in order]) == [keys[place] for place in order]


def test_a_second_file_is_known_by_its_questions_however_few():
    trained = stored_keys(read_rows(*(chat(f"W{n}?", opening=SHOTS) for n in range(9))).records)
    second = read_rows(
        chat("W3?", opening=SHOTS, system="Be brief."),
        chat("W4?", "Why?", opening=SHOTS),
        chat("New?", opening=SHOTS),
    )
    assert [record.is_among(trained) for record in second.records] == [True, True, False]


def test_val_data_behind_the_same_opening_takes_only_its_own_questions(tiny):
    rows = [chat(f"W{n}?", opening=SHOTS) for n in range(9)]
    val = write_jsonl(Path("val.jsonl"), [chat("W0?", opening=SHOTS, system="Be brief.")])
    assert sides(rows, tiny, val_data=val)[0] == set(range(1, 9))


def test_dpo_holds_out_what_sft_did(tiny):
    rows = [chat(f"Word {n}?", opening=SHOTS) for n in range(30)]
    train_sft(write_jsonl(Path("a.jsonl"), rows), model=tiny, max_steps=1, val_fraction=0.4)
    pairs = [
        {"system": "Be brief.", "prompt": row["messages"][:-1], "chosen": "Yes", "rejected": "No"}
        for row in reversed(rows)
    ]
    train_dpo(jsonl_path=write_jsonl(Path("b.jsonl"), pairs), max_steps=1, val_fraction=0.01)
    sft, dpo = (json.loads(Path(f"checkpoints/{n}/run.json").read_bytes()) for n in ("sft", "dpo"))
    assert sft["held_out"] == dpo["held_out"] != []
    assert set(dpo["trained_on"]).isdisjoint(sft["held_out"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("My lamp is dim.", "my  lamp is dim"),
        ("Is it on ?", "IS IT ON?!"),
        ("What is 2+2?", "What is 2 + 2"),
        ("灯很暗。", "灯很暗"),
    ],
)
def test_near_copies_are_one_prompt_in_one_file_and_across_two(first, second):
    assert len(set(keys_of([chat(first), chat(second)]))) == 1
    trained = stored_keys(read_rows(chat(first)).records)
    assert read_rows(chat(second, system="Be brief.")).records[0].is_among(trained)


@pytest.mark.parametrize(
    "ends", [("3.5", "35"), ("-1", "1"), ("C", "C++"), ("5!", "5?"), (".5", "5"), ("1 2", "12")]
)
def test_prompts_that_differ_in_a_sign_are_no_copies(ends):
    first, second = read_rows(*(chat(f"Explain {end}") for end in ends)).records
    assert not first.is_among(second.all_keys)


def test_a_stored_key_still_names_its_row_and_any_near_copy_beside_it():
    stored = hashlib.sha256(b"My lamp is dim.").hexdigest()[:16]
    assert keys_of([chat("My lamp is dim.")]) == [stored]
    rows = [chat("My lamp is dim."), chat("My lamp is DIM"), chat("My lamp is dim!")]
    assert all(record.is_among({stored}) for record in read_rows(*rows).records)
    assert keys_of(rows) == keys_of(rows[::-1])


def test_a_greeting_is_shared_however_it_is_typed():
    hellos = ["Hello!", "hello", "HELLO."] * 2
    rows = [chat(hello, f"Word {n}?") for n, hello in enumerate(hellos)]
    assert len(set(keys_of(rows))) == 6
