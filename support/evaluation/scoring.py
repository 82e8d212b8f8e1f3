"""Finds the function that --reward names, checks its numbers, and says if they give no pairs."""

import hashlib
import json
import math
import os
import re
import runpy
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from support.console import count, excerpt, say, warn
from support.errors import UserError, first_line
from support.evaluation.learned_reward import LearnedReward
from support.evaluation.math_answers import has_result
from support.evaluation.reward_arguments import Arguments
from support.evaluation.text_metrics import words
from support.lm.hub import weights_fingerprint
from support.lm.templates import Template
from support.rows.records import Record
from support.run.data import Data
from support.settings import REWARD_DIR, MachineSettings

_NEED_ANSWER = ("exact-match", "final-number", "rouge-l")
_Sides = list[tuple[list[int], list[int]]]  # for each prompt, the ids of two replies


@dataclass(frozen=True)
class Scorer:
    name: str
    function: Callable[..., Any]
    full_marks: float = math.inf  # no reply can score higher
    fingerprint: str | None = None  # of the file or the weights that it came from
    needs_answer: bool = False
    _arguments: Arguments = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_arguments", Arguments(self.function, self.name))

    @property
    def only_the_answer(self) -> bool:
        """Whether no reply but the row's own answer gets full marks."""
        return self.needs_answer and self.name != "final-number"

    def __call__(self, record: Record, reply: str, stops: bool = True) -> float:
        """The reward of a reply to the record's prompt."""
        return self.of_each(record, [reply], [stops])[0]

    def of_each(
        self, record: Record, replies: Sequence[str], stops: Sequence[bool] = ()
    ) -> list[float]:
        """A reply that was cut off never comes out ahead of one that ended. It gets 0, or the
        lowest score if that is lower. A reward with no known range only ranks replies, so where
        none of them ended, its scores stand."""
        return self.cut_off_last(self._scores(record, replies), stops)

    def cut_off_last(self, scores: list[float], stops: Sequence[bool]) -> list[float]:
        """That rule, for any replies whose scores are to be compared."""
        if all(stops) or not (any(stops) or math.isfinite(self.full_marks)):
            return scores
        floor = min(0.0, *scores)
        return [score if ended else floor for score, ended in zip(scores, stops, strict=True)]

    def _scores(self, record: Record, replies: Sequence[str]) -> list[float]:
        if lack := self._lack(record, record.cells[0]):
            raise UserError(f"{record.place('The data')}: {lack}")
        if isinstance(self.function, LearnedReward):
            values = self.function.scores(record.prompt, replies)
        else:
            values = [self._call(record, reply) for reply in replies]
        return list(map(self._number, values, replies))

    def check_answers(self, records: Sequence[Record], may_skip: bool = False) -> list[Record]:
        """The rows that it can score. Any other is an error, unless `may_skip` is set."""
        present, kept, faults = {name for row in records for name in row.cells[0]}, [], []
        for record in records:
            if not (fault := self._lack(record, present) or self._trial(record)):
                kept.append(record)
            else:
                faults.append(f"{record.place('The data')}: {fault}")
        if faults and not (may_skip and kept):
            skip = f" Or pass --skip-bad-rows to go on without {count(len(faults), 'such row')}."
            raise UserError(faults[0] + (skip if kept else ""))
        if faults:
            warn(f"skipped {count(len(faults), 'bad row')}. The first is {faults[0]}")
        return kept

    def _lack(self, record: Record, present: Collection[str]) -> str | None:
        if self.needs_answer and not record.answer_text:
            return (
                f"the reward {self.name} compares with the row's answer, and there is none. Add an "
                '"answer", name its column with --response-column, or choose another --reward.'
            )
        if self.name == "final-number" and not has_result(record.answer):
            return (
                f'the answer "{excerpt(record.answer_text, 60)}" has no number for the reward '
                "final-number to compare with. Mend it, or choose another --reward."
            )
        for name in self._arguments.columns(present):
            if name not in record.columns:
                return (
                    f'the reward {self.name} takes "{name}", and the row has no such column. Add '
                    "it, or rename the parameter."
                )
        return None

    def _trial(self, record: Record) -> str | None:
        """Only a call can tell whether a function of the user's can read a row's values."""
        is_own = math.isinf(self.full_marks) and not isinstance(self.function, LearnedReward)
        if not (is_own and self._arguments.reads_the_row):
            return None
        reply = record.reply or record.answer_text or "I do not know."
        try:
            self._number(self._call(record, reply), reply)
        except UserError as error:
            return f"{error} If the row is at fault, mend that."
        return None

    def _call(self, record: Record, reply: str) -> Any:
        given = self._arguments.filled(record, reply)
        try:
            return self.function(*given.args, **given.kwargs)
        except UserError:
            raise
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise self._fault(f"raised {_described(error)}", reply) from error

    def _number(self, value: Any, reply: str) -> float:
        try:
            if not isinstance(value, str | bytes) and math.isfinite(value):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise self._fault(f"returned {excerpt(repr(value), 60)}", reply)

    def _fault(self, what: str, reply: str) -> UserError:
        return UserError(
            f'The reward {self.name} {what} for the reply "{excerpt(reply)}". '
            "Make it return a finite number for any text."
        )


def load_reward(
    wanted: Any,
    shipped: Mapping[str, Callable[[str, str, str], float]],
    machine: MachineSettings | None = None,
) -> Scorer:
    """`wanted` is a shipped name, FILE.py:FUNCTION, a function, or None for the first shipped.

    Or it is the folder of a reward model, which runs on `machine`.
    """
    spelled = wanted.strip().lower().replace("_", "-") if isinstance(wanted, str) else None
    for name, function in shipped.items():
        if wanted is None or wanted is function or spelled == name:
            return Scorer(name, function, full_marks=1.0, needs_answer=name in _NEED_ANSWER)
    if callable(wanted):
        return Scorer(getattr(wanted, "__name__", type(wanted).__name__), wanted)
    file, _, name = str(wanted).rpartition(":")
    if not file.lower().endswith(".py"):
        folder = Path(os.path.expanduser(str(wanted))).absolute()  # noqa: PTH111 (never raises)
        if wanted and (folder.is_dir() or folder == REWARD_DIR.absolute()):
            model = LearnedReward(folder, machine or MachineSettings())
            return Scorer(str(wanted), model, fingerprint=weights_fingerprint(folder))
        raise UserError(
            f"--reward is {wanted}. Give a reward model's folder, FILE.py:FUNCTION, or "
            f"{', '.join(shipped)}."
        )
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path in --reward.")
    found = _run(path).get(name)
    if not callable(found):
        raise UserError(f'{path} has no function "{name}". Check the name in --reward.')
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return Scorer(str(wanted), found, fingerprint=digest)


def shipped_reward(name: str | None, shipped: Mapping[str, Any]) -> Scorer | None:
    """For a default, which a stored run may supply. Only a command may have a file run."""
    return load_reward(name, shipped) if name in list(shipped) else None


def with_scorable_rows(data: Data, reward: Scorer) -> Data:
    rows = data.train + data.held_out
    kept = set(map(id, reward.check_answers(rows, data.settings.skip_bad_rows)))
    train, held_out = ([r for r in part if id(r) in kept] for part in (data.train, data.held_out))
    if not train:
        reward.check_answers(data.train)
    return replace(
        data,
        train=train,
        held_out=held_out,
        held_out_fingerprint=data.held_out_fingerprint if held_out else "",
        left_out=data.left_out + len(rows) - len(kept),
    )


def reward_for_answers(records: Sequence[Record]) -> str | None:
    """The shipped reward that tells a right reply from a wrong one, if the answers allow that."""
    answers = [record.answer_text.strip() for record in records]
    if not (answers and all(answers)):
        return None
    # A worked reply never equals its bare result, so exact-match would train the working away.
    bare = [a for a, r in zip(answers, records, strict=True) if r.reply.strip() in ("", a)]
    if sum(map(_is_exact, bare)) >= 0.8 * len(answers):
        return "exact-match"
    are_numbers = all(re.fullmatch(r"-?[\d.,/]*\d", answer) for answer in answers)
    return "final-number" if are_numbers else None


def _is_exact(answer: str) -> bool:
    """JSON, or a few words. Where a script has no spaces, `words` counts its characters."""
    if len(answer) <= 60 and len(answer.split()) <= 4 and len(words(answer)) <= 8:
        return True
    try:
        return isinstance(json.loads(answer), dict | list)
    except (ValueError, RecursionError):
        return False


def _run(path: Path) -> dict[str, Any]:
    sys.path.append(str(path.resolve().parent))  # it may import the files beside it
    try:
        return runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} does not run: {_described(error)}. Correct it.") from error


def _described(error: Any) -> str:
    return f"{type(error).__name__} ({first_line(error)})"


def without_ties(records: list[Record], sides: _Sides) -> tuple[list[Record], _Sides]:
    kept = [row for row, (chosen, rejected) in enumerate(sides) if chosen != rejected]
    return [records[row] for row in kept], [sides[row] for row in kept]


def check_yield(records: list[Record], sides: _Sides, template: Template, reward: Scorer) -> None:
    """Stops the run, unless 8 prompts or a tenth of them have a pair."""
    differing = without_ties(records, sides)[1]
    found = sum(all(template.decode_reply(ids).strip() for ids in pair) for pair in differing)
    if found >= min(8, len(records) / 10):
        say(f"By {reward.name}, {found} of the {len(records)} prompts got a better reply.")
        return
    full = _with_full_marks(records, sides, template, reward)
    if full < len(records) - full - found:
        cause = f"for {len(records) - full - found:,}, no reply scored higher than another"
        remedy = "Raise --num-samples, or use a --reward that gives partial credit."
    else:
        cause = f"the model already gets full marks on {full:,}"
        remedy = "Give it harder prompts as --data, or raise --num-pairs."
    if not reward.needs_answer and all(record.answer_text for record in records):
        towards = reward_for_answers(records) or "rouge-l"
        remedy = f"To teach it the rows' own answers, run this with --reward {towards}."
    raise UserError(
        f"There is nothing to learn by the reward {reward.name}. It gave {count(found, 'pair')} "
        f"from {count(len(records), 'prompt')}, since {cause}. Nothing was written, and the model "
        f"is as it was. {remedy}"
    )


def _with_full_marks(
    records: list[Record], sides: _Sides, template: Template, reward: Scorer
) -> int:
    """How many of the rejected sides have them."""
    if reward.full_marks == math.inf:
        return 0
    return sum(
        reward(record, template.decode_reply(ids, record.prompt), template.has_stopped(ids))
        >= reward.full_marks
        for record, (_, ids) in zip(records, sides, strict=True)
    )
