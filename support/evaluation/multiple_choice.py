"""The shipped multiple-choice questions, which ask for facts of the training data in new words.

They come in groups of four that share their four choices, and each choice is right once. So any
rule that ignores the question, such as "pick the most fluent", scores exactly chance.
"""

import json
from typing import Any

import torch

from support.evaluation.metrics import Tally, mean_by_prompt
from support.rows.reading import PROJECT
from support.rows.records import Record, ask, with_system

_FILE = PROJECT / "support" / "data" / "multiple_choice.jsonl"
CHANCE = 1 / 4


def _questions() -> list[dict[str, Any]]:
    return list(map(json.loads, _FILE.read_bytes().splitlines()))


def read_choices(system: str | None) -> list[Record]:
    """Each question with each choice as its reply. None has an end token, so a model gains nothing
    from having learned to stop."""
    return [
        Record(with_system(ask(row["question"]), system), choice, ends=False)
        for row in _questions()
        for choice in row["choices"]
    ]


def grade(losses: list[float]) -> dict[str, Tally]:
    """By the summed loss of each choice: whether each question's right one scores highest."""
    rows = _questions()
    characters = torch.tensor([list(map(len, row["choices"])) for row in rows]).view(-1, 4, 4)
    log_probs = -torch.tensor(losses).view(-1, 4, 4)  # [groups, questions, choices]
    plain = log_probs / characters  # or the shortest choice would have an edge
    calibrated = log_probs - log_probs.mean(dim=1, keepdim=True)

    answers = torch.tensor([row["answer"] for row in rows])
    groups = ["\n".join(row["choices"]) for row in rows]  # a group's questions are not independent
    return {
        name: mean_by_prompt((scores.argmax(dim=-1).flatten() == answers).tolist(), groups)
        for name, scores in (("multiple_choice", plain), ("calibrated_choice", calibrated))
    }
