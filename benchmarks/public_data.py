"""Splits the public instruction data into the four files that docs/reference/results.md uses.

The data is from chapter 7 of Sebastian Raschka's LLMs-from-scratch, under Apache-2.0. As in the
book, the first 85% of the rows are for training and the next 10% for testing.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from support.cli import run_script
from support.console import say
from support.errors import UserError

_KEYS = {"sft": ("output",), "pairs": ("chosen", "rejected")}


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: Path = Path("instruction-data-with-preference.json")
    """The file that you downloaded. The four files go beside it."""


def main(settings: Settings) -> None:
    try:
        rows = json.loads(settings.data.read_bytes())
        lines = {
            kind: [json.dumps({k: row[k] for k in ("instruction", "input", *keys)}) for row in rows]
            for kind, keys in _KEYS.items()
        }
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{settings.data} is missing or is not the book's file. Save it from the link in "
            "docs/reference/results.md."
        ) from None
    train, test = len(rows) * 85 // 100, len(rows) // 10
    for kind, each in lines.items():
        for side, part in (("train", each[:train]), ("test", each[train : train + test])):
            path = settings.data.with_name(f"{kind}_{side}.jsonl")
            path.write_text("".join(f"{line}\n" for line in part), encoding="utf-8")
            say(f"Saved {len(part)} rows in {path}.")


if __name__ == "__main__":
    run_script(main, Settings, __doc__)
