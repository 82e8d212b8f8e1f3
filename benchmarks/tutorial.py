"""The four steps with no flags: python -m benchmarks.tutorial [--commits COMMIT ...]

Each step runs on the CPU in a process of its own, start-up included. Run nothing else meanwhile.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import PRODUCTS, PROJECT, Cost, run, unpack
from quickstart import STEPS
from support.cli import run_script
from support.console import say, show_table
from support.lm.hub import model_folder
from support.settings import GPT2, Precision


@dataclass(frozen=True, kw_only=True)
class Settings:
    commits: tuple[str, ...] = ()
    """Commits, branches or tags to time as well as the working tree."""
    precision: Precision = "fp32"
    """Type for matrix products."""
    products: bool = False
    """Also time the matrix products, which slows a run down."""
    output_dir: Path | None = None
    """Keep each side's checkpoints, report and output here."""


def _time(code: Path, folder: Path, precision: Precision, products: bool) -> list[Cost]:
    folder.mkdir(parents=True)
    costs = []
    for step in STEPS:
        flags = ["--device", "cpu", "--precision", precision] if step != STEPS[0] else []
        costs.append(cost := run(*[PRODUCTS] * products, code / step, *flags, cwd=folder))
        (folder / step).with_suffix(".log").write_text(cost.output, encoding="utf-8")
        say(f"{folder.name}, {step}: {cost.seconds:.0f} s", "dim")
    return costs


def _with_sum(seconds: list[float]) -> list[str]:
    return [f"{each:.0f}" for each in (*seconds, sum(seconds))]


def main(settings: Settings) -> None:
    model_folder(GPT2, weights=True)  # so that no side pays for the download
    with tempfile.TemporaryDirectory() as scratch:
        sides = {
            commit: unpack(commit, Path(scratch, "code", commit)) for commit in settings.commits
        }
        rows = []
        for name, code in (sides | {"working-tree": PROJECT}).items():
            folder = (settings.output_dir or Path(scratch)) / name
            costs = _time(code, folder, settings.precision, settings.products)
            peak = f"{max(cost.gigabytes for cost in costs):.1f}"
            rows.append([name, *_with_sum([cost.seconds for cost in costs]), peak])
            if settings.products:
                rows.append(["its products", *_with_sum([cost.products for cost in costs]), ""])
    show_table(["seconds", *STEPS, "in all", "peak GB"], rows)


if __name__ == "__main__":
    run_script(main, Settings, __doc__)
