"""A reward model learns from preference pairs to give any reply a score.

Reads checkpoints/sft and preference_data.jsonl. Writes checkpoints/reward, which other scripts then
take as --reward.

The one idea: swap the output layer, which scores every next token, for a head with one output, and
read it at the reply's EOS token. No pair says what that number should be. The loss asks only for a
higher one on the chosen reply than on the rejected one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from data_loader import plan_steps
from dpo_pairs import Pair, build_both
from support.checkpoint.run_file import read_run
from support.cli import from_keywords, run_script
from support.commands import command
from support.console import count, say
from support.data.inheriting import inherit
from support.data.loading import load_data
from support.evaluation.metrics import wins
from support.fast.output_layer import last_hidden_states
from support.lm.models import Model, apply_head
from support.rows.pair_files import require_pairs
from support.rows.reading import SHIPPED_PAIRS, is_shipped
from support.run.run import Metrics, Run
from support.settings import SFT_DIR, TrainSettings
from utils import create_optimizer


@dataclass(frozen=True, kw_only=True)
class RewardSettings(TrainSettings):
    data: tuple[Path, ...] = ()
    """The pairs. By default the file that the model was trained on, else the shipped pairs."""
    model: str = str(SFT_DIR)
    """The model to put a head on."""
    output_dir: Path = Path("checkpoints/reward")
    """Where the reward model goes."""
    log_every: PositiveInt = 5
    """Steps between lines of metrics."""


def bradley_terry_loss(chosen_rewards: Tensor, rejected_rewards: Tensor) -> Tensor:
    """-log P(chosen is preferred), if that is the sigmoid of the margin. Each input is [pairs].

    The head starts at zero, so the first loss is -log sigmoid(0) = ln 2.
    """
    return -F.logsigmoid(chosen_rewards - rejected_rewards).mean()


def batch_loss(model: Model, pairs: Sequence[Pair]) -> tuple[Tensor, Metrics]:
    """Training and validation both call this."""
    examples = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    # Attention looks back, so only the last token has seen the whole reply.
    hidden = last_hidden_states(model, [example.input_ids for example in examples])
    chosen_rewards, rejected_rewards = apply_head(model, hidden).view(2, -1)  # each [pairs]
    loss = bradley_terry_loss(chosen_rewards, rejected_rewards)

    margins = chosen_rewards - rejected_rewards
    return loss, {
        "loss": loss,
        "accuracy": (margins.sign() + 1) / 2,  # a tie counts half
        "margin": margins,
        "chosen_reward": chosen_rewards,
        "rejected_reward": rejected_rewards,
    }


def training_loop(model: Model, pairs: list[Pair], held_out: list[Pair], run: Run) -> None:
    settings = run.settings
    steps = plan_steps(
        pairs, run.items_per_step, settings.epochs, settings.max_steps, settings.seed
    )
    optimizer, scheduler = create_optimizer(model, len(steps), **settings.optimizer_options)
    model, optimizer = run.prepare(model, optimizer, scheduler)

    def validate() -> dict[str, float]:
        """The same metrics on pairs whose prompts the model never trains on."""
        return run.mean_metrics(partial(batch_loss, model), held_out) | length_baselines(held_out)

    run.validate_before_training(validate)
    for step, step_pairs in run.steps(steps):  # from step 1, or from where --resume left off
        for batch in run.batches(step_pairs):  # one, but for long pairs or --grad-accum
            with run.autocast():  # bf16, where the machine has it
                loss, metrics = batch_loss(model, batch)
            run.backward(loss * batch.share_of_step)  # on a laptop: loss.backward()
            run.log(metrics, batch)

        run.clip_gradients(settings.grad_clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        run.validate_and_save_if_due(step, validate)


def length_baselines(pairs: list[Pair]) -> dict[str, float]:
    """A reward model that does no better than these may have learned only to count tokens."""
    if not pairs:
        return {}
    longer = sum(wins(pair.chosen.learned_tokens, pair.rejected.learned_tokens) for pair in pairs)
    return {"longer_accuracy": longer / len(pairs), "shorter_accuracy": 1 - longer / len(pairs)}


def train(settings: RewardSettings) -> Model:
    if not settings.data and all(map(is_shipped, inherit(settings, read_run(settings.model)).data)):
        settings = replace(settings, data=(SHIPPED_PAIRS,))
    data = load_data(settings, settings.model, keep_template=True)
    require_pairs(data.train + data.held_out)
    shown, titles = ("loss", "margin", "accuracy"), {"margin": "Reward margin", "reward": "Rewards"}
    with Run(
        "reward", data, shown=shown, plot="accuracy.png", titles=titles, can_shard=False
    ) as run:
        if run.is_finished:
            return run.finished_model()
        pairs, held_out = build_both(
            data.train, data.held_out, run.template, run.settings.max_length
        )
        training_loop(run.load_model(scalar_head=True), pairs, held_out, run)
        model = run.finish(trained_on=[pair.record for pair in pairs])
    if held_out:
        longer, shorter = length_baselines(held_out).values()
        say(
            f"It ranks {run.final_metrics()['val_accuracy']:.1%} of "
            f'{count(len(held_out), "validation pair")} correctly. "Pick the longer" scores '
            f'{longer:.1%}, and "pick the shorter" {shorter:.1%}.'
        )
    elsewhere = [] if Path(settings.model) == SFT_DIR else ["--model", settings.model]
    say(f"Next: {command('grpo_train.py', *elsewhere, '--reward', settings.output_dir)}")
    return model


def train_reward(
    sft_model_dir: str | Path | None = None,
    output_dir: str | Path | None = None,
    jsonl_path: str | Path | None = None,
    **options: Any,
) -> Model:
    """Run this step from Python. `options` takes any other flag, as in `lora_rank=8`."""
    return train(from_keywords(RewardSettings, locals(), sft_model_dir="model", jsonl_path="data"))


if __name__ == "__main__":
    run_script(train, RewardSettings, __doc__)
