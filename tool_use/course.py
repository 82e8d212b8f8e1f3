"""What the two tasks share: their files, and a run of practice.py on them."""

import json
import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import practice
from support.console import say
from support.errors import first_line
from support.lm.tool_turns import ERROR
from support.outputs import check_outputs, writing
from support.settings import Rewards

FOLDER = Path(__file__).resolve().parent
ROWS = {"worked": 48, "validation": 60, "test": 201, "practice": 1200}


@dataclass(frozen=True, kw_only=True)
class CourseSettings(practice.PracticeSettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The model to start from: a Hugging Face name or a folder."""
    reward: Rewards = (f"{FOLDER / 'reward.py'}:says_the_answer",)
    """Gives a right reply 1 and a wrong one 0: a name in rewards.py, or FILE.py:FUNCTION."""

    # An episode is five times as long as an SQL query, so these are shorter than the defaults.
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "sft": {"epochs": 6, "eval_every": 72},
        "control": {"epochs": 6, "keep_best": True},
        "rejection": {"max_steps": 32, "group_size": 4, "check_prompts": 0},
        "grpo": {"max_steps": 32, "batch_size": 16, "group_size": 4, "check_prompts": 0},
    }


class Problem(NamedTuple):
    meaning: Hashable  # equal for two wordings of one question
    kind: str
    question: str
    calls: list[str]  # each is the tool's one argument, and the last gives the answer
    reply: str  # with {} for the answer
    slip: str = ""  # a call that fails, which a worked transcript makes first


def transcript(problem: Problem, tool: Callable[[str], str]) -> list[dict[str, Any]]:
    """With the tool's real results. A slip has weight 0, so only the recovery is learned."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": problem.question}]
    for text in filter(None, (problem.slip, *problem.calls)):
        try:
            result, weight = tool(text), {}
        except Exception as error:
            result, weight = ERROR + first_line(error), {"weight": 0}
        call = {"name": tool.__name__, "arguments": {tool.__code__.co_varnames[0]: text}}
        messages.append({"role": "assistant", "tool_calls": [{"function": call}], **weight})
        messages.append({"role": "tool", "content": result})
    return [*messages, {"role": "assistant", "content": problem.reply.format(result)}]


def as_row(problem: Problem, tool: Callable[[str], str], is_worked: bool) -> dict[str, Any]:
    asked = {"messages": transcript(problem, tool)} if is_worked else {"question": problem.question}
    return {**asked, "answer": tool(problem.calls[-1])}


def write_task(
    folder: Path, draw: Callable[[random.Random, int], Problem | None], tool: Callable[[str], str]
) -> None:
    """No question stands in two files. `draw` makes a file's n-th, or gives up on this try."""
    paths, draws, asked = [folder / f"{name}.jsonl" for name in ROWS], random.Random(0), set()
    check_outputs(paths, False, flag="working directory")
    with writing(paths, False) as drafts:
        for draft, (name, size) in zip(drafts, ROWS.items(), strict=True):
            rows: list[dict[str, Any]] = []
            while len(rows) < size:
                if (problem := draw(draws, len(rows))) and problem.meaning not in asked:
                    asked.add(problem.meaning)
                    kind = {"kind": problem.kind} if name == "test" else {}
                    rows.append(as_row(problem, tool, name == "worked") | kind)
            draft.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    files = ", ".join(f"{name}.jsonl ({rows:,} rows)" for name, rows in ROWS.items())
    say(f"Saved {files} in {folder}.")
