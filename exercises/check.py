"""Check your answers in exercises/blanks.py. Exits with 0 only if all that it checks are right.

Each exercise is reported as right, not started or wrong. No model is loaded. The checker calls your
function on a few inputs and looks only at what it returns. Any method passes, even one that changes
its inputs, and numbers may be off by about 0.0001. Gradients and speed are not checked.

A wrong answer is shown with the line of its `def`, or the line that raised an error. For a hint,
your output is compared with that of each usual mistake. If none matches, as when there are two
mistakes at once, the hint lists the steps of a solution.

To start again, run `git restore exercises/blanks.py`, which discards your answers.
"""

import argparse
import copy
import inspect
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run from any folder

from exercises import answers, solutions
from exercises.cases import CASES, Case
from exercises.compare import difference, show
from exercises.hints import ERRORS, HINTS, STEPS

BLANKS = Path(__file__).resolve().with_name("blanks.py")
SOLUTIONS = BLANKS.with_name("solutions.py")
RIGHT, NOT_STARTED, WRONG = "right", "not started", "wrong"
_WHERE_TO_COPY = "`git show HEAD:exercises/blanks.py` prints the blanks to copy."


def attempt(function: Callable[..., Any], case: Case) -> Any:
    """What the function returns, or the exception that it raises."""
    try:
        return function(*copy.deepcopy(case))  # a copy, as an answer may work in place
    except (Exception, SystemExit) as error:
        return error


def describe_error(error: BaseException, path: Path, line: int | None = None) -> str:
    """The error, at the last line of the reader's file that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    line, message = frames[-1].lineno if frames else line, str(error)
    if isinstance(error, SyntaxError) and error.filename == str(path):
        line, message = error.lineno, error.msg
    first_line = message.strip().partition("\n")[0]
    return f"{place(path, line)}: {type(error).__name__}: {first_line}".removesuffix(": ")


def place(path: Path, line: int | None) -> str:
    return f"{path.name}, line {line}" if line else path.name


def choose_hint(name: str, results: list[Any], shown: int) -> str:
    """Of the flaws that give the result shown, take the one that gives most of the others too."""
    result = results[shown]
    if isinstance(result, BaseException):
        return next((hint for words, hint in ERRORS.items() if words in str(result)), STEPS[name])
    if result is None:
        return "Is a `return` missing?"

    answer, scores = getattr(answers, name), {}
    for flaw in HINTS[name]:
        same = [
            not difference(got, answer(*case, flaw=flaw), same_nan=True)
            for case, got in zip(CASES[name], results, strict=True)
        ]
        if same[shown]:
            scores[flaw] = sum(same)
    return HINTS[name][max(scores, key=scores.__getitem__)] if scores else STEPS[name]


def judge(name: str, function: Any, path: Path) -> tuple[str, dict[str, str]]:
    """The verdict on one exercise and, if it is wrong, what to say about it."""
    if not callable(function):
        return WRONG, {"problem": f"{path.name} has no function {name}. {_WHERE_TO_COPY}"}
    results = [attempt(function, case) for case in CASES[name]]
    if all(isinstance(result, NotImplementedError) for result in results):
        return NOT_STARTED, {}

    code = getattr(inspect.unwrap(function), "__code__", None)
    line = code.co_firstlineno if code and code.co_filename == str(path) else None
    parameters = inspect.signature(getattr(solutions, name)).parameters
    for index, (case, got) in enumerate(zip(CASES[name], results, strict=True)):
        expected = getattr(answers, name)(*case)
        if isinstance(got, BaseException):
            problem, outcome = describe_error(got, path, line), {}
        elif found := difference(got, expected):
            problem, outcome = f"{place(path, line)}: {found}", {"got": show(got)}
        else:
            continue
        inputs = [f"{key} = {show(value)}" for key, value in zip(parameters, case, strict=True)]
        return WRONG, {
            "input": "\n".join(inputs),
            "expected": show(expected),
            **outcome,
            "problem": problem,
            "hint": choose_hint(name, results, index),
        }
    return RIGHT, {}


def say(text: str) -> None:
    # The reader's own errors may hold characters that a Windows console cannot print.
    print(text.encode("ascii", "backslashreplace").decode())


def check(path: Path, names: Sequence[str]) -> bool:
    """Report on these exercises as that file answers them. True if all are right."""
    namespace: dict[str, Any] = {"__name__": path.stem, "__file__": str(path)}
    try:  # not imported, as Python's cache can miss an edit made within the same second
        exec(compile(path.read_bytes(), str(path), "exec"), namespace)
    except (Exception, SystemExit) as error:
        say(describe_error(error, path))
        say("Nothing can be checked until that is fixed.")
        return False

    right = 0
    for name in names:
        verdict, details = judge(name, namespace.get(name), path)
        right += verdict == RIGHT
        say(f"{name:<20}{verdict}")
        for label, text in details.items():
            lines = [line for part in text.splitlines() for line in textwrap.wrap(part, 86)]
            say(f"    {label:<10}" + ("\n" + " " * 14).join(lines))
    say(f"\n{right} of {len(names)} right in {path.name}.")
    return right == len(names)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--solutions", action="store_true", help="check solutions.py instead")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no exercise {unknown[0]!a}. Choose from {', '.join(CASES)}.")
    path = SOLUTIONS if options.solutions else BLANKS
    return 0 if check(path, options.names or list(CASES)) else 1


if __name__ == "__main__":
    sys.exit(main())
