"""A teacher: the form in which it is asked, and the replies that it has given.

Every reply is added to a cache as it arrives. That lies beside the output folder, and is named
after the teacher, so no run in the same place asks a question twice.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from support.checkpoint.opening import Checkpoint, open_checkpoint
from support.checkpoint.recipe import fingerprint
from support.checkpoint.run_file import RunFile
from support.console import count, say
from support.errors import UserError
from support.lm.constraints import Constraint, ConstraintSettings
from support.lm.hub import weights_fingerprint
from support.lm.models import load_config, refuse_reward_model
from support.lm.templates import Template
from support.outputs import beside
from support.rows.records import Prompt, Record, Turn, ask, with_system
from support.teaching.server import Keep, ask_server, check_server


@dataclass(frozen=True)
class Teacher:
    name: str
    url: str | None
    checkpoint: Checkpoint | None  # None behind a server
    system: str | None  # in place of the student's

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([self.url, self.name] if self.url else weights_fingerprint(self.name))

    @property
    def run(self) -> RunFile | None:
        return self.checkpoint.run if self.checkpoint else None

    @property
    def template(self) -> Template:
        assert self.checkpoint
        return self.checkpoint.template

    @property
    def constraint(self) -> Constraint | None:
        return ConstraintSettings().constraint(self.template, self.run, schema=None)

    def prompt(self, record: Record) -> Prompt:
        """Its system prompt goes before any that the row has of its own."""
        prompt = record.prompt
        if isinstance(prompt, str):
            if self.checkpoint and self.template.name == "none":
                return with_system(prompt, self.system)
            prompt = ask(prompt)
        turns = [turn for turn in prompt if not (turn.role == "system" and turn.muted)]
        if self.system and turns[0].role == "system":
            return (Turn("system", f"{self.system}\n\n{turns[0].text}"), *turns[1:])
        return with_system(tuple(turns), self.system)

    def reading(self, record: Record, reply: list[int]) -> tuple[list[int], list[int]]:
        """Its own prompt's ids, and a student's reply without any token that it lacks."""
        tokenizer = self.template.tokenizer
        known = [token if token < tokenizer.n_vocab else tokenizer.eot_token for token in reply]
        return self.template.encode_prompt(self.prompt(record)), known


# Writes greedy replies with a model on this machine: (teacher, prompts, room, keep)
Write = Callable[[Teacher, list[Prompt], int, Keep], None]


def open_teacher(settings: Any, students_system: str | None) -> Teacher:
    name, url, system = settings.teacher, settings.teacher_url, settings.teacher_system
    if url:
        check_server(url)
        return Teacher(name, url, None, students_system if system is None else system)
    refuse_reward_model(name, load_config(name))
    opened = open_checkpoint(name, system=system)
    if not ((opened.run and not opened.run.is_base_model) or opened.template.name == "model"):
        raise UserError(
            f"The teacher {name} has not learned to answer and stop. Train it with sft_train.py "
            "first, or choose a chat model."
        )
    return Teacher(name, None, opened, opened.system if opened.run or system else students_system)


def without_room(teacher: Teacher, rows: list[Record], room: int) -> set[int]:
    """The ids of the rows that leave it less room than that."""
    if not teacher.checkpoint:
        return set()
    most = teacher.checkpoint.context - room
    return {id(r) for r in rows if len(teacher.template.encode_prompt(teacher.prompt(r))) > most}


def ask_once(
    teacher: Teacher, rows: list[Record], room: int, output_dir: Path, write: Write
) -> tuple[list[tuple[str, bool] | None], float]:
    """Each row's reply and whether it ended, or None if it was refused. And their seconds."""
    path = beside(output_dir, "").with_name(f"teacher-{teacher.fingerprint[:8]}.cache")
    path.parent.mkdir(parents=True, exist_ok=True)
    prompts, too_long = list(map(teacher.prompt, rows)), without_room(teacher, rows, 1)
    keys = [fingerprint(prompt) for prompt in prompts]
    with FileLock(path.with_suffix(".lock")), path.open("ab+") as file:  # one process asks
        file.seek(0)
        known = {}
        for line in file:
            with suppress(ValueError, TypeError):  # a kill may have left half a line
                key, text, stops, its_room, seconds = json.loads(line)
                if stops or its_room >= room:
                    known[key] = text, stops, seconds
        asking = zip(keys, prompts, rows, strict=True)
        new = {k: prompt for k, prompt, row in asking if k not in known and id(row) not in too_long}
        new_keys, lock, clock = list(new), threading.Lock(), time.perf_counter()

        def keep(place: int, text: str, stops: bool) -> None:
            nonlocal clock
            with lock:
                earlier, clock = clock, time.perf_counter()
                key, seconds = new_keys[place], round(clock - earlier, 3)
                known[key] = text, stops, seconds
                file.write(f"\n{json.dumps([key, text, stops, room, seconds])}".encode())
                file.flush()

        if had := len(known.keys() & keys):
            say(f"The teacher's replies to {count(had, 'question')} are already in {path}.")
        if new and teacher.url:
            say(f"Sending {count(len(new), 'request')} to {teacher.url}.")
            ask_server(teacher.url, teacher.name, list(new.values()), room, keep)
        elif new:
            say(f"Asking the teacher {count(len(new), 'question')}.")
            write(teacher, list(new.values()), room, keep)
    replies = [known[key][:2] if key in known else None for key in keys]
    return replies, sum(known[key][2] for key in known.keys() & keys)
