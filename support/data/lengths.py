"""How long rows and replies may be. By default the data and the model's context decide."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from support.console import count, warn
from support.lm.templates import Template
from support.rows.records import (
    Prompt,
    Record,
    Turn,
    ask,
    reply_turn,
    up_to_question,
    with_system,
    worked_turns,
)

_MARKERS = 32  # tokens at most, around one turn


def reply_limit(
    records: Sequence[Record], template: Template, with_calls: bool = False
) -> int | None:
    """Tokens for the longest answer, with room to spare. None if the rows have no answers."""
    answered = [
        replace(r, rejected=None) if _rejected_was_cut_off(r, template) else r
        for r in records
        if r.kind != "text" and (r.reply or r.ids)
    ]
    if not answered:
        return None
    longest = _reply_length(max(answered, key=_reply_bytes), template)
    for record in answered:  # digits, or another script, take more tokens for their bytes
        if _reply_bytes(record) > longest and _rough_length(record, template) > longest:
            longest = max(longest, _reply_length(record, template))
        if with_calls and worked_turns(record.prompt):  # an episode holds these too
            prompts = record.prompt, up_to_question(record.prompt)
            whole, asked = (len(template.encode_prompt(prompt)) for prompt in prompts)
            longest = max(longest, whole - asked + _reply_length(record, template))
    return longest + max(longest // 4, 24)


def _rejected_was_cut_off(record: Record, template: Template) -> bool:
    """Such a side of a saved pair is as long as an earlier limit, and tells nothing of answers."""
    if record.rejected is None or not record.ids:
        return False
    return not record.columns.get("rejected_stops", template.has_stopped(record.ids[1]))


def fit_rows(
    records: Sequence[Record],
    template: Template,
    max_length: int,
    may_cut_replies: bool,
    noun: str = "row",
    system: str | None = None,  # that will be put before each prompt
) -> list[Record]:
    """No row loses its system prompt or its question. One that is too long loses its oldest turns,
    and if that is not enough, it is left out. Where the user has set the limit, a row whose prompt
    fits stays, and its reply is cut later. Plain text is split into windows later."""
    frame = len(template.encode_prompt(with_system(ask("?"), system))) + len(template.closing_ids)
    kept, shortened, left_out = [], [], []
    for record in records:
        if record.kind == "text" or frame + _most_tokens(record) <= max_length:
            kept.append(record)
            continue
        room = max_length - _reply_length(record, template)
        if record.kind == "tokens":
            prompt, length = record.prompt, record.first_learned
        else:
            prompt = newest_turns(record.prompt, template, room, system)
            length = len(template.encode_prompt(with_system(prompt, system)))
        if length > (max_length - 1 if may_cut_replies else room):
            left_out.append(record)
        elif prompt == record.prompt:
            kept.append(record)
        else:
            shortened.append(record)
            whole = record.whole_prompt or record.prompt
            kept.append(replace(record, prompt=prompt, whole_prompt=whole))

    limit = (
        f"--max-length {max_length}" if may_cut_replies else f"the model's {max_length:,} tokens"
    )
    if shortened:
        warn(f"to fit {limit}, {_some(shortened, noun)} lost the oldest turns.")
    if left_out:
        warn(f"left out {_some(left_out, noun)} that cannot fit {limit}.")
    return kept


def _some(records: list[Record], noun: str) -> str:
    return f"{count(len(records), noun)} (first: {records[0].place('the data')})"


def newest_turns(
    prompt: Prompt, template: Template, room: int, system: str | None = None
) -> Prompt:
    """From the earliest question on that leaves it `room` tokens at most, or else from the last."""
    if isinstance(prompt, str):
        return prompt
    questions = [place for place, turn in enumerate(prompt) if turn.role == "user"]

    def starting_at(place: int) -> tuple[Turn, ...]:
        return prompt[: questions[0]] + prompt[place:]

    def fits(place: int) -> bool:
        return len(template.encode_prompt(with_system(starting_at(place), system))) <= room

    return (
        starting_at(questions[bisect_left(questions[:-1], True, key=fits)]) if questions else prompt
    )


def _reply_length(record: Record, template: Template) -> int:
    """Of a pair, its longer side. A prompt alone needs room for one token."""
    if record.kind == "tokens" and record.ids:
        return len(record.ids[0]) - record.first_learned
    sides = filter(None, (record.reply, record.rejected))
    lengths = (len(template.encode_reply(side, record.prompt, record.ends)) for side in sides)
    return max(lengths, default=1)


def _rough_length(record: Record, template: Template) -> int:
    """Quicker than _reply_length, since a plain reply needs no template."""
    if record.ids or record.rejected or type(record.reply) is not str:
        return _reply_bytes(record)
    return len(template.tokenizer.encode(record.reply)) + len(template.end_ids)


def _reply_bytes(record: Record) -> int:
    if record.kind == "tokens" and record.ids:
        return len(record.ids[0])
    if record.rejected is None and type(record.reply) is str:
        return len(record.reply.encode()) + _MARKERS
    return max(_bytes(reply_turn(side)) for side in (record.reply, record.rejected or ""))


def _most_tokens(record: Record) -> int:
    """A quick upper bound, since a token is a byte at least. Most rows need no closer look."""
    prompt = (Turn("user", record.prompt),) if isinstance(record.prompt, str) else record.prompt
    return sum(map(_bytes, prompt)) + _reply_bytes(record)


def _bytes(turn: Turn) -> int:
    """With allowances for a turn's markers, and for what a template writes around tools."""
    size = len((turn.text + turn.reasoning + turn.details).encode()) + _MARKERS
    return 8 * size + 1000 if turn.uses_tools else size
