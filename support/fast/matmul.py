"""Sends a CPU's matrix products to oneDNN where that is faster. They are the same, up to rounding.

PyTorch gives fp32 products to Intel's MKL, which runs at half speed on AMD processors with AVX-512.
oneDNN, which is also inside PyTorch, does not. With only AVX2, MKL is the faster.

For each product, either library first copies the weights into the order that its kernel reads. With
a few rows, as in generation, that takes longer than the arithmetic. oneDNN lets us keep the copy.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MAX_PREPACKED = 500_000_000  # parameters. The copy takes 4 bytes for each, or 2 in bf16.


def compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def onednn_is_faster() -> bool:
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return has_onednn() and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _applies(tensor: Tensor) -> bool:
    fp32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return tensor.is_cpu and fp32 and onednn_is_faster()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, outside autograd."""
    if not _applies(left):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def fast_products(like: Tensor) -> AbstractContextManager[object]:
    """Inside this context, a model's linear layers use `product`."""
    return _Redirect() if _applies(like) else nullcontext()


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's layers
            return self._linear(args[1], args[2], args[0], transposed=True)
        if func is F.linear and not kwargs and len(args) == 3:
            return self._linear(args[0], args[1], args[2], transposed=False)
        return func(*args, **(kwargs or {}))

    def _linear(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor:
        flat = _Affine.apply(rows.flatten(0, -2), weight if transposed else weight.T, bias)
        return flat.unflatten(0, rows.shape[:-1])


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        wants_rows, wants_weight, wants_bias = ctx.needs_input_grad
        grad, grad_weight = grad.contiguous(), None
        if wants_weight:  # laid out as the weight is, or autograd would copy it
            as_stored = weight.is_contiguous()
            grad_weight = product(rows.T, grad) if as_stored else product(grad.T, rows).T
        grad_rows = product(grad, weight.T) if wants_rows else None
        return grad_rows, grad_weight, grad.sum(dim=0) if wants_bias else None


def suits_prepacking(model: Any, rows: int) -> bool:
    if not (
        model.device.type == "cpu"
        and has_onednn()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and {weight.dtype for weight in model.parameters()} == {torch.float32}
        and model.num_parameters() <= _MAX_PREPACKED
    ):
        return False
    if (dtype := compute_dtype(next(model.parameters()))) == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 and rows > 1  # one row alone is as fast without


class Prepacked:
    """Inside this context, a model's linear layers use kept copies of their weights, which must
    not change meanwhile. `_Redirect` would slow every other operation of a step down."""

    def __init__(self, body: nn.Module, output_matrix: Tensor) -> None:
        self.dtype = output_matrix.dtype
        self._head = self._layer(output_matrix, None)
        self._layers = {
            each: self._layer(each.weight if type(each) is nn.Linear else each.weight.T, each.bias)
            for each in cast(Any, body).modules()
            if type(each) is nn.Linear or type(each).__name__ == "Conv1D"  # GPT-2's is transposed
        }

    def __enter__(self) -> None:
        for layer, forward in self._layers.items():
            vars(layer)["forward"] = forward

    def __exit__(self, *_: object) -> None:
        for layer in self._layers:
            del vars(layer)["forward"]

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab], in fp32, and up to a constant in each row."""
        return self._head(hidden).float()

    def _layer(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        dtype, linear = self.dtype, torch.ops.mkldnn._linear_pointwise
        copy = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype))
        bias = None if bias is None else bias.to(dtype)
        return lambda rows: linear(rows.to(dtype), copy, bias, "none", [], "")
