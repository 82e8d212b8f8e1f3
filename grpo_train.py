"""Group Relative Policy Optimization (GRPO): a model learns from its own replies, by a reward.

Reads checkpoints/sft and the prompts of training_data.jsonl. Writes checkpoints/grpo.

The one idea: sample a group of replies to one prompt, and score them. Make those that beat their
group's mean likelier, and the others less likely. Nobody shows the model a good reply, so it learns
only from what it now and then gets right by chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_loader import in_groups, numbered, plan_steps
from grpo_groups import GroupSettings, greedy_metrics, report_cuts, sample_groups, token_log_probs
from grpo_variants import (
    UpdateSettings,
    clipped_loss,
    load_reference,
    record_log_probs,
    reused_groups,
    with_repeats,
)
from rewards import REWARDS
from support.cli import USUAL, from_keywords, run_script
from support.commands import command
from support.console import say
from support.evaluation.scoring import Scorer, load_reward
from support.lm.models import Model
from support.rows.pair_files import check_pairs
from support.run.data import Data, load_data
from support.run.groups import Group, GroupReport, group_metrics
from support.run.run import Job, Method, finish, start_job
from support.run.trainable import load_trainable
from support.settings import GRPO_DIR, SFT_DIR, DataSettings, MachineSettings, TrainSettings
from utils import create_optimizer

_GRPO = Method(
    "grpo",
    plot="reward.png",
    shown=("reward", "length", "stops", "entropy", "equal_groups", "kl"),
    has_reference=True,
)


@dataclass(kw_only=True)
class GRPOSettings(UpdateSettings, GroupSettings, TrainSettings, DataSettings, MachineSettings):
    default_rate = 1e-5
    can_shard = False  # each process needs the whole model, to sample from it

    model: str = str(SFT_DIR)
    """The model to start from, which is also the reference."""
    output_dir: Path = GRPO_DIR
    """Where the trained model goes."""
    reward: str = "one-sentence"
    """What a good reply is: a name in rewards.py, FILE.py:FUNCTION, or a reward model's folder."""
    epochs: float | None = None  # type: ignore[assignment]
    """Passes over the prompts, in place of --max-steps."""
    max_steps: int | None = None
    """Optimizer steps. By default 20."""
    batch_size: int = 4
    """Prompts in one forward pass of one process. Each brings its whole group."""
    learning_rate: float | None = None
    """The peak learning rate. By default 1e-5, or 1e-4 with LoRA."""
    warmup_steps: int | None = 2
    """Steps over which the learning rate climbs to its peak."""
    log_every: int = 1
    """Steps between lines of metrics."""
    keep_best: bool = False
    """End with the weights of the check that had the highest held-out reward."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.epochs or self.max_steps):
            self.max_steps = 20


def group_advantages(rewards: Tensor) -> Tensor:
    """How far each reward lies above its group's mean, in standard deviations: [groups, size]."""
    mean, std = rewards.mean(dim=1, keepdim=True), rewards.std(dim=1, keepdim=True)
    return (rewards - mean) / (std + 1e-4)


def policy_gradient_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Each token's loss, whose gradient is -advantage times that of log p. Both are [tokens]."""
    # p / p is 1. But with the lower p held fixed, it has the gradient of log p.
    ratios = (log_probs - log_probs.detach()).exp()
    return -advantages * ratios


def training_loop(policy: Model, reward: Scorer, job: Job[Data[GRPOSettings]]) -> None:
    settings, engine, log = job.settings, job.engine, job.log
    steps = with_repeats(plan_steps(job.data.train, settings, engine.processes), settings)
    optimizer, scheduler = create_optimizer(policy, len(steps), settings)
    policy, optimizer = engine.prepare(policy, optimizer)
    reference, report = load_reference(job), GroupReport(reward.name, reward.full_marks, len(steps))
    if job.starts_afresh:
        log.before_training(greedy_metrics(job.data.held_out, reward, job))

    first_step = job.start_or_resume(len(steps), scheduler)  # 1, unless --resume
    for step, batches in numbered(steps, first_step):
        groups = reused_groups(step, job) or sample_groups(batches, reward, job, step)
        if settings.is_variant:  # only with --beta or --num-iterations
            record_log_probs(groups, reference, job)
        # Every sampled token of the step counts the same, however the batches are divided.
        step_tokens = sum(len(reply) for group in groups for reply in group.replies)
        metrics = group_metrics(groups)
        # Where all rewards are equal, all advantages are 0. Only a KL term then has a gradient.
        useful = [group for group in groups if settings.beta or not group.is_equal]
        for batch in engine.my_batches(in_groups(useful, settings.batch_size)):
            log_probs = token_log_probs(policy, batch, engine)  # [tokens]
            advantages = _token_advantages(batch).to(log_probs)  # [tokens]
            losses = policy_gradient_loss(log_probs, advantages)
            if settings.is_variant:
                losses, more = clipped_loss(log_probs, advantages, batch, settings)
                engine.add(metrics, more, 1 / step_tokens)
            engine.backward(losses.sum() / step_tokens)
            engine.add(metrics, {"loss": losses.sum().item()}, 1 / step_tokens)

        metrics["grad_norm"] = engine.clip_grad_norm_(settings.grad_clip)
        learning_rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        evaluate = log.is_time_to_evaluate(step)
        checked = greedy_metrics(job.data.held_out, reward, job) if evaluate else {}
        log.write(step, metrics, learning_rate, checked)
        report.watch(step, groups)  # shows replies, and says if there is nothing to learn
        job.save_if_due(step)


def _token_advantages(groups: Sequence[Group]) -> Tensor:
    """Every token of a reply gets that reply's advantage: [tokens]."""
    rewards = torch.tensor([group.rewards for group in groups], dtype=torch.float64)
    lengths = torch.tensor([len(reply) for group in groups for reply in group.replies])
    return group_advantages(rewards).flatten().repeat_interleave(lengths)


def train(settings: GRPOSettings) -> Model:
    reward = load_reward(settings.reward, REWARDS, settings)
    settings = replace(settings, reward=reward.name)
    data = load_data(settings, settings.model, keep_template=True, needs_reply=False)
    check_pairs(data.train + data.held_out, data.file.path, None, may_mix=True)
    reward.check_answers(data.train + data.held_out)
    report_cuts(data)
    with start_job(_GRPO, data, reward_file=reward.fingerprint) as job:
        if job.is_finished:
            return job.finished_model()
        # Dropout stays off, so the policy that learns is the very one that was sampled.
        training_loop(load_trainable(data, job.engine), reward, job)
        policy = finish(job, (record.key for record in data.train))
    own_reward = ["--reward", reward.name] if reward.fingerprint else []
    models = ["--models", settings.model, settings.output_dir]
    say(f"Next: {command('evaluate.py', *models, *own_reward)}")
    return policy


def train_grpo(
    sft_model_dir: str | Path = USUAL,
    output_dir: str | Path = USUAL,
    jsonl_path: str | Path | None = USUAL,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `beta=0.1`.

    `reward` may also be a function.
    """
    return train(from_keywords(GRPOSettings, locals(), sft_model_dir="model", jsonl_path="data"))


if __name__ == "__main__":
    run_script(train, GRPOSettings, __doc__)
