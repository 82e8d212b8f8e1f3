"""What can be scored with no model at all. A gain counts only beyond these."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from support.evaluation.metrics import wins
from support.evaluation.text_metrics import words
from support.rows.records import Record, prompt_text


def length_baseline(chosen: Sequence[int], rejected: Sequence[int]) -> tuple[str, list[float]]:
    """The better of "pick the longer" and "pick the shorter", and its score on each pair."""
    longer = [wins(*lengths) for lengths in zip(chosen, rejected, strict=True)]
    if 2 * sum(longer) >= len(longer):
        return "pick the longer", longer
    return "pick the shorter", [1 - each for each in longer]


def nearest_answers(questions: Sequence[Record], trained_on: Sequence[Record]) -> list[str]:
    """For each question, the answer of the training row whose prompt is most like it.

    Likeness is the number of words that both prompts have, over the number that either has.
    """
    rows_with, sizes = defaultdict(list), np.zeros(len(trained_on))
    for row, record in enumerate(trained_on):
        sizes[row] = len(own := set(words(prompt_text(record.prompt))))
        for word in own:
            rows_with[word].append(row)
    index = {word: np.array(rows) for word, rows in rows_with.items()}
    answers = []
    for question in questions:
        asked, shared = set(words(prompt_text(question.prompt))), np.zeros(len(trained_on))
        for word in asked & index.keys():
            shared[index[word]] += 1
        likeness = shared / np.maximum(sizes + len(asked) - shared, 1)
        answers.append(trained_on[int(likeness.argmax())].reply)
    return answers
