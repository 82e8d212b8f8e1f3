"""Step 3: Direct Preference Optimization (DPO) teaches a model which of two replies is better.

Reads checkpoints/sft, and either preference pairs or prompts, for which the model then makes its
own pairs by a reward (see dpo_pairs.py). Writes checkpoints/dpo.

The one idea: a reply's implicit reward is how far the policy (the model in training) has raised its
log-probability above the reference's (the model that we started from). The loss asks for a higher
one on the chosen reply than on the rejected one. No reward model is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from data_loader import in_groups, make_batch, numbered, plan_steps
from dpo_pairs import Pair, PairSettings, collect_pairs, each_once
from dpo_pairs import create_preference_pairs as create_preference_pairs
from dpo_variants import LossSettings, preference_loss
from rewards import REWARDS
from support.cli import USUAL, from_keywords, run_script
from support.commands import command
from support.console import say
from support.evaluation.scoring import load_reward
from support.lm.models import Model
from support.rows.pair_files import check_pairs
from support.rows.records import IGNORE
from support.run.data import Data, load_data
from support.run.processes import Engine
from support.run.run import Job, Method, finish, start_job
from support.run.trainable import load_trainable
from support.settings import DPO_DIR, SFT_DIR, DataSettings, MachineSettings, TrainSettings, Unset
from utils import compute_token_log_probs, create_optimizer

_LogProbs = tuple[Tensor, Tensor, Tensor, Tensor]  # as dpo_loss takes them
_DPO = Method(
    "dpo",
    plot="reward_margin.png",
    shown=("loss", "dpo_loss", "margin", "accuracy"),
    files=("pairs.jsonl", "held_out_pairs.jsonl"),
    has_reference=True,
)


@dataclass(kw_only=True)
class DPOSettings(LossSettings, PairSettings, TrainSettings, DataSettings, MachineSettings):
    model: str = str(SFT_DIR)
    """The model to start from, which is also the reference."""
    output_dir: Path = DPO_DIR
    """Where the trained model goes."""
    epochs: float = Unset(1.0)
    """Passes over the pairs. Left unset, it is 2 for pairs by reward."""
    learning_rate: float | None = None
    """The peak learning rate. By default 4e-5 for pairs by reward, else 1e-5. LoRA takes ten times
    that."""
    sft_weight: float = Unset(0.0)
    """Add this much of the SFT loss on the chosen reply, which holds its probability up. Left
    unset, it is 0.5 for pairs by reward."""
    warmup_steps: int | None = 3
    """Steps over which the learning rate climbs to its peak."""
    log_every: int = 5
    """Steps between lines of metrics."""

    def _for_reward_pairs(self, usual: float, setting: float) -> float:
        return usual if self.pairs_from == "reward" and isinstance(setting, Unset) else setting

    @property
    def num_epochs(self) -> float:
        return self._for_reward_pairs(2.0, self.epochs)

    @property
    def default_rate(self) -> float:  # type: ignore[override]
        return 4e-5 if self.pairs_from == "reward" else 1e-5

    @property
    def sft_factor(self) -> float:
        return self._for_reward_pairs(0.5, self.sft_weight)


def dpo_loss(
    policy_chosen_logps: Tensor,
    policy_rejected_logps: Tensor,
    reference_chosen_logps: Tensor,
    reference_rejected_logps: Tensor,
    beta: float = 0.1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Equation 7 of Rafailov et al. (2023). Each input is [pairs], summed over a reply.

    Returns the mean loss and the two rewards, [pairs]. At first the policy is the reference, so
    the rewards are 0 and the loss is -log sigmoid(0) = ln 2.
    """
    chosen_rewards = beta * (policy_chosen_logps - reference_chosen_logps)
    rejected_rewards = beta * (policy_rejected_logps - reference_rejected_logps)
    loss = -F.logsigmoid(chosen_rewards - rejected_rewards).mean()
    return loss, chosen_rewards.detach(), rejected_rewards.detach()


def training_loop(
    policy: Model, pairs: list[Pair], held_out: list[Pair], job: Job[Data[DPOSettings]]
) -> None:
    settings, engine, log = job.settings, job.engine, job.log
    steps = plan_steps(pairs, settings, engine.processes)
    optimizer, scheduler = create_optimizer(policy, len(steps), settings)
    policy, optimizer = engine.prepare(policy, optimizer)
    record_reference(policy, [*chain(*steps), *in_groups(held_out, settings.batch_size)], job)
    if job.starts_afresh:
        log.before_training(validate(None, held_out, engine))

    first_step = job.start_or_resume(len(steps), scheduler)  # 1, unless --resume
    for step, batches in numbered(steps, first_step):
        # Every pair of the step counts the same, however the batches are divided.
        step_pairs = list(chain(*batches))
        chosen_length = fmean(pair.chosen.learned_tokens for pair in step_pairs)
        metrics: dict[str, float] = {}
        for batch in engine.my_batches(batches):  # on a laptop: all of them
            policy_chosen, policy_rejected = reply_log_probs(policy, batch, engine)  # each [pairs]
            reference_chosen, reference_rejected = _recorded_log_probs(batch, policy_chosen.device)
            logps = policy_chosen, policy_rejected, reference_chosen, reference_rejected
            loss, _, _ = dpo_loss(*logps, settings.beta)
            if settings.is_variant:  # only with flags such as --loss ipo
                loss = preference_loss(logps, batch, settings)
            sft_loss = -policy_chosen.mean() / chosen_length  # keeps the chosen replies likely
            share = len(batch) / len(step_pairs)
            engine.backward((loss + settings.sft_factor * sft_loss) * share)
            engine.add(metrics, _metrics(loss, sft_loss, logps, settings), share)

        metrics["grad_norm"] = engine.clip_grad_norm_(settings.grad_clip)
        learning_rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        evaluate = log.is_time_to_evaluate(step)
        checked = validate(policy, held_out, engine) if evaluate else {}
        log.write(step, metrics, learning_rate, checked)
        log.warn_if_sunk("chosen_logp")  # the loss and the accuracy would not show it
        job.save_if_due(step)


def reply_log_probs(model: Model, pairs: Sequence[Pair], engine: Engine) -> Tensor:
    """log p(reply | prompt), a sum over the reply's tokens: [2, pairs], chosen then rejected."""
    examples = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    with engine.autocast():
        log_probs = compute_token_log_probs(model, **make_batch(examples))
    return log_probs.sum(dim=1).view(2, -1)


@torch.no_grad()
def record_reference(model: Model, batches: list[list[Pair]], job: Job[Data[DPOSettings]]) -> None:
    """Before its first step the policy is the reference. So score each pair now, once, and no
    second model is needed."""
    engine, batches = job.engine, each_once(batches)

    def score(batch: list[Pair]) -> list[list[float]]:
        return reply_log_probs(model, batch, engine).T.tolist()

    with engine.autocast():  # around all batches, so that the weights are converted once
        scores = job.saves.remember("reference", lambda: engine.map(score, batches, "Reference"))
    for pair, logps in zip(chain(*batches), chain(*scores), strict=True):
        pair.reference_logps = logps


def _recorded_log_probs(pairs: Sequence[Pair], device: torch.device) -> Tensor:
    """The reference's reply_log_probs, as record_reference stored them: [2, pairs]."""
    return torch.tensor([pair.reference_logps for pair in pairs], device=device).T


def _metrics(
    loss: Tensor, sft_loss: Tensor, logps: _LogProbs, settings: DPOSettings
) -> dict[str, float]:
    _, chosen_rewards, rejected_rewards = dpo_loss(*logps, settings.beta)
    margins = chosen_rewards - rejected_rewards
    metrics = {
        "loss": loss + settings.sft_factor * sft_loss,
        **({"dpo_loss": loss, "sft_loss": sft_loss} if settings.sft_factor else {}),
        "margin": margins,
        "accuracy": (margins.sign() + 1) / 2,  # a tie counts half
        "chosen_reward": chosen_rewards,
        "rejected_reward": rejected_rewards,
        "chosen_logp": logps[0],
        "rejected_logp": logps[1],
    }
    return {name: values.mean().item() for name, values in metrics.items()}


def batch_loss(
    policy: Model | None, pairs: list[Pair], step_pairs: list[Pair], engine: Engine
) -> tuple[Tensor, dict[str, float]]:
    """The loop's loss and metrics, for held-out pairs. With no policy, the reference stands in."""
    settings = cast(DPOSettings, engine.settings)
    before = _recorded_log_probs(pairs, engine.machine.device)
    now = before if policy is None else reply_log_probs(policy, pairs, engine)
    logps = now[0], now[1], before[0], before[1]
    loss = preference_loss(logps, pairs, settings)
    sft_loss = -now[0].mean() / fmean(pair.chosen.learned_tokens for pair in step_pairs)
    return loss + settings.sft_factor * sft_loss, _metrics(loss, sft_loss, logps, settings)


@torch.no_grad()
def validate(policy: Model | None, held_out: list[Pair], engine: Engine) -> dict[str, float]:
    """The same metrics on pairs whose prompts the model never trains on."""
    metrics: dict[str, float] = {}
    for batch in engine.my_batches(in_groups(held_out, engine.settings.batch_size)):
        _, of_batch = batch_loss(policy, batch, held_out, engine)
        engine.add(metrics, of_batch, len(batch) / len(held_out))
    return metrics


def train(settings: DPOSettings) -> Model:
    reward = load_reward(settings.reward, REWARDS, settings)
    settings = replace(settings, reward=reward.name if settings.reward else None)
    needs_reply = settings.pairs_from == "data"
    data = load_data(settings, settings.model, keep_template=True, needs_reply=needs_reply)
    rows, val_data = data.train + data.held_out, data.settings.val_data
    check_pairs(
        rows, data.file.path, val_data, may_mix=bool(settings.pairs_from or settings.reward)
    )
    reward.check_answers(rows)
    with start_job(_DPO, data, reward_file=reward.fingerprint) as job:
        if job.is_finished:
            return job.finished_model()
        # Dropout stays off: with it, the policy would differ from the reference by mere chance.
        policy = load_trainable(data, job.engine)
        pairs, held_out = collect_pairs(policy, job, reward)
        training_loop(policy, pairs, held_out, job)
        policy = finish(job, (pair.record.key for pair in pairs))
    usual = (Path(settings.model), settings.output_dir) == (SFT_DIR, DPO_DIR)
    elsewhere = [] if usual else ["--models", settings.model, settings.output_dir]
    own_reward = ["--reward", reward.name] if reward.fingerprint else []
    say(f"Next: {command('evaluate.py', *elsewhere, *own_reward)}")
    return policy


def compute_sequence_log_probs(
    model: Model, input_ids: Tensor, attention_mask: Tensor, response_start_idx: int | Tensor
) -> Tensor:
    """log p(response | prompt) for whole, unshifted sequences: [batch].

    The index, one for all rows or one each, is len(prompt) - 1: the position that predicts the
    response's first token.
    """
    start = torch.as_tensor(response_start_idx, device=input_ids.device).view(-1, 1)
    positions = torch.arange(input_ids.shape[1] - 1, device=input_ids.device)
    learned = (positions >= start) & attention_mask[:, 1:].bool()
    labels = input_ids[:, 1:].masked_fill(~learned, IGNORE)
    return compute_token_log_probs(model, input_ids[:, :-1], attention_mask[:, :-1], labels).sum(1)


def train_dpo(
    sft_model_dir: str | Path = USUAL,
    output_dir: str | Path = USUAL,
    jsonl_path: str | Path | None = USUAL,
    beta: float = USUAL,
    learning_rate: float | None = USUAL,
    max_steps: int | None = USUAL,
    log_every: int = USUAL,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `loss="ipo"`.

    `reward` may also be a function.
    """
    return train(from_keywords(DPOSettings, locals(), sft_model_dir="model", jsonl_path="data"))


if __name__ == "__main__":
    run_script(train, DPOSettings, __doc__)
