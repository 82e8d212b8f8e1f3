"""Where DPO's pairs come from: your file, or replies that the model writes itself.

The one idea: DPO learns whatever tells the chosen side from the rejected one. Pairs drawn at two
temperatures differ only in how many unlikely tokens they hold, so that is all they can teach.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from tiktoken import Encoding

from data_loader import Example, make_example, prompt_overflow
from support.console import count, say, warn
from support.errors import UserError
from support.evaluation.metrics import wins
from support.evaluation.text_metrics import repetition, words
from support.lm.models import Model
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer, as_tokenizer
from support.rows.pair_files import write_pairs
from support.rows.records import IGNORE, Prompt, Record, prompt_text
from support.settings import TrainSettings
from support.training.data import Data
from support.training.job import Job
from utils import Sampling, generate_replies

PairSource = Literal["temperature", "data", "best-of-n"]
Sides = list[tuple[list[int], list[int]]]

CAREFUL = Sampling(temperature=0.7, top_k=40)  # the chosen side
WILD = Sampling(temperature=1.5, top_k=50)  # the rejected side
ORDINARY = Sampling(temperature=1.0, top_k=50)


def score_reply(prompt: str, reply: str) -> float:
    """How good a reply is, for --pairs-from best-of-n. Put your own rule here.

    This one likes a reply that takes up the question's words and does not repeat itself.
    """
    asked = set(words(prompt))
    return len(asked & set(words(reply))) / max(len(asked), 1) - 2 * repetition(reply)


@dataclass(kw_only=True)
class PairSettings(TrainSettings):
    pairs_from: PairSource | None = None
    """Make pairs from the prompts: careful against wild samples (temperature), the file's reply
    against a sample (data), or best against worst sample (best-of-n). By default the file's own
    pairs if it has any, else temperature."""
    num_pairs: int = 200
    """Most pairs to make for training, one to a prompt. Half as many are made to hold out."""
    num_samples: int = 4
    """The n of best-of-n."""
    max_new_tokens: int = 64
    """Cut a sampled reply off after this many tokens."""


@dataclass
class Pair:
    record: Record
    chosen: Example
    rejected: Example
    reference_logps: list[float] | None = None  # of the chosen and the rejected reply


def collect_pairs(model: Model, job: Job[Data[PairSettings]]) -> tuple[list[Pair], list[Pair]]:
    """The training and the held-out pairs, which are also saved in the run's folder to look at."""
    data, folder = job.data, job.folder
    train, held_out = data.train, data.held_out
    if data.settings.pairs_from or train[0].rejected is None:
        train, held_out = make_own_pairs(model, job)
    pairs = build_pairs(train, data.template, data.max_length)
    held_out_pairs = build_pairs(held_out, data.template, data.max_length, "held-out pair")
    if not pairs:
        raise UserError(f"No pair from {data.file.path} has two different replies. Use other data.")
    if job.engine.is_main:
        write_pairs((pair.record for pair in pairs), folder / "pairs.jsonl")
        write_pairs((pair.record for pair in held_out_pairs), folder / "held_out_pairs.jsonl")
    # If one side is nearly always the longer, DPO can learn length in place of your preference.
    longer = fmean(wins(p.chosen.learned_tokens, p.rejected.learned_tokens) for p in pairs)
    say(
        f"{count(len(pairs), 'pair')} to train on, {len(held_out_pairs):,} held out. "
        f'"Pick the longer" scores {longer:.0%}.'
    )
    return pairs, held_out_pairs


def make_own_pairs(model: Model, job: Job[Data[PairSettings]]) -> tuple[list[Record], list[Record]]:
    """Sampled pairs for some of the training prompts, and for some of the held-out ones."""
    data, engine, settings = job.data, job.engine, job.settings
    source, wanted = settings.pairs_from or "temperature", settings.num_pairs
    if settings.max_steps:  # no more than the run will reach
        per_step = settings.batch_size * settings.grad_accum * engine.processes
        wanted = min(wanted, settings.max_steps * per_step)
    train = pick_prompts(data.train, wanted, settings.seed)
    held_out = pick_prompts(data.held_out, (wanted + 1) // 2, settings.seed)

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
            )

    sides = job.saves.remember("sampled", sample)
    return (
        as_pairs(train, sides[: len(train)], data.template),
        as_pairs(held_out, sides[len(train) :], data.template),
    )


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
) -> Sides:
    """The ids of a chosen and a rejected reply to each record's prompt."""
    prompts: list[Prompt] = [record.prompt for record in records]
    seeds = random.Random(seed)

    def sample(sampling: Sampling) -> list[list[int]]:
        sampling = replace(sampling, max_new_tokens=max_new_tokens)
        own_seed = None if seed is None else seeds.getrandbits(32)
        return generate_replies(model, template, prompts, sampling, own_seed)

    if source == "temperature":
        chosen, rejected = sample(CAREFUL), sample(WILD)
    elif source == "data":
        chosen = [template.encode_reply(record.reply, record.prompt) for record in records]
        rejected = sample(ORDINARY)
    else:
        chosen, rejected = [], []
        for prompt, *replies in zip(
            prompts, *(sample(ORDINARY) for _ in range(num_samples)), strict=True
        ):
            texts = [template.decode_reply(reply, prompt) for reply in replies]
            scores = [score(prompt_text(prompt), text) for text in texts]
            chosen.append(replies[scores.index(max(scores))])
            rejected.append(replies[scores.index(min(scores))])  # the same reply if all tie
    return list(zip(chosen, rejected, strict=True))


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
    prompt = prompt[prompt_overflow(len(prompt), longest, max_length) :]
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
