"""Holds our tokens for the user's rows to those of the model's own chat template.

Template renders slots in place of texts. That misses a template which looks at the text, or which
writes a finished turn otherwise than it asks for one.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from support.console import count, excerpt, warn
from support.errors import UserError
from support.lm.rich_turns import NEEDS_TOOLS
from support.lm.templates import Template
from support.rows.records import Record, Turn, reply_turn, whole_turns

_REMEDY = "Use --template chatml or --template instruction."
_NO_PLACE = (
    "The template has no place for this row's reasoning. Write it into the reply, or use a model "
    "such as Qwen/Qwen3-0.6B. To learn the reply alone, pass --ignore-keys reasoning."
)


def check_against_model(
    template: Template, records: Sequence[Record], path: Path | str, keep_reasoning: bool = True
) -> None:
    """With `keep_reasoning`, it also refuses reasoning that has no place in the template."""
    has_place, lose_reasoning = template.rich and template.rich.reasoning_key, []
    for record in records:
        if record.kind != "reply" or isinstance(record.prompt, str):
            continue
        replies = list(filter(None, (record.reply, record.rejected)))
        try:
            kept = [_check(template, record.prompt, reply) for reply in replies]
            if not replies:
                template.encode_prompt(record.prompt)
            if not all(kept):
                lose_reasoning.append(record)
                learned = (t for t in (*record.prompt, *map(reply_turn, replies)) if not t.muted)
                if keep_reasoning and not has_place and any(turn.reasoning for turn in learned):
                    raise UserError(_NO_PLACE)
        except UserError as error:
            problem = str(error)
            raise UserError(f"{record.place(path)}: {problem[0].lower()}{problem[1:]}") from None
    if lose_reasoning:
        rows, first = count(len(lose_reasoning), "row"), lose_reasoning[0].place(path)
        what = "the reasoning of earlier turns" if has_place else "reasoning"
        warn(f"in {rows} (first: {first}) the template leaves out {what}.")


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
        start = max(len(os.path.commonprefix([ours, theirs])) - 20, 0)  # noqa: RUF071 (not paths)
        raise UserError(
            f'The model\'s chat template writes "{excerpt(theirs[start:], 70)}" where training '
            f'would read "{excerpt(ours[start:], 70)}". {remedy}'
        )
    return all(_thought(turn) in theirs for turn in turns if turn.role == "assistant")


def _thought(turn: Turn) -> str:
    inline = turn.text.rpartition("</think>")[0].rpartition("<think>")[2]
    return (turn.reasoning or inline).strip()
