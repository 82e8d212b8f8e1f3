"""Rows and replies are whole by default, and a model is used in the form it was trained in."""

from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    FACTS,
    assistant,
    read_jsonl,
    read_rows,
    save_tiny,
    small_tokenizer,
    user,
    write_jsonl,
)

import export
import generate
from data_loader import JSONLDataset, build_examples, make_batch
from dpo_train import DPOSettings, train_dpo
from evaluate import evaluate_models
from grpo_train import GRPOSettings
from rewards import REWARDS
from sft_train import batch_loss, train_sft
from support.checkpoint.opening import open_checkpoint
from support.data.lengths import reply_limit
from support.data.loading import load_data
from support.errors import UserError
from support.evaluation.lineup import EvaluateSettings, choose_lineup
from support.lm.templates import SOURCES
from support.reward.loading import load_rows_and_reward
from support.rows.records import IGNORE
from support.run.run import Run
from support.settings import DataSettings
from utils import load_tokenizer

SFT = "checkpoints/sft"
END = "<|endoftext|>"
COMPLETIONS = [{"prompt": f"Part {n}: ", "completion": "in stock"} for n in range(12)]


def filler(tokens):
    """The small tokenizer has no merge for this character."""
    return "~" * tokens


def row(question, answer="Yes.", **keys):
    return {"instruction": question, "response": answer, **keys}


def file_of(rows, name="rows.jsonl"):
    return write_jsonl(Path(name), rows)


def taught(rows, model, **options):
    """The text of each example, and the part of it that is learned."""
    data = load_data(DataSettings(data=file_of(rows), val_fraction=0, **options), model)
    decode = data.template.tokenizer.decode
    return [
        (decode(each.input_ids), decode([label for label in each.labels if label != IGNORE]))
        for each in build_examples(data.train, data.template, data.settings.max_length)
    ]


def sft(rows, model, **options):
    return train_sft(file_of(rows), model=model, **{"max_steps": 1, "val_fraction": 0} | options)


def answer_file(rows, **options):
    settings = generate.GenerateSettings(data=file_of(rows, "asked.jsonl"), **options)
    generate.main(settings)
    return read_jsonl(Path("answers.jsonl"))


@pytest.fixture
def chat_model():
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = SOURCES["chatml"]
    return save_tiny("chat", tokenizer=tokenizer)


@pytest.fixture
def asked(monkeypatch):
    """(prompt, max_new_tokens) for each reply that generate.py then writes."""
    found, stream, roll_out = [], generate.stream_tokens, generate.roll_out

    def watched(model, prompts, stop_ids, sampling, *rest, **options):
        decode = load_tokenizer(model.name_or_path).decode
        found.extend((decode(ids), sampling.max_new_tokens) for ids in prompts)
        return stream(model, prompts, stop_ids, sampling, *rest, **options)

    def watched_batch(*arguments, **options):
        with pytest.MonkeyPatch.context() as patch:  # training's own samples go this way too
            patch.setattr("rollouts.stream_tokens", watched)
            return roll_out(*arguments, **options)

    monkeypatch.setattr(generate, "stream_tokens", watched)
    monkeypatch.setattr(generate, "roll_out", watched_batch)
    return found


# Rows


def test_a_row_of_900_tokens_is_learned_whole(tiny):
    long = row("Who?", filler(300), system="Be exact.", input=filler(600))
    [(text, learned)] = taught([long], tiny)
    assert text.startswith(f"Be exact.\n\n### Instruction:\nWho?\n\n{filler(600)}\n")
    assert learned == filler(300) + END
    assert len(JSONLDataset("rows.jsonl", load_tokenizer(tiny))[0][0]) > 900


def test_old_turns_go_first_and_the_system_prompt_stays(tiny, capsys):
    turns = [turn for n in "ABC" for turn in (user(n + filler(400)), assistant(f"Reply {n}."))]
    system = {"role": "system", "content": "Be exact."}
    [(text, learned)] = taught([{"messages": [system, *turns]}], tiny)
    assert text.startswith("<|im_start|>system\nBe exact.<|im_end|>\n<|im_start|>user\nB~")
    assert learned == "Reply B.<|im_end|>Reply C.<|im_end|>"
    assert "1 row (first: rows.jsonl, line 1) lost the oldest turns" in capsys.readouterr().out


def test_a_row_that_cannot_fit_is_left_out_and_counted(tiny, capsys):
    rows = [row("Short?"), row(filler(1100)), row("Long?", filler(1100))]
    assert [learned for _, learned in taught(rows, tiny)] == ["Yes." + END]
    assert "left out 2 rows (first: rows.jsonl, line 2)" in capsys.readouterr().out
    assert all(weight.isfinite().all() for weight in sft(rows, tiny).parameters())
    with pytest.raises(UserError, match="longer context"):
        taught(rows[1:], tiny)


def test_a_reply_cut_by_the_users_limit_is_counted_and_does_not_end(tiny, capsys):
    [(text, learned)] = taught([row("Why?", filler(90)), row(filler(90))], tiny, max_length=40)
    assert "Why?" in text
    assert set(learned) == {"~"}
    assert "in 1 row of over 40 tokens, the reply is cut" in capsys.readouterr().out


def test_exactly_the_replies_and_their_ends_are_learned(tiny):
    turns = [user("a"), assistant("b"), assistant("c"), user("d"), assistant("e")]
    [(_, learned)] = taught([{"system": "s", "messages": turns}], tiny)
    assert learned == "b<|im_end|>c<|im_end|>e<|im_end|>"


def test_the_loss_of_long_and_short_rows_is_hugging_faces(tiny):
    rows = [row("One?", filler(5)), row(filler(500), filler(300))]
    model = sft(rows, tiny)
    examples = build_examples(read_rows(*rows).records, open_checkpoint(SFT).template, 1024)
    assert (make_batch(examples)["labels"] != IGNORE).sum(dim=1).tolist() == [6, 301]
    own = [
        model(torch.tensor([each.input_ids]), labels=torch.tensor([each.labels])).loss
        for each in examples
    ]
    expected = (6 * own[0] + 301 * own[1]) / 307
    torch.testing.assert_close(batch_loss(model, examples)[0], expected)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_step_split_by_tokens_has_the_same_gradient(tiny, monkeypatch, method):
    rows = [
        {"prompt": filler(40 * n + 1), "chosen": filler(95 * (n % 2) + 5), "rejected": "No."}
        for n in range(8)
    ]
    passes, gradients = [], []

    backward, clip = Run.backward, Run.clip_gradients

    def counted(run, loss):
        passes[-1] += 1
        backward(run, loss)

    def kept(run, limit):
        gradients.append([weight.grad.clone() for weight in run.model.parameters()])
        clip(run, limit)

    monkeypatch.setattr(Run, "backward", counted)
    monkeypatch.setattr(Run, "clip_gradients", kept)
    for tokens in (10**6, 300):
        monkeypatch.setattr("support.run.run.TOKENS_ELSEWHERE", tokens)
        passes.append(0)
        options = {"max_steps": 1, "val_fraction": 0, "output_dir": f"out-{tokens}"}
        if method == "sft":
            sft(rows, tiny, batch_size=8, **options)
        else:
            train_dpo(tiny, jsonl_path=file_of(rows), sft_weight=0.5, check_prompts=0, **options)
    assert passes[0] == 1
    assert passes[1] >= 5
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


# Replies


def test_the_limit_goes_by_tokens_and_not_by_bytes(tiny):
    rows = [row(f"Q{n}", FACTS[7][1] * 3) for n in range(600)] + [row("Last", filler(99))]
    assert reply_limit(read_rows(*rows).records, open_checkpoint(tiny).template) == 125


def test_a_long_reply_is_learned_generated_and_scored_whole(tiny):
    long = "".join(f"{n};" for n in range(10, 40))  # 90 tokens
    rows = [row(f"Count, take {n}.", long) for n in range(10, 22)]
    sft(rows, tiny, max_steps=120, learning_rate=1e-2, batch_size=2, val_fraction=0.3)
    assert generate.answer(["Count, take 12."]) == [long]
    figures = evaluate_models(models=[SFT])["models"]["sft"]["figures"]
    assert figures["exact_match"]["value"] == figures["stops"]["value"] == 1


def test_the_limit_and_a_shared_system_prompt_are_remembered(gpt2_tokenizer, asked):
    base = save_tiny("base", tokenizer=gpt2_tokenizer.hf, n_embd=8, n_layer=1, n_head=1)
    rows = [row(f"Q{n}?", "a" + " b" * 98, system="Answer in verse.") for n in range(3)]
    sft(rows, base)
    generate.answer(["Why?"])
    generate.main(generate.GenerateSettings(prompt="Why?"))
    answer_file([{"instruction": "Why?"}])
    written = "Answer in verse.\n\n### Instruction:\nWhy?\n\n### Response:\n"
    assert asked == [(written, 125)] * 3

    assert transformers.GenerationConfig.from_pretrained(SFT).max_new_tokens == 125
    tokenizer = transformers.AutoTokenizer.from_pretrained(SFT)
    options = {"tokenize": False, "add_generation_prompt": True}
    assert tokenizer.apply_chat_template([user("Why?")], **options) == written

    pytest.importorskip("gguf")
    export.main(export.ExportSettings())
    lines = Path("exports/sft/Modelfile").read_text().splitlines()
    assert {"PARAMETER num_predict 125", 'SYSTEM """Answer in verse."""'} <= set(lines)


def test_a_system_prompt_that_only_some_rows_have_is_not_remembered(tiny):
    sft([row("A?", system="Be exact."), row("B?")], tiny)
    assert open_checkpoint(SFT).system is None


def test_a_file_with_longer_answers_raises_the_limit_and_a_flag_wins(tiny, asked):
    sft([row("A?", filler(3))], tiny)
    answer_file([row("B?", filler(99))])
    generate.answer(["B?"])
    generate.answer(["B?"], max_new_tokens=7)
    generate.answer(["B?"], tiny)
    assert [limit for _, limit in asked] == [125, 28, 7, 256]


@pytest.mark.parametrize("settings", [DPOSettings, GRPOSettings])
def test_sampling_in_training_has_room_for_the_longest_answer(tiny, settings):
    data = file_of([row("A?", filler(99)), row("B?")])
    assert load_data(settings(data=data, val_fraction=0), tiny).settings.max_new_tokens == 125


@pytest.mark.parametrize("says_so", [True, False])
@pytest.mark.parametrize(("stops", "limit"), [(False, 28), (True, 125)])
def test_a_rejected_side_that_was_cut_off_does_not_raise_the_limit(tiny, stops, limit, says_so):
    template, sides = open_checkpoint(tiny).template, (filler(3), filler(99))
    pair = {"prompt": "A?", "chosen": sides[0], "chosen_ids": template.encode_reply(sides[0])}
    pair |= {"rejected": sides[1], "rejected_ids": template.encode_reply(sides[1], ends=stops)}
    pair |= {"chosen_stops": True, "rejected_stops": stops} if says_so else {}
    assert load_data(DataSettings(data=file_of([pair])), tiny).reply_limit == limit


@pytest.mark.parametrize(
    ("reward", "limit"),
    [("exact-match", 26), ("final-number", 256), (["final-number", "no-repeats=0.2"], 256)],
)
def test_final_number_leaves_room_to_work_out_a_bare_answer(tiny, reward, limit):
    flags = {"data": file_of([row("A?", "7"), row("B?", "8")]), "reward": reward}
    for settings in (DPOSettings, GRPOSettings):
        assert (
            load_rows_and_reward(settings(**flags, model=tiny), REWARDS)[0].settings.max_new_tokens
            == limit
        )
    assert choose_lineup(EvaluateSettings(models=[tiny], **flags), REWARDS).max_new_tokens == limit


def test_a_longer_limit_given_in_training_is_handed_on(tiny, pairs):
    train_dpo(tiny, jsonl_path=pairs, max_steps=1, max_new_tokens=300, check_prompts=0)
    assert open_checkpoint("checkpoints/dpo").reply_limit == 300


def test_each_line_of_answers_says_whether_its_reply_stopped(tiny):
    sft([row("Short?", "No."), row("Long?", "abcdefghij")], tiny, max_steps=80, learning_rate=1e-2)
    rows = [{"instruction": "Short?", "stops": 3}, {"instruction": "Long?"}]
    short, long = answer_file(rows, max_new_tokens=5)
    assert short.pop("confidence") > long["confidence"] == 0
    assert short == {"instruction": "Short?", "original_stops": 3, "stops": True, "reply": "No."}
    assert long["stops"] is False


def test_generation_drops_old_turns_before_the_system_prompt(tiny, asked):
    turns = [user(filler(1100)), assistant("Noted."), user("Why?")]
    generate.answer([turns], tiny, system="Be exact.", max_new_tokens=2)
    assert asked == [("Be exact.\n\n### Instruction:\nWhy?\n\n### Response:\n", 2)]


def test_saved_pairs_say_which_side_was_cut_off(lively, facts, capsys):
    options = {"pairs_from": "data", "max_new_tokens": 4, "val_fraction": 0, "check_prompts": 0}
    train_dpo(lively, "first", facts, max_steps=1, **options)
    [saved] = [path for path in Path().rglob("*pairs.jsonl") if "held_out" not in path.name]
    assert {(p["chosen_stops"], p["rejected_stops"]) for p in read_jsonl(saved)} == {(True, False)}
    train_dpo(lively, "second", saved, max_steps=1, val_fraction=0, check_prompts=0)
    assert "not used" not in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"template": "chatml"}, {"lora_rank": 2}])
@pytest.mark.parametrize("has_generation_config", [True, False])
def test_every_end_token_survives_two_saves(pairs, options, has_generation_config):
    if "lora_rank" in options:
        pytest.importorskip("peft")
    base = save_tiny("base", "llama", eos_token_id=[0, 7])
    if not has_generation_config:
        Path(base, "generation_config.json").unlink()
    sft([row("A?")], base, **options)
    train_dpo(jsonl_path=pairs, max_steps=1, check_prompts=0)
    for folder in (SFT, "checkpoints/dpo"):
        assert {0, 7} <= set(transformers.GenerationConfig.from_pretrained(folder).eos_token_id)
        assert 7 in open_checkpoint(folder).template.stop_ids


# The form of a prompt


def test_completions_get_no_template_on_a_base_model(tiny, asked):
    assert taught(COMPLETIONS, tiny)[0] == (f"Part 0: in stock{END}", f"in stock{END}")
    sft(COMPLETIONS, tiny)
    answer_file(COMPLETIONS[:1])
    assert asked[0][0] == "Part 0: "


def test_completions_get_a_chat_models_template(chat_model, asked, capsys):
    prompt = "<|im_start|>user\nPart 0:<|im_end|>\n<|im_start|>assistant\n"
    assert taught(COMPLETIONS, chat_model)[0][0] == f"{prompt}in stock<|im_end|>\n"
    tokenizer = load_tokenizer(chat_model)
    assert tokenizer.decode(JSONLDataset("rows.jsonl", tokenizer)[0][0].tolist()).startswith(prompt)
    sft(COMPLETIONS, chat_model)
    for model in (chat_model, SFT):
        answer_file(COMPLETIONS[:1], model=model)
    assert [text for text, _ in asked] == [prompt] * 2
    assert "not applied" not in capsys.readouterr().out


def test_the_system_prompt_of_templated_completions_is_a_turn(chat_model):
    rows = [each | {"system": "Be exact."} for each in COMPLETIONS]
    assert taught(rows, chat_model)[0][0].startswith("<|im_start|>system\nBe exact.<|im_end|>")
    sft(rows, chat_model)
    assert open_checkpoint(SFT).system == "Be exact."


def test_each_model_is_evaluated_in_its_own_form(tiny, chat_model):
    rows = [each | {"completion": " " + each["completion"]} for each in COMPLETIONS]
    sft(rows, tiny, output_dir="bare", val_fraction=0.4)
    sft(rows, chat_model, output_dir="templated", val_fraction=0.4)
    for names in (["bare", "templated"], ["templated", "bare"], [tiny, chat_model]):
        together = evaluate_models("rows.jsonl", models=names, max_new_tokens=2)["models"]
        for name, found in zip(names, together.values(), strict=True):
            [alone] = evaluate_models("rows.jsonl", models=[name], max_new_tokens=2)[
                "models"
            ].values()
            assert found["figures"]["perplexity"] == alone["figures"]["perplexity"]
