"""Terminal output. Everything printed passes through `visible`, so text stays text."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from support.errors import first_line

# Of the processes that a launcher starts, only the first speaks.
_is_follower = "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"
# In a notebook, rich would send each print as a block of HTML, in which a reply does not wrap.
# A cell's plain output wraps and has colours, but its cursor cannot move as a progress bar needs.
_in_notebook = Console().is_jupyter
_CELL: dict[str, Any] = {"force_jupyter": False, "color_system": "standard", "width": 100}
console = Console(
    markup=False, highlight=False, emoji=False, quiet=_is_follower, **_CELL if _in_notebook else {}
)

# Characters that steer a terminal or reorder a line, and those that cannot be encoded.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spell out control characters, such as the escape that starts a colour code."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def excerpt(text: str, limit: int = 240) -> str:
    """The start of `text`, on one line."""
    line = text[:limit].replace("\n", "\\n")
    return line + "..." if len(text) > limit else line


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def say(text: str = "", style: str | None = None, end: str = "\n") -> None:
    console.print(visible(text), style=style, end=end, soft_wrap=True)


def say_aside(text: str) -> None:
    """On standard error, for a script whose output may be piped into another program."""
    if not console.quiet:
        print(visible(text), file=sys.stderr)


def heading(text: str) -> None:
    say(f"\n{text}", "bold")


def warn(text: str) -> None:
    say(f"Note: {text}", "yellow")


@contextmanager
def only_a_note(problem: str) -> Iterator[None]:
    """For extras, such as a plot, whose failure must not cost a run."""
    try:
        yield
    except Exception as error:
        warn(f"{problem} ({first_line(error)}).")


@contextmanager
def silenced() -> Iterator[None]:
    earlier, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = earlier


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], lines: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, leading=int(lines))
    for title in header:
        table.add_column(Text(visible(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(visible(cell)) for cell in row))
    console.print(table)


def progress_bar() -> progress.Progress:
    """A bar with the time left. It shows only on a terminal, and clears when done."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=_in_notebook or not console.is_terminal,
    )


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A progress bar, and the function that advances it. One item alone gets no bar."""
    if total < 2:
        yield lambda _: None
        return
    with progress_bar() as bar:
        task = bar.add_task(visible(title), total=total)
        yield lambda done: bar.advance(task, done)
