"""The names of what lies beside an output: a model's rows, and what it replaced.

What was moved aside is NAME.old-1, NAME.old-2 and so on. A bare number would not do, since
beta-0.2 is no earlier beta-0.
"""

import re
from pathlib import Path

_OLD = r"\.old-([0-9]+)"


def beside(folder: Path, name: str) -> Path:
    """For checkpoints/dpo and pairs.jsonl, checkpoints/dpo.pairs.jsonl."""
    if folder.name in ("", "..") or folder.is_symlink():
        folder = folder.resolve()
    return folder.with_name(f"{folder.name}.{name}")


def old_place(path: Path, number: int) -> Path:
    return beside(path, f"old-{number}")


def old_numbers(path: Path) -> list[int]:
    """Those that a folder or a file has taken, the latest first."""
    first = old_place(path, 1)
    pattern = re.compile(re.escape(first.name.removesuffix(".old-1")) + _OLD + r"(\..*)?")
    found = (pattern.fullmatch(each.name) for each in first.parent.glob("*.old-*"))
    return sorted({int(match[1]) for match in found if match}, reverse=True)


def next_number(path: Path) -> int:
    return max(old_numbers(path), default=0) + 1


def is_old(path: Path) -> bool:
    return any(re.search(f"{_OLD}$", part) for part in path.parts)
