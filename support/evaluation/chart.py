"""comparison.png: every metric of an evaluation, as bars."""

from typing import TYPE_CHECKING, Any

from support.console import excerpt, visible
from support.evaluation.metrics import FIGURES, estimates_by_metric, written
from support.run.plot import BLUE, GREEN, GREY, ORANGE, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_comparison(models: dict[str, Any]) -> "Figure":
    """A panel for each figure, and in it a bar with its interval for each model."""
    metrics = estimates_by_metric(models)
    figure, axes = new_figure(len(metrics), min(len(metrics), 3), height=0.75 + 0.3 * len(models))
    labels = [visible(excerpt(label, 24)) for label in models]
    for panel, name in zip(axes, metrics, strict=True):
        for place, found in enumerate(metrics[name]):
            if found:
                panel.barh(place, found["value"], color=(GREY, BLUE, ORANGE, GREEN)[place % 4])
                panel.plot([found["low"], found["high"]], [place, place], color="black")
                text = " " + written(found["value"], FIGURES[name].style)
                panel.text(max(found["high"], 0), place, text, va="center", fontsize="small")
        panel.set_yticks(range(len(labels)), labels, parse_math=False)  # a $ in a name stays a $
        panel.set_title(FIGURES[name].title, fontsize="medium")
        panel.set(ylim=(len(labels) - 0.5, -0.5), xticks=[])
        panel.grid(False)
        panel.margins(x=0.25)
        if FIGURES[name].style.endswith("%"):
            panel.set_xlim(0, 1.25)
    return figure
