"""Checks rows that are to become preference pairs, and saves pairs as --data reads them."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from support.errors import RowError, UserError
from support.rows.markers import check_markers, refuse_second_template
from support.rows.records import Record, Turn, ask, reply_turn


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
            if isinstance(record.prompt, str):
                row["verbatim"] = True
            else:
                row |= _asked(record.prompt, _looks_templated(record))
            if record.ids and stop_ids:
                stops = (bool(ids) and ids[-1] in stop_ids for ids in record.ids)
                row["chosen_stops"], row["rejected_stops"] = stops
            if record.ids:
                row["chosen_ids"], row["rejected_ids"] = record.ids
            file.write(json.dumps(row) + "\n")


def _looks_templated(record: Record) -> bool:
    try:
        check_markers(record, is_meant=False)
        refuse_second_template(record.prompt, is_completion=False)
    except RowError:
        return True
    return False


def _asked(prompt: tuple[Turn, ...], verbatim: bool) -> dict[str, Any]:
    """Beside "verbatim", a question stays a list of turns, since a string would get no template."""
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
