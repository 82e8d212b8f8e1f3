"""Step 2: supervised fine-tuning (SFT) teaches a model that continues text to answer and stop.

Reads training_data.jsonl and GPT-2. Writes checkpoints/sft.

The one idea: this is the loss that the model was pretrained with, the negative log-probability of
the next token, but counted only on the replies that we want and on their end tokens.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from data_loader import Example, build_examples, in_groups, make_batch, plan_steps
from support.checkpoints import draft_folder, save_run
from support.cli import run_script
from support.console import excerpt, say, warn
from support.engine import Engine
from support.models import Model
from support.preparing import Data, prepare_data, sample_prompt
from support.records import prompt_text
from support.run_log import RunLog
from support.saves import Saves
from support.settings import GPT2, SFT_DIR, TrainSettings
from support.trainable import load_trainable
from utils import Sampling, compute_token_log_probs, create_optimizer, generate_replies


@dataclass(kw_only=True)
class SFTSettings(TrainSettings):
    model: str = GPT2
    """The model to start from: a Hugging Face name or a folder."""
    learning_rate: float | None = None
    """The peak learning rate. By default 1e-4, or 1e-3 with LoRA."""


def train(settings: SFTSettings) -> Model:
    data = prepare_data(settings, settings.model)
    if any(record.rejected for record in data.train):
        warn("these rows are preference pairs. SFT trains on the chosen side.")
    examples = build_examples(data.train, data.template, data.max_length)
    held_out = build_examples(data.held_out, data.template, data.max_length, "held-out row")
    held_out_batches = in_groups(held_out, settings.batch_size)
    engine = Engine(data.settings)  # on a laptop, its methods are PyTorch's of the same name
    saves = Saves("sft", data, engine)
    if saves.is_finished:
        return saves.finished_model()

    with draft_folder(saves) as folder:
        model = load_trainable(data, engine)
        steps = plan_steps(examples, settings, engine.processes)
        peak_rate = settings.learning_rate or (1e-3 if settings.lora_rank else 1e-4)
        optimizer, scheduler = create_optimizer(model, peak_rate, len(steps), settings)
        model, optimizer = engine.prepare(model, optimizer)
        log = RunLog(folder, engine)
        if not saves.resumed:
            show_sample(data, engine)
            log.before_training(validate(model, held_out_batches, engine))

        for step, batches in saves.resumable(steps, scheduler, log):
            # Every learned token of the step counts the same, however the batches are divided.
            learned_tokens = count_learned(batches)
            metrics: dict[str, float] = {}
            for batch in engine.my_batches(batches):
                with engine.autocast():
                    log_probs = compute_token_log_probs(model, **make_batch(batch))
                loss = -log_probs.sum() / learned_tokens  # log_probs: [batch, time]
                engine.backward(loss)
                engine.add(metrics, {"loss": loss.item()})

            metrics["grad_norm"] = engine.clip_grad_norm_(settings.grad_clip)
            learning_rate = optimizer.param_groups[0]["lr"]
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

            evaluate = log.is_time_to_evaluate(step)
            checked = validate(model, held_out_batches, engine) if evaluate else {}
            log.write(step, metrics, learning_rate, checked)
            if evaluate:
                show_sample(data, engine)

        model = save_run(folder, saves, data.train, log)
    say(f"\nSaved the model, metrics.jsonl and loss.png in {settings.output_dir}.")
    elsewhere = f" --model {settings.output_dir}" if settings.output_dir != SFT_DIR else ""
    say(f"Next: python dpo_train.py{elsewhere}")
    return model


def count_learned(batches: list[list[Example]]) -> int:
    return sum(example.learned_tokens for batch in batches for example in batch)


@torch.no_grad()
def validate(model: Model, batches: list[list[Example]], engine: Engine) -> dict[str, float]:
    """The same loss on rows that the model never trains on. If it rises, the model memorises."""
    learned_tokens = count_learned(batches)
    metrics: dict[str, float] = {}
    with engine.autocast():
        for batch in engine.my_batches(batches):
            log_probs = compute_token_log_probs(model, **make_batch(batch))
            engine.add(metrics, {"loss": -log_probs.sum().item() / learned_tokens})
    return metrics


def show_sample(data: Data[SFTSettings], engine: Engine) -> None:
    """A falling loss can hide a broken model. A reply cannot."""
    if engine.sharding:  # no process holds enough of the model to generate alone
        return
    prompt, sampling = sample_prompt(data), Sampling(max_new_tokens=48)
    with engine.autocast():
        [reply] = generate_replies(engine.model, data.template, [prompt], sampling)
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
