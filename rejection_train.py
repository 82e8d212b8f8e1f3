"""Rejection sampling: a model learns from the best of its own replies, by a reward.

Reads checkpoints/sft and the prompts of training_data.jsonl. Writes checkpoints/rejection.

The one idea: a model that is right now and then can write its own worked examples. Sample a group
of replies to a prompt, reject all but the best, and do SFT on that one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from data_loader import Example, make_batch, make_example, plan_steps
from rewards import REWARDS
from support.cli import from_keywords, run_script
from support.evaluation.scorer import Scorer
from support.evaluation.scoring import load_reward, shipped_reward, with_scorable_rows
from support.lm.models import Model
from support.rows.records import IGNORE, Record
from support.run.data import load_data
from support.run.groups import Group, GroupReport, group_metrics
from support.run.run import Metrics, Run
from support.settings import PolicySettings, RewardName, TwoOrMore
from utils import compute_token_log_probs, create_optimizer, held_out_reward, sample_step


@dataclass(frozen=True, kw_only=True)
class RejectionSettings(PolicySettings):
    output_dir: Path = Path("checkpoints/rejection")
    reward: RewardName | None = None
    group_size: TwoOrMore = 8
    epochs: PositiveFloat | None = None
    max_steps: PositiveInt | None = 40
    batch_size: PositiveInt = 16
    learning_rate: PositiveFloat | None = 1e-4
    warmup_steps: NonNegativeInt = 2
    log_every: PositiveInt = 5


def best_example(group: Group) -> Example:
    """The reply with the highest reward. Of several, the commonest is the least likely a fluke."""
    scored = zip(group.rewards, map(group.replies.count, group.replies), group.replies, strict=True)
    *_, best = max(scored, key=lambda each: each[:2])
    return make_example(group.prompt + best, [IGNORE] * len(group.prompt) + best)


def batch_loss(model: Model, examples: list[Example]) -> tuple[Tensor, Metrics]:
    """The SFT loss: -log p(label), averaged over the learned tokens."""
    log_probs = compute_token_log_probs(model, **make_batch(examples))  # [batch, time]
    loss = -log_probs.sum() / sum(example.learned_tokens for example in examples)
    return loss, {"loss": loss}


def training_loop(model: Model, reward: Scorer, run: Run) -> None:
    settings, rows = run.settings, run.train_rows
    steps = plan_steps(rows, run.items_per_step, settings.epochs, settings.max_steps, settings.seed)
    optimizer, scheduler = create_optimizer(model, len(steps), **settings.optimizer_options)
    model, optimizer = run.prepare(model, optimizer, scheduler)
    report = GroupReport(reward.name, reward.full_marks, len(steps))
    validate = lambda: held_out_reward(reward, run)

    run.validate_before_training(validate)
    for step, prompts in run.steps(steps):  # from step 1, or from where --resume left off
        groups = sample_step(step, prompts, reward, run)
        run.log(group_metrics(groups))
        report.watch(step, groups)  # shows replies, and says if there is nothing to learn
        # Where all rewards are equal, the model has mastered the prompt or has no clue.
        examples = [best_example(group) for group in groups if not group.is_equal]
        for batch in run.batches(examples):
            with run.autocast():  # bf16, where the machine has it
                loss, metrics = batch_loss(model, batch)
            run.backward(loss * batch.share_of_step)  # on a laptop: loss.backward()
            run.log(metrics, batch)

        run.clip_gradients(settings.grad_clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        run.validate_and_save_if_due(step, validate)


def train(settings: RejectionSettings) -> Model:
    reward = load_reward(settings.reward, REWARDS, settings)
    data = load_data(settings, settings.model, keep_template=True, needs_reply=False)
    data = with_scorable_rows(data, reward)
    with Run("rejection", data, shown=("reward", "length", "entropy", "equal_groups"), plot="reward.png", has_reference=True, can_shard=False) as run:
        training_loop(run.load_model(), reward, run)
        return run.finish(trained_on=run.train_rows)


if __name__ == "__main__":
    run_script(train, RejectionSettings, __doc__)
