"""The shipped multiple-choice questions, which ask for facts of the training data in new words.

They come in groups of four that share their four choices, and each choice is right once. So any
rule that ignores the question, such as "pick the most fluent", scores exactly chance.
"""

import json
from typing import NamedTuple

import torch

from support.evaluation.metrics import ChoiceRow, LossRow
from support.rows.reading import PROJECT
from support.rows.records import Record, ask, with_system

_FILE = PROJECT / "support" / "data" / "multiple_choice.jsonl"


class Question(NamedTuple):
    # The question with each choice as its reply. None has an end token, so a model gains nothing
    # from having learned to stop.
    choices: list[Record]
    answer: int

    @property
    def key(self) -> str:
        """The same within a group. Its questions are not independent, so are resampled together."""
        return "\n".join(choice.reply for choice in self.choices)


def read_questions(system: str | None) -> list[Question]:
    questions = []
    for row in map(json.loads, _FILE.read_bytes().splitlines()):
        prompt = with_system(ask(row["question"]), system)
        choices = [Record(prompt, choice, ends=False) for choice in row["choices"]]
        questions.append(Question(choices, row["answer"]))
    return questions


def grade(questions: list[Question], scored: list[LossRow]) -> list[ChoiceRow]:
    """Whether each question's right choice scores highest. `scored` has a row for each choice."""
    losses = [row.loss for row in scored]
    characters = torch.tensor([len(row.record.reply) for row in scored]).view(-1, 4, 4)
    log_probs = -torch.tensor(losses).view(-1, 4, 4)  # [groups, questions, choices]
    plain = log_probs / characters  # or the shortest choice would have an edge
    calibrated = log_probs - log_probs.mean(dim=1, keepdim=True)
    picks = (scores.argmax(dim=-1).flatten().tolist() for scores in (plain, calibrated))
    return [
        ChoiceRow(question.key, plain_pick == question.answer, calibrated_pick == question.answer)
        for question, plain_pick, calibrated_pick in zip(questions, *picks, strict=True)
    ]
