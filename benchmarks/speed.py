"""Our scripts against TRL and model.generate, on the CPU: python -m benchmarks.speed

The contenders take turns, each in a process of its own, on the same model, rows, batch size,
precision and threads. Run nothing else meanwhile.
"""

import json
import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, get_args

import torch
from pydantic import NonNegativeInt, PositiveInt

from benchmarks.processes import PRODUCTS, run, spread
from support.checkpoint.run_file import read_metrics
from support.cli import run_script
from support.console import heading, say, show_table
from support.errors import UserError
from support.lm.devices import choose_machine
from support.lm.hub import full_name
from support.lm.templates import Template
from support.rows.reading import SHIPPED_DATA, SHIPPED_PAIRS, read_data_file
from support.rows.records import Record, prompt_text
from support.settings import GPT2, Checked, MachineSettings, Precision
from utils import load_tokenizer

Part = Literal["sft", "dpo", "reward", "grpo", "tools", "distill", "long", "generation", "start-up"]

OURS, TUNED = "ours", "TRL, tuned"  # both with our allocator settings
OURS_PLAIN, TUNED_PLAIN = "ours, allocator left alone", "TRL, tuned, allocator left alone"
DEFAULTS = "TRL, defaults"
PROFILED = "ours, products timed"  # a run of its own, since timing them slows it down
LONG_ROWS, TEST_ROWS = 32, 110
_GRPO_BATCH = 4  # prompts in a step. Each gets 8 replies of up to 64 tokens.
_SQL_REWARD, _SQL_ROWS = "sql_reward.py:same_result", Path("sql/practice.jsonl")
_CARS_REWARD, _CARS_ROWS = "tool_use/reward.py:says_the_answer", Path("cars/practice.jsonl")
_RATES = {"sft": 1e-4, "dpo": 1e-5, "reward": 1e-4, "grpo": 1e-5, "distill": 1e-5}
_STUDENT, _TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    data: Path = SHIPPED_DATA
    """Rows for SFT."""
    pairs: Path = SHIPPED_PAIRS
    """Pairs for DPO and the reward model."""
    val_data: Path | None = None
    """Rows for perplexity and generation. By default the next 110 rows of --data."""
    model: str = GPT2
    """The model that every run starts from."""
    sql_model: Path = Path("reports/practice/sft")
    """The model that GRPO starts from. practice.py makes it, and the task in sql/."""
    tools_model: Path = Path("reports/tools/sft")
    """The model that GRPO with a tool starts from. python -m tool_use.cars makes it."""
    grpo_steps: PositiveInt = 6
    """Steps of GRPO."""
    distill_steps: PositiveInt = 3
    """Steps of distillation, from SmolLM2-360M-Instruct to SmolLM2-135M-Instruct."""
    parts: tuple[Part, ...] = get_args(Part)
    """What to measure."""
    max_rows: PositiveInt = 320
    """Train one epoch on this many rows."""
    batch_size: PositiveInt = 8
    """Rows or pairs in a step."""
    precision: Precision = "auto"
    """For both sides."""
    repeats: PositiveInt = 3
    """Runs of ours and of tuned TRL."""
    side_repeats: NonNegativeInt = 1
    """Runs of TRL's defaults and of the two allocator lines, for SFT and DPO."""


class Benchmark:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        machine = choose_machine(MachineSettings(device="cpu", precision=settings.precision))
        self.precision = "bf16" if machine.bf16 else "fp32"
        self.template = Template("instruction", load_tokenizer(settings.model))
        self.records = read_data_file(settings.data).records
        rest = self.records[settings.max_rows :][:TEST_ROWS]
        test = read_data_file(settings.val_data).records if settings.val_data else rest
        if not test:
            raise UserError("No row is left to test on. Pass --val-data, or lower --max-rows.")
        self.sft_file = self.write("sft", map(self.row, self.records[: settings.max_rows]))
        self.test_file = self.write("test", map(self.row, test))
        processor = torch.cpu.get_capabilities().get("cpu_name")
        say(f"{processor}, {torch.get_num_threads()} threads, {machine}.")

    def row(self, record: Record, pair: bool = False) -> dict[str, str]:
        """With the template written out, so that both sides read the very same file."""
        prompt = self.template.tokenizer.decode(self.template.encode_prompt(record.prompt))
        if pair:
            return {"prompt": prompt, "chosen": record.reply, "rejected": record.rejected or ""}
        return {"prompt": prompt, "completion": record.reply}

    def write(self, name: str, rows: Iterable[dict[str, Any]]) -> Path:
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    def train(self, who: str, method: str, data: Path, max_length: int = 256) -> tuple[float, ...]:
        """Seconds of training, of products and of the whole process; peak GB; steps."""
        output = self.folder / f"{data.stem}-{who}"
        model, batch_size = full_name(self.settings.model), self.settings.batch_size
        if method == "grpo":
            model, batch_size = str(self.settings.sql_model), _GRPO_BATCH
        model = _STUDENT if method == "distill" else model
        if has_tools := data.stem == "tools":
            model, max_length = str(self.settings.tools_model), 512
        flags: list[object] = [
            *(("--tools", "tool_use/cars_tools.py", "--max-new-tokens", 192) if has_tools else ()),
            *(("--teacher", _TEACHER, "--max-new-tokens", 64) if method == "distill" else ()),
            *("--data", data, "--model", model, "--output-dir", output),
            *("--precision", self.precision, "--batch-size", batch_size),
            *("--max-length", max_length, "--warmup-steps", 4),
            *("--learning-rate", _RATES[method]),
        ]
        if who in (OURS, OURS_PLAIN, PROFILED):
            flags += ["--device", "cpu", "--val-fraction", 0, "--epochs", 1, "--overwrite"]
            if method == "grpo":  # so short a run would be mostly checks
                flags += ["--check-prompts", 0, "--reward"]
                flags += [_CARS_REWARD] if has_tools else [_SQL_REWARD, "--max-new-tokens", 64]
            if method == "distill":
                flags += ["--learn-from", "probabilities"]
            elif method != "grpo":
                flags += ["--template", "none"]
            elif not has_tools:
                flags += ["--prompt-column", "question", "--ignore-keys", "prompt"]
            flags += ["--eval-every", 10**9] * (method != "dpo")  # DPO checks itself, as for users
            env = {"THP_MEM_ALLOC_ENABLE": "0"} if who == OURS_PLAIN else {}
            cost = run(*[PRODUCTS] * (who == PROFILED), f"{method}_train.py", *flags, env=env)
        else:
            flags += ["--no-tuned"] * (who == DEFAULTS) + ["--allocator"] * (who == TUNED)
            flags += ["--attention", "sdpa"] * (max_length > 256)
            env = {"THP_MEM_ALLOC_ENABLE": "1"} if who == TUNED else {}
            cost = run("-m", "benchmarks.run_trl", "--method", method, *flags, env=env)
        products = cost.products if who == PROFILED else 0.0
        last = (lines := read_metrics(output))[-1]
        rewards = [line["reward"] for line in lines if "reward" in line]
        earned = f", mean reward {fmean(rewards):.2f}" if rewards else ""
        say(f"  {who}: {last['seconds']:.1f} s, {cost.gigabytes:.2f} GB{earned}", "dim")
        return last["seconds"], products, cost.seconds, cost.gigabytes, last["step"]

    def race(
        self, method: str, data: Path, side_repeats: NonNegativeInt, max_length: int = 256
    ) -> None:
        repeats = dict.fromkeys((OURS, TUNED), self.settings.repeats) | {PROFILED: 1}
        repeats |= dict.fromkeys((OURS_PLAIN, TUNED_PLAIN, DEFAULTS), side_repeats)
        runs: dict[str, list[tuple[float, ...]]] = {who: [] for who in repeats if repeats[who]}
        for turn in range(max(repeats.values())):
            for who in runs:
                if turn < repeats[who]:
                    runs[who].append(self.train(who, method, data, max_length))
        rows = []
        for who, results in runs.items():
            seconds, products, whole, memory, steps = map(list, zip(*results, strict=True))
            ratios = [theirs / ours[0] for theirs, ours in zip(seconds, runs[OURS], strict=False)]
            cells = (
                spread(seconds),
                spread(products) if any(products) else "",
                spread(ratios, ".2f"),
                spread(whole, ".0f"),
                spread(memory, ".2f"),
            )
            rows.append([who, f"{steps[0]:.0f}", *cells])
        headings = ["steps", "training s", "products s", "times ours", "process s", "peak GB"]
        show_table(["", *headings], rows)

    def sft(self) -> None:
        self.race("sft", self.sft_file, self.settings.side_repeats)
        for who in (OURS, TUNED):
            say(f"Validation perplexity, {who}: {self.perplexity(self.folder / f'sft-{who}'):.3f}")

    @torch.no_grad()
    def perplexity(self, folder: Path) -> float:
        """With plain transformers, in fp32."""
        from transformers import AutoModelForCausalLM

        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), self.template.tokenizer
        loss, tokens = 0.0, 0
        for record in read_data_file(self.test_file).records:
            prompt = self.template.encode_prompt(record.prompt)
            reply = [*tokenizer.encode(record.reply), tokenizer.eot_token]
            ids, labels = (
                torch.tensor([prompt + reply]),
                torch.tensor([[-100] * len(prompt) + reply]),
            )
            loss += model(ids, labels=labels).loss.item() * len(reply)
            tokens += len(reply)
        return math.exp(loss / tokens)

    def pairs(self) -> Iterable[dict[str, str]]:
        records = read_data_file(self.settings.pairs).records[: self.settings.max_rows]
        return (self.row(each, pair=True) for each in records if each.reply != each.rejected)

    def dpo(self) -> None:
        self.race("dpo", self.write("dpo", self.pairs()), self.settings.side_repeats)

    def reward(self) -> None:
        self.race("reward", self.write("reward", self.pairs()), side_repeats=0)

    def grpo(self) -> None:
        """On the SQL task. Each side samples its own replies."""
        if not (self.settings.sql_model.is_dir() and _SQL_ROWS.is_file()):
            raise UserError("GRPO is timed on the SQL task. Run practice.py first.")
        records = read_data_file(_SQL_ROWS, needs_reply=False).records
        rows = (
            {
                "prompt": self.row(record)["prompt"],
                "question": prompt_text(record.prompt),  # ours adds the model's template itself
                "answer": record.answer,
            }
            for record in records[: self.settings.grpo_steps * _GRPO_BATCH]
        )
        self.race("grpo", self.write("grpo", rows), side_repeats=0)

    def tools(self) -> None:
        """GRPO on the cars task. Each side samples its own episodes, and calls the same tool."""
        if not (self.settings.tools_model.is_dir() and _CARS_ROWS.is_file()):
            raise UserError("This part needs the cars task. Run python -m tool_use.cars first.")
        records = read_data_file(_CARS_ROWS, needs_reply=False).records
        rows = (
            {"prompt": prompt_text(record.prompt), "answer": record.answer}
            for record in records[: self.settings.grpo_steps * _GRPO_BATCH]
        )
        self.race("grpo", self.write("tools", rows), side_repeats=0)

    def distill(self) -> None:
        """By reverse KL, on the questions of --data. Each side samples its own replies."""
        records = self.records[: self.settings.distill_steps * self.settings.batch_size]
        rows = ({"prompt": [{"role": "user", "content": prompt_text(r.prompt)}]} for r in records)
        self.race("distill", self.write("distill", rows), side_repeats=0)

    def long(self) -> None:
        """Rows of about 512 tokens, all but the prompt learned, made by joining replies."""
        tokenizer = self.template.tokenizer
        stream = tokenizer.encode(" ".join(record.reply for record in self.records))
        rows = []
        for index in range(LONG_ROWS):
            reply = [stream[(index * 480 + offset) % len(stream)] for offset in range(480)]
            prompt = self.row(self.records[index % len(self.records)])["prompt"]
            rows.append({"prompt": prompt, "completion": tokenizer.decode(reply).strip()})
        self.race("sft", self.write("long", rows), side_repeats=0, max_length=512)

    def sft_model(self) -> Path:
        model = self.folder / f"sft-{OURS}"
        if not model.exists():
            self.train(OURS, "sft", self.sft_file)
        return model

    def generation(self) -> None:
        model = self.sft_model()
        flags = ("--model", model, "--data", self.test_file, "--precision", self.precision)
        rates: dict[str, list[dict[str, float]]] = {"ours": [], "theirs": []}
        for _ in range(self.settings.repeats):
            for side, found in rates.items():
                output = run("-m", "benchmarks.run_generation", "--side", side, *flags).output
                found.append(json.loads(output.splitlines()[-1]))
        rows = []
        for mode in ("greedy", "sampled"):
            ours, theirs = ([each[mode] for each in found] for found in rates.values())
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            rows.append([mode, spread(ours, ".0f"), spread(theirs, ".0f"), spread(ratios, ".2f")])
        show_table(["useful tokens/s", "ours", "model.generate", "ratio"], rows)

    def start_up(self) -> None:
        commands = {
            "sft_train.py --help": (("sft_train.py", "--help"), 0),
            "sft_train.py, a missing file": (("sft_train.py", "--data", self.folder / "none"), 1),
            "import torch": (("-c", "import torch"), 0),
            "from trl import SFTTrainer": (("-c", "from trl import SFTTrainer"), 0),
        }
        repeats = range(self.settings.repeats)
        rows = [
            [name, spread([run(*command, expect=code).seconds for _ in repeats])]
            for name, (command, code) in commands.items()
        ]
        show_table(["", "seconds"], rows)


def main(settings: Settings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(settings, Path(folder))
        for part in settings.parts:
            heading(part)
            getattr(benchmark, part.replace("-", "_"))()


if __name__ == "__main__":
    run_script(main, Settings, __doc__)
