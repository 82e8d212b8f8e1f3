"""Runs one measured command in a process of its own (Linux and macOS)."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support.errors import UserError

PROJECT = Path(__file__).resolve().parent.parent
PRODUCTS = PROJECT / "benchmarks" / "products.py"


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    output: str

    @property
    def products(self) -> float:
        """The seconds in matrix products, of a script that PRODUCTS ran."""
        return float(self.output.split()[-1])


def run(
    *arguments: object, env: dict[str, str] | None = None, expect: int = 0, cwd: Path = PROJECT
) -> Cost:
    # Importing our modules sets this variable. A measured process must choose it for itself.
    inherited = {
        name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"
    }
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=cwd, env=inherited | (env or {}), stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode != expect:
        sys.exit(f"{' '.join(command)} failed:\n{output[-3000:]}")
    return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output)


def unpack(commit: str, folder: Path) -> Path:
    """The project as it was at that commit, but with these benchmarks."""
    command = ["git", "archive", "--format=zip", commit]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, check=False)
    if done.returncode:
        raise UserError(f"git does not know the commit {commit}. Fetch the whole history.")
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder)
    shutil.copytree(PROJECT / "benchmarks", folder / "benchmarks", dirs_exist_ok=True)
    return folder


def spread(values: list[float], style: str = ".1f") -> str:
    """The median, and the range if there are several."""
    ends = f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""
    return f"{median(values):{style}}{ends}"
