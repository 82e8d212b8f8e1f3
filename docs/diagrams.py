"""Draws the diagrams of boxes and arrows. python -m docs.draw saves them.

A position is (x, y) in tenths of an inch from the top left, on a page that is 80 wide.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch, FancyBboxPatch

from dpo_train import dpo_loss
from support.run.plot import BLUE, GREEN, GREY, ORANGE

_Point = tuple[float, float]
_INK = "#222222"
_LINE_HEIGHT = 2.0


@dataclass(frozen=True)
class _Box:
    """x and y are its centre."""

    x: float
    y: float
    width: float
    height: float

    @property
    def left(self) -> _Point:
        return self.x - self.width / 2, self.y

    @property
    def right(self) -> _Point:
        return self.x + self.width / 2, self.y

    def top(self, shift: float = 0) -> _Point:
        return self.x + shift, self.y - self.height / 2

    def bottom(self, shift: float = 0) -> _Point:
        return self.x + shift, self.y + self.height / 2


class _Page:
    def __init__(self, height: float) -> None:
        self.figure = Figure(figsize=(8, height / 10), dpi=150, facecolor="white")
        self.axes: Axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, 80), ylim=(height, 0))
        self.axes.axis("off")

    def text(
        self, x: float, y: float, text: str, colour: str = _INK, align: str = "center"
    ) -> None:
        """Lines centred on y. A leading # makes a line bold, and a leading ` makes it code."""
        lines = text.split("\n")
        for index, line in enumerate(lines):
            self.axes.text(
                x,
                y + (index - (len(lines) - 1) / 2) * _LINE_HEIGHT,
                line.lstrip("#`"),
                color=colour,
                ha=align,
                va="center_baseline",
                size=11 if line.startswith("#") else 9.5,
                weight="bold" if line.startswith("#") else "normal",
                family="monospace" if line.startswith("`") else "sans-serif",
            )

    def outline(self, box: _Box, colour: str, tint: float, dashed: bool = False) -> None:
        red, green, blue = (1 - tint * (1 - part) for part in to_rgb(colour))
        patch = FancyBboxPatch(
            (box.left[0], box.top()[1]),
            box.width,
            box.height,
            boxstyle="round,pad=0,rounding_size=0.8",
            facecolor=(red, green, blue),
            edgecolor=colour,
            linewidth=1.3,
            linestyle="--" if dashed else "-",
        )
        self.axes.add_patch(patch)

    def box(self, x: float, y: float, width: float, text: str, colour: str = GREY) -> _Box:
        """As tall as its text needs."""
        box = _Box(x, y, width, (text.count("\n") + 1) * _LINE_HEIGHT + 1.8)
        self.outline(box, colour, tint=0.13)
        self.text(x, y, text)
        return box

    def arrow(self, *points: _Point, colour: str = GREY, width: float = 1.5) -> None:
        """Straight lines through the points, with a head at the last."""
        for start, end in pairwise(points):
            style = "-|>" if end == points[-1] else "-"
            patch = FancyArrowPatch(
                start, end, arrowstyle=style, mutation_scale=13, shrinkA=0, shrinkB=0
            )
            patch.set(color=colour, linewidth=width, capstyle="round", zorder=2)
            self.axes.add_patch(patch)

    def plus(self, x: float, y: float) -> _Box:
        self.axes.add_patch(Circle((x, y), 1.4, facecolor="white", edgecolor=_INK, linewidth=1.5))
        self.text(x, y, "#+")
        return _Box(x, y, 2.8, 2.8)


def draw_pipeline() -> Figure:
    page = _Page(52)
    page.outline(_Box(48.7, 11.5, 61, 21), BLUE, tint=0.03)
    page.text(78, 3.5, "#The four steps", BLUE, "right")
    base = page.box(8.4, 16.5, 15.4, "#0. Pretraining\n`pretrain.py\nor take GPT-2")
    data = page.box(29, 5.8, 18.5, "#1. Data\n`data_loader.py", BLUE)
    sft = page.box(29, 16.5, 18.5, "#2. SFT\n`sft_train.py\nfrom good replies", BLUE)
    dpo = page.box(50.3, 16.5, 16, "#3. DPO\n`dpo_train.py\nfrom pairs", BLUE)
    evaluation = page.box(70, 16.5, 15.6, "#4. Evaluation\n`evaluate.py\nwhat changed?", BLUE)
    page.arrow(data.bottom(), sft.top(), colour=BLUE, width=2)
    for start, end in pairwise((base, sft, dpo, evaluation)):
        page.arrow(start.right, end.left, colour=BLUE, width=2)

    page.text(49, 25, "SFT comes first, for a teacher too")
    reward = page.box(12, 34, 21, "#5. Reward model\n`reward_train.py\nfrom pairs", GREEN)
    grpo = page.box(12, 47, 21, "#6. GRPO\n`grpo_train.py\nfrom a reward", GREEN)
    practice = page.box(43, 34, 22, "#7. Practice\n`rejection_train.py\nfrom right answers", GREEN)
    distill = page.box(68, 34, 21, "#8. Distillation\n`distill_train.py\nfrom a teacher", GREEN)
    tools = page.box(43, 47, 22, "#9. Tools\n`--tools\npractice over several turns", GREEN)
    for box in (reward, practice, distill):
        page.arrow(sft.bottom(), (sft.x, 27), (box.x, 27), box.top(), colour=GREEN, width=2)
    page.arrow(sft.bottom(), (sft.x, grpo.y), grpo.right, colour=GREEN, width=2)
    page.arrow(practice.bottom(), tools.top(), colour=GREEN, width=2)
    page.arrow(reward.bottom(), grpo.top())
    page.text(13, 40.5, "can score", align="left")
    return page.figure


def draw_rlhf_and_dpo() -> Figure:
    page = _Page(53)
    pairs_text = "#Preference pairs\nchosen and rejected"
    page.outline(_Box(22, 26.5, 42.5, 51.5), GREY, tint=0)
    page.text(22, 3.4, "#RLHF: learn a reward, then sample")
    pairs = page.box(33.5, 9.5, 17, pairs_text)
    reward = page.box(33.5, 22, 16, "#Reward model\nscores each reply", GREEN)
    replies = page.box(10, 22, 15.5, "#Replies\nnew at each step")
    policy = page.box(10, 34.5, 15.5, "#Policy\nin training", BLUE)
    update = page.box(33.5, 34.5, 16, "#PPO or GRPO\nraises the reward", ORANGE)
    reference = page.box(33.5, 47, 16, "#Reference\nfrozen")
    page.arrow(pairs.bottom(), reward.top())
    page.text(32.5, 15.7, "train it first", align="right")
    for start, end in (
        (policy.top(), replies.bottom()),
        (replies.right, reward.left),
        (reward.bottom(), update.top()),
        (update.left, policy.right),
    ):
        page.arrow(start, end, colour=BLUE, width=2)
    page.text(9, 28.3, "samples", align="right")
    page.text(34.5, 28.3, "rewards", align="left")
    page.text(21.7, 32.8, "updates")
    page.text(21.5, 28.3, "#the loop", BLUE)
    page.arrow(reference.top(), update.bottom())
    page.text(34.5, 40.8, "KL penalty", align="left")

    page.outline(_Box(62, 26.5, 34.5, 51.5), GREY, tint=0)
    page.text(62, 3.4, "#DPO: learn from the pairs")
    pairs = page.box(63.5, 9.5, 18, pairs_text)
    policy = page.box(56, 22, 13.6, "#Policy\nin training", BLUE)
    reference = page.box(71, 22, 13.6, "#Reference\nfrozen")
    log_probs = page.box(63.5, 34.5, 24, "#Log-probabilities\nof both replies, under each")
    loss = page.box(63.5, 47, 18, "#DPO loss\nraises the margin", ORANGE)
    for model, shift in ((policy, -7.5), (reference, 7.5)):
        page.arrow(pairs.bottom(shift), model.top())
    page.arrow(reference.bottom(), log_probs.top(7.5))
    page.arrow(policy.bottom(), log_probs.top(-7.5), colour=BLUE, width=2)
    page.arrow(log_probs.bottom(), loss.top(), colour=BLUE, width=2)
    page.arrow(loss.left, (46.4, 47), (46.4, 22), policy.left, colour=BLUE, width=2)
    page.text(50.5, 45.3, "updates")
    return page.figure


def _number(value: float) -> str:
    return f"{round(value, 3):g}".replace("-", "\N{MINUS SIGN}")


def _difference(first: float, second: float) -> str:
    return f"{_number(first)} \N{MINUS SIGN} ({_number(second)})"


def draw_four_log_probs(
    policy: tuple[float, float] = (-19.0, -17.0),
    reference: tuple[float, float] = (-20.0, -15.0),
    beta: float = 0.5,
) -> Figure:
    """`policy` and `reference` are the log-probabilities of (chosen, rejected)."""
    chosen, rejected, *fixed = torch.tensor([*policy, *reference])[:, None]
    loss, *rewards = (each.item() for each in dpo_loss(chosen, rejected, fixed[0], fixed[1], beta))
    margin = rewards[0] - rewards[1]

    page = _Page(37)
    page.text(22.5, 2.7, "#Log-probability under the")
    page.text(16.5, 4.7, "policy")
    page.text(28.5, 4.7, "reference")
    page.text(46, 3.7, "#Log-ratio\npolicy \N{MINUS SIGN} reference")
    page.text(67, 3.7, "#Implicit reward\nbeta \N{MULTIPLICATION SIGN} log-ratio")
    ends = []
    for row, (name, colour) in enumerate((("Chosen", GREEN), ("Rejected", ORANGE))):
        y, ratio = 10 + 7 * row, policy[row] - reference[row]
        page.text(10, y, f"#{name}\nreply", colour, "right")
        page.box(16.5, y, 11, f"#{_number(policy[row])}", colour)
        cell = page.box(28.5, y, 11, f"#{_number(reference[row])}", colour)
        worked = _difference(policy[row], reference[row])
        middle = page.box(46, y, 15, f"{worked}\n#{_number(ratio)}", colour)
        worked = f"{beta:g} \N{MULTIPLICATION SIGN} {_number(ratio)}"
        ends.append(page.box(67, y, 15, f"{worked}\n#{_number(rewards[row])}", colour))
        page.arrow(cell.right, middle.left, colour=colour)
        page.arrow(middle.right, ends[-1].left, colour=colour)

    gap = page.box(67, 28, 15, f"{_difference(*rewards)}\n#{_number(margin)}", BLUE)
    page.text(67, 34, "#Margin\nchosen \N{MINUS SIGN} rejected")
    page.arrow(ends[0].right, (78, 10), (78, 28), gap.right, colour=GREEN)
    page.arrow(ends[1].bottom(), gap.top(), colour=ORANGE)
    worked = f"\N{MINUS SIGN}log sigmoid({_number(margin)})"
    result = page.box(46, 28, 17, f"{worked}\n#{_number(loss)}", BLUE)
    page.text(46, 33, "#Loss")
    page.arrow(gap.left, result.right, colour=BLUE)
    return page.figure


def draw_transformer_block() -> Figure:
    page, stream = _Page(55.5), 25
    page.outline(_Box(40, 27, 78, 33), GREY, tint=0.03, dashed=True)
    page.text(3, 14.4, "#One Block\nGPT-2 has 12 in a row", align="left")
    page.text(stream - 1.5, 30.8, "#Residual stream, x\nis only ever added to", align="right")
    above = page.box(
        stream, 4.6, 40, "#Token and position embeddings\n`wte(input_ids) + wpe(positions)"
    )
    parts = (
        (14.8, "ln_1", "#Causal self-attention\n`attn", "reads this token and\nearlier ones", BLUE),
        (30.8, "ln_2", "#MLP\n`mlp", "works on each\ntoken by itself", GREEN),
    )
    for y, norm_name, text, note, colour in parts:
        norm = page.box(48, y, 23, f"#LayerNorm\n`{norm_name}")
        part = page.box(48, y + 8.4, 23, text, colour)
        page.text(61, part.y, note, align="left")
        add = page.plus(stream, part.y)
        page.arrow(above.bottom(), add.top(), colour=_INK, width=3)
        page.arrow((stream, y), norm.left)
        page.arrow(norm.bottom(), part.top())
        page.arrow(part.left, add.right, colour=colour)
        above = add
    norm = page.box(stream, 51, 20, "#Final LayerNorm\n`ln_f")
    logits = page.box(57, 51, 32, "#Logits for the next token\n`ln_f(x) @ wte.weight.T", ORANGE)
    page.arrow(above.bottom(), norm.top(), colour=_INK, width=3)
    page.arrow(norm.right, logits.left)
    return page.figure


DIAGRAMS = (draw_pipeline, draw_rlhf_and_dpo, draw_four_log_probs, draw_transformer_block)
