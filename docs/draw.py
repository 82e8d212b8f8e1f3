"""Remakes the manual's pictures: python -m docs.draw

The explanations are drawn from the real code. A run's picture comes from checkpoints/ or reports/
in the working directory, and is left as it is if that run is not there.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from data_loader import collate_fn, make_example, tokenize
from docs.diagrams import DIAGRAMS
from dpo_train import dpo_loss
from gpt import GPT
from support.checkpoint.run_file import read_metrics, run_in
from support.evaluation.experiments import plot_practice
from support.lm.templates import Template
from support.lm.tool_turns import calling_turn
from support.rows.records import IGNORE, Record, Turn, ask
from support.run.plot import BLUE, GREEN, GREY, ORANGE, new_figure
from utils import load_tokenizer

IMAGES = Path(__file__).parent / "images"
CHECKPOINTS, REPORTS = Path("checkpoints"), Path("reports")

# For each picture: its run, and for each panel the metrics that the chapter reads.
CURVES = {
    "pretrain_loss": ("pretrain", {"Loss": ["loss"]}),
    "loss": ("sft", {"Loss": ["loss"], "Learning rate": ["learning_rate"]}),
    "reward_margin": (
        "dpo",
        {"Implicit reward": ["chosen_reward", "rejected_reward"], "Margin": ["margin"]},
    ),
    "grpo": ("grpo", {"Reward": ["reward"], "Entropy per token": ["entropy"]}),
}
RACES = {
    "practice": ("sft", "control", "rejection", "dpo", "grpo"),
    "distillation": ("sft", "control", "teacher", "distill"),
}
# For each panel of the README's picture: its folder in reports/, and the models beside the control.
PRACTISED = {"rejection": "rejection\nsampling", "dpo": "DPO", "grpo": "GRPO"}
HEADLINES = {
    "Practice: GPT-2 writes SQL": ("practice", PRACTISED),
    "A teacher: the same task": ("practice", {"distill": "distillation"}),
    "A tool: SmolLM2 asks a database": ("tools", PRACTISED),
}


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


def draw_episode() -> Any:
    """A transcript in the short form for tools, one line of the template after another."""
    turns = [*ask("How many cars painted like OJ-1680 are there?")]
    for sql, result in (
        ("SELECT color FROM cars WHERE plate = 'OJ-1680'", "silver"),
        ("SELECT COUNT(*) FROM cars WHERE color = 'silver'", "333"),
    ):
        call = {"name": "query", "arguments": {"sql": sql}}
        turns += [calling_turn("", [call]), Turn("tool", result)]
    template = Template("chatml", load_tokenizer())
    ids, labels = tokenize(Record(tuple(turns), "There are 333 of them."), template)

    figure, [panel] = new_figure(1, 1)
    figure.set_size_inches(8.6, 3.9)
    x = y = 0
    for token, label in zip(ids, labels, strict=True):
        text = template.tokenizer.decode([token])
        shown, colour = text.replace("\n", "\\n"), "#cfe5f3" if label == IGNORE else "#a6e3c8"
        panel.barh(y, len(shown) - 0.15, 0.85, x, color=colour)
        for place, letter in enumerate(shown, start=x):
            panel.text(place + 0.4, y, letter, ha="center", va="center", family="monospace")
        x, y = (0, y - 1) if "\n" in text else (x + len(shown), y)
    panel.set_title("Green is learned, and blue is only read", fontsize="medium")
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


def draw_curves(folder: Path, panels: dict[str, list[str]]) -> Any:
    if not (run := run_in(folder)):
        return None
    lines = [{"step": 0, **run.initial_metrics}, *read_metrics(folder)]
    figure, axes = new_figure(len(panels), len(panels))
    figure.set_size_inches(3 + 3.25 * len(panels), 3.8)
    for panel, (title, names) in zip(axes, panels.items(), strict=True):
        for name in names:
            side = name.partition("_")[0]
            colour = {"chosen": GREEN, "rejected": ORANGE}.get(side, BLUE)
            for key, rows, style, alpha in (
                (name, "training", ".-", 0.45),
                (f"val_{name}", "validation", "o--", 1.0),
            ):
                if points := [(line["step"], line[key]) for line in lines if key in line]:
                    label = f"{side}, {rows}" if len(names) > 1 else rows
                    curve = zip(*points, strict=True)
                    panel.plot(*curve, style, color=colour, alpha=alpha, label=label)
        panel.set(title=title, xlabel="step")
        panel.xaxis.get_major_locator().set_params(integer=True)
        if len(panel.lines) > 1:
            panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False)
    return figure


def read_results(folder: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The runs of practice.py, and their test scores. Both are empty if it has not run."""
    if not (path := REPORTS / folder / "results.json").exists():
        return {}, {}
    results = json.loads(path.read_bytes())
    return results["runs"], results["files"]["test"]


def draw_race(names: tuple[str, ...]) -> Any:
    runs, test = read_results("practice")
    return plot_practice({n: runs[n] for n in names}, test) if set(names) <= set(runs) else None


def draw_headlines() -> Any:
    panels = {}
    for title, (folder, labels) in HEADLINES.items():
        test = read_results(folder)[1]
        if trained := {labels[name]: test[name]["right"] for name in labels if name in test}:
            panels[title] = {"SFT alone": test["control"]["right"], **trained}
    if not panels:
        return None
    figure, axes = new_figure(len(panels), len(panels), height=3.2)
    for panel, (title, marks) in zip(axes, panels.items(), strict=True):
        for x, (label, right) in enumerate(marks.items()):
            panel.bar(label, right["value"], 0.65, color=BLUE if x else GREY)
            panel.plot([x, x], [right["low"], right["high"]], color="black")
            panel.text(x, right["high"] + 0.03, f"{right['value']:.0%}", ha="center", weight="bold")
        panel.set(title=title, ylim=(0, 1.1))
        panel.yaxis.set_major_formatter("{x:.0%}")
        panel.grid(False, axis="x")
    axes[0].set_ylabel("New questions answered right")
    return figure


def photograph_report(report: Path) -> None:
    """The verdict and the leading metrics, as Chromium shows them."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 1100, "height": 1})
        page.goto(report.resolve().as_uri())
        height = page.get_by_text("The other metrics").evaluate("each => each.offsetTop")
        page.set_viewport_size({"width": 1100, "height": height})
        page.screenshot(path=IMAGES / "report.png")


def main() -> None:
    explanations = (draw_attention, draw_mask, draw_episode, draw_beta, *DIAGRAMS)
    figures = {draw.__name__.removeprefix("draw_"): draw() for draw in explanations}
    figures |= {name: draw_curves(CHECKPOINTS / run, of) for name, (run, of) in CURVES.items()}
    figures |= {name: draw_race(models) for name, models in RACES.items()}
    for name, figure in (figures | {"headlines": draw_headlines()}).items():
        if figure:
            figure.savefig(IMAGES / f"{name}.png")
    if (mistakes := REPORTS / "break_it.png").exists():
        shutil.copy(mistakes, IMAGES)
    if (report := REPORTS / "report.html").exists():
        photograph_report(report)


if __name__ == "__main__":
    main()
