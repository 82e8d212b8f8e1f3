"""Figures that are read off a reply's words."""

import json
import unicodedata
from typing import Any

import regex

from support.rows.records import tidy

# The habit that preference_data.jsonl prefers: the last sentence gives an example.
ENDS_WITH_EXAMPLE = r"For example,(?!.*[.!?]\s+[A-Z])"

# These scripts put no spaces between words, so each character counts as one. Unlike re's, this \w
# takes in the marks that spell a vowel in Hindi.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[\p{{L}}\p{{N}}_][\w--[{_UNSPACED}]]*", regex.V1)
_TOOL_CALL = regex.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", regex.DOTALL)


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def same_text(reply: str, answer: str) -> bool:
    return tidy(reply.replace("\r\n", "\n")) == tidy(answer.replace("\r\n", "\n"))


def without_reasoning(reply: str) -> str:
    """What follows a <think> block. The template may have opened it, and it may never close."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def without_call_tags(reply: str) -> str:
    """A row has each tool call on a line of its own, and a chat template may put tags around it."""
    return "\n".join(filter(None, map(str.strip, _TOOL_CALL.split(reply))))


def as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def is_the_answer(reply: str, answer: Any) -> bool:
    """A list or an object may be written as any JSON with the same values."""
    reply = without_call_tags(without_reasoning(reply))
    if isinstance(answer, str):
        return same_text(reply, without_call_tags(without_reasoning(answer) or answer))
    try:
        return json.dumps(json.loads(reply), sort_keys=True) == json.dumps(answer, sort_keys=True)
    except (ValueError, RecursionError):
        return False


def rouge_l(reply: str, reference: str) -> float:
    """F1 of the longest sequence of words that both have in the same order, gaps allowed."""
    ours, theirs = words(reply), words(reference)
    longest = [0] * (len(theirs) + 1)  # longest[j]: against the first j words of the reference
    for word in ours:
        before = longest.copy()
        for j, other in enumerate(theirs):
            longest[j + 1] = before[j] + 1 if word == other else max(before[j + 1], longest[j])
    return 2 * longest[-1] / max(len(ours) + len(theirs), 1)


def repetition(reply: str, size: int = 3) -> float:
    """The share of a reply's runs of that many words that stood in it before."""
    said = words(reply)
    runs = list(zip(*(said[start:] for start in range(size)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def loops(reply: str) -> bool:
    """Whether a run of four words stands in it twice."""
    return repetition(reply, size=4) > 0
