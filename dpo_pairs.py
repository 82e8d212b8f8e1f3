"""Where DPO's pairs come from: your file, or replies that the model writes itself.

The one idea: DPO learns whatever tells the chosen side from the rejected one. So by default the
rejected side is what the model would really say, and the chosen side starts alike and earns a
higher reward. Pairs drawn at two temperatures differ only in how many unlikely tokens they hold,
so that is all they can teach.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tiktoken import Encoding

from data_loader import Example, make_example, prompt_overflow
from rewards import REWARDS
from support.console import count, say, warn
from support.errors import UserError
from support.evaluation.baselines import length_baseline
from support.evaluation.scoring import (
    Scorer,
    load_reward,
    report_yield,
    too_few_pairs,
    without_ties,
)
from support.evaluation.text_metrics import repetition, words
from support.lm.models import Model
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer, as_tokenizer
from support.rows.pair_files import write_pairs
from support.rows.records import IGNORE, Prompt, Record, prompt_text
from support.run.data import Data
from support.run.run import Job
from support.settings import TrainSettings
from utils import Sampling, generate_replies, generate_tokens

PairSource = Literal["reward", "temperature", "data", "best-of-n"]
Sides = list[tuple[list[int], list[int]]]

CAREFUL = Sampling(temperature=0.7, top_k=40)  # the chosen side
WILD = Sampling(temperature=1.5, top_k=50)  # the rejected side
ORDINARY = Sampling(temperature=1.0, top_k=50)
_NO_REPEATS = load_reward(None, REWARDS)


def score_reply(prompt: str, reply: str) -> float:
    """How good a reply is, for --pairs-from best-of-n without a --reward.

    It likes a reply that takes up the question's words and does not repeat itself.
    """
    asked = set(words(prompt))
    return len(asked & set(words(reply))) / max(len(asked), 1) - 2 * repetition(reply)


@dataclass(kw_only=True)
class PairSettings(TrainSettings):
    pairs_from: PairSource | None = None
    """Make pairs from the prompts: a better sample against the greedy reply (reward), careful
    against wild samples (temperature), the file's reply against a sample (data), or best against
    worst sample (best-of-n). By default the file's own pairs if it has any, else reward."""
    reward: str | None = None
    """What a good reply is: a name in rewards.py, FILE.py:FUNCTION, or a reward model's folder. By
    default no-repeats."""
    num_pairs: int = 200
    """Most training prompts to make a pair for. Some held-out prompts get one too."""
    num_samples: int = 4
    """Most samples for one prompt."""
    max_new_tokens: int = 64
    """Cut a sampled reply off after this many tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward and self.pairs_from == "temperature":
            raise UserError("temperature pairs are not scored. Drop --reward, or --pairs-from.")


@dataclass
class Pair:
    record: Record
    chosen: Example
    rejected: Example
    reference_logps: list[float] | None = None  # of the chosen and the rejected reply


def collect_pairs(
    model: Model, job: Job[Data[PairSettings]], reward: Scorer | None = None
) -> tuple[list[Pair], list[Pair]]:
    """The training and the held-out pairs, which are also saved in the run's folder to look at."""
    data, folder = job.data, job.folder
    train, held_out = data.train, data.held_out
    if data.settings.pairs_from or data.settings.reward or train[0].rejected is None:
        if train[0].rejected is not None:
            warn("the file's rejected replies are not used, since pairs are made afresh.")
        train, held_out = make_own_pairs(model, job, reward)
    pairs = build_pairs(train, data.template, data.max_length)
    held_out_pairs = build_pairs(held_out, data.template, data.max_length, "held-out pair")
    if not pairs:
        raise UserError(f"No pair from {data.file.path} has two different replies. Use other data.")
    if job.engine.is_main:
        write_pairs((pair.record for pair in pairs), folder / "pairs.jsonl")
        write_pairs((pair.record for pair in held_out_pairs), folder / "held_out_pairs.jsonl")
    # If one side is nearly always the longer, DPO can learn length in place of your preference.
    rule, scores = length_baseline(
        [pair.chosen.learned_tokens for pair in pairs],
        [pair.rejected.learned_tokens for pair in pairs],
    )
    say(
        f"{count(len(pairs), 'pair')} to train on, {len(held_out_pairs):,} held out. "
        f'"{rule.capitalize()}" scores {sum(scores) / len(scores):.0%}.'
    )
    return pairs, held_out_pairs


def make_own_pairs(
    model: Model, job: Job[Data[PairSettings]], reward: Scorer | None = None
) -> tuple[list[Record], list[Record]]:
    """Pairs for some training prompts and some held-out ones. Fills in settings.pairs_from."""
    data, engine, settings = job.data, job.engine, job.settings
    reward, wanted = reward or load_reward(settings.reward, REWARDS, settings), settings.num_pairs
    if settings.max_steps:  # no more than the run will reach
        per_step = settings.batch_size * settings.grad_accum * engine.processes
        wanted = min(wanted, settings.max_steps * per_step)
    was_asked_for = bool(settings.pairs_from or settings.reward)
    # A save that holds "sampled" pairs goes on with them.
    usual: PairSource = "temperature" if job.saves.remembers("sampled") else "reward"
    source = settings.pairs_from = settings.pairs_from or usual
    train = pick_prompts(data.train, wanted, settings.seed)
    held_out = pick_prompts(data.held_out, (wanted + 1) // 2, settings.seed)
    held_out = held_out[: (wanted + 3) // 4] if source == "reward" else held_out

    def sample() -> Sides:
        say(f"Sampling pairs ({source}) for {len(train)} + {len(held_out)} held-out prompts ...")
        with engine.autocast():
            return sample_sides(
                model.to(engine.machine.device),  # one that is to be sharded is not there yet
                data.template,
                train + held_out,
                source,
                max_new_tokens=settings.max_new_tokens,
                num_samples=settings.num_samples,
                seed=settings.seed,
                reward=reward if settings.reward else None,
            )

    sides = job.saves.remember("by reward" if source == "reward" else "sampled", sample)
    parts = [(train, sides[: len(train)]), (held_out, sides[len(train) :])]
    if source == "reward" or settings.reward:  # equal sides then mean that nothing scored higher
        if problem := too_few_pairs(*parts[0], data.template, reward):
            if was_asked_for:
                raise UserError(problem)
            warn("this model gives too few pairs by no-repeats. Using temperature pairs.")
            settings.pairs_from = "temperature"
            return make_own_pairs(model, job)
        report_yield(*parts[0], data.template, reward)
        parts = [without_ties(*part) for part in parts]
    return as_pairs(*parts[0], data.template), as_pairs(*parts[1], data.template)


def _improve_on_greedy(
    model: Model,
    template: Template,
    records: Sequence[Record],
    reward: Scorer,
    sampling: Sampling,
    seeds: Sequence[int | None],
) -> Sides:
    """The best reply found, one try for each seed, and the greedy one. They may be the same."""
    prompts = [template.encode_prompt(record.prompt) for record in records]
    greedy = generate_tokens(model, prompts, template.stop_ids, replace(sampling, temperature=0))
    # A pair cannot hold an empty reply, so there a sample stands in.
    if blank := [row for row, ids in enumerate(greedy) if not template.decode_reply(ids).strip()]:
        again = [prompts[row] for row in blank]
        samples = generate_tokens(model, again, template.stop_ids, sampling, seeds[-1])
        for row, reply in zip(blank, samples, strict=True):
            greedy[row] = reply

    def score(row: int, reply: list[int]) -> float:
        text = template.decode_reply(reply, records[row].prompt)
        return reward(records[row], text) if text.strip() else -math.inf

    best, scores = greedy.copy(), [score(row, reply) for row, reply in enumerate(greedy)]
    for attempt, seed in enumerate(seeds):
        rows = [row for row in range(len(records)) if scores[row] < reward.full_marks]
        # Sides that start alike show DPO where the fault lies. Later tries start from nothing.
        keep = 0.5 if attempt < len(seeds) / 2 else 0
        starts = [greedy[row][: int(keep * len(greedy[row]))] for row in rows]
        begun = [prompts[row] + start for row, start in zip(rows, starts, strict=True)]
        ends = generate_tokens(model, begun, template.stop_ids, sampling, seed)
        for row, start, end in zip(rows, starts, ends, strict=True):
            reply = (start + end)[: sampling.max_new_tokens]
            stops_as_well = template.has_stopped(reply) >= template.has_stopped(best[row])
            if stops_as_well and (new := score(row, reply)) > scores[row]:
                best[row], scores[row] = reply, new
    return list(zip(best, greedy, strict=True))


def pick_prompts(records: list[Record], wanted: int, seed: int) -> list[Record]:
    distinct = list({record.prompt: record for record in records}.values())
    return random.Random(seed).sample(distinct, min(wanted, len(distinct)))


def sample_sides(
    model: Model,
    template: Template,
    records: Sequence[Record],
    source: PairSource = "temperature",
    *,
    max_new_tokens: int = PairSettings.max_new_tokens,
    num_samples: int = PairSettings.num_samples,
    score: Callable[[str, str], float] = score_reply,
    seed: int | None = None,
    reward: Scorer | None = None,
) -> Sides:
    """The ids of a chosen and a rejected reply to each record's prompt."""
    prompts: list[Prompt] = [record.prompt for record in records]
    draws = random.Random(seed)
    seeds = [None if seed is None else draws.getrandbits(32) for _ in range(max(num_samples, 2))]

    def sample(sampling: Sampling, turn: int) -> list[list[int]]:
        sampling = replace(sampling, max_new_tokens=max_new_tokens)
        return generate_replies(model, template, prompts, sampling, seeds[turn])

    if source == "reward":
        careful, reward = replace(CAREFUL, max_new_tokens=max_new_tokens), reward or _NO_REPEATS
        return _improve_on_greedy(model, template, records, reward, careful, seeds)
    if source == "temperature":
        return list(zip(sample(CAREFUL, 0), sample(WILD, 1), strict=True))
    if source == "data":
        answers = [template.encode_reply(record.reply, record.prompt) for record in records]
        candidates = [answers, sample(ORDINARY, 0)]
        if not reward:
            return list(zip(*candidates, strict=True))
    else:
        candidates = [sample(ORDINARY, turn) for turn in range(num_samples)]
    sides = []
    for record, *replies in zip(records, *candidates, strict=True):
        texts = [template.decode_reply(reply, record.prompt) for reply in replies]
        asked = prompt_text(record.prompt)
        scores = reward.of_each(record, texts) if reward else [score(asked, t) for t in texts]
        # The best and the worst, which are the same reply if all tie.
        sides.append((replies[scores.index(max(scores))], replies[scores.index(min(scores))]))
    return sides


def as_pairs(records: Sequence[Record], sides: Sides, template: Template) -> list[Record]:
    """A pair keeps its ids: encoding the text again may give other tokens than were sampled."""
    prompts = [record.prompt for record in records]
    pairs = [
        Record(p, template.decode_reply(c, p), template.decode_reply(r, p), ids=(c, r))
        for p, (c, r) in zip(prompts, sides, strict=True)
    ]
    filled = [pair for pair in pairs if pair.reply.strip() and (pair.rejected or "").strip()]
    if len(filled) < len(pairs):
        warn(f"left out {count(len(pairs) - len(filled), 'sampled pair')} with an empty reply.")
    return filled


def make_pair(record: Record, template: Template, max_length: int) -> tuple[Pair, bool]:
    """Two examples with the very same prompt ids, and whether anything had to be cut."""
    prompt = template.encode_prompt(record.prompt)
    texts, saved_ids = (record.reply, record.rejected or ""), record.ids or ([], [])
    sides = [
        ids
        if template.spells(ids, text, record.prompt)
        else template.encode_reply(text, record.prompt)
        for text, ids in zip(texts, saved_ids, strict=True)
    ]
    longest = max(map(len, sides))
    was_cut = len(prompt) + longest > max_length
    kept = int(prompt[0] == template.bos)  # a BOS token stays
    prompt = prompt[:kept] + prompt[prompt_overflow(len(prompt), longest, max_length) + kept :]
    chosen, rejected = (
        make_example((prompt + side)[:max_length], ([IGNORE] * len(prompt) + side)[:max_length])
        for side in sides
    )
    return Pair(record, chosen, rejected), was_cut


def build_pairs(
    records: Sequence[Record], template: Template, max_length: int, noun: str = "pair"
) -> list[Pair]:
    """The pairs that can teach something: those whose sides differ."""
    made = [make_pair(record, template, max_length) for record in records]
    pairs = [pair for pair, _ in made if pair.chosen != pair.rejected]
    if cut := sum(was_cut for _, was_cut in made):
        warn(f"cut {count(cut, noun)} to --max-length {max_length}.")
    if equal := len(made) - len(pairs):
        warn(f"left out {count(equal, noun)} with equal sides{' (after any cut)' * bool(cut)}.")
    return pairs


def each_once(batches: list[list[Pair]]) -> list[list[Pair]]:
    """Without the repeats of later epochs. A batch stays together, since in bf16 a pair's score
    depends a little on its neighbours."""
    seen: set[int] = set()
    kept = []
    for batch in batches:
        if new := [pair for pair in batch if id(pair) not in seen]:
            kept.append(new)
            seen.update(map(id, new))
    return kept


def create_preference_pairs(
    model: Model,
    tokenizer: Tokenizer | Encoding,
    prompts: Sequence[str],
    num_pairs: int = 20,
    *,
    max_new_tokens: int = PairSettings.max_new_tokens,
    seed: int | None = None,
) -> list[dict[str, str]]:
    """Temperature pairs for prompts that are already formatted, going round them if they are few.

    A pair with an empty reply or equal sides is left out, with a note.
    """
    template = Template("none", as_tokenizer(tokenizer))
    records = [Record(prompts[i % len(prompts)], "") for i in range(num_pairs if prompts else 0)]
    sides = sample_sides(model, template, records, max_new_tokens=max_new_tokens, seed=seed)
    sampled = as_pairs(records, sides, template)
    records = [pair.record for pair in build_pairs(sampled, template, max_length=2**31)]
    return [
        {"prompt": prompt_text(r.prompt), "chosen": r.reply, "rejected": r.rejected or ""}
        for r in records
    ]
