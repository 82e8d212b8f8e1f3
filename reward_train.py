"""A reward model learns from preference pairs to give any reply a score.

Reads checkpoints/sft and preference_data.jsonl. Writes checkpoints/reward, which other scripts then
take as --reward.

The one idea: swap the output layer, which scores every next token, for a head with one output, and
read it at the reply's EOS token. No pair says what that number should be. The loss asks only for a
higher one on the chosen reply than on the rejected one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_loader import in_groups, numbered, plan_steps
from dpo_pairs import Pair, build_pairs
from support.cli import USUAL, from_keywords, run_script
from support.commands import command
from support.console import count, say
from support.errors import UserError
from support.evaluation.metrics import wins
from support.fast.output_layer import last_hidden_states
from support.lm.models import Model
from support.rows.pair_files import require_pairs
from support.rows.reading import SHIPPED_DATA, SHIPPED_PAIRS
from support.run.data import Data, inherit, load_data
from support.run.editions import EARLIER_DATA
from support.run.processes import Engine
from support.run.run import Job, Method, finish, start_job
from support.run.run_file import read_run
from support.run.trainable import load_trainable
from support.settings import REWARD_DIR, SFT_DIR, DataSettings, MachineSettings, TrainSettings
from utils import create_optimizer

_REWARD = Method("reward", plot="accuracy.png", shown=("loss", "margin", "accuracy"))


@dataclass(kw_only=True)
class RewardSettings(TrainSettings, DataSettings, MachineSettings):
    default_rate = 1e-4  # the peak learning rate, unless you pass --learning-rate
    can_shard = False

    data: Path | None = None
    """The pairs. By default the file that the model was trained on, else the shipped pairs."""
    model: str = str(SFT_DIR)
    """The model to put a head on."""
    output_dir: Path = REWARD_DIR
    """Where the reward model goes."""
    log_every: int = 5
    """Steps between lines of metrics."""


def bradley_terry_loss(chosen_rewards: Tensor, rejected_rewards: Tensor) -> Tensor:
    """-log P(chosen is preferred), if that is the sigmoid of the margin. Each input is [pairs].

    The head starts at zero, so the first loss is -log sigmoid(0) = ln 2.
    """
    return -F.logsigmoid(chosen_rewards - rejected_rewards).mean()


def compute_rewards(model: Model, pairs: Sequence[Pair], engine: Engine) -> Tensor:
    """The score of each reply: [2, pairs], chosen then rejected."""
    examples = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    with engine.autocast():  # attention looks back, so only the last token has seen the whole reply
        hidden = last_hidden_states(model, [example.input_ids for example in examples])
    return engine.model.score(hidden).view(2, -1)  # the head: [replies, width] to [replies, 1]


def training_loop(
    model: Model, pairs: list[Pair], held_out: list[Pair], job: Job[Data[RewardSettings]]
) -> None:
    settings, engine, log = job.settings, job.engine, job.log
    steps = plan_steps(pairs, settings, engine.processes)
    optimizer, scheduler = create_optimizer(model, len(steps), settings)
    model, optimizer = engine.prepare(model, optimizer)

    first_step = job.start_or_resume(len(steps), scheduler)  # 1, unless --resume
    for step, batches in numbered(steps, first_step):
        # Every pair of the step counts the same, however the batches are divided.
        step_pairs = sum(map(len, batches))
        metrics: dict[str, float] = {}
        for batch in engine.my_batches(batches):  # on a laptop: all of them
            chosen_rewards, rejected_rewards = compute_rewards(model, batch, engine)  # each [pairs]
            loss = bradley_terry_loss(chosen_rewards, rejected_rewards)
            share = len(batch) / step_pairs
            engine.backward(loss * share)
            engine.add(metrics, _metrics(chosen_rewards, rejected_rewards), share)

        metrics["grad_norm"] = engine.clip_grad_norm_(settings.grad_clip)
        learning_rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        evaluate = log.is_time_to_evaluate(step)
        checked = _validate(model, held_out, engine) if evaluate else {}
        log.write(step, metrics, learning_rate, checked)
        job.save_if_due(step)


def _metrics(chosen_rewards: Tensor, rejected_rewards: Tensor) -> dict[str, float]:
    margins = chosen_rewards - rejected_rewards
    metrics = {
        "loss": bradley_terry_loss(chosen_rewards, rejected_rewards),
        "accuracy": (margins.sign() + 1) / 2,  # a tie counts half
        "margin": margins,
        "chosen_reward": chosen_rewards,
        "rejected_reward": rejected_rewards,
    }
    return {name: values.mean().item() for name, values in metrics.items()}


@torch.no_grad()
def _validate(model: Model, held_out: list[Pair], engine: Engine) -> dict[str, float]:
    """The same metrics on pairs whose prompts the model never trains on."""
    metrics: dict[str, float] = {}
    for batch in engine.my_batches(in_groups(held_out, engine.settings.batch_size)):
        chosen_rewards, rejected_rewards = compute_rewards(model, batch, engine)
        engine.add(metrics, _metrics(chosen_rewards, rejected_rewards), len(batch) / len(held_out))
    return metrics | _length_baselines(held_out) if held_out else {}


def _length_baselines(pairs: list[Pair]) -> dict[str, float]:
    """A reward model that does no better than these may have learned only to count tokens."""
    longer = sum(wins(pair.chosen.learned_tokens, pair.rejected.learned_tokens) for pair in pairs)
    return {"longer_accuracy": longer / len(pairs), "shorter_accuracy": 1 - longer / len(pairs)}


def train(settings: RewardSettings) -> Model:
    inherited = None if settings.data else inherit(settings, read_run(settings.model)).data
    if inherited in (SHIPPED_DATA, EARLIER_DATA):
        settings = replace(settings, data=SHIPPED_PAIRS)
    data = load_data(settings, settings.model, keep_template=True)
    require_pairs(data.train, data.file.path)
    require_pairs(data.held_out, data.settings.val_data or data.file.path)
    pairs = build_pairs(data.train, data.template, data.max_length)
    held_out = build_pairs(data.held_out, data.template, data.max_length, "held-out pair")
    if not pairs:
        raise UserError(f"No pair from {data.file.path} has two different replies. Use other data.")
    with start_job(_REWARD, data) as job:
        if job.is_finished:
            return job.finished_model()
        training_loop(load_trainable(data, job.engine, scalar_head=True), pairs, held_out, job)
        model = finish(job, (pair.record.key for pair in pairs))
    if held_out:
        longer, shorter = _length_baselines(held_out).values()
        say(
            f"It ranks {job.log.kept_line['val_accuracy']:.1%} of "
            f'{count(len(held_out), "held-out pair")} correctly. "Pick the longer" scores '
            f'{longer:.1%}, and "pick the shorter" {shorter:.1%}.'
        )
    elsewhere = [] if Path(settings.model) == SFT_DIR else ["--model", settings.model]
    say(f"Next: {command('grpo_train.py', *elsewhere, '--reward', settings.output_dir)}")
    return model


def train_reward(
    sft_model_dir: str | Path = USUAL,
    output_dir: str | Path = USUAL,
    jsonl_path: str | Path | None = USUAL,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `lora_rank=8`."""
    return train(from_keywords(RewardSettings, locals(), sft_model_dir="model", jsonl_path="data"))


if __name__ == "__main__":
    run_script(train, RewardSettings, __doc__)
