"""Turns a text of any allowed size into a file of token ids, and reads that in windows.

No window is drawn twice until the text is used up, and every check scores the same validation ones.

The file, tokens-<hash>.bin, is only a cache, which may be deleted. On a text of 100 MB,
`pretrain.py --max-steps 20` takes 33 s in all and 0.45 GB (two cores of an AMD Zen 3).
"""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.errors import UserError
from support.lm.tokenizer import Tokenizer
from support.outputs import seal
from support.rows.files import check_data_file

PIECE = 100_000  # characters
END = None  # among the pieces: a row has ended

Pieces = Iterable[str | None]
Starts = list[int]  # where in the stream each of some windows begins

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
            seal(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return np.memmap(path, dtype, mode="r")


@dataclass
class Windows:
    tokens: np.ndarray  # mapped from a file, so only the pages that are read come into memory
    block_size: int

    def __len__(self) -> int:
        """How many fit end to end. A window's last target is the next one's first input."""
        return max(len(self.tokens) - 1, 0) // self.block_size

    def read(self, starts: Starts) -> Tensor:
        """[batch, block_size + 1]"""
        places = np.array(starts)[:, None] + np.arange(self.block_size + 1)
        return torch.from_numpy(self.tokens[places].astype(np.int64))

    def spread(self, limit: int) -> Starts:
        """Every window, or `limit` that are evenly spaced."""
        wanted = min(limit, len(self))
        return [index * len(self) // wanted * self.block_size for index in range(wanted)]


@dataclass
class Plan(Sequence[Starts]):
    """Each optimizer step's windows. A step is worked out when it is asked for, from the seed."""

    windows: Windows
    items_per_step: int
    epochs: float
    max_steps: int | None  # in place of the epochs
    seed: int

    def __post_init__(self) -> None:
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return self.max_steps or math.ceil(self.epochs * len(self.windows) / self.items_per_step)

    def __getitem__(self, step: Any) -> Any:
        first, size = range(len(self))[step] * self.items_per_step, self.items_per_step
        places = (divmod(place, len(self.windows)) for place in range(first, first + size))
        return [int(self._epoch(epoch)[index]) for epoch, index in places]

    def _shuffle(self, epoch: int) -> np.ndarray:
        """One pass over the text. Each pass makes its cuts in other places."""
        random, block = np.random.default_rng([self.seed, epoch]), self.windows.block_size
        starts = random.permutation(len(self.windows)) * block + random.integers(block)
        return np.minimum(starts, len(self.windows.tokens) - block - 1)
