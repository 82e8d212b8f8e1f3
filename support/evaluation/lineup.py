"""Decides what an evaluation compares: which models, against which reference, on which rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveInt

from support.checkpoint.opening import line_of
from support.checkpoint.run_file import RunFile, read_run
from support.commands import command
from support.console import count, say, warn
from support.data.inheriting import for_another_file, inherit
from support.data.lengths import fit_rows, reply_limit
from support.data.loading import check_characters
from support.errors import UserError
from support.evaluation.baselines import can_classify
from support.evaluation.entrants import (
    Entrant,
    choose_names,
    choose_reference,
    enter,
    parent_among,
    what_cannot_be_compared,
    with_teacher,
)
from support.evaluation.multiple_choice import Question, read_questions
from support.evaluation.right_answers import (
    Check,
    checks_answers,
    choose_check,
    default_reward,
    no_pass_at_k,
)
from support.evaluation.text_metrics import ENDS_WITH_EXAMPLE
from support.lm.constraints import ConstraintSettings, read_schema
from support.lm.hub import full_name
from support.reward.answers import labels_miss
from support.reward.loading import Rules, load_reward
from support.reward.scorer import Scorer
from support.reward.tools import Tools, load_tools
from support.rows.pair_files import require_pairs
from support.rows.reading import PROJECT, DataFile, read_data_file
from support.rows.records import DEMO_PROMPTS, Prompt, Record, ask, fair_draw, with_system
from support.rows.sources import full_path
from support.settings import (
    USUAL_REPLY,
    DataSettings,
    MachineSettings,
    OutputSettings,
    Rewards,
    flag,
)

GENERAL_TEXT = PROJECT / "support" / "data" / "general_text.jsonl"
USUAL_ROWS = 200  # without --max-rows, for everything but greedy replies that can be checked
FEW_ROWS = 40  # so few get every metric, even where the reward checks answers
_LEFT_OUT = ("rows_trained_on", "rows_too_long", "pairs_trained_on", "pairs_too_long")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(OutputSettings, ConstraintSettings, DataSettings, MachineSettings):
    val_fraction: ClassVar[None] = None  # type: ignore[misc]
    val_data: ClassVar[None] = None  # type: ignore[misc]

    models: list[str] = field(default_factory=list)
    """Folders or Hugging Face names, each compared with the earlier one that it was trained from,
    or else with the one before it. By default the base model, checkpoints/sft, and checkpoints/dpo
    if it was trained from that."""
    teacher: str | None = None
    """The model that the last one learned from, to show beside it: a folder or a Hugging Face name.
    It is asked in its own template."""
    teacher_system: str | None = None
    """The system prompt that the teacher was given."""
    pairs: Path | None = None
    """Preference pairs to rank. By default the pairs that the DPO run held out."""
    reference: str | None = None
    """The model that KL and rewards are measured from. By default the one DPO started from, else
    the first."""
    output_dir: Path = Path("reports")
    """Where the report goes."""
    max_rows: PositiveInt | None = None
    """Most rows, and most pairs, to score. By default 200, but where the reward checks answers,
    every row gets a greedy reply."""
    max_new_tokens: PositiveInt | None = None
    """A reply that has not ended after this many tokens is cut off. By default the longest answer
    in these rows or in the models' training data, with room to spare, else 256, and at least what
    the reward asks for."""
    reward: Rewards = ()
    """A name in rewards.py, FILE.py:FUNCTION, or a reward model's folder. By default the one that
    the last model was trained for, though a file runs only if you name it. Without one, that of
    dpo_train.py. Several are summed, and NAME=0.2 gives one a weight."""
    samples: PositiveInt | None = None
    """Sample this many replies to each prompt, and report pass@k: the chance that one of k is
    right. A right reply ends, and gets 1 from the reward."""
    habit: str = ENDS_WITH_EXAMPLE
    """A regular expression to count in greedy replies. By default a closing 'For example, ...'."""
    all_metrics: bool = False
    """Where the reward checks the answers to over 40 rows, also measure the perplexities, KL and
    sampled ROUGE-L, which take longer than the answers do."""
    multiple_choice: bool = False
    """Also test what each model knows, on 100 shipped questions about programming."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher_system and not self.teacher:
            raise UserError("--teacher-system is for a --teacher. Name one, or drop it.")
        try:
            re.compile(self.habit)
        except re.error as error:
            raise UserError(f"--habit is no regular expression ({error}). Correct it.") from None


@dataclass
class Lineup:
    entrants: list[Entrant]
    reference: Entrant
    data: Path
    rows: list[Record]
    pairs: list[Record]
    general_text: list[Record]
    warnings: list[str]
    max_new_tokens: int
    left_out: dict[str, int]  # how many rows and pairs were trained on, and were too long
    trained_on: list[Record] = field(default_factory=list)  # by any post-training run here
    reward: Scorer | None = None
    system: str | None = None
    multiple_choice: list[Question] = field(default_factory=list)
    files: Sequence[Path] = ()  # that the rows were read from
    check: Check | None = None  # tells a right reply from a wrong one
    samples: int = 0  # of each prompt, for pass@k
    asked_for: Sequence[str] = ()  # the metrics that flags call for
    is_brief: bool = False  # see --all-metrics
    most_sampled: int = USUAL_ROWS  # questions that get more than a greedy reply
    may_classify: bool = False  # whether a linear classifier is among the baselines
    tools: Tools | None = None

    def as_read_by(self, entrant: Entrant) -> "Lineup":
        own, system = entrant.in_own_form, entrant.own_system or self.system
        asked = read_questions(system) if self.multiple_choice else []
        rows, pairs = own(self.rows), own(self.pairs)
        return replace(self, rows=rows, pairs=pairs, system=system, multiple_choice=asked)

    @property
    def questions(self) -> list[Record]:
        """The rows that have a prompt to answer."""
        rows, tools = _questions(self.rows), self.tools
        return [replace(row, prompt=tools.opening(row.prompt)) for row in rows] if tools else rows

    @property
    def detailed(self) -> set[int]:
        """The places of the questions that get every metric."""
        return set(spread(len(self.questions), 0 if self.is_brief else self.most_sampled))

    @property
    def sampled(self) -> set[int]:
        """The places of the questions that get --samples replies."""
        return set(spread(len(self.questions), self.most_sampled if self.samples else 0))

    @property
    def rows_for_perplexity(self) -> list[Record]:
        places = spread(len(self.rows), 0 if self.is_brief else self.most_sampled)
        return [self.rows[place] for place in places]

    @property
    def ks(self) -> list[int]:
        """For pass@k: 1, 2, 4 and so on, and the number of samples."""
        return sorted({min(2**n, self.samples) for n in range(self.samples.bit_length() + 1)} - {0})

    @property
    def has_right_answers(self) -> bool:
        return bool(self.check and self.check.is_of_answers)

    @property
    def stages(self) -> list[tuple[Entrant, Entrant]]:
        """Each model but the first, after the one that it is compared with."""
        names = [entrant.name for entrant in self.entrants]
        return [
            (self.entrants[parent_among(names[:place], entrant.run)], entrant)
            for place, entrant in enumerate(self.entrants)
            if place
        ]

    @property
    def demo_prompts(self) -> list[Prompt]:
        return [with_system(ask(prompt), self.system) for prompt in DEMO_PROMPTS]


def spread(length: int, most: int) -> list[int]:
    """At most that many places in a list, evenly spread."""
    number = min(length, most)
    return [index * length // number for index in range(number)]


def choose_lineup(given: EvaluateSettings, rules: Rules, stages: Sequence[Path] = ()) -> Lineup:
    """`stages` are the folders to compare if no models are named."""
    warnings: list[str] = []
    schema = read_schema(given.schema)
    reward = load_reward(given.reward, rules, given) if given.reward else None
    entrants, reference, first, aligned = _choose_models(given, stages, warnings)
    runs = {each.name: each.run for each in entrants if each.run}

    readers = [*entrants, reference]
    settings, file = _read(given, first, readers)
    if tools := load_tools(given):
        file.records = list(map(tools.added_to, file.records))
        for each in entrants:
            tools.check(each.template)
    warnings += what_cannot_be_compared(entrants, reference)
    fair = _FairRows(list(runs.values()), readers, settings.max_rows or USUAL_ROWS)
    rows = fair.of(file, "row")
    limits = [each.reply_limit for each in entrants]
    limits += [reply_limit(each.in_own_form(rows), each.template, bool(tools)) for each in entrants]

    if not reward:
        again = partial(_command_with, given)
        reward = default_reward(runs, _questions(file.records), rules, settings, again, warnings)
    if settings.max_rows or not (rows[USUAL_ROWS:] and checks_answers(reward, _questions(rows))):
        rows = fair.drawn(rows, "row")
    if reward:
        limits.append(reward.reply_tokens)
        scorable = set(map(id, reward.check_answers(_questions(rows), settings.skip_bad_rows)))
        rows = [row for row in rows if row.kind != "reply" or id(row) in scorable]
    check = choose_check(reward, questions := _questions(rows))
    _check_samples(settings, file, questions, reward, check)
    has_answers = bool(check and check.is_of_answers)
    is_brief = has_answers and len(questions) > FEW_ROWS and not given.all_metrics

    pairs = _pairs(settings, rows, aligned, reward, fair, warnings)
    trained = [run for run in runs.values() if not run.is_base_model]
    trained_on = _training_rows(trained, file, warnings)
    may_classify = has_answers and _may_classify(trained_on, warnings)
    warnings += _not_a_clean_test(trained, rows)
    for each in entrants:
        each.constraint = given.constraint(each.template, each.run, schema)
        warnings += labels_miss(each.constraint, questions, each.label)
    labels = ", ".join(each.label for each in entrants)
    say(f"Comparing {labels}: {count(len(rows), 'row')}, {count(len(pairs), 'pair')}.")
    for warning in warnings:
        warn(warning)
    return Lineup(
        entrants,
        reference,
        file.path,
        rows,
        pairs,
        [] if is_brief else read_data_file(GENERAL_TEXT).records,
        warnings,
        settings.max_new_tokens or max(filter(None, limits), default=USUAL_REPLY),
        fair.left_out,
        trained_on,
        reward,
        settings.system,
        read_questions(settings.system) if settings.multiple_choice else [],
        files=[*file.files, *settings.data],
        check=check,
        samples=settings.samples or 0,
        asked_for=_asked_for(given, aligned.run if aligned else None),
        is_brief=is_brief,
        most_sampled=settings.max_rows or USUAL_ROWS,
        may_classify=may_classify,
        tools=tools,
    )


def _choose_models(
    given: EvaluateSettings, stages: Sequence[Path], warnings: list[str]
) -> tuple[list[Entrant], Entrant, RunFile | None, Entrant | None]:
    """Those to compare, the reference, the first post-training run, and the last model that was
    trained against a reference."""
    names = choose_names(given.models, bool(given.reference), stages, warnings)
    first = next((r for r in map(read_run, names.values()) if r and not r.is_base_model), None)
    entrants = [enter(label, name, given, first) for label, name in names.items()]
    if given.teacher:
        entrants = with_teacher(entrants, given.teacher, given.teacher_system, given.system)
    aligned = next((e for e in reversed(entrants) if e.run and e.run.has_reference), None)
    wanted = choose_reference(given.reference, entrants, aligned, warnings)
    among = (entrant for entrant in entrants if full_name(entrant.name) == full_name(wanted))
    reference = next(among, None) or enter(Path(wanted).name, wanted, given, first)
    return entrants, reference, first, aligned


def _check_samples(
    settings: EvaluateSettings,
    file: DataFile,
    questions: list[Record],
    reward: Scorer | None,
    check: Check | None,
) -> None:
    if settings.samples and not questions:
        raise UserError(f"{file.path.name} has no prompts to answer. Leave --samples out.")
    if settings.samples and not check:
        raise no_pass_at_k(f"{reward.name} has no pass mark" if reward else "no reward was named")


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


def _asked_for(given: EvaluateSettings, aligned: RunFile | None) -> list[str]:
    """An aligned run that had no reward learned from a file of pairs, so ranking was its job."""
    reasons = {
        "habit": given.habit != ENDS_WITH_EXAMPLE,
        "preference_accuracy": given.pairs or (aligned and not aligned.settings.get("reward")),
    }
    return [name for name, reason in reasons.items() if reason]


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
