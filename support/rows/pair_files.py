"""Preference pairs: the prompt that two sides share, which rows are pairs, and saving rows."""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from support.errors import RowError, UserError
from support.rows.fields import as_text
from support.rows.markers import check_markers, refuse_second_template, transcript_turns
from support.rows.records import Prompt, Record, Turn, ask, reply_turn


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


def check_pairs(records: list[Record], may_mix: bool) -> None:
    """Every row needs a prompt. Unless `may_mix`, all of them are pairs or none is."""
    if bare := next((record for record in records if record.kind != "reply"), None):
        raise UserError(
            f"{bare.place('The data')}: this row has text or tokens with no prompt. Pass prompts "
            "or pairs as --data."
        )
    single = [record for record in records if record.rejected is None]
    if 0 < len(single) < len(records) and not may_mix:
        raise UserError(
            f"{single[0].place('The data')}: this row is no pair, though others are. "
            'Give it "chosen" and "rejected", or pass --pairs-from.'
        )


def require_pairs(records: list[Record]) -> None:
    if single := next((record for record in records if record.rejected is None), None):
        raise UserError(
            f'{single.place("The data")}: this is no pair. Give it "chosen" and "rejected", or '
            "use a file of pairs, such as the checkpoints/dpo.pairs.jsonl that a DPO run saves."
        )


def write_pairs(records: Iterable[Record], path: Path, stop_ids: Collection[int] = ()) -> None:
    """With `stop_ids`, each side of a sampled pair says whether it ended or was cut off."""
    with path.open("w", encoding="utf-8") as file:
        for record in records:
            row: dict[str, Any] = {"prompt": record.prompt}
            for side, reply in (("chosen", record.reply), ("rejected", record.rejected or "")):
                turn = reply_turn(reply)
                row[side] = [turn.message()] if turn.reasoning or turn.details else reply
            row |= _asked(record)
            if record.ids and stop_ids:
                stops = (bool(ids) and ids[-1] in stop_ids for ids in record.ids)
                row["chosen_stops"], row["rejected_stops"] = stops
            if record.ids:
                row["chosen_ids"], row["rejected_ids"] = record.ids
            file.write(json.dumps(row) + "\n")


def write_rows(records: Iterable[Record], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for record in records:
            key = "completion" if isinstance(record.prompt, str) else "response"
            file.write(json.dumps(_asked(record) | {key: record.reply}) + "\n")


def _looks_templated(record: Record) -> bool:
    try:
        check_markers(record, is_meant=False)
        refuse_second_template(record.prompt, is_completion=False)
    except RowError:
        return True
    return False


def _asked(record: Record) -> dict[str, Any]:
    """Beside "verbatim", a question stays a list of turns, since a string would get no template."""
    if isinstance(prompt := record.prompt, str):
        return {"prompt": prompt, "verbatim": True}
    if len(prompt) == 1 and record.whole_prompt and prompt[0] not in record.whole_prompt:
        return {"prompt": prompt[0].text}  # as it was typed, so that it keeps its key
    verbatim = _looks_templated(record)
    keys: dict[str, Any] = {"verbatim": True} if verbatim else {}
    turns = []
    for turn in prompt:
        if turn.role == "tools":
            keys.setdefault("tools", []).extend(json.loads(turn.text))
        elif turn.role == "system" and turn.muted:  # as --system, it must not change the split
            keys["default_system"] = turn.text
        else:
            turns.append(turn)
    if turns and tuple(turns) == ask(turns[0].text) and not verbatim:
        return {"prompt": turns[0].text} | keys
    messages = [turn.message() | ({"prefix": True} if turn.continues else {}) for turn in turns]
    return {"prompt": messages} | keys
