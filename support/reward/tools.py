"""The functions that --tools names. Whatever goes wrong in a call becomes a short result.

They run in a process of their own, which runs this file too. So it imports nothing heavy.
"""

import asyncio
import hashlib
import inspect
import json
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from pydantic import ValidationError, validate_call

from support.commands import typed_path
from support.console import excerpt
from support.errors import UserError, described, first_line
from support.lm.tool_turns import ERROR, Call, calling_turn
from support.reward.worker import Worker
from support.rows.records import Prompt, Record, Turn, reply_turn, up_to_question, worked_turns
from support.settings import ToolSettings

if TYPE_CHECKING:
    from support.lm.templates import Template

MAX_SECONDS, MAX_MEGABYTES = 10, 1000  # for one call
MAX_CHARACTERS = 100_000  # of a result. It must also fit into what is left of its episode.


@dataclass(frozen=True)
class Tools:
    definitions: Turn
    names: Sequence[str]
    max_turns: int
    fingerprint: str
    worker: Worker

    def offered_in(self, prompt: Prompt) -> tuple[Turn, ...]:
        """In place of any other tools, which could not be called."""
        turns = (Turn("user", prompt),) if isinstance(prompt, str) else prompt
        return (self.definitions, *(turn for turn in turns if turn.role != "tools"))

    def opening(self, prompt: Prompt) -> tuple[Turn, ...]:
        """What a rollout starts from."""
        return up_to_question(self.offered_in(prompt))

    def added_to(self, row: Record) -> Record:
        """With the "messages" that a reward may ask for, which are at first the row's own."""
        if row.kind != "reply":
            return row
        prompt = self.offered_in(row.prompt)
        row = replace(row, prompt=prompt, whole_prompt=row.whole_prompt or row.prompt)
        return row.with_messages([*prompt, reply_turn(row.reply or row.answer_text)])

    def run(self, call: Call, template: "Template", room: int) -> Turn:
        """The result, or a message in its place. It may take `room` tokens."""
        name = call["name"] if call and call["name"] in self.names else "unknown"
        if not call:
            text = f"{ERROR}the call cannot be read. Give a name, and arguments as a JSON object."
        elif call["name"] not in self.names:
            text = f'{ERROR}there is no tool "{excerpt(call["name"], 40)}".'
        else:
            text = self.worker(call, seconds=MAX_SECONDS, megabytes=MAX_MEGABYTES)
            if text is None:
                text = f"{ERROR}the call took too much time or memory, or crashed."
        try:
            if len(text) > MAX_CHARACTERS or len(template.tokenizer.encode(text)) > max(room, 64):
                text = f"{ERROR}the result is too long. Ask for less."
        except UserError:
            text = f"{ERROR}the result has a character that this model does not know."
        return Turn("tool", text, details=json.dumps({"name": name}))

    def check(self, template: "Template", rows: Sequence[Record] = ()) -> None:
        """Stops unless a call can be read back, and worked `rows` start as a rollout would."""
        for row in (row for row in rows if worked_turns(row.prompt)):
            start = template.encode_prompt(self.opening(row.prompt))
            if template.encode_prompt(row.prompt)[: len(start)] != start:
                raise UserError(
                    f"{row.place('The data')}: the model's chat template writes this row's first "
                    "call otherwise than it asks for one. Add any reasoning that it expects, or "
                    "use --template chatml."
                )
        call, prompt = {"name": self.names[0], "arguments": {"a": "b c"}}, self.opening("?")
        ids = template.encode_reply(calling_turn("", [call]).as_reply(), prompt)
        if template.read_calls(ids, prompt)[1] != [call]:
            raise UserError(
                "The model's chat template writes tool calls in a form that cannot be read back. "
                "Teach it our short form, by SFT on some transcripts with --template chatml."
            )


def load_tools(settings: Any) -> Tools | None:
    """By the settings `tools` and `max_turns`, in a script that has them."""
    if not (path := getattr(settings, "tools", None)):
        return None
    if not path.is_file() or path.suffix.lower() != ".py":
        raise UserError(f"--tools is {path}, which is no Python file. Check the path.")
    from transformers.utils import get_json_schema

    definitions, rewards = [], (str(name) for name, _ in getattr(settings, "reward", ()))
    hidden = {"main", *(name.rpartition(":")[2] for name in rewards)}
    for name, function in _functions_in(path).items():
        if name in hidden:
            continue
        try:
            schema = get_json_schema(function)
        except Exception as error:  # transformers has kinds of its own for these
            raise UserError(
                f'{path}: "{name}" cannot be a tool ({first_line(error)}). Give it type hints, and '
                "a docstring that lists them under Args:. Or start its name with _ to hide it."
            ) from None
        definitions.append(schema | {"function": schema["function"] | {"name": name}})
    if not (names := [each["function"]["name"] for each in definitions]):
        raise UserError(f"{path} defines no function. Write one for the model to call.")
    turn = Turn("tools", json.dumps(definitions, ensure_ascii=False))
    worker = Worker(_call, _load, path.resolve())
    return Tools(turn, names, settings.max_turns, file_fingerprint(path), worker)


def tool_flags(settings: Any) -> list[object]:
    """For the next command to take the same tools."""
    if not (path := getattr(settings, "tools", None)):
        return []
    turns = ["--max-turns", settings.max_turns] * (settings.max_turns != ToolSettings.max_turns)
    return ["--tools", typed_path(path), *turns]


def file_fingerprint(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def run_file(path: Path) -> dict[str, Any]:
    """The names that a user's file of rewards or tools defines."""
    sys.path.append(str(path.resolve().parent))  # it may import the files beside it
    try:
        return runpy.run_path(str(path), run_name=f"<{path.stem}>")
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} does not run: {described(error)}. Correct it.") from error


def _functions_in(path: Path) -> dict[str, Callable[..., Any]]:
    """Not the functions that it imports, or whose names start with an underscore."""
    found = run_file(path)
    return {
        name: each
        for name, each in found.items()
        if callable(each) and inspect.isfunction(inspect.unwrap(each))
        if each.__module__ == found["__name__"] and not name.startswith("_")
    }


# In the tools' own process

_loaded: dict[str, Callable[..., Any]] = {}


def _load(path: Path) -> None:
    _loaded.update(_functions_in(path))


@cache
def _checked(function: Any) -> Callable[..., Any]:
    """Its arguments are converted to the types of its hints, or refused."""
    plain: Any = wraps(function)(lambda **arguments: function(**arguments))  # even if it is a cache
    plain.__annotations__ = get_type_hints(function, include_extras=True)
    return validate_call(config={"arbitrary_types_allowed": True})(plain)


def _call(call: dict[str, Any]) -> str:
    try:
        value = _checked(_loaded[call["name"]])(**call["arguments"])
        value = asyncio.run(value) if inspect.iscoroutine(value) else value
        value = list(value) if isinstance(value, Iterator) else value
        text = value if type(value) is str else json.dumps(value, ensure_ascii=False, default=str)
    except ValidationError as error:
        fault = error.errors()[0]
        text = f"{ERROR}{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except BaseException as error:  # the user's code may raise anything
        text = ERROR + _without_folders(first_line(error))
    return text[: MAX_CHARACTERS + 1].encode(errors="replace").decode()


def _without_folders(message: str) -> str:
    """Transcripts end up in reports, which hold no path of the user's machine."""
    return re.sub(r"""(?<![^\s'"(])(?:/|[A-Za-z]:\\)[^'"\n]*[/\\]""", "", message)
