"""A group of scored replies to one prompt, and what a run tells its user about such groups."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from support.console import excerpt, say, warn
from support.errors import NothingToLearnError

_SHOW_EVERY = 5  # steps
_WINDOW = 20  # groups


@dataclass
class Group:
    prompt: list[int]
    replies: list[list[int]]  # one that stopped ends with its end token
    rewards: list[float]
    question: str
    texts: list[str]
    stops: list[bool]
    entropy: float  # summed over every token of every reply
    old_log_probs: list[float] = field(default_factory=list)  # for those tokens, if needed
    reference_log_probs: list[float] = field(default_factory=list)
    parts: dict[str, list[float]] = field(default_factory=dict)  # of a sum of rewards

    @property
    def weight(self) -> int:
        """Every sampled token of a step counts the same, however its batches are divided."""
        return sum(map(len, self.replies))

    @property
    def tokens(self) -> int:
        return len(self.prompt) + self.weight

    @property
    def is_equal(self) -> bool:
        return min(self.rewards) == max(self.rewards)


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    tokens = sum(group.weight for group in groups)
    stops = [stopped for group in groups for stopped in group.stops]
    return {
        "reward": fmean(reward for group in groups for reward in group.rewards),
        **{name: fmean(s for g in groups for s in g.parts[name]) for name in groups[0].parts},
        "length": (tokens - sum(stops)) / len(stops),
        "stops": fmean(stops),
        "entropy": sum(group.entropy for group in groups) / tokens,
        "equal_groups": fmean(group.is_equal for group in groups),
        "loss": 0.0,  # the batches add theirs
    }


class GroupReport:
    def __init__(self, reward_name: str, full_marks: float, total_steps: int) -> None:
        self._name, self._full_marks, self._total = reward_name, full_marks, total_steps
        self._recent: deque[Group] = deque(maxlen=_WINDOW)
        self._has_warned = False
        self._none_differed = False  # only a run that is watched from its first step can tell

    def watch(self, step: int, groups: Sequence[Group]) -> None:
        if step in (1, self._total) or step % _SHOW_EVERY == 0:
            _show(max(groups, key=lambda group: max(group.rewards) - min(group.rewards)))
        if not self._recent or groups[-1].replies is not self._recent[-1].replies:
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

    def _advice(self, equal: list[Group]) -> str:
        usual = fmean(group.rewards[0] for group in equal)
        mastered = "the model has mastered these prompts: give it harder ones, or stop here."
        too_hard = (
            "give partial credit, raise --group-size or --max-new-tokens, or first show it some "
            "good replies with SFT."
        )
        if usual > self._full_marks / 2:
            return f"They get full marks from {self._name}, so {mastered}"
        if self._full_marks < float("inf"):
            return f"They score {usual:.3g} by {self._name}. To get it started, {too_hard}"
        return f"They score {usual:.3g}. If that is high, {mastered} If it is low, {too_hard}"


def _show(group: Group) -> None:
    """The best reply and the worst. A rising reward can hide cheating. A reply cannot."""
    say(f"  > {excerpt(group.question, 80)}", "dim")
    ranked = sorted(zip(group.rewards, group.texts, group.stops, strict=True))
    for reward, text, stops in (ranked[-1], ranked[0]):
        say(f"  {reward:5.2f}  {excerpt(text, 300)}{'' if stops else ' [does not stop]'}", "cyan")
