"""What pretraining does first: read the text, choose the tokens, and hold out the end."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from support.checkpoint.recipe import fingerprint
from support.checkpoint.run_file import RunFile, read_run
from support.console import count, excerpt, heading, say
from support.data.inheriting import as_resumed
from support.data.loading import (
    Data,
    Needs,
    check_characters,
    chosen_defaults,
    split_rows,
    with_full_paths,
)
from support.errors import UserError
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer, character_tokenizer, read_tokenizer
from support.outputs import beside
from support.pretraining.settings import TextSettings
from support.pretraining.windows import END, Pieces, Windows, text_pieces, token_stream
from support.rows.files import is_table
from support.rows.reading import read_data_file
from support.rows.records import Record, prompt_text
from support.rows.sources import ROW_TYPES
from support.run.folder import check_output_dir
from support.settings import GPT2, filled_in

_TOKEN_FILE = re.compile(r"tokens-[0-9a-f]{16}\.bin")


@dataclass(frozen=True, kw_only=True)
class Corpus(Data):
    """It has rows only if the text came from rows."""

    windows: Windows
    held_out_windows: Windows

    @property
    def opening(self) -> list[int]:
        return self.windows.tokens[: 14 if self.template.tokenizer.characters else 4].tolist()


@dataclass
class _Text:
    path: Path
    pieces: Callable[[], Pieces]  # each call starts again
    rows: list[Record]

    def __post_init__(self) -> None:
        digest, self.characters = hashlib.sha256(), set[str]()
        for piece in self.pieces():
            digest.update(b"\0" if piece is END else piece.encode())
            self.characters.update(piece or "")
        self.fingerprint = digest.hexdigest()
        if not "".join(self.characters).strip():
            raise UserError(f"{self.path} is empty. Give it some text.")


def prepare_text(given: TextSettings) -> Corpus:
    settings, resumed, _ = as_resumed(given)
    settings = with_full_paths(filled_in(settings, settings.dependent_defaults([], None) | resumed))
    check_output_dir(settings)
    parent = read_run(settings.model) if settings.model else None
    texts = _read(settings, parent)
    tokenizer = _choose_tokenizer(settings, texts)
    names = [fingerprint([text.fingerprint, tokenizer.fingerprint]) for text in texts]
    cache = settings.tokens_dir or beside(settings.output_dir, "tokens")  # it is the whole text
    files = [cache / f"tokens-{name}.bin" for name in names]
    streams = [token_stream(t.pieces(), tokenizer, f) for t, f in zip(texts, files, strict=True)]
    if len(streams) == 1:
        share = 0 if texts[0].rows else settings.val_fraction or 0
        streams = np.split(streams[0], [len(streams[0]) - math.ceil(share * len(streams[0]))])
    train, held_out = (Windows(stream, settings.block_size) for stream in streams)
    _check_length(texts[0].path, train, "to train on", "")
    if len(held_out.tokens):
        _check_length(texts[-1].path, held_out, "held out", " or pass --val-fraction 0,")
    cached = [*cache.glob("tokens-*.bin"), *settings.output_dir.glob("tokens-*.bin")]
    for file in cached if not settings.tokens_dir else ():
        if _TOKEN_FILE.fullmatch(file.name) and file not in files:  # of another text or tokenizer
            file.unlink(missing_ok=True)

    say(
        f"{texts[0].path.name}: {count(len(train.tokens), 'token')} to train on, "
        f"{len(held_out.tokens):,} held out. The vocabulary has {tokenizer.n_vocab:,}, so guessing "
        f"costs ln {tokenizer.n_vocab:,} = {math.log(tokenizer.n_vocab):.3f}."
    )
    if len(held_out) > settings.eval_windows:
        say(f"Validation scores {settings.eval_windows:,} of its {len(held_out):,} windows.")
    held_out_id = fingerprint([texts[-1].fingerprint, len(held_out.tokens)])
    settings = replace(settings, tokenizer="char" if tokenizer.characters else "bpe")
    return Corpus(
        settings=settings,
        defaults=chosen_defaults(given, settings),
        template=Template("none", tokenizer),
        parent=parent,
        facts={"data": texts[0].fingerprint, "held_out": held_out_id if len(held_out) else ""},
        train=texts[0].rows,
        held_out=[row for text in texts[1:] for row in text.rows],
        windows=train,
        held_out_windows=held_out,
    )


def show_batch(text: Corpus) -> None:
    batch, time = text.settings.batch_size, text.settings.block_size
    heading(f"A batch is {batch} windows of {time} + 1 tokens. The text's first window begins:")
    window = text.windows.read([0])[0, :9].tolist()
    for name, ids in (("inputs", window[:-1]), ("targets", window[1:])):
        pieces = [text.template.tokenizer.decode([token]) for token in ids]
        say(f"{name:<9}{ids}  {excerpt('|'.join(pieces))}")
    say()


def _read(settings: TextSettings, parent: RunFile | None) -> list[_Text]:
    """The text to train on, and then the validation text if it is another."""
    paths = [path for path in (settings.data[0], settings.val_data) if path]
    has_columns = any(value for name, value in vars(settings).items() if name.endswith("_column"))
    kinds = {has_columns or len(settings.data) > 1 or _has_rows(path) for path in paths}
    if len(kinds) > 1:
        raise UserError("One of --data and --val-data has rows, and one plain text. Use one kind.")
    if kinds == {False}:
        texts = [_Text(path, partial(text_pieces, path), []) for path in paths]
        if len({text.fingerprint for text in texts}) < len(texts):
            raise UserError(
                "--val-data is the same text as --data. Give another, or drop the flag."
            )
        return texts

    file = read_data_file(settings.data, replace(settings, other_text="ignore"))
    file.describe()
    # Held out as SFT will hold them out, so that it is not tested on what was seen here.
    sides = split_rows(file, settings, parent, Needs())[:2]
    return [
        _Text(path, partial(_row_pieces, path, rows), rows)
        for path, rows in zip((paths[0], paths[-1]), sides, strict=True)
        if rows
    ]


def _has_rows(path: Path) -> bool:
    """Or else it is one plain text, which is read a piece at a time."""
    if path.suffix.lower() in (*ROW_TYPES, ".gz") or not path.is_file():
        return True
    return is_table(path, next(text_pieces(path)))


def _row_pieces(path: Path, rows: list[Record]) -> Iterator[str | None]:
    for row in rows:
        if row.kind == "tokens":
            raise UserError(f"{row.place(path)}: this row has ids, not text. Pass the text.")
        prompt = prompt_text(row.prompt) + "\n" * (not isinstance(row.prompt, str))
        yield row.reply if row.kind == "text" else prompt + row.reply
        if row.ends:
            yield END


def _choose_tokenizer(settings: TextSettings, texts: list[_Text]) -> Tokenizer:
    if not settings.model:
        if settings.tokenizer == "bpe":
            return read_tokenizer(GPT2)
        return character_tokenizer(set().union(*(text.characters for text in texts)))
    tokenizer = read_tokenizer(settings.model)
    if settings.tokenizer == ("bpe" if tokenizer.characters else "char"):
        raise UserError(f"{settings.model} keeps its own tokenizer. Drop --tokenizer.")
    for text in texts:
        check_characters(text.path, text.rows, tokenizer)
        if tokenizer.characters and not text.characters <= tokenizer.characters:
            line = 1
            for piece in text_pieces(text.path):
                for number, part in enumerate(piece.split("\n"), start=line):
                    tokenizer.check_characters(part, f"{text.path}, line {number}: ")
                line += piece.count("\n")
    return tokenizer


def _check_length(path: Path, windows: Windows, role: str, remedy: str) -> None:
    if not len(windows):
        raise UserError(
            f"{path} gives {count(len(windows.tokens), 'token')} {role}, but one window takes "
            f"{windows.block_size + 1}. Add text,{remedy} or lower --block-size."
        )
