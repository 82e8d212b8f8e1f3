"""Replies that a model writes in order to learn from them, or to be checked by them.

The one idea: a sampled reply is an example like any other, with a mask that says which tokens the
model wrote. It keeps the very ids that were sampled, since encoding its text again may give others.
A tool changes only that mask: its results stand between the model's turns, and are not learned.
"""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from statistics import fmean
from typing import Any

from data_loader import Example, reply_example
from support.console import counting
from support.data.loading import Data
from support.lm.devices import set_up_machine
from support.lm.models import Model, load_model
from support.lm.templates import Template
from support.lm.tool_turns import as_short_text, call_counts
from support.reward.answers import is_an_answer
from support.reward.scorer import Scorer
from support.reward.tools import Tools
from support.rows.records import IGNORE, Prompt, Record, Turn, prompt_text
from support.run.run import Run
from support.settings import MachineSettings, is_sharded
from support.teaching.server import Keep
from support.teaching.teacher import Teacher
from utils import Sampling, stream_tokens

# Of the panels that plot these replies' metrics.
TITLES = {
    "reward": "Rewards",
    "length": "Reply length in tokens",
    "stops": "Share that stops",
    "entropy": "Entropy per token",
    "equal_groups": "Share of equal groups",
    "calls": "Tool calls per reply",
    "failed_calls": "Failed calls per reply",
}


@dataclass
class Episode:
    """All that follows one prompt: any tool calls, their results, and a reply."""

    prompt: Prompt
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # an id that the model wrote, else IGNORE
    turns: list[Turn] = field(default_factory=list)  # the calls and results
    reply_ids: list[int] = field(default_factory=list)  # of the model's last turn
    reply: str = ""
    stops: bool = False  # false if it ran out of tokens or of turns

    @property
    def example(self) -> Example:
        return reply_example(self.prompt_ids, self.ids, self.labels)

    def own(self, values: Sequence[float]) -> list[float]:
        """Of a value for each token, those for the tokens that the model wrote."""
        return [value for value, label in zip(values, self.labels, strict=False) if label != IGNORE]

    @property
    def transcript(self) -> str:
        return "\n".join([*map(as_short_text, self.turns), self.reply])


def roll_out(
    model: Model,
    template: Template,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    seed: int | Sequence[int] | None = None,
    tools: Tools | None = None,
    **options: Any,  # of stream_tokens
) -> list[Episode]:
    """Sample until the model ends its turn. If it has called a tool, add the result and go on."""
    prompts = [tools.opening(prompt) for prompt in prompts] if tools else prompts
    encode = cache(template.encode_prompt)  # the replies of a group share their prompt
    episodes = [Episode(prompt, encode(prompt)) for prompt in prompts]
    unread: list[deque[int]] = [deque() for _ in prompts]
    asked, stop_ids = [episode.prompt_ids for episode in episodes], template.stop_ids
    tokens = stream_tokens(model, asked, stop_ids, sampling, seed, unread=unread, **options)
    with counting("Sampling", len(prompts)) as advance:
        for row, token in tokens:
            episode = episodes[row]
            episode.ids.append(token)
            episode.labels.append(token)  # the model wrote it, so it is learned
            episode.reply_ids.append(token)
            if tools and token in stop_ids:
                room = sampling.max_new_tokens - len(episode.ids)
                results = run_calls(episode, template, tools, room)
                episode.ids += results
                episode.labels += [IGNORE] * len(results)  # a tool wrote these
                unread[row] += results  # the model reads them next, with its cache as it is
            is_full = len(episode.ids) >= sampling.max_new_tokens
            advance(is_full or (token in stop_ids and not unread[row]))
    for episode, left in zip(episodes, unread, strict=True):
        read = len(episode.ids) - len(left)  # the limit may have fallen inside a result
        episode.ids, episode.labels = episode.ids[:read], episode.labels[:read]
        episode.reply = template.decode_reply(episode.reply_ids, episode.prompt)
        episode.stops = template.has_stopped(episode.reply_ids)
    return episodes


def run_calls(episode: Episode, template: Template, tools: Tools, room: int) -> list[int]:
    """Runs any calls in the model's last turn, and returns the ids of their results."""
    turn, calls = template.read_calls(episode.reply_ids, episode.prompt)
    if not calls:  # that turn is its reply
        return []
    episode.turns.append(turn)
    episode.reply_ids = []
    if sum(each.role == "assistant" for each in episode.turns) == tools.max_turns:
        return []  # it has no turn left for a reply
    results = [tools.run(call, template, room) for call in calls]  # an error is a result too
    episode.turns += results
    return template.encode_results(results)


def rewards_of(
    episodes: Sequence[Episode],
    records: Sequence[Record],
    reward: Scorer,
    tools: Tools | None,
    is_group: bool = False,
) -> dict[str, list[float]]:
    """Under "reward", and by each part of a sum. One that did not stop ranks last."""
    if tools:
        played = ([*each.turns, Turn("assistant", each.reply)] for each in episodes)
        records = list(map(reward.with_turns, records, played))
    replies, stops = [each.reply for each in episodes], [each.stops for each in episodes]
    return reward.with_parts(records, replies, stops, is_group)


def calls_of(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    counts = [call_counts(episode.turns) for episode in episodes]
    return {name: [each[name] for each in counts] for name in counts[0]}


@dataclass
class Group:
    """Several scored replies to one prompt."""

    examples: list[Example]  # each is the prompt and a reply, with its EOS token if it stopped
    rewards: list[float]
    question: str
    texts: list[str]
    stops: list[bool]
    entropy: float  # summed over every token of every reply
    old_log_probs: list[float] = field(default_factory=list)  # for those tokens, if needed
    reference_log_probs: list[float] = field(default_factory=list)
    parts: dict[str, list[float]] = field(default_factory=dict)  # of a sum of rewards, and calls

    def __post_init__(self) -> None:
        self.examples = [Example(*each) for each in self.examples]  # a save has them as lists

    @property
    def weight(self) -> int:
        """Every sampled token of a step counts the same, however its batches are divided."""
        return sum(example.learned_tokens for example in self.examples)

    @property
    def tokens(self) -> int:
        """The replies share their prompt."""
        prompt = next(at for at, label in enumerate(self.examples[0].labels) if label != IGNORE)
        return prompt + sum(example.tokens - prompt for example in self.examples)

    @property
    def is_equal(self) -> bool:
        return min(self.rewards) == max(self.rewards)


def sample_groups(
    model: Model,
    template: Template,
    records: Sequence[Record],
    reward: Scorer,
    sampling: Sampling,
    seeds: Sequence[Sequence[int]],
    tools: Tools | None = None,
) -> list[Group]:
    """A group for each record's prompt, with one reply for each of its seeds."""
    prompts = [record.prompt for record, own in zip(records, seeds, strict=True) for _ in own]
    entropies: list[list[float]] = [[] for _ in prompts]
    episodes = roll_out(
        model, template, prompts, sampling, [*chain(*seeds)], tools, entropies=entropies
    )

    groups, start = [], 0
    for record, own_seeds in zip(records, seeds, strict=True):
        own = slice(start, start := start + len(own_seeds))
        scores = rewards_of(episodes[own], [record] * len(own_seeds), reward, tools, is_group=True)
        group = Group(
            examples=[episode.example for episode in episodes[own]],
            rewards=scores.pop("reward"),
            parts=scores | (calls_of(episodes[own]) if tools else {}),
            question=prompt_text(episodes[own][0].prompt),
            texts=[episode.transcript for episode in episodes[own]],
            stops=[episode.stops for episode in episodes[own]],
            entropy=sum(chain(*map(Episode.own, episodes[own], entropies[own]))),
        )
        groups.append(group)
    return groups


def sample_step(step: int, records: Sequence[Record], reward: Scorer, run: Run) -> list[Group]:
    """The groups of one training step. At temperature 1 and with no top-k, they follow the model's
    own distribution."""
    settings = run.settings
    sampling = Sampling(max_new_tokens=settings.max_new_tokens, temperature=1.0)
    # Each reply has its own seed. So it is the same after --resume, and with any --batch-size.
    draws = random.Random(f"{settings.seed} {step}")
    seeded = [(row, [draws.getrandbits(32) for _ in range(settings.group_size)]) for row in records]

    def answer(some: list[tuple[Record, list[int]]]) -> list[Group]:
        rows, seeds = zip(*some, strict=True)
        return sample_groups(run.model, run.template, rows, reward, sampling, seeds, run.tools)

    return run.map(answer, seeded)


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    tokens = sum(group.weight for group in groups)
    stops = [stopped for group in groups for stopped in group.stops]
    return {
        "reward": fmean(reward for group in groups for reward in group.rewards),
        **{name: fmean(s for g in groups for s in g.parts[name]) for name in groups[0].parts},
        "length": (tokens - sum(stops)) / len(stops),
        "stops": fmean(stops),
        "entropy": sum(group.entropy for group in groups) / tokens,
        "equal_groups": fmean(group.is_equal for group in groups),
        "loss": 0.0,  # the batches add theirs
    }


def teachers_replies(
    teacher: Teacher, prompts: list[Prompt], room: int, keep: Keep, machine: MachineSettings
) -> None:
    """Keeps each greedy reply as it ends. The student gets its text, as its own ids may differ."""
    device, template, constraint = set_up_machine(machine), teacher.template, teacher.constraint
    model, greedy = load_model(teacher.name, template, device), Sampling(max_new_tokens=room)
    asked = list(map(template.encode_prompt, prompts))
    replies: list[list[int]] = [[] for _ in prompts]
    with device.autocast(), counting("Asking the teacher", len(prompts)) as advance:
        for row, token in stream_tokens(
            model, asked, template.stop_ids, greedy, machine.seed, constraint=constraint
        ):
            (reply := replies[row]).append(token)
            if template.has_stopped(reply) or len(reply) == room:
                keep(row, template.decode_reply(reply, prompts[row]), template.has_stopped(reply))
                advance(1)


# Validation. A falling loss, and even a rising reward, can hide a model that got worse.


def greedy_metrics(
    records: Sequence[Record], reward: Scorer | None, room: int, run: Run
) -> dict[str, float]:
    """How the model's greedy replies do, with `room` tokens for each."""
    if not records or is_sharded():  # then no process holds enough of the model to generate alone
        return {}
    prompts, greedy = [record.prompt for record in records], Sampling(max_new_tokens=room)
    with run.autocast():
        episodes = roll_out(run.model, run.template, prompts, greedy, tools=run.tools)
    answered = [(each, row) for each, row in zip(episodes, records, strict=True) if row.answer_text]
    metrics: dict[str, Sequence[float]] = {
        **(rewards_of(episodes, records, reward, run.tools) if reward else {}),
        **(calls_of(episodes) if run.tools else {}),
        "length": [each.example.learned_tokens - each.stops for each in episodes],
        "stops": [each.stops for each in episodes],
        "exact_match": [each.stops and is_an_answer(each.reply, row) for each, row in answered],
    }
    return {name: fmean(values) for name, values in metrics.items() if values}


def self_check(data: Data, reward: Scorer | None, run: Run) -> dict[str, float]:
    """On the selection prompts, by which the run chooses the weights to keep."""
    metrics = greedy_metrics(data.check, reward, run.settings.max_new_tokens, run)
    return {f"check_{name}": value for name, value in metrics.items()}


def held_out_reward(data: Data, reward: Scorer, run: Run) -> dict[str, float]:
    """On a draw of the validation prompts, beside the run's own check."""
    metrics = greedy_metrics(data.scored, reward, run.settings.max_new_tokens, run)
    return metrics | self_check(data, reward, run)
