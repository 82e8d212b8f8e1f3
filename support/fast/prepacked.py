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

_MAX_PARAMETERS = 500_000_000  # the copy takes 4 bytes for each


def suits_prepacking(model: Any, rows: int) -> bool:
    """One row alone is as fast without."""
    return (
        rows > 1
        and model.device.type == "cpu"
        and not torch.is_autocast_enabled("cpu")
        and has_onednn()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and {weight.dtype for weight in model.parameters()} == {torch.float32}
        and model.num_parameters() <= _MAX_PARAMETERS
    )


class Prepacked(TorchFunctionMode):
    """Inside this context, linear layers use such copies. No weight may change meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # a weight is kept, so its id stays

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
            copy = torch.ops.mkldnn._reorder_linear_weight(weight.T if transposed else weight)
            self._copies[id(weight)] = weight, copy
        copy = self._copies[id(weight)][1]
        return torch.ops.mkldnn._linear_pointwise(rows, copy, bias, "none", [], "")
