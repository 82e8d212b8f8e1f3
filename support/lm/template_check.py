"""Holds our tokens for the user's rows to those of the model's own chat template.

Template renders slots in place of texts. That misses a template which looks at the text, or which
writes a finished turn otherwise than it asks for one.
"""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from support.console import count, excerpt, warn
from support.errors import UserError
from support.lm.rich_turns import NEEDS_TOOLS
from support.lm.templates import Template
from support.rows.records import Record, Turn, reply_turn, whole_turns

_REMEDY = "Use --template chatml or --template instruction."


def check_against_model(
    template: Template, records: Sequence[Record], path: Path | str, keep_reasoning: bool = True
) -> None:
    """With `keep_reasoning`, it also refuses reasoning that has no place in the template."""
    lose_reasoning = []
    for record in records:
        if record.kind == "reply" and not isinstance(record.prompt, str):
            try:
                replies = list(filter(None, (record.reply, record.rejected)))
                kept = [_check(template, record.prompt, reply) for reply in replies]
                if not kept:
                    template.encode_prompt(record.prompt)
                if keep_reasoning and not all(kept):
                    _refuse_reasoning(template, (*record.prompt, *map(reply_turn, replies)))
            except UserError as error:
                problem = str(error)
                place = record.place(path)
                raise UserError(f"{place}: {problem[0].lower()}{problem[1:]}") from None
            lose_reasoning += [record] * (not all(kept))
    if lose_reasoning:
        rows, first = count(len(lose_reasoning), "row"), lose_reasoning[0].place(path)
        what = "the reasoning of earlier turns" if _takes_reasoning(template) else "reasoning"
        warn(f"in {rows} (first: {first}) the template leaves out {what}.")


def _takes_reasoning(template: Template) -> bool:
    return bool(template.rich and template.rich.reasoning_key)


def _refuse_reasoning(template: Template, turns: Sequence[Turn]) -> None:
    if any(turn.reasoning and not turn.muted for turn in turns) and not _takes_reasoning(template):
        raise UserError(
            "The template has no place for this row's reasoning. Write it into the reply, or use a "
            "model such as Qwen/Qwen3-0.6B. To learn the reply alone, pass --ignore-keys reasoning."
        )


def _check(template: Template, prompt: tuple[Turn, ...], reply: str) -> bool:
    """Returns whether all of the row's reasoning is kept.

    The ids are compared as the text that they spell, since two differences are intended: we
    encode prompt and reply apart, and a typed control token stays text.
    """
    turns, tokenizer = template.writable((*prompt, reply_turn(reply))), template.tokenizer
    if not template.rich:
        return not any(turn.reasoning for turn in turns)
    ids = template.encode_prompt(prompt) + template.encode_reply(reply, prompt)
    chat, tools = template.rich.chat(whole_turns(turns))
    remedy = NEEDS_TOOLS if any(turn.uses_tools for turn in turns) else _REMEDY
    written = tokenizer.render_chat(chat, tools, remedy=remedy)
    expected = tokenizer.hf.encode(written, add_special_tokens=False)
    ours, theirs = tokenizer.decode(ids + template.closing_ids), tokenizer.decode(expected)
    if (end := tokenizer.decode(template.end_ids)) not in theirs:  # we add one where it has none
        ours = ours.replace(end, "")
    if ours != theirs:
        alike = takewhile(lambda both: both[0] == both[1], zip(ours, theirs, strict=False))
        start = max(len(list(alike)) - 20, 0)
        raise UserError(
            f'The model\'s chat template writes "{excerpt(theirs[start:], 70)}" where training '
            f'would read "{excerpt(ours[start:], 70)}". {remedy}'
        )
    return all(_thought(turn) in theirs for turn in turns if turn.role == "assistant")


def _thought(turn: Turn) -> str:
    inline = turn.text.rpartition("</think>")[0].rpartition("<think>")[2]
    return (turn.reasoning or inline).strip()
