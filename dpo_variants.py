"""The DPO family: other losses on the same four log-probabilities. Read dpo_train.py first.

Each is a function of h, how much more the policy has gained on the chosen reply than on the
rejected one:

    h = [log policy(chosen) - log reference(chosen)]
      - [log policy(rejected) - log reference(rejected)]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from dpo_pairs import Pair
from support.errors import UserError
from support.settings import Checked


@dataclass(kw_only=True)
class LossSettings(Checked):
    beta: float = 0.3
    """A larger beta keeps the policy nearer the reference."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """sigmoid is DPO as published. ipo aims at a fixed gap; hinge stops at a margin of 1."""
    label_smoothing: float = 0.0
    """The share of pairs that you expect to be labelled the wrong way round."""
    length_normalize: bool = False
    """Compare log-probabilities per token, not per reply."""
    sft_weight: float = 0.0
    """Add this much of the SFT loss on the chosen reply, which holds its probability up."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing and self.loss != "sigmoid":
            raise UserError(f"--label-smoothing does not apply to --loss {self.loss}. Drop one.")

    @property
    def is_variant(self) -> bool:
        extras = (self.label_smoothing, self.length_normalize, self.sft_weight)
        return self.loss != "sigmoid" or any(extras)


def preference_loss(
    logps: Sequence[Tensor], pairs: Sequence[Pair], settings: LossSettings
) -> Tensor:
    """The mean loss, from the four log-probabilities that dpo_loss takes. Each is [pairs]."""
    gains = torch.stack([logps[0] - logps[2], logps[1] - logps[3]])  # chosen, rejected
    if settings.length_normalize or settings.loss == "ipo":  # TRL's IPO is per token as well
        lengths = [(pair.chosen.learned_tokens, pair.rejected.learned_tokens) for pair in pairs]
        gains = gains / gains.new_tensor(lengths).T
    h, beta, flipped = gains[0] - gains[1], settings.beta, settings.label_smoothing

    if settings.loss == "ipo":
        # (h - 1 / 2 beta)^2: a gap that is too wide costs as much as one that is too narrow.
        losses = (h - 1 / (2 * beta)) ** 2
    elif settings.loss == "hinge":
        # max(0, 1 - beta h): a pair that is far enough apart gets no more gradient.
        losses = F.relu(1 - beta * h)
    else:
        # -(1 - e) log sigmoid(beta h) - e log sigmoid(-beta h), for a label flipped with chance e.
        losses = -(1 - flipped) * F.logsigmoid(beta * h) - flipped * F.logsigmoid(-beta * h)
    return losses.mean()


def variant_loss(
    policy_logps: Tensor,
    reference_logps: Tensor,
    pairs: Sequence[Pair],
    step_pairs: Sequence[Pair],
    settings: LossSettings,
) -> Tensor:
    """That and the SFT term in one call, for your own loop. The tensors are [2, pairs]."""
    sft_loss = -policy_logps[0].mean() / fmean(pair.chosen.learned_tokens for pair in step_pairs)
    loss = preference_loss([*policy_logps, *reference_logps], pairs, settings)
    return loss + settings.sft_weight * sft_loss
