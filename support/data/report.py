"""Shows what a data file will teach, before anything trains on it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.text import Text

from support.console import console, count, say, visible, warn
from support.lm.tokenizer import Tokenizer
from support.outputs import writing
from support.rows.records import IGNORE, Record, prompt_text

# Control codes, the no-break and zero-width spaces, and an accent stored apart from its letter.
_UNSEEN = re.compile("[\x00-\x08\x0e-\x1f\xa0\u200b\ufeff\u0300-\u036f]")
_CUTS = {
    "reply": "the reply is cut at --max-length, and gets no end token",
    "windows": "the text is split into consecutive windows, and nothing is lost",
}


def show_mask(input_ids: Sequence[int], labels: Sequence[int], tokenizer: Tokenizer) -> None:
    """Learned tokens are green and in [brackets]; a dot parts the others."""
    text = Text()
    for end, piece in tokenizer.pieces(input_ids):
        shown = visible(piece).replace("\n", "\\n").replace("\t", "\\t")
        if labels[end - 1] == IGNORE:
            text.append(shown + ("·" if console.encoding.startswith("utf") else "|"), "dim")
        else:
            text.append(f"[{shown}]", "bold green")
        text.append("\n" * piece.endswith("\n"))
    console.print(text, soft_wrap=True)


def show_lengths(lengths: Sequence[int], learned: int) -> None:
    ordered = sorted(lengths)
    shares = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}
    spread = (f"{name} {ordered[round(at * (len(ordered) - 1))]:,}" for name, at in shares.items())
    say(f"Tokens in a row: {', '.join(spread)}.")
    say(f"{count(sum(ordered), 'token')} in all; {learned:,} are learned.")


def report_cuts(cuts: Counter[str], max_length: int, noun: str = "row") -> None:
    for cut, effect in _CUTS.items():
        if cuts[cut]:
            warn(f"in {count(cuts[cut], noun)} of over {max_length:,} tokens, {effect}.")


def show_oddities(records: Sequence[Record], tokenizer: Tokenizer) -> None:
    rows = Counter((r.prompt, r.reply, r.rejected, str(r.ids)) for r in records)
    prompts = {record.key for record in records}
    say(
        f"Duplicates: {count(len(records) - len(rows), 'row')} equal to an earlier one, "
        f"{len(records) - len(prompts):,} with an earlier one's prompt."
    )

    def warn_of(lines: list[int], what: str) -> None:
        if lines:
            warn(f"in {count(len(lines), 'row')} (first on line {lines[0]}) {what}.")

    spaced = [r.line for r in records if r.kind == "reply" and r.reply != r.reply.strip()]
    warn_of(spaced, "the reply starts or ends with white space, which is learned as it stands")
    texts = [(r.line, prompt_text(r.prompt) + r.reply) for r in records]
    if unseen := [(line, found[0]) for line, text in texts if (found := _UNSEEN.search(text))]:
        what = f"a character that is hard to see, such as U+{ord(unseen[0][1]):04X}"
        warn_of([line for line, _ in unseen], f"{what}, changes the tokens. It is kept")
    typed = [line for line, text in texts if any(name in text for name in tokenizer.controls)]
    warn_of(typed, "a control token is typed out. It stays ordinary text")


def export(
    examples: Iterable[tuple[Sequence[int], Sequence[int]]], path: Path, overwrite: bool
) -> None:
    with writing([path], overwrite) as [draft], draft.open("w", encoding="utf-8") as file:
        for input_ids, labels in examples:
            file.write(json.dumps({"input_ids": list(input_ids), "labels": list(labels)}) + "\n")
    say(f"Wrote the examples, unshifted, to {path}.")
