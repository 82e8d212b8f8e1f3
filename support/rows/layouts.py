"""Recognises a row's layout from its keys, and turns the row into records."""

import re
from dataclasses import replace
from itertools import compress, cycle
from typing import Any

from support.errors import RowError
from support.rows import names
from support.rows.fields import as_json, as_reply, as_text, is_blank, is_plain_text, readable
from support.rows.files import Row, with_plain_keys
from support.rows.json_rows import parsed
from support.rows.markers import check_markers, is_transcript, transcript_turns, without_typed_ends
from support.rows.meanings import Leftovers, may_be_class, truth
from support.rows.names import ANSWER, QUESTION, REPLY, SYSTEM, TURNS, side_named, spellings
from support.rows.pair_files import joined, may_be_chance, part_texts
from support.rows.records import IGNORE, Prompt, Record, Turn, as_asked, ask
from support.rows.tools import calls_in, tool_definitions, tool_names
from support.rows.turns import as_turns, looks_like_turns, system_text, unpacked, with_tools_once
from support.settings import DataSettings

_FORMATTED = re.compile(r"### Instruction:\n(.*)\n\n### Response:\n", re.DOTALL)
_ANSWER = REPLY + spellings("reward_model")  # where no reply is needed
_PREAMBLE = frozenset((*SYSTEM, *names.TOOLS, "context", "history", "instructions", "function"))
_REPLY_LIKE = re.compile("response|answer|output|completion|reply")
NO_PROMPT = (
    'the pair has no prompt. Add a "prompt". If the words that both sides open with are the '
    'prompt, add "verbatim": true'
)

_LABELS = spellings("labels label label_ids target_ids targets")
# Masks in which 1 means "learn". Any other is refused, since its 1 may mean the opposite.
_LEARNED = re.compile(
    "(completion|assistant|response|answer|output|target|action|loss|labels?|train)"
    "(tokens?)?(masks?|weights?)|(token)?weights"
)
_PROMPT_LENGTH = re.compile("(prompt|source|context)(ids)?(len|length)|numprompttokens")
_NO_FLAGS = DataSettings()


def named_columns(flags: DataSettings) -> tuple[str, ...]:
    """They win over every recognised name."""
    others = flags.response_column, flags.chosen_column, flags.rejected_column
    return (*flags.prompt_column, *filter(None, others))


class UnknownLayoutError(RowError):
    pass


class RowReader:
    """Reads one row. `used` collects the keys that were read, and `rest` has the others."""

    def __init__(self, row: Row, flags: DataSettings, needs_reply: bool) -> None:
        """Any names in `flags` are plain keys."""
        self.given, self.rest = row, Leftovers(flags.ignore_keys)
        self.row = self._whole = self.rest.fields_of(row)
        self._flags, self._needs_reply, self._reads_reply = flags, needs_reply, True
        self._claimed, self.is_raw = named_columns(flags), flags.template == "none"
        self._typed: dict[Prompt, Prompt] = {}  # a tidy "prompt", and what it was before
        self.used: list[str] = []
        self.is_completion = False  # a prompt that gets a template only on a chat model
        self.templated: tuple[Turn, ...] = ()  # that prompt as turns, for when it does get one
        self.lacks_instruction = False
        self.question = ""  # the key of a prompt, or a plain text, that no flag named
        self.labels: list[str] = []  # keys that may hold a class or a verdict
        self.opens_alike = False  # a pair whose prompt is only what its sides share
        self.states_prompt = False  # a pair that has one of its own
        self.answer: Any = None  # for a reward, if it is not the reply's text
        self.other_answers: tuple[Any, ...] = ()
        self.unclear_list = ""  # the key of a list that may be one answer or several
        self.answer_is_reply = False
        self.switched_off = ""  # the key that says not to learn this row
        for name in self._claimed:
            is_there = name in self.row or name in self.rest.unused  # the latter, if it is ignored
            if not is_there and (needs_reply or name != flags.response_column):
                raise UnknownLayoutError(f'"{name}" is missing. Fill it in')

    def records(self) -> list[Record]:
        records = self._read()
        if self.row.keys() - self.used:
            if len(records) == 1 and records[0].kind == "reply":
                self._read_answer(records[0].reply)
            unused = (key for key in self.row if key not in self.used)
            self.labels = [key for key in unused if may_be_class(key, self.row[key])]
            self.rest.unused += self.labels
            switches = self.rest.switches(self.row, [*self.used, *self.labels])
            self.switched_off = next((key for key, on in switches.items() if not on), "")
        return records

    def _read_answer(self, reply: str) -> None:
        """Beside a worked reply, the row may have the result alone."""
        name = self._find(ANSWER)
        if not name or any(key in self.used for key in ANSWER):
            return
        if name in spellings("reward_model") and not isinstance(self.row[name], dict):
            return  # the name of a model
        first, *others = self._right_answers(self.row[name], name)
        is_json = type(first) in (list, dict)
        if is_blank(first) and not is_json:
            return
        text = as_json(first, name) if is_json else as_text(first, name)
        # A flag may have named the result, of a row whose "answer" is the worked one.
        if not self._flags.response_column or len(text) < len(reply):
            self._take(name)
            self.answer, self.other_answers = first if is_json else text, tuple(others)

    def _right_answers(self, value: Any, name: str) -> list[Any]:
        """The field's one answer, or each of those that it lists, as SQuAD's does."""
        if name in spellings("reward_model") and isinstance(value, dict):
            value = with_plain_keys(value).get("ground_truth")
        are_several = self._flags.answer_list == "several"
        is_packed = isinstance(value, str) and (are_several or name == "answers")  # as in a CSV
        items = parsed(value) if is_packed else value
        if name == "answers" and isinstance(items, dict):
            items = with_plain_keys(items).get("text", items)
        if name == "answers" and isinstance(items, list):
            items = [each.get("text", each) if isinstance(each, dict) else each for each in items]
        if not isinstance(items, list):
            return [value if isinstance(value, str) else items]
        is_flat = not any(isinstance(each, list | dict) for each in items)
        if not (are_several or (is_flat and name == "answers")):
            self.unclear_list = name if items and is_flat and not self._flags.answer_list else ""
            return [value]
        filled = [each for each in items if not is_blank(each)]
        if is_flat:
            return [*dict.fromkeys(as_text(each, name) for each in filled)] or [""]
        return filled or [""]

    def prompts(self) -> list[Prompt]:
        """What the row asks, whatever it says of its reply."""
        self._needs_reply = self._reads_reply = False
        records = self._read()
        if records[0].kind == "tokens":
            raise RowError("the row has token ids, not text. Pass the text")
        if records[0].kind == "text":
            return [records[0].reply if self.is_raw else ask(records[0].reply)]
        return [each.prompt for each in records]

    def _read(self) -> list[Record]:
        # A file merged from several layouts has nulls for the keys of the others.
        if None in self._whole.values():
            self.row = {key: value for key, value in self._whole.items() if value is not None}
        try:
            records = self._records()
        except UnknownLayoutError:
            self.row = self._whole  # so that the error can name the field that is null
            records = self._records()
        for record in records:
            if note := check_markers(record, self.is_verbatim()):
                self.rest.notes.append(note)
        if records[0].ids:  # those of a saved pair are what the model wrote
            return records
        ended = list(map(without_typed_ends, records))
        if ended != records:
            self.rest.notes.append("a typed end token closes a reply, and is learned as its end")
        return list(map(with_tools_once, ended))

    def _records(self) -> list[Record]:
        row, flags = self.row, self._flags
        if not flags.response_column and (sides := self._sides()):
            return [self._pair(sides)]
        reply = flags.response_column or self._find(REPLY if self._needs_reply else _ANSWER)
        if reply == "answer" and not flags.response_column:
            worked = (key for key in ("completion", "solution") if is_plain_text(row.get(key)))
            reply = self._find(tuple(worked)) or reply
        if not (flags.prompt_column or flags.response_column):
            if "input_ids" in row:
                return [_token_record(row, self.used)]
            name = self._find(TURNS)
            if name and (name != "contents" or isinstance(row[name], list)):
                return [self._chat(name, reply)]
            if "instances" in row:
                return self._instances()
            if "segments" in row and not reply and "text" not in row:
                return [self._segments()]
        question = self._question(QUESTION)
        if question and reply:
            return [self._single(question, reply)]
        if name := self._other_conversation(question, reply):
            return [self._chat(name, None if name == reply else reply)]
        if name := self._lone_prompt(question, reply):
            return [self._single(name, None)]
        if flags.response_column or ("text" in row and not reply and not question):
            return [self._text(flags.response_column or "text")]
        missing = "a reply" if question else "a prompt" if reply else "a prompt or a reply"
        raise UnknownLayoutError(f"no key holds {missing}. Use the keys of the other rows")

    def _find(self, keys: tuple[str, ...]) -> str | None:
        """The first of `keys` that the row has, unless the user gave it another job."""
        for name in keys:
            if name in self.row and name not in self._claimed:
                return name
        return None

    def _question(self, usual: tuple[str, ...]) -> str | None:
        return self._flags.prompt_column[0] if self._flags.prompt_column else self._find(usual)

    def _take(self, name: str) -> Any:
        if name not in self.used:
            self.used.append(name)
        return readable(self.row.get(name))

    def is_verbatim(self) -> bool:
        return "verbatim" in self.row and bool(truth(self._take("verbatim")))

    def _turns(self, name: str) -> tuple[Turn, ...]:
        return as_turns(self._take(name), name, self.rest)

    def _other_conversation(self, question: str | None, reply: str | None) -> str | None:
        """The key, whatever its name, that holds the row's turns."""
        keys = self._claimed[:1] or ([question] if question else self.row)
        for name in keys if "text" not in self.row or self._claimed else ():
            value = unpacked(self.row.get(name), name)
            if isinstance(value, list) and looks_like_turns(value):
                return name
        return None

    def _lone_prompt(self, question: str | None, reply: str | None) -> str | None:
        if self._needs_reply:
            return None
        if question:  # replies under a name that we do not know must not pass for none
            may_reply = any(map(_REPLY_LIKE.search, self.row.keys() - {question}))
            is_sure = self._flags.prompt_column or not self._reads_reply
            return question if is_sure or not may_reply else None
        [only, *others] = self._whole or ["text"]
        is_a_name = re.fullmatch(r"[^\W_]+(_[^\W_]+){0,2}", only)  # and not a first prompt
        return only if is_a_name and not (others or reply or only == "text") else None

    def _extras(self, keys: tuple[str, ...]) -> list[str]:
        """The text of those optional fields that are filled in and have no other job."""
        free = (name for name in keys if name not in self.used and self._find((name,)))
        return [
            system_text(value, name, self.rest) if name in SYSTEM else as_text(value, name)
            for name in free
            if not is_blank(value := self._take(name))
        ]

    def _preamble(self, with_context: bool = False) -> tuple[Turn, ...]:
        """Tool definitions, the system prompt, then any earlier exchanges given as `history`."""
        if _PREAMBLE.isdisjoint(self.row):
            return ()
        offered = [name for name in names.TOOLS if self._find((name,))]
        turns = [turn for name in offered for turn in tool_definitions(self._take(name), name)]
        keys = (*SYSTEM, "context") if with_context else SYSTEM
        if any(looks_like_turns(self.row.get(key)) for key in ("input", "output")):
            keys += ("instructions",)  # the system prompt in OpenAI's Responses
        system = self._extras(keys)
        # Gorilla's definitions are shown as text, since its replies call them as Python does.
        function = self.row["function"] if self._find(("function",)) else None
        function = parsed(function) if isinstance(function, str) else function
        if function and isinstance(function, list | dict):
            self._take("function")
            system.append(as_json(function, "function"))
        if text := "\n\n".join(system):
            turns.append(Turn("system", text))
        return (*turns, *self._history())

    def _history(self) -> tuple[Turn, ...]:
        if not self._find(("history",)) or is_blank(history := self._take("history")):
            return ()
        if looks_like_turns(unpacked(history, "history")):
            return self._turns("history")
        if not _is_list_of(list, history) or any(len(exchange) != 2 for exchange in history):
            raise RowError('"history" is not a list of [question, reply] lists. Make it one')
        texts = (as_text(text, "history") for exchange in history for text in exchange)
        return tuple(map(Turn, cycle(("user", "assistant")), texts))

    def _prompt(self, name: str, verbatim: bool = False) -> Prompt:
        value = unpacked(self._take(name), name)
        if len(self._flags.prompt_column) > 1:
            filled = [key for key in self._flags.prompt_column if not is_blank(self._take(key))]
            value = "\n\n".join(as_asked(as_text(self.row[key], key)) for key in filled)
        if isinstance(value, (list, dict)) and value:
            return self._preamble(with_context=True) + self._turns(name)
        self.question = "" if self._flags.prompt_column else name
        if verbatim:
            text = value if isinstance(value, str) and not value.strip() else as_text(value, name)
            before, text = self._preamble(), "\n\n".join([text, *self._extras(names.CONTEXT)])
            if any(turn.uses_tools for turn in before):  # only a template has a place for them
                return (*before, Turn("user", text))
            self.templated = before + ask(text)
            return "\n\n".join([*(turn.text for turn in before), text])
        if is_blank(value):
            if name == "instruction" and not is_blank(self.row.get("input")):
                return self._prompt("input")  # some Alpaca files put the whole question there
            if name == "input":
                raise RowError('"input" is empty, and there is no "instruction". Fill one in')
        self.lacks_instruction = name == "input" and not self._flags.prompt_column
        text = as_text(value, name)
        if is_transcript(text) and text.rstrip().endswith("\nAssistant:"):
            before, further, asked = self._preamble(with_context=True), [], transcript_turns(text)
        else:
            # Where a row has an instruction and a question, the question is its input.
            keys = (*names.CONTEXT, "question") if name == "instruction" else names.CONTEXT
            further = self._extras(keys)
            formatted = _FORMATTED.fullmatch(text)  # do not wrap it a second time
            asked = ask("\n\n".join([as_asked(formatted[1] if formatted else text), *further]))
            before = self._preamble()
        if name == "prompt" and self.is_raw:
            self._typed[before + asked] = (*before, Turn("user", "\n\n".join([text, *further])))
        return before + asked

    def _single(self, question: str, reply: str | None) -> Record:
        stands_alone = not reply and (self.is_raw or "completion" in self._whole)
        completes = question == "prompt" and (reply == "completion" or stands_alone)
        self.is_completion = completes and not self.is_verbatim()
        prompt = self._prompt(question, verbatim=completes or self.is_verbatim())
        if not reply and not isinstance(prompt, str):
            return self._conversation(prompt)
        return self._as_typed(self._answered(prompt, reply))

    def _as_typed(self, record: Record) -> Record:
        """With no template the model gets that prompt. The tidy one still decides the split."""
        typed = self._typed.get(record.prompt, record.prompt)
        if typed == record.prompt:
            return record
        return replace(record, prompt=typed, whole_prompt=record.prompt)

    def _answered(self, prompt: Prompt, name: str | None) -> Record:
        if not (name and self._reads_reply):
            return Record(prompt, "")
        value = unpacked(self._take(name), name)
        if isinstance(value, list | dict) and calls_in(as_json(value, name), tool_names(prompt)):
            value = as_json(value, name)
        self.answer_is_reply = name in ANSWER
        is_answer = name in (*ANSWER, "answers", self._flags.response_column)
        if is_answer and not looks_like_turns(value):
            value, *others = self._right_answers(value, name)
            self.other_answers = tuple(others)
        if is_answer and type(value) in (list, dict) and not looks_like_turns(value):
            if self._needs_reply:
                self.rest.notes.append(f'"{name}" is a list or an object, and is learned as JSON')
            self.answer, value = value, as_json(value, name)
        if not self._needs_reply and is_blank(value):
            return Record(prompt, "")
        is_a_turn = isinstance(value, dict) and looks_like_turns(value)
        if is_a_turn or (isinstance(value, list) and value and isinstance(value[0], dict)):
            context, turns = ask(prompt) if isinstance(prompt, str) else prompt, self._turns(name)
            if turns[: len(context)] == context:  # the reply restates the conversation
                turns = turns[len(context) :]
            muted = tuple(turn._replace(muted=turn.role == "assistant") for turn in context)
            return self._conversation(muted + turns)
        text = as_reply(value, name)
        reasoning = self._find(names.REASONING)
        if reasoning and "reasoning" not in self.rest.ignored and not isinstance(prompt, str):
            thought = self.row[reasoning]
            if isinstance(thought, str) and truth(thought) is None:
                thought = "".join(self._extras((reasoning,)))
                text = Turn("assistant", text, reasoning=thought).as_reply()
        return Record(prompt, text)

    def _chat(self, name: str, reply: str | None) -> Record:
        turns = self._preamble(with_context=True) + self._turns(name)
        if reply and turns and turns[-1].role == "user":
            return self._answered(turns, reply)
        return self._conversation(turns)

    def _conversation(self, turns: tuple[Turn, ...]) -> Record:
        if not self._needs_reply and turns and turns[-1].role in ("user", "tool"):
            return Record(turns, "")
        replies = [place for place, turn in enumerate(turns) if turn.role == "assistant"]
        if not replies:
            raise RowError(f'"{self.used[-1]}" has no assistant turn to learn. Add one')
        learned = [place for place in replies if not (turns[place].muted and self._reads_reply)]
        if not learned:
            raise RowError("every assistant turn is switched off. Remove the row")
        last, *dropped = turns[learned[-1] :]
        if dropped:
            self.rest.notes.append("turns after the last reply teach nothing and are left out")
        return Record(turns[: learned[-1]], last.as_reply(), ends=not last.continues)

    def _instances(self) -> list[Record]:
        instruction, instances = self._take("instruction"), self._take("instances")
        if not (instances and _is_list_of(dict, instances)):
            raise RowError('"instances" is not a list of objects with an "output". Make it one')
        shared = {name: self._take(name) for name in (*SYSTEM, "context") if name in self.row}
        records = []
        for given in instances:
            instance = self.rest.fields_of(given, "instances.")
            row = {**shared, **instance, "instruction": instruction}
            reader = RowReader(row, _NO_FLAGS, self._needs_reply)
            reader.rest = self.rest
            records.append(reader._single("instruction", "output"))
            if not all(self.rest.switches(instance, reader.used, "instances.").values()):
                raise RowError('"instances" has one that is switched off. Remove that one')
        return records

    def _segments(self) -> Record:
        """Stretches of text with no template, each marked as learned or not."""
        said = {"role": "assistant", "content": self._take("segments")}
        turns = as_turns([said], "segments", self.rest)
        if [turn.muted for turn in turns] not in ([True, False], [False]):
            raise RowError('"segments" is not one prompt and then one reply. Give it as "messages"')
        prompt = "".join(turn.text for turn in turns[:-1])
        return Record(prompt, as_reply(turns[-1].text, "segments"))

    def _text(self, name: str) -> Record:
        text = as_reply(self._take(name), name)
        self.question = "" if self._flags.response_column else name
        before = "".join(extra + "\n\n" for extra in self._extras((*SYSTEM, "context")))
        return Record("", before + text, kind="text")

    def _sides(self) -> tuple[str, str] | None:
        """The keys of the chosen and the rejected side, if the row is a pair."""
        row, named = self.row, self._flags.chosen_column
        chosen, rejected = named, self._flags.rejected_column
        if not (chosen or rejected or any(map(side_named, row))):
            return None
        better, worse = ([key for key in row if side_named(key) == side] for side in names.SIDES)
        chosen = chosen or self._find((*names.CHOSEN, *better))
        rejected = rejected or self._find((*names.REJECTED, *worse))
        if chosen and rejected:
            return chosen, rejected
        own = self._find(REPLY + TURNS)  # the row's own reply is then the chosen side
        name = chosen or rejected or ""
        value = row.get(name)
        is_verdict = name in ("chosen", "preferred", "rejected") and truth(value) is not None
        if not named and own and (is_blank(value) or is_verdict):
            return None
        if rejected:
            return own or "chosen", rejected
        return (chosen, "rejected") if chosen and (named or chosen in names.CHOSEN) else None

    def _pair(self, keys: tuple[str, str]) -> Record:
        values = [unpacked(self.row.get(name), name) for name in keys]
        transcripts = all(is_transcript(value) for value in values)
        given = self._question(tuple(name for name in TURNS + QUESTION if name not in keys))
        if transcripts or (not given and all(isinstance(value, str) for value in values)):
            return self._pair_of_texts(keys, transcripts)

        prompt: Prompt = ()
        self.states_prompt = True
        (earlier, chosen), (other, rejected) = (self._side(name) for name in keys)
        restated = any(turn.role == "user" for turn in earlier)  # the sides are whole conversations
        if given and not (restated and isinstance(unpacked(self.row.get(given), given), str)):
            prompt = self._prompt(given, self.is_verbatim())
        if earlier != other and (other or not restated):
            sides = f'"{keys[0]}" and "{keys[1]}"'
            raise RowError(f"{sides} differ before their last turn. Give both one prompt")
        if not isinstance(prompt, str):
            prompt = joined(prompt or self._preamble(with_context=True), earlier, chosen)
        if not prompt and not given:
            raise RowError('the pair has no prompt. Add a "prompt"')
        record = self._as_typed(Record(prompt, chosen, rejected))
        if "chosen_ids" in self.row and "rejected_ids" in self.row:
            first, second = (_as_ids(self._take(n), n) for n in ("chosen_ids", "rejected_ids"))
            record = replace(record, ids=(first, second))
            for name in self.row.keys() & {"chosen_stops", "rejected_stops"}:
                self._take(name)  # the ids say the same: a side that was cut off has no end token
        return record

    def _pair_of_texts(self, keys: tuple[str, str], transcripts: bool) -> Record:
        texts = [as_reply(self._take(name), name) for name in keys]
        check_markers(Record("", texts[0]), self.is_verbatim())
        prompt, chosen, rejected = part_texts(texts[0], texts[1], transcripts)
        if not isinstance(prompt, str):
            return Record(self._preamble(with_context=True) + prompt, chosen, rejected)
        others = self.row.keys() - {*self.used, *SYSTEM, "context"}
        if any(isinstance(v := self.row[key], str) and " " in v.strip() for key in others):
            raise UnknownLayoutError('the pair has no "prompt", but has other text. Rename it')
        self.opens_alike = not self.is_verbatim()
        if self.opens_alike and (may_be_chance(prompt) or self._whole.keys() & set(QUESTION)):
            raise RowError(NO_PROMPT)
        before = [turn.text for turn in self._preamble(with_context=True)]
        return Record("\n\n".join([*before, prompt]), chosen, rejected)

    def _side(self, name: str) -> tuple[tuple[Turn, ...], str]:
        """One side of a pair: the turns before its reply, and the reply."""
        value = unpacked(self._take(name), name)
        if not (isinstance(value, list | dict) and value):
            return (), as_reply(value, name)
        turns = self._turns(name)
        if not turns or turns[-1].role != "assistant":
            raise RowError(f'"{name}" does not end with an assistant turn. Add one')
        if turns[-1].muted:
            raise RowError(f'"{name}" ends with text that is switched off. Switch it on')
        return turns[:-1], turns[-1].as_reply()


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _as_ids(value: Any, name: str, ignore_allowed: bool = False) -> list[int]:
    if not isinstance(value, list) or not all(
        type(item) is int and (item >= 0 or (ignore_allowed and item == IGNORE)) for item in value
    ):
        raise RowError(f'"{name}" is not a list of token ids. Export the file again')
    return value


def _token_record(row: Row, used: list[str]) -> Record:
    """`used` receives the keys that were read."""
    name = next((key for key in _LABELS if isinstance(row.get(key), list)), "labels")
    used += [key for key in ("input_ids", name) if key in row]
    input_ids = _as_ids(row["input_ids"], "input_ids")
    labels = _as_ids(row.get(name, input_ids), name, ignore_allowed=True)
    if len(labels) != len(input_ids) or any(
        label not in (IGNORE, token) for token, label in zip(input_ids, labels, strict=True)
    ):
        raise RowError(f'"{name}" must repeat "input_ids", unshifted, or be -100. Make it so')
    for key, value in row.items():
        if _LEARNED.fullmatch(key.replace("_", "")):
            used.append(key)
            mask = list(map(truth, value)) if isinstance(value, list) else []
            if len(mask) != len(input_ids) or None in mask:
                raise RowError(f'"{key}" is not a 0 or a 1 for each of "input_ids". Make it so')
            labels = [label if on else IGNORE for label, on in zip(labels, mask, strict=True)]
        elif _PROMPT_LENGTH.fullmatch(key.replace("_", "")) and type(value) is int:
            used.append(key)
            labels = [IGNORE if place < value else label for place, label in enumerate(labels)]
        elif key != "attention_mask" and key.endswith(("mask", "masks")):
            raise RowError(
                f'"{key}" is a mask, which tools read in opposite ways. Name it "loss_mask", with '
                f"1 for each token to learn. If it makes no difference, pass --ignore-keys {key}"
            )
    if "attention_mask" in row:  # padding is neither read nor learned
        used.append("attention_mask")
        real = _as_ids(row["attention_mask"], "attention_mask")
        if len(real) != len(input_ids):
            raise RowError('"attention_mask" is not as long as "input_ids". Make it so')
        input_ids, labels = list(compress(input_ids, real)), list(compress(labels, real))
    if all(label == IGNORE for label in labels[1:]):
        raise RowError('"labels" or a mask leaves no token to learn. Remove the row')
    return Record("", "", kind="tokens", ids=(input_ids, labels))
