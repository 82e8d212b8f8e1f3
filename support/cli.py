"""Turns a settings class into flags, and a user's mistake into one line and an exit code."""

import io
import sys
from collections.abc import Callable
from typing import TypeVar

import tyro

from support.console import visible
from support.errors import UserError

Settings = TypeVar("Settings")


def run_script(
    main: Callable[[Settings], object], settings: type[Settings], description: str | None
) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every console can show every character
    # tyro would put a failed check in a box of its own, so the checks run after it has parsed.
    unchecked = type(settings.__name__, (settings,), {"__post_init__": lambda self: None})
    try:
        flags: object = tyro.cli(
            unchecked, description=description, config=(tyro.conf.FlagCreatePairsOff,)
        )
        main(settings(**vars(flags)))
    except UserError as error:
        sys.exit(visible(f"Error: {error}"))
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        problem = f"{where}{error.strerror or error}"
        sys.exit(visible(f"Error: {problem}. Check the path, its permissions and the free space."))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
