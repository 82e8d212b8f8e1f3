"""GRPO's two options: a KL term, and several updates on one batch. Read grpo_train.py first.

Each compares a token's log-probability now with an earlier one. The KL term (--beta) looks back to
the reference, the model that we started from. The clipped ratio (--num-iterations) looks back to
the old policy, the one that sampled the batch.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from grpo_groups import token_log_probs
from support.lm.models import Model, load_model
from support.run.data import Data
from support.run.groups import Group
from support.run.run import Job
from support.settings import TrainSettings

_Step = TypeVar("_Step")


@dataclass(kw_only=True)
class UpdateSettings(TrainSettings):
    may_be_zero = ("beta",)

    beta: float = 0.0
    """The weight of the KL term. A larger beta keeps the policy nearer the reference."""
    num_iterations: int = 1
    """Optimizer steps on each batch of samples."""
    epsilon: float = 0.2
    """In those steps, stop pushing a token once its probability has moved by this share."""

    @property
    def is_variant(self) -> bool:
        return self.beta > 0 or self.num_iterations > 1


def clipped_loss(
    log_probs: Tensor, advantages: Tensor, groups: Sequence[Group], settings: UpdateSettings
) -> tuple[Tensor, dict[str, float]]:
    """Each token's loss, [tokens], and metrics that are summed over the tokens.

    This is equation 3 of Shao et al. (2024). With one update and no KL term, it is
    policy_gradient_loss.
    """
    old, metrics = log_probs.detach(), {}
    if settings.num_iterations > 1:
        old = log_probs.new_tensor([*chain(*(group.old_log_probs for group in groups))])
    ratios = (log_probs - old).exp()
    clipped = ratios.clamp(1 - settings.epsilon, 1 + settings.epsilon)
    # The smaller of the two: a move in the right direction stops paying, and a wrong one costs.
    losses = -torch.minimum(advantages * ratios, advantages * clipped)
    if settings.num_iterations > 1:
        metrics["clipped"] = (advantages * clipped < advantages * ratios).sum().item()

    if settings.beta:
        reference = log_probs.new_tensor([*chain(*(group.reference_log_probs for group in groups))])
        gaps = reference - log_probs
        # Never negative, and its mean over the policy's samples is KL(policy || reference). The
        # samples are the old policy's, and the ratio makes up for that, in the gradient too.
        kl = (gaps.exp() - gaps - 1) * ratios
        losses, metrics["kl"] = losses + settings.beta * kl, kl.sum().item()
    return losses, metrics


def load_reference(job: Job[Data[Any]]) -> Model:
    """The samples are new at every step, so unlike DPO, the KL term needs a second model."""
    settings, template, machine = job.settings, job.data.template, job.engine.machine
    if not settings.beta:
        return None
    return load_model(settings.model, template, machine, True, four_bit=settings.load_in_4bit)


@torch.no_grad()
def record_log_probs(groups: list[Group], reference: Model, job: Job[Data[UpdateSettings]]) -> None:
    """Score new samples with the earlier models that the loss needs. Reused ones have been."""
    engine, settings = job.engine, job.settings
    todo = [
        group
        for group in groups
        if (settings.beta or not group.is_equal)
        and not (group.old_log_probs or group.reference_log_probs)
    ]

    def score(group: Group) -> list[list[float]]:
        old = engine.model if settings.num_iterations > 1 else None
        return [token_log_probs(m, [group], engine).tolist() if m else [] for m in (old, reference)]

    for group, scores in zip(todo, engine.map(score, todo), strict=True):
        group.old_log_probs, group.reference_log_probs = scores
    if settings.num_iterations > 1:
        job.saves.keep("groups", [asdict(group) for group in groups])


def with_repeats(steps: list[_Step], settings: UpdateSettings) -> list[_Step]:
    """A batch of prompts stands in the plan once for each of its updates."""
    return [step for step in steps for _ in range(settings.num_iterations)][: settings.max_steps]


def reused_groups(step: int, job: Job[Data[UpdateSettings]]) -> list[Group]:
    """The groups of the step before, if they are due another update."""
    if (step - 1) % job.settings.num_iterations == 0:
        return []
    kept: list[dict[str, Any]] = job.saves.remember("groups", list)
    return [Group(**fields) for fields in kept]
