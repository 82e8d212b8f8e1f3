"""Rejection sampling: a model learns from the best of its own replies, by a reward.

Reads checkpoints/sft and the prompts of training_data.jsonl. Writes checkpoints/rejection.

The one idea: a model that is right now and then can write its own worked examples. Sample a group
of replies to a prompt, reject all but the best, and do SFT on that one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from data_loader import Example, make_batch, plan_steps
from rewards import REWARDS
from rollouts import TITLES, Group, group_metrics, held_out_reward, sample_step
from support.cli import from_keywords, run_script
from support.commands import command
from support.console import say
from support.data.loading import Data
from support.lm.models import Model
from support.reward.feedback import GroupReport
from support.reward.loading import load_prompts_and_reward, scoring_flags
from support.reward.scorer import Scorer
from support.rows.reading import is_shipped
from support.rows.records import Record
from support.run.run import Metrics, Run
from support.settings import GroupSettings
from utils import compute_token_log_probs, create_optimizer


@dataclass(frozen=True, kw_only=True)
class RejectionSettings(GroupSettings):
    output_dir: Path = Path("checkpoints/rejection")
    """Where the trained model goes."""
    max_steps: PositiveInt | None = None
    """Optimizer steps. By default enough for 640 prompts, or 8 for the shipped data."""
    batch_size: PositiveInt = 16
    """Prompts in one step of one process. Each gives one example at most."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. By default 3e-5, or 3e-4 with LoRA."""

    def dependent_defaults(self, rows: Sequence[Record], reward: Scorer | None) -> dict[str, Any]:
        is_ours = all(map(is_shipped, self.data))
        return super().dependent_defaults(rows, reward) | {
            "reward": "one-sentence" if is_ours else None,
            "epochs": None,
            "max_steps": self.steps_for(128 if is_ours else 640, rows, self.batch_size),
            "learning_rate": self.rate_for_lora(3e-5),
        }


def best_example(group: Group) -> Example:
    """The reply with the highest reward. Of several, the commonest is the least likely a fluke."""
    ranks = list(zip(group.rewards, map(group.examples.count, group.examples), strict=True))
    return group.examples[ranks.index(max(ranks))]


def batch_loss(model: Model, examples: list[Example]) -> tuple[Tensor, Metrics]:
    """That of SFT: -log p(label), averaged over the learned tokens."""
    log_probs = compute_token_log_probs(model, **make_batch(examples))  # [batch, time]
    loss = -log_probs.sum() / sum(example.learned_tokens for example in examples)
    return loss, {"loss": loss}


def training_loop(model: Model, data: Data, reward: Scorer, run: Run) -> None:
    settings, rows = run.settings, data.train
    steps = plan_steps(rows, run.items_per_step, settings.epochs, settings.max_steps, settings.seed)
    optimizer, scheduler = create_optimizer(model, len(steps), **settings.optimizer_options)
    model, optimizer = run.prepare(model, optimizer, scheduler)
    report = GroupReport(reward, len(steps))
    validate = partial(held_out_reward, data, reward, run)

    run.validate_before_training(validate)
    for step, prompts in run.steps(steps):  # from step 1, or from where --resume left off
        groups = sample_step(step, prompts, reward, run)
        run.log(group_metrics(groups))
        report.watch(step, groups)  # shows replies, and says if there is nothing to learn
        # Where all rewards are equal, the model has mastered the prompt or has no clue.
        examples = [best_example(group) for group in groups if not group.is_equal]
        for batch in run.batches(examples):
            with run.autocast():  # bf16, where the machine has it
                loss, metrics = batch_loss(model, batch)  # the SFT loss
            run.backward(loss * batch.share_of_step)  # on a laptop: loss.backward()
            run.log(metrics, batch)

        run.clip_gradients(settings.grad_clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        run.validate_and_save_if_due(step, validate)


def train(settings: RejectionSettings) -> Model:
    data, reward = load_prompts_and_reward(settings, REWARDS)
    with Run(
        "rejection",
        data,
        shown=("reward", *reward.parts, "length", "stops", "entropy", "equal_groups"),
        plot="reward.png",
        titles=TITLES,
        has_reference=True,
        can_shard=False,  # each process needs the whole model, to sample from it
    ) as run:
        if run.is_finished:
            return run.finished_model()
        training_loop(run.load_model(), data, reward, run)
        model = run.finish(trained_on=data.train)
    models = ["--models", settings.model, settings.output_dir]
    say(f"Next: {command('evaluate.py', *models, *scoring_flags(settings))}")
    return model


def train_rejection(
    sft_model_dir: str | Path | None = None,
    output_dir: str | Path | None = None,
    jsonl_path: str | Path | None = None,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `group_size=4`.

    `reward` may also be a function.
    """
    return train(
        from_keywords(RejectionSettings, locals(), sft_model_dir="model", jsonl_path="data")
    )


if __name__ == "__main__":
    run_script(train, RejectionSettings, __doc__)
