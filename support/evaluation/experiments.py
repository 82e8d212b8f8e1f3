"""What the experiments share: the summary of a finished run, and their plots."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from support.checkpoint.run_file import read_metrics, run_in
from support.console import visible
from support.errors import UserError
from support.reward.scorer import sum_name
from support.run.plot import BLUE, GREEN, GREY, ORANGE, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9")
_LINES = ("-", "--", ":", "-.")


@dataclass
class Summary:
    folder: Path
    settings: dict[str, str]  # those that decide the weights
    curve: list[tuple[int, float]]  # (step, validation loss)
    seconds: float
    parameters: int  # 0 if the weights were deleted
    yardstick: str  # equal for runs whose losses can be compared


def read_summary(folder: Path) -> Summary:
    run, lines = run_in(folder), read_metrics(folder)
    if not run:
        raise UserError(f"{folder} holds no finished run. Name a training script's --output-dir.")
    try:  # for a run that learns by a reward, the loss is minus the reward
        curve = [
            (int(line["step"]), float(line.get("val_loss", -line.get("val_reward", 0))))
            for line in ({"step": 0, **run.initial_metrics}, *lines)
            if "val_loss" in line or "val_reward" in line
        ]
        seconds = float(lines[-1]["seconds"])
    except (IndexError, KeyError, TypeError, ValueError):
        raise UserError(f"{folder / 'metrics.jsonl'} is missing or damaged. Train again.") from None

    settings = {"method": run.method, "model": Path(run.parent).name or "none"}
    settings["data"] = ", ".join(Path(path).name for path in run.settings["data"])
    for flag, value in run.recipe.items():
        if flag.startswith("--"):
            shown = sum_name(value) if flag == "--reward" else value
            settings[flag[2:]] = "default" if shown in (None, "") else str(shown)
    measured_by = [run.method, run.template, run.recipe.get("held_out")]
    measured_by += [run.settings.get(name) for name in ("tokenizer", "beta", "loss")]
    if run.has_reference or "val_loss" not in run.initial_metrics:  # else it leaves the loss alone
        measured_by.append(run.settings.get("reward"))
    measured_by.append(None if run.is_base_model else run.base)
    return Summary(folder, settings, curve, seconds, _count_parameters(folder), str(measured_by))


def _count_parameters(folder: Path) -> int:
    total = 0
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                total += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
        except SafetensorError:
            return 0
    return total


def _style(index: int) -> dict[str, str]:
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _LINES[turn % len(_LINES)]}


def plot_held_out(
    curves: dict[str, list[tuple[int, float]]], methods: dict[str, str] | None = None
) -> "Figure":
    """Each method has a loss of its own, and so a panel of its own."""
    kinds = [(methods or {}).get(label, "") for label in curves]
    figure, axes = new_figure(len(set(kinds)), len(set(kinds)))
    figure.set_size_inches(4 + 4 * len(axes), 4.5)
    panels, lines = dict(zip(dict.fromkeys(kinds), axes, strict=True)), []
    for index, (kind, curve) in enumerate(zip(kinds, curves.values(), strict=True)):
        lines += panels[kind].plot(*zip(*curve, strict=True), marker=".", **_style(index))
    for kind, panel in panels.items():
        drawn = [list(line.get_ydata()) for line in panel.lines]
        # The loss before training is so high that it would press the rest of the curves together.
        if all(len(losses) > 2 for losses in drawn):
            later = [loss for losses in drawn for loss in losses[1:]]
            margin = (max(later) - min(later)) / 10 or 0.1
            panel.set_ylim(min(later) - margin, max(later) + margin)
        title = "Validation loss" + f": {visible(kind)}" * (len(panels) > 1)
        panel.set_title(title, parse_math=False)
        panel.set_xlabel("step")
        panel.xaxis.get_major_locator().set_params(integer=True)
    labels = [visible(label if len(label) < 40 else "..." + label[-36:]) for label in curves]
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a $ in a folder's name stays a $
    return figure


def plot_scaling(law: Any, points: list[Any], larger: Any) -> "Figure":
    figure, (by_tokens, by_compute) = new_figure(2, 2)
    figure.set_size_inches(10, 4.2)
    tokens = np.geomspace(points[0].tokens, larger.tokens)
    for index, size in enumerate(sorted({point.size for point in points})):
        own = [(point.tokens, point.loss) for point in points if point.size == size]
        by_tokens.plot(tokens, law.loss(size, tokens), label=f"N = {size:,}", **_style(index))
        by_tokens.plot(*zip(*own, strict=True), "o", color=_style(index)["color"])
    by_tokens.plot(tokens, law.loss(larger.size, tokens), "k--", label=f"N = {larger.size:,}")
    by_tokens.plot(larger.tokens, larger.loss, "k*", markersize=11, label="that run, not fitted")
    by_tokens.set(xscale="log", xlabel="training tokens D", ylabel="validation loss")
    by_tokens.set_title("Runs (dots) and the law (lines)")

    costs = [6 * point.size * point.tokens for point in (*points, larger)]
    compute = np.geomspace(min(costs), max(costs))
    by_compute.plot(compute, law.best_size(compute), color=BLUE, label="best size, by the law")
    by_compute.plot(costs[:-1], [point.size for point in points], "o", color=GREY, label="the grid")
    by_compute.plot(costs[-1], larger.size, "k*", markersize=11)
    by_compute.set(xscale="log", yscale="log", xlabel="operations, 6ND", ylabel="parameters N")
    by_compute.set_title("The compute-optimal size")
    by_tokens.legend(loc="lower left", fontsize="small")
    by_compute.legend(loc="upper left", fontsize="small")
    return figure


def plot_curves(panels: dict[str, dict[str, list[float]]]) -> "Figure":
    """The training loss of each run of break_it.py."""
    figure, axes = new_figure(len(panels), len(panels))
    figure.set_size_inches(5 * len(panels), 3.6)
    for panel, (method, curves) in zip(axes, panels.items(), strict=True):
        for index, (name, losses) in enumerate(curves.items()):
            style = {"color": _COLOURS[index], "linestyle": _LINES[index % len(_LINES)]}
            style = {"color": "black"} if name == "right" else style
            panel.plot(range(1, len(losses) + 1), losses, label=name, **style)
        panel.set(title=f"{method}: the loss that each run saw", xlabel="step")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.legend(frameon=False, fontsize="small")
    return figure


def plot_frontier(results: dict[str, Any]) -> "Figure":
    """Reward against KL, with both 95% intervals, for the sentiment experiment."""
    figure, [panel] = new_figure(1, 1)
    figure.set_size_inches(6, 4)
    for name, result in results.items():
        panel.annotate(name, _mark(panel, result, BLUE), (6, -14), textcoords="offset points")
    panel.margins(0.15)
    panel.set(xlabel="KL from the reference (nats)", ylabel="Probability of a positive review")
    panel.set_title("Reward against KL, on validation openings")
    return figure


def plot_methods(results: dict[str, Any], reward: str) -> "Figure":
    """Reward against KL for best-of-n, DPO and GRPO, and beside it the time that each took."""
    figure, [panel, times] = new_figure(2, 2)
    figure.set_size_inches(11, 4.5)
    colours = {"best-of-n": GREEN, "DPO": ORANGE, "GRPO": BLUE}
    for name, result in results.items():
        point = _mark(panel, result, colours[result["method"]])
        # The methods can end near one point, so each has its own corner for its name.
        corners = {"best-of-n": (-6, 5), "DPO": (6, 5), "GRPO": (6, -12)}
        offset = corners[result["method"]]
        side = "right" if offset[0] < 0 else "left"
        panel.annotate(name, point, offset, textcoords="offset points", ha=side)
    panel.margins(x=0.3, y=0.07)
    panel.set_xlabel("KL from the SFT model (nats; for best-of-n, an upper bound)")
    panel.set_ylabel(f"Mean reward by {visible(reward)[-40:]}", parse_math=False)
    panel.set_title("Sampled replies to validation prompts")

    training = [result["training_seconds"] for result in results.values()]
    answering = [result["answering_seconds"] for result in results.values()]
    times.barh(list(results), training, color=GREY, label="training, once")
    times.barh(list(results), answering, left=training, color="black", label="answering them")
    times.invert_yaxis()
    times.set(xlabel="Seconds", title="What each took")
    times.legend()
    return figure


def plot_practice(runs: dict[str, Any], test: dict[str, Any]) -> "Figure":
    """Right answers on the validation file, and then on the test, against all the seconds spent."""
    figure, [panel] = new_figure(1, 1)
    figure.set_size_inches(8, 5)
    colours = {"sft": "black", "control": GREY, "rejection": GREEN, "dpo": ORANGE, "grpo": BLUE}
    colours |= {"teacher": "#e69f00", "distill": "#cc79a7"}
    names = {"control": "more SFT (control)", "rejection": "rejection sampling"}
    names |= {"teacher": "the teacher's SFT", "distill": "distillation"}
    for name, run in runs.items():
        colour, right = colours[name], test[name]["right"]
        start = runs[run["after"]]["seconds"] if run["after"] else 0
        end = start + run["seconds"]
        if run["validation"]:
            seconds, rewards = np.array(run["validation"]).T
            panel.plot(start + seconds, rewards, ".-", color=colour, linewidth=1, alpha=0.6)
        panel.plot([end, end], [right["low"], right["high"]], color=colour)
        label = f"{names.get(name, name.upper())}: {right['value']:.0%}"
        panel.plot(end, right["value"], "o", color=colour, markersize=8, label=label)
    panel.yaxis.set_major_formatter("{x:.0%}")
    panel.set(xlabel="Seconds in all, with those of SFT or of the teacher", xlim=(0, None))
    panel.set(ylabel="Greedy replies that are right")
    panel.set(ylim=(0, 1), title="Validation rows (lines) and test rows (dots, with 95% intervals)")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _mark(panel: Any, result: dict[str, Any], colour: str) -> tuple[float, float]:
    """A dot at (KL, reward), with both 95% intervals. Returns where it is."""
    kl, reward = result["kl"], result["reward"]
    point = kl["value"], reward["value"]
    panel.plot([kl["low"], kl["high"]], [point[1]] * 2, color=GREY)
    panel.plot([point[0]] * 2, [reward["low"], reward["high"]], color=GREY)
    panel.plot(*point, "o", color=colour)
    return point
