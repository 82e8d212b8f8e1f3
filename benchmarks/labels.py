"""From a file of labels to a model, beside TRL: python -m benchmarks.labels --data F --test F

Our script runs with its defaults, and then both sides run for each number of epochs. A time is that
of the whole process. Run nothing else meanwhile.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import run
from support.cli import run_script
from support.console import say, show_table
from support.lm.devices import choose_machine
from support.lm.hub import model_folder
from support.lm.templates import Template
from support.rows.reading import read_data_file
from support.settings import DataSettings, MachineSettings
from utils import load_tokenizer


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: Path = Path("train.csv")
    """The training rows, with the columns text and intent."""
    test: Path = Path("test.csv")
    """The test rows."""
    model: str = "HuggingFaceTB/SmolLM2-135M"
    """The model that every run starts from."""
    epochs: tuple[int, ...] = (2, 4)
    """The lengths to try."""


def as_completions(file: Path, template: Template, output: Path) -> Path:
    """With the template written out, so that TRL trains on the very tokens that we do."""
    columns = DataSettings(prompt_column=("text",), response_column="intent")
    with output.open("w", encoding="utf-8") as rows:
        for record in read_data_file(file, columns).records:
            prompt = template.tokenizer.decode(template.encode_prompt(record.prompt))
            rows.write(json.dumps({"prompt": prompt, "completion": record.reply}) + "\n")
    return output


def accuracy(model: Path, test: Path) -> float:
    """Of greedy replies, with no constraint on either side's."""
    output = model.with_suffix(".jsonl")
    flags = ("--template", "none", "--max-new-tokens", 12, "--unconstrained")
    run("generate.py", "--model", model, "--data", test, "--output", output, *flags)
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    return sum(row["reply"].strip() == row["completion"] for row in rows) / len(rows)


def main(settings: Settings) -> None:
    model_folder(settings.model, weights=True)  # so that no side pays for the download
    template = Template("instruction", load_tokenizer(settings.model))
    precision = "bf16" if choose_machine(MachineSettings(device="cpu")).bf16 else "fp32"
    with tempfile.TemporaryDirectory() as scratch:
        train = as_completions(settings.data, template, Path(scratch, "train.jsonl"))
        test = as_completions(settings.test, template, Path(scratch, "test.jsonl"))
        ours: list[object] = ["sft_train.py", "--data", settings.data.absolute()]
        ours += ["--prompt-column", "text", "--response-column", "intent", "--device", "cpu"]
        theirs: list[object] = ["-m", "benchmarks.run_trl", "--method", "sft", "--data", train]
        theirs += ["--allocator", "--batch-size", 8, "--max-length", 256]
        theirs += ["--learning-rate", 3e-4, "--warmup-steps", 10]
        commands = {"ours, defaults": ours}
        for epochs in settings.epochs:
            commands[f"ours, --epochs {epochs}"] = [*ours, "--val-fraction", 0, "--epochs", epochs]
            commands[f"TRL, --epochs {epochs}"] = [*theirs, "--epochs", epochs]

        rows = []
        for place, (name, command) in enumerate(commands.items()):
            folder = Path(scratch, f"model-{place}")
            shared = ("--model", settings.model, "--precision", precision, "--output-dir", folder)
            cost = run(*command, *shared, env={"THP_MEM_ALLOC_ENABLE": "1"})
            rows.append([name, f"{cost.seconds:.0f}", f"{accuracy(folder, test):.1%}"])
            say("  ".join(rows[-1]), "dim")
    show_table(["", "seconds", "right"], rows)


if __name__ == "__main__":
    run_script(main, Settings, __doc__)
