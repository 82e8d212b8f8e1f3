"""Finds which part of its prompt tells a row from the others of its file.

That is its first question, so repeats of a question and the turns of one conversation stay on one
side of the split. But a greeting or a few-shot example that opens many conversations tells nothing,
and then the key goes on to the first question after it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from support.rows.records import Record, system_and_questions

SHARED = 5  # an opening that goes on in this many ways is not one conversation


def with_split_keys(records: Sequence[Record]) -> list[Record]:
    """The order of the rows plays no part."""
    parts = [system_and_questions(record.prompt) for record in records]
    if not any(system or len(asked) > 1 for system, asked in parts):
        return list(records)
    # Where the system prompts vary more than the questions do, they are what is asked.
    systems, questions = ({tuple(part[side]) for part in parts} for side in (0, 1))
    key_system = len(systems) > len(questions)

    keyed = [replace(record, key_system=key_system) for record in records]
    paths = [record.keys(key_system) for record in keyed]
    sequels = defaultdict(set)
    for path in paths:
        for key, following in pairwise(path):
            sequels[key].add(following)

    def shared_turns(path: list[str]) -> int:
        return max(
            (n for n, key in enumerate(path[:-1], 1) if len(sequels[key]) >= SHARED), default=0
        )

    return [
        replace(record, key_turns=shared_turns(path) + 1)
        for record, path in zip(keyed, paths, strict=True)
    ]
