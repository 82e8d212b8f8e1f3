"""Step 4: what changed? The base, SFT and DPO models side by side.

Reads the checkpoints, and rows that neither step trained on. Writes reports/report.html,
results.json, scored_rows.jsonl and comparison.png.

The one idea: no single metric can be trusted. Perplexity scores given replies and misses a model
that never stops; generated replies show that, but are noisy. So we measure both, on the same rows
for every model, and call a difference real only if it survives resampling those rows.

This file runs the models, and keeps a row for each prompt and each pair. The metrics that are read
off those rows are listed in support/evaluation/metrics.py.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from data_loader import Batch, Example, fit, in_groups, make_batch, reply_example, tokenize
from dpo_pairs import build_pairs
from rewards import REWARDS
from rollouts import Episode, roll_out
from support.cli import from_keywords, run_script
from support.console import counting, warn
from support.data.report import report_cuts
from support.evaluation.comparison import Measured
from support.evaluation.entrants import Entrant, what_cannot_be_compared
from support.evaluation.lineup import Lineup, choose_lineup, spread
from support.evaluation.metrics import Keyed, PairRow, PromptRow, Reply, Side, Tally, by_prompt
from support.evaluation.multiple_choice import grade, read_choices
from support.evaluation.report import publish, report_files
from support.evaluation.right_answers import mark
from support.evaluation.settings import EvaluateSettings
from support.lm.constraints import Constraint
from support.lm.decoding import bos_token, context_length, evaluating
from support.lm.devices import set_up_machine
from support.lm.models import Model, load_model
from support.lm.templates import Template
from support.outputs import check_outputs
from support.reward.tools import Tools
from support.rows.records import IGNORE, Prompt, Record
from support.settings import DPO_DIR, SFT_DIR
from utils import Sampling, compute_token_log_probs, confidence

TOKENS_PER_BATCH = 1024
FEW_PROMPTS = 20  # for a base model that never stops, where no reply is right or wrong


# How probable does the model find text that we give it?


@torch.no_grad()
def summed_losses(model: Model, batches: Iterable[Batch]) -> Tally:
    """Each row's summed loss, and its number of learned tokens."""
    rows: Tally = []
    with evaluating(model):
        for batch in batches:
            losses = -compute_token_log_probs(model, **batch).sum(dim=1)  # [batch]
            tokens = (batch["labels"] != IGNORE).sum(dim=1)  # [batch]
            rows += zip(losses.tolist(), tokens.tolist(), strict=True)
    return rows


def compute_perplexity(
    model: Model, dataloader: Iterable[Batch], max_batches: int | None = 10
) -> float:
    """exp(mean loss per learned token): the model is as unsure as if it chose among this many."""
    rows = summed_losses(model, islice(dataloader, max_batches))
    if not any(tokens for _, tokens in rows):
        raise ValueError("There is no labelled token to score. Pass at least one batch.")
    mean_loss = sum(loss for loss, _ in rows) / sum(tokens for _, tokens in rows)
    return math.exp(min(mean_loss, 700))  # a collapsed model's would overflow


def _batches(examples: Sequence[Example]) -> Iterator[Batch]:
    longest = max((len(example.input_ids) for example in examples), default=1)
    with counting("Scoring", len(examples)) as advance:
        for group in in_groups(examples, max(TOKENS_PER_BATCH // longest, 1)):
            yield make_batch(group)
            advance(len(group))


@torch.no_grad()
def score(model: Model, examples: Sequence[Example]) -> list[list[float]]:
    """The log-probability of each learned token of each example."""
    scores = []
    for batch in _batches(examples):
        rows = zip(compute_token_log_probs(model, **batch).cpu(), batch["labels"], strict=True)
        scores += [log_probs[labels != IGNORE].tolist() for log_probs, labels in rows]
    return scores


def score_records(model: Model, entrant: Entrant, records: Sequence[Record]) -> list[Keyed]:
    """The summed loss and the learned tokens of each record, or of each window of a long text."""
    template, max_length = entrant.template, entrant.max_length
    cuts: Counter[str] = Counter()
    windows = [
        (record, example)
        for record in records
        if record.reply or record.ids  # a prompt alone has nothing to score
        for example in fit(record, *tokenize(record, template), max_length, cuts, template.bos)
    ]
    del cuts["windows"]  # they lose nothing
    report_cuts(cuts, max_length)
    losses = summed_losses(model, _batches([example for _, example in windows]))
    return [(record.key, *loss) for (record, _), loss in zip(windows, losses, strict=True)]


def score_pairs(model: Model, entrant: Entrant, records: Sequence[Record]) -> list[PairRow]:
    pairs = build_pairs(records, entrant.template, entrant.max_length)
    examples = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
    sides = [Side(*each, own) for each, own in zip(examples, score(model, examples), strict=True)]
    return list(map(PairRow, (pair.record for pair in pairs), sides[::2], sides[1::2]))


def score_texts(model: Model, entrant: Entrant, lineup: Lineup) -> dict[str, Tally]:
    """The perplexities, and the multiple-choice questions."""
    own = score_records(model, entrant, lineup.rows_for_perplexity)
    general = score_records(model, entrant, lineup.general_text)
    tallies = {"perplexity": by_prompt(own, lineup.rows), "general_perplexity": by_prompt(general)}
    if lineup.settings.multiple_choice:
        uncut = replace(entrant, max_length=entrant.context)
        choices = score_records(model, uncut, read_choices(lineup.system))
        tallies |= grade([loss for _, loss, _ in choices])
    return tallies


# What does it write?


def write_replies(
    model: Model,
    template: Template,
    prompts: list[Prompt],
    sampling: Sampling,
    seed: int | None = None,
    constraint: Constraint | None = None,
    tools: Tools | None = None,
) -> list[Reply]:
    log_probs: list[list[float]] = [[] for _ in prompts]
    episodes = roll_out(
        model, template, prompts, sampling, seed, tools, constraint=constraint, log_probs=log_probs
    )
    return [
        Reply(
            *(each.ids, each.reply, each.stops, confidence(each.own(found), each.stops)),
            labels=each.labels,
            turns=each.turns if tools else None,
        )
        for each, found in zip(episodes, log_probs, strict=True)
    ]


def greedy_rows(
    model: Model, entrant: Entrant, lineup: Lineup
) -> tuple[list[PromptRow], dict[int, PromptRow]]:
    """Replies to the demo prompts, and to the questions by their place."""
    greedy, constraint = Sampling(max_new_tokens=lineup.max_new_tokens), entrant.constraint
    demos, questions, tools = lineup.demos, lineup.questions, lineup.tools

    def answer(records: list[Record]) -> list[PromptRow]:
        prompts = [record.prompt for record in records]
        replies = write_replies(model, entrant.template, prompts, greedy, None, constraint, tools)
        return list(map(PromptRow, records, replies))

    # A base model that never stops is slow to run, and a few replies show all there is to see.
    may_skip = entrant is lineup.entrants[0] and not (lineup.settings.models or lineup.check)
    first = spread(len(questions), FEW_PROMPTS if may_skip else len(questions))
    rows = answer(demos + [questions[place] for place in first])
    found = dict(zip(first, rows[len(demos) :], strict=True))
    if any(row.greedy.stops for row in rows):
        rest = [place for place in range(len(questions)) if place not in found]
        found.update(zip(rest, answer([questions[place] for place in rest]), strict=True))
    return rows[: len(demos)], dict(sorted(found.items()))


def sampled_replies(
    model: Model, template: Template, lineup: Lineup, places: Iterable[int]
) -> dict[int, list[Reply]]:
    """For the questions in these places: --samples replies each, or else one for KL."""
    # Only uncut, unconstrained and at temperature 1 do samples follow the model's distribution.
    natural = Sampling(max_new_tokens=lineup.max_new_tokens, temperature=1.0)
    each, seed = lineup.settings.samples or 1, lineup.settings.seed
    wanted = [place for place in places if place in lineup.sampled or place in lineup.detailed]
    prompts = [lineup.questions[place].prompt for place in wanted for _ in range(each)]
    replies = write_replies(model, template, prompts, natural, seed, None, lineup.tools)
    return dict(zip(wanted, in_groups(replies, each), strict=True))


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that at least one of k replies is right, if `right` of `samples` were.

    Of all ways to pick k of the samples, count those that pick only wrong ones. Unlike
    1 - (1 - right / samples) ** k, this is unbiased (Chen et al. 2021, equation 1).
    """
    if not (0 <= right <= samples and 1 <= k <= samples):
        raise ValueError(f"{right} right of {samples} samples give no pass@{k}.")
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def measure(model: Model, entrant: Entrant, lineup: Lineup) -> Measured:
    """Everything that needs only this one model."""
    lineup, start = lineup.as_read_by(entrant), time.perf_counter()
    demos, rows = greedy_rows(model, entrant, lineup)
    pace = (len(demos) + len(rows)) / (time.perf_counter() - start)
    samples = sampled_replies(model, entrant.template, lineup, rows)

    context, bos = context_length(model.config), bos_token(model.config)
    fit_prompt = Sampling(max_new_tokens=lineup.max_new_tokens).fit_prompt
    for place, row in rows.items():
        row.has_habit = bool(re.search(lineup.settings.habit, row.greedy.text, re.DOTALL))
        if place in lineup.detailed:
            row.sample, asked = samples[place][0], entrant.template.encode_prompt(row.record.prompt)
            row.prompt_ids = fit_prompt(asked, context, bos)
        if lineup.reward:
            tries = samples[place] if place in lineup.sampled else []
            mark(row, tries, lineup.reward, lineup.check)
        if (right := row.right_samples) is not None:
            row.pass_at = {k: pass_at_k(len(samples[place]), right, k) for k in lineup.ks}
    # Samples are scored only for KL, and the reference's KL from itself is 0.
    if entrant is not lineup.reference and entrant.reads_like(lineup.reference):
        for row, log_probs in score_samples(model, [r for r in rows.values() if r.sample]):
            row.sample_log_probs = log_probs

    tallies, pairs = score_texts(model, entrant, lineup), score_pairs(model, entrant, lineup.pairs)
    size = sum(weight.numel() for weight in model.parameters())
    cost = {"parameters": size, "replies_per_second": round(pace, 2)}
    return Measured(entrant, demos, rows, pairs, tallies, cost)


# How far has it moved from the reference?


def score_samples(model: Model, rows: list[PromptRow]) -> Iterator[tuple[PromptRow, list[float]]]:
    """Each row, with the log-probability that this model gives each token of its sample."""
    examples = [
        reply_example(row.prompt_ids, row.sample.ids, row.sample.labels)
        for row in rows
        if row.sample
    ]
    return zip(rows, score(model, examples), strict=True)


def log_ratios(log_probs: list[float], reference_log_probs: list[float]) -> list[float]:
    return [ours - theirs for ours, theirs in zip(log_probs, reference_log_probs, strict=True)]


def sampled_kl(model: Model, reference: Model, episodes: Sequence[Episode]) -> list[float]:
    """The log-ratio of each of the model's own samples. Their mean is KL(model || reference)."""
    examples = [episode.example for episode in episodes]
    both = zip(score(model, examples), score(reference, examples), strict=True)
    return [sum(ours) - sum(theirs) for ours, theirs in both]


def relate(model: Model, reference: Entrant, results: list[Measured]) -> None:
    """Fill in each prompt's KL and each pair's margin. `model` is the reference's."""
    # Models with one system prompt have the same pairs, so the reference scores those once.
    pair_log_probs = {}
    if own := next((result for result in results if result.entrant is reference), None):
        pair_log_probs[reference.own_system] = [side.log_probs for side in own.sides]

    for result in results:
        # KL(model || reference) is the mean of log model - log reference over the model's samples.
        rows = [row for row in result.prompts.values() if row.sample]
        if result is own:
            for row in rows:
                row.kl = 0.0
        else:
            for row, theirs in score_samples(model, rows):
                row.kl = sum(log_ratios(row.sample_log_probs, theirs))
        # A pair is ranked correctly if its chosen side gained more than its rejected side did.
        if (system := result.entrant.own_system) not in pair_log_probs:
            sides = [Example(side.input_ids, side.labels) for side in result.sides]
            pair_log_probs[system] = score(model, sides)
        for side, theirs in zip(result.sides, pair_log_probs[system], strict=True):
            side.moves = log_ratios(side.log_probs, theirs)
        for pair in result.pairs:
            pair.margin = sum(pair.chosen.moves) - sum(pair.rejected.moves)


def main(settings: EvaluateSettings) -> dict[str, Any]:
    machine = set_up_machine(settings)
    lineup = choose_lineup(settings, REWARDS, stages=(SFT_DIR, DPO_DIR))
    for warning in what_cannot_be_compared(lineup.entrants, lineup.reference):
        lineup.warnings.append(warning)
        warn(warning)
    inputs = [*lineup.files, settings.pairs, settings.schema]
    check_outputs(report_files(settings.output_dir), settings.overwrite, inputs)

    # One model is in memory at a time. The reference comes last, and stays to score the samples.
    reference, measured = lineup.reference, {}
    for entrant in [*(each for each in lineup.entrants if each is not reference), reference]:
        model = None
        model = load_model(entrant.name, entrant.template, machine)
        if entrant in lineup.entrants:
            with machine.autocast():
                measured[entrant.label] = measure(model, entrant, lineup)
    results = [measured[entrant.label] for entrant in lineup.entrants]
    with machine.autocast():
        relate(model, reference, [each for each in results if each.entrant.reads_like(reference)])
    return publish(results, lineup)


def evaluate_models(jsonl_path: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Run this step from Python. Returns what results.json holds. `options` takes any flag.

    `reward` may also be a function.
    """
    return main(from_keywords(EvaluateSettings, locals(), jsonl_path="data"))


if __name__ == "__main__":
    run_script(main, EvaluateSettings, __doc__)
