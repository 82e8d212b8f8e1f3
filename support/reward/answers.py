"""Whether a reply says what an answer says."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import regex

from support.console import count, excerpt
from support.lm.tool_turns import short_calls
from support.rows.records import Record, Turn, prompt_text, reply_turn, tidy

if TYPE_CHECKING:  # these import torch, which a reward's own process has no need of
    from support.checkpoint.run_file import RunFile
    from support.lm.constraints import Constraint

# These scripts put no spaces between words, so each character counts as one. Unlike re's, this \w
# takes in the marks that spell a vowel in Hindi.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[\p{{L}}\p{{N}}_][\w--[{_UNSPACED}]]*", regex.V1)
_LABEL = regex.compile(r"[^\n\[{]{1,60}")
_TOOL_CALL = regex.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", regex.DOTALL)


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def without_reasoning(reply: str) -> str:
    """What follows a <think> block. The template may have opened it, and it may never close."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def is_json(text: str) -> bool:
    """A list or an object."""
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def as_compared(reply: str) -> str:
    return _one_spelling(without_reasoning(reply))


def is_the_answer(reply: str, answer: Any) -> bool:
    """A JSON list or object may be written in any way that has the same values."""
    wanted = (without_reasoning(answer) or answer) if isinstance(answer, str) else as_text(answer)
    return as_compared(reply) == _one_spelling(wanted)


def is_an_answer(reply: str, record: Record) -> bool:
    """Any of a row's right answers will do."""
    return any(is_the_answer(reply, answer) for answer in record.answers)


def closed_set(records: Sequence[Record], parent: "RunFile | None") -> list[str] | None:
    """The labels that a model knows after these rows, or None if it may have other things to say.

    The share of prompts whose answer stands only once is the chance that the next one's is new
    (Good, 1953). Among labels it is close to 0. In doubt a set is open, which blocks no answer.
    """
    known = parent.labels if parent and not parent.is_base_model else []
    if known is None or any(row.kind != "reply" or not row.ends for row in records):
        return None
    turns = {(row.keys[-1], turn) for row in records for turn in _taught(row)}  # copies count once
    if any(turn.reasoning or turn.details for _, turn in turns):
        return None
    seen = Counter(turn.text for _, turn in turns)
    if known and set(map(str.strip, seen)) <= set(map(str.strip, known)):
        return known
    if len(seen) < 2 or not all(_LABEL.fullmatch(label.strip()) for label in seen):
        return None
    # A count or a price may be any other, and so may a list of labels.
    are_numbers = sum(any(map(str.isdigit, label)) for label in seen) > len(seen) / 2
    most, rare = (10, 0) if are_numbers else (1000, 0.02 * len(turns))
    parts = ({*map(str.strip, regex.split("[,;|]", label))} for label in seen)
    if any(len(each) > 1 and not each.isdisjoint(seen) for each in parts):
        return None
    once = sum(rows == 1 for rows in seen.values())
    if len(seen) > min(most, len(turns) / 5) or once > rare or _are_copied(records):
        return None
    return sorted({*seen, *known})


def _taught(row: Record) -> list[Turn]:
    """Its reply or else its answer, and the earlier replies of a conversation."""
    earlier = [] if isinstance(row.prompt, str) else row.prompt
    last = [reply_turn(row.reply or row.answer_text)] if row.has_reply or row.answer_text else []
    return [turn for turn in earlier if turn.role == "assistant" and not turn.muted] + last


def _are_copied(records: Sequence[Record]) -> bool:
    """An answer that is taken from its prompt, such as a city, may be any other. A list of the
    options is no such case, since it stands in every prompt."""
    prompts = [set(words(prompt_text(row.prompt))) for row in records]
    everywhere = set.intersection(*prompts)
    answers = (set(words(row.reply or row.answer_text)) for row in records)
    pairs = zip(answers, prompts, strict=True)
    return sum(own <= asked and not own <= everywhere for own, asked in pairs) > 0.8 * len(records)


def labels_miss(constraint: "Constraint | None", records: Sequence[Record], name: str) -> list[str]:
    """A note, if a model that is held to its labels cannot get some of the rows right."""
    if not (labels := constraint and constraint.labels):
        return []
    known = set(map(_one_spelling, labels))
    missed = [
        row.answer_text
        for row in records
        if row.answer_text and known.isdisjoint(_one_spelling(as_text(a)) for a in row.answers)
    ]
    return [
        f"{name} chooses among its {len(labels):,} labels, which lack the answer to "
        f'{count(len(missed), "row")} (first: "{excerpt(first, 60)}"). Train it on such rows, '
        "or pass --unconstrained."
        for first in missed[:1]
    ]


def _one_spelling(text: str) -> str:
    """A row has each tool call on a line of its own, and a template may put tags around it."""
    said, calls = short_calls(text)
    if calls and all(calls):
        text = "\n".join([said, *map(as_text, calls)])
    pieces = filter(None, map(str.strip, _TOOL_CALL.split(text.replace("\r\n", "\n"))))
    text = "\n".join(map(_respelled_json, pieces))
    return tidy(regex.sub(r"(?m)^\{.*", lambda line: _respelled_json(line[0]), text))


def _respelled_json(text: str) -> str:
    """Anything but a list or an object stays as it is, since the version 1.10 is not 1.1."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_float=_number, object_pairs_hook=_object)
        if isinstance(value, dict | list):
            return json.dumps(value, sort_keys=True, ensure_ascii=False, allow_nan=False)
    return text


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):  # else a reply could give several guesses
        raise ValueError("a key stands twice")
    return found
