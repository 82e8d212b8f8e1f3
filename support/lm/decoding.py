"""Feeds a batch of growing texts to a model as a tree, with one row for each distinct context.

The next token's distribution depends only on the tokens so far. Replies that agree up to here
therefore share a row of logits. Each draws its own token, and the row forks where they part:

    replies   A B C D        rows at each step   A  B  C  D
              A B C E                                     E
              A B F G                                  F  G
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from support.errors import UserError
from support.fast.allocator import release_freed_memory
from support.fast.attention import KeyValueCache
from support.fast.matmul import Prepacked, compute_dtype, fast_products, product, suits_prepacking
from support.fast.output_layer import centred, centred_slices
from support.fast.packing import is_packed, pack, packed_hidden_states, without_peft
from support.lm.constraints import Constraint

MAX_ROWS = 128
MAX_CACHED_TOKENS = 12_000  # or as many as fit in CACHE_BYTES, if that is more
CACHE_BYTES = 1.6e9


def context_length(config: Any) -> int:
    """The most tokens that a model can read. Some kinds have no limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else 2**31


def bos_token(config: Any) -> int | None:
    return getattr(config.get_text_config(), "bos_token_id", None)


def is_recurrent(model: Any) -> bool:
    """Such a model folds every token into a running state, padding included."""
    kinds = set(getattr(model.config, "layer_types", None) or ())
    return bool(kinds - {"full_attention", "sliding_attention"}) or not accepts(model, "cache")


def accepts(model: Any, option: str) -> bool:
    return option in inspect.signature(without_peft(model).forward).parameters


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Dropout off, and afterwards as it was."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def uniform_draws(rows: int, length: int, seed: int | Sequence[int] | None) -> Tensor:
    if isinstance(seed, Sequence):
        return torch.cat([uniform_draws(1, length, each) for each in seed])
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.rand(rows, length, generator=generator)


def append_each(lists: Sequence[list[float]], places: Sequence[int], values: Tensor) -> None:
    for place, value in zip(places, values.tolist(), strict=True):
        lists[place].append(value)


class Tree:
    def __init__(
        self,
        prompts: list[list[int]],
        read: Callable[..., Any],
        constraint: Constraint | None = None,
    ) -> None:
        """`read` makes a decoder of the distinct prompts."""
        distinct, self._row_of = _distinct(map(tuple, prompts))
        self._rows = read([list(ids) for ids in distinct])
        self._constraint = constraint
        self._matchers = constraint.begin(len(distinct)) if constraint else []

    def next_logits(self) -> tuple[Tensor, list[int]]:
        """The logits [contexts, vocab], and which row of them is each reply's."""
        logits = self._rows.next_logits()
        if not logits.amax(dim=-1).isfinite().all():  # argmax would take NaN for token 0
            raise UserError(
                "The model's logits are not finite. Pass --precision fp32, since 16 bits can "
                "overflow. If that is no better, its weights are damaged."
            )
        return logits, self._row_of

    def allowed(self, logits: Tensor) -> Tensor:
        """The logits, with minus infinity for each token that the constraint forbids."""
        return self._constraint.mask(logits, self._matchers) if self._constraint else logits

    def append(self, tokens: Tensor, keep: list[int]) -> None:
        """Add a token to each reply, and go on with only the replies in `keep`."""
        grown = list(zip(self._row_of, tokens.tolist(), strict=True))
        distinct, self._row_of = _distinct(grown[reply] for reply in keep)
        self._rows.extend([row for row, _ in distinct], [token for _, token in distinct])
        if self._constraint:
            self._matchers = self._constraint.extend(self._matchers, distinct)


def _distinct(items: Iterable[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """Each item once, and for every item its index among those."""
    indices: dict[tuple[int, ...], int] = {}
    found = [indices.setdefault(item, len(indices)) for item in items]
    return list(indices), found


def decoders(
    model: Any,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    use_cache: bool,
    constraint: Constraint | None = None,
) -> Iterator[tuple[list[int], Tree]]:
    """A batch at a time: its prompts' indices, and a decoder that has read them."""
    release_freed_memory(unless_within=20)  # such as the gradients of a training step
    packed, products = use_cache and is_packed(model), None
    if packed and prompts and suits_prepacking(model, len(prompts)):
        head = centred(model.get_output_embeddings().weight)
        products = Prepacked(without_peft(model).base_model, head)  # for all batches
    for batch in _batches_of_prompts(model, prompts, limits):
        read: Callable[..., Any] = partial(_Decoder, model, use_cache=use_cache)
        if packed:
            read = partial(_PackedDecoder, model, max_rows=len(batch), products=products)
        yield batch, Tree([prompts[row] for row in batch], read, constraint)


def _batches_of_prompts(
    model: Any, prompts: Sequence[list[int]], limits: Sequence[int]
) -> Iterator[list[int]]:
    """Indices of prompts of like length, as many at a time as keep the cache small."""
    max_rows = 1 if is_recurrent(model) else MAX_ROWS
    fitting = CACHE_BYTES / _token_bytes(model.config) if is_packed(model) else 0
    batch: list[int] = []
    for row in sorted(range(len(prompts)), key=lambda row: (len(prompts[row]), prompts[row])):
        width = len(prompts[row]) + limits[batch[0] if batch else row]
        tokens = (len(batch) + 1) * width
        full = len(batch) == max_rows or tokens > max(MAX_CACHED_TOKENS, fitting)
        if batch and (full or width > context_length(model.config)):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _token_bytes(config: Any) -> int:
    """Of its keys and values, in fp32."""
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 8 * config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * width


class _Decoder:
    """With the cache, each call reads only the newest token: the rest is remembered."""

    def __init__(self, model: Any, prompts: list[list[int]], use_cache: bool) -> None:
        self.model, self.cache = model, None
        self.use_cache = use_cache and accepts(model, "cache")
        # Padding goes on the left, so that every row's next token belongs in the last column.
        width = max(map(len, prompts))
        padding = torch.tensor([width - len(ids) for ids in prompts], device=model.device)
        padded = [[0] * (width - len(ids)) + ids for ids in prompts]
        self.unread = torch.tensor(padded, device=model.device)
        self.mask = (torch.arange(width, device=model.device) >= padding[:, None]).long()
        self.is_unpadded = is_recurrent(model) and not padding.any()
        self.options = {"logits_to_keep": 1} if accepts(model, "logits_to_keep") else {}

    def next_logits(self) -> Tensor:
        """[rows, vocab], in fp32."""
        positions = (self.mask.cumsum(dim=1) - 1).clamp(min=0)
        output = self.model(
            input_ids=self.unread,
            # A recurrent layer would apply the whole mask to the newest token alone.
            attention_mask=None if self.is_unpadded else self.mask,
            position_ids=positions[:, -self.unread.shape[1] :],
            cache=self.cache,
            use_cache=self.use_cache,
            **self.options,
        )
        self.cache = output.cache if self.use_cache else None
        return output.logits[:, -1].float()

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        """Each new row is an old one and a token. An old row may go on, fork or end."""
        if parents != list(range(len(self.mask))):
            rows = self.mask.new_tensor(parents)
            self.unread, self.mask = self.unread[rows], self.mask[rows]
            if self.cache is not None:
                self.cache.reorder_cache(rows)
        new = self.unread.new_tensor(tokens)[:, None]
        self.mask = torch.cat([self.mask, torch.ones_like(new)], dim=1)
        self.unread = torch.cat([self.unread, new], dim=1) if self.cache is None else new


class _PackedDecoder:
    """A _Decoder that reads the prompts packed, and keeps its cache in place."""

    def __init__(
        self, model: Any, prompts: list[list[int]], max_rows: int, products: Prepacked | None
    ) -> None:
        self.model, self.products, weight = model, products, model.get_output_embeddings().weight
        self.head = [] if products else list(centred_slices(weight, compute_dtype(weight)))
        self.places = list(range(len(prompts)))  # where each row lies in the cache
        ids = pad_sequence([torch.tensor(ids) for ids in prompts], True).to(model.device)
        self.cache = KeyValueCache(ids.new_tensor([len(each) for each in prompts]), max_rows)
        is_last = torch.arange(ids.shape[1], device=ids.device) == self.cache.lengths[:, None] - 1
        packing = pack(ids, is_last)
        embedded = model.get_input_embeddings()(packing.tokens)
        # With this many rows the copies gain nothing in fp32. In bf16 they spare autocast its own.
        with products if products and products.dtype != weight.dtype else fast_products(embedded):
            hidden = packed_hidden_states(model, packing, embedded, self.cache)
        self.hidden = hidden[packing.slot[:, : ids.shape[1]][is_last]]

    def next_logits(self) -> Tensor:
        hidden = self.hidden[self.places]
        if self.products:
            return self.products.logits(hidden)
        hidden = hidden.to(self.head[0].dtype)
        return torch.cat([product(hidden, part.T) for part in self.head], dim=1).float()

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        self.places = self.cache.branch([self.places[row] for row in parents])
        unread = self.cache.lengths.new_empty(len(tokens), 1)
        unread[self.places, 0] = unread.new_tensor(tokens)
        self.cache.advance()
        with self.products or fast_products(self.head[0]):
            output = without_peft(self.model).base_model(
                input_ids=unread,
                position_ids=self.cache.lengths[:, None] - 1,
                attention_mask=unread.new_ones(1, 1, 1, 1),  # unused; if 4-D, none is built
                stored=self.cache,
                use_cache=False,
            )
        self.hidden = output.last_hidden_state[:, 0]
