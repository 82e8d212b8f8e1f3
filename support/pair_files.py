"""Saves preference pairs in a layout that --data reads back."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from support.records import Record, ask


def write_pairs(records: Iterable[Record], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for record in records:
            prompt = record.prompt
            row: dict[str, Any] = {
                "prompt": prompt,
                "chosen": record.reply,
                "rejected": record.rejected,
            }
            if isinstance(prompt, str):
                row["verbatim"] = True
            elif prompt and prompt == ask(prompt[0].text):
                row["prompt"] = prompt[0].text
            else:
                row["prompt"] = [{"role": turn.role, "content": turn.text} for turn in prompt]
            if record.ids:
                row["chosen_ids"], row["rejected_ids"] = record.ids
            file.write(json.dumps(row) + "\n")
