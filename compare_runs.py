"""Lay the validation loss of several runs over each other, and list how the runs differ.

Reads the folders of training runs. Writes reports/val_loss_comparison.png. A GRPO run's validation
loss is minus its reward.

The one idea: change one setting at a time, and then the gap between two curves has one cause.
Run one setting with two seeds as well, to see how large a gap chance alone makes.
"""

from dataclasses import dataclass, field
from pathlib import Path

from support.cli import run_script
from support.console import say, show_table, warn
from support.errors import UserError
from support.evaluation.experiments import Summary, plot_held_out, read_summary
from support.outputs import check_outputs, is_old, writing
from support.settings import SFT_DIR, OutputSettings


@dataclass(frozen=True, kw_only=True)
class CompareSettings(OutputSettings):
    runs: list[Path] = field(default_factory=list, kw_only=False)
    """Folders that a training script wrote. Or folders of those; by default, checkpoints."""
    output_dir: Path = Path("reports")
    """Where the plot goes."""


def differences(run: Summary, runs: list[Summary]) -> str:
    """For the first run, every setting that varies. For the others, how they differ from it."""
    common = [name for name in run.settings if all(name in other.settings for other in runs)]
    varied = [name for name in common if len({other.settings[name] for other in runs}) > 1]
    own = [
        name for name in varied if run is runs[0] or run.settings[name] != runs[0].settings[name]
    ]
    return ", ".join(f"{name}={run.settings[name]}" for name in own) or "the same"


def find_runs(folder: Path) -> list[Path]:
    """The folder itself, or the runs inside it but for those that were moved aside."""
    if "*" in folder.name:  # Windows shells leave this to the program
        return [run for each in sorted(folder.parent.glob(folder.name)) for run in find_runs(each)]
    found = sorted(path.parent for path in folder.rglob("run.json"))
    found = [run for run in found if not is_old(run.relative_to(folder))]
    if not found and folder.suffix not in (".tokens", ".resume", ".jsonl"):  # a run's own rows
        warn(f"{folder} holds no finished run, and is left out.")
    return [folder] if folder in found else found


def main(settings: CompareSettings) -> None:
    folders = [run for folder in settings.runs or [SFT_DIR.parent] for run in find_runs(folder)]
    if not folders:
        raise UserError("There is no run to compare. Name a training script's --output-dir.")
    runs = [read_summary(folder) for folder in dict.fromkeys(folders)]
    names = [run.folder.resolve().name for run in runs]
    labels = names if len(set(names)) == len(runs) else [str(run.folder) for run in runs]

    rows = []
    for label, run in zip(labels, runs, strict=True):
        step, loss = min(run.curve, key=lambda point: point[1], default=(0, None))
        best = "none held out" if loss is None else f"{loss:.3f} at {step:,}"
        size = f"{run.parameters:,}" if run.parameters else "unknown"
        rows.append([label, differences(run, runs), size, best, f"{run.seconds:,.0f} s"])
    show_table(["run", "settings", "parameters", "best loss", "time"], rows)

    curves = {label: run.curve for label, run in zip(labels, runs, strict=True) if run.curve}
    if not curves:
        raise UserError("No run has a validation loss to draw. Train with --val-fraction above 0.")
    if len({run.yardstick for run in runs if run.curve}) > 1:
        warn(
            "the runs differ in their loss, their tokens or what they held out. Compare the "
            "shapes of the curves, not their heights."
        )
    path = settings.output_dir / "val_loss_comparison.png"
    check_outputs([path], settings.overwrite)
    methods = {label: run.settings["method"] for label, run in zip(labels, runs, strict=True)}
    with writing([path], settings.overwrite) as [draft]:
        plot_held_out(curves, methods).savefig(draft, format="png")
    say(f"Wrote {path}.")


if __name__ == "__main__":
    run_script(main, CompareSettings, __doc__)
