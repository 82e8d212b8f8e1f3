"""Fourteen functions for you to write. Replace each `raise NotImplementedError` with your code.

    python exercises/check.py             checks all fourteen
    python exercises/check.py dpo_loss    checks one

Each takes under ten lines, and none needs another. The `>>>` lines show a call and its result.
"""

import math  # noqa: F401 (for your answers)

import torch  # noqa: F401
import torch.nn.functional as F  # noqa: F401
from torch import Tensor

IGNORE = -100  # the label of a position where nothing is learned


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Chapter 0. Each position takes a weighted mean of the values up to and including its own.

    q, k, v and the result are [batch, heads, time, head_dim]. The score of position i for
    position j is the dot product of q[i] and k[j], divided by sqrt(head_dim). Its weights are the
    softmax of its scores over j <= i. Write it without F.scaled_dot_product_attention.

    With equal scores, that is a running mean:

    >>> q = k = torch.zeros(1, 1, 3, 1)
    >>> v = torch.tensor([2.0, 4.0, 6.0]).view(1, 1, 3, 1)
    >>> causal_attention(q, k, v).flatten()
    tensor([2., 3., 4.])
    """
    raise NotImplementedError


def make_labels(prompt: list[int], reply: list[int], end_id: int) -> tuple[list[int], list[int]]:
    """Chapter 1. Turn a prompt and its reply into (input_ids, labels), two lists of one length.

    The whole sequence is the prompt, the reply, then the end token. The model reads all of it but
    the last token. labels[i] is the token that follows input_ids[i], or IGNORE if that token is
    part of the prompt. The prompt has at least one token. The reply may have none.

    >>> make_labels([1, 2, 3], [4, 5], end_id=9)
    ([1, 2, 3, 4, 5], [-100, -100, 4, 5, 9])
    """
    raise NotImplementedError


def pad_batch(rows: list[tuple[list[int], list[int]]], pad_id: int) -> dict[str, Tensor]:
    """Chapter 1. Pad (input_ids, labels) rows on the right, to the length of the longest.

    Return three tensors of integers, each [batch, time]: "input_ids", padded with pad_id;
    "labels", padded so that nothing is learned there; and "attention_mask", 1 on real tokens and
    0 on padding. GPT-2 pads with its end token, so pad_id may also be a real input or label.

    >>> batch = pad_batch([([1, 2], [2, 9]), ([3], [9])], pad_id=9)
    >>> batch["input_ids"].tolist(), batch["labels"].tolist(), batch["attention_mask"].tolist()
    ([[1, 2], [3, 9]], [[2, 9], [9, -100]], [[1, 1], [1, 0]])
    """
    raise NotImplementedError


def sequence_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """Chapter 2. The log-probability that the model gives to each row's whole reply: [batch].

    logits is [batch, time, vocab]. labels is [batch, time], already shifted: logits[b, t] is the
    guess for labels[b, t]. Positions labelled IGNORE do not count. The result must stay finite
    even if the model finds a label very unlikely.

    Two learned tokens, each one of four that are equally likely, have probability 1/16:

    >>> sequence_log_probs(torch.zeros(1, 3, 4), torch.tensor([[IGNORE, 2, 0]])).exp()
    tensor([0.0625])
    """
    raise NotImplementedError


def cosine_schedule(step: int, warmup: int, total: int) -> float:
    """Chapter 2. The share of the peak learning rate to use at a step, from 0 to total - 1.

    The first `warmup` steps climb in a line: 1/warmup, 2/warmup, ..., 1. The rest follow half a
    cosine wave, which is 1 at step `warmup` and would reach 0 at step `total`. warmup may be 0.

    >>> [round(cosine_schedule(step, warmup=2, total=5), 2) for step in range(5)]
    [0.5, 1.0, 1.0, 0.75, 0.25]
    """
    raise NotImplementedError


def dpo_loss(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    beta: float,
) -> Tensor:
    """Chapter 3. The DPO loss, averaged over the pairs: a tensor of shape [].

    Each input is [pairs]: the log-probability of a whole reply. A reply's reward is beta times
    its log-probability under the policy less that under the reference. A pair's margin is the
    chosen reward less the rejected one, and its loss is -log sigmoid(margin). The result must
    stay finite even if a margin is far from 0.

    While the policy is still the reference, the loss is ln 2:

    >>> chosen, rejected = torch.tensor([-3.0]), torch.tensor([-5.0])
    >>> dpo_loss(chosen, rejected, chosen, rejected, beta=0.1)
    tensor(0.6931)
    """
    raise NotImplementedError


def top_p_filter(logits: Tensor, p: float) -> Tensor:
    """Chapter 4. In each row, keep the fewest likeliest tokens whose probabilities reach p.

    logits and the result are [rows, vocab], and 0 < p <= 1. A token that is kept has the same
    logit and the same place as before. Every other logit becomes -inf.

    0.6 alone is short of 0.8, and 0.6 + 0.3 reaches it:

    >>> top_p_filter(torch.tensor([[0.3, 0.1, 0.6]]).log(), p=0.8).exp()
    tensor([[0.3000, 0.0000, 0.6000]])
    """
    raise NotImplementedError


def perplexity(batches: list[tuple[Tensor, Tensor]]) -> float:
    """Chapter 4. exp of the mean loss per learned token, over all the batches.

    Each batch is (log_probs, labels), both [batch, time], and batches differ in size. log_probs
    holds the log-probability of each label, and 0 where the label is IGNORE. A token's loss is
    minus its log-probability. Every batch has at least one learned token.

    One token at 1/16 and three at 1 are as likely as four at 1/2:

    >>> first = torch.tensor([[0.0, math.log(1 / 16)]]), torch.tensor([[IGNORE, 7]])
    >>> second = torch.zeros(1, 3), torch.tensor([[4, 5, 6]])
    >>> round(perplexity([first, second]), 2)
    2.0
    """
    raise NotImplementedError


def bradley_terry_loss(chosen_rewards: Tensor, rejected_rewards: Tensor) -> Tensor:
    """Chapter 5. A reward model's loss, averaged over the pairs: a tensor of shape [].

    Each input is [pairs]: the score of a whole reply. The probability that the chosen reply is
    preferred is the sigmoid of the margin, its reward less the rejected one. A pair's loss is
    minus the log of that. The result must stay finite even if a margin is far from 0.

    A margin of ln 3 means odds of 3 to 1, so the loss is -log(3/4):

    >>> bradley_terry_loss(torch.tensor([5 + math.log(3)]), torch.tensor([5.0]))
    tensor(0.2877)
    """
    raise NotImplementedError


def group_advantages(rewards: Tensor) -> Tensor:
    """Chapter 6. How far each reward lies above its group's mean, in standard deviations.

    rewards and the result are [groups, size]. A row holds the rewards of two or more replies to
    one prompt. Use the standard deviation that divides by size - 1, as torch.std does, and add
    1e-4 to it, so that a group of equal rewards gets advantages of 0.

    >>> group_advantages(torch.tensor([[0.0, 10.0, 20.0], [7.0, 7.0, 7.0]])).round(decimals=2)
    tensor([[-1.,  0.,  1.],
            [ 0.,  0.,  0.]])
    """
    raise NotImplementedError


def bullet_reward(prompt: str, reply: str, answer: str) -> float:
    r"""Chapter 6. 1.0 for a list of exactly three different items and nothing else, or else 0.0.

    Without the space around it, the reply must be three lines, each "- " and then an item that is
    not blank. Items that differ only in case, or in the space around them, are the same item.
    Every reward is given the prompt and the data's answer, but this one needs neither.

    A policy finds the laziest reply that gets full marks, and the checker tries several.

    >>> bullet_reward("Name three colours.", "- red\n- green\n- blue", "")
    1.0
    >>> bullet_reward("Name three colours.", "Red, green and blue.", "")
    0.0

    You can train on it. GRPO learns only if the model already writes such a list now and then,
    so you may need SFT on some lists first.

        python grpo_train.py --reward exercises/blanks.py:bullet_reward
    """
    raise NotImplementedError


def best_replies(groups: list[list[tuple[str, float]]]) -> list[str]:
    """Chapter 7. The replies that rejection sampling trains on, in the order of their groups.

    A group holds the (reply, reward) of each sample for one prompt. Keep the reply with the
    highest reward. Of several, keep the one that was sampled most often, and of those the first.
    A group whose rewards are all equal gives nothing. A reward may be any number.

    >>> best_replies([[("5", 0.0), ("four", 1.0), ("4", 1.0), ("4", 1.0)], [("7", 0.0)] * 4])
    ['4']
    """
    raise NotImplementedError


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensor:
    """Chapter 8. The reverse KL, averaged over the batch's learned tokens: a tensor of shape [].

    Both logits are [batch, time, vocab]. labels is [batch, time], and positions labelled IGNORE do
    not count. With the student's probabilities q and the teacher's p, a position's reverse KL is
    the sum of q * log(q / p) over the vocabulary. It must stay finite even if q or p is tiny.

    A student that is sure of one token, where its teacher likes two equally, has a loss of ln 2:

    >>> distillation_loss(torch.tensor([[[200.0, 0]]]), torch.zeros(1, 1, 2), torch.tensor([[0]]))
    tensor(0.6931)
    """
    raise NotImplementedError


def episode_labels(prompt: list[int], stretches: list[tuple[list[int], bool]]) -> list[int]:
    """Chapter 9. The labels of an episode in which the model calls a tool.

    An episode is the prompt and then each stretch, which is (ids, is_the_models). The model and
    the tool take turns, and either may have the last. Return one label for each token, not yet
    shifted: its own id if the model wrote it, and IGNORE if it is the prompt's or the tool's.

    >>> episode_labels([1, 2], [([3, 4], True), ([5], False), ([5, 9], True)])
    [-100, -100, 3, 4, -100, 5, 9]
    """
    raise NotImplementedError
