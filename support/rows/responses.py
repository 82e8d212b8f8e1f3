"""Turns the items of OpenAI's Responses API into chat messages.

A call, its result and the reasoning before it are items of their own, with a type and no role.
"""

from typing import Any

from support.console import excerpt
from support.errors import RowError
from support.rows.fields import as_text

_CALL = ("name", "arguments", "call_id")
_READ = ("type", "output", "summary", "content", *_CALL)


def is_item(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value or not isinstance(value.get("type"), str):
        return False
    if value["type"] == "reasoning":
        return "summary" in value or "content" in value
    return value["type"].endswith(("_call", "_call_output")) and bool(
        {"call_id", "id"} & set(value)
    )


def is_hidden_reasoning(value: Any) -> bool:
    """It is encrypted, or was not kept."""
    return is_item(value) and value["type"] == "reasoning" and not _reasoning(value)


def _reasoning(item: dict[str, Any]) -> list[Any]:
    """The reasoning itself where it is given, or else its summary."""
    parts = item.get("content") or item.get("summary") or []
    return parts if isinstance(parts, list) else [parts]


def as_message(item: Any, name: str) -> Any:
    """Anything else stays as it is."""
    if not is_item(item):
        return item
    others = {key: value for key, value in item.items() if key not in _READ}
    if item["type"] == "reasoning":
        texts = (part.get("text") if isinstance(part, dict) else part for part in _reasoning(item))
        reasoning = "\n\n".join(as_text(text, f"{name}, text") for text in texts)
        return others | {"role": "assistant", "reasoning": reasoning}
    if item["type"] == "function_call":
        return others | {"role": "function_call", "content": {key: item.get(key) for key in _CALL}}
    if item["type"] == "function_call_output":
        about = {"call_id": item.get("call_id"), "content": item.get("output")}
        return others | {"role": "tool", "id": None} | about
    raise RowError(
        f'"{name}" is a {excerpt(item["type"], 40)}, and only calls of functions can be learned. '
        "Remove the row"
    )
