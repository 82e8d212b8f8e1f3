"""Make the classic silent mistakes on purpose, and see each one beside the right run.

Reads the shipped data and GPT-2. Writes reports/break_it.png, and no checkpoint.

The one idea: none of these mistakes raises an error, and the lowest loss is not the right run's.
"""

import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, get_args

import torch
from pydantic import PositiveInt
from torch import Tensor

from data_loader import Batch, Example, build_examples, collate_fn, in_groups, plan_steps
from dpo_pairs import Pair, build_pairs
from dpo_train import DPOSettings, dpo_loss, reply_log_probs
from rollouts import roll_out
from sft_train import batch_loss
from support.cli import run_script
from support.console import excerpt, heading, progress_bar, say, show_table, warn
from support.data.loading import Data, load_data
from support.errors import UserError
from support.evaluation.experiments import plot_curves
from support.lm.devices import Machine, set_up_machine
from support.lm.models import Model, load_model
from support.lm.templates import Template
from support.lm.tool_turns import RESULT, as_short_text
from support.outputs import check_outputs, writing
from support.reward.tools import load_tools
from support.rows.reading import SHIPPED_DATA, SHIPPED_PAIRS
from support.rows.records import DEMO_PROMPTS, IGNORE, Record, ask, up_to_question, worked_turns
from support.rows.turns import as_turns
from support.settings import GPT2, MachineSettings, OutputSettings, ToolSettings, TrainSettings
from tool_use.course import FOLDER, transcript
from tool_use.reward import says_the_answer
from tool_use.sums import draw_problem
from tool_use.sums_tools import calculate
from utils import Sampling, compute_token_log_probs, create_optimizer, load_tokenizer

Mistake = Literal[
    "shift-twice",
    "no-end-token",
    "learn-the-prompt",
    "mask-by-pad-id",
    "dropout",
    "high-rate",
    "learn-the-tool",
]


@dataclass(frozen=True, kw_only=True)
class BreakSettings(OutputSettings, MachineSettings):
    mistakes: list[Mistake] = field(default_factory=list, kw_only=False)
    """The mistakes to make. By default all."""
    model: str = GPT2
    """The model to start from."""
    max_steps: PositiveInt = 30
    """Steps of each SFT run. Each DPO run takes half as many."""
    max_rows: PositiveInt = 32
    """Validation prompts to answer, and pairs to rank."""
    output_dir: Path = Path("reports")
    """Where the plot goes."""


# SFT's mistakes. Each takes a right batch, and returns the labels that the mistake would give.


def shift_twice(batch: Batch, pad_id: int) -> Tensor:
    """The loader has shifted, and then the loss shifts again, as model(labels=...) does."""
    labels = batch["labels"].roll(-1, dims=1)
    labels[:, -1] = IGNORE
    return labels


def no_end_token(batch: Batch, pad_id: int) -> Tensor:
    """Nobody appended the EOS token, so a row's last position has nothing to learn."""
    last = batch["attention_mask"].sum(dim=1, keepdim=True) - 1
    return batch["labels"].scatter(1, last, IGNORE)


def learn_the_prompt(batch: Batch, pad_id: int) -> Tensor:
    """There is no mask: every next token is a label."""
    in_prompt = (batch["labels"] == IGNORE) & batch["attention_mask"].bool()
    return torch.where(in_prompt, batch["input_ids"].roll(-1, dims=1), batch["labels"])


def mask_by_pad_id(batch: Batch, pad_id: int) -> Tensor:
    """Padding is found by its id, which in GPT-2 is also the EOS token's."""
    return batch["labels"].masked_fill(batch["labels"] == pad_id, IGNORE)


SFT_MISTAKES: dict[str, Callable[[Batch, int], Tensor]] = {
    "shift-twice": shift_twice,
    "no-end-token": no_end_token,
    "learn-the-prompt": learn_the_prompt,
    "mask-by-pad-id": mask_by_pad_id,
}
HIGH_RATE = 1e-3  # a usual rate for LoRA's SFT, and a hundred times DPO's

Curves = dict[str, list[float]]  # each run's loss at every step


def descend(
    model: Model, loss_of: Callable, items: list[Any], settings: Any, machine: Machine
) -> list[float]:
    """The training loop with nothing around it. Returns each step's loss."""
    steps = plan_steps(items, settings.batch_size, 1, settings.max_steps, settings.seed)
    optimizer, scheduler = create_optimizer(model, len(steps), **settings.optimizer_options)
    losses = []
    with progress_bar() as bar:
        for batch in bar.track(steps, description="Training"):
            with machine.autocast():
                loss = loss_of(model, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.grad_clip)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            losses.append(loss.item())
    return losses


def sft_loss(mistake: str, pad_id: int, model: Model, examples: list[Example]) -> Tensor:
    batch = collate_fn([example.shifted() for example in examples], pad_id)
    if mistake in SFT_MISTAKES:
        batch["labels"] = SFT_MISTAKES[mistake](batch, pad_id)
    return -compute_token_log_probs(model, **batch).sum() / int((batch["labels"] != IGNORE).sum())


def pair_loss(reference: Model, policy: Model, pairs: list[Pair]) -> Tensor:
    with torch.no_grad():
        before = reply_log_probs(reference, pairs)
    now = reply_log_probs(policy, pairs)
    return dpo_loss(now[0], now[1], before[0], before[1])[0]


def try_out(model: Model, name: str, data: Data, rows: int) -> str:
    """Shows one greedy reply. Returns the share of validation replies that stop."""
    prompts = [ask(DEMO_PROMPTS[1]), *(record.prompt for record in data.held_out[:rows])]
    shown, *others = roll_out(model, data.template, prompts, Sampling(max_new_tokens=64))
    say(f"{name}: {excerpt(shown.reply, 160)}{'' if shown.stops else ' [does not stop]'}", "cyan")
    return f"{fmean(each.stops for each in others):.0%}"


@torch.no_grad()
def held_out_log_probs(model: Model, pairs: list[Pair]) -> Tensor:
    return torch.cat([reply_log_probs(model, part) for part in in_groups(pairs, 8)], dim=1)


@torch.no_grad()
def held_out_loss(model: Model, examples: list[Example]) -> float:
    """With the right labels."""
    batches = in_groups(examples, 8)
    losses = [batch_loss(model, batch)[0].item() for batch in batches]
    return fmean(losses, [sum(example.learned_tokens for example in batch) for batch in batches])


def break_sft(
    mistakes: Sequence[str], data: Data, settings: BreakSettings, machine: Machine
) -> tuple[Curves, Model]:
    """Also returns the right run's model."""
    examples = build_examples(data.train, data.template, data.settings.max_length)
    held_out = build_examples(data.held_out, data.template, data.settings.max_length)
    heading(f"SFT. Each run then answers: {DEMO_PROMPTS[1]}")
    curves, table = {}, []
    for name in [*(name for name in SFT_MISTAKES if name in mistakes), "right"]:
        model = load_model(settings.model, data.template, machine, quiet=True)
        loss_of = partial(sft_loss, name, data.template.tokenizer.eot_token)
        losses = curves[name] = descend(model, loss_of, examples, data.settings, machine)
        with machine.autocast():
            figures = losses[0], fmean(losses[-5:]), held_out_loss(model, held_out)
            stops = try_out(model, name, data, settings.max_rows)
        table.append([name, *(f"{figure:.2f}" for figure in figures), stops])
    show_table(["run", "first loss", "last losses", "true validation loss", "stops"], table)
    return curves, model


def break_dpo(
    mistakes: list[str], model: Model, sft_data: Data, settings: BreakSettings, machine: Machine
) -> Curves:
    heading("DPO, from the right SFT run")
    dpo = DPOSettings(data=(SHIPPED_PAIRS,), max_steps=max(settings.max_steps // 2, 1))
    dpo = replace(dpo, seed=settings.seed, template=sft_data.template.name)
    data, rows = load_data(dpo, settings.model, keep_template=True), settings.max_rows
    if "dropout" in mistakes and not any(getattr(layer, "p", 0) for layer in model.modules()):
        warn("this model has no dropout, so that run will equal the right one.")
    pairs = build_pairs(data.train, data.template, data.settings.max_length)
    unseen = build_pairs(data.held_out[:rows], data.template, data.settings.max_length)
    if not unseen:
        raise UserError("No validation pair fits this model's context. Choose another --model.")
    with machine.autocast():
        before = held_out_log_probs(model, unseen)  # [2, pairs]

    curves, table = {}, []
    for name in [*mistakes, "right"]:
        policy = deepcopy(model)
        policy.train(name == "dropout")  # model.train() is habit, and it turns dropout on
        rate = HIGH_RATE if name == "high-rate" else data.settings.learning_rate
        own = replace(data.settings, learning_rate=rate)
        losses = curves[name] = descend(policy, partial(pair_loss, model), pairs, own, machine)
        policy.eval()
        with machine.autocast():
            gain = held_out_log_probs(policy, unseen) - before
            stops = try_out(policy, name, sft_data, rows)
        ranked, moved = f"{(gain[0] > gain[1]).float().mean():.0%}", f"{gain[0].mean():+.1f}"
        table.append([name, f"{losses[0]:.3f}", f"{fmean(losses[-5:]):.3f}", ranked, moved, stops])
    show_table(["run", "first loss", "last losses", "ranked", "log p(chosen)", "stops"], table)
    return curves


def learn_the_tool(row: Record) -> Record:
    """The calls, their results and the answer are pasted into one reply, which is all learned."""
    reply = "\n".join([*map(as_short_text, worked_turns(row.prompt)), row.reply])
    return replace(row, prompt=up_to_question(row.prompt), reply=reply)


def break_tool_use(sft: TrainSettings, settings: BreakSettings, machine: Machine) -> Curves:
    """On the word problems of chapter 9, with its calculator."""
    tools, draws = load_tools(ToolSettings(tools=FOLDER / "sums_tools.py")), random.Random(0)
    problems = [draw_problem(draws, n) for n in range(8 * settings.max_steps + settings.max_rows)]
    tested, trained = problems[: settings.max_rows], problems[settings.max_rows :]
    chats = (as_turns(transcript(problem, calculate), "messages") for problem in trained)
    rows = [Record(chat[:-1], chat[-1].text) for chat in chats]
    rows = list(map(tools.added_to, rows)) if tools else rows
    template = Template("instruction", load_tokenizer(settings.model))
    sft = replace(sft, learning_rate=3e-4)
    loss_of = partial(sft_loss, "right", template.tokenizer.eot_token)  # the rows hold the mistake

    heading(f"SFT on transcripts. Each run then answers: {tested[-1].question}")
    curves, table = {}, []
    for name, own in (("learn-the-tool", list(map(learn_the_tool, rows))), ("right", rows)):
        model = load_model(settings.model, template, machine, quiet=True)
        examples = build_examples(own, template, template.tokenizer.context)
        losses = curves[name] = descend(model, loss_of, examples, sft, machine)
        with machine.autocast():
            prompts = [ask(problem.question) for problem in tested]
            episodes = roll_out(model, template, prompts, Sampling(max_new_tokens=128), tools=tools)
        say(f"{name}: {excerpt(episodes[-1].transcript)}", "cyan")
        answers = (calculate(problem.calls[-1]) for problem in tested)
        shares = (
            fmean(bool(each.turns) for each in episodes),
            fmean(RESULT in each.reply for each in episodes),
            fmean(map(says_the_answer, (e.reply.rpartition("\n")[2] for e in episodes), answers)),
        )
        table.append([name, f"{fmean(losses[-5:]):.2f}", *(f"{share:.0%}" for share in shares)])
    show_table(["run", "last losses", "calls the tool", "makes a result up", "right"], table)
    return curves


def main(settings: BreakSettings) -> None:
    mistakes, plot = settings.mistakes or get_args(Mistake), settings.output_dir / "break_it.png"
    check_outputs([plot], settings.overwrite)
    machine = set_up_machine(settings)
    sft = TrainSettings(max_steps=settings.max_steps, warmup_steps=3, seed=settings.seed)
    curves = {}
    if set(mistakes) - {"learn-the-tool"}:
        data = load_data(replace(sft, data=(SHIPPED_DATA,)), settings.model)
        curves["SFT"], model = break_sft(mistakes, data, settings, machine)
        if chosen := [name for name in ("dropout", "high-rate") if name in mistakes]:
            curves["DPO"] = break_dpo(chosen, model, data, settings, machine)
        del model
    if "learn-the-tool" in mistakes:
        curves["Tools"] = break_tool_use(sft, settings, machine)
    with writing([plot], settings.overwrite) as [draft]:
        plot_curves(curves).savefig(draft, format="png")
    say(f"The loss that each run saw is in {plot}.")


if __name__ == "__main__":
    run_script(main, BreakSettings, __doc__)
