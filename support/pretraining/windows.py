"""Cuts a stream of tokens into the windows that pretraining reads, and decides their order.

No window is drawn twice until the text is used up, and every check scores the same held-out ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

Starts = list[int]  # a batch: where in the stream each of its windows begins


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

    def spread(self, limit: int, batch_size: int) -> list[Starts]:
        """Batches of every window, or of `limit` that are evenly spaced."""
        wanted = min(limit, len(self))
        starts = [index * len(self) // wanted * self.block_size for index in range(wanted)]
        return [starts[i : i + batch_size] for i in range(0, wanted, batch_size)]


class Plan(Sequence[list[Starts]]):
    """Each optimizer step's batches. A step is worked out when it is asked for, from the seed."""

    def __init__(self, windows: Windows, shape: tuple[int, int], steps: int, seed: int) -> None:
        self.windows, self.shape, self.steps, self.seed = windows, shape, steps, seed
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: Any) -> Any:
        size = math.prod(self.shape)
        first = range(self.steps)[step] * size
        places = (divmod(place, len(self.windows)) for place in range(first, first + size))
        starts = [self._epoch(epoch)[index] for epoch, index in places]
        return np.reshape(starts, self.shape).tolist()

    def _shuffle(self, epoch: int) -> np.ndarray:
        """One pass over the text. Each pass makes its cuts in other places."""
        random, block = np.random.default_rng([self.seed, epoch]), self.windows.block_size
        starts = random.permutation(len(self.windows)) * block + random.integers(block)
        return np.minimum(starts, len(self.windows.tokens) - block - 1)


def plan_windows(windows: Windows, settings: Any, processes: int = 1) -> Plan:
    shape = settings.grad_accum * processes, settings.batch_size
    steps = settings.max_steps or math.ceil(settings.epochs * len(windows) / math.prod(shape))
    return Plan(windows, shape, steps, settings.seed)
