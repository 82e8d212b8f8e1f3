"""Finds the prompt that the two sides of a pair share."""

import os

from support.errors import RowError
from support.rows.fields import as_text
from support.rows.records import Prompt, Turn, reply_turn
from support.rows.turns import transcript_turns


def joined(given: tuple[Turn, ...], earlier: tuple[Turn, ...], chosen: str) -> tuple[Turn, ...]:
    """A pair's prompt and the turns that its sides start with, with nothing said twice."""
    if not earlier and given and given[-1].role == "user":
        return given
    tools = tuple(dict.fromkeys(turn for turn in given + earlier if turn.role == "tools"))
    given, earlier = (tuple(t for t in turns if t.role != "tools") for turns in (given, earlier))
    if given and given[-1] == reply_turn(chosen):
        given = given[:-1]
    system = given[:1] if given and given[0].role == "system" else ()
    if earlier[:1] and earlier[0].role == "system":
        system, earlier = tuple(dict.fromkeys((*system, earlier[0]))), earlier[1:]
    rest = given[1:] if given and given[0].role == "system" else given
    return tools + system + (earlier if earlier[: len(rest)] == rest else rest + earlier)


def may_be_chance(opening: str) -> bool:
    """Any two replies may begin with "A" or "It is"."""
    is_short = len(opening.split()) < 3 and len(opening) < 20
    return is_short and not opening.endswith(("\n", ":", "?", "="))


def part_texts(chosen: str, rejected: str, transcripts: bool) -> tuple[Prompt, str, str]:
    """Split two texts into the prompt that they both start with and two replies."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    prompt: Prompt
    if transcripts:
        marker = "\n\nAssistant:" if "\n\nAssistant:" in shared else "\nAssistant:"
        if marker not in shared:
            raise RowError('"chosen" and "rejected" share no "Assistant:" marker. Add one to both')
        end = shared.rindex(marker) + len(marker)
        prompt = transcript_turns(shared[:end])
        chosen, rejected = chosen[end:].removeprefix(" "), rejected[end:].removeprefix(" ")
    else:
        # Part after a line break or before a space, never inside a word, and leave both a reply.
        shared = shared[: min(len(chosen.rstrip()), len(rejected.rstrip())) - 1]
        end = max(shared.rfind(" "), shared.rfind("\n") + 1)
        if end <= 0:
            raise RowError('"chosen" and "rejected" share no opening words. Add a "prompt"')
        prompt, chosen, rejected = shared[:end], chosen[end:], rejected[end:]
    return prompt, as_text(chosen, "chosen"), as_text(rejected, "rejected")
