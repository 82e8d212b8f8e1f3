"""Decides what an evaluation compares: which models, against which reference, on which rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from support.checkpoint.opening import line_of
from support.checkpoint.run_file import RunFile
from support.commands import command
from support.console import count, say, warn
from support.data.inheriting import for_another_file, inherit
from support.data.lengths import fit_rows, reply_limit
from support.data.loading import check_characters
from support.errors import UserError
from support.evaluation.baselines import can_classify
from support.evaluation.entrants import Entrant, choose_entrants
from support.evaluation.right_answers import Check, checks_answers, choose_check, default_reward
from support.evaluation.settings import EvaluateSettings
from support.lm.constraints import read_schema
from support.reward.answers import labels_miss
from support.reward.loading import Rules, load_reward
from support.reward.scorer import Scorer
from support.reward.tools import Tools, load_tools
from support.rows.pair_files import require_pairs
from support.rows.reading import PROJECT, DataFile, read_data_file
from support.rows.records import DEMO_PROMPTS, Record, ask, fair_draw, with_system
from support.rows.sources import full_path
from support.settings import USUAL_REPLY, DataSettings, flag

GENERAL_TEXT = PROJECT / "support" / "data" / "general_text.jsonl"
USUAL_ROWS = 200  # without --max-rows, for everything but greedy replies that can be checked
FEW_ROWS = 40  # so few get every metric, even where the reward checks answers
_LEFT_OUT = ("rows_trained_on", "rows_too_long", "pairs_trained_on", "pairs_too_long")


@dataclass
class Lineup:
    settings: EvaluateSettings
    entrants: list[Entrant]
    reference: Entrant
    aligned: Entrant | None  # the last model that was trained against a reference
    files: list[Path]  # that the rows were read from
    rows: list[Record]
    pairs: list[Record]
    left_out: dict[str, int]  # how many rows and pairs were trained on, and were too long
    trained_on: list[Record]  # by any post-training run here
    system: str | None
    max_new_tokens: int
    tools: Tools | None
    reward: Scorer | None
    check: Check | None  # tells a right reply from a wrong one
    is_brief: bool  # see --all-metrics
    may_classify: bool  # whether a linear classifier is among the baselines
    warnings: list[str]

    def as_read_by(self, entrant: Entrant) -> "Lineup":
        rows, pairs = (list(map(entrant.in_own_form, each)) for each in (self.rows, self.pairs))
        return replace(self, rows=rows, pairs=pairs, system=entrant.own_system or self.system)

    @cached_property
    def questions(self) -> list[Record]:
        """The rows that have a prompt to answer."""
        rows, tools = _questions(self.rows), self.tools
        return [replace(row, prompt=tools.opening(row.prompt)) for row in rows] if tools else rows

    @property
    def demos(self) -> list[Record]:
        return [Record(with_system(ask(prompt), self.system), "") for prompt in DEMO_PROMPTS]

    def _some(self, rows: list[Record]) -> list[int]:
        return spread(len(rows), self.settings.max_rows or USUAL_ROWS)

    @cached_property
    def detailed(self) -> set[int]:
        """The places of the questions that get every metric."""
        return set() if self.is_brief else set(self._some(self.questions))

    @cached_property
    def sampled(self) -> set[int]:
        """The places of the questions that get --samples replies."""
        return set(self._some(self.questions)) if self.settings.samples else set()

    @property
    def rows_for_perplexity(self) -> list[Record]:
        return [] if self.is_brief else [self.rows[place] for place in self._some(self.rows)]

    @cached_property
    def general_text(self) -> list[Record]:
        return [] if self.is_brief else read_data_file(GENERAL_TEXT).records

    @property
    def ks(self) -> list[int]:
        """For pass@k: 1, 2, 4 and so on, and the number of samples."""
        samples = self.settings.samples or 0
        return sorted({min(2**n, samples) for n in range(samples.bit_length() + 1)} - {0})

    @property
    def has_right_answers(self) -> bool:
        return bool(self.check and self.check.is_of_answers)


def spread(length: int, most: int) -> list[int]:
    """At most that many places in a list, evenly spread."""
    number = min(length, most)
    return [index * length // number for index in range(number)]


def choose_lineup(given: EvaluateSettings, rules: Rules, stages: Sequence[Path] = ()) -> Lineup:
    """`stages` are the folders to compare if no models are named."""
    warnings: list[str] = []
    schema = read_schema(given.schema)
    reward = load_reward(given.reward, rules, given) if given.reward else None
    entrants, reference, first, aligned = choose_entrants(given, stages, warnings)
    runs = {each.name: each.run for each in entrants if each.run}

    readers = [*entrants, reference]
    settings, file = _read(given, first, readers)
    if tools := load_tools(given):
        file.records = list(map(tools.added_to, file.records))
        for each in entrants:
            tools.check(each.template)
    fair = _FairRows(list(runs.values()), readers, settings.max_rows or USUAL_ROWS)
    rows = fair.of(file, "row")
    limits = [each.reply_limit for each in entrants]
    for each in entrants:
        limits.append(reply_limit(list(map(each.in_own_form, rows)), each.template, bool(tools)))

    if not reward:
        again = partial(_command_with, given)
        reward = default_reward(runs, _questions(file.records), rules, settings, again, warnings)
    if settings.max_rows or not (rows[USUAL_ROWS:] and checks_answers(reward, _questions(rows))):
        rows = fair.drawn(rows, "row")
    if reward:
        limits.append(reward.reply_tokens)
        scorable = set(map(id, reward.check_answers(_questions(rows), settings.skip_bad_rows)))
        rows = [row for row in rows if row.kind != "reply" or id(row) in scorable]
    questions = _questions(rows)
    if settings.samples and not questions:
        raise UserError(f"{file.path.name} has no prompts to answer. Leave --samples out.")
    check = choose_check(reward, questions, is_needed=bool(settings.samples))
    has_answers = bool(check and check.is_of_answers)

    pairs = _pairs(settings, rows, aligned, reward, fair, warnings)
    trained = [run for run in runs.values() if not run.is_base_model]
    trained_on = _training_rows(trained, file, warnings)
    may_classify = has_answers and _may_classify(trained_on, warnings)
    warnings += _not_a_clean_test(trained, rows)
    for each in entrants:
        each.constraint = given.constraint(each.template, each.run, schema)
        warnings += labels_miss(each.constraint, questions, each.label)
    labels = ", ".join(each.label for each in entrants)
    and_pairs = f", {count(len(pairs), 'pair')}" if pairs else ""
    say(f"Comparing {labels}: {count(len(rows), 'row')}{and_pairs}.")
    for warning in warnings:
        warn(warning)
    return Lineup(
        settings,
        entrants,
        reference,
        aligned,
        files=[file.path, *file.files, *settings.data],
        rows=rows,
        pairs=pairs,
        left_out=fair.left_out,
        trained_on=trained_on,
        system=settings.system,
        max_new_tokens=settings.max_new_tokens or max(filter(None, limits), default=USUAL_REPLY),
        tools=tools,
        reward=reward,
        check=check,
        is_brief=has_answers and len(questions) > FEW_ROWS and not given.all_metrics,
        may_classify=may_classify,
        warnings=warnings,
    )


def _may_classify(trained_on: list[Record], warnings: list[str]) -> bool:
    if (has_labels := can_classify(trained_on)) and not find_spec("sklearn"):
        warnings.append(
            "a linear classifier is often the best baseline for labels, but it needs the "
            "scikit-learn package. Run: pip install scikit-learn"
        )
        return False
    return has_labels


def _questions(rows: Sequence[Record]) -> list[Record]:
    return [row for row in rows if row.kind == "reply"]


def _read(
    given: EvaluateSettings, first: RunFile | None, readers: list[Entrant]
) -> tuple[EvaluateSettings, DataFile]:
    """The rows are read once, in a form from which each model's own follows."""
    templated = (each.completions for each in readers if each.completions not in (None, "none"))
    settings = inherit(replace(given, template=next(templated, given.template)), first)
    if len({each.own_system for each in readers}) > 1:
        settings = replace(settings, system="")
    val_data = first.settings.get("val_data") if first and not given.data else None
    reading = for_another_file(settings, first, val_data) if val_data else settings
    file = read_data_file(val_data or settings.data, reading, needs_reply=False)
    file.describe()
    for each in readers:
        each.is_bare = bool(file.templated_completions) and each.completions in (None, "none")
        each.own_system = None if settings.system else each.own_system
    return settings, file


class _FairRows:
    """Finds the rows that no model trained on, and that all of them can read."""

    def __init__(self, runs: list[RunFile], readers: list[Entrant], most: int) -> None:
        self.runs, self._readers, self._most = runs, readers, most
        self.left_out = dict.fromkeys(_LEFT_OUT, 0)

    def of(self, file: DataFile, noun: str, may_be_none: bool = False) -> list[Record]:
        rows = self._unseen(file, noun)
        if not (rows or may_be_none):
            raise UserError(
                f"A model here trained on every {noun} of {file.path.name}, so none is a fair "
                f"test. Pass new ones as {'--pairs' if noun == 'pair' else '--data'} FILE, or "
                "train again with a higher --val-fraction."
            )
        unseen = len(rows)
        for each in self._readers:  # whole, as in training
            check_characters(file.path, rows, each.template.tokenizer)
            may_cut = each.max_length < each.context
            rows = fit_rows(rows, each.template, each.max_length, may_cut, noun, each.own_system)
            if not (rows or may_be_none):
                remedy = "Raise --max-length" if may_cut else f"Pass shorter {noun}s"
                raise UserError(
                    f"No {noun} of {file.path.name} fits the {each.max_length:,} tokens of "
                    f"{each.label}. {remedy}."
                )
        self.left_out[f"{noun}s_too_long"] = unseen - len(rows)
        return rows

    def _unseen(self, file: DataFile, noun: str) -> list[Record]:
        """Of a training file, the rows that were held out, if any were."""
        path = str(full_path(file.path))
        same = [run for run in self.runs if file.fingerprint == run.data_fingerprint]
        own = same + [run for run in self.runs if path in run.settings["data"]]
        if any(run.is_base_model and not run.trained_on for run in own):
            raise UserError(
                f"A model here was pretrained on {file.path.name} as one stream, so no passage of "
                "it is a fair test. Pass another text as --data, or see val_loss in its "
                "metrics.jsonl."
            )
        unseen = [r for r in file.records if not any(run.has_trained_on(r) for run in self.runs)]
        if same and len(unseen) == len(file.records):  # its prompts were read in another way then
            unseen = []
        if known := len(file.records) - len(unseen):
            say(f"Leaving out {count(known, noun)} of {file.path.name} that a model trained on.")
        self.left_out[f"{noun}s_trained_on"] = known
        keys = {key for run in own for key in run.held_out}
        return [row for row in unseen if keys and row.is_among(keys)] or unseen

    def drawn(self, rows: list[Record], noun: str) -> list[Record]:
        if len(rows) <= self._most:
            return rows
        say(f"Scoring {self._most:,} of those {count(len(rows), noun)}. See --max-rows.")
        return fair_draw(rows, self._most)


def _pairs(
    settings: EvaluateSettings,
    rows: list[Record],
    aligned: Entrant | None,
    reward: Scorer | None,
    fair: _FairRows,
    warnings: list[str],
) -> list[Record]:
    """Those of --pairs, else those among the rows, else those that the aligned run held out."""
    own, run = [row for row in rows if row.rejected is not None], aligned and aligned.run
    if settings.pairs:
        prompt_column = settings.prompt_column if settings.chosen_column else ()
        reading = replace(settings, prompt_column=prompt_column, response_column=None)
        file = read_data_file(settings.pairs, reading)
    elif own or not (aligned and run and run.held_out_pairs):
        return fair.drawn(own, "pair")
    elif (saved := run.rows_file(aligned.name, run.held_out_pairs)).is_file():
        if not saved.stat().st_size:
            return []
        file = read_data_file(saved, DataSettings(system=settings.system))
    else:
        if run.beside:
            warnings.append(f"{saved.name} is not beside its model. Pass it as --pairs.")
        return []
    file.describe()
    require_pairs(file.records)
    if reward and reward.model and reward.model.run:  # it ranks the pairs too
        fair.runs.append(reward.model.run)
    return fair.drawn(fair.of(file, "pair", may_be_none=not settings.pairs), "pair")


def _training_rows(runs: list[RunFile], scored: DataFile, warnings: list[str]) -> list[Record]:
    """Of every run, so that no baseline knows fewer rows than a model does."""
    rows = []
    for fingerprint, run in {run.data_fingerprint: run for run in reversed(runs)}.items():
        file = scored
        if file.fingerprint != fingerprint:
            try:
                settings = inherit(DataSettings(), run)
                file = read_data_file(settings.data, settings, needs_reply=False)
            except (UserError, OSError):
                warnings.append("a training file does not open, so no baseline learns from it.")
                continue
        rows += _questions(file.records)
    return [row for row in rows if row.reply and any(run.has_trained_on(row) for run in runs)]


def _not_a_clean_test(runs: list[RunFile], rows: list[Record]) -> list[str]:
    """Validation rows that chose a model's weights, or those that it started from, flatter it."""
    here = {run.id for run in runs}  # to look for a parent is to read all of its weights
    keys = {
        key
        for last in runs
        for run in ([last] if last.parent_id in here else line_of(last))
        if run.settings.get("keep_best") or run.settings.get("patience")
        if not run.settings.get("check_prompts")  # such a run has other prompts to choose by
        for key in run.held_out
    }
    if not (used := keys and sum(row.is_among(keys) for row in rows)):
        return []
    return [
        f"this is not a clean test. Training used {used:,} of the {count(len(rows), 'row')} to "
        "choose which weights to keep, so the scores may be a little high. Pass rows that chose "
        "nothing as --data."
    ]


def _command_with(given: EvaluateSettings, reward: Sequence[str]) -> str:
    """The command that was given, with those flags for a reward."""
    usual, words = vars(EvaluateSettings()), list[Any]()
    for name, value in vars(given).items():
        if value != usual[name]:
            values = value if isinstance(value, list | tuple) else [value]
            words += [flag(name), *(() if usual[name] is False else values)]
    return command("evaluate.py", *words, *reward)
