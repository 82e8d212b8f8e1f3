"""Writes reasoning, tool definitions, calls and results with a model's own chat template.

Such a template looks into what it is given, so it gets the real text and not slots. Marks keep
the two promises of slots: a typed control token is hidden behind one until the text is encoded,
and one at the end of each turn shows where the next turn starts.

transformers' `sanitize_control_tokens` cannot do the hiding: it skips the names of a call's
arguments, and its markers change how a template reads a reply's <think> block.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from support.errors import UserError
from support.lm.tokenizer import Tokenizer
from support.rows.records import Turn

NEEDS_TOOLS = "Use --template chatml, which writes tool calls in a short form of ours."
_NO_END = f"The model's chat template does not end a tool call as it ends a reply. {NEEDS_TOOLS}"

_MARK = "\ue001"
_HIDDEN = re.compile(f"{_MARK}(\\d+){_MARK}")
_PLACE = re.compile(f"{_MARK}([a-z]+\\d*){_MARK}")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_UNIT = re.compile(r"<[^<>\s]*>|\w+|\W")  # a tag counts as a whole


def _marked(text: str, place: str) -> str:
    """Before any closing space, which the template may trim."""
    kept = text.rstrip()
    return f"{kept}{_MARK}{place}{_MARK}{text[len(kept) :]}"


class RichWriter:
    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        """`stop_ids` is empty if the template writes no token at the end of a reply."""
        self._render = partial(tokenizer.render_chat, remedy=NEEDS_TOOLS)
        self._stops = [name for name, token in tokenizer.controls.items() if token in stop_ids]
        self._hidden = [*sorted(tokenizer.controls, key=len, reverse=True), _MARK]
        self._typed = re.compile("|".join(map(re.escape, self._hidden)))
        source = str(tokenizer.hf.chat_template)
        self._reads_think_tags, self.has_tools = "</think>" in source, "tool" in source
        self._tags = {*_TAG.findall(source), *tokenizer.hf.get_added_vocab()} - {*self._hidden}

    @cached_property
    def reasoning_key(self) -> str:
        """The key under which the template takes a turn's reasoning, or "" if it takes none."""
        for key in ("reasoning_content", "reasoning", "thinking"):
            reply = {"role": "assistant", "content": "a", key: _MARK}
            with suppress(UserError):
                if _MARK in self._render([{"role": "user", "content": "a"}, reply]):
                    return key
        return ""

    def is_needed(self, turns: Sequence[Turn]) -> bool:
        return any(
            turn.uses_tools
            or (turn.reasoning and self.reasoning_key)
            or (turn.role == "assistant" and self._reads_think_tags and "</think>" in turn.text)
            for turn in turns
        )

    def chat(self, turns: Sequence[Turn]) -> tuple[list[dict[str, Any]], list[Any] | None]:
        """The messages and the tools, as apply_chat_template takes them."""
        tools = [tool for turn in turns if turn.role == "tools" for tool in json.loads(turn.text)]
        key = self.reasoning_key if any(turn.reasoning for turn in turns) else ""
        return [turn.message(key) for turn in turns if turn.role != "tools"], tools or None

    def harmless(self, result: Turn) -> Turn:
        """A tag such as </tool_response> is no control token, but it would end a result early."""

        def parted(tag: re.Match[str]) -> str:
            return f"{tag[0][0]} {tag[0][1:]}" if tag[0] in self._tags else tag[0]

        return result._replace(text=_TAG.sub(parted, result.text))

    def context(self, prompt: Sequence[Turn]) -> list[tuple[str, bool]]:
        """The prompt in stretches, and whether each is an earlier reply to learn."""
        tools = [turn for turn in prompt if turn.role == "tools"]
        turns = [turn for turn in prompt if turn.role != "tools"]
        text, stretches, done = self._write(prompt, ready_to_reply=True), [], 0
        cues: dict[tuple[str, str], str] = {}
        for number, turn in enumerate(turns):
            if turn.role != "assistant" or turn.muted:
                continue
            if number == 0:
                raise UserError("The conversation starts with an assistant turn. Remove that turn.")
            before = turns[number - 1]
            start = self._after(text, before, number - 1)
            kind = before.role, before.text[len(before.text.rstrip()) :]
            if kind not in cues:
                asking = self._write(tools + turns[:number], ready_to_reply=True)
                cues[kind] = asking[self._after(asking, before, number - 1) :]
            # The cue may open a <think> block that an earlier reply does not get.
            units = [_UNIT.findall(each) for each in (cues[kind], text[start : start + 1000])]
            start += sum(map(len, os.path.commonprefix(units)))  # noqa: RUF071 (not paths)
            end = self._after(text, turn, number)
            if not all(place.endswith(str(number)) for place in _PLACE.findall(text, start, end)):
                raise UserError(_NO_END)
            stretches += [(text[done:start], False), (text[start:end], True)]
            done = end
        return [(_PLACE.sub("", each), on) for each, on in (*stretches, (text[done:], False))]

    def reply(self, prompt: Sequence[Turn], turn: Turn) -> str:
        """What the model has to write after the prompt, with its end token if there is one."""
        asking = _PLACE.sub("", self._write(prompt, ready_to_reply=True))
        whole = _PLACE.sub("", self._write([*prompt, turn], ready_to_reply=False))
        if not whole.startswith(asking):
            raise UserError(
                "The model's chat template writes this reply otherwise than it asks for one. "
                + NEEDS_TOOLS
            )
        reply = whole[len(asking) :]
        return reply[: self._past_stop(reply, 0)] if self._stops else reply

    def revealed(self, text: str) -> str:
        """Text from between two control tokens, with what the user typed back in it."""
        return _HIDDEN.sub(lambda found: self._hidden[int(found[1])], text)

    def _after(self, text: str, turn: Turn, number: int) -> int:
        """Where a turn's text ends, or for a reply, its end token."""
        marks = [f"{_MARK}{kind}{number}{_MARK}" for kind in ("text", "call")]
        place = max(text.rfind(mark) + len(mark) for mark in marks if mark in text)
        return self._past_stop(text, place) if turn.role == "assistant" else place

    def _past_stop(self, text: str, start: int) -> int:
        stop = re.compile("|".join(map(re.escape, self._stops)))
        if not (self._stops and (found := stop.search(text, start))):
            raise UserError(_NO_END)
        return found.end()

    def _write(self, turns: Sequence[Turn], ready_to_reply: bool) -> str:
        if any(turn.continues for turn in turns):
            raise UserError("Beside tools, a part of a turn cannot be switched off. Mark it all.")
        messages, tools = map(self._hide, self.chat(turns))
        expected = {"tools": "tool definitions"} if tools else {}
        for tool in tools or ():
            tool["function"]["name"] = _marked(str(tool["function"].get("name")), "tools")
        for number, message in enumerate(messages):
            calls, role = message.get("tool_calls", ()), message["role"]
            # Such a template takes a <think> block out of the text, and a mark would stay behind.
            said = message["content"].strip()
            only_thinks = self._reads_think_tags and said.endswith("</think>")
            if not calls or (said and not only_thinks):
                message["content"] = _marked(message["content"], f"text{number}")
                what = "tool results" if role == "tool" else f"the text of this {role} turn"
                expected[f"text{number}"] = "text beside a tool call" if calls else what
            for call in calls[-1:]:
                call["function"]["name"] = _marked(call["function"]["name"], f"call{number}")
                expected[f"call{number}"] = "tool calls"
        text = self._render(messages, tools, ready_to_reply=ready_to_reply)
        written = set(_PLACE.findall(text))
        if lost := [what for place, what in expected.items() if place not in written]:
            raise UserError(f"The model's chat template has no place for {lost[0]}. {NEEDS_TOOLS}")
        return text

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        if not isinstance(value, str):
            return value
        return self._typed.sub(lambda found: f"{_MARK}{self._hidden.index(found[0])}{_MARK}", value)
