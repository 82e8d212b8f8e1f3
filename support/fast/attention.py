"""Causal attention, by whichever kernel suits the device and the precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

# CUDA's memory-efficient attention refuses enable_gqa, and flash attention needs 16 bits and a GPU
# newer than a T4. What is left builds the whole table of scores.
_REPEAT_KEYS_ON = ("cuda",)
MAX_WRITTEN_OUT = 512  # tokens in a row. The table of scores grows with their square.


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """All are [rows, heads, time, head width]. Several heads may share a key and a value."""
    # In bf16 on a CPU, the fused kernel takes several times as long as plain products do.
    written_out = value.is_cpu and value.dtype == torch.bfloat16 and key.shape[2] <= MAX_WRITTEN_OUT
    group = query.shape[1] // key.shape[1]
    if group > 1 and (written_out or key.device.type in _REPEAT_KEYS_ON):
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    if not written_out:
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=group > 1
        )
    future = value.new_full((value.shape[2],) * 2, -torch.inf).triu(1)
    scores = torch.baddbmm(future, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=scale)
    return (scores.softmax(dim=-1) @ value.flatten(0, 1)).unflatten(0, query.shape[:2])
