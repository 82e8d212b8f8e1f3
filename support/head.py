"""The output layer, from hidden states to log-probabilities, only where a token is learned.

It works through the vocabulary in slices, so the [tokens, vocab] table of logits never exists in
fp32 all at once, and each slice is used while it is still in the processor's cache.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.matmul import fast_products, product
from support.packing import pack, packed_hidden_states, usual_size, without_ddp

SLICE = 2048  # vocabulary entries at a time
KEEP_LOGITS = 64_000_000  # with more logits than this, the backward pass computes them again


def compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def centred_slices(weight: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """The output matrix in `dtype`, a slice at a time.

    GPT-2's logits all lie near -100, where bf16 counts in steps of 0.5. Taking one vector from
    every row moves a position's logits by the same amount, which softmax ignores, and brings
    them near zero, where bf16 is precise.
    """
    if dtype == weight.dtype:
        return iter(weight.split(SLICE))
    centre = weight[::64].mean(dim=0)
    return ((rows - centre).to(dtype) for rows in weight.split(SLICE))


def packed_log_probs(model: Any, input_ids: Tensor, labels: Tensor, learned: Tensor) -> Tensor:
    """log p(label) at the learned positions and 0 elsewhere: [batch, time]."""
    if without_ddp(model) is not model:
        return model(packed_log_probs, input_ids, labels, learned)
    time = input_ids.shape[1]
    packing = pack(input_ids, learned)
    embedded, weight = embed(model, packing.tokens)
    with fast_products(weight):
        hidden = packed_hidden_states(model, packing, embedded)
    slots, rows = packing.slot[:, :time][learned].unique(return_inverse=True)
    slots = F.pad(slots, (0, usual_size(len(slots)) - len(slots)))
    dtype = compute_dtype(weight)
    with torch.autocast(weight.device.type, enabled=False):
        picked = _LogProbs.apply(
            hidden.index_select(0, slots), weight, rows, labels[learned], dtype
        )
    return picked.new_zeros(labels.shape).masked_scatter(learned, picked)


def embed(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens' embeddings, and the matrix that the output layer must use."""
    table, weight = model.get_input_embeddings(), model.get_output_embeddings().weight
    if type(table) is nn.Embedding and table.weight is weight and weight.requires_grad:
        return _TiedLookup.apply(weight, tokens, table.padding_idx)
    return table(tokens), weight


class _TiedLookup(torch.autograd.Function):
    """One matrix serves both ends of the model. The input's gradient touches few rows, so it is
    added into the one from _LogProbs. Autograd would make a new [vocab, width] tensor for the sum.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, tokens: Tensor, padding: int | None
    ) -> tuple[Tensor, Tensor]:
        ctx.tokens, ctx.padding = tokens, padding
        return weight[tokens], weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_weight: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.padding is not None:  # nn.Embedding gives this row no gradient
            grad_rows = grad_rows * (ctx.tokens != ctx.padding)[:, None]
        return grad_weight.index_add_(0, ctx.tokens, grad_rows), None, None


class _LogProbs(torch.autograd.Function):
    """log_softmax(hidden @ weight.T)[rows, labels]"""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> Tensor:
        keep = hidden.requires_grad and len(hidden) * len(weight) <= KEEP_LOGITS
        keep = keep and weight.requires_grad  # a frozen matrix means LoRA, where memory comes first
        hidden = hidden.to(dtype)
        picked = hidden.new_zeros(len(labels), dtype=torch.float32)
        totals, ctx.kept = [], []
        for index, part in enumerate(centred_slices(weight, dtype)):
            logits = product(hidden, part.T)  # [tokens, slice]
            here = labels // SLICE == index
            picked[here] = logits[rows[here], labels[here] % SLICE].float()
            totals.append(logits.float().logsumexp(dim=1))
            if keep:
                ctx.kept.append((part, logits))
        log_total = torch.stack(totals).logsumexp(dim=0)
        ctx.save_for_backward(hidden, weight, rows, labels, log_total)
        return picked - log_total[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, labels, log_total = ctx.saved_tensors
        kept, ctx.kept = ctx.kept, []
        row_grad = torch.zeros_like(log_total).index_add_(0, rows, grad)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        again = ((part, product(hidden, part.T)) for part in centred_slices(weight, hidden.dtype))
        for index, (part, logits) in enumerate(kept or again):
            # d log p(label) / d logits = onehot(label) - softmax(logits)
            grad_logits = (logits - log_total[:, None]).exp_().mul_(-row_grad[:, None])
            here = labels // SLICE == index
            grad_logits.index_put_((rows[here], labels[here] % SLICE), grad[here], accumulate=True)
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden += product(grad_logits, part)
            if grad_weight is not None:
                grad_weight[index * SLICE : (index + 1) * SLICE] = product(grad_logits.T, hidden)
        return grad_hidden, grad_weight, None, None, None
