"""Tool calls as text: our short form for templates that have none, and reading a model's calls.

In the short form every turn is an ordinary one, so any template can write it:

    system      Tools:
                add: Adds two numbers.
                  a (integer): The first.
                  b (integer): The second.
    assistant   <call>add {"a": 2, "b": 3}
    user        <result>5

A result stands on one line, so it cannot start a turn even where turns are marked by plain text.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from support.rows.records import Turn

CALL, RESULT = "<call>", "<result>"
ERROR = "Error: "  # how the result of a failed call starts

Call = dict[str, Any] | None  # its "name" and "arguments", or None if it cannot be read

_LINE_BREAK = re.compile("[\n-\r\x1c-\x1e\x85\u2028\u2029]")


def in_short_form(turns: Sequence[Turn]) -> list[Turn]:
    """The definitions join the system prompt, and the results of one turn's calls make one turn."""
    tools = [tool for turn in turns if turn.role == "tools" for tool in json.loads(turn.text)]
    plain: list[Turn] = []
    for role, run in groupby((t for t in turns if t.role != "tools"), key=lambda turn: turn.role):
        if role == "tool":
            plain.append(Turn("user", "\n".join(map(as_short_text, run))))
        else:
            plain += [turn._replace(text=as_short_text(turn), details="") for turn in run]
    if tools:
        system = [plain.pop(0).text, ""] if plain and plain[0].role == "system" else []
        lines = (line for tool in tools for line in _described(tool["function"]))
        plain.insert(0, Turn("system", "\n".join([*system, "Tools:", *lines])))
    return plain


def as_short_text(turn: Turn) -> str:
    if turn.role == "tool":
        return RESULT + _LINE_BREAK.sub(lambda found: ascii(found[0])[1:-1], turn.text)
    calls = (call["function"] for call in turn.message().get("tool_calls", ()))
    lines = [f"{CALL}{call['name']} {_as_json(call['arguments'])}" for call in calls]
    return "\n".join(filter(None, [turn.text, *lines]))


def _described(tool: dict[str, Any]) -> Iterator[str]:
    yield f"{tool.get('name')}: {tool.get('description', '')}".rstrip()
    schema = tool.get("parameters") or {}
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not (isinstance(properties, dict) and all(type(p) is dict for p in properties.values())):
        yield from [f"  {_as_json(schema)}"] * bool(schema)
        return
    for name, about in properties.items():
        rest = {key: value for key, value in about.items() if key not in ("type", "description")}
        facts = [about.get("type"), name not in (schema.get("required") or ()) and "optional"]
        kind = ", ".join(map(str, filter(None, [*facts, rest and _as_json(rest)])))
        yield f"  {name} ({kind}): {about.get('description', '')}".rstrip()


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def short_calls(text: str) -> tuple[str, list[Call]]:
    """What a turn says, and the calls on its last lines."""
    lines = text.strip().split("\n")
    calls: list[Call] = []
    for line in takewhile(lambda line: line.startswith(CALL), reversed(lines)):
        name, _, arguments = line.removeprefix(CALL).strip().partition(" ")
        calls.insert(0, as_call({"name": name, "arguments": _parsed(arguments or "{}")}))
    return "\n".join(lines[: len(lines) - len(calls)]), calls


def json_calls(text: str) -> tuple[str, list[Call]]:
    """The same for calls in <tool_call> tags, as Qwen has them, or for Llama's bare JSON."""
    thought, end, rest = text.rpartition("</think>")
    said, *tagged = rest.split("<tool_call>")
    calls = [as_call(_parsed(each.partition("</tool_call>")[0])) for each in tagged]
    bare = as_call(_parsed(said.strip().removeprefix("<|python_tag|>")))
    if not calls and (bare or said.startswith("<|python_tag|>")):
        said, calls = "", [bare]
    return (thought + end + said).strip(), calls


def as_call(value: Any) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        _as_json(value).encode()  # JSON can spell half a character, which no tokenizer takes
        return value
    return None


def calling_turn(said: str, calls: Sequence[Call]) -> Turn:
    details = {"tool_calls": [{"type": "function", "function": call} for call in calls]}
    return Turn("assistant", said, details=_as_json(details))


def call_counts(turns: Sequence[Turn]) -> dict[str, int]:
    results = [turn.text for turn in turns if turn.role == "tool"]
    return {"calls": len(results), "failed_calls": sum(r.startswith(ERROR) for r in results)}
