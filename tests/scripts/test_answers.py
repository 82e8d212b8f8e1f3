"""Using a finished run: a file of prompts, the Python call, the chat, and plain transformers."""

import io
import json
import os
from pathlib import Path

import pytest
import transformers
from conftest import (
    FACTS,
    assistant,
    load,
    read_jsonl,
    save_tiny,
    small_tokenizer,
    snapshot,
    user,
    write_jsonl,
)

import generate
from generate import answer
from sft_train import train_sft
from support.errors import UserError
from support.outputs import LEDGER
from support.rows.records import Turn, ask
from utils import Sampling, generate_replies

QUESTIONS, REPLIES = map(list, zip(*FACTS, strict=True))
SYSTEM = "Say what's true.\nBe \\brief {{ here }}."
SURE = {"stops": True, "confidence": pytest.approx(1, abs=0.5)}
TOO_LONG = "~" * 1024
OWN_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)


def run(model, **flags):
    generate.main(generate.GenerateSettings(model=str(model), **flags))


def chat_of(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Knows the facts by heart, from a table with columns of its own and behind a system prompt."""
    folder = tmp_path_factory.mktemp("trained")
    data = write_jsonl(folder / "rows.jsonl", [{"ticket": q, "label": a} for q, a in FACTS])
    tokenizer = small_tokenizer()
    tokenizer.pad_token = None  # as in GPT-2
    base = save_tiny(folder / "base", tokenizer=tokenizer)
    columns = {"prompt_column": "ticket", "response_column": "label"}
    options = {"model": base, "val_fraction": 0, "system": SYSTEM, "device": "cpu", **columns}
    train_sft(data, folder / "run", batch_size=8, learning_rate=1e-2, max_steps=120, **options)
    return folder / "run"


def test_a_file_is_answered_in_its_order_with_its_own_fields(trained, monkeypatch):
    monkeypatch.setattr(generate, "_ROWS_AT_A_TIME", 3)
    rows = [
        {"Ticket": question, "Row ID": n, "cost": 1.5, "more": {"Tags": ["é\u2028\x9b", None]}}
        for n, question in enumerate(QUESTIONS)
    ]
    run(trained, data=write_jsonl(Path("new.jsonl"), rows), output=Path("out/a.jsonl"))
    lines = Path("out/a.jsonl").read_text(encoding="utf-8").splitlines()
    assert list(map(json.loads, lines)) == [
        row | SURE | {"reply": reply} for row, reply in zip(rows, REPLIES, strict=True)
    ]
    assert set(snapshot("out")) == {Path("out/a.jsonl"), Path("out", LEDGER)}


def test_a_rows_own_reply_and_confidence_are_kept_under_other_names(trained, capsys):
    row = {
        "question": QUESTIONS[2],
        "reply": "mine",
        "original_reply": "older",
        "confidence": "low",
    }
    run(trained, data=write_jsonl(Path("new.jsonl"), [row]))
    assert read_jsonl(Path("answers.jsonl")) == [
        row
        | {
            "original_original_reply": "mine",
            "original_confidence": "low",
            **SURE,
            "reply": REPLIES[2],
        }
    ]
    assert 'kept as "original_original_reply"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"output": "./new.jsonl"}, "would be replaced"),
        ({"data": ".", "output": "new.jsonl"}, "would be replaced"),
        ({"data": ["facts.jsonl", "new.jsonl"], "output": "new.jsonl"}, "replaced"),
        ({"output": "facts.jsonl"}, "--overwrite"),
        ({"output": "a.xlsx"}, "JSON Lines"),
        ({"prompt": "Why?"}, "Pass one"),
        ({"data": (), "output": "a.jsonl"}, "Pass --data"),
    ],
)
def test_answers_replace_no_data(trained, facts, flags, message):
    data = write_jsonl(Path("new.jsonl"), [{"question": "Why?", "reply": "Mine."}])
    before = snapshot(".")
    with pytest.raises(UserError, match=message):
        run(trained, **{"data": data} | flags)
    assert snapshot(".") == before


@pytest.mark.skipif(os.name == "nt", reason="needs links and named pipes")
def test_a_link_is_written_through_and_a_pipe_is_not_replaced(tiny, facts):
    Path("link.jsonl").symlink_to("elsewhere.jsonl")
    run(tiny, data=facts, output="link.jsonl", max_new_tokens=1)
    assert Path("link.jsonl").is_symlink() and len(read_jsonl(Path("elsewhere.jsonl"))) == 8
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=r"Name a \.jsonl file"):
        run(tiny, data=facts, output="pipe")


def test_a_lone_prompt_gets_the_template_and_a_completion_row_does_if_asked(trained, lively):
    alone = write_jsonl(Path("alone.jsonl"), [{"prompt": QUESTIONS[0]}])
    Path("sheet.csv").write_text(f"Row ID,Question\r\n7,{QUESTIONS[1]}\r\n", "utf-8-sig")
    run(trained, data=[alone, "sheet.csv"])
    assert read_jsonl(Path("answers.jsonl")) == [
        {"prompt": QUESTIONS[0], **SURE, "reply": REPLIES[0]},
        {"Row ID": "7", "Question": QUESTIONS[1], **SURE, "reply": REPLIES[1]},
    ]
    bare = write_jsonl(Path("bare.jsonl"), [{"prompt": QUESTIONS[0], "completion": "So."}])
    run(lively, data=bare, max_new_tokens=4)
    [row] = read_jsonl(Path("answers.jsonl"))
    assert [row["reply"]] == answer(QUESTIONS[:1], lively, max_new_tokens=4, template="none")
    run(lively, data=bare, max_new_tokens=4, template="instruction")
    [row] = read_jsonl(Path("answers.jsonl"))
    assert [row["reply"]] == answer(QUESTIONS[:1], lively, max_new_tokens=4)


def test_an_interrupted_file_goes_on_to_the_answers_of_a_straight_run(lively, facts, monkeypatch):
    monkeypatch.setattr(generate, "_ROWS_AT_A_TIME", 3)
    flags, stream, batches = {"data": facts, "temperature": 1.0}, generate.roll_out, []

    def interrupted_in_the_third_batch(model, template, prompts, *rest, **options):
        batches.append(len(prompts))
        if len(batches) == 3:
            raise KeyboardInterrupt
        return stream(model, template, prompts, *rest, **options)

    run(lively, **flags, max_new_tokens=5)
    straight = Path("answers.jsonl").read_bytes()
    monkeypatch.setattr(generate, "roll_out", interrupted_in_the_third_batch)
    with pytest.raises(KeyboardInterrupt):
        run(lively, **flags, max_new_tokens=5)
    [draft] = Path().glob("*.partial")
    assert len(read_jsonl(draft)) == 6 and Path("answers.jsonl").read_bytes() == straight
    draft.write_bytes(draft.read_bytes() + b'{"half a li')

    run(lively, **flags, max_new_tokens=4)  # other work, which starts from the first row
    run(lively, **flags, max_new_tokens=5)
    assert batches == [3, 3, 2, 3, 3, 2, 2]
    assert Path("answers.jsonl").read_bytes() == straight and not draft.exists()


def test_a_prompt_that_cannot_fit_is_refused(trained):
    with pytest.raises(UserError, match=r"prompts\[1\] comes to .* reads 1,024"):
        answer(["Why?", TOO_LONG], trained)
    with pytest.raises(UserError, match="reads 1,024"):
        run(trained, prompt=TOO_LONG)


def test_in_a_file_it_gets_a_null_reply_and_is_counted(trained, monkeypatch, capsys):
    monkeypatch.setattr(generate, "_ROWS_AT_A_TIME", 2)  # so that one batch has nothing to answer
    asked = [TOO_LONG, QUESTIONS[0], TOO_LONG, TOO_LONG, QUESTIONS[1]]
    run(trained, data=write_jsonl(Path("new.jsonl"), [{"question": each} for each in asked]))
    lines = read_jsonl(Path("answers.jsonl"))
    assert [line["question"] for line in lines] == asked
    assert [line["reply"] for line in lines] == [None, REPLIES[0], None, None, REPLIES[1]]
    assert [line["stops"] for line in lines] == [None, True, None, None, True]
    assert [line["confidence"] is None for line in lines] == [True, False, True, True, False]
    said = capsys.readouterr().out
    assert "null for 3 prompts" in said and "cut off" not in said


def test_replies_that_were_cut_off_are_counted(lively, capsys):
    answer(["How?", "Why?"], lively, max_new_tokens=3)
    assert "cut off for 2 prompts" in capsys.readouterr().out


def prompts_of_a_chat(model, lines, monkeypatch):
    prompts = []
    monkeypatch.setattr(generate, "stream_reply", lambda _, asked: prompts.append(asked) or "Yes.")
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    run(model)
    return [[turn.text for turn in prompt] for prompt in prompts]


@pytest.mark.parametrize(("template", "exchanges"), [("chatml", 1), ("instruction", 2)])
def test_a_chat_has_a_history_if_the_training_rows_had_and_outlasts_a_prompt_too_long(
    tiny, template, exchanges, monkeypatch
):
    rows = [{"messages": [user("Why?"), assistant("So.")] * exchanges}]
    train_sft(write_jsonl(Path("d.jsonl"), rows), "run", model=tiny, template=template, max_steps=1)
    prompts = prompts_of_a_chat("run", ["A?", TOO_LONG, "B?"], monkeypatch)
    assert prompts == [["A?"], ["A?", "Yes.", "B?"] if exchanges > 1 else ["B?"]]


def test_one_call_answers_texts_and_conversations(trained):
    assert answer([QUESTIONS[0], chat_of(QUESTIONS[1])], trained) == REPLIES[:2]
    for prompts, message in (("Why?", "in a list"), (["Why?", " "], r'prompts\[1\]" is empty')):
        with pytest.raises(UserError, match=message):
            answer(prompts, trained)


@pytest.mark.parametrize("template", ["instruction", "chatml", "model", "none"])
def test_the_last_system_prompt_holds_here_and_in_a_pipeline(facts, template):
    tokenizer = small_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = OWN_TEMPLATE, None
    base = save_tiny("base", tokenizer=tokenizer, initializer_range=0.3)
    train_sft(facts, "first", max_steps=1, model=base, template=template, system="Be long.")
    train_sft(facts, "run", max_steps=1, model="first", template=template, system=SYSTEM)
    model, ours = load("run", template)
    saved = transformers.AutoTokenizer.from_pretrained("run")
    assert "Be long." not in saved.chat_template

    def written(chat):
        return saved.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    assert written(chat_of("Why?")).count(SYSTEM) == 1
    assert SYSTEM not in written([{"role": "system", "content": "Own."}, *chat_of("Why?")])

    prompts = [(Turn("system", SYSTEM), *ask(question)) for question in QUESTIONS]
    replies = generate_replies(model, ours, prompts, Sampling(max_new_tokens=4))
    expected = [ours.decode_reply(reply) for reply in replies]
    assert answer(QUESTIONS, "run", max_new_tokens=4) == expected
    assert answer(QUESTIONS, "run", max_new_tokens=4, system="Be long.") != expected
    bare = list(map(ask, QUESTIONS)) if template != "none" else QUESTIONS
    replies = generate_replies(model, load(base, template)[1], bare, Sampling(max_new_tokens=4))
    without = list(map(ours.decode_reply, replies, bare))
    assert answer(QUESTIONS, "run", max_new_tokens=4, system="") == without != expected
    asked = write_jsonl(Path("new.jsonl"), [{"prompt": question} for question in QUESTIONS])
    run("run", data=asked, max_new_tokens=4, system="")
    assert [row["reply"] for row in read_jsonl(Path("answers.jsonl"))] == without
    pipeline = transformers.pipeline("text-generation", "run", device="cpu")
    results = pipeline(list(map(chat_of, QUESTIONS)), max_new_tokens=4, batch_size=8)
    assert [each["generated_text"][-1]["content"] for [each] in results] == expected


def test_a_pipeline_stops_each_reply_of_a_batch_where_we_do(trained):
    pipeline = transformers.pipeline("text-generation", str(trained), device="cpu")
    results = pipeline(list(map(chat_of, QUESTIONS)), batch_size=8)
    assert [each["generated_text"][-1]["content"] for [each] in results] == REPLIES


def test_an_undecodable_byte_costs_the_chat_only_its_line(trained, monkeypatch, capsys):
    typed = b"What is a stack?\ncaf\xe9\nWhat is a queue?\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), encoding="utf-8"))
    run(trained)
    opening, first, note, second, _ = capsys.readouterr().out.split("\n> ")
    assert "Each is answered alone" in opening and "not utf-8 text" in note
    assert [first.strip(), second.strip()] == REPLIES[:2]


def test_a_long_chat_forgets_whole_turns_says_so_and_keeps_its_system_prompt(monkeypatch, capsys):
    folder, prompts = save_tiny("short", n_positions=128), []
    monkeypatch.setattr(generate, "stream_reply", lambda _, asked: prompts.append(asked) or "Yes.")
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(QUESTIONS)))
    run(folder, template="chatml", system="Be brief.", max_new_tokens=10)
    system, *turns = prompts[-1]
    asked = [turn.text for turn in turns[::2]]
    assert system.text == "Be brief." and 1 < len(asked) < len(QUESTIONS)
    assert asked == QUESTIONS[-len(asked) :]
    assert all(len(load(folder, "chatml")[1].encode_prompt(each)) <= 118 for each in prompts[-2:])
    assert "forgets the oldest 2 turns" in capsys.readouterr().out
