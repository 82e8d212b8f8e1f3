"""The one shape that every layout of data is read into, and the key that names its prompt."""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

from support.rows.fields import Unreadable, with_numbers

IGNORE = -100  # the label of a position where nothing is learned

# Not in the shipped data, so replies to them show what a model does with new questions.
DEMO_PROMPTS = (
    "Explain what a pure function is.",
    "What is formal verification?",
    "Describe property-based testing.",
)

_WORD_OR_SIGN = re.compile(r"\.?\d+(?:[.,]\d+)*|\w+|\S")
_CLOSING = set(".?!\u2026\u3002\uff0e\uff1f\uff01\u061f\u06d4\u0964")  # in several scripts
SHARED = 5  # an opening that goes on in this many ways is not one conversation


class Turn(NamedTuple):
    role: str  # "system", "user", "assistant", "tool" (a result) or "tools" (definitions, as JSON)
    text: str
    muted: bool = False  # an assistant turn that is context only, or the text of --system
    reasoning: str = ""
    details: str = ""  # JSON: an assistant turn's tool calls, or which call a result answers
    continues: bool = False  # the next turn, or the reply, is the rest of this one

    @property
    def uses_tools(self) -> bool:
        return bool(self.details) or self.role in ("tool", "tools")

    def message(self, reasoning_key: str = "reasoning_content") -> dict[str, Any]:
        """The turn as chat templates take it."""
        reasoning = {reasoning_key: self.reasoning} if self.reasoning and reasoning_key else {}
        details = json.loads(self.details) if self.details else {}
        return {"role": self.role, "content": self.text, **reasoning, **details}

    def as_reply(self) -> str:
        if not (self.reasoning or self.details):
            return self.text
        calls = [call["function"] for call in self.message().get("tool_calls", [])]
        lines = [self.text, *(json.dumps(call, ensure_ascii=False) for call in calls)]
        reply = _RichReply("\n".join(filter(None, lines)))
        reply.turn = self._replace(muted=False)
        return reply


class _RichReply(str):
    """A reply as text, for metrics and rewards. For the template it keeps its whole turn."""

    turn: Turn


def reply_turn(reply: str) -> Turn:
    """The turn that a reply stands for, with any reasoning and tool calls."""
    return reply.turn if isinstance(reply, _RichReply) else Turn("assistant", reply)


def in_pieces(turns: Sequence[Turn]) -> list[list[Turn]]:
    """For each whole turn, the pieces that continue each other. Most turns have one."""
    groups: list[list[Turn]] = []
    for turn in turns:
        if not (groups and groups[-1][-1].continues):
            groups.append([])
        groups[-1].append(turn)
    return groups


def whole_turns(turns: Sequence[Turn]) -> list[Turn]:
    return [
        pieces[0]._replace(text="".join(piece.text for piece in pieces), continues=False)
        for pieces in in_pieces(turns)
    ]


Prompt = tuple[Turn, ...] | str  # turns go through the template; a string is used as it stands


@dataclass(frozen=True, slots=True)
class Record:
    prompt: Prompt
    reply: str  # of a pair, the chosen side
    rejected: str | None = None
    kind: Literal["reply", "text", "tokens"] = "reply"
    ends: bool = True  # false for a passage that the next one continues
    # Ready-made tokens: (input_ids, labels) of an exported row, or the two sides of a saved pair.
    ids: tuple[list[int], list[int]] | None = None
    line: int = 0
    origin: str = field(default="", compare=False)  # its file, and what `line` counts there
    # What tells its prompt from the file's others. See `with_split_keys`.
    key_turns: int = field(default=1, compare=False)  # this many user turns
    key_system: bool = field(default=False, compare=False)  # and perhaps its system prompt
    copies: tuple[str, ...] = field(default=(), compare=False)  # keys that near copies share
    whole_prompt: Prompt = field(default=(), compare=False)  # for its keys, if `prompt` differs
    bare_prompt: Prompt = field(default=(), compare=False)  # of a completion that got the template
    bare_reply: str = field(default="", compare=False)  # and what follows that, with any space
    # Its row's plain keys, which many rows share, and then their values. See `columns`.
    cells: tuple[Any, ...] = field(default=((),), compare=False, repr=False)
    given_answer: Any = field(default=None, compare=False, repr=False)  # see `answer`
    other_answers: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    # Whether `reply` was read from a key such as "answer", for want of any other.
    answer_is_reply: bool = field(default=False, compare=False, repr=False)
    _keys: tuple[str, ...] = field(default=(), init=False, compare=False, repr=False)

    def place(self, path: Path | str) -> str:
        """Where a message should send the user."""
        return f"{self.origin or f'{path}, line'} {self.line}"

    @property
    def columns(self) -> dict[str, Any]:
        """A copy of its row, by plain key. Numbers, lists and objects are as the file has them."""
        names, *values = self.cells
        row = zip(names, values, strict=True)
        return {name: with_numbers(each) for name, each in row if not isinstance(each, Unreadable)}

    def with_messages(self, turns: Sequence[Turn]) -> "Record":
        """With these turns, as chat templates take them, in the column "messages"."""
        names, *values = self.cells
        messages = [turn.message() for turn in turns if turn.role != "tools"]
        row = dict(zip(names, values, strict=True)) | {"messages": messages}
        return replace(self, cells=(tuple(row), *row.values()))

    def with_each_turn(self, change: Callable[[Turn], Turn]) -> "Record":
        """Those of the prompt, and the replies."""
        prompt = self.prompt if isinstance(self.prompt, str) else tuple(map(change, self.prompt))
        reply = change(reply_turn(self.reply)).as_reply() if self.ends else self.reply
        rejected = self.rejected and change(reply_turn(self.rejected)).as_reply()
        return replace(self, prompt=prompt, reply=reply, rejected=rejected)

    @property
    def has_reply(self) -> bool:
        """Else it is a prompt alone, and has no loss."""
        return bool(self.reply or self.ids or reply_turn(self.reply).reasoning)

    @property
    def answer(self) -> str | list[Any] | dict[str, Any]:
        """What a reward compares a reply with: the row's "answer", or else its reply."""
        return self.reply if self.given_answer is None else with_numbers(self.given_answer)

    @property
    def answers(self) -> tuple[str | list[Any] | dict[str, Any], ...]:
        """Every answer that is right. The first is `answer`."""
        return (self.answer, *map(with_numbers, self.other_answers))

    @property
    def answer_text(self) -> str:
        answer = self.answer
        return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)

    @property
    def has_working(self) -> bool:
        """Whether it has a reply apart from its answer, such as a query beside its result."""
        return self.reply.strip() not in ("", self.answer_text.strip())

    @property
    def first_learned(self) -> int:
        """Where the reply starts in a row of tokens."""
        labels = self.ids[1] if self.ids else []
        return next(i for i in range(1, len(labels)) if labels[i] != IGNORE)

    @property
    def key(self) -> str:
        """A hash of the prompt. It decides the split, and names the row in run.json."""
        return self.keys[0]

    @property
    def keys(self) -> tuple[str, ...]:
        """The key, and the others that a run stores for it. The last is that of any near copy."""
        if not self._keys:  # every step asks for them many times
            object.__setattr__(self, "_keys", self.copies + self._keys_under(self.key_system))
        return self._keys

    @property
    def opening_key(self) -> str:
        """A hash of its system prompt and first question. Some stored runs name rows by it."""
        return self.hashes(with_system=True)[0]

    @property
    def all_keys(self) -> set[str]:
        """Those that it may have in another file: with its system prompt, and without."""
        return {*self.keys, *self._keys_under(not self.key_system)}

    def is_among(self, keys: Set[str]) -> bool:
        """Whether a run that stored these keys met this prompt, under whichever system prompt."""
        return not keys.isdisjoint(self.all_keys)

    def _keys_under(self, with_system: bool) -> tuple[str, ...]:
        exact, loose = (self.hashes(with_system, spelt) for spelt in (str, _loosely))
        return exact[self.key_turns - 1 :] + loose[self.key_turns - 1 :][::-1]

    def hashes(self, with_system: bool, spelt: Callable[[str], str] = str) -> tuple[str, ...]:
        """One for the prompt up to each of its questions."""
        if self.kind == "tokens" and self.ids:
            ids = self.ids[0][: self.first_learned] if self.first_learned > 1 else self.ids[0]
            return (_hash(str(ids)),)
        prompt = self.whole_prompt or self.prompt
        if self.kind == "text" or isinstance(prompt, str):
            return (_hash(spelt(self.reply if self.kind == "text" else str(prompt) or self.reply)),)
        system, asked = system_and_questions(prompt)
        opening = [*(system if with_system or not asked else ()), *asked[:1]]
        keys = [_hash(spelt("\n\n".join(opening) or self.reply))]
        for question in asked[1:]:
            keys.append(_hash(keys[-1] + spelt(question)))
        return tuple(keys)


def text_passages(text: str, size: int = 2000) -> Iterator[Record]:
    """A plain text as consecutive passages, so that some can be held out.

    Each ends with a whole word, which the next one gets as its prompt. That way its first token
    is learned too.
    """
    previous, line = "", 1
    for found in re.finditer(rf".{{1,{size}}}(?:\s{{0,{size}}}\S{{1,{size}}})?", text, re.DOTALL):
        passage = found[0]
        yield Record(previous, passage, kind="text", ends=found.end() == len(text), line=line)
        previous = (passage[-20:].split() or [passage[-1]])[-1]
        line += passage.count("\n")


def _hash(text: str) -> str:
    return hashlib.sha256(tidy(text).encode()).hexdigest()[:16]


def _loosely(text: str) -> str:
    """Without its case, spacing and closing punctuation. The ! of "5!" closes nothing."""
    words = _WORD_OR_SIGN.findall(tidy(text).casefold())
    while len(words) > 1 and words[-1] in _CLOSING:
        if words[-1] == "!" and (words[-2].isdigit() or words[-2] == ")"):
            break
        words.pop()
    return " ".join(words)


def system_and_questions(prompt: Prompt) -> tuple[list[str], list[str]]:
    """The texts of the row's own turns before its first question, and of every question."""
    turns = ask(prompt) if isinstance(prompt, str) else _own_turns(prompt)
    before = takewhile(lambda turn: turn.role != "user", turns)
    return [turn.text for turn in before], [turn.text for turn in turns if turn.role == "user"]


def worked_turns(prompt: Prompt) -> tuple[Turn, ...]:
    """The tool calls and results that follow its last question."""
    turns = () if isinstance(prompt, str) else prompt
    after = (*takewhile(lambda turn: turn.role != "user", reversed(turns)),)[::-1]
    return after if any(turn.role == "tool" for turn in after) else ()


def up_to_question(prompt: Prompt) -> Any:
    """Without those calls and results, which would give its answer away."""
    return prompt[: len(prompt) - len(worked_turns(prompt))]


def tidy(text: str) -> str:
    """With no space around it, and each accent joined to its letter."""
    return unicodedata.normalize("NFC", text).strip()


def as_asked(question: str) -> str:
    """Tidy, but the first of several lines keeps its indent, as the others do."""
    text, space = tidy(question), question[: len(question) - len(question.lstrip())]
    return space.rpartition("\n")[2] + text if "\n" in text else text


def fair_draw(records: Iterable[Record], most: int) -> list[Record]:
    """The same rows every time, in whatever order they come. A key is a hash, and is read from its
    end because its start decides what is held out."""
    return sorted(records, key=lambda row: row.key[::-1])[:most]


def ask(question: str) -> tuple[Turn, ...]:
    return (Turn("user", as_asked(question)),)


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """The prompt behind the text of --system, unless it has a system prompt of its own."""
    turns = (Turn("user", prompt),) if isinstance(prompt, str) else prompt
    if not system or any(turn.role == "system" for turn in turns):
        return prompt
    return (Turn("system", system, muted=True), *turns)


def _own_turns(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    """Without what many rows share: the text of --system, and tool definitions."""
    while turns and (turns[0].role == "tools" or (turns[0].role == "system" and turns[0].muted)):
        turns = turns[1:]
    return turns


def prompt_text(prompt: Prompt) -> str:
    """A prompt for people and rewards to read, without any template or --system."""
    if isinstance(prompt, str):
        return prompt
    prompt = _own_turns(prompt)
    if [turn.role for turn in prompt] == ["user"]:
        return prompt[0].text
    return "\n".join(f"{turn.role}: {turn.as_reply()}" for turn in prompt)


def with_split_keys(records: Sequence[Record]) -> list[Record]:
    """Finds which part of its prompt tells a row from the others of its file, in any order.

    That is its first question, so repeats of a question and the turns of one conversation stay on
    one side of the split. But a greeting or a few-shot example that opens many conversations tells
    nothing, and then the key goes on to the first question after it.
    """
    prompts = (record.whole_prompt or record.prompt for record in records)
    if any(not isinstance(prompt, str) and len(prompt) > 1 for prompt in prompts):
        records = _past_shared_openings(_with_telling_systems(records))
    return _with_copies(records)


def _with_copies(records: Sequence[Record]) -> list[Record]:
    """Near copies take the key of one of them, so no other row's key changes."""
    alike: defaultdict[str, set[str]] = defaultdict(set)
    for record in records:
        alike[record.keys[-1]].add(record.key)
    # Chosen by the middle of the hash, since its two ends decide what is held out and drawn.
    groups = (sorted(keys, key=lambda key: key[6:]) for keys in alike.values() if len(keys) > 1)
    copies = {key: group for group in map(tuple, groups) for key in group}
    return [replace(r, copies=copies[r.key]) if r.key in copies else r for r in records]


def _with_telling_systems(records: Sequence[Record]) -> list[Record]:
    """Where system prompts vary more than the questions do, and many stand before one question,
    such as "Sum this up", they are what is asked."""
    parts = (system_and_questions(record.whole_prompt or record.prompt) for record in records)
    openings = [("\n\n".join(system), asked[0] if asked else "") for system, asked in parts]
    before = Counter(question for _, question in set(openings))
    if len({system for system, _ in openings}) <= len(before):
        return list(records)
    return [
        replace(record, key_system=True) if before[question] >= SHARED else record
        for record, (_, question) in zip(records, openings, strict=True)
    ]


def _past_shared_openings(records: list[Record]) -> list[Record]:
    chains = [record.hashes(record.key_system, _loosely) for record in records]
    steps = {step for chain in chains for step in pairwise(chain)}
    shared = {key for key, ways in Counter(key for key, _ in steps).items() if ways >= SHARED}

    def keyed(record: Record, chain: tuple[str, ...]) -> Record:
        turns = [turn for turn, key in enumerate(chain[:-1], 1) if key in shared]
        return replace(record, key_turns=turns[-1] + 1) if turns else record

    return list(map(keyed, records, chains)) if shared else records
