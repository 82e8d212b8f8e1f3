"""Turns a text file of any allowed size into a file of token ids, a piece at a time.

The file, tokens-<hash>.bin, is only a cache, which may be deleted. On a text of 100 MB,
`pretrain.py --max-steps 20` takes 33 s in all and 0.45 GB (two cores of an AMD Zen 3).
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from support.atomic import put_in_place
from support.errors import UserError
from support.lm.tokenizer import Tokenizer
from support.rows.files import check_data_file

PIECE = 100_000  # characters
END = None  # among the pieces: a row has ended

Pieces = Iterable[str | None]

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second kind stands for bytes that are not UTF-8
# No GPT-2 token spans the place where a word ends and white space begins.
_UP_TO_LAST_WORD = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def text_pieces(path: Path) -> Iterator[str]:
    """The file's text, cut where that changes no token."""
    check_data_file(path)
    line, rest = 1, ""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while fresh := file.read(PIECE):
            if fault := _NOT_TEXT.search(fresh):
                line += fresh.count("\n", 0, fault.start())
                raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.")
            line += fresh.count("\n")
            text = rest + fresh
            cut = found.end() if (found := _UP_TO_LAST_WORD.match(text)) else 0
            if len(text) - cut > PIECE:  # a "word" this long is cut anyway, to bound the memory
                cut = len(text)
            yield text[:cut]
            rest = text[cut:]
    yield rest


def token_stream(pieces: Pieces, tokenizer: Tokenizer, path: Path) -> np.ndarray:
    """The pieces' ids, mapped from `path`. They are written there only if it does not exist."""
    dtype = np.min_scalar_type(tokenizer.n_vocab - 1)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.part")
        try:
            with draft.open("wb") as file:
                for piece in pieces:
                    ids = [tokenizer.eot_token] if piece is END else tokenizer.encode(piece)
                    file.write(np.array(ids, dtype).tobytes())
            put_in_place(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return np.memmap(path, dtype, mode="r")
