"""Reads a conversation into turns, in any tool's spelling."""

import re
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from support.console import excerpt
from support.errors import RowError
from support.rows import tools
from support.rows.fields import as_json, as_text, is_blank, is_plain_text
from support.rows.files import Row, with_plain_keys
from support.rows.json_rows import parsed
from support.rows.meanings import Leftovers
from support.rows.names import REASONING, SPEAKER, TOOLS, plain_key, spellings
from support.rows.records import Record, Turn
from support.rows.tools import CALL_ID, is_item, result_text, tool_calls

_CALLS = spellings("tool_calls tool_call function_call function_calls tool_use")
_RESULTS = spellings("tool_result tool_response function_response")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "chatbot", "bot", "ai"), "assistant"),
    **dict.fromkeys(("model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", *_RESULTS), "tool"),
    **dict.fromkeys(_CALLS, "call"),
}
_CONTENT = ("content", "value", "text", "parts", "message")
_TEXT = ("text", "value", "content")
_TEXT_TYPES = ("", "text", "input_text", "output_text")
_JSON_TURNS = re.compile(
    r"""\s*\[?\s*\{\s*(["'])((role|content|from|value)\1\s*:|type\1\s*:\s*\1message\1)"""
)
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


@dataclass(slots=True)
class _Message:
    role: str
    name: str  # where it stands, for an error
    muted: bool = False
    pieces: list[tuple[str, bool]] = field(default_factory=list)  # text, and whether it is muted
    reasoning: list[str] = field(default_factory=list)
    details: Row = field(default_factory=dict)
    continues: bool = False


def looks_like_turns(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(is_item(item) or _has_speaker(item) for item in items)


def _has_speaker(item: Any) -> bool:
    fields = item.items() if isinstance(item, dict) and len(item) > 1 else ()
    return any(plain_key(k) in SPEAKER and plain_key(str(v)[:40]) in _ROLES for k, v in fields)


def unpacked(value: Any, name: str) -> Any:
    """Turns that were saved as a string, as turns again. Any other value stays as it is."""
    if not (isinstance(value, str) and (start := _JSON_TURNS.match(value))):
        return value
    if looks_like_turns(turns := parsed(value)):  # but an object that only has a role is text
        first = turns[0] if isinstance(turns, list) else turns
        return turns if {*_CONTENT, *_CALLS} & set(map(plain_key, first)) else value
    if turns is None and re.search(r"""["'](assistant|user|gpt|human)["']""", value):
        notation = "Python's notation" if start[1] == "'" else "broken JSON"
        raise RowError(f'"{name}" is a string that holds turns in {notation}. Write them as JSON')
    return value


def as_turns(value: Any, name: str, rest: Leftovers | None = None) -> tuple[Turn, ...]:
    """Turns from a list of messages, from one message, or from {"messages": [...]}."""
    rest, value, within = rest or Leftovers(), unpacked(value, name), f"{name}."
    offered: tuple[Turn, ...] = ()
    if isinstance(value, dict) and value:
        fields = rest.fields_of(value, within)
        value = fields.get("messages", [value])
        if "messages" in fields:
            offered = sum((tools.tool_definitions(fields.get(key), key) for key in TOOLS), ())
            if not all(rest.switches(fields, ("messages", *TOOLS), within).values()):
                raise RowError(f'"{name}" is switched off as a whole. Remove the row')
    if isinstance(value, list) and value and all(isinstance(each, list) for each in value):
        if len(value) > 1 and all(map(looks_like_turns, value)):  # BFCL's rounds
            raise RowError(f'"{name}" holds several lists of turns. Join them, with their replies')
        value = value[0] if looks_like_turns(value[0]) else value
    if not isinstance(value, list) or not value:
        raise RowError(f'"{name}" is not a list of turns. Give each a "role" and a "content"')
    if all(plain := list(map(_plain_turn, value))) and not rest.ignored:
        return offered + tuple(filter(None, plain))

    messages: list[_Message] = []
    number = 1
    for given in value:
        for item in _as_messages(given, f"{name}, turn {number}"):
            for message in _read_message(item, f"{name}, turn {number}", rest, within):
                _add(messages, message)
            number += 1
    for message in messages if "reasoning" in rest.ignored else ():  # in any spelling
        message.reasoning.clear()
    return offered + tuple(turn for message in messages for turn in _finished(message))


def _add(messages: list[_Message], new: _Message) -> None:
    """Some tools give the reasoning, the text and each call of one reply a turn of its own."""
    last = messages[-1] if messages else _Message("", "")
    only_reasons = last.reasoning and not (last.pieces or last.details)
    if only_reasons and new.role in ("assistant", "call"):
        if last.muted and not new.muted:
            raise RowError(f'"{new.name}" has its reasoning switched off. Mark the whole turn')
        new.reasoning[:0] = messages.pop().reasoning
        last = messages[-1] if messages else _Message("", "")
    last.continues &= new.role == "assistant"
    if new.role == "call" and (last.role, last.muted) == ("assistant", new.muted):
        last.pieces[:0] = new.pieces  # its <think> block
        last.details.setdefault("tool_calls", []).extend(new.details["tool_calls"])
        last.reasoning += new.reasoning
    else:
        new.role = "assistant" if new.role == "call" else new.role
        messages.append(new)


def _plain_turn(item: Any) -> Turn | None:
    """Most messages are a speaker and a text. Those need none of the slower reading below."""
    if type(item) is dict and len(item) == 2:
        who, text = item.get("role") or item.get("from"), item.get("content") or item.get("value")
        role = _ROLES.get(who) if type(who) is str else None
        if role in ("system", "user", "assistant") and is_plain_text(text):
            return Turn(role, str(text))
    return None


def _as_messages(item: Any, name: str) -> list[Row]:
    """An exchange, such as {"human": ..., "assistant": ...}, is two."""
    if not isinstance(item, dict):
        raise RowError(f'"{name}" is not an object. Give it a "role" and a "content"')
    said = {_ROLES.get(plain_key(key)): value for key, value in item.items()}
    if len(item) == 2 and said.keys() == {"user", "assistant"}:
        return [{"role": role, "content": said[role]} for role in ("user", "assistant")]
    return tools.as_messages(item, name) if is_item(item) else [item]


def system_text(value: Any, name: str, rest: Leftovers) -> str:
    """A system prompt that is a string, a list of parts, or a message."""
    if not isinstance(value, list | dict):
        return as_text(value, name)
    fields = with_plain_keys(value) if isinstance(value, dict) else {"content": value}
    fields = {key: each for key, each in fields.items() if key not in SPEAKER}
    message = _read_message(fields | {"role": "system"}, name, rest, f"{name}.")[-1]
    return "".join(turn.text for turn in _finished(message))


def _first(fields: Row, names: tuple[str, ...]) -> str:
    for name in names:
        if fields.get(name) is not None:
            return name
    return ""


def _read_message(item: Row, name: str, rest: Leftovers, within: str) -> list[_Message]:
    """The message, behind any tool results that it holds as parts."""
    fields = rest.fields_of(item, within)
    who, what = _first(fields, SPEAKER), _first(fields, _CONTENT)
    is_gemini_user = what == "parts" and not who
    speaker = "user" if is_gemini_user else as_text(fields.get(who), f"{name}, role")
    if not (role := _ROLES.get(plain_key(speaker[:40]))):
        raise RowError(
            f'"{name}" has the unknown speaker "{excerpt(speaker.strip().lower(), 40)}". '
            "Use system, user, assistant or tool"
        )
    message, content = _Message(role, name), fields.get(what)
    _read_other_keys(message, fields, [who, what], rest, within)

    results: list[_Message] = []
    if message.role == "call":
        call = result_text(content, name) if isinstance(content, list) else content
        if isinstance(call, str):
            thought, call = _thought_and_call(call)
            message.pieces += [(thought, message.muted)] * bool(thought)
        message.details["tool_calls"] = tool_calls(call, name, rest, f"{within}{what}.")
    elif isinstance(content, list) and content and (role != "tool" or _holds_results(content)):
        for part in content:
            results += _read_part(part, message, rest, f"{within}{what}.")
    elif role == "tool":
        text = result_text(content, name)
        *earlier, last = _within_tags("tool_response", text) or [text]  # the template adds those
        results = [_Message("tool", name, pieces=[(each, False)]) for each in earlier]
        message.pieces.append((last, False))
    elif not is_blank(content):
        message.pieces.append((as_text(content, f"{name}, content"), message.muted))
    elif role != "system" and not ("tool_calls" in message.details or message.reasoning):
        if "reasoning" in rest.ignored and item.get("reasoning"):  # it has nothing else
            return []
        as_text(content, f"{name}, content")
    return results if results and not message.pieces else [*results, message]


def _thought_and_call(text: str) -> tuple[str, str | list[str]]:
    """A <think> block stays text, as it does in a reply. Calls may stand in Qwen's tags."""
    thought = found[0] if (found := _THOUGHT.match(text)) else ""
    call = text[len(thought) :]
    return thought.strip(), _within_tags("tool_call", call) or call


def _within_tags(tag: str, text: str) -> list[str]:
    """What each pair of tags holds, if the text is nothing else."""
    tagged = f"<{tag}>(.*?)</{tag}>"
    is_tagged = re.fullmatch(rf"(?>\s*{tagged})++\s*", text, re.DOTALL)
    return [each.strip() for each in re.findall(tagged, text, re.DOTALL)] if is_tagged else []


def _read_other_keys(
    message: _Message, fields: Row, used: list[str], rest: Leftovers, within: str
) -> None:
    name = message.name
    if message.role == "assistant":
        used += [*REASONING, *_CALLS, "prefix", "ipython"]
        if key := next((key for key in REASONING if not is_blank(fields.get(key))), None):
            message.reasoning.append(as_text(fields[key], f"{name}, {key}"))
        for key in _CALLS:
            if not is_blank(value := fields.get(key)) and value != "[]":
                message.details["tool_calls"] = tool_calls(value, name, rest, f"{within}{key}.")
        message.continues = fields.get("prefix") is True
        message.role = "call" if fields.get("ipython") is True else "assistant"  # torchtune's
    elif message.role == "call" and (key := _first(fields, REASONING)):
        used.append(key)
        message.reasoning += [] if is_blank(fields[key]) else [as_text(fields[key], name)]
    elif message.role == "tool":
        used += ["name", *CALL_ID]
        message.details = _about_result(fields)
    switches = rest.switches(fields, used, within).values()
    if message.role in ("assistant", "call"):
        message.muted = not all(switches)
    elif any(switches):
        rest.notes.append(f"a {message.role} turn is marked to be learned, but only replies are")


def _about_result(fields: Row) -> Row:
    keys = {"name": _first(fields, ("name",)), "tool_call_id": _first(fields, CALL_ID)}
    return {ours: fields[theirs] for ours, theirs in keys.items() if theirs}


def _holds_results(parts: list[Any]) -> bool:
    return any(isinstance(p, dict) and _part_type(with_plain_keys(p)) in _RESULTS for p in parts)


def _part_type(fields: Row) -> str:
    """Some formats give a part a "type". In others, its one key says what it is."""
    if isinstance(fields.get("type"), str):
        return plain_key(fields["type"][:40])
    if fields.get("thought") is True:
        return "reasoning"
    return _first(fields, (*_CALLS, *_RESULTS, *REASONING))


def _read_part(part: Any, message: _Message, rest: Leftovers, within: str) -> list[_Message]:
    """Adds the part to `message`. A tool's result is returned instead, as a message of its own."""
    fields = rest.fields_of(part if isinstance(part, dict) else {"text": part}, within)
    name, kind = message.name, _part_type(fields)
    key = _first(fields, (kind, *_TEXT))
    value, is_reply = fields.get(key), message.role == "assistant"
    if kind in _RESULTS:
        result = with_plain_keys(value) if key == kind and isinstance(value, dict) else fields
        key = _first(result, ("response", "output", *_TEXT))
        rest.switches(result, ("type", "name", key, *CALL_ID), within)
        text = result_text(result.get(key), name)
        return [_Message("tool", name, pieces=[(text, False)], details=_about_result(result))]
    if kind in _CALLS and is_reply:
        calls = tool_calls(value if key else fields, name, rest, within)
        message.details.setdefault("tool_calls", []).extend(calls)
        fields = fields if key else {}
    elif kind in REASONING and is_reply:
        while isinstance(value, dict):  # Bedrock nests it
            inner = with_plain_keys(value)
            value = inner.get(_first(inner, ("text", *spellings("reasoning_text"))))
        message.reasoning += [] if is_blank(value) else [as_text(value, f"{name}, {key}")]
    elif kind not in _TEXT_TYPES or not isinstance(value, str):
        shown = excerpt(kind or ", ".join(fields), 40)
        raise RowError(f'"{name}" has a part that is not text ({shown}). Remove the row')

    switches = rest.switches(fields, ("type", "thought", key), within).values()
    if is_reply and message.muted and any(switches):
        raise RowError(f'"{name}" is switched off, but one of its parts is on. Make them agree')
    if kind in _TEXT_TYPES:
        message.pieces.append((str(value), is_reply and (message.muted or not all(switches))))
    elif not all(switches) and not message.muted:
        raise RowError(f'"{name}" has a {kind} part that is switched off. Mark the whole turn')
    return []


def _finished(message: _Message) -> list[Turn]:
    """One turn, or several that continue each other if only some of its parts are learned."""
    role, name, pieces = message.role, message.name, message.pieces
    text = "".join([piece for piece, _ in pieces])
    if role == "system" and is_blank(text):
        return []
    if not is_blank(text) or (role != "tool" and not message.details):
        as_text(text, f"{name}, content")
    reasoning = "\n".join(message.reasoning)
    details = as_json(message.details, name) if message.details else ""
    if len({muted for piece, muted in pieces if piece}) < 2:
        muted = next((muted for piece, muted in pieces if piece), message.muted)
        return [Turn(role, text, muted, reasoning, details, message.continues)]
    if reasoning or details:
        raise RowError(f'"{name}" has a part switched off beside reasoning or a call. Mark it all')
    runs = groupby((each for each in pieces if each[0]), key=lambda each: each[1])
    turns = [Turn(role, "".join(p for p, _ in run), muted, continues=True) for muted, run in runs]
    return [*turns[:-1], turns[-1]._replace(continues=message.continues)]


def with_tools_once(record: Record) -> Record:
    """The template writes a row's tools, and asks for calls in its own form. So a reply that is
    only calls is read as calls. But a system prompt that defines the tools does both itself."""
    if isinstance(record.prompt, str) or not (names := tools.tool_names(record.prompt)):
        return record
    system = "".join(turn.text for turn in record.prompt if turn.role == "system")
    named = re.findall(r"""["']name["']\s*:\s*["']([^"']*)""", system)
    if names <= set(named) and re.search(r"""<tools>|["']description["']""", system):
        return replace(record, prompt=tuple(turn for turn in record.prompt if turn.role != "tools"))

    def called(turn: Turn) -> Turn:
        if turn.role != "assistant" or turn.details or turn.continues:
            return turn
        thought, said = _thought_and_call(turn.text)
        if not (calls := tools.calls_in(said, names)):
            return turn
        return turn._replace(text=thought, details=as_json({"tool_calls": calls}, "tool_calls"))

    return record.with_each_turn(called)
