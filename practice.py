"""Does practice make a model more right? SFT on a few worked rows, and then practice by a reward.

Reads the task in sql/, which it makes if need be. Writes the trained models, results.json and
right_vs_time.png in reports/practice.

The one idea: a gain needs a control. Each method starts from the same SFT model and gets about the
same time, and so does plain SFT on the rows that the model already had.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dpo_train import train_dpo
from grpo_train import train_grpo
from rejection_train import train_rejection
from rewards import REWARDS
from sft_train import train_sft
from sql_reward import DATABASE
from sql_task import write_task
from support.cli import run_script
from support.commands import command
from support.console import heading, say
from support.evaluation.exam import Exam, show_marks
from support.evaluation.experiment_plots import plot_practice
from support.evaluation.scoring import load_reward
from support.lm.models import Model
from support.outputs import check_outputs, writing
from support.run.run_file import read_metrics
from support.settings import GPT2, MachineSettings, OutputSettings, RewardName
from utils import Sampling, generate_replies

Method = Literal["rejection", "dpo", "grpo"]

# Chosen on the validation rows of another draw of the task, sql_task.py --seed 100.
SFT = {"learning_rate": 2e-4, "warmup_steps": 3}
RECIPES: dict[str, tuple[Callable[..., Model], dict[str, Any]]] = {
    "sft": (train_sft, SFT | {"epochs": 4, "eval_every": 10**9}),
    "control": (train_sft, SFT | {"max_steps": 75}),
    "rejection": (train_rejection, {}),
    "dpo": (train_dpo, {"pairs_from": "best-of-n", "num_samples": 8}),
    "grpo": (train_grpo, {"max_steps": 40, "learning_rate": 4e-5}),
}


@dataclass(frozen=True, kw_only=True)
class PracticeSettings(OutputSettings, MachineSettings):
    methods: tuple[Method, ...] = ("rejection",)
    """The ways to practise."""
    task: Path = DATABASE.parent
    """A folder with worked.jsonl, practice.jsonl, validation.jsonl, test.jsonl and, if you like,
    hard.jsonl."""
    reward: RewardName = f"{Path(__file__).with_name('sql_reward.py')}:same_result"
    """Gives a right reply 1 and a wrong one 0: a name in rewards.py, or FILE.py:FUNCTION."""
    model: str = GPT2
    """The model to start from: a Hugging Face name or a folder."""
    output_dir: Path = Path("reports/practice")
    """Where the models and the results go."""
    resume: bool = False
    """Go on from where an earlier command stopped, and keep the models that it finished."""


def train(name: str, settings: PracticeSettings) -> Model:
    method, recipe = RECIPES[name]
    task, is_supervised = settings.task, method is train_sft
    shared = ("reward", "device", "precision", "seed", "overwrite", "resume")
    options = {flag: getattr(settings, flag) for flag in shared} | {
        "model": settings.model if name == "sft" else str(settings.output_dir / "sft"),
        "output_dir": settings.output_dir / name,
        "data": task / ("worked.jsonl" if is_supervised else "practice.jsonl"),
        "val_data": task / "validation.jsonl",
        "check_prompts": None if is_supervised else 0,  # every run ends with its last weights
    }
    return method(**options | recipe)


def main(settings: PracticeSettings) -> None:
    folder = settings.output_dir
    if settings.task == DATABASE.parent and not settings.task.exists():
        write_task(seed=0, overwrite=False)
    reward = load_reward(settings.reward, REWARDS, settings)
    exam = Exam(settings.task, settings.model, reward, settings)
    files = [folder / "results.json", folder / "right_vs_time.png"]
    check_outputs(files, settings.overwrite)

    results = {}
    for name in dict.fromkeys(("sft", "control", *settings.methods)):
        heading(name)
        model, marks = train(name, settings), {}
        for file, rows in exam.files.items():
            greedy = Sampling(max_new_tokens=exam.room)
            with exam.machine.autocast():
                replies = generate_replies(model, exam.template, [r.prompt for r in rows], greedy)
            marks[file] = exam.mark(name, file, replies)
        del model
        lines = read_metrics(folder / name)
        checks = [(ln.get("seconds", 0), ln["val_reward"]) for ln in lines if "val_reward" in ln]
        results[name] = {"seconds": lines[-1]["seconds"], "validation": checks, "files": marks}

    heading("Greedy replies that are right")
    show_marks(results)
    text = json.dumps({"format_version": 1, "seed": settings.seed, "models": results}, indent=1)
    with writing(files, settings.overwrite) as (numbers, plot):
        numbers.write_text(text + "\n", encoding="utf-8")
        plot_practice(results).savefig(plot, format="png")
    say(f"Saved results.json, which holds every reply, and right_vs_time.png in {folder}.")
    models = ["--models", folder / "sft", *(folder / name for name in settings.methods)]
    scoring = ["--data", settings.task / "test.jsonl", "--reward", settings.reward]
    say(f"Next: {command('evaluate.py', *models, *scoring, '--samples', 8)}")


if __name__ == "__main__":
    run_script(main, PracticeSettings, __doc__)
