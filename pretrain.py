"""Step 0 (optional): pretraining, where a base model comes from.

Reads plain text. Trains the GPT of gpt.py from random weights, and writes checkpoints/pretrain,
which sft_train.py takes as its --model.

The one idea: text needs no labels, because it is its own. The target at every position is simply
the token that comes next.
"""

from dataclasses import dataclass
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from data_loader import numbered
from gpt import GPT, GPTConfig
from support.cli import run_script
from support.commands import command
from support.console import say
from support.lm.models import Model
from support.pretraining.corpus import Corpus, prepare_text, show_batch
from support.pretraining.settings import TextSettings
from support.pretraining.windows import Windows, plan_windows
from support.run.processes import Engine
from support.run.run import Job, Method, finish, start_job
from support.settings import DataSettings, MachineSettings, TrainSettings
from utils import create_optimizer


@dataclass(kw_only=True)
class PretrainSettings(TextSettings, TrainSettings, DataSettings, MachineSettings):
    learning_rate: float | None = None
    """The peak learning rate. By default 5e-3, less past a width of 128, and 1e-4 with --model."""
    momentum: float = 0.7
    """AdamW's beta1. On batches this small, 0.7 learns faster than the usual 0.9."""
    attention: Literal["fused", "plain"] = "plain"
    """Which of gpt.py's two attention functions runs. fused is faster."""

    @property
    def peak_rate(self) -> float:
        # A wider layer adds up more weights, so the same step in each moves its output further.
        from_scratch = 5e-3 * 128 / max(self.n_embd or 0, 128)
        return self.learning_rate or (1e-4 if self.model else from_scratch)


def training_loop(
    model: Model, text: Corpus[PretrainSettings], job: Job[Corpus[PretrainSettings]]
) -> None:
    settings, engine, log = job.settings, job.engine, job.log
    steps = plan_windows(text.train, settings, engine.processes)
    optimizer, scheduler = create_optimizer(model, len(steps), settings, (settings.momentum, 0.99))
    model, optimizer = engine.prepare(model, optimizer)
    if job.starts_afresh:
        log.before_training(validate(model, text.held_out, engine))

    first_step = job.start_or_resume(len(steps), scheduler)  # 1, unless --resume
    for step, batches in numbered(steps, first_step):
        metrics: dict[str, float] = {}
        for batch in engine.my_batches(batches):
            tokens = text.train.read(batch).to(engine.machine.device)  # [batch, time + 1]
            inputs, targets = tokens[:, :-1], tokens[:, 1:]  # the same text, one token apart
            with engine.autocast():
                logits = model(input_ids=inputs)  # [batch, time, vocab]
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten()) / len(batches)
            engine.backward(loss)
            engine.add(metrics, {"loss": loss.item()})

        metrics["grad_norm"] = engine.clip_grad_norm_(settings.grad_clip)
        learning_rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        evaluate = log.is_time_to_evaluate(step)
        checked = validate(model, text.held_out, engine) if evaluate else {}
        log.write(step, metrics, learning_rate, checked)
        if evaluate:
            show_sample(text, engine)
        job.save_if_due(step)


def next_token_loss(model: Model, tokens: Tensor, engine: Engine) -> Tensor:
    """The loop's loss, for held-out tokens [batch, time + 1]."""
    tokens = tokens.to(engine.machine.device)
    with engine.autocast():
        logits = model(input_ids=tokens[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def validate(model: Model, held_out: Windows, engine: Engine) -> dict[str, float]:
    """The same loss on text that the model never trains on, and on the same windows each time."""
    settings = cast(PretrainSettings, engine.settings)
    batches = held_out.spread(settings.eval_windows or len(held_out), settings.batch_size)
    windows = sum(map(len, batches))
    metrics: dict[str, float] = {}
    for batch in engine.my_batches(batches):
        loss = next_token_loss(model, held_out.read(batch), engine)
        engine.add(metrics, {"loss": loss.item()}, len(batch) / windows)
    return metrics


def show_sample(text: Corpus[PretrainSettings], engine: Engine) -> None:
    """What the model writes after the text's first few tokens."""
    tokenizer = text.template.tokenizer
    with engine.autocast():
        ids = engine.model.generate(text.opening, 200 if tokenizer.characters else 60)
    say(f"\n{tokenizer.decode(ids)}\n", "cyan")


def create_model(text: Corpus) -> GPT:
    settings, vocab_size = text.settings, text.template.tokenizer.n_vocab
    fused = settings.attention == "fused"
    if settings.model:
        return GPT.from_pretrained(settings.model, fused)
    sizes = settings.block_size, settings.n_layer, settings.n_head, settings.n_embd
    return GPT(GPTConfig(vocab_size, *sizes), fused)


def train(settings: PretrainSettings) -> GPT:
    text = prepare_text(settings)
    with start_job(Method("pretrain", makes_base_model=True), text) as job:
        if job.is_finished:
            return GPT.from_pretrained(settings.output_dir)
        model = create_model(text)
        size = sum(weight.numel() for weight in model.parameters())
        say(f"A GPT of {size:,} parameters, on {job.engine.machine}.")
        show_batch(text)
        training_loop(model.to(job.engine.machine.device), text, job)
        finish(job, text.trained_on)
    say(f"Next: {command('generate.py', '--model', settings.output_dir, '--temperature', 0.8)}")
    return model


if __name__ == "__main__":
    run_script(train, PretrainSettings, __doc__)
