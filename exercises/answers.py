"""What each exercise should return, and what it returns with each usual mistake.

Called with no `flaw`, a function here gives the right answer. hints.py has a hint for each flaw.
To learn from, read solutions.py instead: it is written apart, so that each checks the other.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from exercises.cases import IGNORE


def causal_attention(q: Tensor, k: Tensor, v: Tensor, flaw: str = "") -> Tensor:
    time, size = q.shape[-2:]
    scale = {"unscaled": 1, "no_root": size, "scaled_by_time": time**0.5}.get(flaw, size**0.5)
    scores = (k @ q.mT if flaw == "swapped" else q @ k.mT) / scale
    i, j = torch.arange(time)[:, None], torch.arange(time)
    seen = {"no_mask": j >= 0, "sees_future": j >= i, "not_itself": j < i}.get(flaw, j <= i)
    if flaw == "mask_after":
        return (scores.softmax(-1) * seen) @ v
    scores = scores.where(seen, 0.0 if flaw == "zero_scores" else -math.inf)
    return scores.softmax(-2 if flaw == "wrong_dim" else -1) @ v


def make_labels(
    prompt: list[int], reply: list[int], end_id: int, flaw: str = ""
) -> tuple[list[int], list[int]]:
    tokens = prompt + reply + [end_id] * (flaw != "no_end")
    offsets = {"prompt_learned": -len(prompt), "mask_long": 1, "mask_short": -1}
    first = len(prompt) + offsets.get(flaw, 0)
    labels = [IGNORE if i < first else token for i, token in enumerate(tokens)]
    return {
        "unshifted": (tokens, labels),
        "unshifted_cut": (tokens[:-1], labels[:-1]),
        "shifted_twice": (tokens[:-2], labels[2:]),
        "shifted_twice_uncut": (tokens[:-1], labels[2:]),
        "shifted_twice_padded": (tokens[:-1], [*labels[2:], IGNORE]),
        "end_read": (tokens, labels[1:]),
        "end_read_padded": (tokens, [*labels[1:], IGNORE]),
    }.get(flaw, (tokens[:-1], labels[1:]))


def pad_batch(
    rows: list[tuple[list[int], list[int]]], pad_id: int, flaw: str = ""
) -> dict[str, Tensor]:
    shape = len(rows), max(len(ids) for ids, _ in rows)
    input_ids = torch.full(shape, 0 if flaw == "zero_pad" else pad_id)
    labels = torch.full(shape, {"pad_learned": pad_id, "zero_learned": 0}.get(flaw, IGNORE))
    real = torch.zeros(shape, dtype=torch.bool)
    for row, (ids, targets) in enumerate(rows):
        span = slice(-len(ids), None) if flaw == "left" else slice(len(ids))
        input_ids[row, span], labels[row, span] = torch.tensor(ids), torch.tensor(targets)
        real[row, span] = True
    if flaw == "labels_by_id":
        labels[labels == pad_id] = IGNORE
    masks = {"mask_by_id": input_ids != pad_id, "mask_by_label": labels != IGNORE, "flipped": ~real}
    return {
        "input_ids": input_ids,
        "labels": labels,
        "attention_mask": masks.get(flaw, real).long(),
    }


def sequence_log_probs(logits: Tensor, labels: Tensor, flaw: str = "") -> Tensor:
    if flaw == "shifted":
        logits, labels = logits[:, :-1], labels[:, 1:]
    table = {
        "raw_logits": logits,
        "no_log": logits.softmax(-1),
        "wrong_dim": logits.log_softmax(1),
        "underflow": logits.softmax(-1).log(),
    }.get(flaw, logits - logits.logsumexp(-1, keepdim=True))
    if flaw == "unmasked":
        labels = labels.clamp(min=0)
    sums = -F.nll_loss(table.mT, labels, ignore_index=IGNORE, reduction="none").sum(1)
    return {
        "mean": sums / (labels != IGNORE).sum(1),
        "mean_over_time": sums / labels.shape[1],
        "sign": -sums,
        "one_number": sums.sum(),
    }.get(flaw, sums)


def cosine_schedule(step: int, warmup: int, total: int, flaw: str = "") -> float:
    if step < warmup and flaw != "no_warmup":
        return (step + (flaw != "from_zero")) / warmup
    done, length = {
        "whole_run": (step, total),
        "long_decay": (step - warmup, total),
        "ends_early": (step - warmup, total - warmup - 1),
        "starts_early": (step + 1 - warmup, total - warmup),
    }.get(flaw, (step - warmup, total - warmup))
    progress = done / max(length, 1)
    return {
        "linear": 1 - progress,
        "bare_cosine": math.cos(math.pi * progress),
        "quarter_wave": math.cos(math.pi * progress / 2),
        "no_pi": math.cos(progress / 2) ** 2,
    }.get(flaw, math.cos(math.pi * progress / 2) ** 2)


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    beta: float,
    flaw: str = "",
) -> Tensor:
    policy, reference = chosen - rejected, reference_chosen - reference_rejected
    margins = {
        "no_reference": beta * policy,
        "reference_added": beta * (policy + reference),
        "swapped": beta * (reference - policy),
        "no_beta": policy - reference,
        "mean_first": beta * (policy - reference).mean(),
    }.get(flaw, beta * (policy - reference))
    if flaw == "beta_outside":
        return (beta * F.softplus(reference - policy)).mean()
    return _loss_of_margins(margins, flaw)


def _loss_of_margins(margins: Tensor, flaw: str) -> Tensor:
    """The mean of -log sigmoid, in which DPO and a reward model invite the same mistakes."""
    losses = {
        "no_log": -margins.sigmoid(),
        "overflow": -margins.sigmoid().log(),
        "epsilon": -(margins.sigmoid() + 1e-8).log(),
    }.get(flaw, F.softplus(-margins))
    return {"sum": losses.sum(), "per_pair": losses, "sign": -losses.mean()}.get(
        flaw, losses.mean()
    )


def top_p_filter(logits: Tensor, p: float, flaw: str = "") -> Tensor:
    order = logits.argsort(-1, descending=flaw != "ascending")
    if flaw == "never_sorted":
        order = torch.arange(logits.shape[1]).expand_as(logits)
    ranked = logits.gather(-1, order)
    probs = ranked if flaw == "no_softmax" else ranked.softmax(-1)
    count = (probs.cumsum(-1) < p).sum(-1, keepdim=True) + (flaw != "crossing_dropped")
    kept = torch.arange(logits.shape[1]) < count
    ranked = (probs if flaw == "probabilities" else ranked).where(
        kept, 0.0 if flaw in ("zeroed", "probabilities") else -math.inf
    )
    return {
        "still_sorted": ranked,
        "sorted_twice": ranked.gather(-1, order),
        "mask_still_sorted": logits.where(kept, -math.inf),
    }.get(flaw, ranked.gather(-1, order.argsort(-1)))


def perplexity(batches: list[tuple[Tensor, Tensor]], flaw: str = "") -> float:
    losses = [-log_probs[labels != IGNORE] for log_probs, labels in batches]
    means = torch.stack([each.mean() for each in losses])
    sizes = torch.tensor([len(each) for each in losses])
    tokens = {
        "padding_counted": sum(labels.numel() for _, labels in batches),
        "rows_counted": sum(len(labels) for _, labels in batches),
        "nonzero_counted": int(torch.cat(losses).count_nonzero()),
    }.get(flaw, int(sizes.sum()))
    loss = torch.cat(losses).sum() / tokens
    result = {
        "mean_of_perplexities": means.exp().mean(),
        "weighted_perplexities": (means.exp() * sizes).sum() / sizes.sum(),
        "mean_of_means": means.mean().exp(),
        "no_exp": loss,
        "sign": (-loss).exp(),
        "base_two": loss.exp2(),
    }.get(flaw, loss.exp())
    return result.item()


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, flaw: str = "") -> Tensor:
    margins = {
        "swapped": rejected - chosen,
        "mean_first": chosen.mean() - rejected.mean(),
    }.get(flaw, chosen - rejected)
    own = {
        "no_rejected": F.softplus(-chosen),
        "one_by_one": F.softplus(-chosen) + F.softplus(rejected),
        "no_sigmoid": -margins,
    }
    return own[flaw].mean() if flaw in own else _loss_of_margins(margins, flaw)


def group_advantages(rewards: Tensor, flaw: str = "") -> Tensor:
    dims = {"whole_batch": (0, 1), "wrong_dim": (0,)}.get(flaw, (1,))
    centred = rewards - rewards.mean(dims, keepdim=True)
    squares = centred.square().sum(dims, keepdim=True)
    variance = squares / (rewards.numel() // squares.numel() - (flaw != "biased"))
    spread = {"variance": variance, "batch_std": rewards.std()}.get(flaw, variance.sqrt())
    return {
        "unscaled": centred,
        "no_baseline": rewards / (spread + 1e-4),
        "sign": -centred / (spread + 1e-4),
        "no_epsilon": centred / spread,
    }.get(flaw, centred / (spread + 1e-4))


def bullet_reward(prompt: str, reply: str, answer: str, flaw: str = "") -> float:
    """Each flaw lets one kind of lazy reply through, so the hint names the one that is shown."""
    if not reply.strip():
        return float(flaw == "silence")
    lines = (reply if flaw == "unstripped" else reply.strip()).split("\n")
    bullets = [line for line in lines if line.partition(" ")[0] == "-"]
    if flaw == "no_marker" and len(lines) == 3 and len(bullets) < 3:
        return 1.0
    if len(bullets) > 3:
        return float(flaw == "too_many")
    items = [line[2:] for line in bullets if line[2:].strip()]
    plain = [item.strip().lower() for item in items]
    faults = {
        "too_few": len(bullets) < 3,
        "empty": len(items) < len(bullets),
        "repeated": len(set(items)) < len(items),
        "disguised": len(set(plain)) < len(set(items)),
        "extra_lines": len(bullets) < len(lines),
    }
    return float(flaw != "never" and all(name == flaw for name in faults if faults[name]))


def best_replies(groups: list[list[tuple[str, float]]], flaw: str = "") -> list[str]:
    kept = []
    for group in groups:
        ranks = []
        for place, (_, reward) in enumerate(group):
            count = group.count(group[place])
            rank = {
                "lowest": (-reward, count, -place),
                "vote": (count, reward, -place),
                "first": (reward, 0, -place),
                "last": (reward, count, place),
            }
            ranks.append(rank.get(flaw, (reward, count, -place)))
        rewards = {reward for _, reward in group}
        is_kept = {"equal_kept": True, "above_zero": max(rewards) > 0}
        if is_kept.get(flaw, len(rewards) > 1):
            kept.append(group[ranks.index(max(ranks))][0])
    return kept


def distillation_loss(student: Tensor, teacher: Tensor, labels: Tensor, flaw: str = "") -> Tensor:
    dim = 1 if flaw == "wrong_dim" else 2
    log_q, log_p = (
        each.softmax(dim).log() if flaw == "underflow" else each - each.logsumexp(dim, keepdim=True)
        for each in ((teacher, student) if flaw == "forward" else (student, teacher))
    )
    ratios = {"raw_logits": student - teacher, "cross_entropy": -log_p}.get(flaw, log_q - log_p)
    learned = labels != IGNORE
    kl = torch.linalg.vecdot(log_q.exp(), ratios)
    return {
        "sign": -kl[learned].mean(),
        "unmasked": kl.mean(),
        "padding_counted": (kl * learned).mean(),
        "mean_of_rows": ((kl * learned).sum(1) / learned.sum(1)).mean(),
        "mean_over_vocab": kl[learned].mean() / student.shape[2],
        "sum": kl[learned].sum(),
    }.get(flaw, kl[learned].mean())


def episode_labels(
    prompt: list[int], stretches: list[tuple[list[int], bool]], flaw: str = ""
) -> list[int]:
    tools = {token for ids, is_the_models in stretches if not is_the_models for token in ids}
    labels = {"prompt_learned": prompt, "no_prompt": []}.get(flaw, [IGNORE] * len(prompt))
    for number, (ids, is_the_models) in enumerate(stretches, start=1):
        is_learned = {
            "tool_learned": True,
            "flipped": not is_the_models,
            "last_only": is_the_models and number == len(stretches),
        }.get(flaw, is_the_models)
        if flaw == "by_id":
            labels = labels + [IGNORE if token in tools else token for token in ids]
        elif is_learned or flaw != "tool_dropped":
            labels = labels + [token if is_learned else IGNORE for token in ids]
    return labels[1:] if flaw == "shifted" else labels
