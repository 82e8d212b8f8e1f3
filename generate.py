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
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from rollouts import roll_out
from support.answers import Answer, check_answers_path, write_answers
from support.checkpoint.opening import latest_checkpoint, open_checkpoint
from support.checkpoint.recipe import fingerprint
from support.checkpoint.run_file import read_run
from support.cli import from_keywords, run_script
from support.console import count, counting, say, say_aside, warn
from support.data.inheriting import inherit
from support.data.lengths import newest_turns, reply_limit
from support.errors import UserError
from support.lm.constraints import ConstraintSettings, read_schema
from support.lm.devices import set_up_machine
from support.lm.hub import weights_fingerprint
from support.lm.models import load_model
from support.lm.tool_turns import as_short_text
from support.reward.answers import labels_miss
from support.reward.tools import load_tools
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
    ToolSettings,
    flag,
)
from utils import Sampling, confidence, stream_tokens

_STAGES = SFT_DIR, DPO_DIR, PRETRAIN_DIR  # of which one is the default model
_ROWS_AT_A_TIME = 64  # a file's answers are written after each such batch


@dataclass(frozen=True, kw_only=True)
class _ReplySettings(ConstraintSettings, ToolSettings, Sampling, MachineSettings):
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


class Speaker:
    """A checkpoint, loaded with all that decides its replies."""

    def __init__(self, settings: _ReplySettings, quiet: bool, rows: Sequence[Record] = ()) -> None:
        """Its replies get room for the answers of `rows`."""
        self.machine = set_up_machine(settings)
        name = settings.model or latest_checkpoint(*_STAGES)
        opened = open_checkpoint(name, settings.template, system=settings.system)
        self.template, self.system, self.context = opened.template, opened.system, opened.context
        self.remembers = self.template.name != "none" and opened.multi_turn  # a chat's turns
        schema = read_schema(settings.schema)
        self.constraint = settings.constraint(self.template, opened.run, schema)
        self.tools = load_tools(settings)
        if self.tools:
            self.tools.check(self.template)
        self.model = load_model(name, self.template, self.machine, quiet)
        if self.constraint and (labels := self.constraint.labels) and not quiet:
            say(f"It chooses among its {len(labels):,} labels. See --unconstrained.")
        limits = opened.limit_with(settings), reply_limit(rows, self.template, bool(self.tools))
        self.limit = settings.max_new_tokens or max(filter(None, limits), default=USUAL_REPLY)
        self.settings = replace(settings, max_new_tokens=self.limit)

    def prompt(self, question: Prompt, earlier: tuple[Turn, ...] = ()) -> Prompt:
        if isinstance(question, str):
            text = as_text(question, "prompt")
            question = text if self.template.name == "none" else earlier + ask(text)
        return with_system(question, self.system)

    def fit(self, prompt: Prompt) -> tuple[Prompt, int]:
        """The prompt as the model gets it, and how many turns it has lost. Old turns make way for
        the reply, up to half of the context. The system prompt and the last question stay."""
        whole = self.tools.opening(prompt) if self.tools else prompt
        room = self.context - min(self.limit, self.context // 2)
        kept = newest_turns(whole, self.template, room)
        return kept, len(whole) - len(kept)

    def refusal(self, prompt: Prompt, name: str) -> str:
        """Nothing, if there is room for a reply. A prompt that lost its start would be another."""
        if (length := len(self.template.encode_prompt(prompt))) < self.context:
            return ""
        return (
            f"{name} comes to {length:,} tokens, and the model reads {self.context:,} with its "
            "reply. Shorten it, or choose a --model with a longer context."
        )


# One reply at a time


def next_tokens(speaker: Speaker, prompt_ids: list[int]) -> Iterator[int]:
    """A reply ends where the context does. Plain text goes on from its own last part."""
    template, constraint = speaker.template, speaker.constraint
    new: list[int] = []
    while (left := speaker.limit - len(new)) and not template.has_stopped(new):
        rest = replace(speaker.settings, max_new_tokens=left)
        for _, token in stream_tokens(
            speaker.model, [prompt_ids + new], template.stop_ids, rest, constraint=constraint
        ):
            new.append(token)
            yield token
        if template.name != "none" or constraint:
            break


def stream_reply(speaker: Speaker, prompt: Prompt) -> str:
    """Print a reply as it is written, and return it."""
    template, shown = speaker.template, ""
    reply: list[int] = []
    with speaker.machine.autocast():
        for token in next_tokens(speaker, template.encode_prompt(prompt)):
            reply.append(token)
            text = template.decode_reply(reply, prompt).rstrip("\ufffd")  # half a character waits
            say(text[len(shown) :], end="")
            shown = text
    text = template.decode_reply(reply, prompt)
    say(text[len(shown) :])
    if not template.has_stopped(reply):
        warn(f"the reply was cut off after {len(reply)} tokens. See --max-new-tokens.")
    return text


def _reply(speaker: Speaker, prompt: Prompt) -> str:
    if not (tools := speaker.tools):
        return stream_reply(speaker, prompt)
    model, template = speaker.model, speaker.template
    with speaker.machine.autocast():
        [episode] = roll_out(model, template, [prompt], speaker.settings, tools=tools)
    for turn in episode.turns:
        say_aside(as_short_text(turn))
    say(episode.reply)
    if not episode.stops:
        warn("the model did not come to a reply. See --max-new-tokens and --max-turns.")
    return episode.reply


def _chat(speaker: Speaker) -> None:
    alone = "" if speaker.remembers else " Each is answered alone, without the earlier turns."
    say(f"Type a prompt.{alone} An empty line quits.")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a bad byte then costs only its line
    history: tuple[Turn, ...] = ()
    while (text := read_line()).strip():
        if any("\ud800" <= character <= "\udfff" for character in text):
            warn(f"that line has a byte that is not {sys.stdin.encoding} text. Type it again.")
            continue
        prompt, forgotten = speaker.fit(speaker.prompt(text, history))
        if refusal := speaker.refusal(prompt, "that prompt"):
            warn(refusal)
            continue
        if forgotten:
            _warn_of_context(speaker, f"it forgets the oldest {forgotten} turns")
        reply = _reply(speaker, prompt)
        if speaker.remembers:
            history = (*history[forgotten:], *ask(text), Turn("assistant", reply))


def _warn_of_context(speaker: Speaker, outcome: str) -> None:
    warn(f"the model reads {speaker.context} tokens at most, so {outcome}.")


def read_line() -> str:
    with suppress(EOFError):
        return input("\n> ")
    return ""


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
    speaker = Speaker(settings, quiet=True)
    fitted = _fit_all(speaker, list(map(speaker.prompt, questions)))
    for index, prompt in enumerate(fitted):
        if refusal := speaker.refusal(prompt, f"prompts[{index}]"):
            raise UserError(refusal)
    return [each.reply or "" for batch in _in_batches(speaker, fitted) for each in batch]


def _fit_all(speaker: Speaker, prompts: Sequence[Prompt]) -> list[Prompt]:
    fitted = list(map(speaker.fit, prompts))
    if shortened := sum(lost > 0 for _, lost in fitted):
        _warn_of_context(speaker, f"{count(shortened, 'prompt')} lost the oldest turns")
    return [prompt for prompt, _ in fitted]


def _in_batches(speaker: Speaker, prompts: list[Prompt], first: int = 0) -> Iterator[list[Answer]]:
    """The replies to the prompts from `first` on, in their order. One that is too long has none."""
    model, template, settings = speaker.model, speaker.template, speaker.settings
    fits = [len(template.encode_prompt(prompt)) < speaker.context for prompt in prompts]
    cut_off = 0
    with counting("Answering", len(prompts) - first) as advance:
        for start in range(first, len(prompts), _ROWS_AT_A_TIME):
            rows = range(start, min(start + _ROWS_AT_A_TIME, len(prompts)))
            fitting = [row for row in rows if fits[row]]
            batch, seed = [prompts[row] for row in fitting], settings.seed + start
            log_probs: list[list[float]] = [[] for _ in batch]
            options: dict[str, Any] = {"constraint": speaker.constraint, "log_probs": log_probs}
            with speaker.machine.autocast():
                played = roll_out(model, template, batch, settings, seed, speaker.tools, **options)
            advance(len(rows))
            cut_off += sum(not each.stops for each in played)
            found = {
                row: Answer(each.stops, confidence(each.own(own), each.stops), each.reply)
                for row, each, own in zip(fitting, played, log_probs, strict=True)
            }
            yield [found.get(row, Answer()) for row in rows]
    if cut_off:
        warn(f"the reply was cut off for {count(cut_off, 'prompt')}. See --max-new-tokens.")
    if too_long := fits.count(False):
        warn(
            f"the reply is null for {count(too_long, 'prompt')} that cannot fit the model's "
            f"{speaker.context:,} tokens (first: line {fits.index(False) + 1:,} of the answers)."
        )


def _with_answers(reading: DataSettings) -> list[Record]:
    """The rows, for their answers. One that does not read may still be answered."""
    with suppress(UserError):
        return read_data_file(reading.data, replace(reading, skip_bad_rows=True), False).records
    return []


def _answer_file(settings: GenerateSettings) -> None:
    name = settings.model or latest_checkpoint(*_STAGES)
    output = settings.output or Path("answers.jsonl")
    shared = vars(settings).keys() & vars(DataSettings()).keys()
    given = DataSettings(**{key: getattr(settings, key) for key in shared})
    reading = inherit(given, read_run(name), name)
    check_answers_path(output, settings.overwrite, [*reading.data, settings.schema], name)
    rows, prompts = zip(*read_prompts(reading.data, reading), strict=True)
    answered = _with_answers(reading)
    speaker = Speaker(replace(settings, model=name), quiet=False, rows=answered)
    for note in labels_miss(speaker.constraint, answered, "the model"):
        warn(note)
    grammar = speaker.constraint and speaker.constraint.grammar
    deciding = replace(settings, max_new_tokens=speaker.limit, overwrite=False)
    code = speaker.tools and speaker.tools.fingerprint
    job = fingerprint(repr((rows, prompts, deciding, grammar, code, weights_fingerprint(name))))
    batches_from = partial(_in_batches, speaker, _fit_all(speaker, prompts))
    write_answers(output, rows, batches_from, job[:8], settings.overwrite)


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
        speaker = Speaker(settings, quiet=True)
        prompt, _ = speaker.fit(speaker.prompt(settings.prompt))
        if refusal := speaker.refusal(prompt, "The prompt"):
            raise UserError(refusal)
        _reply(speaker, prompt)
    else:
        _chat(Speaker(settings, quiet=False))


if __name__ == "__main__":
    run_script(main, GenerateSettings, __doc__)
