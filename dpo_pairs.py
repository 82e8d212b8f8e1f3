"""Where DPO's pairs come from: your file, or replies that the model writes itself.

The one idea: DPO learns whatever tells the chosen side from the rejected one. So by default the
rejected side is what the model would really say, and the chosen side starts alike and earns a
higher reward. Pairs drawn at two temperatures differ only in how many unlikely tokens they hold,
so that is all they can teach.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt
from tiktoken import Encoding

from data_loader import Example, reply_example
from rewards import REWARDS
from support.console import count, say, warn
from support.data.loading import Data
from support.errors import UserError
from support.evaluation.baselines import length_baseline
from support.evaluation.text_metrics import repetition
from support.lm.models import Model
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer, as_tokenizer
from support.reward.answers import words
from support.reward.feedback import check_yield, without_ties
from support.reward.loading import reward_for_answers, shipped_reward
from support.reward.scorer import Scorer, Term
from support.rows.pair_files import write_pairs
from support.rows.records import Record, prompt_text
from support.run.run import Run
from support.settings import PolicySettings, Rewards, TwoOrMore
from utils import Sampling, generate_replies, generate_tokens

Sides = list[tuple[list[int], list[int]]]  # for each prompt, the chosen and the rejected ids

CAREFUL = Sampling(temperature=0.7, top_k=40)
WILD = Sampling(temperature=1.5, top_k=50)
ORDINARY = Sampling(temperature=1.0, top_k=50)

PAIR_FILES = ("pairs.jsonl", "held_out_pairs.jsonl")


def is_of_style(wanted: Any) -> bool:
    """Whether that reward asks for a habit, and not for a right answer."""
    reward = shipped_reward(wanted, REWARDS)
    return bool(reward and all(term.traits.is_of_style for term in reward.terms))


def needs_practice(rows: Sequence[Record], reward: Scorer | None) -> bool:
    """Whether only a sample can be right, as when the rows hold a query's result but no query."""
    if not (reward and reward.checks_answers(rows)):
        return False
    own = ((row, text) for row in rows[:20] for text in {row.reply, row.answer_text} if text)
    return not any(reward(row, text) >= 1 for row, text in own)


@dataclass(frozen=True, kw_only=True)
class PairSettings(PolicySettings):
    pairs_from: Literal["reward", "temperature", "data", "best-of-n"] | None = None
    """Make pairs from the prompts: a better reply against the greedy reply (reward), careful
    against wild samples (temperature), the file's reply against a sample (data), or best against
    worst sample (best-of-n). By default the file's own pairs if it has any, else reward, or
    best-of-n if the reward checks answers and the rows hold no right reply."""
    reward: Rewards = ()
    """What a good reply is: a name in rewards.py, FILE.py:FUNCTION, or a reward model's folder.
    Several are summed, and NAME=0.2 gives one a weight. By default, for pairs by reward,
    exact-match if the answers are JSON or a few words, final-number if they are numbers beside
    worked replies, and else no-repeats."""
    num_pairs: PositiveInt | None = None
    """Most training prompts to make a pair for. Some validation prompts get one too. By default 640
    where best-of-n is the default, 400 for pairs by a reward other than no-repeats or one-sentence,
    else 200."""
    num_samples: TwoOrMore | None = None
    """Most samples for one prompt. By default 8 where best-of-n is the default, else 4."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward and self.pairs_from == "temperature":
            raise UserError("temperature pairs are not scored. Drop --reward, or --pairs-from.")

    def dependent_defaults(self, rows: Sequence[Record], reward: Scorer | None) -> dict[str, Any]:
        usual = super().dependent_defaults(rows, reward)
        if not self.pairs_from and needs_practice(rows, reward):
            return usual | {"pairs_from": "best-of-n", "num_pairs": 640, "num_samples": 8}
        has_pairs = rows[0].rejected is not None and not self.reward
        source = self.pairs_from or (None if has_pairs else "reward")
        name = self.reward or reward_for_answers(rows, REWARDS) or "no-repeats"
        own = {"pairs_from": source, "reward": name if source == "reward" else None}
        num_pairs = 400 if source == "reward" and not is_of_style(name) else 200
        return usual | own | {"num_pairs": num_pairs, "num_samples": 4}


@dataclass(eq=False)
class Pair:
    record: Record
    chosen: Example
    rejected: Example
    reference_logps: list[float] = field(default_factory=list)  # of the chosen and the rejected

    @property
    def tokens(self) -> int:
        """The two sides share their prompt."""
        return self.chosen.tokens + self.rejected.learned_tokens


@dataclass(frozen=True)
class Sampler:
    """A model, and all that a source of pairs needs in order to make it answer some prompts."""

    model: Model
    template: Template
    max_new_tokens: int
    seeds: Sequence[int | None]  # one for each sample that a prompt may get

    def replies(self, records: Sequence[Record], sampling: Sampling, turn: int) -> list[list[int]]:
        prompts = [record.prompt for record in records]
        sampling = replace(sampling, max_new_tokens=self.max_new_tokens)
        return generate_replies(self.model, self.template, prompts, sampling, self.seeds[turn])


def draw_seeds(seed: int | None, samples: int) -> list[int | None]:
    draws = random.Random(seed)
    return [None if seed is None else draws.getrandbits(32) for _ in range(samples)]


# The four sources of pairs. A reward is None unless there is a --reward, which the first needs.


def by_reward(sampler: Sampler, records: Sequence[Record], reward: Any) -> Sides:
    """The best reply found, against the greedy one. They may be the same.

    If no sample gets full marks and the row's own reply does, or else its answer, that is the best.
    """
    if reward.only_the_answer:
        return by_answer(sampler, records, reward)
    model, template, seeds = sampler.model, sampler.template, sampler.seeds
    sampling = replace(CAREFUL, max_new_tokens=sampler.max_new_tokens)
    prompts = [template.encode_prompt(record.prompt) for record in records]
    greedy = generate_tokens(model, prompts, template.stop_ids, replace(sampling, temperature=0))
    # A pair cannot hold an empty reply, so there a sample stands in.
    if blank := [row for row, ids in enumerate(greedy) if not template.decode_reply(ids).strip()]:
        samples = sampler.replies([records[row] for row in blank], CAREFUL, turn=-1)
        for row, reply in zip(blank, samples, strict=True):
            greedy[row] = reply

    def rank(row: int, reply: list[int]) -> tuple[bool, float]:
        """A reply that was cut off ranks below any that ended."""
        text = template.decode_reply(reply, records[row].prompt)
        if not text.strip():
            return False, -math.inf
        return template.has_stopped(reply), reward(records[row], text)

    best, ranks = greedy.copy(), [rank(row, reply) for row, reply in enumerate(greedy)]
    perfect = True, reward.full_marks
    for attempt, seed in enumerate(seeds):
        rows = [row for row in range(len(records)) if ranks[row] < perfect]
        # Sides that start alike show DPO where the fault lies. Later tries start from nothing.
        keep = 0.5 if attempt < len(seeds) / 2 else 0
        starts = [greedy[row][: int(keep * len(greedy[row]))] for row in rows]
        begun = [prompts[row] + start for row, start in zip(rows, starts, strict=True)]
        ends = generate_tokens(model, begun, template.stop_ids, sampling, seed)
        for row, start, end in zip(rows, starts, ends, strict=True):
            reply = (start + end)[: sampling.max_new_tokens]
            if (new := rank(row, reply)) > ranks[row]:
                best[row], ranks[row] = reply, new

    for row, record in enumerate(records):
        own = dict.fromkeys(filter(None, (record.reply, record.answer_text)))
        for text in own if ranks[row] < perfect else ():
            score = reward(record, text)
            # A sum, or a reward of your own, may give no reply full marks. There it need only win.
            need_only_win = reward.parts or reward.full_marks == math.inf
            if score >= reward.full_marks or (need_only_win and score > ranks[row][1]):
                best[row] = template.encode_reply(text, record.prompt)
                break
    return list(zip(best, greedy, strict=True))


def by_answer(sampler: Sampler, records: Sequence[Record], reward: Scorer) -> Sides:
    """The right answer against a sample. Greedy replies would give pairs only where the model is
    wrong, and in mending those it would unlearn the prompts that it gets right."""
    rows = [
        row
        if row.reply and reward(row, row.reply) >= reward(row, row.answer_text)
        else replace(row, reply=row.answer_text)
        for row in records
    ]
    return from_data(sampler, rows, reward)


def by_temperature(sampler: Sampler, records: Sequence[Record], reward: Any = None) -> Sides:
    """A careful sample against a wild one."""
    careful, wild = sampler.replies(records, CAREFUL, 0), sampler.replies(records, WILD, 1)
    return list(zip(careful, wild, strict=True))


def from_data(sampler: Sampler, records: Sequence[Record], reward: Scorer | None) -> Sides:
    """The row's own reply against a sample. A reward may decide otherwise."""
    answers = [sampler.template.encode_reply(record.reply, record.prompt) for record in records]
    samples = sampler.replies(records, ORDINARY, 0)
    if not reward:
        return list(zip(answers, samples, strict=True))
    return best_and_worst(records, [answers, samples], reward, sampler.template)


def best_of_n(sampler: Sampler, records: Sequence[Record], reward: Scorer | None) -> Sides:
    """The best of several samples against the worst."""
    n = len(sampler.seeds)
    # All in one call, so that a prompt's samples share the work for as long as they agree.
    replies = sampler.replies([record for record in records for _ in range(n)], ORDINARY, 0)
    samples = [replies[turn::n] for turn in range(n)]
    reward = reward or Scorer(Term("on-topic", on_topic))
    return best_and_worst(records, samples, reward, sampler.template)


SOURCES: dict[str, Callable[[Sampler, Sequence[Record], Scorer | None], Sides]] = {
    "reward": by_reward,
    "temperature": by_temperature,
    "data": from_data,
    "best-of-n": best_of_n,
}


def on_topic(prompt: str, reply: str, answer: str) -> float:
    """It likes a reply that takes up the question's words and does not repeat itself."""
    asked = set(words(prompt))
    return len(asked & set(words(reply))) / max(len(asked), 1) - 2 * repetition(reply)


def best_and_worst(
    records: Sequence[Record], rounds: list[list[list[int]]], reward: Scorer, template: Template
) -> Sides:
    """Of the replies that each record got in the rounds. If all tie, the two are the same."""
    sides = []
    for record, *replies in zip(records, *rounds, strict=True):
        texts = [template.decode_reply(reply, record.prompt) for reply in replies]
        scores = reward.of_each(record, texts)
        # A reply that was cut off ranks below any that ended.
        ranks = list(zip(map(template.has_stopped, replies), scores, strict=True))
        sides.append((replies[ranks.index(max(ranks))], replies[ranks.index(min(ranks))]))
    return sides


# From a source to the pairs of a run


class Pairs(NamedTuple):
    train: list[Pair]
    held_out: list[Pair]
    set_aside: list[Pair]  # for the run's own check, if there is no reward to go by


def collect_pairs(model: Model, data: Data, reward: Scorer | None, run: Run) -> Pairs:
    """From the file, or made by the model. The first two parts are also saved, to look at."""
    parts = [data.train, data.held_out, [] if reward else list(data.check)]
    if run.settings.pairs_from:
        if data.train[0].rejected is not None:
            warn("the file's rejected replies are not used, since pairs are made afresh.")
        parts = make_own_pairs(model, reward, parts, run)
    pairs, held_out_pairs = build_both(parts[0], parts[1], run.template, run.settings.max_length)
    check_pairs = build_pairs(parts[2], run.template, run.settings.max_length, "selection pair")
    if run.is_main:
        for name, some in zip(PAIR_FILES, (pairs, held_out_pairs), strict=True):
            write_pairs((pair.record for pair in some), run.folder / name, run.template.stop_ids)
    # If one side is nearly always the longer, DPO can learn length in place of your preference.
    rule, scores = length_baseline(
        [pair.chosen.learned_tokens for pair in pairs],
        [pair.rejected.learned_tokens for pair in pairs],
    )
    say(
        f"{count(len(pairs), 'pair')} to train on, {len(held_out_pairs):,} held out. "
        f'"{rule.capitalize()}" scores {sum(scores) / len(scores):.0%}.'
    )
    return Pairs(pairs, held_out_pairs, check_pairs)


def make_own_pairs(
    model: Model, reward: Scorer | None, parts: list[list[Record]], run: Run
) -> list[list[Record]]:
    """Pairs for some of the prompts in each of those three parts."""
    settings, template = run.settings, run.template
    source, wanted = settings.pairs_from, settings.num_pairs
    if settings.max_steps:  # no more than the run will reach
        wanted = min(wanted, settings.max_steps * run.items_per_step)
    train = pick_prompts(parts[0], wanted, settings.seed)
    held_out = pick_prompts(parts[1], (wanted + 1) // 2, settings.seed)
    held_out = held_out[: (wanted + 3) // 4] if source == "reward" else held_out

    def sample() -> Sides:
        say(f"Sampling pairs ({source}) for {len(train)} + {len(held_out)} validation prompts ...")
        model.to(run.machine.device)  # one that is to be sharded is not there yet
        seeds = draw_seeds(settings.seed, settings.num_samples)
        sampler = Sampler(model, template, settings.max_new_tokens, seeds)
        with run.autocast():
            return SOURCES[source](sampler, train + held_out + parts[2], reward)

    sides = iter(run.remember("pairs", sample))
    made = [(rows, [next(sides) for _ in rows]) for rows in (train, held_out, parts[2])]
    if reward:  # equal sides then mean that nothing scored higher
        check_yield(*made[0], template, reward, reward_for_answers(train, REWARDS) or "rouge-l")
        made = [without_ties(*part) for part in made]
    return [as_pairs(*part, template) for part in made]


def pick_prompts(records: list[Record], wanted: int, seed: int) -> list[Record]:
    distinct = list({record.prompt: record for record in records}.values())
    return random.Random(seed).sample(distinct, min(wanted, len(distinct)))


def as_pairs(records: Sequence[Record], sides: Sides, template: Template) -> list[Record]:
    """A pair keeps its ids: encoding the text again may give other tokens than were sampled."""
    pairs = []
    for record, ids in zip(records, sides, strict=True):
        chosen, rejected = (template.decode_reply(side, record.prompt) for side in ids)
        pairs.append(replace(record, reply=chosen, rejected=rejected, ids=(ids[0], ids[1])))
    filled = [pair for pair in pairs if pair.reply.strip() and (pair.rejected or "").strip()]
    if len(filled) < len(pairs):
        warn(f"left out {count(len(pairs) - len(filled), 'sampled pair')} with an empty reply.")
    return filled


def make_pair(record: Record, template: Template, max_length: int) -> tuple[Pair, bool]:
    """Two examples with the very same prompt ids, and whether a reply had to be cut."""
    prompt = template.encode_prompt(record.prompt)
    texts, saved_ids = (record.reply, record.rejected or ""), record.ids or ([], [])
    sides = [
        ids
        if template.spells(ids, text, record.prompt)
        else template.encode_reply(text, record.prompt)
        for text, ids in zip(texts, saved_ids, strict=True)
    ]
    was_cut = len(prompt) + max(map(len, sides)) > max_length
    room = max(max_length - len(prompt), 0)
    chosen, rejected = (reply_example(prompt[:max_length], side[:room]) for side in sides)
    return Pair(record, chosen, rejected), was_cut


def build_pairs(
    records: Sequence[Record], template: Template, max_length: int, noun: str = "pair"
) -> list[Pair]:
    """The pairs that can teach something: those whose sides differ."""
    made = [make_pair(record, template, max_length) for record in records]
    pairs = [pair for pair, _ in made if pair.chosen != pair.rejected]
    if cut := sum(was_cut for _, was_cut in made):
        warn(f"in {count(cut, noun)}, a reply is cut at {max_length:,} tokens.")
    if equal := len(made) - len(pairs):
        warn(f"left out {count(equal, noun)} with equal sides{' (after any cut)' * bool(cut)}.")
    return pairs


def build_both(
    train: Sequence[Record], held_out: Sequence[Record], template: Template, max_length: int
) -> tuple[list[Pair], list[Pair]]:
    if not (pairs := build_pairs(train, template, max_length)):
        raise UserError("No pair has two different replies. Use other data.")
    return pairs, build_pairs(held_out, template, max_length, "validation pair")


def create_preference_pairs(
    model: Model,
    tokenizer: Tokenizer | Encoding,
    prompts: Sequence[str],
    num_pairs: int = 20,
    *,
    max_new_tokens: int = 64,
    seed: int | None = None,
) -> list[dict[str, str]]:
    """Temperature pairs for prompts that are already formatted, going round them if they are few.

    A pair with an empty reply or equal sides is left out, with a note.
    """
    template = Template("none", as_tokenizer(tokenizer))
    records = [Record(prompts[i % len(prompts)], "") for i in range(num_pairs if prompts else 0)]
    sides = by_temperature(Sampler(model, template, max_new_tokens, draw_seeds(seed, 2)), records)
    sampled = as_pairs(records, sides, template)
    records = [pair.record for pair in build_pairs(sampled, template, max_length=2**31)]
    return [
        {"prompt": prompt_text(r.prompt), "chosen": r.reply, "rejected": r.rejected or ""}
        for r in records
    ]
