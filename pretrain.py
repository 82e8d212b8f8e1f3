"""Step 0 (optional): pretraining, where a base model comes from.

Reads plain text. Trains the GPT of gpt.py from random weights, and writes checkpoints/pretrain,
which sft_train.py takes as its --model.

The one idea: text needs no labels, because it is its own. The target at every position is simply
the token that comes next.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from gpt import GPT, GPTConfig
from support.cli import run_script
from support.commands import command
from support.console import say
from support.lm.models import Model
from support.pretraining.corpus import Corpus, prepare_text, show_batch
from support.pretraining.settings import TextSettings
from support.pretraining.windows import Plan, Windows
from support.run.run import Metrics, Run
from support.settings import Share
from utils import create_optimizer


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TextSettings):
    momentum: Share = 0.7
    """AdamW's beta1. On batches this small, 0.7 learns faster than the usual 0.9."""
    attention: Literal["fused", "plain"] = "plain"
    """Which of gpt.py's two attention functions runs. fused is faster."""


def batch_loss(model: Model, text: Windows, starts: list[int]) -> tuple[Tensor, Metrics]:
    """On the windows that begin at `starts`. Training and validation both call this."""
    tokens = text.read(starts).to(next(model.parameters()).device)  # [batch, time + 1]
    inputs, targets = tokens[:, :-1], tokens[:, 1:]  # the same text, one token apart
    logits = model(input_ids=inputs)  # [batch, time, vocab]
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return loss, {"loss": loss}


def training_loop(model: Model, text: Corpus, run: Run) -> None:
    settings, windows, held_out = run.settings, text.windows, text.held_out_windows
    steps = Plan(windows, run.items_per_step, settings.epochs, settings.max_steps, settings.seed)
    optimizer, scheduler = create_optimizer(
        model, len(steps), betas=(settings.momentum, 0.99), **settings.optimizer_options
    )
    model, optimizer = run.prepare(model, optimizer, scheduler)

    def validate() -> dict[str, float]:
        """On text that the model never trains on, and on the same windows each time."""
        starts = held_out.spread(settings.eval_windows)
        return run.mean_metrics(partial(batch_loss, model, held_out), starts)

    run.validate_before_training(validate)
    for step, starts in run.steps(steps):  # from step 1, or from where --resume left off
        for batch in run.batches(starts):  # one, unless you pass --grad-accum
            with run.autocast():  # bf16, where the machine has it
                loss, metrics = batch_loss(model, windows, batch)
            run.backward(loss * batch.share_of_step)  # on a laptop: loss.backward()
            run.log(metrics, batch)

        run.clip_gradients(settings.grad_clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.validate_and_save_if_due(step, validate):
            show_sample(text, run)


def show_sample(text: Corpus, run: Run) -> None:
    """What the model writes after the text's first few tokens."""
    tokenizer = run.template.tokenizer
    with run.autocast():
        ids = run.model.generate(text.opening, 200 if tokenizer.characters else 60)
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
    with Run("pretrain", text, is_base_model=True, can_shard=False) as run:
        if run.is_finished:
            return GPT.from_pretrained(settings.output_dir)
        model = create_model(text)
        size = sum(weight.numel() for weight in model.parameters())
        say(f"A GPT of {size:,} parameters, on {run.machine}.")
        show_batch(text)
        training_loop(model.to(run.machine.device), text, run)
        run.finish(trained_on=text.train)
    say(f"Next: {command('generate.py', '--model', settings.output_dir, '--temperature', 0.8)}")
    return model


if __name__ == "__main__":
    run_script(train, PretrainSettings, __doc__)
