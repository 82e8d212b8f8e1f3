"""What every step shares: log-probabilities, sampling and the optimizer.

The one idea: a language model gives a probability to each possible next token. Training reads off
the probability of a token that is given. Generation draws a token, appends it and asks again.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from tiktoken import Encoding
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from support.console import counting
from support.fast.output_layer import fits_in_memory, packed_log_probs, packed_logits
from support.fast.packing import can_pack
from support.lm.constraints import Constraint
from support.lm.decoding import (
    append_each,
    bos_token,
    context_length,
    decoders,
    evaluating,
    uniform_draws,
)
from support.lm.models import Model, load_config
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer, as_tokenizer, read_tokenizer
from support.rows.records import IGNORE, Prompt
from support.settings import GPT2, PATIENCE, Checked, Schedule, TrainSettings


def load_tokenizer(model: str | Path = GPT2) -> Tokenizer:
    """tiktoken for GPT-2, built from the model's own vocabulary; for others, their tokenizer."""
    return read_tokenizer(model)


# Log-probabilities


def compute_token_log_probs(
    model: Model, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
) -> Tensor:
    """log p(label | tokens so far) at each position, and 0 where nothing is learned.

    Everything is [batch, time]. The labels come already shifted from the loader.
    """
    input_ids, attention_mask, labels = (
        t.to(model.device) for t in (input_ids, attention_mask, labels)
    )
    learned = labels != IGNORE
    if not can_pack(model, attention_mask, learned):
        output = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        logits, rows = output.logits[learned], torch.arange(int(learned.sum()))
    elif fits_in_memory(model, learned):  # GPT-2 goes this way
        logits, rows = packed_logits(model, input_ids, learned)  # equal contexts share a row
    else:
        return packed_log_probs(model, input_ids, labels, learned)  # what follows, in slices

    log_probs = logits.float().log_softmax(dim=-1)  # [rows, vocab]
    picked = log_probs[rows, labels[learned]]  # [learned positions]
    return picked.new_zeros(labels.shape).masked_scatter(learned, picked)


def compute_logits(
    model: Model, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
) -> Tensor:
    """Every token's logit at each learned position, in fp32: [learned positions, vocab]."""
    input_ids, attention_mask = input_ids.to(model.device), attention_mask.to(model.device)
    learned = labels.to(model.device) != IGNORE
    if can_pack(model, attention_mask, learned):
        logits, rows = packed_logits(model, input_ids, learned)
        return logits.index_select(0, rows).float()
    output = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
    return output.logits[learned].float()


def compute_log_probs(
    model: Model, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
) -> Tensor:
    """The mean over each row's learned tokens: [batch]."""
    log_probs = compute_token_log_probs(model, input_ids, attention_mask, labels)
    return log_probs.sum(dim=1) / (labels != IGNORE).sum(dim=1).clamp(min=1).to(model.device)


# Sampling


@dataclass(frozen=True, kw_only=True)
class Sampling(Checked):
    max_new_tokens: PositiveInt = 80
    """Cut a reply off after this many tokens."""
    temperature: NonNegativeFloat = 0.0
    """0 always takes the likeliest token. Higher values give unlikely tokens more of a chance."""
    top_k: NonNegativeInt = 0
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the likeliest tokens that together have this probability."""

    def fit_prompt(self, ids: list[int], context: int, bos: int | None = None) -> list[int]:
        """A prompt stays whole, and its reply ends where the context does. Only one that leaves no
        room at all loses its start, to make room for max_new_tokens or half the context."""
        if len(ids) < context:
            return ids
        kept = ids[-(context - min(self.max_new_tokens, context // 2)) :]
        return [ids[0], *kept[1:]] if ids[:1] == [bos] else kept  # a BOS token stays


def choose_tokens(
    logits: Tensor, sampling: Sampling, draws: Tensor, rows: list[int] | slice = slice(None)
) -> Tensor:
    """One token for each uniform random number in `draws`, from logits [rows, vocab].

    Each draw has a row to itself, unless `rows` says which row is whose.
    """
    if sampling.temperature == 0:
        return logits.argmax(dim=-1)[rows]
    tokens = None
    if sampling.top_k or sampling.top_p < 1:  # sort only as many as can be drawn
        logits, tokens = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    below_best = logits - logits.amax(dim=-1, keepdim=True)  # so a tiny temperature cannot overflow
    probs = (below_best / max(sampling.temperature, 1e-30)).softmax(dim=-1)
    if sampling.top_p < 1:  # drop a token if the likelier ones already reach top_p
        probs = probs.masked_fill(probs.cumsum(dim=-1) - probs >= sampling.top_p, 0.0)
    # Lay the probabilities end to end, and see in whose stretch the random number falls.
    ends = probs.cumsum(dim=-1)[rows]
    chosen = torch.searchsorted(ends, (1 - draws[:, None]) * ends[:, -1:])
    return (chosen if tokens is None else tokens[rows].gather(1, chosen)).squeeze(1)


def _entropy(logits: Tensor) -> Tensor:
    """How unsure each row is of its next token, in nats: the mean of -log p, weighted by p."""
    log_probs = logits.log_softmax(dim=-1)
    return -(log_probs.exp() * log_probs).nansum(dim=-1)


@torch.no_grad()
def stream_tokens(
    model: Model,
    prompts: Sequence[list[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    seed: int | Sequence[int] | None = None,
    use_cache: bool = True,
    *,
    constraint: Constraint | None = None,
    entropies: list[list[float]] | None = None,
    log_probs: list[list[float]] | None = None,
    unread: Sequence[deque[int]] = (),
) -> Iterator[tuple[int, int]]:
    """Yield (which prompt, its next token) until every reply has stopped or run out of room.

    `seed` is one for all prompts, or one for each. `entropies` and `log_probs` have a list for each
    prompt, which receives the model's entropy at each token, and that token's log-probability.
    Both are the model's own, whatever the temperature and the constraint. Tokens that the caller
    puts in a prompt's `unread` queue, such as a tool's result, take the place of its next ones.
    """
    context = context_length(model.config)
    prompts = [sampling.fit_prompt(ids, context, bos_token(model.config)) for ids in prompts]
    limits = [min(sampling.max_new_tokens, context - len(ids)) for ids in prompts]
    # Drawn in advance, so that a reply does not depend on which others share its batch.
    draws = uniform_draws(len(prompts), max(limits, default=0), seed).to(model.device)
    unread = unread or [deque() for _ in prompts]

    with evaluating(model):
        for active, decoder in decoders(model, prompts, limits, use_cache, constraint):
            for step in range(sampling.max_new_tokens):
                logits, rows = decoder.next_logits()  # replies that agree so far share a row
                tokens = choose_tokens(decoder.allowed(logits), sampling, draws[active, step], rows)
                if entropies:
                    append_each(entropies, active, _entropy(logits)[rows])
                if log_probs:
                    append_each(log_probs, active, logits.log_softmax(dim=-1)[rows, tokens])
                unfinished = []
                for index, (reply, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
                    if is_given := bool(unread[reply]):
                        tokens[index] = unread[reply].popleft()
                    else:
                        yield reply, token
                    goes_on = is_given or unread[reply] or token not in stop_ids
                    if goes_on and step + 1 < limits[reply]:
                        unfinished.append(index)
                if not unfinished:
                    break
                decoder.append(tokens, keep=unfinished)  # a finished reply costs nothing more
                active = [active[index] for index in unfinished]


def generate_tokens(
    model: Model,
    prompts: Sequence[list[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    seed: int | Sequence[int] | None = None,
    use_cache: bool = True,
    **options: Any,  # of stream_tokens
) -> list[list[int]]:
    """The new tokens for each prompt. A reply that stopped by itself ends with a stop token."""
    replies: list[list[int]] = [[] for _ in prompts]
    with counting("Sampling", len(prompts)) as advance:
        for row, token in stream_tokens(
            model, prompts, stop_ids, sampling, seed, use_cache, **options
        ):
            replies[row].append(token)
            advance(token in stop_ids or len(replies[row]) == sampling.max_new_tokens)
    return replies


def generate_replies(
    model: Model,
    template: Template,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    seed: int | None = None,
) -> list[list[int]]:
    """generate_tokens, with the prompts written out as they are in training."""
    prompt_ids = [template.encode_prompt(prompt) for prompt in prompts]
    return generate_tokens(model, prompt_ids, template.stop_ids, sampling, seed)


def confidence(log_probs: Sequence[float], stops: bool) -> float:
    """The probability of a whole reply, with its end token. One that was cut off has none."""
    return math.exp(sum(log_probs)) if stops else 0.0


def generate_text(
    model: Model,
    tokenizer: Tokenizer | Encoding,
    prompt: str,
    max_new_tokens: int = 50,
    temperature: float = 1.0,
    top_k: int | None = 50,
    *,
    top_p: float = 1.0,
    seed: int | None = None,
) -> str:
    """The prompt as it stands, with no template, and its continuation. Temperature 0 is greedy."""
    template = Template("none", as_tokenizer(tokenizer))
    sampling = Sampling(
        max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k or 0, top_p=top_p
    )
    [reply] = generate_replies(model, template, [prompt], sampling, seed)
    return prompt + template.decode_reply(reply, after=prompt)


# The optimizer


def default_budget(
    given: TrainSettings, rows: int, enough_steps: int, most_epochs: int, rate: float
) -> dict[str, Any]:
    """The length, batch size and learning rate that suit the rows and the model."""
    batch_size = given.batch_size or (8 if rows >= 200 else 4)
    per_epoch = max(math.ceil(rows / (batch_size * given.grad_accum)), 1)
    epochs = min(max(round(enough_steps / per_epoch), 1), most_epochs)
    steps = given.max_steps or (given.epochs or epochs) * per_epoch
    # A wider layer adds up more weights, so the same step in each moves its output further.
    width = getattr(load_config(given.model).get_text_config(), "hidden_size", 768)
    narrowing = min(768 / width, 1) ** 1.5
    return {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": given.rate_for_lora(1e-4) if given.lora_rank else rate * narrowing,
        "warmup_steps": math.ceil(min(epochs * per_epoch / 10, steps / 2)),
        "patience": PATIENCE if given.is_open_ended and epochs > 1 else 0,
    }


def learning_rate_factor(step: int, warmup: int, total: int, schedule: Schedule) -> float:
    """The share of the peak rate for `step`, counted from 0: up in a line, then down to zero."""
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(total - warmup, 1)
    return 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2


def create_optimizer(
    model: Model,
    total_steps: int,
    learning_rate: float,
    warmup_steps: int | None,  # None for a tenth of the run
    weight_decay: float,
    schedule: Schedule,
    betas: tuple[float, float] = (0.9, 0.999),
) -> tuple[torch.optim.AdamW, LambdaLR]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # Biases and LayerNorm gains set a level or a scale, for which zero is no safer a value.
    groups = [
        {"params": [w for w in weights if w.ndim >= 2], "weight_decay": weight_decay},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]  # LoRA trains only matrices
    optimizer = torch.optim.AdamW(groups, lr=learning_rate, betas=betas, fused=True)
    warmup = total_steps // 10 if warmup_steps is None else warmup_steps
    return optimizer, LambdaLR(
        optimizer, lambda step: learning_rate_factor(step, warmup, total_steps, schedule)
    )
