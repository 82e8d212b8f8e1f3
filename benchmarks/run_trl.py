"""A run of TRL's trainer, in a process of its own. speed.py and labels.py start it."""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import trl
import tyro
from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from sql_reward import same_result
from support.lm.tool_turns import in_short_form
from support.reward.tools import load_tools
from support.settings import ToolSettings
from tool_use.cars_tools import query
from tool_use.reward import says_the_answer

# Our short form for tools, so that TRL gives the model the very tokens that it was trained on.
SHORT_FORM = (
    "{% for m in messages %}<|im_start|>"
    "{{ 'user\\n<result>' if m.role == 'tool' else m.role + '\\n' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SHORT_CALL = {"name": "{name}", "arguments": "{content}"}
SHORT_REPLY = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<call>(?P<name>\w+) ",
            "close": "<|im_end|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": SHORT_CALL},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


@dataclass
class Settings:
    method: Literal["sft", "dpo", "reward", "grpo", "distill"]
    data: Path
    model: str
    output_dir: Path
    precision: Literal["fp32", "bf16"]
    batch_size: int
    max_length: int
    learning_rate: float
    warmup_steps: int
    epochs: int = 1
    tuned: bool = True
    """Every setting that we found to be faster, in place of TRL's defaults."""
    allocator: bool = False
    """The allocator settings that our scripts use."""
    attention: str = "eager"
    """Of a tuned run. On a CPU, written-out attention is no slower than the fused kernel on
    short rows."""
    group_size: int = 8
    max_new_tokens: int = 64
    teacher: str = ""
    tools: Path | None = None
    """The tool of the cars task, for GRPO."""


class TimedDPOTrainer(trl.DPOTrainer):
    """A precomputed reference pass runs in the constructor, and counts as training."""

    def _precompute_ref_logps(self, *arguments: Any) -> Any:
        start = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds = time.perf_counter() - start
        return dataset


def load(settings: Settings) -> Any:
    config = AutoConfig.from_pretrained(settings.model)
    if settings.tuned:
        config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"
    attention = settings.attention if settings.tuned else None
    kind: Any = AutoModelForCausalLM
    if settings.method == "reward":
        kind, config.num_labels = AutoModelForSequenceClassification, 1
    return kind.from_pretrained(
        settings.model, config=config, dtype="float32", attn_implementation=attention
    )


def rule(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return list(map(same_result, completions, map(json.loads, answer)))


def rule_with_tools(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    replies = (turns[-1].get("content") or "" for turns in completions)
    return list(map(says_the_answer, replies, map(json.loads, answer)))


def main(settings: Settings) -> None:
    if settings.allocator:
        from support.fast.allocator import keep_freed_memory

        keep_freed_memory()
    options: dict[str, Any] = {
        "output_dir": str(settings.output_dir),
        "use_cpu": True,
        "bf16": settings.precision == "bf16",
        "num_train_epochs": settings.epochs,
        "per_device_train_batch_size": settings.batch_size,
        "max_length": settings.max_length,
        "learning_rate": settings.learning_rate,
        "warmup_steps": settings.warmup_steps,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.01,
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 1,
    }
    rows = [json.loads(line) for line in settings.data.read_bytes().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if settings.tuned:
        options |= {"activation_checkpointing": False, "optim": "adamw_torch_fused"}
    if settings.tuned and settings.method not in ("grpo", "distill"):  # they have own samplers
        options |= {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
        for row in rows:
            prompt, *replies = (len(tokenizer.encode(text)) for text in row.values())
            row["length"] = prompt + max(replies)

    if settings.method == "grpo":  # a column has one type, and the answers mix text and numbers
        rows = [row | {"answer": json.dumps(row["answer"])} for row in rows]
    if tools := load_tools(ToolSettings(tools=settings.tools)):
        tokenizer.chat_template, tokenizer.response_template = SHORT_FORM, SHORT_REPLY
        options["max_tool_calling_iterations"] = tools.max_turns - 1
        for row in rows:
            row["prompt"] = [turn.message() for turn in in_short_form(tools.opening(row["prompt"]))]

    shared = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if settings.method == "sft":
        trainer = trl.SFTTrainer(load(settings), args=trl.SFTConfig(**options), **shared)
    elif settings.method == "reward":
        trainer = trl.RewardTrainer(load(settings), args=trl.RewardConfig(**options), **shared)
    elif settings.method == "grpo":
        del options["max_length"]
        # Its batches count replies. One group to a pass is faster than the whole step in one.
        options["per_device_train_batch_size"] = settings.group_size
        options["gradient_accumulation_steps"] = settings.batch_size
        sizes = {
            "num_generations": settings.group_size,
            "max_completion_length": settings.max_new_tokens,
        }
        config, shared["tools"] = trl.GRPOConfig(**options, **sizes), tools and [query]
        reward = rule_with_tools if tools else rule
        trainer = trl.GRPOTrainer(load(settings), reward, config, **shared)
    elif settings.method == "distill":
        del options["max_length"]
        config = trl.DistillationConfig(max_completion_length=settings.max_new_tokens, **options)
        teacher = load(replace(settings, model=settings.teacher))
        trainer = trl.DistillationTrainer(
            load(settings), teacher_model=teacher, args=config, **shared
        )
    else:
        config = trl.DPOConfig(precompute_ref_log_probs=settings.tuned, **options)
        reference = None if settings.tuned else load(settings)
        trainer = TimedDPOTrainer(load(settings), reference, args=config, **shared)

    start = time.perf_counter() - getattr(trainer, "reference_seconds", 0.0)
    trainer.train()
    line = {"step": trainer.state.global_step, "seconds": time.perf_counter() - start}
    logged = [each["reward"] for each in trainer.state.log_history if "reward" in each]
    line |= {"reward": sum(logged) / len(logged)} if logged else {}
    trainer.save_model()
    (settings.output_dir / "metrics.jsonl").write_text(json.dumps(line) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(tyro.cli(Settings))
