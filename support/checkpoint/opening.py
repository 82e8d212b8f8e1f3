"""The one way to open a model: with its run, in the form that it learned, and its parents."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from support.checkpoint.run_file import RunFile, read_run
from support.commands import shell_line, typed_path
from support.console import say_aside
from support.errors import UserError
from support.lm.decoding import context_length
from support.lm.hub import full_name, is_local, weights_fingerprint
from support.lm.models import load_config
from support.lm.templates import Template, default_template, with_default_system
from support.lm.tokenizer import read_tokenizer
from support.outputs import finished_draft, old_numbers, old_place
from support.rows.records import Record, worked_turns
from support.settings import USUAL_EPISODE, USUAL_REPLY, TemplateName


@dataclass(frozen=True)
class Checkpoint:
    """All but the weights, which `load_model(name, template, machine)` reads."""

    name: str
    run: RunFile | None  # None for a model that was not trained here
    template: Template
    system: str | None  # the system prompt that it was trained behind
    context: int  # the most tokens that it reads

    @property
    def known_reply_limit(self) -> int | None:
        """Tokens for the longest answer that it was shown, with room to spare."""
        return self.run.reply_limit if self.run else None

    def limit_with(self, settings: object, rows: Sequence[Record] = ()) -> int | None:
        """The same, under any --tools. A short answer tells nothing of the calls before it."""
        was_trained, tools = self.run and self.run.settings["tools"], vars(settings).get("tools")
        if was_trained and not tools and "tools" in vars(settings):
            flags = shell_line("--tools", typed_path(str(was_trained)))
            say_aside(f"Note: {self.name} was trained with tools. To run them, pass {flags}")
        if tools and not (was_trained or any(worked_turns(row.prompt) for row in rows)):
            return max(self.known_reply_limit or 0, USUAL_EPISODE)
        return self.known_reply_limit

    @property
    def reply_limit(self) -> int:
        """The default of --max-new-tokens."""
        return self.known_reply_limit or USUAL_REPLY

    @property
    def multi_turn(self) -> bool:
        """Whether it was trained on conversations. If its run does not say, its template does."""
        known = self.run.multi_turn if self.run else None
        return self.template.name in ("chatml", "model") if known is None else known


def open_checkpoint(
    name: str | Path,
    template: TemplateName | None = None,
    to_teach: Sequence[Record] = (),
    system: str | None = None,  # in place of its own, or "" for none
) -> Checkpoint:
    """A model that has seen no template gets the one that suits the rows `to_teach`, if any."""
    run, tokenizer = read_run(name), read_tokenizer(name)
    if system == "":  # its own is also written into the chat template that was saved with it
        tokenizer.hf.chat_template = with_default_system(tokenizer.hf.chat_template, system)
    own = run.template if run and not (to_teach and run.template == "none") else None
    used = Template(template or own or default_template(tokenizer, to_teach), tokenizer)
    if system is None and run:
        system = run.settings.get("system")
    return Checkpoint(str(name), run, used, system, context_length(load_config(name)))


# Which model came from which, though folders are moved aside and trained again


def is_parent(name: str | Path, run: RunFile) -> bool:
    """An id stands for a recipe, which another machine may turn into other weights."""
    if not is_local(name):
        return full_name(name) == run.parent
    with suppress(UserError):  # there is no whole model
        own, weights = read_run(name), run.recipe.get("weights")
        if (own.id if own else "") == run.parent_id:
            if weights:
                return weights == weights_fingerprint(name)
            return bool(own) or full_name(name) == run.parent
    return False


def find_parent(run: RunFile, first_among: Iterable[str] = ()) -> str | None:
    """Where the model that a run started from is now. None if it is gone."""
    names = (*first_among, *places_of(run.parent)) if run.parent else ()
    return next((name for name in names if is_parent(name, run)), None)


def places_of(name: str) -> list[str]:
    """Where a model of that name may be, if a later one has taken its place."""
    numbers = old_numbers(Path(name)) if is_local(name) else []
    return [name, *(str(old_place(Path(name), number)) for number in numbers)]


def line_of(run: RunFile | None) -> Iterator[RunFile]:
    """The run and those before it, as far back as they can be found."""
    seen = set()
    while run and run.id not in seen:
        seen.add(run.id)
        yield run
        parent = find_parent(run)
        run = read_run(parent) if parent else None


def find_base(run: RunFile) -> str | None:
    """The model that post-training started from. None if it is gone."""
    first = next((each for each in line_of(run) if each.parent == run.base), None)
    return find_parent(first) if first else run.base


def is_stale(folder: Path, parent: Path) -> bool:
    """Whether it came from another model than the one that is now in `parent`."""
    if not has_model(parent):
        return False
    return not any(is_parent(parent, run) for run in line_of(read_run(folder)))


def has_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or bool(finished_draft(folder))


def latest_checkpoint(first: Path, second: Path, otherwise: Path) -> str:
    """The second stage, if it was trained from the first. It says which, apart from any reply."""
    found, why = list(filter(has_model, (second, first, otherwise))), ""
    if found[:1] == [second] and is_stale(second, first):
        found, why = found[1:], f", since {second} was not trained from it"
    if found:
        say_aside(f"Using {found[0]}{why}. See --model.")
    return str(next(iter(found), first))
