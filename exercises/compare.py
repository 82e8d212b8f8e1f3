"""Find the first difference between two results, and write values out briefly."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

MOST_SHOWN = 24  # numbers in one tensor


def difference(got: Any, expected: Any, name: str = "the result", same_nan: bool = False) -> str:
    """The first way in which `got` is wrong, or "" if there is none."""
    if isinstance(expected, Tensor):
        if not isinstance(got, Tensor):
            return f"{name} is {kind(got)}, not a tensor"
        return tensor_difference(got, expected, name, same_nan)

    if isinstance(expected, str):
        is_same = isinstance(got, str) and got == expected
        return "" if is_same else f"{name} is {show(got)}, not {expected!r}"

    if isinstance(expected, dict):
        if not isinstance(got, dict):
            return f"{name} is {kind(got)}, not a dict"
        if missing := [key for key in expected if key not in got]:
            return f"{name} has no {missing[0]!r}"
        parts = [(got[key], value, key) for key, value in expected.items()]
    elif isinstance(expected, list | tuple):
        if not isinstance(got, list | tuple):
            return f"{name} is {kind(got)}, not {kind(expected)}"
        if len(got) != len(expected):
            return f"{name} has length {len(got)}, not {len(expected)}"
        parts = [(got[i], value, f"{name}[{i}]") for i, value in enumerate(expected)]
    else:
        if isinstance(got, Tensor) and got.ndim == 0:  # as good as a number
            got = got.item()
        if not isinstance(got, Real):
            return f"{name} is {kind(got)}, not a number"
        got, expected = torch.tensor([float(got), expected], dtype=torch.float64)
        return tensor_difference(got, expected, name, same_nan)
    return next(filter(None, (difference(*part, same_nan) for part in parts)), "")


def tensor_difference(got: Tensor, expected: Tensor, name: str, same_nan: bool) -> str:
    if got.shape != expected.shape:
        return f"{name} has shape {list(got.shape)}, not {list(expected.shape)}"
    if got.is_floating_point() and not expected.is_floating_point():
        return f"{name} holds {got.dtype}, not integers (torch.long)"
    got, expected = got.detach().cpu().double(), expected.double()
    # Wide enough for float32 sums in any order, and narrow enough to tell token ids apart.
    wrong = ~torch.isclose(got, expected, rtol=1e-5, atol=1e-4, equal_nan=same_nan)
    if not wrong.any():
        return ""
    index = tuple(wrong.nonzero()[0].tolist())
    place = f" at {list(index)}" if index else ""
    return f"{name}{place} is {show(got[index])}, not {show(expected[index])}"


def kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def show(value: Any) -> str:
    if isinstance(value, Tensor):
        return kind(value) if value.numel() > MOST_SHOWN else show(value.tolist())
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {show(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(show, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return f"{value:.6g}".replace("nan", "NaN") if isinstance(value, float) else repr(value)
