"""reward_train.py, its folder in plain transformers, and --reward DIR."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    FACTS,
    assert_same_metrics,
    assert_same_weights,
    assistant,
    read_jsonl,
    save_tiny,
    signal_during,
    small_tokenizer,
    user,
    write_jsonl,
)

import generate
from dpo_train import train_dpo
from evaluate import evaluate_models
from grpo_train import train_grpo
from reward_train import train_reward
from rewards import REWARDS
from sft_train import train_sft
from support.checkpoint.run_file import read_run
from support.errors import Stopped, UserError
from support.reward.loading import load_reward
from support.rows.reading import SHIPPED_PAIRS
from support.rows.records import Record, ask, with_system

QUICK = {"max_steps": 4, "warmup_steps": 1, "learning_rate": 1e-2, "log_every": 1}


def test_it_starts_at_ln_2_and_learns_to_beat_the_length_baselines(tiny, pairs, capsys):
    train_reward(tiny, "out", pairs, val_fraction=0.3, **QUICK | {"max_steps": 12})
    lines = read_jsonl(Path("out/metrics.jsonl"))
    assert (lines[0]["loss"], lines[0]["accuracy"]) == (pytest.approx(math.log(2)), 0.5)

    encode, held_out = (
        transformers.AutoTokenizer.from_pretrained(tiny).encode,
        read_run("out").held_out,
    )
    rows = [r for r in read_jsonl(pairs) if Record(ask(r["instruction"]), "").key in held_out]
    gaps = torch.tensor([len(encode(r["chosen"])) - len(encode(r["rejected"])) for r in rows])
    longer = ((gaps > 0) + (gaps == 0) / 2).mean().item()
    assert 0 < longer < 1
    assert lines[-1]["val_longer_accuracy"] == pytest.approx(longer)
    assert lines[-1]["val_shorter_accuracy"] == pytest.approx(1 - longer)
    assert lines[-1]["val_accuracy"] == 1
    assert f"It ranks 100.0% of {len(rows)} validation pairs correctly" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"template": "chatml", "lora_rank": 2}),
        ("llama", {"template": "chatml", "gradient_checkpointing": True}),
        ("qwen3", {"lora_rank": 2, "load_in_4bit": True}),
        ("gemma2", {}),
        ("gpt2", {"system": "Be brief."}),
    ],
)
def test_plain_transformers_gives_the_same_scores_in_a_padded_batch(pairs, kind, options):
    for extra, package in (("lora_rank", "peft"), ("load_in_4bit", "bitsandbytes")):
        if extra in options:
            pytest.importorskip(package)
    train_reward(save_tiny("model", kind, initializer_range=0.2), "out", pairs, **QUICK, **options)
    reward = load_reward("out", REWARDS)
    system = options.get("system")
    ours = [reward(Record(with_system(ask(asked), system), ""), answer) for asked, answer in FACTS]
    assert max(ours) - min(ours) > 0.01

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in FACTS
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    assert model(**batch).logits[:, 0].tolist() == pytest.approx(ours, abs=1e-4)
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    piped = transformers.pipeline("text-classification", "out", device="cpu")(texts, batch_size=4)
    assert [each["score"] for each in piped] == pytest.approx(ours, abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
@pytest.mark.parametrize(
    ("end", "pad"),
    [
        ("<|im_end|>\n", "<|endoftext|>"),
        ("<|im_end|>\n", "<|im_end|>"),
        ("<|im_end|>", "<|endoftext|>"),
        ("<|im_end|>", "<|im_end|>"),  # then transformers reads the reply's own last token
        ("<|im_end|>", None),
    ],
)
def test_a_model_trained_elsewhere_scores_as_it_does_in_transformers(kind, end, pad):
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '" + end + "' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        save_tiny("base", kind, tokenizer, initializer_range=0.2),
        num_labels=1,
        pad_token_id=pad and tokenizer.convert_tokens_to_ids(pad),
    )
    for part in (model, tokenizer):
        part.save_pretrained("judge")
    judge, tokenizer = (
        load_reward("judge", REWARDS),
        transformers.AutoTokenizer.from_pretrained("judge"),
    )
    for question, answer in FACTS[:3]:
        ids = tokenizer.apply_chat_template(
            [user(question), assistant(answer)], return_tensors="pt"
        )
        theirs = model(**ids).logits.item()
        assert judge(Record(ask(question), ""), answer) == pytest.approx(theirs, abs=1e-4)


def test_the_saved_folder_has_the_held_out_margin_that_was_logged(lively, pairs):
    val_data = write_jsonl(
        Path("val.jsonl"), [{"prompt": "Hm?", "chosen": "Ok.", "rejected": "No"}]
    )
    train_reward(lively, "out", pairs, val_data=val_data, **QUICK)
    chosen, rejected = load_reward("out", REWARDS).of_each(Record(ask("Hm?"), ""), ["Ok.", "No"])
    last = read_jsonl(Path("out/metrics.jsonl"))[-1]
    assert (chosen, rejected) == pytest.approx(
        (last["val_chosen_reward"], last["val_rejected_reward"]), abs=1e-4
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_resumed_run_has_the_same_bits(tiny, pairs, lora_rank):
    pytest.importorskip("peft")
    options = QUICK | {"lora_rank": lora_rank}
    train_reward(tiny, "straight", pairs, **options)
    with signal_during(2), pytest.raises(Stopped):
        train_reward(tiny, "out", pairs, **options)
    train_reward(tiny, "out", pairs, resume=True, **options)
    assert_same_weights("out", "straight", 0)
    assert_same_metrics("out", "straight", 0)
    assert train_reward(tiny, "out", pairs, resume=True, **options).score.weight.any()


def test_with_no_flags_it_takes_the_shipped_pairs_but_never_in_place_of_your_data(tiny, facts):
    train_sft(model=tiny, max_steps=1, val_fraction=0.01)
    train_reward(max_steps=1)
    assert read_run("checkpoints/reward").settings["data"] == [str(SHIPPED_PAIRS)]
    train_sft(facts, model=tiny, max_steps=1)
    with pytest.raises(UserError, match=r"facts.jsonl, line \d: this is no pair"):
        train_reward(max_steps=1)


def test_the_folder_works_wherever_a_reward_does(tiny, lively, pairs, capsys):
    train_reward(lively, "judge", pairs, **QUICK)
    short = {"reward": "judge", "max_steps": 1, "max_new_tokens": 4, "check_prompts": 0}
    judge = load_reward("judge", REWARDS)
    train_dpo(tiny, "dpo", pairs, **short)
    for pair in read_jsonl(Path("dpo.pairs.jsonl")):
        better, worse = judge.of_each(
            Record(ask(pair["prompt"]), ""), [pair["chosen"], pair["rejected"]]
        )
        assert better > worse
    train_grpo(tiny, "grpo", pairs, **short)
    assert "--reward judge" in capsys.readouterr().out.splitlines()[-1]

    summary = evaluate_models(pairs, models=[tiny, "grpo"], reward="judge", max_new_tokens=4)
    scored = summary["models"]["grpo"]["figures"]["reward"]["value"]
    assert scored == pytest.approx(
        read_jsonl(Path("grpo/metrics.jsonl"))[-1]["val_reward"], abs=1e-4
    )
    accuracy = read_jsonl(Path("judge/metrics.jsonl"))[-1]["val_accuracy"]
    assert summary["pairs"]["reward_accuracy"]["value"] == pytest.approx(accuracy)
    assert "The reward model ranks" in capsys.readouterr().out


def test_a_text_longer_than_the_context_keeps_its_end(pairs):
    train_reward(save_tiny("model", n_positions=64, initializer_range=0.3), "out", pairs, **QUICK)
    judge, endings = load_reward("out", REWARDS), ["Yes, gladly.", "No!"]
    first, second = (judge.of_each(Record(ask(c + "~" * 200), ""), endings) for c in "ab")
    assert first == second
    assert first[0] != first[1]


def test_the_two_kinds_of_folder_are_not_mistaken_for_each_other(tiny, pairs):
    with pytest.raises(UserError, match=r"Run reward_train\.py first"):
        train_grpo(tiny, "out", pairs, reward="checkpoints/reward")
    with pytest.raises(UserError, match="is no reward model"):
        train_grpo(tiny, "out", pairs, reward=tiny)
    with pytest.raises(UserError, match="takes no head"):
        train_reward(save_tiny("mamba", "mamba"), "out", pairs)
    train_reward(tiny, "judge", pairs, max_steps=1)
    for misuse in (
        lambda: train_dpo("judge", "out", pairs),
        lambda: evaluate_models(pairs, models=[tiny, "judge"]),
        lambda: generate.main(generate.GenerateSettings(model="judge", prompt="Hi")),
        lambda: generate.main(generate.GenerateSettings(model="judge", data=pairs)),
    ):
        with pytest.raises(UserError, match=r"judge is a reward model.*Pass it as --reward"):
            misuse()
    with pytest.raises(UserError, match="holds the reward model"):
        train_grpo(tiny, "judge", pairs, reward="judge")
