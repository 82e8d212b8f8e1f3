"""Accounts for the keys of a row, a turn or a part that no layout reads.

One rule serves at every depth. A key that says what to learn is obeyed. One that changes the
meaning in a way that we cannot follow is refused. Any other is listed.

Where a key may mean two things, one row cannot tell. So the file's rows are counted, and the user
is asked.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from support.console import excerpt
from support.errors import RowError, UserError
from support.rows.fields import is_blank, readable
from support.rows.files import Row, with_plain_keys
from support.rows.names import REPLY, is_a_reply
from support.rows.records import Prompt, Record

_LEARN = "(loss|train|training|trainable|learn|learnable|supervised?)"
# Matched against the whole key without its underscores. The first that fits decides.
_KINDS = {
    "off": (
        "(is)?(masked|maskout|skip|ignored?|excluded?|disabled|rejected|contextonly)"
        f"|(no|non|not|dont|donot|skip|ignore|exclude|disable|mask)(from|in|for)?{_LEARN}"
    ),
    "on": (
        "(should|do|is|to|use|used|compute|calculate|calc|apply|include|has|step|sample|example"
        f"|row|token|turn|message)?(for|in|on)?({_LEARN}|weights?)"
        "(on)?(weights?|scale|masks?|flag|turn|this|details?)?"
    ),
    "verdict": (
        "(kto)?labels?|kto(tag)?|thumbsup"
        "|(is)?(desirable|correct|good|accepted|approved|chosen|preferred|keep|include|enabled)"
    ),
    "mask": ".*masks?",
    "media": (
        "(input|chosen|rejected)?(image|img|picture|photo|screenshot|video|audio|speech(?=.))s?"
        r"(urls?|uris?|paths?|files?|filenames?|bytes|data|base64|b64|list|\d+)?|pixelvalues"
    ),
    "tools": "(tool|function)(s|calls?)",
    "choices": (
        r"(answer|mc|multiple)?(choice|option|ending|distractor)(s|list|[a-e]|\d)|candidates"
        r"|op[a-d]|mc\dtargets|multiplechoicetargets"
    ),
}
_YES = ("true", "yes", "y", "1", "1.0")
_NO = ("false", "no", "n", "0", "0.0")
_YES_OR_NO = ("yes", "no", "y", "n")
_ONLY_A_SWITCH = re.compile("weight|.loss|loss.|^train$|^kto")
_GOOD = ("good", "correct", "desirable", "chosen", "accepted")
_BAD = ("bad", "incorrect", "wrong", "undesirable", "rejected", "-1")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|wav|mp[34]|flac)$", re.IGNORECASE)
_AS_WEIGHT = 'Delete it, and put "weight": 0 on each turn or part that is not to be learned'

_FEW = 200  # different values, at most, in a column of classes
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")
_SENTENCES = re.compile(r".{100}|.*[.?!\u3002]\s*$", re.DOTALL)
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]")  # Thai, Lao, Japanese, Chinese


@lru_cache(maxsize=4096)
def _kind(key: str) -> str | None:
    joined = key.replace("_", "")
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, joined)), None)


def truth(value: Any) -> bool | None:
    """A yes or a no, as JSON or a spreadsheet spells it."""
    word = _word(value)
    return True if word in _YES else False if word in _NO else None


def _learns(key: str, value: Any) -> bool | None:
    """What a switch or a verdict says, if its value can be read so at all."""
    kind, word, said = _kind(key), _word(value), truth(value)
    if kind in ("on", "off") and said is not None:
        return said == (kind == "on")
    is_an_answer = key in ("label", "labels") and word in _YES_OR_NO  # as of a yes-no task
    if kind != "verdict" or is_an_answer:
        return None
    return word in _GOOD if word in _GOOD + _BAD else said


def may_be_class(key: str, value: Any) -> bool:
    """A row's "label", "approved" or "training" may say whether to learn it, or describe it."""
    if _kind(key) not in ("on", "off", "verdict") or isinstance(value, list | dict):
        return False
    is_sure = _ONLY_A_SWITCH.search(key) and _word(value) not in _YES_OR_NO
    return not (is_sure or is_blank(readable(value)))


def _word(value: Any) -> str:
    word = "" if isinstance(value, list | dict) else str(value).strip().lower()
    return re.sub(r"(?<=^[01])[.,]0+$", "", word) if len(word) < 40 else ""


def unseen_input(row: Row, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that hold something that the model would need, and is not shown."""
    return [k for k in keys if _kind(k) in ("media", "choices") and not is_blank(row[k])]


@dataclass
class Leftovers:
    """What there is to say about one row: its unused keys, and notes."""

    ignored: Collection[str] = ()  # --ignore-keys
    unused: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fields_of(self, item: Row, within: str = "") -> Row:
        """By plain key, and without those that are ignored. `within` is their path."""
        fields = with_plain_keys(item)
        self.unused += [within + key for key in fields if key in self.ignored]
        return {key: value for key, value in fields.items() if key not in self.ignored}

    def switches(self, fields: Row, used: Collection[str], within: str = "") -> dict[str, bool]:
        """The keys that say whether to learn this, and what each says."""
        found = {}
        for key, value in fields.items():
            if key in used or value is None:
                continue
            kind = "choices" if key == "a" and {"b", "c"} <= fields.keys() else _kind(key)
            if key in ("file_name", "filename") and _MEDIA_FILE.search(str(value)):
                kind = "media"
            if kind and is_blank(value):
                continue  # an empty cell says nothing
            if kind and (problem := _cannot_obey(kind, readable(value), bool(within))):
                remedy = f"If it makes no difference, pass --ignore-keys {key}"
                raise RowError(f'"{within}{key}" {problem}. {remedy}')
            if kind and (learns := _learns(key, value)) is not None:
                found[key] = learns
            else:
                self.unused.append(within + key)
        return found


def _cannot_obey(kind: str, value: Any, is_nested: bool) -> str | None:
    word, said = _word(value), truth(value)
    if kind == "media" and said is not False and word != "[]":
        return "holds an image or sound, and the model reads only text. Remove the row"
    if kind == "tools" and said is None and word != "[]":
        return 'is out of place. Give a row "tools", and an assistant turn "tool_calls"'
    if kind == "choices":
        return "holds choices, which the model is not shown. Move them into the question"
    if kind == "mask":
        return f"is a mask, which tools read in opposite ways. {_AS_WEIGHT}"
    if isinstance(value, list | dict) and (kind != "verdict" or bool in map(type, value)):
        return f"marks stretches of the text. {_AS_WEIGHT}"
    if kind in ("on", "off") and said is None and (is_nested or _NUMBER.fullmatch(word)):
        return f"is {excerpt(str(value), 20)}, but text is learned or not. Make it 1 or 0"
    return None


def _is_running_text(text: str) -> bool:
    """Unlike a name, a category, a date, a formula or JSON."""
    start = text[:300].lstrip()
    if start.startswith(("{", "[{", '["', "['")):
        return False
    if not start.isascii() and len(_UNSPACED.findall(start)) >= 8:
        return True
    words = start.split()
    plain = (word for word in words if not word.istitle())
    return len(words) >= 4 and sum(map(_is_word, plain)) >= 2


def _is_word(token: str) -> bool:
    return len(token) > 1 and token[0].isalpha() and not re.search(r"[\d_(=/]", token)


def _are_few(values: list[str]) -> bool:
    return len(set(values)) <= min(len(values) / 2, _FEW)


@dataclass
class _Column:
    place: str  # of its first value
    values: list[str] = field(default_factory=list)
    prompts: set[Prompt] = field(default_factory=set)
    new: list[str] = field(default_factory=list)  # the values that the row does not say elsewhere

    def is_part_of_prompt(self) -> bool:
        """It has words that tell the rows apart, unlike an id, a date or a category."""
        sample, different = self.new[:1000], set(self.new)
        if len(self.new) <= len(self.values) / 2:
            return False
        if len(different) > 2 * len(self.prompts):  # as beside "Translate this"
            has_words = (_is_running_text(t) or all(map(_is_word, t.split())) for t in sample)
            return sum(has_words) > len(sample) / 2
        are_passages = len(different) > 1 and any(map(_SENTENCES.match, sample))
        is_category = _are_few(self.new) and not are_passages
        return not is_category and sum(map(_is_running_text, sample)) > len(sample) / 2

    def is_class(self) -> bool:
        is_varied = len(set(self.values)) > 1 and not _DATE.match(self.values[0])
        return is_varied and _are_few(self.values)


class UnusedColumns:
    """One may hold half of the question, or beside a plain text, the class to learn."""

    def __init__(self) -> None:
        self._beside: defaultdict[str, dict[str, _Column]] = defaultdict(dict)
        self._order: list[str] = []

    def count(self, row: Row, beside: str, unused: set[str], prompt: Prompt, place: str) -> None:
        """`beside` is the key of the row's question, or of its plain text."""
        for key in unused:
            value = row[key][0] if isinstance(row[key], list) and row[key] else row[key]
            if is_blank(value) or isinstance(value, list | dict) or is_a_reply(key):
                continue
            if key not in self._beside[beside]:
                self._beside[beside][key] = _Column(place)
                self._order += row
            column = self._beside[beside][key]
            column.values.append(str(value))
            column.prompts.add(prompt)
            if isinstance(value, str) and not _repeats(value, row, beside, unused):
                column.new.append(value)

    def ask(self) -> None:
        for beside, columns in self._beside.items():
            is_needed = _Column.is_class if beside == "text" else _Column.is_part_of_prompt
            order = dict.fromkeys(self._order)
            if not (keys := [key for key in order if key in columns and is_needed(columns[key])]):
                continue
            if beside == "text":
                problem = f'"{excerpt(keys[0])}" has few values, and may be the answer to "text"'
                flags = f"text --response-column {keys[0]}"
            else:
                problem = f'the text in "{excerpt(", ".join(keys))}" may be part of the prompt'
                flags = " ".join(key for key in order if key in (*keys, beside))
            raise UserError(
                f"{columns[keys[0]].place}: {problem}, but would be left out. To include it, pass "
                f"--prompt-column {excerpt(flags)}. To leave it out, pass --ignore-keys "
                f"{excerpt(' '.join(keys))}."
            )


def _repeats(text: str, row: Row, question: str, unused: set[str]) -> bool:
    """Whether it is a part of what is read, or all of that in one piece, as Alpaca's "text" is."""
    read = {key: each.strip() for key, each in row.items() if isinstance(each, str)}
    if any(text.strip() in each for key, each in read.items() if key not in unused):
        return True
    reply = next((str(row[key]).strip() for key in (*REPLY, "chosen") if key in row), "")
    return bool(reply and read.get(question)) and reply in text.partition(read[question])[2]


class Labels:
    """A "label" of 0, or an "approved" of "no", is a class, or is a verdict on the row."""

    def __init__(self, meaning: str | None) -> None:
        self._meaning = meaning
        self._doubted: list[tuple[list[Record], str, str, Any]] = []
        self._classes: set[str] = set()

    def count(self, key: str, label: Any, records: list[Record], place: str) -> None:
        said, first = _learns(key, label), records[0]
        if not self._meaning:
            is_of_a_text = first.kind == "text" and key == "label" and not isinstance(label, bool)
            if is_of_a_text or (said is None and _word(label).isdecimal()):
                self._classes.add(key)  # beside a 2, a 0 is no verdict
            if _kind(key) == "verdict" and not first.has_reply:
                return
        if said is False and self._meaning != "class":
            self._doubted.append((records, place, key, label))

    def marked_bad(self) -> Iterator[tuple[list[Record], str, str]]:
        """Each row to leave out, with its place and the key that says so."""
        for records, place, key, label in self._doubted:
            if self._meaning:
                yield records, place, key
            elif key not in self._classes:
                raise UserError(
                    f'{place}: "{key}" is {label}, which may be a class, or may say not to learn '
                    "the row. To learn every row, pass --label-is class. To leave such rows out, "
                    "pass --label-is verdict."
                )
