"""Shows an evaluation in the terminal, and writes its numbers, rows, plot and page."""

import base64
import hashlib
import io
import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from support.checkpoint.run_file import read_metrics, shown_path
from support.commands import command
from support.console import count, excerpt, heading, say, show_table, visible, warn
from support.evaluation.comparison import Measured, compare
from support.evaluation.lineup import Lineup
from support.evaluation.metrics import Estimate, Side, estimates_by_metric, figure_named, written
from support.evaluation.standing import points
from support.evaluation.text_metrics import ENDS_WITH_EXAMPLE
from support.lm.tokenizer import Tokenizer
from support.outputs import writing
from support.reward.tools import tool_flags
from support.rows.records import DEMO_PROMPTS, IGNORE, prompt_text
from support.run.plot import BLUE, GREEN, GREY, ORANGE, new_figure, plot_run

REPLIES_SHOWN = 15
ROWS_AT_ONCE = 100  # of a list that can be filtered
WEAKEST_SHOWN = 3  # classes or fields, and confusions, in the terminal
PAIRS_SHOWN = 4  # of the best ranked, and of the worst
_FILES = ("report.html", "results.json", "scored_rows.jsonl", "comparison.png")


def report_files(folder: Path) -> list[Path]:
    return [folder / name for name in _FILES]


def _without_paths(summary: dict[str, Any], lineup: Lineup) -> dict[str, Any]:
    """Results get passed around, so they hold no path of the user's machine."""
    names = {term.name for term in lineup.reward.terms} if lineup.reward else set()
    for entrant in lineup.entrants:
        names.add(entrant.name)
        if run := entrant.run:
            names |= {run.parent, *dict(run.settings["reward"]), *run.settings["data"]}

    def shown(text: str) -> str:
        for name in sorted(filter(None, names), key=len, reverse=True):
            text = text.replace(name, shown_path(name))
        return text

    models = summary["models"].items()
    return summary | {
        "warnings": list(map(shown, summary["warnings"])),
        "models": {label: each | {"model": shown_path(each["model"])} for label, each in models},
    }


def publish(results: list[Measured], lineup: Lineup) -> dict[str, Any]:
    """Returns what results.json holds."""
    settings, folder = lineup.settings, lineup.settings.output_dir
    summary = _without_paths(compare(results, lineup), lineup)
    with writing(report_files(folder), settings.overwrite) as (page, numbers, rows, plot):
        page.write_text(_page(summary, results), encoding="utf-8")
        numbers.write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
        scored = summary["replies"][len(DEMO_PROMPTS) :]
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in scored)
        rows.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
        plot.write_bytes(_png(plot_comparison(summary["models"], summary["leading"])))
    _print(summary)
    say(f"\nSaved {', '.join(_FILES[:-1])} and {_FILES[-1]} in {folder}.")
    use = command("generate.py", "--model", results[-1].entrant.name, *tool_flags(settings))
    say(f"Next: open the report in a browser, or run {use}")
    return summary


def _value(estimate: Estimate, style: str, signed: bool = False) -> str:
    return written(estimate["value"], style, signed)


def _interval(estimate: Estimate, style: str) -> str:
    return f"{written(estimate['low'], style)} to {written(estimate['high'], style)}"


def _in_full(estimate: Estimate, style: str, gap: str = " ") -> str:
    return f"{_value(estimate, style)}{gap}({_interval(estimate, style)})"


def _costs(models: dict[str, Any]) -> list[list[str]]:
    """Two rows of a table, where the models differ in size."""
    if not all("parameters" in each for each in models.values()):
        return []
    return [
        ["Parameters", *(f"{each['parameters'] / 1e6:,.4g}M" for each in models.values())],
        ["Replies per second", *(f"{each['replies_per_second']:,.1f}" for each in models.values())],
    ]


def _footnotes(summary: dict[str, Any], shown: Collection[str]) -> list[str]:
    """For a table of the metrics that are `shown`."""
    habit = summary["habit"]
    habit = 'a closing "For example, ..."' if habit == ENDS_WITH_EXAMPLE else f"a match for {habit}"
    reference, reward = summary["reference"], summary["reward"] or "not scored"
    notes = [f"The reference is {reference}. The reward is {reward}."]
    notes[0] += f" The habit is {habit}." * ("habit" in shown)
    if judges := [name.removeprefix("reward_") for name in summary["right_by"]]:
        by = "the reward" if summary["right_by"] == ["reward"] else " and ".join(judges)
        notes.append(f"A reply is right if it ends and gets full marks, a 1, from {by}.")
    if samples := summary["samples"]:
        notes.append(
            f"pass@k comes from {count(samples, 'sample')} of each of "
            f"{count(summary['sampled_rows'], 'prompt')}, at temperature 1. Other scores are of "
            "greedy replies."
        )
    if few := summary["detailed_rows"]:
        notes.append(f"Reply perplexity, KL and sampled ROUGE-L use only {few} rows.")
    elif few == 0:
        notes.append("To save time, perplexities and KL are left out. --all-metrics adds them.")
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
                "those replies stopped, so its intervals are wider. A model named in --models "
                "answers all."
            )
    if (copying := summary["nearest_row"]) and not summary["standing"]:
        rouge, exact = _in_full(copying["rouge_l"], ".3f"), _value(copying["exact_match"], ".0%")
        notes.append(
            f"Copying the nearest training row's answer scores a ROUGE-L of {rouge} and {exact} "
            "exact matches."
        )
    if chance := summary["chance"]:
        notes.append(f"On the multiple-choice questions, chance is {chance:.0%}.")
    if (pairs := summary["pairs"]) and ("preference_accuracy" in shown or pairs["reward_accuracy"]):
        notes.append(
            f'On {count(pairs["count"], "pair")}, "{pairs["length_rule"]}" scores '
            f"{_in_full(pairs['length_baseline'], '.0%')}: chosen replies average "
            f"{pairs['chosen_length']['value']:.1f} tokens, rejected ones "
            f"{pairs['rejected_length']['value']:.1f}."
        )
        if ranked := pairs["reward_accuracy"]:
            notes.append(f"The reward model ranks {_in_full(ranked, '.0%')} of them correctly.")
    return notes


def _print_replies(row: dict[str, Any], labels: list[str], title: str, with_answer: bool) -> None:
    heading(f"{title}> {excerpt(row['prompt'])}")
    replies = [row["replies"][label] for label in labels]
    cells = [
        "  ".join(excerpt(text, 300) for text in (*each["transcript"], each["greedy"]))
        + " [does not stop]" * (not each["stops"])
        for each in replies
    ]
    if with_answer:  # one above the other, so that a small difference shows
        answers = [(key, excerpt(row[key], 300)) for key in ("response", "answer") if row[key]]
        lines = [*zip(labels, cells, strict=True), *((f"data's {k}", text) for k, text in answers)]
        width = max(len(label) for label, _ in lines)
        for label, text in lines:
            say(f"  {label:{width}}  {text}")
    else:
        show_table(labels, [cells])


def _print_examples(summary: dict[str, Any]) -> None:
    """A row that the last stage made better, and one that it made worse."""
    replies, labels, demos = summary["replies"], list(summary["models"]), len(DEMO_PROMPTS)
    most = "most " + "reward " * bool(summary["reward"])
    titles = ("Fixed ", "Broke ") if summary["right_by"] else (f"Gained {most}", f"Lost {most}")
    examples = [
        (replies[last[end][0]], [last["from"], last["to"]], title)
        for last in summary["verdict"][-1:]
        for end, title in zip(("gained", "lost"), titles, strict=True)
        if last[end]
    ]
    if has_answers := summary["has_right_answers"]:  # the demo prompts are no part of such a task
        examples = examples or [(replies[demos], labels, "")]
    else:
        examples = [(row, labels, "") for row in replies[:demos]] + examples
    for example in examples:
        _print_replies(*example, has_answers)


def _print_standing(standing: dict[str, Any]) -> None:
    def cells(name: str, each: dict[str, Any]) -> list[str]:
        share, gain = each["right"], each.get("over_baseline")
        lead = "{} ({} to {})".format(*(points(gain[key]) for key in share)) if gain else ""
        return [name, f"{_value(share, '.1%')} ({_interval(share, '.0%')})", lead]

    heading(f"Can I ship {standing['model']}?")
    say(standing["verdict"], "bold" if standing["beats_baseline"] else "bold yellow")
    rows = [cells(*model) for model in standing["models"].items()]
    rows += [cells(each["title"], each) for each in standing["baselines"].values()]
    show_table(["", "right", "points over the best baseline"], rows)
    if weakest := [each for each in standing["parts"] if each["right"] < each["rows"]]:
        shown = ("{name} ({right:,} of {rows:,})".format_map(each) for each in weakest)
        title = "Lowest recall" if standing["parts_are"] == "classes" else "Weakest fields"
        say(f"{title}: {', '.join(excerpt(each, 90) for each in islice(shown, WEAKEST_SHOWN))}.")
    if confusions := standing["confusions"][:WEAKEST_SHOWN]:
        shown = (
            f"{excerpt(each['answer'], 60)} as {excerpt(each['reply'], 60)} ({each['rows']:,})"
            for each in confusions
        )
        say(f"Commonest confusions: {', '.join(shown)}.")
    say(standing["faults"])
    say(standing["hand_over"]["advice"])


def _print(summary: dict[str, Any]) -> None:
    labels, leading = list(summary["models"]), summary["leading"]
    if summary["standing"]:
        _print_standing(summary["standing"])
    _print_examples(summary)
    heading(f"On {summary['rows']:,} rows of {summary['data']}, with 95% intervals")
    metrics, rows = estimates_by_metric(summary["models"]), []
    gap = "\n" if len(labels) > 3 else " "  # or a line would break inside an interval
    for name in leading:
        title, style = figure_named(name)[:2]
        rows.append([title, *(_in_full(e, style, gap) if e else "-" for e in metrics[name])])
    table = [["", *labels], *rows, *_costs(summary["models"])]
    if len(labels) > len(leading):  # a terminal has more lines to spare than columns
        table = [list(column) for column in zip(*table, strict=True)]
    show_table(table[0], table[1:])
    if more := len(metrics) - len(leading):
        say(f"The report has {count(more, 'more metric')}.")
    for note in _footnotes(summary, leading):
        say(note)
    for verdict in summary["verdict"]:
        flips = f": fixed {count(len(verdict['fixed']), 'row')}, broke {len(verdict['broke']):,}"
        heading(verdict["title"] + flips * bool(summary["right_by"]))
        show_table(["", "", "before", "after"], (list(row.values()) for row in verdict["table"]))
    for warning in summary["warnings"]:
        warn(warning)


def plot_comparison(models: dict[str, Any], names: Sequence[str]) -> Any:
    """A panel for each of these metrics, with a bar and its interval for each model."""
    metrics = estimates_by_metric(models)
    columns = 2 if len(names) == 4 else min(len(names), 3)
    figure, axes = new_figure(len(names), columns, height=0.75 + 0.3 * len(models))
    labels = [visible(excerpt(label, 24)) for label in models]
    for panel, name in zip(axes, names, strict=True):
        title, style = figure_named(name)[:2]
        for place, found in enumerate(metrics[name]):
            if found:
                colour = (BLUE, ORANGE, GREEN)[(place - 1) % 3] if place else GREY
                panel.barh(place, found["value"], color=colour)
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


def plot_hand_over(standing: dict[str, Any]) -> Any:
    """Accuracy against the share of rows answered, as the threshold on confidence falls."""
    figure, [panel] = new_figure(1, 1)
    figure.set_size_inches(7, 3.3)
    curve, chosen = standing["hand_over"]["curve"], standing["hand_over"]["chosen"]
    panel.plot([at["kept"] for at in curve], [at["right"] for at in curve], ".-", color=BLUE)
    if chosen:
        label = f"threshold {chosen['threshold']}"
        panel.plot(chosen["kept"], chosen["right"], "o", color=ORANGE, markersize=9, label=label)
    if best := standing["baselines"].get(standing["best_baseline"]):
        panel.axhline(best["right"]["value"], color=GREY, ls="--", label="best baseline, all rows")
    if chosen or best:
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    panel.set(xlabel="rows answered, the most confident first", ylabel="right", xlim=(0, 1.02))
    panel.xaxis.set_major_formatter("{x:.0%}")
    panel.yaxis.set_major_formatter(lambda share, _: f"{100 * share:zg}%")
    return figure


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    # A folder's name may hold a glyph that the font lacks.
    with warnings.catch_warnings(action="ignore"):
        figure.savefig(image, format="png")
    return image.getvalue()


def _inline(figure: Any) -> str:
    return f"data:image/png;base64,{base64.b64encode(_png(figure)).decode()}"


def _sha256(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _pieces(side: Side, tokenizer: Tokenizer) -> Iterator[tuple[str, float]]:
    """The text of each token of the reply, and how far it has moved."""
    start = 0
    for end, text in tokenizer.pieces([label for label in side.labels if label != IGNORE]):
        yield text, sum(side.moves[start:end])
        start = end


def _page(summary: dict[str, Any], results: list[Measured]) -> str:
    curves = {
        entrant.label: _inline(plot_run(run.initial_metrics, lines, run.titles))
        for entrant in (result.entrant for result in results)
        if (run := entrant.run) and (lines := read_metrics(entrant.name))
    }
    # Shading is for the last model that differs from the reference.
    shaded = next((r for r in reversed(results) if any(pair.margin for pair in r.pairs)), None)
    ranked = sorted(shaded.pairs if shaded else [], key=lambda pair: pair.margin or 0)
    first_shown = len(DEMO_PROMPTS) if summary["has_right_answers"] else 0
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"value": _value, "interval": _interval, "figure": figure_named}
    pages.filters |= {"sha256": _sha256, "points": points, "pieces": _pieces, "asked": prompt_text}
    metrics = estimates_by_metric(summary["models"])
    return pages.get_template("report.html.jinja").render(
        summary,
        metrics=metrics,
        costs=_costs(summary["models"]),
        footnotes=_footnotes(summary, metrics),
        curves=curves,
        hand_over_plot=summary["standing"] and _inline(plot_hand_over(summary["standing"])),
        rows_at_once=ROWS_AT_ONCE,
        shown_replies=summary["replies"][first_shown:][:REPLIES_SHOWN],
        shaded=shaded and shaded.entrant,
        best_pairs=ranked[PAIRS_SHOWN:][::-1][:PAIRS_SHOWN],
        worst_pairs=ranked[:PAIRS_SHOWN],
    )
