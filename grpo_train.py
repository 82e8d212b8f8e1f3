"""Group Relative Policy Optimization (GRPO): a model learns from its own replies, by a reward.

Reads checkpoints/sft and the prompts of training_data.jsonl. Writes checkpoints/grpo.

The one idea: sample a group of replies to one prompt, and score them. Make those that beat their
group's mean likelier, and the others less likely. Nobody shows the model a good reply, so it learns
only from what it now and then gets right by chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from data_loader import make_batch, plan_steps
from rewards import REWARDS
from rollouts import TITLES, Group, group_metrics, held_out_reward, sample_step
from support.cli import from_keywords, run_script
from support.commands import command
from support.console import say
from support.data.loading import Data
from support.lm.models import Model, load_model
from support.reward.feedback import GroupReport
from support.reward.loading import load_prompts_and_reward, scoring_flags
from support.reward.scorer import Scorer
from support.rows.reading import is_shipped
from support.rows.records import IGNORE, Record
from support.run.run import Metrics, Run
from support.settings import GroupSettings
from utils import compute_token_log_probs, create_optimizer


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(GroupSettings):
    output_dir: Path = Path("checkpoints/grpo")
    """Where the trained model goes."""
    max_steps: PositiveInt | None = None
    """Optimizer steps. By default enough for 512 prompts if the reward checks answers, else 20."""
    batch_size: PositiveInt | None = None
    """Prompts in one forward pass of one process. Each brings its whole group. By default 8 if the
    reward checks answers, else 4."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. By default 3e-5 if the reward checks answers, else 1e-5. LoRA takes
    ten times that."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty. A larger beta keeps the policy nearer the reference."""
    num_iterations: PositiveInt = 1
    """Optimizer steps on each batch of samples."""
    epsilon: PositiveFloat = 0.2
    """In those steps, stop pushing a token once its probability has moved by this share."""

    def dependent_defaults(self, rows: Sequence[Record], reward: Scorer | None) -> dict[str, Any]:
        # A habit shows in every group, and is soon learned. Each right answer teaches little.
        is_slow = reward and reward.checks_answers(rows)
        steps = self.steps_for(512, rows, batch_size=8) if is_slow else 20
        return super().dependent_defaults(rows, reward) | {
            "reward": "one-sentence" if all(map(is_shipped, self.data)) else None,
            "epochs": None,
            "max_steps": None if self.epochs else steps,
            "batch_size": 8 if is_slow else 4,
            "learning_rate": self.rate_for_lora(3e-5 if is_slow else 1e-5),
        }


def group_advantages(rewards: Tensor) -> Tensor:
    """How far each reward lies above its group's mean, in standard deviations: [groups, size]."""
    mean, std = rewards.mean(dim=1, keepdim=True), rewards.std(dim=1, keepdim=True)
    return (rewards - mean) / (std + 1e-4)


def policy_gradient_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Each token's loss, whose gradient is -advantage times that of log p. Both are [tokens]."""
    # p / p is 1. But with the lower p held fixed, it has the gradient of log p.
    ratios = (log_probs - log_probs.detach()).exp()
    return -advantages * ratios


def batch_loss(
    policy: Model, groups: Sequence[Group], beta: float, epsilon: float
) -> tuple[Tensor, Metrics]:
    """The mean over every sampled token, each of which gets its reply's advantage."""
    log_probs = token_log_probs(policy, groups)  # [tokens]
    rewards = torch.tensor([group.rewards for group in groups], dtype=torch.float64)
    lengths = torch.tensor([each.learned_tokens for group in groups for each in group.examples])
    advantages = group_advantages(rewards).flatten().repeat_interleave(lengths).to(log_probs)

    metrics = {}
    if recorded := [*chain(*(group.old_log_probs for group in groups))]:  # --num-iterations
        old = log_probs.new_tensor(recorded)
        losses, metrics["clipped"] = clipped_loss(log_probs, old, advantages, epsilon)
    else:
        old = log_probs.detach()
        losses = policy_gradient_loss(log_probs, advantages)
    if beta:
        reference = log_probs.new_tensor([*chain(*(group.reference_log_probs for group in groups))])
        metrics["kl"] = kl_penalty(log_probs, old, reference)
        losses = losses + beta * metrics["kl"]
    return losses.mean(), {"loss": losses, **metrics}


def token_log_probs(model: Model, groups: Sequence[Group]) -> Tensor:
    """log p(token | tokens so far) for every sampled token, one reply after another: [tokens]."""
    batch = make_batch([example for group in groups for example in group.examples])
    return compute_token_log_probs(model, **batch)[batch["labels"] != IGNORE]


def training_loop(policy: Model, data: Data, reward: Scorer, run: Run) -> None:
    settings, rows = run.settings, data.train
    steps = plan_steps(rows, run.items_per_step, settings.epochs, settings.max_steps, settings.seed)
    steps = [step for step in steps for _ in range(settings.num_iterations)][: settings.max_steps]
    optimizer, scheduler = create_optimizer(policy, len(steps), **settings.optimizer_options)
    policy, optimizer = run.prepare(policy, optimizer, scheduler)
    reference, report = load_reference(run), GroupReport(reward, len(steps))
    # This loss says nothing about progress, so we score replies to validation prompts.
    validate = partial(held_out_reward, data, reward, run)

    run.validate_before_training(validate)
    for step, prompts in run.steps(steps):  # from step 1, or from where --resume left off
        groups = groups_for_step(step, prompts, reward, reference, run)
        run.log(group_metrics(groups))
        report.watch(step, groups)  # shows replies, and says if there is nothing to learn
        # Where all rewards are equal, all advantages are 0. Only a KL penalty then has a gradient.
        useful = [group for group in groups if settings.beta or not group.is_equal]
        for batch in run.batches(useful, whole_step=groups):
            with run.autocast():  # bf16, where the machine has it
                loss, metrics = batch_loss(policy, batch, settings.beta, settings.epsilon)
            run.backward(loss * batch.share_of_step)  # on a laptop: loss.backward()
            run.log(metrics, batch)

        run.clip_gradients(settings.grad_clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        run.validate_and_save_if_due(step, validate)


def groups_for_step(
    step: int, prompts: list[Record], reward: Scorer, reference: Model | None, run: Run
) -> list[Group]:
    """The policy gradient holds only for replies that follow the policy's own distribution. So
    they are sampled afresh, at temperature 1 and with no top-k."""

    def sample() -> list[dict[str, Any]]:
        groups = sample_step(step, prompts, reward, run)
        record_log_probs(groups, reference, run)
        return [vars(group) for group in groups]

    is_due = (step - 1) % run.settings.num_iterations == 0  # by default, at every step
    return [Group(**fields) for fields in run.remember("groups", sample, afresh=is_due)]


def train(settings: GRPOSettings) -> Model:
    data, reward = load_prompts_and_reward(settings, REWARDS)
    with Run(
        "grpo",
        data,
        shown=("reward", *reward.parts, "length", "stops", "entropy", "equal_groups", "kl"),
        plot="reward.png",
        titles=TITLES | {"kl": "KL per token", "clipped": "Share of tokens clipped"},
        has_reference=True,
        can_shard=False,  # each process needs the whole model, to sample from it
    ) as run:
        if run.is_finished:
            return run.finished_model()
        # Dropout stays off, so the policy that learns is the very one that was sampled.
        training_loop(run.load_model(), data, reward, run)
        policy = run.finish(trained_on=data.train)
    models = ["--models", settings.model, settings.output_dir]
    say(f"Next: {command('evaluate.py', *models, *scoring_flags(settings))}")
    return policy


# Two options, each of which compares a token's log-probability with an earlier model's. A first
# reading can stop here.


def clipped_loss(
    log_probs: Tensor, old: Tensor, advantages: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """In place of policy_gradient_loss, for samples of an `old` policy: equation 3 of Shao et al.
    (2024). Returns each token's loss, and whether it was clipped. All are [tokens]."""
    ratios = (log_probs - old).exp()
    clipped = ratios.clamp(1 - epsilon, 1 + epsilon)
    # The smaller of the two: a move in the right direction stops paying, and a wrong one costs.
    losses = -torch.minimum(advantages * ratios, advantages * clipped)
    return losses, advantages * clipped < advantages * ratios


def kl_penalty(log_probs: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """How far each token has moved from the model that we started from. All are [tokens]."""
    gaps = reference - log_probs
    # Never negative, and its mean over the policy's samples is KL(policy || reference). The
    # samples are the old policy's, and the ratio makes up for that, in the gradient too.
    return (gaps.exp() - gaps - 1) * (log_probs - old).exp()


def load_reference(run: Run) -> Model | None:
    """The samples are new at every step, so unlike DPO, the KL penalty needs a second model."""
    name, four_bit = run.settings.model, run.settings.load_in_4bit
    if not run.settings.beta:
        return None
    return load_model(name, run.template, run.machine, quiet=True, four_bit=four_bit)


def record_log_probs(groups: list[Group], reference: Model | None, run: Run) -> None:
    """Score new samples with whichever of the earlier models the loss needs."""
    todo = [group for group in groups if reference or not group.is_equal]

    def scores(model: Model) -> list[list[float]]:
        return run.map(lambda some: [token_log_probs(model, [one]).tolist() for one in some], todo)

    if run.settings.num_iterations > 1:
        for group, own in zip(todo, scores(run.model), strict=True):
            group.old_log_probs = own
    if reference:
        for group, own in zip(todo, scores(reference), strict=True):
            group.reference_log_probs = own


def train_grpo(
    sft_model_dir: str | Path | None = None,
    output_dir: str | Path | None = None,
    jsonl_path: str | Path | None = None,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `beta=0.1`.

    `reward` may also be a function.
    """
    return train(from_keywords(GRPOSettings, locals(), sft_model_dir="model", jsonl_path="data"))


if __name__ == "__main__":
    run_script(train, GRPOSettings, __doc__)
