"""Divides an optimizer step into forward passes, whose gradients add up to the step's.

A batch of long rows is divided further, by its items' `tokens`, so memory stays in bounds.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

TOKENS_ON_CUDA, TOKENS_ELSEWHERE = 16_384, 1_280  # in a pass. GPT-2 needs over 1 MB for each.


class MicroBatch(list[Item]):
    """The items of one forward pass. Its mean loss, times `share_of_step`, is its part of the
    mean over the `whole_step`. An item counts once, unless it has a `weight`."""

    def __init__(
        self, items: Iterable[Item], whole_step: Sequence[Item], share_of_step: float
    ) -> None:
        super().__init__(items)
        self.whole_step, self.share_of_step = whole_step, share_of_step


def micro_batches(
    items: Sequence[Item], batch_size: int, max_tokens: int, whole_step: Sequence[Item]
) -> list[MicroBatch[Item]]:
    total = _weight(whole_step)
    batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    parts = (part for batch in batches for part in _within(batch, max_tokens))
    return [MicroBatch(part, whole_step, _weight(part) / total) for part in parts]


def _within(items: Sequence[Item], max_tokens: int) -> Iterator[Sequence[Item]]:
    """An item that is longer than that goes alone."""
    start, tokens = 0, 0
    for place, item in enumerate(items):
        tokens += getattr(item, "tokens", 0)
        if tokens > max_tokens and place > start:
            yield items[start:place]
            start, tokens = place, getattr(item, "tokens", 0)
    yield items[start:]


def _weight(items: Sequence[Any]) -> float:
    return sum(getattr(item, "weight", 1) for item in items)
