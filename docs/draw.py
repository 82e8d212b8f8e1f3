"""Draws the chapters' explanatory pictures from the real code: python -m docs.draw"""

from pathlib import Path
from typing import Any

import torch

from data_loader import collate_fn, make_example, tokenize
from docs.diagrams import DIAGRAMS
from dpo_train import dpo_loss
from gpt import GPT
from support.lm.templates import Template
from support.rows.records import IGNORE, Record, ask
from support.run.plot import BLUE, GREEN, GREY, ORANGE, new_figure
from utils import load_tokenizer

IMAGES = Path(__file__).parent / "images"


@torch.no_grad()
def draw_attention(heads: tuple[tuple[int, int], ...] = ((4, 11), (5, 5))) -> Any:
    """Two heads of GPT-2, as (block, head). Their values are swapped for the identity matrix, so
    what comes out is the weights."""
    model, tokenizer = GPT.from_pretrained(), load_tokenizer()
    ids = tokenizer.encode("Then red fox blue owl red fox blue owl")
    seen = []
    layers: list[Any] = [block.attn for block in model.h]
    for layer in layers:

        def record(query: Any, key: Any, value: Any, attend: Any = layer.attend) -> Any:
            seen.append(attend(query, key, torch.eye(len(ids)).expand(*key.shape[:3], -1))[0])
            return attend(query, key, value)

        layer.attend = record
    model(torch.tensor([ids]))
    figure, axes = new_figure(2, 2, height=3.7)
    words = [tokenizer.decode([token]) for token in ids]
    for panel, (block, head) in zip(axes, heads, strict=True):
        future = torch.ones(len(ids), len(ids)).triu(1).bool()
        panel.imshow(seen[block][head].masked_fill(future, torch.nan), cmap="Blues", vmin=0, vmax=1)
        panel.set_xticks(range(len(ids)), words, rotation=60)
        panel.set_yticks(range(len(ids)), words)
        panel.set(title=f"Block {block}, head {head}", xlabel="looks at", facecolor="#dddddd")
        panel.grid(False)
    return figure


def draw_mask() -> Any:
    template = Template("instruction", load_tokenizer())
    rows = [Record(ask("Hi"), "Hello!"), Record(ask("Hi"), "Good day to you.")]
    batch = collate_fn([make_example(*tokenize(row, template)).shifted() for row in rows])

    def spelled(token: int) -> str:
        text = "-100" if token == IGNORE else template.tokenizer.decode([token])
        return text.replace("\n", "\\n").replace("<|endoftext|>", "EOS").strip()

    figure, [panel] = new_figure(1, 1)
    figure.set_size_inches(12, 2.7)
    for row, (ids, labels, real) in enumerate(
        zip(*(t.tolist() for t in batch.values()), strict=True)
    ):
        for line, (name, tokens) in enumerate((("input", ids), ("label", labels))):
            y = -2.6 * row - line
            panel.text(-0.6, y, name, ha="right", va="center", weight="bold")
            for x, token in enumerate(tokens):
                read = "#cfe5f3" if real[x] else "#eeeeee"
                colour = ("#eeeeee" if token == IGNORE else "#a6e3c8") if line else read
                panel.bar(x, 0.9, 0.95, y - 0.45, color=colour)
                panel.text(x, y, spelled(token), ha="center", va="center", fontsize=8)
    panel.set_title("Blue is read, green is learned, and grey is neither", fontsize="medium")
    panel.set_xlim(-1.4, len(ids) - 0.4)
    panel.axis("off")
    return figure


def draw_beta() -> Any:
    figure, (policies, losses) = new_figure(2, 2)
    figure.set_size_inches(9.5, 3.4)
    reference, reward = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.0, 1.0, -1.0])
    places, moves, zero = torch.arange(3), torch.linspace(-2, 10, 100), torch.zeros(())
    policies.bar(places - 0.3, reference, 0.2, color=GREY, label="reference")
    for index, (beta, colour) in enumerate(((2.0, GREEN), (0.5, BLUE), (0.1, ORANGE))):
        best, label = (reference.log() + reward / beta).softmax(dim=0), f"beta {beta:g}"
        policies.bar(places - 0.1 + 0.2 * index, best, 0.2, color=colour, label=label)
        curve = [dpo_loss(move, zero, zero, zero, beta)[0] for move in moves]
        losses.plot(moves, curve, color=colour, label=label)
    policies.set_xticks(places, [f"reward {value:g}" for value in reward])
    policies.set(title="The best policy", ylabel="probability")
    losses.set(title="The loss of a pair", ylim=(0, 1.5))
    losses.set_xlabel("how far the chosen reply has gained on the rejected, in nats")
    for panel in (policies, losses):
        panel.legend(frameon=False)
    return figure


if __name__ == "__main__":
    for draw in (draw_attention, draw_mask, draw_beta, *DIAGRAMS):
        draw().savefig(IMAGES / f"{draw.__name__.removeprefix('draw_')}.png")
