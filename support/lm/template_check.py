"""Holds our tokens for the user's rows to those of the model's own chat template.

Template renders slots in place of texts. That misses a template which looks at the text, or which
writes a finished turn otherwise than it asks for one.
"""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import jinja2

from support.console import excerpt
from support.errors import UserError, first_line
from support.lm.templates import Template
from support.rows.records import Record, Turn

_REMEDY = "Use --template chatml or --template instruction."


def check_against_model(template: Template, records: Sequence[Record], path: Path | str) -> None:
    for record in records if template.name == "model" else ():
        if record.kind == "reply" and not isinstance(record.prompt, str):
            for reply in filter(None, (record.reply, record.rejected)):
                if problem := _difference(template, record.prompt, reply):
                    raise UserError(f"{path}, line {record.line}: {problem}. {_REMEDY}")


def _difference(template: Template, prompt: tuple[Turn, ...], reply: str) -> str:
    """The ids are compared as the text that they spell, since two differences are intended: we
    encode prompt and reply apart, and a typed control token stays text."""
    tokenizer = template.tokenizer
    chat = [{"role": t.role, "content": t.text} for t in (*prompt, Turn("assistant", reply))]
    try:
        expected = tokenizer.hf.apply_chat_template(chat, return_dict=False)
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        return f"the model's chat template refuses this row ({first_line(error)})"
    ids = template.encode_prompt(prompt) + template.encode_reply(reply) + template.closing_ids
    ours, theirs = tokenizer.decode(ids), tokenizer.decode(expected)
    if (end := tokenizer.decode(template.end_ids)) not in theirs:  # we add one where it has none
        ours = ours.replace(end, "")
    if ours == theirs:
        return ""
    alike = takewhile(lambda both: both[0] == both[1], zip(ours, theirs, strict=False))
    start = max(len(list(alike)) - 20, 0)
    return (
        f'the model\'s chat template writes "{excerpt(theirs[start:], 70)}" where training would '
        f'read "{excerpt(ours[start:], 70)}"'
    )
