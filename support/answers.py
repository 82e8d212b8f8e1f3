"""The file of answers that generate.py writes: each row's own fields, and its reply.

"stops" is false where the reply was cut off, and "confidence" is the reply's probability. They and
"reply" are null where the prompt is too long.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from support.console import count, say, warn
from support.errors import UserError
from support.outputs import behind_link, check_outputs, deliver

_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".gz")
# JSON allows these in a string, but some readers end a line at them, and a terminal obeys others.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


class Answer(NamedTuple):
    stops: bool | None = None
    confidence: float | None = None
    reply: str | None = None


def check_answers_path(
    path: Path, overwrite: bool, sources: Sequence[Path | None], model: str
) -> None:
    """`sources` are the files and folders that the command reads."""
    if (path.exists() and not path.is_file()) or path.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"--output is {path}, but it gets JSON Lines. Name a .jsonl file.")
    check_outputs([path], overwrite, sources, [model], "--output")


def write_answers(
    path: Path,
    rows: Sequence[Mapping[str, Any]],
    batches_from: Callable[[int], Iterable[Sequence[Answer]]],  # the row at which to start
    job: str,
    overwrite: bool,
) -> None:
    """Each batch is added to a draft, and an earlier draft is continued. `job` is a fingerprint of
    all that decides the answers, so that no other work is mixed in."""
    target, kept_as = behind_link(path), _new_names(rows)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.{job}.partial")
    with draft.open("ab+") as file:
        file.seek(0)
        written = file.read()
        file.truncate(written.rfind(b"\n") + 1)  # a kill may have left half a line
    if done := written.count(b"\n"):
        say(f"Going on after the {count(done, 'answer')} in {draft}.")
    left = ({kept_as.get(key, key): value for key, value in row.items()} for row in rows[done:])
    try:
        for batch in batches_from(done):
            with draft.open("ab") as file:
                file.write(b"".join(_line(next(left) | answer._asdict()) for answer in batch))
    except BaseException:
        if draft.stat().st_size:
            say(f"\nThe answers so far are in {draft}. Run this again to go on.")
        else:
            draft.unlink()
        raise
    deliver({target: draft}, overwrite)
    say(f"Saved {count(len(rows), 'answer')} in {path}.")


def _new_names(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """For those of the rows' own keys that an answer needs."""
    kept_as = {}
    for key in Answer._fields:
        name = key
        while any(name in row for row in rows):
            name = kept_as[key] = f"original_{name}"
        if name != key:
            warn(f'the rows have a "{key}" of their own, which is kept as "{name}".')
    return kept_as


def _line(row: dict[str, Any]) -> bytes:
    text = json.dumps(row, ensure_ascii=False, default=str).translate(_ESCAPES)
    return text.encode(errors="backslashreplace") + b"\n"
