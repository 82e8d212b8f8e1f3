"""Step 2: supervised fine-tuning (SFT) teaches a model that continues text to answer and stop.

Reads training_data.jsonl and GPT-2. Writes checkpoints/sft.

The one idea: this is the loss that the model was pretrained with, the negative log-probability of
the next token, but counted only on the replies that we want and on their EOS tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from data_loader import Example, build_examples, make_batch, plan_steps
from rewards import REWARDS
from rollouts import TITLES, greedy_metrics, rewards_of, roll_out
from support.cli import from_keywords, run_script
from support.commands import command
from support.console import excerpt, say, warn
from support.data.loading import Data, sample_prompt
from support.lm.models import Model
from support.reward.feedback import advise
from support.reward.loading import load_replies_and_reward, reward_flags, reward_for_answers
from support.reward.scorer import Scorer
from support.reward.tools import tool_flags
from support.rows.records import Record, prompt_text
from support.run.run import Metrics, Run
from support.settings import SFT_DIR, USUAL_REPLY, Rewards, ToolSettings, TrainSettings, is_sharded
from utils import (
    Sampling,
    compute_token_log_probs,
    create_optimizer,
    default_budget,
)


@dataclass(frozen=True, kw_only=True)
class SFTSettings(ToolSettings, TrainSettings):
    epochs: PositiveFloat | None = None
    """Passes over the rows. By default enough for 240 steps where answers can be checked (20
    passes at most), and for 100 on other rows (4 at most). A large file gets one."""
    batch_size: PositiveInt | None = None
    """Examples in one forward pass of one process. By default 8, or 4 for under 200 rows."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. By default 3e-4 where answers can be checked, else 1e-4, and less
    for a model that is wider than GPT-2. With LoRA it is 1e-3."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate climbs to its peak. By default a tenth of the run."""
    reward: Rewards = ()
    """Also score greedy replies to validation prompts as it trains: by a name in rewards.py,
    FILE.py:FUNCTION, or a reward model's folder. Several are summed, and NAME=0.2 gives one a
    weight. By default the rule that suits the rows' answers, if any does."""
    keep_best: bool = False
    """End with the weights that had the highest validation reward, or without a reward
    the lowest validation loss."""

    def dependent_defaults(self, rows: Sequence[Record], reward: Scorer | None) -> dict[str, Any]:
        """Right answers go on rising long after free text would be learned by heart."""
        rule = reward_for_answers(rows, REWARDS)
        has_answers = rule or all(row.has_working for row in rows)
        enough, most_epochs, rate = (240, 20, 3e-4) if has_answers else (100, 4, 1e-4)
        return default_budget(self, len(rows), enough, most_epochs, rate) | {"reward": rule}


def batch_loss(model: Model, examples: list[Example]) -> tuple[Tensor, Metrics]:
    """-log p(label), averaged over the learned tokens. Training and validation both call this."""
    log_probs = compute_token_log_probs(model, **make_batch(examples))  # [batch, time]
    loss = -log_probs.sum() / sum(example.learned_tokens for example in examples)
    return loss, {"loss": loss}


def training_loop(model: Model, data: Data, reward: Scorer | None, run: Run) -> None:
    settings, replied = run.settings, [row for row in data.held_out if row.has_reply]
    examples = build_examples(data.train, run.template, settings.max_length)
    held_out = build_examples(replied, run.template, settings.max_length, "validation row")
    steps = plan_steps(
        examples, run.items_per_step, settings.epochs, settings.max_steps, settings.seed
    )
    optimizer, scheduler = create_optimizer(model, len(steps), **settings.optimizer_options)
    model, optimizer = run.prepare(model, optimizer, scheduler)

    def validate() -> dict[str, float]:
        """The same loss on rows that the model never trains on. If it rises, the model overfits."""
        loss = run.mean_metrics(partial(batch_loss, model), held_out)
        return loss | greedy_metrics(data.scored, reward, data.reply_limit or USUAL_REPLY, run)

    if run.validate_before_training(validate):
        show_sample(data, run)
    for step, step_examples in run.steps(steps):  # from step 1, or from where --resume left off
        for batch in run.batches(step_examples):  # one, but for long rows or --grad-accum
            with run.autocast():  # bf16, where the machine has it
                loss, metrics = batch_loss(model, batch)
            run.backward(loss * batch.share_of_step)  # on a laptop: loss.backward()
            run.log(metrics, batch)

        run.clip_gradients(settings.grad_clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.validate_and_save_if_due(step, validate):
            show_sample(data, run)


def show_sample(data: Data, run: Run) -> None:
    """A falling loss can hide a broken model. A reply cannot."""
    if is_sharded():  # no process holds enough of the model to generate alone
        return
    template, sampling = run.template, Sampling(max_new_tokens=data.reply_limit or 48)
    prompt = sample_prompt((data.held_out or data.train)[0], template, run.settings)
    with run.autocast():
        [episode] = roll_out(run.model, template, [prompt], sampling, tools=run.tools)
    ending = "" if episode.stops else " [does not stop]"
    say(f"  > {excerpt(prompt_text(episode.prompt), 80)}", "dim")
    say(f"  {excerpt(episode.transcript, 400)}{ending}", "cyan")


def train(settings: SFTSettings) -> Model:
    data, reward = load_replies_and_reward(settings, REWARDS)
    shown = ("loss", "reward", *(reward.parts if reward else ()))
    with Run("sft", data, shown=shown, titles=TITLES) as run:
        if run.is_finished:
            return run.finished_model()
        if any(row.rejected for row in data.train):
            warn("these rows are preference pairs. SFT trains on the chosen side.")
        training_loop(run.load_model(), data, reward, run)
        model = run.finish(trained_on=data.train)
    if model and reward and reward.checks_answers(data.scored):
        prompts, room = [row.prompt for row in data.scored], data.reply_limit or USUAL_REPLY
        greedy = Sampling(max_new_tokens=room)
        episodes = roll_out(model, data.template, prompts, greedy, tools=data.tools)
        scores = rewards_of(episodes, data.scored, reward, data.tools)
        advise(model, data, reward, scores, run.final_metrics().get("loss", 0))
    elif data.tools or (reward and reward.checks_answers(data.train)):  # DPO would not follow
        flags = ["--models", settings.output_dir, "--data", "TEST_FILE", *tool_flags(settings)]
        say(f"Next: {command('evaluate.py', *flags)}")
    else:
        elsewhere = [] if settings.output_dir == SFT_DIR else ["--model", settings.output_dir]
        say(f"Next: {command('dpo_train.py', *elsewhere, *reward_flags(settings.reward))}")
    return model


def train_sft(
    jsonl_path: str | Path | None = None,
    output_dir: str | Path | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    learning_rate: float | None = None,
    max_steps: int | None = None,
    warmup_steps: int | None = None,
    grad_clip: float | None = None,
    log_every: int | None = None,
    **options: Any,
) -> Model:
    """Run this step from Python. None means the flag's default, and `options` takes any other
    flag, as in `lora_rank=8`. `reward` may also be a function."""
    return train(from_keywords(SFTSettings, locals(), jsonl_path="data"))


if __name__ == "__main__":
    run_script(train, SFTSettings, __doc__)
