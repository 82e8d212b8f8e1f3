"""comparison.png: the leading metrics of an evaluation, as bars."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from support.console import excerpt, visible
from support.evaluation.metrics import estimates_by_metric, figure_named, written
from support.run.plot import BLUE, GREEN, GREY, ORANGE, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_comparison(models: dict[str, Any], names: Sequence[str]) -> "Figure":
    """A panel for each of these metrics, with a bar and its interval for each model."""
    metrics = estimates_by_metric(models)
    columns = 2 if len(names) == 4 else min(len(names), 3)
    figure, axes = new_figure(len(names), columns, height=0.75 + 0.3 * len(models))
    labels = [visible(excerpt(label, 24)) for label in models]
    for panel, name in zip(axes, names, strict=True):
        title, style = figure_named(name)[:2]
        for place, found in enumerate(metrics[name]):
            if found:
                panel.barh(place, found["value"], color=_colour(place))
                panel.plot([found["low"], found["high"]], [place, place], color="black")
                text = " " + written(found["value"], style)
                panel.text(max(found["high"], 0), place, text, va="center", fontsize="small")
        panel.set_yticks(range(len(labels)), labels, parse_math=False)  # a $ in a name stays a $
        panel.set_title(visible(title), fontsize="medium", parse_math=False)
        panel.set(ylim=(len(labels) - 0.5, -0.5), xticks=[])
        panel.grid(False)
        panel.margins(x=0.25)
        if style.endswith("%"):
            panel.set_xlim(0, 1.25)
    return figure


def _colour(place: int) -> str:
    """Only the first model is grey."""
    return (BLUE, ORANGE, GREEN)[(place - 1) % 3] if place else GREY
