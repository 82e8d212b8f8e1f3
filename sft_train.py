"""Step 2: supervised fine-tuning (SFT) teaches a model that continues text to answer and stop.

Reads training_data.jsonl and GPT-2. Writes checkpoints/sft.

The one idea: this is the loss that the model was pretrained with, the negative log-probability of
the next token, but counted only on the replies that we want and on their end tokens.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

from data_loader import Example, build_examples, in_groups, make_batch, plan_steps
from support.checkpoints import draft_folder, save_run
from support.cli import run_script
from support.console import excerpt, say, warn
from support.devices import Machine, choose_machine
from support.lora import add_adapters
from support.models import Model, load_model
from support.preparing import Data, prepare_data, sample_prompt
from support.records import prompt_text
from support.run_log import RunLog
from support.settings import GPT2, SFT_DIR, TrainSettings
from utils import Sampling, compute_token_log_probs, create_optimizer, generate_replies


@dataclass(kw_only=True)
class SFTSettings(TrainSettings):
    model: str = GPT2
    """The model to start from: a Hugging Face name or a folder."""
    output_dir: Path = SFT_DIR
    """Where the trained model goes."""
    learning_rate: float | None = None
    """The peak learning rate. By default 1e-4, or 1e-3 with LoRA."""


def train(settings: SFTSettings) -> Model:
    machine = choose_machine(settings)
    data = prepare_data(settings, settings.model)
    if any(record.rejected for record in data.train):
        warn("these rows are preference pairs. SFT trains on the chosen side.")
    examples = build_examples(data.train, data.template, data.max_length)
    held_out = build_examples(data.held_out, data.template, data.max_length, "held-out row")
    held_out_batches = in_groups(held_out, settings.batch_size)
    steps = plan_steps(examples, settings)

    with draft_folder(settings.output_dir, settings.model, data) as folder:
        model = load_model(settings.model, data.template, machine)
        model = add_adapters(model, settings.lora_rank, data.template)
        peak_rate = settings.learning_rate or (1e-3 if settings.lora_rank else 1e-4)
        optimizer, scheduler = create_optimizer(model, peak_rate, len(steps), settings)
        show_sample(model, data, machine)
        log = RunLog(folder, settings)
        log.before_training(validate(model, held_out_batches, machine))

        for step, batches in log.track(steps):
            # Every learned token of the step counts the same, however the batches are divided.
            learned_tokens = count_learned(batches)
            metrics = {"loss": 0.0}
            for batch in batches:
                with machine.autocast():
                    log_probs = compute_token_log_probs(model, **make_batch(batch))
                loss = -log_probs.sum() / learned_tokens  # log_probs: [batch, time]
                loss.backward()
                metrics["loss"] += loss.item()

            metrics["grad_norm"] = clip_grad_norm_(model.parameters(), settings.grad_clip).item()
            learning_rate = optimizer.param_groups[0]["lr"]
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

            evaluate = log.is_time_to_evaluate(step)
            checked = validate(model, held_out_batches, machine) if evaluate else {}
            log.write(step, metrics, learning_rate, checked)
            if evaluate:
                show_sample(model, data, machine)

        model = save_run(folder, "sft", model, data, data.train, log)
    say(f"\nSaved the model, metrics.jsonl and loss.png in {settings.output_dir}.")
    elsewhere = f" --model {settings.output_dir}" if settings.output_dir != SFT_DIR else ""
    say(f"Next: python dpo_train.py{elsewhere}")
    return model


def count_learned(batches: list[list[Example]]) -> int:
    return sum(example.learned_tokens for batch in batches for example in batch)


@torch.no_grad()
def validate(model: Model, batches: list[list[Example]], machine: Machine) -> dict[str, float]:
    """The same loss on rows that the model never trains on. If it rises, the model memorises."""
    total = 0.0
    with machine.autocast():
        for batch in batches:
            total -= compute_token_log_probs(model, **make_batch(batch)).sum().item()
    return {"loss": total / count_learned(batches)} if batches else {}


def show_sample(model: Model, data: Data[SFTSettings], machine: Machine) -> None:
    """A falling loss can hide a broken model. A reply cannot."""
    prompt = sample_prompt(data)
    with machine.autocast():
        [reply] = generate_replies(model, data.template, [prompt], Sampling(max_new_tokens=48))
    ending = "" if data.template.has_stopped(reply) else " [does not stop]"
    say(f"  > {excerpt(prompt_text(prompt), 80)}", "dim")
    say(f"  {excerpt(data.template.decode_reply(reply), 400)}{ending}", "cyan")


def train_sft(
    jsonl_path: str | Path,
    output_dir: str | Path = SFTSettings.output_dir,
    batch_size: int = SFTSettings.batch_size,
    max_length: int | None = SFTSettings.max_length,
    learning_rate: float | None = SFTSettings.learning_rate,
    max_steps: int | None = SFTSettings.max_steps,
    warmup_steps: int = SFTSettings.warmup_steps,
    grad_clip: float = SFTSettings.grad_clip,
    log_every: int = SFTSettings.log_every,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `lora_rank=8`."""
    settings = SFTSettings(
        data=Path(jsonl_path),
        output_dir=Path(output_dir),
        batch_size=batch_size,
        max_length=max_length,
        learning_rate=learning_rate,
        max_steps=max_steps,
        warmup_steps=warmup_steps,
        grad_clip=grad_clip,
        log_every=log_every,
        **options,
    )
    return train(settings)


if __name__ == "__main__":
    run_script(train, SFTSettings, __doc__)
