"""Shows what a reward makes of the model's replies, and stops a run that it cannot teach."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from support.commands import command
from support.console import count, excerpt, say, warn
from support.data.loading import Data
from support.errors import NothingToLearnError, UserError
from support.lm.models import Model
from support.lm.templates import Template
from support.reward.answers import closed_set
from support.reward.loading import reward_flags
from support.reward.scorer import Scorer
from support.reward.tools import tool_flags
from support.rows.records import Record

_SHOW_EVERY = 5  # steps
_WINDOW = 20  # groups
_GUIDE = "docs/reference/train-on-your-file.md"

_Sides = list[tuple[list[int], list[int]]]  # for each prompt, the ids of two replies


class GroupReport:
    """Watches the groups of rollouts.py."""

    def __init__(self, reward: Scorer, total_steps: int) -> None:
        self._name, self._full_marks, self._total = reward.name, reward.full_marks, total_steps
        self._recent: deque[Any] = deque(maxlen=_WINDOW)
        self._has_warned = False
        self._none_differed = False  # only a run that is watched from its first step can tell

    def watch(self, step: int, groups: Sequence[Any]) -> None:
        if step in (1, self._total) or step % _SHOW_EVERY == 0:
            _show(max(groups, key=lambda group: max(group.rewards) - min(group.rewards)))
        if not self._recent or groups[-1].texts is not self._recent[-1].texts:
            self._recent.extend(groups)  # once, though --num-iterations steps share them
        self._none_differed = (step == 1 or self._none_differed) and all(g.is_equal for g in groups)
        equal = [group for group in self._recent if group.is_equal]
        if self._none_differed and len(equal) == _WINDOW:
            raise NothingToLearnError(
                f"There is nothing to learn by the reward {self._name}, since in each of the first "
                f"{_WINDOW} groups every reply got the same reward. No model was written, and "
                f"yours is as it was. {self._advice(equal)}"
            )
        has_enough = len(self._recent) == _WINDOW or step == self._total
        if has_enough and len(equal) >= 0.9 * len(self._recent) and not self._has_warned:
            self._has_warned = True
            warn(
                f"in {len(equal)} of the last {len(self._recent)} groups every reply got the same "
                f"reward, and nothing can be learned from such a group. {self._advice(equal)}"
            )

    def _advice(self, equal: list[Any]) -> str:
        usual = fmean(group.rewards[0] for group in equal)
        mastered = "the model has mastered these prompts: give it harder ones, or stop here."
        too_hard = (
            "give partial credit, raise --group-size or --max-new-tokens, or first show it some "
            "good replies with SFT."
        )
        if usual > self._full_marks / 2:
            return f"They get full marks from {self._name}, so {mastered}"
        if self._full_marks < math.inf:
            return f"They score {usual:.3g} by {self._name}. To get it started, {too_hard}"
        return f"They score {usual:.3g}. If that is high, {mastered} If it is low, {too_hard}"


def _show(group: Any) -> None:
    """The best reply and the worst. A rising reward can hide cheating. A reply cannot."""
    say(f"  > {excerpt(group.question, 80)}", "dim")
    ranked = sorted(zip(group.rewards, group.texts, group.stops, strict=True))
    for reward, text, stops in (ranked[-1], ranked[0]):
        say(f"  {reward:5.2f}  {excerpt(text, 300)}{'' if stops else ' [does not stop]'}", "cyan")


def without_ties(records: list[Record], sides: _Sides) -> tuple[list[Record], _Sides]:
    kept = [row for row, (chosen, rejected) in enumerate(sides) if chosen != rejected]
    return [records[row] for row in kept], [sides[row] for row in kept]


def check_yield(
    records: list[Record], sides: _Sides, template: Template, reward: Scorer, towards: str
) -> None:
    """Stops the run, unless 8 prompts or a tenth of them have a pair. `towards` is the reward
    that would teach the rows' own answers."""
    differing = without_ties(records, sides)[1]
    found = sum(all(template.decode_reply(ids).strip() for ids in pair) for pair in differing)
    if found >= min(8, len(records) / 10):
        say(f"By {reward.name}, {found} of the {len(records)} prompts got a better reply.")
        return
    full = sum(  # how many of the rejected sides have full marks
        reward(record, template.decode_reply(ids, record.prompt), template.has_stopped(ids))
        >= reward.full_marks
        for record, (_, ids) in zip(records, sides, strict=True)
        if reward.full_marks < math.inf
    )
    if full < len(records) - full - found:
        cause = f"for {len(records) - full - found:,}, no reply scored higher than another"
        remedy = "Raise --num-samples, or use a --reward that gives partial credit."
    else:
        cause = f"the model already gets full marks on {full:,}"
        remedy = "Give it harder prompts as --data, or raise --num-pairs."
    if not reward.needs_answer and all(record.answer_text for record in records):
        remedy = f"To teach it the rows' own answers, run this with --reward {towards}."
    raise UserError(
        f"There is nothing to learn by the reward {reward.name}. It gave {count(found, 'pair')} "
        f"from {count(len(records), 'prompt')}, since {cause}. Nothing was written, and the model "
        f"is as it was. {remedy}"
    )


def advise(model: Model, data: Data, reward: Scorer, scores: dict[str, Any], loss: float) -> None:
    """Says how many of the replies to `data.scored` are right, and what that calls for.

    `loss` is the model's on its training rows.
    """
    settings, rows = data.settings, data.scored
    judges = [name for name, term in reward.parts.items() if term.reads_the_row] or ["reward"]
    wrong = [row for place, row in enumerate(rows) if any(scores[j][place] < 1 for j in judges)]
    right, folder = 1 - len(wrong) / len(rows), settings.output_dir
    asked = count(len(rows), "validation row")
    say(f"It gets {len(rows) - len(wrong)} of {asked} right ({right:.0%}).")

    named = reward_flags([(term.name, term.weight) for term in reward.terms])
    tools = tool_flags(settings)
    own_files = [*(named if reward.fingerprint else []), *tools]
    test = command("evaluate.py", "--models", folder, "--data", "TEST_FILE", *own_files)
    if right >= 0.9:
        use = command("generate.py", "--model", folder, "--data", "FILE", *tools)
        say(f"Next: use it as it is, with {use}")
    elif loss > 0.1:
        more = "--max-steps" if settings.max_steps else "--epochs"
        twice = 2 * (settings.max_steps or settings.epochs)
        say(f"Next: it has not yet learned its own rows, so train longer, with {more} {twice:g}")
    elif model.config.model_type == "gpt2":
        say(f"Next: take a stronger --model. {_GUIDE} compares some.")
    elif closed_set(data.train, None):
        missed = ", ".join(label for label, _ in Counter(r.reply for r in wrong).most_common(5))
        say(f"Next: label more rows, above all of {excerpt(missed)}.")
    else:
        flags = ["--model", folder, "--data", "NEW_PROMPTS", *named, *tools]
        say(f"Next: label more rows, or practise with {command('rejection_train.py', *flags)}")
    say(f"To learn how far to trust it, test it on rows that chose nothing: {test}")
