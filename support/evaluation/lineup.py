"""Decides what an evaluation compares: which models, against which reference, on which rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveInt

from support.console import count, say, warn
from support.errors import UserError
from support.evaluation.multiple_choice import Question, read_questions
from support.evaluation.parents import reference_of, usual_models, with_true_parents
from support.evaluation.scoring import Scorer, load_reward
from support.evaluation.text_metrics import ENDS_WITH_EXAMPLE
from support.lm.hub import full_name
from support.lm.models import load_config, refuse_reward_model
from support.lm.templates import Template, default_template
from support.lm.tokenizer import read_tokenizer
from support.rows.pair_files import require_pairs
from support.rows.reading import PROJECT, DataFile, read_data_file
from support.rows.records import DEMO_PROMPTS, Prompt, Record, ask, with_system
from support.rows.sources import full_path
from support.run.checkpoint import open_checkpoint
from support.run.data import check_characters
from support.run.inheriting import for_another_file, inherit
from support.run.run_file import RunFile, read_run
from support.settings import DataSettings, MachineSettings, OutputSettings, RewardName

GENERAL_TEXT = PROJECT / "support" / "data" / "general_text.jsonl"
_SAVED_PAIRS = "held_out_pairs.jsonl"


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(OutputSettings, DataSettings, MachineSettings):
    val_fraction: ClassVar[None] = None  # type: ignore[misc]
    val_data: ClassVar[None] = None  # type: ignore[misc]

    models: list[str] = field(default_factory=list)
    """Folders or Hugging Face names, each compared with the one before it. By default the base
    model, checkpoints/sft, and checkpoints/dpo if it was trained from that."""
    pairs: Path | None = None
    """Preference pairs to rank. By default the pairs that the DPO run held out."""
    reference: str | None = None
    """The model that KL and rewards are measured from. By default the one DPO started from, else
    the first."""
    output_dir: Path = Path("reports")
    """Where the report goes."""
    max_rows: PositiveInt = 200
    """Most rows, and most pairs, to score."""
    max_new_tokens: PositiveInt = 64
    """A reply that has not ended after this many tokens does not count as stopping."""
    reward: RewardName | None = None
    """A name in rewards.py, FILE.py:FUNCTION, or a reward model's folder. By default the one that
    DPO or GRPO used if it is in rewards.py, else no-repeats."""
    habit: str = ENDS_WITH_EXAMPLE
    """A regular expression to count in greedy replies. By default a closing 'For example, ...'."""
    multiple_choice: bool = False
    """Also test what each model knows, on 100 shipped questions about programming."""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            re.compile(self.habit)
        except re.error as error:
            raise UserError(f"--habit is no regular expression ({error}). Correct it.") from None


@dataclass
class Entrant:
    label: str
    name: str
    run: RunFile | None
    template: Template
    max_length: int

    def reads_like(self, other: "Entrant") -> bool:
        """Whether the two would be given the very same ids."""
        ours, theirs = (
            (e.template.tokenizer.fingerprint, e.template.name, e.template.end_ids, e.max_length)
            for e in (self, other)
        )
        return ours == theirs


@dataclass
class Lineup:
    entrants: list[Entrant]
    reference: Entrant
    data: Path
    rows: list[Record]
    pairs: list[Record]
    general_text: list[Record]
    warnings: list[str]
    trained_on: list[Record] = field(default_factory=list)  # by the first post-training run
    reward: Scorer | None = None
    system: str | None = None
    multiple_choice: list[Question] = field(default_factory=list)
    files: Sequence[Path] = ()  # that the rows were read from

    @property
    def questions(self) -> list[Record]:
        """The rows that have a prompt to answer."""
        return [row for row in self.rows if row.kind == "reply"]

    @property
    def demo_prompts(self) -> list[Prompt]:
        return [with_system(ask(prompt), self.system) for prompt in DEMO_PROMPTS]


def choose_lineup(
    settings: EvaluateSettings,
    rewards: Mapping[str, Callable[[str, str, str], float]] | None = None,
) -> Lineup:
    """`rewards` are the shipped ones, by name."""
    warnings: list[str] = []
    reward = load_reward(settings.reward, rewards or {}, settings) if settings.reward else None
    models = settings.models if settings.reference else with_true_parents(settings.models)
    names = _label(models) if models else usual_models(warnings)
    for name in settings.models:
        refuse_reward_model(name, load_config(name))
    runs = {name: read_run(name) for name in names.values()}
    trained = {name: run for name, run in runs.items() if run}
    first_run = next((run for run in trained.values() if not run.is_base_model), None)
    last_aligned = next((name for name in reversed(trained) if trained[name].has_reference), None)

    given, settings = settings, inherit(settings, first_run)
    val_data = first_run.settings.get("val_data") if first_run and not given.data else None
    reading = for_another_file(settings, first_run, val_data) if val_data else settings
    file = read_data_file(val_data or settings.data, reading, needs_reply=False)
    file.describe()
    rows = _unseen_rows(file, list(trained.values()), settings.max_rows, warnings)

    for name, run in trained.items():
        if given.system is None and run.settings.get("system") not in (None, settings.system):
            warnings.append(f"{name} was trained with another --system than is used here. Pass it.")

    pairs = [row for row in rows if row.rejected is not None]
    saved_pairs = last_aligned and trained[last_aligned].rows_file(last_aligned, _SAVED_PAIRS)
    if settings.pairs:
        prompt_column = settings.prompt_column if settings.chosen_column else None
        reading = replace(settings, prompt_column=prompt_column, response_column=None)
        pairs = _read_pairs(read_data_file(settings.pairs, reading), trained, settings, warnings)
    elif saved_pairs and saved_pairs.is_file() and saved_pairs.stat().st_size and not pairs:
        pairs = _read_pairs(read_data_file(saved_pairs), trained, settings, warnings)
    elif saved_pairs and saved_pairs.name != _SAVED_PAIRS and not (pairs or saved_pairs.exists()):
        warnings.append(f"{saved_pairs.name} is not beside its model. Pass it as --pairs.")

    def enter(label: str, name: str) -> Entrant:
        # An untrained model gets the others' template, unless that needs tokens which it lacks.
        run, template = read_run(name), given.template
        if not template and (not run or run.is_base_model):
            shared = first_run.template if first_run else None
            is_plain = shared in ("instruction", "none")
            template = shared if is_plain else default_template(read_tokenizer(name))
        opened = open_checkpoint(name, template)
        check_characters(file.path, rows, opened.template.tokenizer)
        max_length = min(settings.max_length or opened.context, opened.context)
        return Entrant(label, name, run, opened.template, max_length)

    entrants = [enter(label, name) for label, name in names.items()]
    wanted = settings.reference or entrants[0].name
    if last_aligned and not settings.reference:
        wanted = reference_of(last_aligned, trained[last_aligned], list(names.values()), warnings)
    among = (entrant for entrant in entrants if full_name(entrant.name) == full_name(wanted))
    reference = next(among, None) or enter(Path(wanted).name, wanted)

    if len({entrant.template.tokenizer.fingerprint for entrant in entrants}) > 1:
        warnings.append(
            "the models have different tokenizers, so their perplexities and lengths, which are "
            "per token, cannot be compared."
        )
    if unlike := [entrant.label for entrant in entrants if not entrant.reads_like(reference)]:
        warnings.append(
            f"there is no KL or preference accuracy for {', '.join(unlike)}: the reference, "
            f"{reference.label}, has another tokenizer, template or length limit."
        )
    if rewards and not reward:
        used = trained[last_aligned].settings.get("reward") if last_aligned else None
        # run.json may name a file, but only the command may have one run.
        reward = load_reward(used if used in list(rewards) else None, rewards)
        if used and used != reward.name:
            warnings.append(
                f"{last_aligned} was trained for the reward {used}, but {reward.name} is scored "
                "here. Pass yours as --reward."
            )
    if reward:
        reward.check_answers([row for row in rows if row.kind == "reply"])
    trained_on = _training_rows(first_run, file, warnings) if first_run else []
    say(f"Comparing {', '.join(names)}: {count(len(rows), 'row')}, {count(len(pairs), 'pair')}.")
    for warning in warnings:
        warn(warning)
    general_text = read_data_file(GENERAL_TEXT).records
    return Lineup(
        entrants,
        reference,
        file.path,
        rows,
        pairs,
        general_text,
        warnings,
        trained_on,
        reward,
        settings.system,
        read_questions(settings.system) if settings.multiple_choice else [],
        files=[*file.files, *settings.data],
    )


def _training_rows(run: RunFile, scored: DataFile, warnings: list[str]) -> list[Record]:
    file = scored
    if file.fingerprint != run.data_fingerprint:
        try:
            settings = inherit(DataSettings(), run)
            file = read_data_file(settings.data, settings, needs_reply=False)
        except (UserError, OSError):
            warnings.append("the training file does not open, so copying from it is not scored.")
            return []
    keys = set(run.trained_on)
    return [row for row in file.records if row.kind == "reply" and row.reply and row.key in keys]


def _label(models: list[str]) -> dict[str, str]:
    """A short name for each, and a number for one that stands twice."""
    short = [Path(name).name or name for name in models]
    longer = [Path(*Path(name).parts[-2:]).as_posix() for name in models]
    labels = short if len(set(short)) == len(set(models)) else longer
    return {
        f"{label} ({index + 1})" if labels.count(label) > 1 else label: name
        for index, (label, name) in enumerate(zip(labels, models, strict=True))
    }


def _read_pairs(
    file: DataFile, runs: dict[str, RunFile], settings: EvaluateSettings, warnings: list[str]
) -> list[Record]:
    file.describe()
    require_pairs(file.records)
    return _unseen_rows(file, list(runs.values()), settings.max_rows, warnings)


def _unseen_rows(
    file: DataFile, runs: list[RunFile], limit: int, warnings: list[str]
) -> list[Record]:
    """Of a training file, the rows that were held out. Of any other file, every row."""
    seen = {key for run in runs for key in run.trained_on}
    rows = file.records
    if own := [
        run
        for run in runs
        if file.fingerprint == run.data_fingerprint
        or str(full_path(file.path)) in run.settings["data"]
    ]:
        unseen = [row for row in rows if row.key not in seen]
        held_out = {key for run in own for key in run.held_out}
        rows = [row for row in unseen if row.key in held_out] or unseen or rows
    if any(run.is_base_model and not run.trained_on for run in own):
        warnings.append(f"a model was pretrained on {file.path.name}, so the metrics flatter it.")
    if len(rows) > limit:
        say(f"Scoring {limit:,} of those {len(rows):,} rows. See --max-rows.")
        rows = sorted(rows, key=lambda row: row.key[::-1])[:limit]  # a fixed, fair draw
    if known := sum(row.key in seen for row in rows):
        warnings.append(
            f"{known:,} of the {count(len(rows), 'row')} from {file.path.name} were trained on, "
            "so the metrics flatter the trained models."
        )
    return rows
