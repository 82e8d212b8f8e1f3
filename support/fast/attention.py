"""Causal attention: over whole rows, and for a new token over the keys and values so far."""

import torch
import torch.nn.functional as F
from torch import Tensor

# CUDA's memory-efficient attention refuses enable_gqa, and flash attention needs 16 bits and a GPU
# newer than a T4. What is left builds the whole table of scores.
_REPEAT_KEYS_ON = ("cuda",)
# For one new token a row, two plain products over the whole cache beat the fused kernel here.
_PLAIN_PRODUCTS_ON = ("cpu",)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """All are [rows, heads, time, head width]. Several heads may share a key and a value."""
    if value.is_cpu and value.dtype == torch.bfloat16:
        # The CPU's fused kernel is slow in bf16. Plain bf16 products would round the scores, which
        # biases on queries and keys, as in Qwen2, make too large for that.
        with torch.autocast("cpu", enabled=False):
            return causal_attention(query.float(), key.float(), value.float(), scale).bfloat16()
    group = query.shape[1] // key.shape[1]
    if group > 1 and key.device.type in _REPEAT_KEYS_ON:
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=group > 1
    )


class KeyValueCache:
    """Written in place. Each row is filled from its start, and `lengths` says how far.

    transformers' own cache is copied whole for every new token, and again when a row finishes. On a
    CPU that takes as long as the model's arithmetic.
    """

    def __init__(self, lengths: Tensor, max_rows: int) -> None:
        self.lengths, self._max_rows = lengths, max_rows
        self._layers: dict[int, list[Tensor]] = {}  # keys, values: [max_rows, heads, room, width]

    def fill(self, layer: int, key: Tensor, value: Tensor) -> None:
        """With the prompts, which are distinct and padded on the right."""
        dtype = torch.float32 if value.is_cpu else value.dtype  # as in causal_attention
        self._layers[layer] = [self._with_room(each.to(dtype)) for each in (key, value)]

    def branch(self, parents: list[int]) -> list[int]:
        """Go on with a copy of each of these rows, and return where each copy lies.

        Rows stay where they are if they can. Forks, and rows past the new end, fill the gaps.
        """
        staying = {row: index for index, row in enumerate(parents) if row < len(parents)}
        gaps = (place for place in range(len(parents)) if place not in staying)
        places = [row if staying.get(row) == i else next(gaps) for i, row in enumerate(parents)]
        moves = [(row, place) for row, place in zip(parents, places, strict=True) if row != place]
        for stored in self._layers.values():
            for each in stored:
                for row, place in moves:
                    each[place] = each[row]
        self.lengths = self.lengths[[row for _, row in sorted(zip(places, parents, strict=True))]]
        return places

    def advance(self) -> None:
        """Make a place in each row for one more token."""
        self.lengths = self.lengths + 1
        self._rows = torch.arange(len(self.lengths), device=self.lengths.device)
        longest = int(self.lengths.max())
        for stored in self._layers.values():
            if longest > stored[0].shape[2]:
                stored[:] = map(self._with_room, stored)
        places = torch.arange(stored[0].shape[2], device=self.lengths.device)
        self._visible = (places < self.lengths[:, None])[:, None, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """For that token. All are [rows, heads, 1, width]."""
        for stored, new in zip(self._layers[layer], (key, value), strict=True):
            stored[self._rows, :, self.lengths - 1] = new[:, :, 0].to(stored.dtype)
        keys, values = (each[: len(query)] for each in self._layers[layer])
        # The heads that share a key go in as several queries of one head. CUDA's flash and
        # memory-efficient kernels would both refuse enable_gqa with a mask.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        if query.device.type not in _PLAIN_PRODUCTS_ON:
            mixed = F.scaled_dot_product_attention(
                grouped, keys, values, self._visible, scale=scale
            )
            return mixed.reshape(query.shape)
        with torch.autocast("cpu", enabled=False):
            scores = (grouped.float() * scale) @ keys.mT
            mixed = scores.where(self._visible, -torch.inf).softmax(dim=-1) @ values
        return mixed.reshape(query.shape).to(value.dtype)

    def _with_room(self, stored: Tensor) -> Tensor:
        """Spare rows are left unwritten, so on a CPU they take no memory until a row forks."""
        rows, (_, heads, time, width) = len(self.lengths), stored.shape
        larger = stored.new_empty(self._max_rows, heads, time + max(16, time // 8), width)
        larger[:rows, :, :time] = stored[:rows]
        larger[:rows, :, time:] = 0  # a mask would not hide a NaN
        return larger
