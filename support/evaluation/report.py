"""Shows an evaluation in the terminal, and writes results.json, its plot and the HTML report."""

import base64
import io
import json
import warnings
from pathlib import Path
from typing import Any

import jinja2

from support.commands import command
from support.console import count, excerpt, heading, say, show_table, visible, warn
from support.evaluation.chart import plot_comparison
from support.evaluation.comparison import Measured
from support.evaluation.metrics import (
    FIGURES,
    Estimate,
    PairRow,
    Side,
    estimates_by_metric,
    written,
)
from support.evaluation.text_metrics import ENDS_WITH_EXAMPLE
from support.lm.tokenizer import Tokenizer
from support.outputs import writing
from support.rows.records import DEMO_PROMPTS, prompt_text
from support.run.plot import plot_run
from support.run.run_file import read_metrics

REPLIES_SHOWN = 15
PAIRS_SHOWN = 4  # of the best ranked, and of the worst


def report_files(folder: Path) -> list[Path]:
    return [folder / name for name in ("report.html", "results.json", "comparison.png")]


def publish(
    summary: dict[str, Any], results: list[Measured], folder: Path, overwrite: bool
) -> None:
    with writing(report_files(folder), overwrite) as (page, numbers, plot):
        page.write_text(_page(summary, results), encoding="utf-8")
        numbers.write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
        plot.write_bytes(_png(plot_comparison(summary["models"])))
    _print(summary)
    say(f"\nSaved report.html, results.json and comparison.png in {folder}.")
    say(f"Next: open the report in a browser, or run {command('generate.py')}")


def _value(estimate: Estimate, style: str, signed: bool = False) -> str:
    return written(estimate["value"], style, signed)


def _interval(estimate: Estimate, style: str) -> str:
    return f"{written(estimate['low'], style)} to {written(estimate['high'], style)}"


def _footnotes(summary: dict[str, Any]) -> list[str]:
    habit = summary["habit"]
    habit = 'a closing "For example, ..."' if habit == ENDS_WITH_EXAMPLE else f"a match for {habit}"
    reference, reward = summary["reference"], summary["reward"] or "not scored"
    notes = [f"The reference is {reference}. The reward is {reward}. The habit is {habit}."]
    notes.append(f"Replies are cut off after {summary['max_new_tokens']:,} tokens.")
    for noun in ("row", "pair"):
        for cause, words in (("trained_on", "a model trained on"), ("too_long", "did not fit")):
            if number := summary["left_out"][f"{noun}s_{cause}"]:
                notes.append(f"The scores leave out {count(number, noun)} that {words}.")
    asked = len(summary["replies"]) - len(DEMO_PROMPTS)
    for label, model in summary["models"].items():
        if model["answered"] < asked:
            notes.append(
                f"{label} answered only {model['answered']} of the {asked} prompts, as none of "
                "those replies stopped. A model named in --models answers all."
            )
    if copying := summary["nearest_row"]:
        rouge, exact = copying["rouge_l"], copying["exact_match"]
        notes.append(
            "Copying the nearest training row's answer scores a ROUGE-L of "
            f"{_value(rouge, '.3f')} ({_interval(rouge, '.3f')}) and {_value(exact, '.0%')} exact "
            "matches."
        )
    if chance := summary["chance"]:
        notes.append(f"On the multiple-choice questions, chance is {chance:.0%}.")
    if pairs := summary["pairs"]:
        baseline = pairs["length_baseline"]
        notes.append(
            f'On {count(pairs["count"], "pair")}, "{pairs["length_rule"]}" scores '
            f"{_value(baseline, '.0%')} ({_interval(baseline, '.0%')}): chosen replies average "
            f"{pairs['chosen_length']['value']:.1f} tokens, rejected ones "
            f"{pairs['rejected_length']['value']:.1f}."
        )
        if ranked := pairs["reward_accuracy"]:
            notes.append(
                f"The reward model ranks {_value(ranked, '.0%')} ({_interval(ranked, '.0%')}) of "
                "them correctly."
            )
    return notes


def _print_replies(row: dict[str, Any], labels: list[str], title: str = "") -> None:
    heading(f"{title}> {excerpt(row['prompt'])}")
    replies = (row["replies"][label] for label in labels)
    cells = [excerpt(r["greedy"], 300) + " [does not stop]" * (not r["stops"]) for r in replies]
    show_table(labels, [cells])


def _print(summary: dict[str, Any]) -> None:
    labels = list(summary["models"])
    for row in summary["replies"][: len(DEMO_PROMPTS)]:
        _print_replies(row, labels)
    for last in summary["verdict"][-1:]:
        for end in ("gained", "lost"):
            for place in last[end][:1]:
                title = f"{end.capitalize()} most " + "reward " * bool(summary["reward"])
                _print_replies(summary["replies"][place], [last["from"], last["to"]], title)

    heading(f"On {summary['rows']} rows of {summary['data']}, with 95% intervals")
    rows = []
    for name, estimates in estimates_by_metric(summary["models"]).items():
        style = FIGURES[name].style
        cells = [f"{_value(e, style)} ({_interval(e, style)})" if e else "-" for e in estimates]
        rows.append([FIGURES[name].title, *cells])
    show_table(["", *labels], rows)
    for note in _footnotes(summary):
        say(note)
    for verdict in summary["verdict"]:
        heading(verdict["title"])
        show_table(["", "", "before", "after"], (list(row.values()) for row in verdict["table"]))
    for warning in summary["warnings"]:
        warn(warning)


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    # A folder's name may hold a glyph that the font lacks.
    with warnings.catch_warnings(action="ignore"):
        figure.savefig(image, format="png")
    return image.getvalue()


def _shaded_side(side: Side, tokenizer: Tokenizer) -> dict[str, Any]:
    pieces, start = [], 0
    for end, text in tokenizer.pieces(side.reply_ids):
        pieces.append((text, sum(side.moves[start:end])))
        start = end
    return {"pieces": pieces, "total": sum(side.moves)}


def _shaded_pair(pair: PairRow, tokenizer: Tokenizer) -> dict[str, Any]:
    sides = [_shaded_side(side, tokenizer) for side in (pair.chosen, pair.rejected)]
    return {"prompt": prompt_text(pair.record.prompt), "margin": pair.margin, "sides": sides}


def _shaded_groups(result: Measured) -> dict[str, list[dict[str, Any]]]:
    """The pairs that a model ranks best and worst, with how far each token has moved."""
    ranked = sorted(result.pairs, key=lambda pair: pair.margin or 0)
    best, worst = ranked[PAIRS_SHOWN:][::-1][:PAIRS_SHOWN], ranked[:PAIRS_SHOWN]
    return {
        title: [_shaded_pair(pair, result.entrant.template.tokenizer) for pair in pairs]
        for title, pairs in (("Best ranked", best), ("Worst ranked", worst))
        if pairs
    }


def _page(summary: dict[str, Any], results: list[Measured]) -> str:
    curves = {
        entrant.label: base64.b64encode(_png(plot_run(entrant.run.initial_metrics, lines))).decode()
        for entrant in (result.entrant for result in results)
        if entrant.run and (lines := read_metrics(entrant.name))
    }
    # Shading is for the last model that differs from the reference.
    moved = [result for result in results if any(pair.margin for pair in result.pairs)]
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"value": _value, "interval": _interval}
    return pages.get_template("report.html.jinja").render(
        summary,
        figures=FIGURES,
        metrics=estimates_by_metric(summary["models"]),
        footnotes=_footnotes(summary),
        curves=curves,
        shown_replies=summary["replies"][:REPLIES_SHOWN],
        shaded_model=moved[-1].entrant.label if moved else None,
        shaded_groups=_shaded_groups(moved[-1]) if moved else {},
    )
