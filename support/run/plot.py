"""The curves of a training run, and the look that all plots share."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from support.console import visible

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"

# Every logged metric gets a panel. chosen_x and rejected_x share the panel x.
_SIDES = {"chosen": GREEN, "rejected": ORANGE, "longer": GREY, "shorter": "#bbbbbb"}
_NOT_DRAWN = ("step", "seconds", "grad_norm", "skipped")


def _import_matplotlib() -> None:
    """It fails on an MPLBACKEND that is not installed, as a notebook's may not be. We use none."""
    if "matplotlib" not in sys.modules and (backend := os.environ.pop("MPLBACKEND", None)):
        import matplotlib

        os.environ["MPLBACKEND"] = backend
        with suppress(ValueError):  # for the caller's own plots
            matplotlib.rcParams["backend"] = backend


def new_figure(panels: int, columns: int, height: float = 2.8) -> tuple["Figure", list[Any]]:
    """Made without pyplot, so no window or display is ever needed."""
    _import_matplotlib()
    from matplotlib.figure import Figure

    rows = -(-panels // columns)
    figure = Figure(figsize=(3.7 * columns, height * rows), dpi=110, layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, axes


def _panels(lines: list[dict[str, float]], titles: dict[str, str]) -> dict[str, dict[str, str]]:
    """For each panel's title, its metrics and their colours. The learning rate comes last."""
    panels: dict[str, dict[str, str]] = {}
    for name in dict.fromkeys(
        key.removeprefix("val_").removeprefix("check_") for line in lines for key in line
    ):
        side, _, rest = name.partition("_")
        if name not in (*_NOT_DRAWN, "learning_rate"):
            panel = rest if side in _SIDES else name
            title = titles.get(panel, panel.replace("_", " ").capitalize())
            if name == "reward" and not any(name in line for line in lines):
                title = "Reward of greedy replies"  # and not of samples, or an implicit one
            panels.setdefault(title, {})[name] = _SIDES.get(side, BLUE)
    return panels | {"Learning rate": {"learning_rate": GREY}}


def plot_run(
    initial_metrics: dict[str, float], lines: list[dict[str, float]], titles: dict[str, str]
) -> "Figure":
    panels = _panels(lines, titles)
    figure, axes = new_figure(len(panels), min(len(panels), 3))
    lines = [{"step": 0, **initial_metrics}, *lines]
    for panel, (title, colours) in zip(axes, panels.items(), strict=True):
        for name, colour in colours.items():
            side = name.partition("_")[0]
            side = side + ", " if side in _SIDES and len(colours) > 1 else ""
            for key, label, style, alpha in (
                (name, "training", ".-", 0.45),
                (f"val_{name}", "validation", "o--", 1.0),
                (f"check_{name}", "selection", "s:", 1.0),
            ):
                if points := [(line["step"], line[key]) for line in lines if key in line]:
                    steps, values = zip(*points, strict=True)
                    panel.plot(steps, values, style, color=colour, alpha=alpha, label=side + label)
        panel.set_title(visible(title), parse_math=False)
        panel.set_xlabel("step")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.ticklabel_format(axis="y", scilimits=(-3, 4))
    # One legend for all, below the panels, where it covers no curve.
    drawn = {line.get_label(): line for panel in axes[:-1] for line in panel.lines}
    figure.legend(
        drawn.values(), drawn, loc="outside lower center", ncols=6, frameon=False, fontsize="small"
    )
    return figure
