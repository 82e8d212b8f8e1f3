"""Turns a prompt and its reply into token ids, and knows which of them are learned.

A template is rendered once for each sequence of roles, with numbered slots in place of the texts.
Control tokens are taken from the rendered frame alone. So what a user typed can never become one,
and the mask follows from the slots, with no search for token ids. Rows with reasoning or tools go
through rich_turns.py, or through tool_turns.py where the template has no place for tools.

transformers' `apply_chat_template(sanitize_control_tokens=True)` also keeps typed control tokens as
text. But it gives no mask, and it encodes a prompt and its reply in one piece.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeVar, cast

import jinja2

from support.errors import UserError
from support.lm.rich_turns import RichWriter
from support.lm.tokenizer import Tokenizer
from support.lm.tool_turns import (
    Call,
    as_call,
    calling_turn,
    in_short_form,
    json_calls,
    short_calls,
)
from support.rows.records import Prompt, Record, Turn, ask, in_pieces, reply_turn, whole_turns
from support.settings import TemplateName

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")

# In the form that Hugging Face tokenizers store, so that a checkpoint carries its template.
SOURCES = {
    "instruction": (
        "{% for m in messages %}"
        "{% if m.role == 'system' %}{{ m.content + '\\n\\n' }}"
        "{% elif m.role == 'user' %}{{ '### Instruction:\\n' + m.content + '\\n\\n' }}"
        "{% else %}{{ '### Response:\\n' + m.content + eos_token }}"
        "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "none": (
        "{% for m in messages %}{{ m.content }}"
        "{% if m.role == 'system' %}{{ '\\n\\n' }}"
        "{% elif m.role == 'assistant' %}{{ eos_token }}"
        "{% endif %}{% endfor %}"
    ),
}

# A slot has an em space on each side. Where they vanish, the template trims its texts.
_SLOT = re.compile("(\u2003?\ue000\\d+\ue000\u2003?)")

# What puts a default system prompt before a template.
_BEFORE = "{%- if messages[0].role != 'system' %}{% set messages = [{'role': 'system', 'content': '"
_AFTER = "'}] + messages %}{% endif %}"
_DEFAULT_SYSTEM = re.compile(rf"\A{re.escape(_BEFORE)}(?:[^'\\]|\\.)*+{re.escape(_AFTER)}")
# llama.cpp's Jinja knows only the short escapes, so all else is written as it stands.
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})


class _Slot(NamedTuple):
    turn: int
    trimmed: bool


_Text = TypeVar("_Text")
_Frame = list[str | int | _Slot]  # fixed text, a control token, or the text of a turn


def _text_of(part: str | int | _Slot, turns: Sequence[Turn]) -> str:
    if isinstance(part, _Slot):
        return turns[part.turn].text.strip() if part.trimmed else turns[part.turn].text
    return str(part)


def _end_marker(after: _Frame) -> _Frame:
    """What follows a reply up to the first control token, if that comes before the next turn."""
    fixed = list(takewhile(lambda part: not isinstance(part, _Slot), after))
    return fixed[: next((i + 1 for i, part in enumerate(fixed) if isinstance(part, int)), 0)]


class Template:
    def __init__(self, name: TemplateName, tokenizer: Tokenizer) -> None:
        self.name = name
        self.tokenizer = tokenizer.with_controls(CHATML_MARKERS) if name == "chatml" else tokenizer
        self.new_ids = range(tokenizer.n_vocab, self.tokenizer.n_vocab)
        if name == "model" and not has_chat_template(tokenizer):
            raise UserError("The model has no chat template. Use --template chatml or instruction.")
        self.source = "{{ bos_token }}" * len(tokenizer.start_ids) + SOURCES.get(name, "")
        self._frames: dict[tuple[tuple[str, ...], bool], _Frame] = {}

        self.bos = next(iter(tokenizer.start_ids), None)  # what a cut must leave in place
        if name == "model" and "bos_token" in str(tokenizer.hf.chat_template):
            self.bos = tokenizer.hf.bos_token_id

        # What follows a reply, up to the first control token, is its end marker.
        frame = self._frame(("user", "assistant"), ready_to_reply=False)
        slot = next(p for p in frame if isinstance(p, _Slot) and p.turn == 1)
        after = frame[frame.index(slot) + 1 :]
        size = len(_end_marker(after))
        # Some templates write more before a reply than they give the model as its cue to reply,
        # such as a space. The model must write that itself, so it is learned with the reply.
        cue, before = self._frame(("user",), ready_to_reply=True)[-1], frame[frame.index(slot) - 1]
        cue = cue if isinstance(cue, str) else ""
        has_lead = isinstance(before, str) and before.startswith(cue)
        self._lead = str(before).removeprefix(cue) if has_lead else ""
        self._trims_replies = slot.trimmed
        self._end_parts = after[:size]
        self.end_ids = self._encode(self._end_parts) or [tokenizer.eot_token]
        self.closing_ids = self._encode(after[size:])  # after the last reply; not learned
        stops = [self.end_ids[-1], tokenizer.eot_token, tokenizer.controls.get(CHATML_MARKERS[1])]
        stops += tokenizer.end_tokens
        self.stop_ids = [token for token in dict.fromkeys(stops) if token is not None]
        written_stops = self.stop_ids if self._end_parts else []
        self.rich = RichWriter(tokenizer, written_stops) if name == "model" else None
        self.has_own_tools = bool(self.rich and self.rich.has_tools)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """The ids that come before a reply, in training and in generation alike."""
        return self.encode_context(prompt)[0]

    def encode_context(self, prompt: Prompt) -> tuple[list[int], list[bool]]:
        """A prompt's ids, and which of them are earlier replies of a conversation."""
        if isinstance(prompt, str):
            stretches = [(self.tokenizer.start_ids + self.tokenizer.encode(prompt), False)]
        else:
            turns = self.writable(prompt)
            stretches = self._rich_context(turns) or list(self._plain_context(turns))
        ids = [token for stretch, _ in stretches for token in stretch]
        learned = [is_learned for stretch, is_learned in stretches for _ in stretch]
        # A first token needs one to be predicted from.
        return (ids, learned) if ids else ([self.tokenizer.eot_token], [False])

    def _plain_context(self, prompt: Sequence[Turn]) -> Iterator[tuple[list[int], bool]]:
        groups = in_pieces(prompt)
        begun = groups.pop() if prompt and prompt[-1].continues else []  # the reply's own start
        turns = [pieces[0] for pieces in groups]
        frame = self._frame(tuple(turn.role for turn in turns), ready_to_reply=True)
        start = 0
        for index, part in enumerate(frame):
            if isinstance(part, _Slot) and turns[part.turn].role == "assistant":
                parts, lead, pieces = frame[start:index], "", groups[part.turn]
                if parts and isinstance(parts[-1], str) and parts[-1].endswith(self._lead):
                    parts[-1], lead = parts[-1].removesuffix(self._lead), self._lead
                yield self._encode(parts, turns, first=not start), False
                yield from self._encode_pieces(lead, pieces)
                # It may end otherwise than the last reply does.
                end = _end_marker(frame[index + 1 :]) if self._end_parts else []
                yield self._encode(end) or self.end_ids, not pieces[-1].muted
                start = index + 1 + len(end)
        yield self._encode(frame[start:], turns, first=not start), False
        yield from self._encode_pieces(self._lead, begun)

    def _encode_pieces(self, lead: str, pieces: list[Turn]) -> Iterator[tuple[list[int], bool]]:
        for index, piece in enumerate(pieces):
            yield self._encode_turn(None if index else lead, piece), not piece.muted

    def encode_reply(self, text: str, after: Prompt = (), ends: bool = True) -> list[int]:
        """A reply and its end marker. After a verbatim prompt that is the plain end token."""
        if isinstance(after, str):
            return self._encode([text], first=not after) + [self.tokenizer.eot_token] * ends
        turn = reply_turn(text) if ends else reply_turn(text)._replace(continues=True)
        *before, turn = self.writable([*after, turn])
        lead = None if before and before[-1].continues else self._lead
        return self._rich_reply(before, turn) or self._encode_turn(lead, turn) + self.end_ids * ends

    def _encode_turn(self, lead: str | None, turn: Turn) -> list[int]:
        """`lead` is None for the rest of a turn that has begun."""
        text = turn.text
        if lead and lead.strip() and text.startswith(lead.split()[0]):  # its own <think> block
            lead = ""
        if self._trims_replies:
            text = text if lead is None else text.lstrip()
            text = text if turn.continues else text.rstrip()
        return self._encode([lead or "", text])

    def writable(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """With any tools in our short form, unless the template has a form of its own."""
        if not any(turn.uses_tools for turn in turns):
            return turns
        if rich := self.rich:
            turns = [rich.harmless(turn) if turn.role == "tool" else turn for turn in turns]
        return turns if self.has_own_tools else in_short_form(turns)

    def read_calls(self, ids: Sequence[int], prompt: Prompt) -> tuple[Turn, list[Call]]:
        """The turn that a model has written in these ids, and the calls in it."""
        text, hf = self.decode_reply(ids), self.tokenizer.hf
        said, calls = (json_calls if self.has_own_tools else short_calls)(text)
        if self.has_own_tools and getattr(hf, "response_template", None):  # it knows its own form
            try:
                found = hf.parse_response(list(ids), prefix=self.encode_prompt(prompt))
                calls = [as_call(each["function"]) for each in found.get("tool_calls") or ()]
                said = found.get("content") or ""
            except (ValueError, KeyError, TypeError, RecursionError):
                calls = [None]
        if calls[1:] and not self._takes_several_calls:
            calls = [None]
        return calling_turn(said, calls) if calls and all(calls) else Turn("assistant", text), calls

    @cached_property
    def _takes_several_calls(self) -> bool:
        """In one turn. Llama's template does not."""
        with suppress(UserError):
            return bool(self.encode_results([Turn("tool", "1", details='{"name": "f"}')] * 2))
        return False

    def encode_results(self, results: Sequence[Turn]) -> list[int]:
        """What stands between the end of a turn with calls and the start of the model's next.

        It is cut from a made-up conversation, so no earlier turn is ever written again. Some
        templates, such as Qwen3's, would change it.
        """
        calls: list[Call] = [{"name": each.message()["name"], "arguments": {}} for each in results]
        ids, learned = self.encode_context((*ask("?"), calling_turn("", calls), *results))
        return ids[len(ids) - learned[::-1].index(True) :]

    def _rich_context(self, prompt: Sequence[Turn]) -> list[tuple[list[int], bool]]:
        stretches = self._written(prompt, lambda rich: rich.context(prompt)) or []
        return [(self._encode_rich(text, not i), on) for i, (text, on) in enumerate(stretches)]

    def _rich_reply(self, prompt: Sequence[Turn], turn: Turn) -> list[int]:
        text = self._written([*prompt, turn], lambda rich: rich.reply(prompt, turn))
        return self._encode_rich(text) + self.end_ids * (not self._end_parts) if text else []

    def _written(self, turns: Sequence[Turn], write: Callable[[RichWriter], _Text]) -> _Text | None:
        """None where slots will do. For reasoning they may do after all, which the check tells."""
        try:
            return write(self.rich) if self.rich and self.rich.is_needed(turns) else None
        except UserError:
            if any(turn.uses_tools for turn in turns):
                raise
            return None

    def _encode_rich(self, text: str, first: bool = False) -> list[int]:
        parts = self._without_absorbed_space(self.tokenizer.split_at_controls(text))
        controls, revealed = self.tokenizer.controls, cast(RichWriter, self.rich).revealed
        frame: _Frame = [controls[p] if i % 2 else revealed(p) for i, p in enumerate(parts)]
        return self._encode(frame, first=first)

    def check_ids(self, record: Record) -> list[int]:
        """The ids of a row that came as tokens, if this vocabulary has them all."""
        ids = record.ids[0] if record.ids else []
        if max(ids) >= self.tokenizer.n_vocab:
            raise UserError(
                f"{record.place('The data')}: token {max(ids)} is not in this vocabulary. "
                "Pass the --model and --template that the file was exported with."
            )
        return ids

    def decode_reply(self, ids: Sequence[int], after: Prompt = ()) -> str:
        ids = ids[:-1] if self.has_stopped(ids) else ids
        # Some tokenizers drop the space before a text's first word, but a continuation needs it.
        word = self.tokenizer.encode("a")
        text = self.tokenizer.decode([*word, *ids])[len(self.tokenizer.decode(word)) :]
        return text if isinstance(after, str) else text.removeprefix(self._lead)

    @property
    def around_reply(self) -> tuple[str, str]:
        """What a model learns to write before a reply, and between that and its stop token."""
        return self._lead, self.decode_reply(self.end_ids, after="")

    def spells(self, ids: Sequence[int], text: str, after: Prompt) -> bool:
        """Whether saved ids still stand for `text`: it may be edited, or the model another."""
        known = bool(ids) and max(ids) < self.tokenizer.n_vocab
        return known and self.decode_reply(ids, after) == text

    def has_stopped(self, ids: Sequence[int]) -> bool:
        return bool(ids) and ids[-1] in self.stop_ids

    def _encode(self, parts: _Frame, turns: Sequence[Turn] = (), first: bool = False) -> list[int]:
        """Text between two control tokens is encoded in one piece, as Hugging Face does it."""
        ids: list[int] = []
        for is_control, run in groupby(parts, key=lambda part: isinstance(part, int)):
            if is_control:
                ids += [part for part in run if isinstance(part, int)]
            elif text := "".join(_text_of(part, turns) for part in run):
                if first and not ids:
                    ids += self.tokenizer.encode(text)
                else:
                    ids += self.tokenizer.encode_within(text, after_control=bool(ids))
        return ids

    def _frame(self, roles: tuple[str, ...], ready_to_reply: bool) -> _Frame:
        if (roles, ready_to_reply) not in self._frames:
            frame: _Frame = []
            for index, piece in enumerate(_SLOT.split(self._render(roles, ready_to_reply))):
                if index % 2:
                    frame.append(_Slot(int(piece.strip("\u2003\ue000")), piece[0] != "\u2003"))
                else:
                    parts = self._without_absorbed_space(self.tokenizer.split_at_controls(piece))
                    frame += [self.tokenizer.controls.get(part, part) for part in parts if part]
            filled = {part.turn for part in frame if isinstance(part, _Slot)}
            if lost := [role for index, role in enumerate(roles) if index not in filled]:
                raise UserError(
                    f"The model's chat template leaves out a {lost[0]} turn. Use --template chatml."
                )
            self._frames[roles, ready_to_reply] = frame
        return self._frames[roles, ready_to_reply]

    def _without_absorbed_space(self, parts: list[str]) -> list[str]:
        """Some control tokens, such as Phi-3's, take in the white space beside them."""
        added = self.tokenizer.hf.added_tokens_decoder if self.name == "model" else {}
        for index in range(1, len(parts), 2):
            token = added.get(self.tokenizer.controls[parts[index]])
            if token and token.lstrip:
                parts[index - 1] = parts[index - 1].rstrip()
            if token and token.rstrip:
                parts[index + 1] = parts[index + 1].lstrip()
        return parts

    def _render(self, roles: tuple[str, ...], ready_to_reply: bool) -> str:
        messages = [
            {"role": role, "content": f"\u2003\ue000{index}\ue000\u2003"}
            for index, role in enumerate(roles)
        ]
        if self.name != "model":
            return jinja2.Template(self.source).render(
                messages=messages,
                add_generation_prompt=ready_to_reply,
                bos_token=self.tokenizer.decode(self.tokenizer.start_ids),
                eos_token=self.tokenizer.decode([self.tokenizer.eot_token]),
            )
        return self.tokenizer.render_chat(
            messages, ready_to_reply=ready_to_reply, remedy="Use --template chatml."
        )


def has_chat_template(tokenizer: Tokenizer) -> bool:
    return bool(getattr(tokenizer.hf, "chat_template", None))


def default_template(tokenizer: Tokenizer, records: Sequence[Record] = ()) -> TemplateName:
    """The template for a model that no run of ours has given one."""
    if records and all(isinstance(r.prompt, str) and r.kind != "tokens" for r in records):
        return "none"
    if has_chat_template(tokenizer):
        return "model"
    several_turns = any(
        sum(turn.role != "system" for turn in whole_turns(record.prompt)) > 1
        for record in records
        if not isinstance(record.prompt, str)
    )
    return "chatml" if several_turns else "instruction"


def chat_template(template: Template, system: str | None = None) -> str:
    """The Jinja with which another program writes a prompt as we do. `system` is put before a
    conversation that brings no system prompt of its own."""
    hf = template.tokenizer.hf
    source = hf.get_chat_template() if template.name == "model" else template.source
    return with_default_system(source, system)


def with_default_system(source: Any, system: str | None) -> Any:
    """It takes the place of an earlier run's, and "" leaves none. `source` is one template, or
    several by name."""
    if system is None or not (system or source):
        return source
    if isinstance(source, dict):
        return {name: with_default_system(each, system) for name, each in source.items()}
    default = _BEFORE + system.translate(_ESCAPES) + _AFTER if system else ""
    return default + _DEFAULT_SYSTEM.sub("", source)
