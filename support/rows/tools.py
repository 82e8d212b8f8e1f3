"""Reads tool definitions, calls and results into the one form that chat templates take."""

import json
from typing import Any

from support.console import excerpt
from support.errors import RowError
from support.rows.fields import as_json, as_text, is_blank
from support.rows.files import Row, with_plain_keys
from support.rows.json_rows import parsed
from support.rows.meanings import Leftovers
from support.rows.names import TOOLS, spellings
from support.rows.records import Prompt, Turn

CALL_ID = spellings("id tool_call_id tool_use_id call_id")
_ARGUMENTS = spellings("arguments args input parameters")
_WRAPPERS = spellings("tools function_declarations tool_spec")
_PART_TYPES = ("text", "image", "image_url", "document", "input_text", "input_image", "input_file")
_ITEM_CALL = ("name", "arguments", "call_id")
_ITEM_KEYS = ("type", "output", "summary", "content", *_ITEM_CALL)


def _items(value: Any, name: str) -> list[Row]:
    """One object or a list of them, any of which may be JSON in a string."""
    value = parsed(value) if isinstance(value, str) else value
    items = value if isinstance(value, list) else [value]
    items = [parsed(item) if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) for item in items):
        other = f". If it means something else, pass --ignore-keys {name}" * (name in TOOLS)
        raise RowError(f'"{name}" is not JSON that describes tools or tool calls. Mend it{other}')
    return items


def tool_definitions(value: Any, name: str) -> tuple[Turn, ...]:
    """A turn that holds them, or nothing if there are none."""
    found = [] if is_blank(value) else _definitions(value, name)
    return (Turn("tools", as_json(found, name)),) if found else ()


def _definitions(value: Any, name: str) -> list[Row]:
    found = []
    for item in _items(value, name):
        fields = with_plain_keys(item)
        if inner := [fields[key] for key in _WRAPPERS if isinstance(fields.get(key), list | dict)]:
            found += _definitions(inner[0], name)
        elif isinstance(fields.get("function"), dict):
            found.append(item)
        elif "name" in fields:
            function = {key: each for key, each in item.items() if key != "type"}
            if schema := function.pop("input_schema", None) or function.pop("inputSchema", None):
                is_wrapped = isinstance(schema, dict) and list(schema) == ["json"]  # by Bedrock
                function["parameters"] = schema["json"] if is_wrapped else schema
            found.append({"type": "function", "function": function})
        elif name in spellings("tools functions"):  # a tool_config may hold settings alone
            raise RowError(f'"{name}" has a tool with no "name". Add one')
    return found


def tool_calls(value: Any, name: str, rest: Leftovers, within: str) -> list[Row]:
    calls = []
    for item in _items(value, name):
        fields = rest.fields_of(item, within)
        if isinstance(fields.get("function"), dict):
            fields |= with_plain_keys(fields.pop("function"))
        if is_blank(fields.get("name")):
            raise RowError(f'"{name}" has a tool call with no "name". Add one')
        key = next((key for key in _ARGUMENTS if not is_blank(fields.get(key))), "")
        arguments = fields.get(key, {})
        arguments = parsed(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise RowError(f'"{name}" has a tool call whose "{key}" is no JSON object. Make it one')
        ids = [fields[key] for key in CALL_ID if fields.get(key)]
        call: Row = {"id": ids[-1]} if ids else {}
        function = {"name": as_text(fields["name"], f"{name}, name"), "arguments": arguments}
        calls.append(call | {"type": "function", "function": function})
        if not all(rest.switches(fields, ("type", "name", *CALL_ID, *_ARGUMENTS), within).values()):
            raise RowError(f'"{name}" has a tool call that is switched off. Mark its whole turn')
    return calls


def tool_names(prompt: Prompt) -> set[str]:
    turns = () if isinstance(prompt, str) else prompt
    tools = (tool for turn in turns if turn.role == "tools" for tool in json.loads(turn.text))
    return {str(tool["function"].get("name")) for tool in tools}


def calls_in(said: str | list[str], names: set[str]) -> list[Row]:
    """The calls that a reply writes as JSON, if it is nothing else. `names` are the row's tools."""
    rest = Leftovers()
    try:
        calls = tool_calls(said, "", rest, "")
    except RowError:
        return []
    functions = (call["function"] for call in calls)
    are_calls = all(each["name"] in names or each["arguments"] for each in functions)
    return calls if names and are_calls and not rest.unused else []


def result_text(value: Any, name: str) -> str:
    """What a tool returned: text, parts of text, or any JSON."""
    if isinstance(value, list) and value and all(map(_is_part, value)):
        return "".join(result_text(_content(part, name), name) for part in value)
    if isinstance(value, list | dict):
        return as_json(value, name)
    return "" if is_blank(value) else as_text(value, name)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return value.get("type") in _PART_TYPES or list(value) in (["text"], ["json"], ["image"])


def _content(part: Row, name: str) -> Any:
    for key in ("text", "json", "value", "content"):
        if key in part:
            return part[key]
    raise RowError(f'"{name}" has a part that is not text. Remove the row')


def is_item(value: Any) -> bool:
    """In OpenAI's Responses, a call, its result and its reasoning each have a type and no role."""
    if not isinstance(value, dict) or "role" in value or not isinstance(value.get("type"), str):
        return False
    if value["type"] == "reasoning":
        return "summary" in value or "content" in value
    has_id = "call_id" in value or "id" in value
    return has_id and value["type"].endswith(("_call", "_call_output"))


def as_messages(item: Row, name: str) -> list[Row]:
    """An item as a chat message, unless it is reasoning that is encrypted or was not kept."""
    others = {key: value for key, value in item.items() if key not in _ITEM_KEYS}
    if item["type"] == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        parts = parts if isinstance(parts, list) else [parts]
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        reasoning = "\n\n".join(as_text(text, f"{name}, text") for text in texts)
        return [others | {"role": "assistant", "reasoning": reasoning}] if parts else []
    if item["type"] == "function_call":
        call = {key: item.get(key) for key in _ITEM_CALL}
        return [others | {"role": "function_call", "content": call}]
    if item["type"] == "function_call_output":
        about = {"call_id": item.get("call_id"), "content": item.get("output")}
        return [others | {"role": "tool", "id": None} | about]
    raise RowError(
        f'"{name}" is a {excerpt(item["type"], 40)}, and only calls of functions can be learned. '
        "Remove the row"
    )
