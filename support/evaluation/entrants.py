"""The models that an evaluation compares, each in its own form and beside its true parent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from support.checkpoint.opening import (
    find_base,
    find_parent,
    has_model,
    is_parent,
    is_stale,
    open_checkpoint,
)
from support.checkpoint.run_file import RunFile, read_run, shown_path
from support.commands import SCRIPTS, script
from support.console import say
from support.data.inheriting import own_template
from support.errors import UserError
from support.evaluation.settings import EvaluateSettings
from support.lm.constraints import Constraint
from support.lm.hub import full_name
from support.lm.models import load_config, refuse_reward_model
from support.lm.templates import Template, default_template
from support.lm.tokenizer import read_tokenizer
from support.rows.records import Record, with_system
from support.settings import DataSettings, TemplateName


@dataclass
class Entrant:
    label: str
    name: str
    run: RunFile | None
    template: Template
    max_length: int
    context: int
    reply_limit: int | None  # that its training data called for
    completions: TemplateName | None  # the template that it takes prompt/completion rows in
    own_system: str | None  # its system prompt, unless the rows are read with one for all models
    is_bare: bool = False  # the rows have completions in a template, and it takes them without
    constraint: Constraint | None = None  # on its greedy replies

    def in_own_form(self, row: Record) -> Record:
        whole = row.whole_prompt or row.prompt
        if self.is_bare and row.bare_prompt:
            row = replace(row, prompt=row.bare_prompt, reply=row.bare_reply, whole_prompt=whole)
        if self.own_system and row.kind == "reply":
            row = replace(row, prompt=with_system(row.prompt, self.own_system), whole_prompt=whole)
        return row

    def reads_like(self, other: "Entrant") -> bool:
        """Whether the two would be given the very same ids for one prompt."""
        ours, theirs = (
            (t.tokenizer.fingerprint, t.name, t.end_ids, each.max_length, each.is_bare)
            for each, t in ((self, self.template), (other, other.template))
        )
        return ours == theirs


def choose_entrants(
    given: EvaluateSettings, stages: Sequence[Path], warnings: list[str]
) -> tuple[list[Entrant], Entrant, RunFile | None, Entrant | None]:
    """Those to compare, the reference, the first post-training run, and the last model that was
    trained against a reference."""
    names = _named_models(given) if given.models else _usual_models(stages, warnings)
    first = next((r for r in map(read_run, names.values()) if r and not r.is_base_model), None)
    entrants = [_enter(label, name, given, first) for label, name in names.items()]
    if given.teacher:
        entrants = _with_teacher(entrants, given.teacher, given.teacher_system, given.system)

    aligned = next((e for e in reversed(entrants) if e.run and e.run.has_reference), None)
    wanted = given.reference or _usual_reference(entrants, aligned, warnings)
    among = (entrant for entrant in entrants if full_name(entrant.name) == full_name(wanted))
    reference = next(among, None) or _enter(Path(wanted).name, wanted, given, first)
    return entrants, reference, first, aligned


def _named_models(given: EvaluateSettings) -> dict[str, str]:
    """By label."""
    for name in given.models:
        refuse_reward_model(name, load_config(name))
    models = given.models if given.reference else _with_true_parents(given.models)
    short = [Path(name).name or name for name in models]
    longer = [Path(*Path(name).parts[-2:]).as_posix() for name in models]
    labels = short if len(set(short)) == len(set(models)) else longer
    return {
        f"{label} ({index + 1})" if labels.count(label) > 1 else label: name
        for index, (label, name) in enumerate(zip(labels, models, strict=True))
    }


def _usual_models(stages: Sequence[Path], warnings: list[str]) -> dict[str, str]:
    """The first stage, its base, and the later stages that were trained from it."""
    first, *later = stages
    if not (run := read_run(first)):
        raise UserError(f"{first} has no run.json to name its base model. Pass --models.")
    base = find_base(run)
    names = ({"base": base} if base else {}) | {first.name.upper(): str(first)}
    if not base:
        warnings.append(f"the base model is left out: {shown_path(run.base)} is gone or changed.")
    for folder in later:
        label, maker = folder.name.upper(), script(SCRIPTS[folder.name][0])
        if not has_model(folder):
            warnings.append(
                f"{label} has not been run, so only {' and '.join(names)} are compared. "
                f"See {maker}."
            )
        elif is_stale(folder, first):
            warnings.append(
                f"{folder} is left out, since it was not trained from today's {first}. "
                f"Run {maker} again."
            )
        else:
            names[label] = str(folder)
    return names


def _with_true_parents(models: list[str]) -> list[str]:
    """Where a model follows one that has only taken its parent's place, the parent goes between."""
    names = models[:1]
    for name in models[1:]:
        run, before = read_run(name), names[-1]
        if run and full_name(before) == run.parent and not is_parent(before, run):
            if not (parent := find_parent(run)):
                raise UserError(
                    f"{name} started from an earlier {before}, which is gone. Train it again. To "
                    f"compare the two as unrelated models, pass --reference {before}."
                )
            say(f"{name} started from an earlier {before}, so it is compared with {parent}.")
            names.append(parent)
        names.append(name)
    return names


def _enter(label: str, name: str, given: DataSettings, first: RunFile | None) -> Entrant:
    """An untrained model follows the `first` trained one, unless it lacks the tokens for that."""
    run, template = read_run(name), given.template
    own = run if run and not run.is_base_model else None
    if not (template or own):
        shared = first.template if first else None
        is_plain = shared in ("instruction", "none")
        template = shared if is_plain else default_template(read_tokenizer(name))
    opened = open_checkpoint(name, template, system=given.system)
    limit = given.max_length or (first and first.settings.get("max_length")) or opened.context
    system = (model.settings.get("system") if (model := own or first) else None) or None
    return Entrant(
        *(label, name, run, opened.template),
        max_length=min(limit, opened.context),
        context=opened.context,
        reply_limit=opened.limit_with(given),
        completions=given.template or own_template(own or first, name),
        own_system=system if given.system is None else None,
    )


def _with_teacher(
    entrants: list[Entrant], name: str, system: str | None, shared_system: str | None
) -> list[Entrant]:
    """It goes before the last model, its student, and is asked as it was for that one's rows."""
    refuse_reward_model(name, load_config(name))
    if shared_system is not None:
        entrants = [replace(each, own_system=shared_system or None) for each in entrants]
    label = "the teacher" if any(each.label == "teacher" for each in entrants) else "teacher"
    teacher, student = _enter(label, name, DataSettings(), None), entrants[-1]
    if system is not None or not teacher.run:
        teacher.own_system = student.own_system if system is None else system or None
    return [*entrants[:-1], teacher, student]


def _usual_reference(entrants: list[Entrant], aligned: Entrant | None, warnings: list[str]) -> str:
    """The model that `aligned` started from, even if its folder has moved since."""
    names = [entrant.name for entrant in entrants]
    if aligned and aligned.run:
        if parent := find_parent(aligned.run, names):
            return parent
        gone = Path(aligned.run.parent).name
        warnings.append(
            f"the {gone} that {aligned.name} started from is gone. The first model stands in."
        )
    return names[0]


def compared_with(entrant: Entrant, earlier: list[Entrant]) -> Entrant:
    """The earlier model that it started from. If that is not there, the last."""
    if not entrant.run or len(earlier) == 1:  # to test for a parent is to read all of its weights
        return earlier[-1]
    return next((e for e in reversed(earlier) if is_parent(e.name, entrant.run)), earlier[-1])


def what_cannot_be_compared(entrants: list[Entrant], reference: Entrant) -> list[str]:
    warnings = []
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
    return warnings
