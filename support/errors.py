"""Errors that the user can put right. Scripts print them without a traceback."""

import re
from pathlib import Path


class UserError(ValueError):
    """A bad file, setting or model. The message says what, where and what to do."""


class RowError(UserError):
    """A fault in one row of a data file. The reader adds the file and line."""


class NothingToLearnError(UserError):
    """The reward tells no reply from another. Such a run has no step that is worth saving."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run, which was saved. `resume=True` continues it."""

    def __init__(
        self, step: int, save: Path, signals: list[int], is_finished: bool = False
    ) -> None:
        super().__init__(f"Stopped after step {step}, and saved in {save}.")
        self.signal = signals[0] if signals else None  # another process may have received it
        self.is_finished = is_finished


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200] or type(error).__name__


def described(error: BaseException) -> str:
    return f"{type(error).__name__} ({first_line(error)})"


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU and on MPS, PyTorch raises a plain RuntimeError."""
    words = (
        "out of memory|can't allocate memory|(not enough|insufficient) memory|invalid buffer size"
    )
    said = re.search(words, str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(said))
