"""What every step does first: fill in settings from run.json, read the data, and split it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from support.checkpoint.opening import Checkpoint, open_checkpoint
from support.checkpoint.recipe import FREE, Recipe, fingerprint
from support.checkpoint.run_file import RunFile, read_run
from support.console import count, say, warn
from support.data.inheriting import as_resumed, for_another_file, inherit
from support.data.lengths import fit_rows, reply_limit
from support.errors import UserError
from support.lm.template_check import check_against_model
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer
from support.rows.reading import SHIPPED_DATA, DataFile, Takes, find_data, read_data_file
from support.rows.records import DEMO_PROMPTS, Prompt, Record, ask, prompt_text, with_system
from support.rows.sources import full_path
from support.settings import USUAL_REPLY, DataSettings, filled_in, is_sharded, unset

VAL_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class Data:
    settings: Any  # the script's own, with every default filled in
    defaults: dict[str, Any]  # those that were
    parent: RunFile | None  # the run that made the model to start from
    template: Template
    train: list[Record]
    held_out: list[Record]
    facts: Recipe  # fingerprints of the rows and of any reward, for --resume to compare
    check: Sequence[Record] = ()  # training prompts that the run sets aside to check itself on
    scored: Sequence[Record] = ()  # the validation prompts that it answers at each validation
    reply_limit: int | None = None  # tokens that a reply needs, here or in an earlier run's data
    rows: Sequence[Record] = ()  # all of --data that fit, in its own order
    files: Sequence[Path] = ()  # that they were read from
    tools: Any = None  # that --tools names
    resumed: Recipe = field(default_factory=dict)  # of the run that --resume goes on with


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a method asks of its rows."""

    keep_template: bool = False  # else a model that has seen no template yet is given one
    reply: bool = True  # else a row may be a prompt alone. Its reply is then "".
    may_mix: bool = False  # rows with no reply are no fault among rows that have one
    held_out_reply: bool = True  # as `reply`, for the rows of --val-data
    reward_takes: Takes | None = None  # such columns are not listed as unused
    tools: Any = None  # every row is to offer these


def load_data(settings: DataSettings, model: str | Path, **needs: Any) -> Data:
    """The rows, split in two, and the settings, resolved."""
    return with_defaults(read_and_split(settings, model, Needs(**needs)), settings)


def read_and_split(given: DataSettings, model: str | Path, needs: Needs) -> Data:
    """The defaults that depend on the rows are left for `with_defaults`."""
    (settings, defaults, resumed), parent = as_resumed(given), read_run(model)
    settings, file, start = _read(settings, given.system, model, parent, needs)
    train, held_out, val_file = split_rows(file, settings, parent, needs, at_least_one=True)
    if tools := needs.tools:
        parts = file.records, train, held_out
        file.records, train, held_out = (list(map(tools.added_to, rows)) for rows in parts)
        tools.check(start.template, train if needs.reply else ())
    template, contents = start.template, [(r.key, r.reply, r.rejected) for r in held_out]
    for rows, path in ((train, file.path), (held_out, settings.val_data or file.path)):
        check_characters(path, rows, template.tokenizer)
        check_against_model(template, rows, path, keep_reasoning=needs.reply)
    if val_file and not needs.held_out_reply and not any(r.answer_is_reply for r in train):
        # The model learns to write something else, such as a query whose result is the answer.
        held_out = [replace(r, reply="") if r.answer_is_reply else r for r in held_out]

    rows_read, max_length = len(file.records), settings.max_length or start.context
    train, held_out = _that_fit(file, train, held_out if val_file else None, start, max_length)
    facts = {
        "data": file.fingerprint,
        "val_data": val_file and val_file.fingerprint,
        "held_out": fingerprint(contents) if held_out else "",
        "rows_left_out": rows_read - len(file.records),
        "tools_file": tools and tools.fingerprint,
    }
    if file.templated_completions or file.bare_completions:
        facts["templated_completions"] = bool(file.templated_completions)
    system = given.system or _shared_system(file.records) or settings.system
    known = {"template": template.name, "system": system, "max_length": max_length}
    return Data(
        settings=replace(with_full_paths(settings), **known),
        defaults=defaults,
        parent=parent,
        template=template,
        train=train,
        held_out=held_out,
        facts=facts,
        reply_limit=start.limit_with(settings, train),
        tools=tools,
        rows=file.records,
        files=file.files,
        resumed=resumed,
    )


def _read(
    asked: Any, system: str | None, model: str | Path, parent: RunFile | None, needs: Needs
) -> tuple[Any, DataFile, Checkpoint]:
    """The inherited settings, the file, and the model with the template that suits both."""
    settings = inherit(asked, parent, model)
    file = read_data_file(settings.data, settings, needs.reply, needs.may_mix)
    # With no template a prompt is as typed, but the choice of one goes by its tidy turns.
    tidied = [replace(r, prompt=r.whole_prompt) if r.whole_prompt else r for r in file.records]
    to_teach = () if needs.keep_template and parent else tidied
    start = open_checkpoint(model, asked.template, to_teach, system)
    is_as_typed = file.bare_completions or any(record.whole_prompt for record in file.records)
    if is_as_typed and start.template.name != "none":  # other rows called for one
        settings = replace(settings, template=start.template.name)
        file = read_data_file(settings.data, settings, needs.reply, needs.may_mix)
    file.describe(needs.reward_takes)
    if settings.max_length and settings.max_length > start.context:
        raise UserError(
            f"--max-length is {settings.max_length}, but {model} reads {start.context} tokens. "
            "Lower it."
        )
    return settings, file, start


def _that_fit(
    file: DataFile, train: list[Record], others: list[Record] | None, start: Checkpoint, limit: int
) -> tuple[list[Record], list[Record]]:
    """`others` are the rows of --val-data. The file keeps those that fit, in its own order."""
    may_cut, keys = limit < start.context, {record.key for record in train}
    file.records = fit_rows(file.records, start.template, limit, may_cut)
    if not (train := [record for record in file.records if record.key in keys]):
        remedy = "Raise --max-length" if may_cut else "Choose a --model with a longer context"
        raise UserError(f"No training row of {file.path} fits {limit:,} tokens. {remedy}.")
    if others is None:
        return train, [record for record in file.records if record.key not in keys]
    return train, fit_rows(others, start.template, limit, may_cut, "validation row")


def with_defaults(data: Data, given: DataSettings, reward: Any = None) -> Data:
    """Fill in the settings that follow from the rows, and set aside the prompts to check on."""
    if data.resumed.get("held_out", data.facts["held_out"]) != data.facts["held_out"]:
        # The file now gives other rows, and the steps so far may have trained on any of them.
        train = data.train + ([] if data.settings.val_data else data.held_out)
        data = replace(data, train=train, held_out=[], facts=data.facts | {"held_out": ""})
    template, train, held_out = data.template, data.train, data.held_out
    say(f"{len(train):,} to train on, {len(held_out):,} held out. Template: {template.name}.")

    # A run that was told to write longer replies, as to reason before a number, hands that on.
    needed = reply_limit(train + held_out, template, with_calls=bool(data.tools))
    asked = vars(given).get("max_new_tokens")
    limits = needed, asked, reward and reward.reply_tokens, data.reply_limit
    room = max(filter(None, limits), default=None)
    usual = {"max_new_tokens": room or USUAL_REPLY}
    usual |= data.settings.dependent_defaults(train, reward)
    resumed = {name: data.defaults[name] for name in unset(given) if name in data.defaults}
    settings = replace(filled_in(data.settings, usual), **resumed)
    data = replace(data, settings=settings, defaults=chosen_defaults(given, settings))
    train, check = set_aside(train, _prompts_to_check(data))
    facts = data.facts | ({"reward_file": reward.fingerprint} if reward else {})
    return replace(data, train=train, check=check, reply_limit=room, facts=facts)


def _prompts_to_check(data: Data) -> int:
    """Says so if the run should check itself and cannot."""
    wanted = getattr(data.settings, "check_prompts", 0)
    is_default = "check_prompts" in data.defaults and not data.settings.keep_best
    prompts = len({row.key for row in data.train}) if wanted or is_default else 0
    if wanted and is_sharded() and data.settings.reward:  # with no reward, the loss will do
        cause = "a sharded model writes no replies for the reward to score"
    elif prompts == 1 or (is_default and not wanted and prompts < 5):
        cause = "there are too few prompts to spare any for selection"
    else:
        return wanted
    warn(f"{cause}, so the run keeps its last weights.")
    return 0


def set_aside(records: Sequence[Record], prompts: int) -> tuple[list[Record], list[Record]]:
    """The rows to train on, and one row each for that many prompts. Their order plays no part."""
    by_key = {record.key: record for record in records} if prompts else {}
    chosen = sorted(by_key, key=fingerprint)[: min(prompts, len(by_key) - 1)]
    keys = set(chosen)
    return [r for r in records if not keys or r.key not in keys], [by_key[key] for key in chosen]


def _shared_system(records: list[Record]) -> str | None:
    """A system prompt that every row has is part of how the model is to be used."""
    turns = (() if isinstance(record.prompt, str) else record.prompt for record in records)
    found = (next((turn.text for turn in own if turn.role == "system"), None) for own in turns)
    first = next(found, None)
    return first if first and all(text == first for text in found) else None


def with_full_paths(settings: Any) -> Any:
    """And with what is held out said one way or the other."""
    settings = replace(settings, data=[full_path(find_data(path)) for path in settings.data])
    if getattr(settings, "tools", None):
        settings = replace(settings, tools=settings.tools.resolve())
    if settings.val_data:
        return replace(settings, val_data=full_path(find_data(settings.val_data)))
    return filled_in(settings, {"val_fraction": VAL_FRACTION})


def chosen_defaults(given: DataSettings, resolved: DataSettings) -> dict[str, Any]:
    """A resumed run takes these again, so that it does not depend on what the defaults are then."""
    return {name: getattr(resolved, name) for name in unset(given) if name not in FREE}


def check_characters(path: Path, records: list[Record], tokenizer: Tokenizer) -> None:
    """Names the row, where the tokenizer itself could name only the character."""
    for record in records if tokenizer.characters else ():
        text = prompt_text(record.prompt) + record.reply + (record.rejected or "")
        tokenizer.check_characters(text, f"{record.place(path)}: ")


def sample_prompt(record: Record, template: Template, settings: DataSettings) -> Prompt:
    """A prompt to watch the model answer as it trains: the record's, or for our data a new one."""
    if settings.data == (SHIPPED_DATA,):
        return with_system(ask(DEMO_PROMPTS[0]), settings.system)
    if record.kind == "tokens" and record.ids:
        opening = record.ids[0][: max(record.first_learned, 4)]
        return template.tokenizer.decode(opening)
    return record.prompt if record.kind == "reply" else " ".join(record.reply[:80].split(" ")[:5])


def stored_keys(records: Iterable[Record]) -> set[str]:
    """What run.json holds of these rows, for Record.is_among to know them by."""
    return {key for record in records for key in record.keys}


def is_held_out(key: str, fraction: float) -> bool:
    """A key is a hash, so as a number between 0 and 1 it is a fair draw that never changes."""
    return int(key, 16) / 16 ** len(key) < fraction


def split_rows(
    file: DataFile,
    settings: DataSettings,
    parent: RunFile | None,
    needs: Needs,
    at_least_one: bool = False,  # hold out a prompt even if none falls in the share
) -> tuple[list[Record], list[Record], DataFile | None]:
    """The rows to train on, those that are held out, and any file of --val-data."""
    val_file = None
    if settings.val_data:
        reading = for_another_file(settings, parent, settings.val_data)
        val_file = read_data_file(settings.val_data, reading, needs.reply and needs.held_out_reply)
        val_file.describe(needs.reward_takes)
        theirs = {key for record in val_file.records for key in record.all_keys}
        keys = {record.key for record in file.records if not theirs.isdisjoint(record.keys)}
    else:
        fraction = VAL_FRACTION if settings.val_fraction is None else settings.val_fraction
        keys = _held_out_keys(file.records, fraction, parent, at_least_one) if fraction else set()
    train = [record for record in file.records if record.key not in keys]
    held_out = [record for record in file.records if record.key in keys]
    if not train:
        raise UserError(
            f"Every row of {file.path} is held out. Add rows, or pass --val-fraction 0."
        )
    if val_file and held_out:
        warn(f"left out {count(len(held_out), 'training row')} whose prompt is also in --val-data.")
    return train, val_file.records if val_file else held_out, val_file


def _held_out_keys(
    records: list[Record], fraction: float, parent: RunFile | None, at_least_one: bool
) -> set[str]:
    keys, every = set[str](), {record.key for record in records}
    if parent:  # once held out, always. And no other split takes what it may have trained on.
        earlier = set(parent.held_out)
        keys = {record.key for record in records if record.is_among(earlier)}
        every -= {record.key for record in records if parent.has_opening_of(record)}
    keys |= {key for key in every if is_held_out(key, fraction)}
    if not keys and at_least_one and len(every) > 1:  # the one that a larger share would take first
        seen = {record.key for record in records if parent and parent.has_trained_on(record)}
        keys = set(sorted(every - seen)[:1])
    if not keys:
        warn("no prompt could be held out, so there is no validation. Add rows, or --val-data.")
    return keys
