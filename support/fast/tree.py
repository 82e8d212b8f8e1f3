"""Decodes a batch of replies as a tree, with one row for each distinct context.

The next token's distribution depends only on the tokens so far. Replies that agree up to here
therefore share a row of logits. Each draws its own token, and the row forks where they part:

    replies   A B C D        rows at each step   A  B  C  D
              A B C E                                     E
              A B F G                                  F  G
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeVar

from torch import Tensor

Item = TypeVar("Item", bound=Hashable)


class Rows(Protocol):
    """Texts that a model is continuing."""

    def next_logits(self) -> Tensor:
        """[rows, vocab], in fp32."""

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        """Each new row is an old one and a token. An old row may go on, fork or end."""


class Tree:
    def __init__(self, prompts: list[list[int]], read: Callable[[list[list[int]]], Rows]) -> None:
        distinct, self._row_of = _distinct(map(tuple, prompts))
        self._rows = read([list(ids) for ids in distinct])

    def next_logits(self) -> tuple[Tensor, list[int]]:
        """The logits [contexts, vocab], and which row of them is each reply's."""
        return self._rows.next_logits(), self._row_of

    def append(self, tokens: Tensor, keep: list[int]) -> None:
        """Add a token to each reply, and go on with only the replies in `keep`."""
        grown = list(zip(self._row_of, tokens.tolist(), strict=True))
        distinct, self._row_of = _distinct(grown[reply] for reply in keep)
        self._rows.extend([row for row, _ in distinct], [token for _, token in distinct])


def _distinct(items: Iterable[Item]) -> tuple[list[Item], list[int]]:
    """Each item once, and for every item its index among those."""
    indices: dict[Item, int] = {}
    found = [indices.setdefault(item, len(indices)) for item in items]
    return list(indices), found
