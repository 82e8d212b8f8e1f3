"""The keys and values of a batch that is being generated, written in place.

transformers' own cache is copied whole for every new token, and again when a row finishes. On a CPU
that takes as long as the model's arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


class KeyValueCache:
    """Each row is filled from its start, and `lengths` says how far."""

    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths
        self._layers: dict[int, list[Tensor]] = {}  # keys and values, [rows, heads, room, width]

    def fill(self, layer: int, key: Tensor, value: Tensor) -> None:
        """With the prompts, padded on the right."""
        self._layers[layer] = [_with_room(each.to(value.dtype)) for each in (key, value)]

    def advance(self) -> None:
        """Make a place in each row for one more token."""
        self.lengths = self.lengths + 1
        self._rows = torch.arange(len(self.lengths), device=self.lengths.device)
        places = torch.arange(int(self.lengths.max()), device=self.lengths.device)
        self._visible = (places < self.lengths[:, None])[:, None, None]
        for stored in self._layers.values():
            if len(places) > stored[0].shape[2]:
                stored[:] = map(_with_room, stored)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """For that token. All are [rows, heads, 1, width]."""
        for stored, new in zip(self._layers[layer], (key, value), strict=True):
            stored[self._rows, :, self.lengths - 1] = new[:, :, 0].to(stored.dtype)
        keys, values = (each[:, :, : self._visible.shape[3]] for each in self._layers[layer])
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, keys, values, self._visible, scale=scale, enable_gqa=grouped
        )

    def keep(self, rows: list[int]) -> list[int]:
        """Drop the other rows, and move the last ones into the gaps. Returns each one's place."""
        gaps = sorted(set(range(len(rows))) - set(rows))
        moved = [row for row in rows if row >= len(rows)]
        for stored in self._layers.values():
            for each in stored:
                each[gaps] = each[moved]
            stored[:] = [each[: len(rows)] for each in stored]
        self.lengths[gaps] = self.lengths[moved]
        self.lengths = self.lengths[: len(rows)]
        places = dict(zip(moved, gaps, strict=True))
        return [places.get(row, row) for row in rows]


def _with_room(stored: Tensor) -> Tensor:
    return F.pad(stored, (0, 0, 0, max(24, stored.shape[2] // 4))).contiguous()
