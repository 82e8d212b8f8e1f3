"""Divides an optimizer step into forward passes, whose gradients add up to the step's."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


class MicroBatch(list[Item]):
    """The items of one forward pass. Its mean loss, times `share_of_step`, is its part of the
    mean over the `whole_step`. An item counts once, unless it has a `weight`."""

    def __init__(
        self, items: Iterable[Item], whole_step: Sequence[Item], share_of_step: float
    ) -> None:
        super().__init__(items)
        self.whole_step, self.share_of_step = whole_step, share_of_step


def micro_batches(
    items: Sequence[Item], batch_size: int, whole_step: Sequence[Item]
) -> list[MicroBatch[Item]]:
    total = _weight(whole_step)
    parts = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    return [MicroBatch(part, whole_step, _weight(part) / total) for part in parts]


def _weight(items: Sequence[Any]) -> float:
    return sum(getattr(item, "weight", 1) for item in items)
