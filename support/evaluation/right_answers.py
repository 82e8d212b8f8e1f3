"""Decides which reward an evaluation scores and what makes a reply right, and marks replies."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from support.checkpoint.run_file import RunFile
from support.errors import UserError
from support.evaluation.metrics import PromptRow, Reply
from support.reward.loading import (
    Rules,
    load_reward,
    reward_flags,
    reward_for_answers,
    shipped_reward,
)
from support.reward.scorer import Scorer, Term, sum_name
from support.rows.records import Record, Turn, fair_draw
from support.settings import MachineSettings

_TRIAL_ROWS = 20


def default_reward(
    runs: Mapping[str, RunFile],
    rows: Sequence[Record],
    rules: Rules,
    machine: MachineSettings,
    command_with: Callable[[Sequence[str]], str],
    warnings: list[str],
) -> Scorer | None:
    """That of the last model which has one, or none if that cannot be had. Else by the rows."""
    owners = {name: run for name, run in runs.items() if run.settings["reward"]}
    if not owners:
        return shipped_reward(reward_for_answers(rows, rules) or [*rules][:1], rules)

    last = [*owners.values()][-1]
    reward = shipped_reward(last.settings["reward"], rules) or _reward_model(last, machine)
    for used, name in {tuple(run.settings["reward"]): name for name, run in owners.items()}.items():
        again = command_with(reward_flags(used))
        if reward and [*used] == last.settings["reward"]:
            if not reward.needs_answer or all(row.answer_text for row in rows):
                continue
            remedy, reward = "It needs answers, so pass a --data whose rows all have one.", None
        elif not all(each in rules or Path(each).is_absolute() or ":" in each for each, _ in used):
            remedy = "It was a Python function, so pass it as evaluate_models(reward=...)."
        else:
            remedy = f"To score it, with any reward model as it was, run: {again}"
        warnings.append(
            f"{name} was trained for the reward {sum_name(used)}, which is not scored. {remedy}"
        )
    return reward


def _reward_model(run: RunFile, machine: MachineSettings) -> Scorer | None:
    """If it is still there, and unchanged. Unlike a file, such a folder runs no code."""
    terms = run.settings["reward"]
    with suppress(UserError, OSError, RuntimeError):
        if all(Path(name).is_dir() and ".py:" not in name.lower() for name, _ in terms):
            reward = load_reward(terms, {}, machine)
            return reward if reward.fingerprint == run.recipe.get("reward_file") else None
    return None


@dataclass(frozen=True)
class Check:
    """A reply is right if it ends, and gets a 1 from each judge."""

    judges: dict[str, Term]  # by the name of their score: the reward, or some of its parts

    @property
    def metric(self) -> str:
        """The one that holds the share of right replies."""
        is_exact = all(judge.traits.only_the_answer for judge in self.judges.values())
        return "exact_match" if is_exact else "full_marks"

    @property
    def is_of_answers(self) -> bool:
        return any(judge.reads_the_row for judge in self.judges.values())

    def passes(self, record: Record, reply: str) -> bool:
        return all(judge.scores(record, [reply]) == [1] for judge in self.judges.values())

    def is_pass_or_fail(self, rows: Iterable[PromptRow]) -> bool:
        return all(row.scores[name] in (0, 1) for row in rows for name in self.judges)


def choose_check(reward: Scorer | None, questions: list[Record], is_needed: bool) -> Check | None:
    """Where a sum checks both the answer and its form, the answer alone makes a reply right."""
    terms = (reward.parts or {"reward": reward.terms[0]}).items() if reward and questions else ()
    judges = {
        name: term for name, term in terms if term.weight > 0 and term.passes_or_fails(questions)
    }
    if is_needed and not judges:
        raise _no_pass_at_k(f"{reward.name} has no pass mark" if reward else "no reward was named")
    of_answers = {name: judge for name, judge in judges.items() if judge.reads_the_row}
    return Check(of_answers or judges) if judges else None


def checks_answers(reward: Scorer | None, questions: Sequence[Record]) -> bool:
    """Tried on a few rows, of which any that the reward cannot score are reported later."""
    if not reward:
        return False
    few = fair_draw(questions, _TRIAL_ROWS)
    sound = [row for row in few if not any(t.fault(row, row.cells[0]) for t in reward.terms)]
    return reward.checks_answers(sound)


def _no_pass_at_k(cause: str) -> UserError:
    return UserError(
        f"--samples counts the replies that are right, but {cause}. Pass a --reward that gives a "
        "right reply 1 and a wrong one 0, such as exact-match, or leave --samples out."
    )


def mark(row: PromptRow, samples: Sequence[Reply], reward: Scorer, check: Check | None) -> None:
    """Fill in the greedy reply's scores, whether it is right, and how many of the samples are."""
    known: dict[Hashable, dict[str, float]] = {}  # samples often agree, and a reward may be slow

    def scores(reply: Reply) -> dict[str, float]:
        if (key := (reply.text, reply.stops, *(reply.turns or ()))) not in known:
            record = row.record
            if reply.turns is not None:
                record = reward.with_turns(record, [*reply.turns, Turn("assistant", reply.text)])
            found = reward.with_parts([record], [reply.text], [reply.stops])
            known[key] = {name: score for name, [score] in found.items()}
        return known[key]

    def is_right(reply: Reply, check: Check) -> bool:
        if not reply.stops:
            return False
        found = scores(reply)
        for name, judge in check.judges.items():
            if samples and found[name] > 1:
                raise _no_pass_at_k(f"the reward {judge.name} gave {found[name]:g}")
        return all(found[name] == 1 for name in check.judges)

    row.scores = scores(row.greedy)
    if check:
        row.right = is_right(row.greedy, check)
        row.right_samples = sum(is_right(each, check) for each in samples) if samples else None
