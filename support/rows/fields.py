"""Reads one field of a row as text, as turns or as token ids, or says what is wrong with it."""

import re
from typing import Any

from support.console import excerpt
from support.errors import RowError
from support.rows.files import Row
from support.rows.records import IGNORE, Turn

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def as_text(value: Any, name: str) -> str:
    if is_blank(value):
        state = "missing or null" if value is None else "empty"
        raise RowError(f'"{name}" is {state}. Fill it in')
    if isinstance(value, int):
        return str(value).lower()  # true and false as JSON spells them
    if not isinstance(value, str):
        shape = "a list" if isinstance(value, list) else "an object"
        raise RowError(f'"{name}" is {shape}, not text. Make it one string')
    if half := _SURROGATE.search(value):
        raise RowError(f'"{name}" holds half of a character ({half[0]!a}). Retype it')
    return value


def as_reply(value: Any, name: str) -> str:
    """Text without a typed end marker at its close: the template adds the real end token."""
    text = as_text(value, name)
    for marker in ("<|endoftext|>", "<|im_end|>"):
        if text.rstrip().endswith(marker):
            return as_text(text.rstrip().removesuffix(marker), name)
    return text


def as_turns(value: Any, name: str) -> tuple[Turn, ...]:
    """Turns from a list of messages, from one message, or from {"messages": [...]}."""
    if isinstance(value, dict):
        refuse_tools(value)
        value = value.get("messages", [value]) if value else value
    if not isinstance(value, list) or not value:
        raise RowError(f'"{name}" is not a list of turns. Give each a "role" and a "content"')
    turns = (_as_turn(item, f"{name}, turn {number}") for number, item in enumerate(value, 1))
    return tuple(turn for turn in turns if turn)


def _as_turn(item: Any, name: str) -> Turn | None:
    if not isinstance(item, dict):
        raise RowError(f'"{name}" is not an object. Give it a "role" and a "content"')
    speaker = as_text(item.get("role", item.get("from")), f"{name}, role").strip().lower()
    if speaker in _TOOL_ROLES or item.get("tool_calls") or item.get("function_call"):
        raise RowError(f'"{name}" is a tool call, with no text reply to learn. Rewrite it as text')
    if speaker not in _ROLES:
        raise RowError(
            f'"{name}" has the unknown speaker "{excerpt(speaker, 40)}". '
            "Use system, user or assistant"
        )
    content = item.get("content", item.get("value", item.get("text")))
    if isinstance(content, list) and content:  # OpenAI's list of parts
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise RowError(f'"{name}" has a part that is not text. Remove that part')
        content = "".join(part["text"] for part in content)
    if _ROLES[speaker] == "system" and is_blank(content):
        return None
    muted = item.get("weight") in (0, "0.0")
    return Turn(_ROLES[speaker], as_text(content, f"{name}, content"), muted)


def refuse_tools(row: Row) -> None:
    for name in ("tools", "functions"):
        if not is_blank(row.get(name)) and row[name] != "[]":
            raise RowError(
                f'"{name}" defines tool calls, which have no text to learn. Rewrite them as text'
            )


def is_transcript(value: Any) -> bool:
    return (
        isinstance(value, str) and value.lstrip().startswith("Human:") and "\nAssistant:" in value
    )


def transcript_turns(text: str) -> tuple[Turn, ...]:
    """The turns of a 'Human: ... Assistant: ...' transcript that ends with a bare 'Assistant:'."""
    gap = "\n\n" if text.rstrip().endswith("\n\nAssistant:") else "\n\n?"
    parts = re.split(rf"(?:^\s*|{gap})(Human|Assistant): ?", text)[1:-2]
    return tuple(
        Turn(_ROLES[who.lower()], said) for who, said in zip(parts[::2], parts[1::2], strict=True)
    )


def as_ids(value: Any, name: str, ignore_allowed: bool = False) -> list[int]:
    if not isinstance(value, list) or not all(
        type(item) is int and (item >= 0 or (ignore_allowed and item == IGNORE)) for item in value
    ):
        raise RowError(f'"{name}" is not a list of token ids. Export the file again')
    return value
