"""Decides what makes a reply right, and marks a prompt's replies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from support.errors import UserError
from support.evaluation.learned_reward import LearnedReward
from support.evaluation.metrics import PromptRow, Reply
from support.evaluation.reward_arguments import Arguments
from support.evaluation.scorer import Scorer, Sum
from support.evaluation.scoring import reward_for_answers
from support.evaluation.text_metrics import is_the_answer
from support.lm.templates import Template
from support.rows.records import Record

_GRADED = ("no-repeats", "rouge-l")
_TRIAL_ROWS = 20


@dataclass(frozen=True)
class Check:
    """A reply is right if it ends, and gets a 1 from each judge. With none, it is the answer."""

    judges: dict[str, Scorer]  # by the name of their score: the reward, or some of its parts

    @property
    def is_exact_match(self) -> bool:
        return all(judge.name == "exact-match" for judge in self.judges.values())

    @property
    def is_of_answers(self) -> bool:
        """A check of form alone, such as valid-json, does not read the row."""
        return self.is_exact_match or any(
            judge.needs_answer
            or (judge.full_marks > 1 and Arguments(judge.function, judge.name).reads_the_row)
            for judge in self.judges.values()
        )

    def is_right(self, record: Record, text: str, scores: dict[str, float]) -> bool:
        """Of a reply that ended."""
        if not self.judges:
            return is_the_answer(text, record.answer)
        return all(scores[name] == 1 for name in self.judges)

    def is_pass_or_fail(self, rows: Iterable[PromptRow]) -> bool:
        return all(row.scores[name] in (0, 1) for row in rows for name in self.judges)


def parts_of(reward: Scorer | None) -> dict[str, tuple[Scorer, float]]:
    """Each part of a sum, with its weight, by the name of its score."""
    if not isinstance(reward, Sum):
        return {}
    return dict(zip(reward.part_names, reward.terms, strict=True))


def choose_check(reward: Scorer | None, questions: Sequence[Record]) -> Check | None:
    terms = parts_of(reward) or ({"reward": (reward, 1.0)} if reward else {})
    judges = {
        name: part
        for name, (part, weight) in terms.items()
        if questions and weight > 0 and _passes_or_fails(part, questions)
    }
    return Check(judges) if judges or reward_for_answers(questions) == "exact-match" else None


def _passes_or_fails(reward: Scorer, questions: Sequence[Record]) -> bool:
    """A user's function declares no full marks, so it is tried on the rows' own replies."""
    if reward.name in _GRADED or isinstance(reward.function, LearnedReward):
        return False
    return reward.full_marks == 1 or all(
        reward(row, row.reply or row.answer_text or "I do not know.") in (0, 1)
        for row in questions[:_TRIAL_ROWS]
    )


def no_pass_at_k(cause: str) -> UserError:
    return UserError(
        f"--samples counts the replies that are right, but {cause}. Pass a --reward that gives a "
        "right reply 1 and a wrong one 0, such as exact-match, or leave --samples out."
    )


def mark(
    row: PromptRow,
    samples: Sequence[Reply],
    template: Template,
    reward: Scorer | None,
    check: Check | None,
) -> None:
    """Fill in the greedy reply's scores, whether it is right, and how many of the samples are."""

    @cache  # samples often agree, and a reward may be slow
    def scores(text: str, stops: bool) -> dict[str, float]:
        found = reward.with_parts(row.record, [text], [stops]) if reward else {}
        return {name: score for name, [score] in found.items()}

    def text_of(reply: Reply) -> str:
        return template.decode_reply(reply.ids, after=row.record.prompt)

    def is_right(reply: Reply, check: Check) -> bool:
        if not reply.stops:
            return False
        found = scores(text_of(reply), True) if check.judges else {}
        for name, judge in check.judges.items():
            if samples and found[name] > 1:
                raise no_pass_at_k(f"the reward {judge.name} gave {found[name]:g}")
        return check.is_right(row.record, text_of(reply), found)

    row.scores = scores(text_of(row.greedy), row.greedy.stops)
    if check:
        row.right = is_right(row.greedy, check)
        row.right_samples = sum(is_right(each, check) for each in samples) if samples else None
