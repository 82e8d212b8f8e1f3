"""A second task for the same defaults: word problems, and a calculator.

Makes the task in sums/ if need be, and runs practice.py on it. Writes reports/sums.
"""

import random
from dataclasses import dataclass
from pathlib import Path

import practice
from support.cli import run_script
from tool_use.course import FOLDER, CourseSettings, Problem, write_task
from tool_use.sums_tools import calculate

THINGS = ("bolts", "tickets", "bottles", "stamps", "bricks", "seeds", "candles", "tiles")
# How a story starts, and the sum that gives the number so far. "p" is a multiple of "n".
STARTS = {
    "A shop has {a} {things} and gets {b} more.": "{a} + {b}",
    "One store holds {a} {things}, and another holds {b}.": "{a} + {b}",
    "After {b} {things} were sold, {a} remained. We want the number before the sale.": "{a} + {b}",
    "A shop has {a} {things} and sells {b}.": "{a} - {b}",
    "{b} of our {a} {things} are broken, and we keep the rest.": "{a} - {b}",
    "We need {a} {things} and have {b}, so we order the rest.": "{a} - {b}",
    "There are {n} boxes with {b} {things} each.": "{n} * {b}",
    "A machine makes {b} {things} an hour, and runs for {n} hours.": "{b} * {n}",
    "Each of {n} customers orders {b} {things}.": "{n} * {b}",
    "{p} {things} are shared equally among {n} shops, and we get one share.": "{p} / {n}",
    "{n} equal crates hold {p} {things} in all, and we buy one crate.": "{p} / {n}",
    "They have {p} {things}, which is {n} times what we have.": "{p} / {n}",
}
THEN = {
    "Then {c} more arrive.": "{} + {c}",
    "A friend adds another {c}.": "{} + {c}",
    "Later we find {c} more.": "{} + {c}",
    "Then {c} go missing.": "{} - {c}",
    "We give away {c}.": "{} - {c}",
    "The count turns out to be {c} too high.": "{} - {c}",
    "Next year it will be {m} times that.": "{} * {m}",
    "The same happens in {m} towns, and we count them all.": "{} * {m}",
}
QUESTIONS = ("How many {} is that?", "What is the number of {}?", "How many {} do we count?")


@dataclass(frozen=True, kw_only=True)
class SumsSettings(CourseSettings):
    task: Path = Path("sums")
    """The folder for the task's files."""
    tools: Path | None = FOLDER / "sums_tools.py"
    """A Python file whose functions the model may call."""
    output_dir: Path = Path("reports/sums")
    """Where the models and the results go."""


def draw_problem(draws: random.Random, place: int) -> Problem:
    """The numbers are too large for a small model to work with in its head."""
    ranges = {"a": (2000, 9999), "b": (300, 999), "c": (11, 199), "n": (12, 99), "m": (3, 19)}
    numbers = {name: draws.randint(*limits) for name, limits in ranges.items()}
    numbers["p"], things = numbers["n"] * numbers["b"], draws.choice(THINGS)
    sentences = [draws.choice(list(STARTS))]
    calls = [STARTS[sentences[0]].format(**numbers)]
    if place % 2:
        sentences.append(draws.choice(list(THEN)))
        calls.append(THEN[sentences[1]].format(calculate(calls[0]), **numbers))
    story = " ".join(sentences).format(things=things, **numbers)
    question = f"{story} {draws.choice(QUESTIONS).format(things)}"
    kind = "two calls" if calls[1:] else "one call"
    return Problem(tuple(calls), kind, question, calls, f"That makes {{}} {things}.")


def main(settings: SumsSettings) -> None:
    if not (settings.task / "worked.jsonl").exists():
        write_task(settings.task, draw_problem, calculate)
    practice.main(settings)


if __name__ == "__main__":
    run_script(main, SumsSettings, __doc__)
