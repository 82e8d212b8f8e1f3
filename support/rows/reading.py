"""Reads all of --data into records, and accounts for every row of it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from support.console import count, excerpt, say, warn
from support.errors import RowError, UserError
from support.rows.fields import as_text, with_numbers
from support.rows.files import Row, with_plain_keys
from support.rows.layouts import NO_PROMPT, RowReader, UnknownLayoutError, named_columns
from support.rows.markers import check_markers, refuse_second_template
from support.rows.meanings import Labels, UnusedColumns, unseen_input
from support.rows.names import QUESTION, REPLY, plain_key
from support.rows.records import Prompt, Record, text_passages, with_split_keys, with_system
from support.rows.sources import Part, open_parts
from support.settings import DataSettings

PROJECT = Path(__file__).resolve().parents[2]
SHIPPED_DATA = PROJECT / "training_data.jsonl"
SHIPPED_PAIRS = PROJECT / "preference_data.jsonl"
FAULTS_SHOWN = 5
MAX_FAULTS = 100_000  # the reading stops there, unless they are skipped and a tenth is good

Source = Path | str | Sequence[Path | str]
Takes = Callable[[str], bool]  # whether a reward takes the column with this plain key

# The first of these keys that a row uses names its layout.
_LAYOUTS = {
    "preferred_output": "OpenAI pairs",
    "chosen": "preference pairs",
    "input_ids": "token ids",
    "messages": "OpenAI messages",
    "conversations": "ShareGPT",
    "contents": "Gemini",
    "instances": "self-instruct",
    "completion": "prompt/completion",
    "answer": "question/answer",
    "answers": "SQuAD",
    "output": "Alpaca",
    "context": "Dolly",
    "response": "instruction/response",
    "text": "text",
}
_NO_INSTRUCTION = 'there is no "instruction", as other rows have, so "input" alone is the prompt'
_SWITCHED_OFF = (
    '"{key}" says not to learn the reply, so the row is left out. If it means something else, '
    "pass --ignore-keys {key}"
)


@dataclass
class DataFile:
    path: Path  # the first, if --data names several
    fingerprint: str = ""
    records: list[Record] = field(default_factory=list)
    rows: int = 0
    layouts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    unread_keys: set[str] = field(default_factory=set)
    files: list[Path] = field(default_factory=list)  # every one that was read
    notes: list[str] = field(default_factory=list)
    templated_completions: int = 0  # prompt/completion rows that were given the template
    bare_completions: int = 0  # and those that were not

    def describe(self, reward_takes: Takes | None = None) -> None:
        layouts = "; ".join(
            name if len(self.layouts) == 1 else f"{rows:,} {name}"
            for name, rows in self.layouts.most_common(FAULTS_SHOWN)
        )
        names = excerpt(", ".join(path.name for path in self.files or [self.path]))
        several = f"{len(self.files):,} files: " * (len(self.files) > 1)
        say(f"Read {count(self.rows, 'row')} from {several}{names}. Layout: {layouts}.")
        if self.faults:
            warn(f"skipped {count(len(self.faults), 'bad row')}:")
            for fault in self.faults[:FAULTS_SHOWN]:
                say(f"  {fault}.")
        if unused := [key for key in self.unread_keys if not (reward_takes and reward_takes(key))]:
            warn(f"these keys are not used: {excerpt(', '.join(sorted(unused)), 1000)}.")
        for note in self.notes:
            warn(note)


def find_data(path: Path | str) -> Path:
    """The shipped files are found by name from any working directory."""
    for shipped in (SHIPPED_DATA, SHIPPED_PAIRS):
        if str(path) == shipped.name and not Path(path).exists():
            return shipped
    return Path(path).expanduser()


def is_shipped(path: Path) -> bool:
    return path in (SHIPPED_DATA, SHIPPED_PAIRS) or path.parent == PROJECT / "support" / "data"


def data_paths(source: Source) -> list[Path]:
    return list(map(find_data, [source] if isinstance(source, str | Path) else source))


def _with_plain_names(settings: DataSettings) -> DataSettings:
    plain: dict[str, Any] = {}
    for flag in ("prompt_column", "ignore_keys"):
        plain[flag] = tuple(map(plain_key, getattr(settings, flag)))
    for flag in ("response_column", "chosen_column", "rejected_column"):
        plain[flag] = plain_key(getattr(settings, flag) or "") or None
    return replace(settings, **plain)


def first_keys(source: Source, settings: DataSettings) -> set[str]:
    """The plain keys of the first row. A fault is left for the reading proper to report."""
    with suppress(UserError):
        rows = (row for part in _Reading(source, settings).parts for _, row in part.rows)
        return set(map(plain_key, next((row for row in rows if isinstance(row, dict)), ())))
    return set()


def read_data_file(
    path: Source,
    settings: DataSettings | None = None,
    needs_reply: bool = True,
    may_mix: bool = False,
) -> DataFile:
    """Without `needs_reply`, a row may be a prompt alone. Its reply is then ""."""
    file = _Reading(path, settings or DataSettings(), needs_reply).records()
    if not (needs_reply or may_mix) and len({bool(r.reply or r.ids) for r in file.records}) > 1:
        # Every step must see the same rows in a file that SFT can read, faults and all.
        with suppress(UserError):
            return read_data_file(path, settings)
    file.records = with_split_keys(file.records)
    return file


def read_prompts(path: Source, settings: DataSettings | None = None) -> list[tuple[Row, Prompt]]:
    """Every row's own fields and its prompt, in the input's order. No row is ever left out.

    A plain text has one prompt to a line.
    """
    return _Reading(path, settings or DataSettings(), needs_reply=False, may_skip=False).prompts()


class _Reading:
    """One pass over the rows, which gathers their faults and notes."""

    def __init__(
        self, source: Source, flags: DataSettings, needs_reply: bool = True, may_skip: bool = True
    ) -> None:
        self._flags, self._needs_reply = _with_plain_names(flags), needs_reply
        self._may_skip, self._has_template = may_skip, flags.template not in (None, "none")
        self.file, self._named = DataFile(data_paths(source)[0]), named_columns(self._flags)
        self.parts = open_parts(data_paths(source), self._named, self.file.notes)
        self._labels, self._unused = Labels(flags.label_is), UnusedColumns()
        self._layouts: Counter[tuple[str, ...]] = Counter()  # any name, then the keys that are used
        self._unknown: list[str] = []  # what to say of each row whose layout is not known
        self._faulty: dict[str, None] = {}  # the files that have bad rows
        self._noted: defaultdict[str, list[str]] = defaultdict(list)  # the places of each note
        self._left_out: set[int] = set()  # ids of records that later rows showed to be unfit

    def records(self) -> DataFile:
        file, fingerprints = self.file, []
        for part in self.parts:
            file.files.append(part.path)
            self._read_text(part) if part.text else self._read_rows(part)
            fingerprints.append(part.tally.digest.hexdigest())
        together = hashlib.sha256("".join(fingerprints).encode()).hexdigest()
        file.fingerprint = fingerprints[0] if len(fingerprints) == 1 else together

        for (name, *used), rows in self._layouts.items():
            name = name or next((_LAYOUTS[key] for key in _LAYOUTS if key in used), "columns")
            file.layouts[f"{name} ({', '.join(used)})"] += rows
        is_instructed = any("instruction" in used for used in self._layouts)
        if not is_instructed or len(self._noted[_NO_INSTRUCTION]) in (0, self._layouts.total()):
            self._noted.pop(_NO_INSTRUCTION, None)
        file.unread_keys.discard("default_system")
        self._finish(usable=bool(file.records))
        if not file.records:
            raise UserError(f"{file.path} leaves nothing to learn: {' '.join(file.notes)}")
        return file

    def prompts(self) -> list[tuple[Row, Prompt]]:
        found: list[tuple[Row, Prompt]] = []
        for part in self.parts:
            lines = enumerate(part.text.split("\n"), start=1)
            rows = ((number, {"prompt": line}) for number, line in lines if line.strip())
            for line, row in rows if part.text else part.rows:
                try:
                    reader = self._reader(row)
                    prompts = [self._prompt(each, reader) for each in reader.prompts()]
                    found += [(with_numbers(row), prompt) for prompt in prompts]
                except RowError as fault:
                    self._fail(part, line, row, fault)
                    continue
                place = f"{part.path.name}, {part.unit} {line}"
                if reader.question != "text":  # which is the prompt here, whatever stands beside it
                    self._count_unused(reader, prompts[-1], place)
                for key in unseen_input(reader.row, reader.row.keys() - reader.used):
                    self._noted[f'"{key}" is not shown to the model'].append(place)
        self._finish(usable=bool(found))
        for note in self.file.notes:
            warn(note)
        return found

    def _read_text(self, part: Part) -> None:
        passages = [replace(each, origin=f"{part.path}, line") for each in text_passages(part.text)]
        self.file.records += passages
        self.file.rows += len(passages)
        self.file.layouts["plain text, a passage to a row"] += len(passages)
        try:
            check_markers(passages[0], is_meant=False)
        except RowError:
            raise UserError(
                f"{part.path} is already templated, and its markers would be learned as plain "
                'text. Save it as JSON Lines, with the turns as "messages". To learn it as it '
                'stands, give each row a "text" and "verbatim": true.'
            ) from None

    def _read_rows(self, part: Part) -> None:
        opening_alike: list[Record] = []
        states_prompts, origin = False, f"{part.path}, {part.unit}"
        for line, row in part.rows:
            try:
                reader = self._reader(row)
                records = [self._record(each, reader, line, origin) for each in reader.records()]
            except RowError as fault:
                self._fail(part, line, row, fault)
                continue
            self._account_for(reader, records, f"{part.path.name}, {part.unit} {line}")
            if not reader.switched_off:
                self.file.records += records
                opening_alike += records * reader.opens_alike
                states_prompts |= reader.states_prompt
        for record in opening_alike if states_prompts else ():  # then these have lost theirs
            self._left_out.add(id(record))
            self._fail(part, record.line, {}, RowError(NO_PROMPT))

    def _reader(self, row: Row | RowError) -> RowReader:
        self.file.rows += 1
        if isinstance(row, RowError):
            raise row
        return RowReader(row, self._flags, self._needs_reply)

    def _prompt(self, prompt: Prompt, reader: RowReader) -> Prompt:
        """A row's prompt, as --template and --system make it."""
        if reader.is_completion and isinstance(prompt, str):
            prompt = reader.templated if self._has_template else prompt
            self.file.templated_completions += self._has_template
            self.file.bare_completions += not self._has_template
        if not (reader.is_raw or reader.is_verbatim()):
            refuse_second_template(prompt, reader.is_completion)
        return self._behind_system(prompt, reader)

    def _record(self, read: Record, reader: RowReader, line: int, origin: str) -> Record:
        """What the layout `read`, as the settings make it."""
        prompt = self._prompt(read.prompt, reader) if read.kind == "reply" else read.prompt
        reply, rejected = read.reply, read.rejected
        completes = reader.is_completion or (rejected is not None and not read.ids)
        runs_on = reader.is_raw or isinstance(prompt, str) or (prompt and prompt[-1].continues)
        if completes and not runs_on:  # the space that joins a reply to its prompt has no place
            reply, rejected = _unspaced(reply), rejected and _unspaced(rejected)
        is_templated = self._has_template and reader.is_completion and isinstance(read.prompt, str)
        return Record(
            prompt,
            reply,
            rejected,
            read.kind,
            read.ends,
            read.ids,
            line,
            origin,
            whole_prompt=read.whole_prompt,
            bare_prompt=self._behind_system(read.prompt, reader) if is_templated else (),
            bare_reply=read.reply,
            cells=(_shared_names(tuple(reader.given)), *reader.given.values()),
            given_answer=reply if reader.answer is None else reader.answer,
            other_answers=reader.other_answers,
            answer_is_reply=reader.answer_is_reply,
        )

    def _behind_system(self, prompt: Prompt, reader: RowReader) -> Prompt:
        system = self._flags.system
        if system is None and "default_system" in reader.row:  # of saved pairs
            system = as_text(reader.row["default_system"], "default_system")
        # A system prompt of the row's own is already part of a bare completion's text.
        has_own = isinstance(prompt, str) and any(t.role == "system" for t in reader.templated)
        return with_system(prompt, system) if system and not has_own else prompt

    def _account_for(self, reader: RowReader, records: list[Record], place: str) -> None:
        notes, first = reader.rest.notes, records[0]
        if reader.unclear_list and reader.unclear_list in reader.used:
            raise UserError(
                f'{place}: "{reader.unclear_list}" is a list. If each item is a right answer, pass '
                "--answer-list several. If the whole list is the answer, pass --answer-list one."
            )
        if reader.switched_off:
            notes = [_SWITCHED_OFF.format(key=reader.switched_off)]
        else:
            self._count_unused(reader, first.prompt, place)
            for key in reader.labels:
                self._labels.count(key, reader.row[key], records, place)
        for note in dict.fromkeys(notes + [_NO_INSTRUCTION] * reader.lacks_instruction):
            self._noted[note].append(place)
        name = "prompts alone" if first.kind == "reply" and not first.reply else ""
        if first.rejected is not None and "preferred_output" not in reader.used:
            name = "preference pairs"
        self._layouts[name, *reader.used] += 1
        self.file.unread_keys.update(reader.rest.unused)

    def _count_unused(self, reader: RowReader, prompt: Prompt, place: str) -> None:
        if reader.question and self._flags.other_text != "ignore":
            unused = reader.row.keys() - {*reader.used, *self._named, "default_system"}
            if reader.question != "text" or self._flags.label_is == "verdict":
                unused.difference_update(reader.labels)
            self._unused.count(reader.row, reader.question, unused, prompt, place)

    def _fail(self, part: Part, line: int, row: Row | RowError, fault: RowError) -> None:
        place = f"{part.path}, {part.unit} {line}"
        self.file.faults.append(f"{place}: {fault}")
        self._faulty[str(part.path)] = None
        if isinstance(fault, UnknownLayoutError) and isinstance(row, dict):
            problem = _unknown_layout(row, self._flags, part.is_table, self._needs_reply)
            self._unknown.append(f"{place}: {problem}")
        faults, rows = len(self.file.faults), self.file.rows
        skips = self._flags.skip_bad_rows and self._may_skip and faults < 0.9 * rows
        if faults >= MAX_FAULTS and not skips:
            if len(self._unknown) > 0.9 * rows:
                raise UserError(self._unknown[0])
            raise self._bad_rows(f"among the first {rows:,}, so the rest is not read. Mend them.")

    def _bad_rows(self, more: str) -> UserError:
        faults, verb = self.file.faults, "has" if len(self._faulty) == 1 else "have"
        lines = [f"{excerpt(', '.join(self._faulty), 1000)} {verb} {len(faults):,} bad rows {more}"]
        lines += [f"  {fault}." for fault in faults[:FAULTS_SHOWN]]
        if len(faults) > FAULTS_SHOWN:
            lines.append(f"  ... and {len(faults) - FAULTS_SHOWN:,} more.")
        return UserError("\n".join(lines))

    def _finish(self, usable: bool) -> None:
        file, may_skip = self.file, usable and self._may_skip
        if not file.rows:
            raise UserError(f"{file.path} has no rows. Add at least one.")
        if len(self._unknown) > len(file.faults) / 2 and not usable:
            raise UserError("\nNote: ".join([self._unknown[0], *file.notes]))
        if file.faults and not (self._flags.skip_bad_rows and may_skip):
            skip = ", or pass --skip-bad-rows." if may_skip else "."
            if len(file.faults) == 1:
                raise UserError(file.faults[0] + skip)
            remedy = f"Mend them{skip}" if usable else "No row can be used."
            of_all = f"of {file.rows:,}" if len(file.files) < 2 else f"of the {file.rows:,} read"
            raise self._bad_rows(f"{of_all}. {remedy}")
        self._unused.ask()
        for records, place, key in self._labels.marked_bad():
            self._left_out.update(map(id, records))
            file.unread_keys.discard(key)
            self._noted[_SWITCHED_OFF.format(key=key)].append(place)
        file.records = [record for record in file.records if id(record) not in self._left_out]
        for text, places in self._noted.items():
            file.notes.append(f"in {count(len(places), 'row')} (first: {places[0]}) {text}.")


def _unspaced(reply: str) -> str:
    """Several spaces are an indent."""
    is_spaced = type(reply) is str and reply.startswith(" ") and not reply.startswith("  ")
    return reply[1:] if is_spaced else reply


@lru_cache(maxsize=1024)
def _shared_names(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(plain_key, keys))


def _unknown_layout(row: Row, flags: DataSettings, is_table: bool, needs_reply: bool) -> str:
    keys = with_plain_keys(row)
    for key, value in keys.items():
        is_nested = isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)
        if is_nested and not keys.keys() & {*QUESTION, *REPLY}:
            return (
                f'"{excerpt(key)}" holds a list. If those are rows, write each on a line '
                'of its own. If they are turns, give each a "role" and a "content".'
            )
    absent = [name for name in named_columns(flags) if name not in keys]
    problem = f'there is no "{absent[0]}"' if absent else "the layout is not recognised"
    if not absent and needs_reply and (flags.prompt_column or keys.keys() & set(QUESTION)):
        problem = "the rows have a prompt, but this step needs a reply too, and no key holds one"
        if len(keys) == 1:
            return f'{problem}. Add a "response" to each.'
    advice = "Name the prompt with --prompt-column, and any answer with --response-column."
    if needs_reply:
        pairs = "for pairs, --chosen-column and --rejected-column"
        advice = f"Name the fields with --prompt-column and --response-column ({pairs})."
    header = " The column names must be the first row, with no title above." * is_table
    found = excerpt(", ".join(keys)) or "none"
    return f"{problem}. Keys found: {found}. {advice}{header}"
