"""What every step does first: fill in settings from run.json, read the data, and split it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from support.console import count, say, warn
from support.errors import UserError
from support.lm.decoding import context_length
from support.lm.models import load_config
from support.lm.template_check import check_against_model
from support.lm.templates import Template, default_template
from support.lm.tokenizer import Tokenizer, read_tokenizer
from support.rows.reading import SHIPPED_DATA, DataFile, find_data, read_data_file
from support.rows.records import DEMO_PROMPTS, Prompt, Record, ask, prompt_text, with_system
from support.rows.sources import full_path
from support.run.editions import read_training_file
from support.run.inheriting import for_another_file, inherit
from support.run.recipe import began_before, fingerprint
from support.run.run_file import Run, read_run
from support.settings import DataSettings

MAX_LENGTH = 256
VAL_FRACTION = 0.1

Settings = TypeVar("Settings", bound=DataSettings)
Splitting = TypeVar("Splitting", bound=DataSettings, covariant=True)


@dataclass(kw_only=True)
class Prepared(Generic[Splitting]):
    """What a run's folder records of its input, be that rows or a stream of text."""

    settings: Splitting  # with nothing left to inherit
    template: Template
    parent: Run | None  # the run that made the model to start from
    fingerprint: str
    held_out_keys: list[str]
    held_out_fingerprint: str  # "" if nothing is held out


@dataclass(kw_only=True)
class Data(Prepared[Splitting]):
    file: DataFile
    train: list[Record]
    held_out: list[Record]
    max_length: int


def load_data(
    settings: Settings, model: str | Path, keep_template: bool = False, needs_reply: bool = True
) -> Data[Settings]:
    """A model that has seen no template yet is given one, unless `keep_template` is set.

    Without `needs_reply`, a row may be a prompt alone. Its reply is then "".
    """
    parent, asked_for = read_run(model), settings.template
    resumed_from = getattr(settings, "resume", False) and getattr(settings, "output_dir", None)
    if asked_for and resumed_from and began_before(resumed_from, "template_completions"):
        settings = replace(settings, template_completions=False)
    settings = inherit(settings, parent)
    file = read_training_file(settings, needs_reply)
    file.describe()
    train, held_out = split_rows(file, settings, parent, needs_reply)

    tokenizer = read_tokenizer(model)
    check_characters(file.path, train, tokenizer)
    check_characters(settings.val_data or file.path, held_out, tokenizer)
    known = parent.template if parent and (keep_template or parent.template != "none") else None
    name = asked_for or known or default_template(tokenizer, file.records)
    template = Template(name, tokenizer)
    check_against_model(template, train, file.path)
    check_against_model(template, held_out, settings.val_data or file.path)
    max_length = fit_max_length(settings.max_length, model)
    settings = replace(
        settings,
        data=full_path(file.path),
        more_data=tuple(map(full_path, settings.more_data)),
        val_data=full_path(find_data(settings.val_data)) if settings.val_data else None,
        template=name,
        max_length=max_length,
    )
    if file.templated_completions:
        settings = replace(settings, template_completions=True)
    say(f"{len(train):,} to train on, {len(held_out):,} held out. Template: {name}.")
    if file.bare_completions and name != "none":
        rows = count(file.bare_completions, "prompt/completion row")
        warn(f"the template is not applied to {rows}. To apply it, pass --template {name}.")
    contents = [(record.key, record.reply, record.rejected) for record in held_out]
    return Data(
        settings=settings,
        template=template,
        parent=parent,
        fingerprint=file.fingerprint,
        held_out_keys=sorted({record.key for record in held_out}),
        held_out_fingerprint=fingerprint(contents) if held_out else "",
        file=file,
        train=train,
        held_out=held_out,
        max_length=max_length,
    )


def check_characters(path: Path, records: list[Record], tokenizer: Tokenizer) -> None:
    """Names the row, where the tokenizer itself could name only the character."""
    for record in records if tokenizer.characters else ():
        text = prompt_text(record.prompt) + record.reply + (record.rejected or "")
        tokenizer.check_characters(text, f"{record.place(path)}: ")


def sample_prompt(data: Data[Splitting]) -> Prompt:
    """A prompt to watch the model answer as it trains: a held-out one, if there is one."""
    if data.settings.data == SHIPPED_DATA:
        return with_system(ask(DEMO_PROMPTS[0]), data.settings.system)
    record = (data.held_out or data.train)[0]
    if record.kind == "tokens" and record.ids:
        opening = record.ids[0][: max(record.first_learned, 4)]
        return data.template.tokenizer.decode(opening)
    return record.prompt if record.kind == "reply" else " ".join(record.reply[:80].split(" ")[:5])


def fit_max_length(wanted: int | None, model: str | Path) -> int:
    limit = context_length(load_config(model))
    if wanted and wanted > limit:
        raise UserError(f"--max-length is {wanted}, but {model} reads {limit} tokens. Lower it.")
    return wanted or min(MAX_LENGTH, limit)


def is_held_out(key: str, fraction: float) -> bool:
    """A key is a hash, so as a number between 0 and 1 it is a fair draw that never changes."""
    return int(key, 16) / 16 ** len(key) < fraction


def split_rows(
    file: DataFile, settings: DataSettings, parent: Run | None, needs_reply: bool = True
) -> tuple[list[Record], list[Record]]:
    train: list[Record] = []
    held_out: list[Record] = []
    if settings.val_data:
        reading = for_another_file(settings, parent, settings.val_data)
        val_file = read_data_file(settings.val_data, reading, needs_reply)
        val_file.describe()
        held_out, keys = val_file.records, {record.key for record in val_file.records}
        train = [record for record in file.records if record.key not in keys]
        if shared := len(file.records) - len(train):
            warn(f"left out {count(shared, 'training row')} whose prompt is also in --val-data.")
    else:
        fraction = VAL_FRACTION if settings.val_fraction is None else settings.val_fraction
        keys = set(parent.held_out if parent and fraction else ())  # once held out, always
        for record in file.records:
            key = record.key
            (held_out if key in keys or is_held_out(key, fraction) else train).append(record)
        if fraction and not held_out:
            warn("no prompt fell in the held-out share. Add rows, or raise --val-fraction.")
    if not train:
        raise UserError(
            f"Every row of {file.path} is held out. Add rows, or pass --val-fraction 0."
        )
    return train, held_out
