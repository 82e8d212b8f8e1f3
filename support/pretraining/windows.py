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

Starts = list[int]  # where in the stream each of some windows begins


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


class Plan(Sequence[Starts]):
    """Each optimizer step's windows. A step is worked out when it is asked for, from the seed."""

    def __init__(self, windows: Windows, items_per_step: int, steps: int, seed: int) -> None:
        self.windows, self.items_per_step, self.steps, self.seed = (
            windows,
            items_per_step,
            steps,
            seed,
        )
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: Any) -> Any:
        first, size = range(self.steps)[step] * self.items_per_step, self.items_per_step
        places = (divmod(place, len(self.windows)) for place in range(first, first + size))
        return [int(self._epoch(epoch)[index]) for epoch, index in places]

    def _shuffle(self, epoch: int) -> np.ndarray:
        """One pass over the text. Each pass makes its cuts in other places."""
        random, block = np.random.default_rng([self.seed, epoch]), self.windows.block_size
        starts = random.permutation(len(self.windows)) * block + random.integers(block)
        return np.minimum(starts, len(self.windows.tokens) - block - 1)


def plan_windows(
    windows: Windows, items_per_step: int, epochs: float, max_steps: int | None, seed: int
) -> Plan:
    return Plan(
        windows,
        items_per_step,
        max_steps or math.ceil(epochs * len(windows) / items_per_step),
        seed,
    )
