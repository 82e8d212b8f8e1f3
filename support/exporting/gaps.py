"""Finds the fixed text that a chat template writes between any two parts of a conversation.

The parts are "start", "system", "tool" (a definition), "user", "reply", "thought", "remark" (text
before a call), a call's "name" and "arguments", its "result", and "end".
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jinja2

Gaps = dict[tuple[str, str], str]
Render = Callable[..., str]  # of messages, and apply_chat_template's keywords

_MARK = "\ue000"
_CALL = "name arguments"
# The conversations that show each feature. A template has a feature if it can write them all.
_FEATURES = (
    ["user"],
    ["system user"],
    ["user reply user"],
    ["reply user"],
    ["system reply user"],
    [
        f"tool tool user {_CALL} {_CALL} result result {_CALL} result",
        f"system tool user remark {_CALL} result remark {_CALL} result reply user",
        f"tool user {_CALL} user {_CALL} result user",
    ],
    ["tool reply user"],
    [f"tool user thought {_CALL} result thought remark {_CALL} result"],
)


def find_gaps(render: Render) -> Gaps:
    """A feature is left out if the text between two parts depends on more than those two."""
    gaps: Gaps = {}
    for conversations in _FEATURES:
        try:
            found = [gap for each in conversations for gap in _gaps_in(render, each.split())]
        except (jinja2.TemplateError, ValueError, TypeError):
            continue
        merged = dict(found) | gaps
        if all(merged[parts] == text and _MARK not in text for parts, text in found):
            gaps = merged
    return gaps


def _gaps_in(render: Render, parts: Sequence[str]) -> list[tuple[tuple[str, str], str]]:
    """Raises ValueError if the template leaves a part out, moves it or rewrites it."""
    values = [_stand_in(part, f"{_MARK}{number}{_MARK}") for number, part in enumerate(parts)]
    tools = [value for part, value in zip(parts, values, strict=True) if part == "tool"]
    rest, texts = render(_messages(parts, values), tools=tools or None), []
    for value in values:
        written = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        before, rest = rest.split(written)
        texts.append(before)
    neighbours = zip(["start", *parts], [*parts, "end"], strict=True)
    return list(zip(neighbours, [*texts, rest], strict=True))


def _stand_in(part: str, mark: str) -> Any:
    if part == "tool":
        schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
        function = {"name": mark, "description": "a", "parameters": schema}
        return {"type": "function", "function": function}
    return {"a": mark, "b": 1} if part == "arguments" else mark


def _messages(parts: Sequence[str], values: Sequence[Any]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for part, value in zip(parts, values, strict=True):
        if part in ("system", "user", "result"):
            messages.append({"role": "tool" if part == "result" else part, "content": value})
        elif part != "tool":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            if part == "name":
                call = {"type": "function", "function": {"name": value}}
                messages[-1].setdefault("tool_calls", []).append(call)
            elif part == "arguments":
                messages[-1]["tool_calls"][-1]["function"]["arguments"] = value
            else:
                messages[-1]["reasoning_content" if part == "thought" else "content"] = value
    return messages
