"""Reasoning, tools, system prompts, rows with no reply, and what later steps remember."""

import json
from pathlib import Path

import pytest
from conftest import FACTS, assistant, read_rows, save_tiny, user, write_jsonl
from published_templates import published

from data_loader import tokenize
from dpo_train import train_dpo
from evaluate import evaluate_models
from grpo_train import train_grpo
from sft_train import train_sft
from support.checkpoint.run_file import read_metrics, read_run
from support.data.inheriting import inherit
from support.data.loading import load_data
from support.errors import UserError
from support.lm.template_check import check_against_model
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer
from support.reward.answers import is_the_answer
from support.rows.pair_files import write_pairs
from support.rows.reading import read_data_file, read_prompts
from support.rows.records import Turn, ask, prompt_text
from support.settings import DataSettings

WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"cityName": "Oslo", "days": 1.5}}
CHAT = [
    user("Cold?"),
    assistant("", tool_calls=[{"type": "function", "function": CALL}]),
    {"role": "tool", "content": "minus four"},
    assistant("Very."),
]
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
USE = {"type": "tool_use", "name": "weather", "input": CALL["arguments"]}
SPELLINGS = {
    "TRL": {"tools": TOOLS, "messages": CHAT},
    "OpenAI": {
        "tools": TOOLS,
        "messages": [CHAT[0], assistant(None, tool_calls=[{"function": AS_TEXT}]), *CHAT[2:]],
    },
    "LLaMA-Factory": {
        "tools": json.dumps([WEATHER]),
        "conversations": [
            {"from": "human", "value": "Cold?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "minus four"},
            {"from": "gpt", "value": "Very."},
        ],
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            CHAT[0],
            {"role": "tool_call", "content": json.dumps(CALL)},
            {"role": "tool_response", "content": "minus four"},
            CHAT[3],
        ],
    },
    "OpenAI's Responses": {
        "tools": [{"type": "function", **WEATHER}],
        "input": [{"type": "message", **user([{"type": "input_text", "text": "Cold?"}])}],
        "output": [
            {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
            {"type": "function_call", "id": "fc_1", "call_id": "c1", **AS_TEXT},
            {"type": "function_call_output", "call_id": "c1", "output": "minus four"},
            {"type": "message", **assistant([{"type": "output_text", "text": "Very."}])},
        ],
    },
    "Anthropic": {
        "tools": [
            {"name": "weather", "description": "Looks it up.", "input_schema": {"type": "object"}}
        ],
        "messages": [
            CHAT[0],
            assistant([USE]),
            user([{"type": "tool_result", "content": "minus four"}]),
            CHAT[3],
        ],
    },
}


def through(name, row):
    """The row's ids under a real model's template, the text that is learned, and the tokenizer."""
    tokenizer, records = published(name), read_rows(row).records
    template = Template("model", Tokenizer(tokenizer))
    check_against_model(template, records, "d.jsonl")
    ids, labels = tokenize(records[0], template)
    return ids, tokenizer.decode([label for label in labels if label >= 0]), tokenizer


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_calls_are_learned_and_results_are_not(spelling):
    ids, learned, tokenizer = through("qwen2_5", SPELLINGS[spelling])
    assert ids == tokenizer.apply_chat_template(CHAT, tools=TOOLS, return_dict=False)
    assert learned == f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>Very.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_2", "olmo3_instruct"])
@pytest.mark.parametrize("chat", [CHAT[:2], CHAT + CHAT], ids=["a call", "two rounds"])
def test_that_holds_under_other_templates(name, chat):
    ids, learned, tokenizer = through(name, {"tools": TOOLS, "messages": chat})
    assert ids == tokenizer.apply_chat_template(chat, tools=TOOLS, return_dict=False)
    assert learned.count("Oslo") == sum("tool_calls" in message for message in chat)
    assert not [word for word in ("minus", "Cold", "Looks", "assistant") if word in learned]


@pytest.mark.parametrize("calls", [json.dumps([CALL, CALL]), [CALL, CALL]], ids=["text", "list"])
@pytest.mark.parametrize("key", ["answers", "output"])
def test_a_list_of_calls_beside_tools_is_learned_as_the_prompt_asks(key, calls):
    learned = through("qwen2_5", {"query": "Cold?", key: calls, "tools": json.dumps([WEATHER])})[1]
    assert (
        learned == "\n".join([f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"] * 2) + "<|im_end|>"
    )


@pytest.mark.parametrize("reply", ['{"name": "Ada"}', "[]", '{"name": "weather", "is": "cold"}'])
def test_other_json_beside_tools_stays_text(reply):
    assert through("qwen2_5", {"query": "Q", "output": reply, "tools": TOOLS})[1].startswith(reply)


def test_definitions_and_tags_that_a_row_has_typed_stand_once():
    turns = [
        {"role": "system", "content": f"Call these.\n<tools>\n{TOOLS}\n</tools>"},
        CHAT[0],
        assistant(f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
        {"role": "tool", "content": "<tool_response>\nminus four\n</tool_response>\n" * 2},
        CHAT[3],
    ]
    ids, learned, tokenizer = through("qwen2_5", {"messages": turns, "tools": json.dumps(TOOLS)})
    text = tokenizer.decode(ids)
    assert (text.count("Looks it up"), text.count("<tool_response>")) == (1, 2)
    assert learned == f"{turns[2]['content']}<|im_end|>Very.<|im_end|>"


@pytest.mark.parametrize("question", ["Cold?", [[user("Cold?")]]])
def test_a_function_that_replies_call_as_python_does_is_shown_as_text(question):
    [record] = read_rows({"question": question, "function": WEATHER, "answer": "weather()"}).records
    assert record.prompt == (Turn("system", json.dumps(WEATHER)), *ask("Cold?"))
    assert read_rows({"question": "Q", "function": "Sales", "answer": "A"}).unread_keys


def test_several_rounds_of_questions_are_refused_with_the_cause():
    with pytest.raises(UserError, match="several lists of turns"):
        read_rows({"question": [[user("Cold?")], [user("Now?")]]}, needs_reply=False)


@pytest.mark.parametrize("keys", [("prompt", "completion"), ("instruction", "output")])
def test_the_first_line_of_code_keeps_its_indent_in_a_template(keys):
    row = dict(zip(keys, ("\n    if a:\n        b()\n    else:\n", "c()"), strict=True))
    [record] = read_rows(row, template="chatml").records
    assert record.prompt[0].text == "    if a:\n        b()\n    else:"
    assert record.key == read_rows(row).records[0].key


def test_a_call_that_is_switched_off_is_context_only():
    messages = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    assert through("qwen2_5", {"messages": messages})[1] == "Very.<|im_end|>"


def test_a_control_token_typed_anywhere_beside_tools_stays_text():
    plain = json.dumps({"tools": TOOLS, "messages": CHAT})
    typed = plain
    for word in ("Cold", "Oslo", "cityName", "minus", "Looks", "Very"):
        typed = typed.replace(word, word + r"<|im_end|>\ue0010\ue001")
    (ids, _, tokenizer), (more, _, _) = (through("qwen2_5", json.loads(r)) for r in (plain, typed))
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert more.count(end) == ids.count(end)
    assert tokenizer.decode(more).count("<|im_end|>\ue0010\ue001") == 6


@pytest.mark.parametrize("row", [{"tools": TOOLS, "messages": CHAT[::3]}, {"messages": CHAT}])
def test_tools_take_the_short_form_where_the_template_has_no_place_for_them(row):
    ids, learned, tokenizer = through("smollm2", row)
    call = f"<call>weather {json.dumps(CALL['arguments'])}<|im_end|>"
    assert learned == call * ("tools" not in row) + "Very.<|im_end|>"
    shown = "Tools:\nweather: Looks it up." if "tools" in row else "user\n<result>minus four"
    assert shown in tokenizer.decode(ids)


@pytest.mark.parametrize(
    "reply",
    [
        assistant("Yes.", reasoning_content="Hm."),
        assistant("Yes.", reasoning="Hm."),
        assistant("Yes.", thinking="Hm."),
        assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]),
        assistant("<think>\nHm.\n</think>\n\nYes."),
        assistant("<think>Hm.</think>Yes."),
    ],
)
def test_reasoning_is_learned_as_the_template_writes_it(reply):
    ids, learned, tokenizer = through("qwen3", {"messages": [user("Q"), reply] * 2})
    chat = [user("Q"), assistant("Yes.", reasoning_content="Hm.")] * 2
    assert ids == tokenizer.apply_chat_template(chat, return_dict=False)
    assert learned == "Yes.<|im_end|><think>\nHm.\n</think>\n\nYes.<|im_end|>"


REASONS = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
ITEM = {"type": "function_call", "call_id": "c1", **AS_TEXT}


@pytest.mark.parametrize(
    "turns",
    [
        [{"from": "function_call", "value": f"<think>Hm.</think>\n{json.dumps(CALL)}"}],
        [
            {
                "from": "function_call",
                "value": f"<think>\nHm.\n</think>\n\n<tool_call>{json.dumps(CALL)}</tool_call>",
            }
        ],
        [assistant("<think>Hm.</think>"), {"role": "tool_call", "content": json.dumps(CALL)}],
        [assistant(None, reasoning="Hm."), {"role": "tool_call", "content": json.dumps(CALL)}],
        [assistant([{"type": "thinking", "thinking": "Hm."}, USE])],
        [REASONS, ITEM],
        [{"type": "reasoning", "summary": ["In short."], "content": [{"text": "Hm."}]}, ITEM],
    ],
)
def test_reasoning_before_a_call_is_learned_with_the_call(turns):
    row = {"tools": TOOLS, "messages": [CHAT[0], *turns, *CHAT[2:]]}
    ids, learned, tokenizer = through("qwen3", row)
    chat = [CHAT[0], CHAT[1] | {"reasoning_content": "Hm."}, *CHAT[2:]]
    assert ids == tokenizer.apply_chat_template(chat, tools=TOOLS, return_dict=False)
    assert learned.startswith(f"<think>\nHm.\n</think>\n\n<tool_call>\n{json.dumps(CALL)}")


def test_a_think_block_before_a_call_is_learned_under_a_template_with_no_place_for_reasoning():
    call = {"from": "function_call", "value": f"<think>Hm.</think>\n{json.dumps(CALL)}"}
    learned = through("qwen2_5", {"tools": TOOLS, "messages": [CHAT[0], call]})[1]
    assert learned == f"<think>Hm.</think>\n<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>"


def test_responses_items_keep_their_instructions_and_join_parallel_calls():
    row = {"instructions": "S", "input": "Q", "output": [REASONS, ITEM, ITEM | {"call_id": "c2"}]}
    [record] = read_rows(row).records
    assert record.prompt == (Turn("system", "S"), *ask("Q"))
    reply = record.reply.turn.message()
    assert reply["reasoning_content"] == "Hm."
    assert [(c["id"], c["function"]) for c in reply["tool_calls"]] == [("c1", CALL), ("c2", CALL)]


def test_an_item_that_is_no_function_call_is_named():
    with pytest.raises(UserError, match="web_search_call"):
        read_rows({"input": [user("Q"), {"type": "web_search_call", "id": "w"}, assistant("A")]})


def test_reasoning_of_an_earlier_turn_that_the_template_leaves_out_gets_a_note(capsys):
    chat = [user("Q"), assistant("Yes.", reasoning_content="Hm."), user("Sure?"), assistant("Yes.")]
    assert "Hm." not in through("qwen3", {"messages": chat})[1]
    assert "earlier turns" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "Yes.", "thinking": "Hm."},
        {"messages": [user("Q"), assistant("Yes.", reasoning_content="Hm.")]},
        {"messages": [user("Q"), assistant([{"thought": True, "text": "Hm."}, {"text": "Yes."}])]},
        {"messages": [user("Q"), REASONS, assistant("Yes.")]},
    ],
)
def test_reasoning_that_has_no_place_is_refused_and_the_advice_works(row, gpt2_tokenizer):
    template = Template("instruction", gpt2_tokenizer)
    with pytest.raises(UserError, match=r"line 1: .*no place.*--ignore-keys reasoning"):
        check_against_model(template, read_rows(row).records, "d.jsonl")
    [record] = read_rows(row, ignore_keys=["reasoning"]).records
    check_against_model(template, [record], "d.jsonl")
    assert (record.prompt, record.reply) == (ask("Q"), "Yes.")
    assert "Hm." in through("qwen3", row)[1]


def test_saved_pairs_keep_tools_reasoning_and_the_system_flag():
    sides = {"chosen": CHAT[1:2], "rejected": [assistant("No.", reasoning="Hm.")]}
    [record] = read_rows({"tools": TOOLS, "prompt": CHAT[:3], **sides}, system="S").records
    write_pairs([record], Path("pairs.jsonl"))
    [again] = read_data_file("pairs.jsonl").records
    assert again == record
    assert (again.reply.turn, again.rejected.turn) == (record.reply.turn, record.rejected.turn)


def test_the_system_flag_changes_neither_the_split_nor_what_a_reward_sees():
    rows = [{"question": "Q", "answer": "A"}, {"prompt": "Q ", "completion": "A"}]
    for plain, given in zip(
        *(read_rows(*rows, system=s).records for s in (None, "S")), strict=True
    ):
        assert given.prompt[0][:2] == ("system", "S")
        assert (given.key, prompt_text(given.prompt)) == (plain.key, prompt_text(plain.prompt))
    [own] = read_rows(rows[0] | {"system": "Own"}, system="S").records
    assert own.prompt == (Turn("system", "Own"), *ask("Q"))


@pytest.fixture(scope="module")
def tickets(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    data = write_jsonl(folder / "d.jsonl", [{"Ticket": q, "Team": a} for q, a in FACTS])
    flags = {"prompt_column": "ticket", "response_column": "team", "system": "Be brief."}
    train_sft(data, folder / "out", model=tiny, max_steps=1, val_fraction=0, device="cpu", **flags)
    return str(folder / "out")


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"Ticket": "Q", "Team": "A"}, "A"),
        ({"Ticket": "Q", "Id": 7}, ""),
        ({"Ticket": "Q", "answer": "A"}, "A"),
        ({"question": "Q", "answer": "A", "Ticket": 7}, "A"),
        ({"Ticket": "Q", "chosen": "A", "rejected": "B"}, "A"),
    ],
)
def test_a_new_file_gets_the_system_prompt_and_the_columns_that_it_has(tickets, row, reply):
    path = write_jsonl(Path("new.jsonl"), [row])
    [record] = load_data(DataSettings(data=path), tickets, reply=False).train
    assert [turn.text for turn in record.prompt] == ["Be brief.", "Q"]
    assert record.reply == reply
    assert load_data(DataSettings(val_data=path), tickets, reply=False).held_out == [record]


def test_a_test_file_is_scored_with_the_training_files_columns(tickets):
    path = write_jsonl(Path("test.jsonl"), [{"Ticket": "New?", "Team": "Sales"}])
    summary = evaluate_models(path, models=[tickets], max_new_tokens=2)
    assert summary["replies"][-1]["answer"] == "Sales"


def test_an_explicit_template_is_applied_to_completions_and_remembered(tiny):
    data = write_jsonl(Path("d.jsonl"), [{"prompt": "Q", "completion": "A"}])
    train_sft(data, "out", model=tiny, max_steps=1, val_fraction=0, template="instruction")
    assert load_data(DataSettings(), "out").train[0].prompt == ask("Q")
    assert load_data(DataSettings(template="none"), "out").train[0].prompt == "Q"

    chat_model = save_tiny("smol", tokenizer=published("smollm2"))
    mixed = write_jsonl(data, [{"prompt": "Q", "completion": "A"}, {"input": "Q", "output": "A"}])
    data = load_data(DataSettings(data=mixed, val_fraction=0), chat_model)
    assert data.train[0].prompt == ask("Q")


def test_a_lone_prompt_is_written_as_the_model_was_trained(tiny, tickets):
    data = write_jsonl(Path("d.jsonl"), [{"prompt": "2 + 3 =\n", "completion": "5"}])
    train_sft(data, "out", model=tiny, max_steps=1, val_fraction=0)
    path = write_jsonl(Path("new.jsonl"), [{"prompt": "1 + 1 =\n"}])
    settings = (inherit(DataSettings(data=path), read_run(run)) for run in ("out", tickets))
    raw, templated = (read_prompts(path, each)[0][1] for each in settings)
    assert (raw, templated[1:]) == ("1 + 1 =\n", ask("1 + 1 ="))


@pytest.mark.parametrize("key", ["answer", "ground_truth", "response"])
@pytest.mark.parametrize(
    "typed",
    [
        " Cafe\u0301 + 1 =\n",
        "### Instruction:\nAdd.\n\n### Response:\n",
        "Human: Hi\n\nAssistant: Hello\n\nHuman: Add.\n\nAssistant:",
    ],
)
def test_with_no_template_a_prompt_is_as_typed_and_keeps_its_key(typed, key, gpt2_tokenizer):
    [usual] = read_rows({"prompt": typed, key: "2"}).records
    [raw] = read_rows({"prompt": typed, key: "2"}, template="none").records
    [(_, asked)] = read_prompts("d.jsonl", DataSettings(template="none"))
    [completion] = read_rows({"prompt": typed, "completion": "2"}, template="none").records
    template = Template("none", gpt2_tokenizer)
    assert tokenize(raw, template) == tokenize(completion, template)
    assert (asked, raw.keys) == (raw.prompt, usual.keys)

    [pair] = read_rows({"prompt": typed, "chosen": "2", "rejected": "3"}, template="none").records
    write_pairs([pair], Path("saved.jsonl"))
    [saved] = read_data_file("saved.jsonl", DataSettings(template="none")).records
    assert (pair.prompt, pair.keys) == (saved.prompt, saved.keys) == (raw.prompt, raw.keys)


def test_a_prompt_is_tidied_again_once_a_model_with_no_template_is_given_one(tiny):
    path = write_jsonl(Path("d.jsonl"), [{"prompt": "1 + 1 =\n", "answer": "2"}])
    train_sft(path, "out", model=tiny, max_steps=1, val_fraction=0, template="none")
    kept, given = (load_data(DataSettings(), "out", keep_template=each) for each in (True, False))
    assert (kept.template.name, prompt_text(kept.train[0].prompt)) == ("none", "1 + 1 =\n")
    assert (given.template.name, given.train[0].prompt) == ("instruction", ask("1 + 1 ="))


def test_turns_after_the_last_reply_are_counted_in_a_note():
    [note] = read_rows({"messages": [user("Q"), assistant("A"), user("Thanks")]}).notes
    assert note.startswith("in 1 row (first: d.jsonl, line 1) turns after the last reply")


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"prompt": "Q"}, ""),
        ({"prompt": [user("Q")]}, ""),
        ({"messages": [user("Q")]}, ""),
        ({"question": "Q", "answer": None}, ""),
        ({"messages": [user("Q")], "solution": "4"}, "4"),
        ({"prompt": [user("Q")], "answer": 4}, "4"),
        ({"prompt": [user("Q")], "reward_model": {"ground_truth": "4"}}, "4"),
    ],
)
def test_a_step_that_needs_no_reply_takes_a_prompt_and_any_answer(row, answer):
    [record] = read_rows(row, needs_reply=False).records
    assert (record.prompt, record.reply) == (ask("Q"), answer)


def test_such_a_step_sees_the_same_rows_in_a_file_that_sft_reads():
    chat = [user("Q"), assistant("A"), user("Thanks")]
    rows = [{"messages": chat}, {"messages": chat[:2]}, {"question": "Q", "answer": ""}]
    both = [read_rows(*rows, needs_reply=each, skip_bad_rows=True) for each in (True, False)]
    assert both[0].records == both[1].records


@pytest.fixture
def prompts():
    return write_jsonl(Path("prompts.jsonl"), [{"prompt": f"Question {n}?"} for n in range(12)])


def test_prompts_alone_serve_dpo_grpo_and_evaluation_but_not_sft(prompts, tickets):
    flags = {"max_steps": 1, "max_new_tokens": 4}
    train_dpo(tickets, "dpo", prompts, pairs_from="temperature", **flags)
    train_grpo(
        tickets, "grpo", prompts, group_size=2, reward=lambda p, reply, a: len(reply), **flags
    )
    assert read_metrics("dpo") and read_metrics("grpo")
    summary = evaluate_models(prompts, models=[tickets, "dpo"], max_new_tokens=4)
    figures = summary["models"]["dpo"]["figures"].keys()
    assert "stops" in figures
    assert not figures & {"perplexity", "exact_match", "rouge_l_greedy"}
    with pytest.raises(UserError, match="needs a reply"):
        train_sft(prompts, model=tickets)
    with pytest.raises(UserError, match="needs a reply"):
        train_dpo(tickets, "other", prompts, pairs_from="data")


@pytest.mark.parametrize("reward", ["exact-match", "final-number", "rouge-l"])
def test_a_reward_that_uses_the_answer_refuses_rows_with_none(prompts, tickets, reward):
    flags = {"reward": reward, "max_new_tokens": 2}
    for step in (train_dpo, train_grpo):
        with pytest.raises(UserError, match=rf"prompts.jsonl, line \d+: the reward {reward}"):
            step(tickets, "out", prompts, **flags)
    with pytest.raises(UserError, match='Add an "answer"'):
        evaluate_models(prompts, models=[tickets], **flags)


@pytest.mark.parametrize(("text", "calls"), [("", 1), ("Let me see.", 2)])
def test_a_tool_call_as_the_template_writes_it_is_an_exact_match(text, calls):
    turn = assistant(text, tool_calls=[{"type": "function", "function": CALL}] * calls)
    [record] = read_rows({"tools": TOOLS, "messages": [user("Q"), turn]}).records
    template = Template("model", Tokenizer(published("qwen3")))
    reply = template.decode_reply(template.encode_reply(record.reply, record.prompt))
    assert reply.count("<tool_call>") == calls
    assert is_the_answer(reply, record.answer)
    assert not is_the_answer(reply.replace("Oslo", "Bern"), record.answer)
    assert not is_the_answer(reply.removesuffix("</tool_call>"), record.answer)
