"""Several rewards as one setting, which reads "exact-match=1 + ./mine.py:brief=0.2"."""

import re
from collections.abc import Callable, Iterable
from os.path import isdir

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TERM = rf"(.+?)=({_NUMBER})(?: \+ |$)"


def with_weight(text: str) -> tuple[str, float]:
    """One --reward of several: NAME, or NAME=WEIGHT. A folder's own name may end that way."""
    found = None if isdir(text) else re.fullmatch(rf"(.+)=({_NUMBER})", text)  # noqa: PTH112
    return (found[1], float(found[2])) if found else (text, 1.0)


def as_sum(terms: Iterable[tuple[str, float]]) -> str:
    return " + ".join(f"{name}={weight:.12g}" for name, weight in terms)


def terms_of(text: str) -> list[tuple[str, float]]:
    """Each name and its weight. A text that is no sum is one name."""
    terms = [(name, float(weight)) for name, weight in re.findall(_TERM, text)]
    return terms if len(terms) > 1 and not re.sub(_TERM, "", text) else [(text, 1.0)]


def names_in(text: str | None) -> list[str]:
    return [name for name, _ in terms_of(text)] if text else []


def with_paths(text: str, convert: Callable[[str], str]) -> str:
    """Converts a single reward, or those of a sum that are paths. There each has a slash."""
    if len(terms := terms_of(text)) == 1:
        return convert(text)
    return as_sum((convert(name) if re.search(r"[/\\]", name) else name, w) for name, w in terms)
