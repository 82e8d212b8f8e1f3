"""Step 4: what changed? The base, SFT and DPO models side by side.

Reads the checkpoints, and rows that neither step trained on. Writes reports/report.html,
results.json and comparison.png.

The one idea: no single metric can be trusted. Perplexity scores given replies and misses a model
that never stops; generated replies show that, but are noisy. So we measure both, on the same rows
for every model, and call a difference real only if it survives resampling those rows.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from data_loader import Batch, Example, fit, in_groups, make_batch, make_example, tokenize
from dpo_pairs import build_pairs
from rewards import REWARDS
from support.atomic import check_room
from support.cli import from_keywords, run_script
from support.console import counting
from support.evaluation.comparison import Measured, RankedPair, compare
from support.evaluation.lineup import Entrant, EvaluateSettings, Lineup, choose_lineup
from support.evaluation.metrics import Tally, by_prompt, mean_of, wins
from support.evaluation.multiple_choice import Question
from support.evaluation.report import publish
from support.evaluation.scoring import load_reward
from support.evaluation.text_metrics import loops, repetition, rouge_l, same_text
from support.lm.decoding import bos_token, context_length, evaluating
from support.lm.devices import set_up_machine
from support.lm.models import Model, load_model
from support.rows.records import IGNORE, Record
from support.run.data_report import report_cuts
from utils import Sampling, compute_token_log_probs, generate_replies

TOKENS_PER_BATCH = 1024
_FEW = 20  # questions for a base model that never stops


@torch.no_grad()
def compute_perplexity(
    model: Model,
    dataloader: Iterable[Batch],
    max_batches: int | None = 10,
    *,
    rows: Tally | None = None,
) -> float:
    """exp(mean loss per learned token): the model is as unsure as if it chose among this many.

    `rows` receives each row's loss and number of tokens, from which the report makes an interval.
    """
    rows = [] if rows is None else rows
    with evaluating(model):
        for batch in islice(dataloader, max_batches):
            losses = -compute_token_log_probs(model, **batch).sum(dim=1)  # [batch]
            tokens = (batch["labels"] != IGNORE).sum(dim=1)  # [batch]
            rows += zip(losses.tolist(), tokens.tolist(), strict=True)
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


def loss_per_token(model: Model, entrant: Entrant, records: Sequence[Record]) -> Tally:
    """Each record's summed loss and its number of learned tokens."""
    cuts: Counter[str] = Counter()
    bos = entrant.template.bos
    scored = [record for record in records if record.reply or record.ids]  # not a prompt alone
    windows = [
        fit(r, *tokenize(r, entrant.template), entrant.max_length, cuts, bos) for r in scored
    ]
    del cuts["windows"]  # they lose nothing
    report_cuts(cuts, entrant.max_length)
    rows: Tally = []
    if scored:
        compute_perplexity(model, _batches(list(chain(*windows))), None, rows=rows)
    sums = iter(by_prompt(rows, [str(number) for number, own in enumerate(windows) for _ in own]))
    return [next(sums) if record.reply or record.ids else (0, 0) for record in records]


def _multiple_choice(model: Model, entrant: Entrant, questions: list[Question]) -> dict[str, Tally]:
    """Whether each question's right choice scores highest as its reply, by two rules."""
    choices = [choice for question in questions for choice in question.choices]
    losses = [loss for loss, _ in loss_per_token(model, entrant, choices)]
    characters = torch.tensor([len(choice.reply) for choice in choices]).view(-1, 4, 4)
    log_probs = -torch.tensor(losses).view(-1, 4, 4)  # [groups, questions, choices]
    plain = log_probs / characters  # or the shortest choice would have an edge
    calibrated = log_probs - log_probs.mean(dim=1, keepdim=True)
    answers = torch.tensor([question.answer for question in questions])
    return {
        name: mean_of((scores.argmax(dim=-1).flatten() == answers).tolist())
        for name, scores in (("multiple_choice", plain), ("calibrated_choice", calibrated))
    }


def _greedy_replies(
    model: Model, entrant: Entrant, lineup: Lineup, settings: EvaluateSettings
) -> tuple[list[int], list[list[int]]]:
    """Which questions were answered, and the replies: to the demo prompts, then to those.

    A base model that never stops is slow to run, and a few of its replies show all there is to see.
    """
    prompts = [record.prompt for record in lineup.questions]
    everything, demos = list(range(len(prompts))), lineup.demo_prompts
    greedy = Sampling(max_new_tokens=settings.max_new_tokens)
    is_base = entrant is lineup.entrants[0] and not settings.models  # one that is named answers all
    first = everything
    if is_base and len(prompts) > _FEW:
        first = [index * len(prompts) // _FEW for index in range(_FEW)]
    replies = generate_replies(model, entrant.template, demos + [prompts[i] for i in first], greedy)
    if not any(map(entrant.template.has_stopped, replies)):
        return first, replies
    found = dict(zip(first, replies[len(demos) :], strict=True))
    rest = [index for index in everything if index not in found]
    more = generate_replies(model, entrant.template, [prompts[i] for i in rest], greedy)
    found.update(zip(rest, more, strict=True))
    return everything, replies[: len(demos)] + [found[index] for index in everything]


def measure(model: Model, entrant: Entrant, lineup: Lineup, settings: EvaluateSettings) -> Measured:
    """Everything that needs only this one model."""
    template, reward = entrant.template, lineup.reward or load_reward(None, REWARDS)
    answered, all_greedy = _greedy_replies(model, entrant, lineup, settings)
    questions = list(map(lineup.questions.__getitem__, answered))
    prompts, answers = [row.prompt for row in questions], [row.reply for row in questions]
    greedy_ids = all_greedy[len(lineup.demo_prompts) :]
    # Untruncated and at temperature 1, as only then do samples follow the model's distribution.
    natural = Sampling(max_new_tokens=settings.max_new_tokens, temperature=1.0)
    sampled_ids = generate_replies(model, template, prompts, natural, settings.seed)
    replies = [template.decode_reply(ids) for ids in greedy_ids]
    samples = [template.decode_reply(ids) for ids in sampled_ids]

    result = Measured(entrant, greedy_ids=all_greedy, sampled_ids=sampled_ids, answered=answered)
    of_each_reply: dict[str, Iterable[float]] = {
        "reward": map(reward, questions, map(template.decode_reply, greedy_ids, prompts)),
        "loops": map(loops, replies),
        "exact_match": map(same_text, replies, answers),
        "stops": map(template.has_stopped, greedy_ids),
        "length": (len(ids) - template.has_stopped(ids) for ids in greedy_ids),
        "rouge_l_greedy": map(rouge_l, replies, answers),
        "rouge_l_sampled": map(rouge_l, samples, answers),
        "repetition": map(repetition, replies),
        "habit": (bool(re.search(settings.habit, text, re.DOTALL)) for text in replies),
    }
    for name, values in of_each_reply.items():
        result.tally_replies(name, values, lineup)
    result.tallies["perplexity"] = loss_per_token(model, entrant, lineup.rows)
    result.tallies["general_perplexity"] = loss_per_token(model, entrant, lineup.general_text)
    if lineup.multiple_choice:
        result.tallies |= _multiple_choice(model, entrant, lineup.multiple_choice)

    # Kept for the reference to score in its turn: the samples, then each pair's two sides.
    context, bos = context_length(model.config), bos_token(model.config)
    for prompt, reply in zip(prompts, sampled_ids, strict=True):
        prompt_ids = natural.fit_prompt(template.encode_prompt(prompt), context, bos)
        result.sequences.append(
            make_example(prompt_ids + reply, [IGNORE] * len(prompt_ids) + reply)
        )
    for pair in build_pairs(lineup.pairs, template, entrant.max_length):
        result.pair_records.append(pair.record)
        result.sequences += [pair.chosen, pair.rejected]
    own, sides = result.sequences[: len(prompts)], result.sequences[len(prompts) :]
    # Samples are scored only for KL, and the reference has none from itself.
    own_scores = [[] for _ in own] if entrant is lineup.reference else score(model, own)
    result.log_probs = own_scores + score(model, sides)
    chosen = result.log_probs[len(prompts) :: 2]
    result.tally_pairs("chosen_perplexity", [(-sum(side), len(side)) for side in chosen], lineup)
    return result


def relate(result: Measured, reference_log_probs: list[list[float]], lineup: Lineup) -> None:
    """The metrics that ask how far each token has moved from the reference."""
    moves = [
        [ours - theirs for ours, theirs in zip(*both, strict=True)]
        for both in zip(result.log_probs, reference_log_probs, strict=True)
    ]
    samples = len(result.sampled_ids)
    # KL(model || reference) is the mean of log model - log reference over the model's own samples.
    result.tally_replies("kl", map(sum, moves[:samples]), lineup)
    # A pair is ranked correctly if its chosen side gained more than its rejected side did.
    for index, record in enumerate(result.pair_records):
        sides = slice(samples + 2 * index, samples + 2 * index + 2)
        result.ranked.append(RankedPair(record, result.sequences[sides], moves[sides]))
    correct = mean_of(wins(pair.margin, 0) for pair in result.ranked)
    result.tally_pairs("preference_accuracy", correct, lineup)


def main(settings: EvaluateSettings) -> dict[str, Any]:
    machine, lineup = set_up_machine(settings), choose_lineup(settings, REWARDS)
    check_room(settings.output_dir, files=("results.json", "comparison.png", "report.html"))

    # One model is in memory at a time. The reference comes last, and stays to score the samples.
    reference, measured = lineup.reference, {}
    for entrant in [*(each for each in lineup.entrants if each is not reference), reference]:
        model = None
        model = load_model(entrant.name, entrant.template, machine)
        if any(entrant is each for each in lineup.entrants):
            with machine.autocast():
                measured[id(entrant)] = measure(model, entrant, lineup, settings)
    results = [measured[id(entrant)] for entrant in lineup.entrants]

    own = measured.get(id(reference))
    pair_scores = own.log_probs[len(own.sampled_ids) :] if own else None
    for result in results:
        samples = len(result.sampled_ids)
        if result is own:
            relate(result, result.log_probs, lineup)
        elif result.entrant.reads_like(reference):
            with machine.autocast():
                pair_scores = pair_scores or score(model, result.sequences[samples:])
                relate(result, score(model, result.sequences[:samples]) + pair_scores, lineup)

    summary = compare(results, lineup, settings)
    publish(summary, results, settings.output_dir)
    return summary


def evaluate_models(jsonl_path: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Run this step from Python. Returns what results.json holds. `options` takes any flag.

    `reward` may also be a function.
    """
    return main(from_keywords(EvaluateSettings, locals(), jsonl_path="data"))


if __name__ == "__main__":
    run_script(main, EvaluateSettings, __doc__)
