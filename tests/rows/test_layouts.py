"""Each layout is read into the right prompt and reply."""

import pytest
from conftest import write_jsonl

from support.errors import UserError
from support.rows.pair_files import write_pairs
from support.rows.reading import PROJECT, read_data_file
from support.rows.records import Record, Turn
from support.settings import DataSettings

PUBLIC = PROJECT.parent / "shared" / "data" / "layouts"


def turns(*texts):
    """A turn's role is given by the first letter of its text."""
    roles = {"S": "system", "Q": "user", "A": "assistant"}
    return tuple(Turn(roles[text[0]], text) for text in texts)


def messages(*texts):
    return [{"role": turn.role, "content": turn.text} for turn in turns(*texts)]


def read(tmp_path, row, **options):
    return read_data_file(write_jsonl(tmp_path / "d.jsonl", [row]), DataSettings(**options))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Q", "input": "", "output": "A", "text": "all of it"}, turns("Q")),
        ({"instruction": "Q", "input": "I", "output": "A"}, turns("Q\n\nI")),
        ({"instruction": "Q", "context": "C", "response": "A"}, turns("Q\n\nC")),
        ({"instruction": "Q", "input": "I", "context": "C", "output": "A"}, turns("Q\n\nI\n\nC")),
        ({"System Prompt": "S", "Question": "Q", "Answer": "A"}, turns("S", "Q")),
        ({"input": "Q", "output": "A"}, turns("Q")),
        ({"question": "Q", "passage": "P", "answer": "A"}, turns("Q\n\nP")),
        ({"prompt": "Q", "response": None, "chosen": None, "output": "A"}, turns("Q")),
        ({"instruction": "", "input": "Q", "output": "A"}, turns("Q")),
        ({"instruction": "Q2", "history": [["Q1", "A1"]], "output": "A"}, turns("Q1", "A1", "Q2")),
        ({"instruction": "Q", "instances": [{"input": "I", "output": "A"}]}, turns("Q\n\nI")),
        ({"prompt": "Q ", "completion": "A"}, "Q "),
        ({"prompt": messages("S", "Q"), "completion": messages("A")}, turns("S", "Q")),
        ({"prompt": "Q", "messages": messages("S", "Q", "A")}, turns("S", "Q")),
        ({"system": "S", "messages": messages("Q", "A", "Q2")}, turns("S", "Q")),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            turns("Q"),
        ),
        (
            {"messages": [{"role": "user", "content": [{"text": "Q"}]}, *messages("A")]},
            turns("Q"),
        ),
    ],
)
def test_single_replies(tmp_path, row, prompt):
    [record] = read(tmp_path, row).records
    assert (record.prompt, record.reply, record.rejected) == (prompt, "A", None)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Q", "chosen": "A+", "rejected": "A-"}, turns("Q")),
        (
            {"prompt": "### Instruction:\nQ\n\n### Response:\n", "chosen": "A+", "rejected": "A-"},
            turns("Q"),
        ),
        ({"instruction": "Q", "input": "I", "chosen": "A+", "rejected": "A-"}, turns("Q\n\nI")),
        ({"system": "S", "question": "Q", "chosen": "A+", "rejected": "A-"}, turns("S", "Q")),
        ({"chosen": messages("Q", "A+"), "rejected": messages("Q", "A-")}, turns("Q")),
        (
            {
                "prompt": "Q",
                "chosen": messages("S", "Q", "A+"),
                "rejected": messages("S", "Q", "A-"),
            },
            turns("S", "Q"),
        ),
        (
            {
                "conversations": [
                    {"from": "system", "value": "S"},
                    {"from": "human", "value": "Q"},
                ],
                "chosen": {"from": "gpt", "value": "A+"},
                "rejected": {"from": "gpt", "value": "A-"},
            },
            turns("S", "Q"),
        ),
        (
            {
                "input": {"messages": messages("S", "Q"), "tools": []},
                "preferred_output": messages("A+"),
                "non_preferred_output": messages("A-"),
            },
            turns("S", "Q"),
        ),
        (
            {
                "chosen": "\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant: A+",
                "rejected": "\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant: A-",
            },
            turns("Q1", "A1", "Q2"),
        ),
        ({"prompt": "Human: Q\nAssistant:", "chosen": "A+", "rejected": "A-"}, turns("Q")),
        ({"chosen": "Human: Q\nAssistant: A+", "rejected": "Human: Q\nAssistant: A-"}, turns("Q")),
        ({"messages": messages("Q", "A+"), "chosen": "A+", "rejected": "A-"}, turns("Q")),
        (
            {
                "prompt": messages("S", "Q"),
                "chosen": messages("Q", "A+"),
                "rejected": messages("Q", "A-"),
            },
            turns("S", "Q"),
        ),
        ({"chosen": "Grade:\nA+", "rejected": "Grade:\nA-"}, "Grade:\n"),
    ],
)
def test_pairs(tmp_path, row, prompt):
    [record] = read(tmp_path, row).records
    assert (record.prompt, record.reply, record.rejected) == (prompt, "A+", "A-")


def test_transcripts_that_part_early_share_the_prompt_up_to_their_last_common_marker(tmp_path):
    start = "\n\nHuman: Q\n\nAssistant: Sure"
    row = {"chosen": f"{start}.\n\nHuman: More\n\nAssistant: Yes", "rejected": f"{start}ly not"}
    [record] = read(tmp_path, row).records
    assert record.prompt == turns("Q")
    assert (record.reply, record.rejected) == (
        "Sure.\n\nHuman: More\n\nAssistant: Yes",
        "Surely not",
    )


def test_every_instance_becomes_a_record(tmp_path):
    row = {"instruction": "Q", "instances": [{"input": "", "output": n} for n in ("A1", "A2")]}
    assert [record.reply for record in read(tmp_path, row).records] == ["A1", "A2"]


@pytest.mark.parametrize("instruction", [{}, {"instruction": None}, {"instruction": " "}])
def test_an_alpaca_row_with_no_question_is_told_of_its_instruction(tmp_path, instruction):
    with pytest.raises(UserError, match='"instruction"'):
        read(tmp_path, {**instruction, "input": "", "output": "A"})


def test_column_flags_win_keep_the_context_and_report_unused_keys(tmp_path):
    row = {"Ask": "Q", "context": "C", "Best Answer": "A", "answer": "no"}
    file = read(tmp_path, row, prompt_column="ask", response_column="best answer")
    assert (file.records[0].prompt, file.records[0].reply) == (turns("Q\n\nC"), "A")
    assert file.unread_keys == {"answer"}
    with pytest.raises(UserError, match=r'no "reply". Keys found: ask, context'):
        read(tmp_path, row, prompt_column="ask", response_column="reply")


@pytest.mark.parametrize("prompt", [turns("Q"), turns("S", "Q", "A", "Q"), turns("S"), "Once "])
def test_saved_pairs_read_back_the_same(tmp_path, prompt):
    record = Record(prompt, " A+", "A-\n", ids=([1, 2], [3]), line=1)
    write_pairs([record], tmp_path / "pairs.jsonl")
    assert read_data_file(tmp_path / "pairs.jsonl").records == [record]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public sample files are not here")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("dolly.json", 12),
        ("self_instruct.jsonl", 175),
        ("prompt_completion.jsonl", 200),
        ("openai_chat.jsonl", 5),
        ("openai_pairs.jsonl", 30),
        ("sharegpt.json", 100),
        ("sharegpt_pairs.json", 20),
    ],
)
def test_public_files_lose_no_row(name, rows):
    assert len(read_data_file(PUBLIC / name).records) == rows


@pytest.mark.parametrize(
    ("prompt", "chosen"),
    [
        (turns("Q\n### Response:"), "A"),
        ((Turn("user", "### Instruction:\nQ\n\n### Response:"),), "A"),
        (turns("S", "Q\n### Response:"), "A"),
        ((Turn("user", "<|im_start|>user\nQ"),), "A"),
        (turns("Q"), "<|im_start|>user\nA"),
    ],
)
def test_saved_pairs_that_look_templated_read_back_the_same(tmp_path, prompt, chosen):
    record = Record(prompt, chosen, "B", ids=([1, 2], [3]), line=1)
    write_pairs([record], tmp_path / "pairs.jsonl")
    assert read_data_file(tmp_path / "pairs.jsonl").records == [record]
