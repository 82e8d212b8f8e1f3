"""Sends fp32 matrix products to oneDNN on AMD processors that have AVX-512.

PyTorch gives them to Intel's MKL, which runs at half of such a processor's speed. oneDNN, which is
also inside PyTorch, does not. With only AVX2, MKL is the faster. The products are the same, up to
rounding.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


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
            return _Affine.apply(args[1], args[2], args[0])
        if func is F.linear and not kwargs and len(args) == 3:
            rows = _Affine.apply(args[0].flatten(0, -2), args[1].T, args[2])
            return rows.unflatten(0, args[0].shape[:-1])
        return func(*args, **(kwargs or {}))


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
