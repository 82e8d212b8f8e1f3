"""Finds the functions that --reward names, and the rows that they can score."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from support.console import count, say
from support.data.loading import Data, Needs, read_and_split, with_defaults
from support.errors import UserError
from support.lm.hub import weights_fingerprint
from support.reward.answers import is_json, words
from support.reward.learned import LearnedReward
from support.reward.scorer import Scorer, Term
from support.reward.tools import file_fingerprint, load_tools, run_file, tool_flags
from support.rows.pair_files import check_pairs
from support.rows.records import Record, fair_draw
from support.settings import SFT_DIR, MachineSettings, Rewards, as_declared, is_sharded

MOST_SCORED = 100  # validation prompts that are answered at each validation

Rules = Mapping[str, Any]  # the functions of rewards.py, by name


def load_reward(wanted: Any, rules: Rules, machine: MachineSettings | None = None) -> Scorer:
    """`wanted` is whatever the setting `reward` takes. A reward model runs on `machine`."""
    terms = as_declared("reward", wanted, Rewards)
    if len(terms) == 1 and terms[0][1] != 1:
        raise UserError("A weight is for one --reward among several. Add another, or drop it.")
    return Scorer(*(_term(source, weight, rules, machine) for source, weight in terms))


def _term(source: Any, weight: float, rules: Rules, machine: MachineSettings | None) -> Term:
    spelled = source.strip().lower().replace("_", "-") if isinstance(source, str) else None
    for name, function in rules.items():
        if source is function or spelled == name:
            return Term(name, function, weight)
    if callable(source):
        return Term(getattr(source, "__name__", type(source).__name__), source, weight)
    file, _, name = source.rpartition(":")
    if file.lower().endswith(".py"):
        path = Path(file).expanduser()
        if not path.is_file():
            raise UserError(f"{path} does not exist. Check the path in --reward.")
        if not callable(function := run_file(path).get(name)):
            raise UserError(f'{path} has no function "{name}". Check the name in --reward.')
        place = f"{path.absolute().parent.resolve() / path.name}:{name}"
        return Term(source, function, weight, file_fingerprint(path), place)
    folder = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (never raises)
    if source and (folder.is_dir() or folder.parent == SFT_DIR.parent.absolute()):
        model = LearnedReward(folder, machine or MachineSettings())
        return Term(source, model, weight, weights_fingerprint(folder), str(folder.resolve()))
    raise UserError(
        f"--reward is {source}. Give a reward model's folder, FILE.py:FUNCTION, or "
        f"{', '.join(rules)}."
    )


def shipped_reward(wanted: Any, rules: Rules) -> Scorer | None:
    """For a default, which a stored run may supply. Only a command may have a file run."""
    names = {name for name, _ in as_declared("reward", wanted, Rewards)}
    return load_reward(wanted, rules) if names and names <= set(rules) else None


def scoring_flags(settings: Any) -> list[object]:
    """For the next command to take a run's reward and tools."""
    return [*reward_flags(settings.reward), *tool_flags(settings)]


def reward_flags(terms: Sequence[Any]) -> list[str]:
    """For the next command to take the same reward. No flag can name a function from Python."""
    if not all(isinstance(name, str) for name, _ in terms):
        return []
    return [word for name, w in terms for word in ("--reward", name + f"={w:g}" * (w != 1))]


# The default for rows with answers


def reward_for_answers(records: Sequence[Record], rules: Rules) -> str | None:
    """The rule that tells a right reply from a wrong one, if the answers allow that."""
    if not (records and all(record.answer_text.strip() for record in records)):
        return None
    suits = {name: Term(name, function).traits.suits for name, function in rules.items()}
    return next((name for name, test in suits.items() if test and test(records)), None)


def have_exact_answers(records: Sequence[Record]) -> bool:
    # A worked reply never equals its bare result, so matching that would train the working away.
    bare = (record.answer_text.strip() for record in records if not record.has_working)
    return sum(map(_is_exact, bare)) >= 0.8 * len(records)


def have_numbers_as_answers(records: Sequence[Record]) -> bool:
    return all(re.fullmatch(r"-?[\d.,/]*\d", record.answer_text.strip()) for record in records)


def _is_exact(answer: str) -> bool:
    """JSON, or a few words. Where a script has no spaces, `words` counts its characters."""
    if len(answer) <= 60 and len(answer.split()) <= 4 and len(words(answer)) <= 8:
        return True
    return is_json(answer)


# The rows of a run


def load_rows_and_reward(
    settings: Any, rules: Rules, needs_reply: bool = False
) -> tuple[Data, Scorer | None]:
    """For a run that learns by a reward: the one that is named, or else its default, if any."""
    data, reward = read_with_reward(settings, rules, Needs(keep_template=True, reply=needs_reply))
    check_pairs(data.train + data.held_out, may_mix=True)
    if reward := reward or _usual_reward(data, rules):
        data = with_scorable_rows(data, reward)
    data = with_defaults(data, settings, reward)
    return replace(data, scored=fair_draw(data.held_out, MOST_SCORED)), reward


def load_prompts_and_reward(settings: Any, rules: Rules) -> tuple[Data, Scorer]:
    """The same, for a run that cannot do without one."""
    data, reward = load_rows_and_reward(settings, rules)
    if not reward:
        raise UserError(
            "This method needs to know what a good reply to this data is. Pass --reward with "
            f"FILE.py:FUNCTION, a reward model's folder, or one of {', '.join(rules)}."
        )
    return data, reward


def load_replies_and_reward(settings: Any, rules: Rules) -> tuple[Data, Scorer | None]:
    """For a run that a reward only measures. It decides `Data.scored`, and no row of a loss."""
    data, reward = read_with_reward(settings, rules, Needs(held_out_reply=not settings.reward))
    if not reward:  # then it is measured only if it can be
        reward = _usual_reward(data, rules)
        asked = [row for row in data.held_out if row.kind == "reply" and not is_sharded()]
        scored = [row for row in asked if reward and not reward.terms[0].fault(row, ())]
        data = with_defaults(data, settings, reward)
        return replace(data, scored=fair_draw(scored if data.held_out else [], MOST_SCORED)), reward
    if is_sharded():
        raise UserError(
            "A sharded model writes no replies for --reward to score. Drop --reward, or launch "
            "with torchrun."
        )
    if not data.held_out:
        raise UserError("--reward needs validation rows. See --val-fraction and --val-data.")
    if not any(row.kind == "reply" for row in data.held_out):
        raise UserError(
            "--reward scores replies to validation prompts, and these rows are plain text or token "
            "ids. Pass a file of prompts as --val-data, or drop --reward."
        )
    data = with_defaults(data, settings, reward)
    asked = [row for row in data.held_out if row.kind == "reply"]
    scored = fair_draw(reward.check_answers(asked, data.settings.skip_bad_rows), MOST_SCORED)
    some = f"{len(scored):,} of the " * (len(scored) < len(data.held_out))
    say(f"It is scored by greedy replies to {some}{count(len(data.held_out), 'validation row')}.")
    if alone := sum(not row.has_reply for row in data.held_out):
        which = "them" if alone == len(data.held_out) else f"{alone:,} of them"
        say(f"There is no validation loss on {which}, for want of a reply beside the prompt.")
    return replace(data, scored=scored), reward


def read_with_reward(settings: Any, rules: Rules, needs: Needs) -> tuple[Data, Scorer | None]:
    """With the reward that the command names, which may take some of the file's columns."""
    needs = replace(needs, tools=load_tools(settings))
    reward = load_reward(settings.reward, rules, settings) if settings.reward else None
    if reward:
        settings = replace(settings, reward=reward.setting)
        needs = replace(needs, reward_takes=reward.takes)
    return read_and_split(settings, settings.model, needs), reward


def _usual_reward(data: Data, rules: Rules) -> Scorer | None:
    """That which a resumed run began with, or else the default for these rows."""
    defaults = data.settings.dependent_defaults(data.train, None) | data.defaults
    return shipped_reward(defaults.get("reward"), rules)


def with_scorable_rows(data: Data, reward: Scorer) -> Data:
    rows = data.train + data.held_out
    kept = set(map(id, reward.check_answers(rows, data.settings.skip_bad_rows)))
    train, held_out = ([r for r in part if id(r) in kept] for part in (data.train, data.held_out))
    if not train:
        reward.check_answers(data.train)
    facts = {"rows_left_out": data.facts["rows_left_out"] + len(rows) - len(kept)}
    facts |= {} if held_out else {"held_out": ""}
    return replace(data, train=train, held_out=held_out, facts=data.facts | facts)
