"""Where GRPO's data comes from: at every step, the policy writes its own.

The one idea: the policy gradient holds only for replies that follow the policy's own distribution.
So they are sampled at temperature 1 with no top-k, and are stale as soon as the weights have moved.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from torch import Tensor

from data_loader import in_groups, make_batch, make_example
from support.console import count, warn
from support.evaluation.scoring import Scorer
from support.lm.models import Model
from support.rows.records import IGNORE, Record, prompt_text
from support.run.data import Data
from support.run.groups import Group
from support.run.processes import Engine
from support.run.run import Job
from support.settings import TrainSettings
from utils import Sampling, compute_token_log_probs, stream_tokens

_CHECKED_PROMPTS = 100  # of the held-out ones, at each check


@dataclass(kw_only=True)
class GroupSettings(TrainSettings):
    group_size: int = 8
    """Replies to sample for each prompt."""
    max_new_tokens: int = 48
    """Cut a reply off after this many tokens. It can take half of --max-length at most."""


def sample_groups(
    batches: list[list[Record]], reward: Scorer, job: Job[Data[GroupSettings]], step: int
) -> list[Group]:
    """A group of scored replies for each prompt. Every process gets all of them."""
    # Each reply has its own seed. So it is the same after --resume, and with any --batch-size.
    draws, size = random.Random(f"{job.settings.seed} {step}"), job.settings.group_size
    seeds = [[draws.getrandbits(32) for _ in range(len(batch) * size)] for batch in batches]

    def sample(index: int) -> list[Group]:
        return _answer(batches[index], reward, job, size, temperature=1.0, seed=seeds[index])

    return list(chain(*job.engine.map(sample, range(len(batches)))))


def _answer(
    records: Sequence[Record],
    reward: Scorer,
    job: Job[Data[GroupSettings]],
    size: int,
    temperature: float,
    seed: int | list[int] = 0,
) -> list[Group]:
    template, engine = job.data.template, job.engine
    sampling = _sampling(job.data, temperature)
    prompts = [
        sampling.fit_prompt(template.encode_prompt(r.prompt), job.data.max_length, template.bos)
        for r in records
    ]
    rows = [prompt for prompt in prompts for _ in range(size)]  # equal rows are read only once
    replies: list[list[int]] = [[] for _ in rows]
    entropies: list[list[float]] = [[] for _ in rows]
    with engine.autocast():
        for row, token in stream_tokens(
            engine.model, rows, template.stop_ids, sampling, seed, entropies=entropies
        ):
            replies[row].append(token)

    groups = []
    for record, prompt, own, entropy in zip(
        records, prompts, in_groups(replies, size), in_groups(entropies, size), strict=True
    ):
        texts = [template.decode_reply(reply, record.prompt) for reply in own]
        stops = [template.has_stopped(reply) for reply in own]
        rewards, question = reward.of_each(record, texts), prompt_text(record.prompt)
        groups.append(Group(prompt, own, rewards, question, texts, stops, sum(chain(*entropy))))
    return groups


def _sampling(data: Data[GroupSettings], temperature: float = 0.0) -> Sampling:
    room = min(data.settings.max_new_tokens, data.max_length // 2)
    return Sampling(max_new_tokens=room, temperature=temperature)


def token_log_probs(model: Model, groups: Sequence[Group], engine: Engine) -> Tensor:
    """log p(token | tokens so far) for every sampled token, one reply after another: [tokens]."""
    batch = make_batch(
        [
            make_example(group.prompt + reply, [IGNORE] * len(group.prompt) + reply)
            for group in groups
            for reply in group.replies
        ]
    )
    with engine.autocast():  # a group's prompt goes through the layers once
        log_probs = compute_token_log_probs(model, **batch)  # [replies, time]
    return log_probs[batch["labels"] != IGNORE]


def greedy_metrics(
    held_out: list[Record], reward: Scorer, job: Job[Data[GroupSettings]]
) -> dict[str, float]:
    """How the greedy replies do, on prompts that the policy never trains on."""
    records = sorted(held_out, key=lambda record: record.key[::-1])[:_CHECKED_PROMPTS]
    if not records:
        return {}
    groups = _answer(records, reward, job, size=1, temperature=0.0)
    metrics = {
        "reward": fmean(group.rewards[0] for group in groups),
        "length": fmean(len(group.replies[0]) - group.stops[0] for group in groups),
        "stops": fmean(group.stops[0] for group in groups),
    }
    return job.engine.from_main(metrics)


def report_cuts(data: Data[GroupSettings]) -> None:
    sampling, limit = _sampling(data), f"--max-length {data.max_length}"
    if sampling.max_new_tokens < data.settings.max_new_tokens:
        warn(f"{limit} leaves a reply {sampling.max_new_tokens} tokens. Raise it for longer ones.")
    prompts = (data.template.encode_prompt(row.prompt) for row in data.train + data.held_out)
    if cut := sum(len(ids) > data.max_length - sampling.max_new_tokens for ids in prompts):
        warn(f"{limit} cuts the start off {count(cut, 'prompt')}, to leave room for the reply.")
