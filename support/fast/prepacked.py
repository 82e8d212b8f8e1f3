"""Matrix products with few rows, as in generation, against weights that are laid out once.

For each product, a CPU's library first copies the weights into the order that its kernel reads.
With a few rows, that takes longer than the arithmetic. oneDNN lets us keep the copy.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from support.fast.matmul import has_onednn
from support.fast.output_layer import centred_slices, compute_dtype

_MAX_PARAMETERS = 500_000_000  # the copy takes 4 bytes for each, or 2 in bf16


def suits_prepacking(model: Any, rows: int) -> bool:
    if not (
        model.device.type == "cpu"
        and has_onednn()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and {weight.dtype for weight in model.parameters()} == {torch.float32}
        and model.num_parameters() <= _MAX_PARAMETERS
    ):
        return False
    if (dtype := compute_dtype(next(model.parameters()))) == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 and rows > 1  # one row alone is as fast without


class Prepacked(TorchFunctionMode):
    """Inside this context, linear layers use such copies. No weight may change meanwhile."""

    def __init__(self, output_matrix: Tensor) -> None:
        super().__init__()
        self.dtype = compute_dtype(output_matrix)
        if self.dtype != output_matrix.dtype:
            output_matrix = torch.cat(list(centred_slices(output_matrix, self.dtype)))
        self._head = torch.ops.mkldnn._reorder_linear_weight(output_matrix)
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # a weight is kept, so its id stays

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab], in fp32, and up to a constant in each row."""
        return self._product(hidden, self._head, None).float()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's layers
            return self._linear(args[1], args[2], args[0], transposed=True)
        if func is F.linear and not kwargs and len(args) == 3:
            return self._linear(*args)
        return func(*args, **(kwargs or {}))

    def _linear(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False
    ) -> Tensor:
        if id(weight) not in self._copies:
            matrix = (weight.T if transposed else weight).to(self.dtype)
            self._copies[id(weight)] = weight, torch.ops.mkldnn._reorder_linear_weight(matrix)
        return self._product(rows, self._copies[id(weight)][1], bias)

    def _product(self, rows: Tensor, copy: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(self.dtype)
        return torch.ops.mkldnn._linear_pointwise(rows.to(self.dtype), copy, bias, "none", [], "")
