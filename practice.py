"""Does practice make a model more right? SFT on a few worked rows, and then practice by a reward.

Reads the task in sql/, which it makes if need be. Writes the trained models, results.json and
right_vs_time.png in reports/practice.

The one idea: a gain needs a control. Each method starts from the same SFT model, and runs with its
script's defaults. So does more SFT, on the rows that the model already had. Distillation alone
starts from the base model, and its teacher learns the worked rows in its place.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from distill_train import train_distill
from dpo_train import train_dpo
from evaluate import write_replies
from grpo_train import train_grpo
from rejection_train import train_rejection
from rewards import REWARDS
from sft_train import train_sft
from sql_reward import DATABASE
from sql_task import write_task
from support.checkpoint.run_file import read_metrics
from support.cli import run_script
from support.commands import command
from support.console import heading, say, show_table
from support.errors import UserError
from support.evaluation.experiments import plot_practice
from support.evaluation.lineup import choose_lineup
from support.evaluation.metrics import PromptRow, Tally, difference, estimate, mean_by_prompt
from support.evaluation.right_answers import mark
from support.evaluation.settings import EvaluateSettings
from support.lm.devices import set_up_machine
from support.lm.models import Model, load_model
from support.outputs import check_outputs, write_results
from support.reward.loading import scoring_flags
from support.rows.records import prompt_text
from support.settings import GPT2, MachineSettings, OutputSettings, Rewards, ToolSettings
from utils import Sampling

Method = Literal["rejection", "dpo", "grpo", "distill"]

METHODS: dict[str, Callable[..., Model]] = {
    "sft": train_sft,
    "control": train_sft,
    "rejection": train_rejection,
    "dpo": train_dpo,
    "grpo": train_grpo,
    "teacher": train_sft,
    "distill": train_distill,
}
# The file that each learns from, and the run that it needs first.
NEEDS = dict.fromkeys(METHODS, ("practice", "sft")) | {
    "sft": ("worked", ""),
    "control": ("worked", "sft"),
    "teacher": ("worked", ""),
    "distill": ("unlabelled", "teacher"),
}


@dataclass(frozen=True, kw_only=True)
class PracticeSettings(ToolSettings, OutputSettings, MachineSettings):
    methods: tuple[Method, ...] = ("rejection",)
    """The ways to practise, or to learn from a teacher."""
    teacher: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """For distill: the larger model that learns the worked rows first."""
    task: Path = DATABASE.parent
    """A folder with worked.jsonl, practice.jsonl, validation.jsonl, test.jsonl and, if you like,
    varied.jsonl and hard.jsonl. distill needs unlabelled.jsonl. Test rows with a "kind" are also
    scored by that."""
    reward: Rewards = ("sql_reward.py:same_result",)
    """Gives a right reply 1 and a wrong one 0: a name in rewards.py, or FILE.py:FUNCTION."""
    model: str = GPT2
    """The model to start from: a Hugging Face name or a folder."""
    output_dir: Path = Path("reports/practice")
    """Where the models and the results go."""
    resume: bool = False
    """Go on from where an earlier command stopped, and keep the models that it finished."""

    # What a run takes in place of its script's defaults. The teacher is slow, and learns fast. So
    # its run is short, and has no validation.
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "teacher": {"epochs": 6, "reward": None, "val_data": None, "val_fraction": 0}
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tools and {"dpo", "distill"} & {*self.methods}:
            raise UserError("Only rejection and grpo practise with --tools. Change --methods.")


def train(name: str, settings: PracticeSettings) -> dict[str, Any]:
    """Returns the seconds that it took, the run that it needed, and its validation rewards."""
    folder, task, (data, after) = settings.output_dir, settings.task, NEEDS[name]
    shared = ["reward", "device", "precision", "seed", "overwrite", "resume"]
    shared += ["tools", "max_turns"] if settings.tools else []
    options = {flag: getattr(settings, flag) for flag in shared} | {
        "model": str(folder / "sft") if after == "sft" else settings.model,
        "output_dir": folder / name,
        "data": task / f"{data}.jsonl",
        "val_data": task / "validation.jsonl",
    }
    options |= {"model": settings.teacher} if name == "teacher" else {}
    options |= {"teacher": folder / "teacher"} if name == "distill" else {}
    METHODS[name](**options | settings.recipes.get(name, {}))
    lines = read_metrics(settings.output_dir / name)
    checks = [(line["seconds"], line["val_reward"]) for line in lines if "val_reward" in line]
    return {"seconds": lines[-1]["seconds"], "after": after or None, "validation": checks}


def examine(
    file: Path, names: list[str], settings: PracticeSettings, has_tools: bool = True
) -> dict[str, Any]:
    """Each model's greedy replies to the file, and the share of them that the reward passes."""
    models, machine = [str(settings.output_dir / name) for name in names], set_up_machine(settings)
    shared = {flag: getattr(settings, flag) for flag in ("reward", "tools", "max_turns")}
    wanted = EvaluateSettings(
        models=models, data=(file,), ignore_keys=("kind",), max_rows=10**9, **shared
    )
    lineup = choose_lineup(wanted, REWARDS)  # it leaves out any row that a model trained on
    if not (reward := lineup.check and lineup.reward):
        raise UserError("The reward must give a right reply 1 and a wrong one 0. Change --reward.")
    rows, greedy = lineup.questions, Sampling(max_new_tokens=lineup.max_new_tokens)
    # With its tools taken away, a model is still offered them, but every call fails.
    tools = lineup.tools and (lineup.tools if has_tools else replace(lineup.tools, names=()))
    found, prompts = {}, [row.prompt for row in rows]
    supervised: dict[str, Tally] = {}  # each later model is compared with these
    for name, entrant in zip(names, lineup.entrants, strict=True):
        model = load_model(entrant.name, entrant.template, machine)
        with machine.autocast():
            replies = write_replies(model, entrant.template, prompts, greedy, tools=tools)
        del model
        marked: list[dict[str, Any]] = []
        kinds: dict[str, Tally] = {}
        for record, reply in zip(rows, replies, strict=True):
            mark(row := PromptRow(record, reply), [], reward, lineup.check)  # as evaluate.py does
            shown = {"prompt": prompt_text(record.prompt), "reply": reply.text, "right": row.right}
            marked.append(shown | ({"transcript": reply.transcript} if tools else {}))
            if kind := record.columns.get("kind"):
                kinds.setdefault(str(kind), []).append((bool(row.right), 1))
        tally = mean_by_prompt((each["right"] for each in marked), (row.key for row in rows))
        found[name] = {"right": estimate(tally), "replies": marked}
        found[name]["kinds"] = {kind: estimate(own) for kind, own in kinds.items()}
        found[name] |= {f"over_{n}": difference(own, tally) for n, own in supervised.items()}
        if NEEDS[name][0] == "worked":
            supervised[name] = tally
    return found


def show(marks: dict[str, Any], runs: dict[str, Any]) -> None:
    def cell(found: dict[str, float] | None, sign: str) -> str:
        percent = {key: f"{100 * value:{sign}.0f}" for key, value in (found or {}).items()}
        return "{value} ({low} to {high})".format_map(percent) if found else ""

    columns = {"right": "", "over_sft": "+", "over_control": "+"}
    rows = [
        [name, f"{runs[name]['seconds']:.0f}", *(cell(each.get(c), s) for c, s in columns.items())]
        for name, each in marks.items()
    ]
    show_table(["", "seconds", "% right", "points over SFT", "over the control"], rows)
    if kinds := list(next(iter(marks.values()))["kinds"]):
        rows = [
            [name, *(cell(each["kinds"][k], "") for k in kinds)] for name, each in marks.items()
        ]
        show_table(["% right", *kinds], rows)


def main(settings: PracticeSettings) -> None:
    task, folder = settings.task, settings.output_dir
    outputs = [folder / "results.json", folder / "right_vs_time.png"]
    check_outputs(outputs, settings.overwrite)
    if task == DATABASE.parent and not task.exists():
        write_task(seed=0, overwrite=False)
    teacher = ["teacher"] * ("distill" in settings.methods)
    names = list(dict.fromkeys(("sft", "control", *teacher, *settings.methods)))
    for name in (*(NEEDS[name][0] for name in names), "validation", "test"):
        if not (task / f"{name}.jsonl").is_file():
            remedy = "Run sql_task.py" if task == DATABASE.parent else "Add it"
            raise UserError(f"{task} has no {name}.jsonl. {remedy}, or choose another --task.")

    runs = {}
    for name in names:
        heading(name)
        runs[name] = train(name, settings)
    marks = {}
    for file in filter(Path.is_file, (task / f"{n}.jsonl" for n in ("test", "varied", "hard"))):
        heading(f"Greedy replies to {file.name}, with 95% intervals")
        marks[file.stem] = examine(file, list(runs), settings)
        show(marks[file.stem], runs)
    if settings.tools:
        heading("The last model, with its tools taken away")
        marks["no tools"] = examine(task / "test.jsonl", names[-1:], settings, has_tools=False)
        show(marks["no tools"], runs)

    results = {"format_version": 1, "seed": settings.seed, "runs": runs, "files": marks}
    write_results(outputs, results, plot_practice(runs, marks["test"]), settings.overwrite)
    say(f"Saved results.json, which holds every reply, and right_vs_time.png in {folder}.")
    models = ["--models", folder / "sft", *(folder / name for name in settings.methods)]
    scoring = ["--data", task / "test.jsonl", *scoring_flags(settings)]
    say(f"Next: {command('evaluate.py', *models, *scoring, '--samples', 8)}")


if __name__ == "__main__":
    run_script(main, PracticeSettings, __doc__)
