"""Step 1: turn rows of text into the batches that a model trains on.

Reads a data file and shows what would be learned from it. Writes nothing, unless you --export.

The one idea: the model reads the prompt and the reply, but is graded on the reply alone. Each
position's label is the token that comes next, or -100 where the guess does not count:

    input_ids   Say    hi     :      Hello  !
    labels      -100   -100   Hello  !      <|endoftext|>

The shift by one happens here, once. No loss shifts again.
"""

import math
import random
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from pydantic import PositiveInt
from tiktoken import Encoding
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from support.cli import run_script
from support.commands import command
from support.console import count, heading, say
from support.data import report as data_report
from support.data.lengths import fit_rows
from support.data.loading import load_data
from support.errors import UserError
from support.lm.template_check import check_against_model
from support.lm.templates import Template, default_template, has_chat_template
from support.lm.tokenizer import Tokenizer, as_tokenizer
from support.outputs import check_outputs
from support.rows.reading import read_data_file
from support.rows.records import IGNORE, Record
from support.settings import GPT2, DataSettings, OutputSettings, TemplateName

Batch = dict[str, Tensor]
Item = TypeVar("Item")


class Example(NamedTuple):
    """One sequence, not yet shifted: labels[i] is input_ids[i] where that token is learned."""

    input_ids: Sequence[int]
    labels: Sequence[int]

    def shifted(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.input_ids[:-1]), torch.tensor(self.labels[1:])

    @property
    def learned_tokens(self) -> int:
        return len(self.labels) - self.labels.count(IGNORE)

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def weight(self) -> int:
        """Every learned token of a step counts the same, however its batches are divided."""
        return self.learned_tokens


def make_example(input_ids: list[int], labels: list[int]) -> Example:
    # No position predicts the first token. Arrays take a sixth of the memory of lists.
    return Example(array("i", input_ids), array("i", [IGNORE, *labels[1:]]))


def reply_example(prompt: list[int], reply: list[int], labels: Sequence[int] = ()) -> Example:
    """All of the reply is learned, unless it has `labels`."""
    return make_example(prompt + reply, [IGNORE] * len(prompt) + [*(labels or reply)])


def tokenize(record: Record, template: Template) -> tuple[list[int], list[int]]:
    """A record's ids and labels. The mask comes from which part a token was encoded in."""
    if record.kind == "tokens" and record.ids:
        return template.check_ids(record), record.ids[1]
    if record.kind == "text" and not record.prompt:
        ids = template.tokenizer.start_ids + template.encode_reply(record.reply, "", record.ends)
        return ids, ids

    # Encoded apart, so that no token straddles the boundary: generation sees the same prompt ids.
    prompt, earlier_replies = template.encode_context(record.prompt)
    reply = template.encode_reply(record.reply, record.prompt, record.ends)  # with its EOS token
    closing = [] if isinstance(record.prompt, str) else template.closing_ids
    labels = [i if learned else IGNORE for i, learned in zip(prompt, earlier_replies, strict=True)]
    return prompt + reply + closing, labels + reply + [IGNORE] * len(closing)


def fit(
    record: Record,
    ids: list[int],
    labels: list[int],
    max_length: int,
    cuts: Counter[str],
    bos: int | None = None,
) -> list[Example]:
    """Examples of at most `max_length` tokens, from a row that `fit_rows` has let through."""
    if record.kind != "text":  # a reply that is cut loses its EOS token, since it has not ended
        cuts["reply"] += any(label != IGNORE for label in labels[max_length:])
        return [make_example(ids[:max_length], labels[:max_length])]

    # Windows overlap by one, so every next token is a label once. Some models cannot work without
    # their BOS token, so if the text starts with it, every window does.
    cuts["windows"] += len(ids) > max_length
    kept, examples = int(ids[0] == bos and max_length > 2), []
    for start in range(0, max(len(ids) - 1 - kept, kept), max_length - 1 - kept):
        end, skipped = start + max_length, kept + (start > 0)
        own = [IGNORE] * skipped + labels[start + skipped : end]
        examples.append(make_example(ids[:kept] + ids[start + kept : end], own))
    return examples


def build_examples(
    records: Sequence[Record], template: Template, max_length: int, noun: str = "row"
) -> list[Example]:
    cuts: Counter[str] = Counter()
    rows = (fit(r, *tokenize(r, template), max_length, cuts, template.bos) for r in records)
    examples = [example for row in rows for example in row]
    data_report.report_cuts(cuts, max_length, noun)
    return examples


def collate_fn(batch: Sequence[tuple[Tensor, Tensor]], pad_token_id: int = 50256) -> Batch:
    """Pad shifted (input_ids, labels) items on the right. Each result is [batch, time]."""
    input_ids, labels = ([torch.as_tensor(item[side]) for item in batch] for side in (0, 1))
    # GPT-2 pads with its EOS token, so mask by position, not by id.
    real = [torch.ones_like(ids) for ids in input_ids]
    return {
        "input_ids": pad_sequence(input_ids, batch_first=True, padding_value=pad_token_id),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE),
        "attention_mask": pad_sequence(real, batch_first=True),
    }


def make_batch(examples: Sequence[Example]) -> Batch:
    # Padding is masked, so any id that every vocabulary has will do.
    return collate_fn([example.shifted() for example in examples], pad_token_id=0)


def in_groups(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def plan_steps(
    items: Sequence[Item], items_per_step: int, epochs: float, max_steps: int | None, seed: int
) -> list[list[Item]]:
    """The whole run in advance: the items of each optimizer step, shuffled anew every epoch."""
    if not items:
        raise UserError("There is nothing to train on. Check --data.")
    total = max_steps or math.ceil(epochs * math.ceil(len(items) / items_per_step))
    shuffler = random.Random(seed)
    steps: list[list[Item]] = []
    while len(steps) < total:
        steps += in_groups(shuffler.sample(items, len(items)), items_per_step)
    return steps[:total]


class JSONLDataset(Dataset[tuple[Tensor, Tensor]]):
    """Every row of a data file as shifted (input_ids, labels), for use in your own code.

    By default rows are whole, up to the context of the tokenizer's model.
    """

    def __init__(
        self,
        jsonl_path: str | Path,
        tokenizer: Tokenizer | Encoding,
        max_length: int | None = None,
        *,
        template: TemplateName | None = None,
    ) -> None:
        tokenizer = as_tokenizer(tokenizer)
        own: TemplateName | None = "model" if has_chat_template(tokenizer) else None
        settings = DataSettings(max_length=max_length, template=template or own)
        records = read_data_file(jsonl_path, settings).records
        used = Template(template or default_template(tokenizer), tokenizer)
        check_against_model(used, records, jsonl_path)
        limit = max_length or tokenizer.context
        rows = fit_rows(records, used, limit, may_cut_replies=bool(max_length))
        self.examples = build_examples(rows, used, limit)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.examples[index].shifted()


def create_dataloader(
    jsonl_path: str | Path,
    tokenizer: Tokenizer | Encoding,
    batch_size: int = 4,
    max_length: int | None = None,
    shuffle: bool = True,
) -> DataLoader[tuple[Tensor, Tensor]]:
    collate = partial(collate_fn, pad_token_id=as_tokenizer(tokenizer).eot_token)
    dataset = JSONLDataset(jsonl_path, tokenizer, max_length)
    return DataLoader(dataset, batch_size=batch_size, shuffle=shuffle, collate_fn=collate)


@dataclass(frozen=True, kw_only=True)
class LoaderSettings(OutputSettings, DataSettings):
    model: str = GPT2
    """The model whose tokenizer and template to use: a Hugging Face name or a folder."""
    row: PositiveInt = 1
    """The row to show, counted from 1."""
    export: Path | None = None
    """Write every example to this file, as unshifted input_ids and labels."""


def main(settings: LoaderSettings) -> None:
    data = load_data(settings, settings.model)
    records = data.rows  # those that fit, in the file's order
    tokenizer, max_length = data.template.tokenizer, data.settings.max_length
    if settings.row > len(records):
        raise UserError(f"--row is {settings.row}, but there are {len(records)}. Lower it.")

    cuts: Counter[str] = Counter()
    lengths, rows = [], []
    for record in records:
        ids, labels = tokenize(record, data.template)
        lengths.append(len(ids))
        rows.append(fit(record, ids, labels, max_length, cuts, data.template.bos))
    examples = [example for row in rows for example in row]

    heading(f"Row {settings.row} as tokens. Those in [brackets] are learned.")
    for example in rows[settings.row - 1]:
        data_report.show_mask(example.input_ids, example.labels, tokenizer)

    heading("A batch, shifted and padded")
    for name, tensor in make_batch(examples[:8]).items():
        say(f"{name:<15}{list(tensor.shape)}")

    heading(f"The whole file: {count(len(examples), 'example')}")
    data_report.show_lengths(lengths, sum(example.learned_tokens for example in examples))
    data_report.report_cuts(cuts, max_length)
    data_report.show_oddities(records, tokenizer)
    if settings.export:
        inputs = [*data.files, data.settings.val_data]
        check_outputs([settings.export], settings.overwrite, inputs, [settings.model], "--export")
        data_report.export(examples, settings.export, settings.overwrite)
    say(f"\nNext: {command('sft_train.py')}" + ", with the same data flags" * bool(settings.data))


if __name__ == "__main__":
    run_script(main, LoaderSettings, __doc__)
