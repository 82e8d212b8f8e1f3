"""One way to write each function of blanks.py, where the contracts are."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    time, head_dim = q.shape[-2:]
    scores = q @ k.transpose(-2, -1) / math.sqrt(head_dim)  # [batch, heads, time, time]
    future = torch.ones(time, time, dtype=torch.bool, device=q.device).triu(diagonal=1)
    # Masked before the softmax, so that the weights that are left add up to 1.
    return scores.masked_fill(future, -math.inf).softmax(dim=-1) @ v


def make_labels(prompt: list[int], reply: list[int], end_id: int) -> tuple[list[int], list[int]]:
    tokens = [*prompt, *reply, end_id]
    learned = [IGNORE] * len(prompt) + [*reply, end_id]
    return tokens[:-1], learned[1:]  # the one shift


def pad_batch(rows: list[tuple[list[int], list[int]]], pad_id: int) -> dict[str, Tensor]:
    time = max(len(ids) for ids, _ in rows)

    def pad(lists: list[list[int]], value: int) -> Tensor:
        return torch.tensor([row + [value] * (time - len(row)) for row in lists])

    return {
        "input_ids": pad([ids for ids, _ in rows], pad_id),
        "labels": pad([labels for _, labels in rows], IGNORE),
        "attention_mask": pad([[1] * len(ids) for ids, _ in rows], 0),  # by position, not by id
    }


def sequence_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    learned = labels != IGNORE
    index = labels.masked_fill(~learned, 0)  # -100 is not a place in the vocabulary
    log_probs = logits.log_softmax(dim=-1).gather(-1, index[..., None])  # [batch, time, 1]
    return log_probs.squeeze(-1).masked_fill(~learned, 0.0).sum(dim=1)


def cosine_schedule(step: int, warmup: int, total: int) -> float:
    if step < warmup:
        return (step + 1) / warmup  # a first step at rate 0 would be wasted
    progress = (step - warmup) / (total - warmup)
    return (1 + math.cos(math.pi * progress)) / 2


def dpo_loss(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    beta: float,
) -> Tensor:
    chosen_rewards = beta * (policy_chosen - reference_chosen)
    rejected_rewards = beta * (policy_rejected - reference_rejected)
    # One function, as a sigmoid on its own can round to 0, whose log is -inf.
    return -F.logsigmoid(chosen_rewards - rejected_rewards).mean()


def top_p_filter(logits: Tensor, p: float) -> Tensor:
    probs, order = logits.softmax(dim=-1).sort(dim=-1, descending=True)
    drop = probs.cumsum(dim=-1) - probs >= p  # the likelier tokens reach p without this one
    return logits.masked_fill(drop.scatter(-1, order, drop), -math.inf)  # scatter undoes the sort


def perplexity(batches: list[tuple[Tensor, Tensor]]) -> float:
    loss = -sum(log_probs.sum().item() for log_probs, _ in batches)
    tokens = sum(int((labels != IGNORE).sum()) for _, labels in batches)
    return math.exp(loss / tokens)


def bradley_terry_loss(chosen_rewards: Tensor, rejected_rewards: Tensor) -> Tensor:
    margins = chosen_rewards - rejected_rewards  # so adding a number to every score changes nothing
    return -F.logsigmoid(margins).mean()


def group_advantages(rewards: Tensor) -> Tensor:
    baseline = rewards.mean(dim=1, keepdim=True)  # [groups, 1]
    spread = rewards.std(dim=1, keepdim=True)
    return (rewards - baseline) / (spread + 1e-4)  # equal rewards have a spread of 0


def bullet_reward(prompt: str, reply: str, answer: str) -> float:
    lines = reply.strip().splitlines()
    items = {line[2:].strip().lower() for line in lines if line.startswith("- ")} - {""}
    # Three lines give three items only if none is plain text, blank or a repeat.
    return float(len(lines) == len(items) == 3)


def best_replies(groups: list[list[tuple[str, float]]]) -> list[str]:
    kept = []
    for group in groups:
        rewards = [reward for _, reward in group]
        if min(rewards) < max(rewards):  # otherwise no reply is better than another
            best = [reply for reply, reward in group if reward == max(rewards)]
            kept.append(max(best, key=best.count))  # of equals, max returns the first
    return kept


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensor:
    learned = labels != IGNORE
    student = student_logits[learned].log_softmax(dim=-1)  # [tokens, vocab]
    teacher = teacher_logits[learned].log_softmax(dim=-1)
    # A difference of logs stays finite where a ratio of probabilities would not.
    return (student.exp() * (student - teacher)).sum(dim=-1).mean()


def episode_labels(prompt: list[int], stretches: list[tuple[list[int], bool]]) -> list[int]:
    labels = [IGNORE] * len(prompt)
    for ids, is_the_models in stretches:  # by who wrote it, as the model may repeat the tool's ids
        labels += ids if is_the_models else [IGNORE] * len(ids)
    return labels
