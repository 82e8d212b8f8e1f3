"""A reward: one function or a weighted sum of several, and what each says about itself."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeVar

from support.checkpoint.run_file import shown_path
from support.console import count, excerpt, warn
from support.errors import UserError, described
from support.reward.arguments import Arguments
from support.rows.records import Record, Turn, up_to_question
from support.settings import LARGEST_REWARD

Function = TypeVar("Function")

_TRIAL_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class Traits:
    full_marks: float = 1.0  # no reply can score higher
    passes_or_fails: bool = False  # it gives a right reply 1, and any other 0
    is_of_style: bool = False  # it asks for a habit, and not for a right answer
    needs_answer: bool = False
    only_the_answer: bool = False  # no reply but the row's own answer gets full marks
    needs_number: Callable[[Any], bool] | None = None  # whether an answer has one to compare with
    reply_tokens: int = 0  # the room that a reply needs, however short the answers are
    suits: Callable[[Sequence[Record]], bool] | None = None  # whether it is the default for rows


def declares(**traits: Any) -> Callable[[Function], Function]:
    """A reward function says with this what it needs and gives. See Traits."""

    def decorate(function: Any) -> Any:
        function.traits = Traits(**traits)
        return function

    return decorate


@dataclass(eq=False)
class Term:
    """One function of a reward. If it declares nothing, only calling it can tell what it does."""

    name: str
    function: Any
    weight: float = 1.0
    fingerprint: str | None = None  # of the file or the weights that it came from
    place: str | None = None  # a name that finds them from any working directory

    def __post_init__(self) -> None:
        self.arguments = Arguments(self.function, self.name)
        self.is_declared = isinstance(getattr(self.function, "traits", None), Traits)
        self.traits = self.function.traits if self.is_declared else Traits(full_marks=math.inf)
        # A check of form alone, such as valid-json, does not.
        self.reads_the_row = (
            self.traits.needs_answer if self.is_declared else self.arguments.reads_the_row
        )

    def passes_or_fails(self, records: Sequence[Record]) -> bool:
        if self.is_declared:
            return self.traits.passes_or_fails
        return all(self._of_own_reply(record) in (0, 1) for record in records[:_TRIAL_ROWS])

    def scores(self, record: Record, replies: Sequence[str]) -> list[float]:
        """Before its weight. Of several right answers, the one that suits a reply best counts."""
        if lack := self._lack(record, record.cells[0]):
            raise UserError(f"{record.place('The data')}: {lack}")
        return self._scores(record, replies)

    def fault(self, record: Record, present: Collection[str]) -> str | None:
        """Why it cannot score the row, in a file that has those columns."""
        lack = self._lack(record, present)
        if not (lack or self.is_declared) and self.reads_the_row:
            try:
                self._of_own_reply(record)
            except UserError as error:
                return f"{error} If the row is at fault, mend that."
        return lack

    def _lack(self, record: Record, present: Collection[str]) -> str | None:
        if self.traits.needs_answer and not record.answer_text:
            return (
                f"the reward {self.name} compares with the row's answer, and there is none. Add an "
                '"answer", name its column with --response-column, or choose another --reward.'
            )
        if self.traits.needs_number and not any(map(self.traits.needs_number, record.answers)):
            return (
                f'the answer "{excerpt(record.answer_text, 60)}" has no number for the reward '
                f"{self.name} to compare with. Mend it, or choose another --reward."
            )
        for name in self.arguments.columns(present):
            if name not in record.columns:
                return (
                    f'the reward {self.name} takes "{name}", and the row has no such column. Add '
                    "it, or rename the parameter."
                )
        return None

    def _of_own_reply(self, record: Record) -> float:
        return self._scores(record, [record.reply or record.answer_text or "I do not know."])[0]

    def _scores(self, record: Record, replies: Sequence[str]) -> list[float]:
        distinct = list(dict.fromkeys(replies))  # a group often holds one reply several times
        if in_one_batch := getattr(self.function, "scores", None):  # as a reward model can
            values = [*map(self._number, in_one_batch(record.prompt, distinct), distinct)]
        else:
            answers = record.answers if self.reads_the_row else [record.answer]
            values = [max(self._call(record, each, a) for a in answers) for each in distinct]
        scores = dict(zip(distinct, values, strict=True))
        return [scores[reply] for reply in replies]

    def _call(self, record: Record, reply: str, answer: Any) -> float:
        given = self.arguments.filled(record, reply, answer)
        try:
            value = self.function(*given.args, **given.kwargs)
        except UserError:
            raise
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise self._failure(f"raised {described(error)}", reply) from error
        return self._number(value, reply)

    def _number(self, value: Any, reply: str) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, str | bytes) and math.fabs(value) <= LARGEST_REWARD:
                return float(value)
        raise self._failure(f"returned {excerpt(repr(value), 60)}", reply)

    def _failure(self, what: str, reply: str) -> UserError:
        return UserError(
            f'The reward {self.name} {what} for the reply "{excerpt(reply)}". Make it return a '
            f"finite number for any text, no further from 0 than {LARGEST_REWARD:g}."
        )


class Scorer:
    def __init__(self, *terms: Term) -> None:
        self.terms = terms
        self.name = sum_name([(term.name, term.weight) for term in terms])
        self.shown_name = sum_name([(shown_path(term.name), term.weight) for term in terms])
        self.setting = [(term.place or term.name, term.weight) for term in terms]  # for run.json
        self.fingerprint = " ".join(filter(None, (term.fingerprint for term in terms))) or None
        self.needs_answer = any(term.traits.needs_answer for term in terms)
        self.reply_tokens = max(term.traits.reply_tokens for term in terms)
        self.full_marks = sum(
            max(term.weight, 0) * top if math.isfinite(top := term.traits.full_marks) else top
            for term in terms
        )
        # In a sum, a graded term may be outweighed by the others.
        self.only_the_answer = any(
            term.traits.only_the_answer and (len(terms) == 1 or term.traits.passes_or_fails)
            for term in terms
            if term.weight > 0
        )
        # The reward model, if this is one alone.
        first = terms[0].function
        self.model = first if len(terms) == 1 and hasattr(first, "scores") else None
        # The terms of a sum, by the metric that each is logged as. So no name holds a path.
        names = [re.split(r"[/\\:]", term.name.rstrip("/\\"))[-1] for term in terms]
        self.parts = {
            f"reward_{name.replace('-', '_')}" + f"_{place}" * (names.count(name) > 1): term
            for place, (name, term) in enumerate(zip(names, terms, strict=True), start=1)
            if len(terms) > 1
        }

    def checks_answers(self, records: Sequence[Record]) -> bool:
        """Whether it tells a right reply to these rows from a wrong one."""
        terms = (term for term in self.terms if term.weight > 0 and term.reads_the_row)
        return bool(records) and any(term.passes_or_fails(records) for term in terms)

    def takes(self, key: str) -> bool:
        """Whether it is given the column with this plain key."""
        return any(term.arguments.takes(key) for term in self.terms)

    def with_turns(self, record: Record, turns: Sequence[Turn]) -> Record:
        """A row as an episode with tools saw it: its question, and in "messages" these turns."""
        record = replace(record, prompt=(asked := up_to_question(record.prompt)))
        return record.with_messages([*asked, *turns]) if self.takes("messages") else record

    def __call__(self, record: Record, reply: str, stops: bool = True) -> float:
        """The reward of a reply to the record's prompt."""
        return self.with_parts([record], [reply], [stops])["reward"][0]

    def of_each(self, record: Record, replies: Sequence[str]) -> list[float]:
        return self.with_parts([record] * len(replies), replies, [True] * len(replies))["reward"]

    def with_parts(
        self,
        records: Sequence[Record],
        replies: Sequence[str],
        stops: Sequence[bool],
        is_group: bool = False,
    ) -> dict[str, list[float]]:
        """For replies that are to be compared, each with its record: their "reward", and their
        scores by each of `parts`."""
        both = zip(records, replies, strict=True)
        groups = [list(group) for _, group in groupby(both, key=lambda each: id(each[0]))]
        totals, found = [0.0] * len(replies), []
        for term in self.terms:
            own = [s for group in groups for s in term.scores(group[0][0], [r for _, r in group])]
            totals = [total + term.weight * s for total, s in zip(totals, own, strict=True)]
            found.append(cut_off_last(own, stops, term.traits.full_marks, is_group))
        parts = dict(zip(self.parts, found, strict=False))
        return {"reward": cut_off_last(totals, stops, self.full_marks, is_group), **parts}

    def check_answers(self, records: Sequence[Record], may_skip: bool = False) -> list[Record]:
        """The rows that it can score. Any other is an error, unless `may_skip` is set."""
        present, kept, faults = {name for row in records for name in row.cells[0]}, [], []
        for record in records:
            if fault := next(filter(None, (t.fault(record, present) for t in self.terms)), None):
                faults.append(f"{record.place('The data')}: {fault}")
            else:
                kept.append(record)
        if faults and not (may_skip and kept):
            skip = f" Or pass --skip-bad-rows to go on without {count(len(faults), 'such row')}."
            raise UserError(faults[0] + (skip if kept else ""))
        if faults:
            warn(f"skipped {count(len(faults), 'bad row')}. The first is {faults[0]}")
        return kept


def cut_off_last(
    scores: list[float], stops: Sequence[bool], full_marks: float, is_group: bool = False
) -> list[float]:
    """A reply that was cut off never comes out ahead of one that ended. It gets 0, or the lowest
    score if that is lower.

    Where none ended, the scores of a reward with no known range still rank the replies, and so
    they stand. But outside a group, whose scores do no more than that, a 1 would claim a pass.
    """
    passes_or_fails = not is_group and set(scores) <= {0, 1}
    if not (any(stops) or math.isfinite(full_marks) or passes_or_fails):
        return scores
    floor = min([0.0, *scores])
    return [score if ended else floor for score, ended in zip(scores, stops, strict=True)]


def sum_name(terms: Sequence[tuple[str, float]]) -> str:
    """For people to read."""
    return " + ".join(name + f"={weight:.12g}" * (len(terms) > 1) for name, weight in terms)
