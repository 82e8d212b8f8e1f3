"""Talk to a checkpoint, in the template and behind the system prompt that it was trained with.

With --prompt it answers once, and with --data every row of a file. With neither, it asks for
prompts until you enter an empty line, and a model that was trained on conversations remembers the
earlier turns. A model that was trained on a closed set of labels chooses among them. With --tools,
it may call the functions of a file, and you see each call and its result.
"""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import PositiveInt

from rollouts import roll_out
from support.answers import Answer, check_answers_path, writing_answers
from support.checkpoint.opening import latest_checkpoint, open_checkpoint
from support.checkpoint.recipe import fingerprint
from support.checkpoint.run_file import read_run
from support.cli import from_keywords, run_script
from support.console import count, counting, say, say_aside, warn
from support.data.inheriting import inherit
from support.data.lengths import newest_turns, reply_limit
from support.errors import UserError
from support.lm.constraints import Constraint, ConstraintSettings, read_schema
from support.lm.decoding import context_length
from support.lm.devices import Machine, set_up_machine
from support.lm.hub import weights_fingerprint
from support.lm.models import Model, load_model
from support.lm.templates import Template
from support.lm.tool_turns import as_short_text
from support.reward.answers import labels_miss
from support.reward.tools import Tools, load_tools
from support.rows.fields import as_text
from support.rows.reading import read_data_file, read_prompts
from support.rows.records import Prompt, Record, Turn, ask, with_system
from support.rows.turns import as_turns
from support.settings import (
    DPO_DIR,
    PRETRAIN_DIR,
    SFT_DIR,
    USUAL_REPLY,
    DataSettings,
    MachineSettings,
    OutputSettings,
    TemplateName,
    filled_in,
    flag,
)
from utils import Sampling, confidence, stream_tokens

_STAGES = SFT_DIR, DPO_DIR, PRETRAIN_DIR  # of which one is the default model
_ROWS_AT_A_TIME = 64  # a file's answers are written after each such batch


@dataclass(frozen=True, kw_only=True)
class _ReplySettings(ConstraintSettings, Sampling, MachineSettings):
    model: str | None = None
    """A folder or a Hugging Face name. By default checkpoints/dpo if it was trained from today's
    checkpoints/sft, else sft, else pretrain."""
    system: str | None = None
    """A system prompt to put before the first turn, or "" for none. By default as the model was
    trained."""
    template: TemplateName | None = None
    """How turns become text. By default the one that the model was trained with."""
    max_new_tokens: PositiveInt | None = None  # type: ignore[assignment]
    """Cut a reply off after this many tokens. By default the longest answer in the model's training
    data or in --data, with room to spare, else 256."""


_Settings = TypeVar("_Settings", bound=_ReplySettings)


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(OutputSettings, _ReplySettings):
    prompt: str | None = None
    """Answer this and exit."""
    data: tuple[Path, ...] = ()
    """Answer every row of these files. A row needs no reply."""
    ignore_keys: tuple[str, ...] = ()
    """Keys of --data to pass over."""
    prompt_column: tuple[str, ...] = ()
    """The keys or columns of --data that hold the prompt. By default as the model was trained."""
    output: Path | None = None
    """Where the answers to --data go, as JSON Lines. By default answers.jsonl."""


class _Loaded(NamedTuple):
    model: Model
    template: Template
    machine: Machine
    system: str | None
    reply_limit: int | None  # that its training data called for
    remembers: bool  # whether a chat's earlier turns are part of its prompt
    constraint: Constraint | None
    tools: Tools | None

    def with_limit(self, settings: _Settings, rows: Sequence[Record] = ()) -> _Settings:
        needed = reply_limit(rows, self.template, with_calls=bool(self.tools))
        limits = filter(None, (self.reply_limit, needed))
        return filled_in(settings, {"max_new_tokens": max(limits, default=USUAL_REPLY)})

    def prompt(self, question: Prompt, earlier: tuple[Turn, ...] = ()) -> Prompt:
        if isinstance(question, str):
            text = as_text(question, "prompt")
            question = text if self.template.name == "none" else earlier + ask(text)
        prompt = with_system(question, self.system)
        return self.tools.opening(prompt) if self.tools else prompt

    def refusal(self, prompt: Prompt, name: str) -> str:
        """Nothing, if there is room for a reply. A prompt that lost its start would be another."""
        length, context = (
            len(self.template.encode_prompt(prompt)),
            context_length(self.model.config),
        )
        if length < context:
            return ""
        return (
            f"{name} comes to {length:,} tokens, and the model reads {context:,} with its reply. "
            "Shorten it, or choose a --model with a longer context."
        )


def _load(settings: _ReplySettings, quiet: bool) -> _Loaded:
    machine = set_up_machine(settings)
    name = settings.model or latest_checkpoint(*_STAGES)
    opened = open_checkpoint(name, settings.template, system=settings.system)
    constraint = settings.constraint(opened.template, opened.run, read_schema(settings.schema))
    if tools := load_tools(settings):
        tools.check(opened.template)
    model = load_model(opened.name, opened.template, machine, quiet)
    if constraint and constraint.labels and not quiet:
        say(f"It chooses among its {len(constraint.labels):,} labels. See --unconstrained.")
    remembers = opened.template.name != "none" and opened.multi_turn
    limit = opened.limit_with(settings)
    return _Loaded(
        model, opened.template, machine, opened.system, limit, remembers, constraint, tools
    )


# One reply at a time


def next_tokens(
    model: Model,
    template: Template,
    prompt_ids: list[int],
    sampling: Sampling,
    constraint: Constraint | None = None,
) -> Iterator[int]:
    """A reply ends where the context does. Plain text goes on from its own last part."""
    new: list[int] = []
    while (left := sampling.max_new_tokens - len(new)) and not template.has_stopped(new):
        rest = replace(sampling, max_new_tokens=left)
        for _, token in stream_tokens(
            model, [prompt_ids + new], template.stop_ids, rest, constraint=constraint
        ):
            new.append(token)
            yield token
        if template.name != "none" or constraint:
            break


def stream_reply(
    model: Model,
    template: Template,
    prompt: Prompt,
    settings: GenerateSettings,
    machine: Machine,
    constraint: Constraint | None = None,
) -> str:
    """Print a reply as it is written, and return it."""
    prompt_ids = template.encode_prompt(prompt)
    reply: list[int] = []
    shown = ""
    with machine.autocast():
        for token in next_tokens(model, template, prompt_ids, settings, constraint):
            reply.append(token)
            text = template.decode_reply(reply, prompt).rstrip("\ufffd")  # half a character waits
            say(text[len(shown) :], end="")
            shown = text
    text = template.decode_reply(reply, prompt)
    say(text[len(shown) :])
    if not template.has_stopped(reply):
        warn(f"the reply was cut off after {len(reply)} tokens. See --max-new-tokens.")
    return text


def _reply(loaded: _Loaded, prompt: Prompt, settings: GenerateSettings) -> str:
    model, template, machine, *_ = loaded
    if not loaded.tools:
        return stream_reply(model, template, prompt, settings, machine, loaded.constraint)
    with machine.autocast():
        [episode] = roll_out(model, template, [prompt], settings, tools=loaded.tools)
    for turn in episode.turns:
        say_aside(as_short_text(turn))
    say(episode.reply)
    if not episode.stops:
        warn("the model did not come to a reply. See --max-new-tokens and --max-turns.")
    return episode.reply


def _chat(loaded: _Loaded, settings: GenerateSettings) -> None:
    settings = loaded.with_limit(settings)
    alone = "" if loaded.remembers else " Each is answered alone, without the earlier turns."
    say(f"Type a prompt.{alone} An empty line quits.")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a bad byte then costs only its line
    history: tuple[Turn, ...] = ()
    while text := read_line():
        if any("\ud800" <= character <= "\udfff" for character in text):
            warn(f"that line has a byte that is not {sys.stdin.encoding} text. Type it again.")
            continue
        if refusal := loaded.refusal(loaded.prompt(text), "that prompt"):
            warn(refusal)
            continue
        history = _turns_that_fit(loaded, history, text, settings)
        reply = _reply(loaded, loaded.prompt(text, history), settings)
        if loaded.remembers:
            history += (*ask(text), Turn("assistant", reply))


def _turns_that_fit(
    loaded: _Loaded, history: tuple[Turn, ...], text: str, sampling: Sampling
) -> tuple[Turn, ...]:
    """Whole exchanges are forgotten, the oldest first, so that the system prompt stays."""
    context, kept = context_length(loaded.model.config), history
    while kept:
        ids = loaded.template.encode_prompt(loaded.prompt(text, kept))
        if len(ids) <= _prompt_room(sampling, context):
            break
        kept = kept[2:]
    if forgotten := len(history) - len(kept):
        warn(
            f"the model reads {context} tokens at most, so it forgets the oldest {forgotten} turns."
        )
    return kept


def _prompt_room(sampling: Sampling, context: int) -> int:
    """A conversation's old turns make way for the reply, up to half of the context."""
    return context - min(sampling.max_new_tokens, context // 2)


def read_line() -> str:
    try:
        line = input("\n> ")
    except EOFError:
        return ""
    return line if line.strip() else ""


# Many replies at a time


def answer(
    prompts: Sequence[str | list[dict[str, str]]], model: str | Path | None = None, **options: Any
) -> list[str]:
    """Load a run, and reply to each prompt in its template and behind its system prompt.

    A prompt is a text, or a list of messages with a "role" and a "content". The options are the
    flags for sampling and for the device, `system`, `template`, `schema`, `unconstrained` and
    `tools`.
    """
    if isinstance(prompts, str):
        raise UserError("prompts is one text. Put it in a list.")
    settings = from_keywords(_ReplySettings, {"model": model, "options": options})
    questions = [
        (as_turns if isinstance(each, list) else as_text)(each, f"prompts[{index}]")
        for index, each in enumerate(prompts)
    ]
    loaded = _load(settings, quiet=True)
    settings = loaded.with_limit(settings)
    fitted = _without_old_turns(loaded, list(map(loaded.prompt, questions)), settings)
    for index, prompt in enumerate(fitted):
        if refusal := loaded.refusal(prompt, f"prompts[{index}]"):
            raise UserError(refusal)
    return [each.reply or "" for batch in _in_batches(loaded, fitted, settings) for each in batch]


def _without_old_turns(
    loaded: _Loaded, prompts: Sequence[Prompt], sampling: Sampling
) -> list[Prompt]:
    """A conversation that is too long keeps its system prompt and its last question."""
    context = context_length(loaded.model.config)
    room = _prompt_room(sampling, context)
    kept = [newest_turns(prompt, loaded.template, room) for prompt in prompts]
    if shortened := sum(new != old for new, old in zip(kept, prompts, strict=True)):
        lost = f"{count(shortened, 'prompt')} lost the oldest turns"
        warn(f"the model reads {context} tokens at most, so {lost}.")
    return kept


def _in_batches(
    loaded: _Loaded, prompts: Sequence[Prompt], settings: _ReplySettings, first: int = 0
) -> Iterator[list[Answer]]:
    """The replies to the prompts from `first` on, in their order. One that is too long has none."""
    model, template, machine, *_ = loaded
    context, prompt_ids = context_length(model.config), list(map(template.encode_prompt, prompts))
    cut_off = 0
    with counting("Answering", len(prompts) - first) as advance:
        for start in range(first, len(prompts), _ROWS_AT_A_TIME):
            rows = range(start, min(start + _ROWS_AT_A_TIME, len(prompts)))
            fitting = [row for row in rows if len(prompt_ids[row]) < context]
            batch, seed = [prompts[row] for row in fitting], settings.seed + start
            log_probs: list[list[float]] = [[] for _ in batch]
            options: dict[str, Any] = {"constraint": loaded.constraint, "log_probs": log_probs}
            with machine.autocast():
                episodes = roll_out(model, template, batch, settings, seed, loaded.tools, **options)
            advance(len(rows))
            cut_off += sum(not each.stops for each in episodes)
            found = {
                row: Answer(each.stops, confidence(each.own(own), each.stops), each.reply)
                for row, each, own in zip(fitting, episodes, log_probs, strict=True)
            }
            yield [found.get(row, Answer()) for row in rows]
    if cut_off:
        warn(f"the reply was cut off for {count(cut_off, 'prompt')}. See --max-new-tokens.")
    if too_long := [row for row, ids in enumerate(prompt_ids, start=1) if len(ids) >= context]:
        warn(
            f"the reply is null for {count(len(too_long), 'prompt')} that cannot fit the model's "
            f"{context:,} tokens (first: line {too_long[0]:,} of the answers)."
        )


def _with_answers(reading: DataSettings) -> list[Record]:
    """The rows, for their answers. One that does not read may still be answered."""
    with suppress(UserError):
        return read_data_file(reading.data, replace(reading, skip_bad_rows=True), False).records
    return []


def _answer_file(settings: GenerateSettings) -> None:
    name, output = (
        settings.model or latest_checkpoint(*_STAGES),
        settings.output or Path("answers.jsonl"),
    )
    shared = vars(settings).keys() & vars(DataSettings()).keys()
    given = DataSettings(**{key: getattr(settings, key) for key in shared})
    reading = inherit(given, read_run(name), name)
    check_answers_path(output, settings.overwrite, [*reading.data, settings.schema], name)
    rows, prompts = zip(*read_prompts(reading.data, reading), strict=True)
    loaded = _load(replace(settings, model=name), quiet=False)
    answered = _with_answers(reading)
    settings = loaded.with_limit(settings, answered)
    for note in labels_miss(loaded.constraint, answered, "the model"):
        warn(note)
    grammar = loaded.constraint and loaded.constraint.grammar
    deciding = replace(settings, overwrite=False)
    code = loaded.tools and loaded.tools.fingerprint
    job = fingerprint(repr((rows, prompts, deciding, grammar, code, weights_fingerprint(name))))
    with writing_answers(output, rows, job[:8], settings.overwrite) as answers:
        asked = list(map(loaded.tools.opening, prompts)) if loaded.tools else prompts
        fitted = _without_old_turns(loaded, asked, settings)
        for replies in _in_batches(loaded, fitted, settings, first=answers.done):
            answers.add(replies)


def main(settings: GenerateSettings) -> None:
    if settings.prompt is not None and not settings.prompt.strip():
        raise UserError("--prompt is empty. Give it some text, or leave the flag out.")
    if settings.system and not settings.system.strip():  # Windows PowerShell cannot pass ""
        settings = replace(settings, system="")
    if settings.data and settings.prompt:
        raise UserError("--prompt and --data both say what to answer. Pass one.")
    for name in ("output", "prompt_column", "ignore_keys"):
        if getattr(settings, name) and not settings.data:
            raise UserError(f"{flag(name)} is for answering a file. Pass --data FILE.")
    if settings.data:
        _answer_file(settings)
    elif settings.prompt:
        loaded = _load(settings, quiet=True)
        prompt = loaded.prompt(settings.prompt)
        if refusal := loaded.refusal(prompt, "The prompt"):
            raise UserError(refusal)
        _reply(loaded, prompt, loaded.with_limit(settings))
    else:
        _chat(_load(settings, quiet=False), settings)


if __name__ == "__main__":
    run_script(main, GenerateSettings, __doc__)
