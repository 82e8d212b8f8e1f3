"""Step 2: supervised fine-tuning (SFT) teaches a model that continues text to answer and stop.

Reads training_data.jsonl and GPT-2. Writes checkpoints/sft.

The one idea: this is the loss that the model was pretrained with, the negative log-probability of
the next token, but counted only on the replies that we want and on their EOS tokens.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_loader import Example, build_examples, in_groups, make_batch, numbered, plan_steps
from support.cli import USUAL, from_keywords, run_script
from support.commands import command
from support.console import excerpt, say, warn
from support.lm.models import Model
from support.rows.records import prompt_text
from support.run.data import Data, load_data, sample_prompt
from support.run.processes import Engine
from support.run.run import Job, Method, finish, start_job
from support.run.trainable import load_trainable
from support.settings import GPT2, SFT_DIR, DataSettings, MachineSettings, TrainSettings
from utils import Sampling, compute_token_log_probs, create_optimizer, generate_replies


@dataclass(kw_only=True)
class SFTSettings(TrainSettings, DataSettings, MachineSettings):
    default_rate = 1e-4  # the peak learning rate, unless you pass --learning-rate

    model: str = GPT2
    """The model to start from: a Hugging Face name or a folder."""


def training_loop(
    model: Model, examples: list[Example], held_out: list[Example], job: Job[Data[SFTSettings]]
) -> None:
    settings, engine, log = job.settings, job.engine, job.log
    steps = plan_steps(examples, settings, engine.processes)
    optimizer, scheduler = create_optimizer(model, len(steps), settings)
    model, optimizer = engine.prepare(model, optimizer)
    if job.starts_afresh:
        show_sample(job.data, engine)
        log.before_training(validate(model, held_out, engine))

    first_step = job.start_or_resume(len(steps), scheduler)  # 1, unless --resume
    for step, batches in numbered(steps, first_step):
        # Every learned token of the step counts the same, however the batches are divided.
        learned_tokens = sum(example.learned_tokens for batch in batches for example in batch)
        metrics: dict[str, float] = {}
        for batch in engine.my_batches(batches):  # on a laptop: all of them
            with engine.autocast():  # bf16, where the machine has it
                log_probs = compute_token_log_probs(model, **make_batch(batch))  # [batch, time]
            loss = -log_probs.sum() / learned_tokens
            engine.backward(loss)  # on a laptop: loss.backward()
            engine.add(metrics, {"loss": loss.item()})

        metrics["grad_norm"] = engine.clip_grad_norm_(settings.grad_clip)
        learning_rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        evaluate = log.is_time_to_evaluate(step)
        checked = validate(model, held_out, engine) if evaluate else {}
        log.write(step, metrics, learning_rate, checked)
        if evaluate:
            show_sample(job.data, engine)
        job.save_if_due(step)


def summed_loss(model: Model, batch: list[Example], engine: Engine) -> Tensor:
    """-log p(label), added up over the batch's learned tokens."""
    with engine.autocast():
        log_probs = compute_token_log_probs(model, **make_batch(batch))  # [batch, time]
    return -log_probs.sum()


@torch.no_grad()
def validate(model: Model, held_out: list[Example], engine: Engine) -> dict[str, float]:
    """The same loss on rows that the model never trains on. If it rises, the model overfits."""
    learned_tokens = sum(example.learned_tokens for example in held_out)
    metrics: dict[str, float] = {}
    with engine.autocast():  # around all batches, so that the weights are converted once
        for batch in engine.my_batches(in_groups(held_out, engine.settings.batch_size)):
            engine.add(metrics, {"loss": summed_loss(model, batch, engine).item() / learned_tokens})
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


def train(settings: SFTSettings) -> Model:
    data = load_data(settings, settings.model)
    if any(record.rejected for record in data.train):
        warn("these rows are preference pairs. SFT trains on the chosen side.")
    examples = build_examples(data.train, data.template, data.max_length)
    held_out = build_examples(data.held_out, data.template, data.max_length, "held-out row")
    with start_job(Method("sft"), data) as job:
        if job.is_finished:
            return job.finished_model()
        training_loop(load_trainable(data, job.engine), examples, held_out, job)
        model = finish(job, (record.key for record in data.train))
    elsewhere = [] if settings.output_dir == SFT_DIR else ["--model", settings.output_dir]
    say(f"Next: {command('dpo_train.py', *elsewhere)}")
    return model


def train_sft(
    jsonl_path: str | Path | None = USUAL,
    output_dir: str | Path = USUAL,
    batch_size: int = USUAL,
    max_length: int | None = USUAL,
    learning_rate: float | None = USUAL,
    max_steps: int | None = USUAL,
    warmup_steps: int | None = USUAL,
    grad_clip: float = USUAL,
    log_every: int = USUAL,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `lora_rank=8`."""
    return train(from_keywords(SFTSettings, locals(), jsonl_path="data"))


if __name__ == "__main__":
    run_script(train, SFTSettings, __doc__)
