"""Our sampler against llama.cpp's, on the SQL task in fp32: python -m benchmarks.sampling

Run practice.py first, and have llama-server and llama-quantize on the path. Each side samples
groups of replies as a training step does, at temperature 1 and with no top-k. The sides take turns,
each in a process of its own, and loading is not timed. Run nothing else meanwhile.
"""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from pydantic import PositiveInt

from benchmarks.processes import PROJECT, run, spread, unpack
from benchmarks.servers import free_port, serving
from support.cli import run_script
from support.console import say, show_table
from support.errors import UserError
from support.lm.templates import Template
from support.rows.reading import read_data_file
from support.settings import Checked
from utils import load_tokenizer

Ids = list[list[int]]
GROUP_SIZE, MAX_NEW_TOKENS = 8, 64


class Timed(NamedTuple):
    seconds: float
    replies: Ids
    products: float = 0.0  # the seconds in matrix products, where they are known


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    model: Path = Path("reports/practice/sft")
    """A model that was trained with the instruction template."""
    data: Path = Path("sql/practice.jsonl")
    """The prompts."""
    commits: tuple[str, ...] = ()
    """Commits, branches or tags to time as well as the working tree."""
    batch_size: PositiveInt = 16
    """Prompts in a step."""
    steps: PositiveInt = 1
    """Steps in a run."""
    repeats: PositiveInt = 3
    """Runs of each side."""
    server_flags: str = "--parallel 64 --ctx-size 8192 --kv-unified --cache-ram 0"
    """For llama-server."""


def ours(code: Path, model: Path, prompts: Path) -> Timed:
    flags = ("--model", model, "--prompts", prompts)
    sizes = ("--group-size", GROUP_SIZE, "--max-new-tokens", MAX_NEW_TOKENS)
    cost = run("-m", "benchmarks.run_sampling", *flags, *sizes, cwd=code)
    return Timed(*json.loads(cost.output.splitlines()[-1]))


def theirs(file: Path, steps: list[Ids], flags: str) -> Timed:
    """One request holds a step's prompts. The server reads each once, and batches the replies."""
    options = {"samplers": ["temperature"], "temperature": 1.0, "n_predict": MAX_NEW_TOKENS}
    options |= {"return_tokens": True, "response_fields": ["tokens"]}
    port = free_port()
    command = f"llama-server --port {port} --threads {torch.get_num_threads()} {flags}".split()
    with serving([*command, "--model", file], port, "health", folder=file.parent) as call:
        call("completion", prompt=steps[0], **options)
        replies, start = [], time.perf_counter()
        for step in steps[1:]:
            answers = call("completion", prompt=step, n_cmpl=GROUP_SIZE, **options)
            replies += [answer["tokens"] for answer in answers]
        return Timed(time.perf_counter() - start, replies)


def _distinct(replies: Ids) -> float:
    """How many different replies a group has. Sides that sample alike agree on this."""
    groups = (replies[first : first + GROUP_SIZE] for first in range(0, len(replies), GROUP_SIZE))
    return fmean(len(set(map(tuple, group))) for group in groups)


def main(settings: Settings) -> None:
    if not (shutil.which("llama-server") and shutil.which("llama-quantize")):
        raise UserError("This needs llama-server and llama-quantize. Install llama.cpp.")
    model, size = settings.model.absolute(), settings.batch_size
    template = Template("instruction", load_tokenizer(str(model)))
    records = read_data_file(settings.data, needs_reply=False).records[: settings.steps * size + 2]
    ids = [template.encode_prompt(record.prompt) for record in records]
    steps = [ids[:2], *(ids[first : first + size] for first in range(2, len(ids), size))]

    with tempfile.TemporaryDirectory() as scratch:
        prompts, full, small = (Path(scratch, name) for name in ("ids", "f32.gguf", "q8.gguf"))
        prompts.write_text(json.dumps(steps), encoding="utf-8")  # the first step is to warm up
        run("export.py", "--model", model, "--output", full)
        subprocess.run(["llama-quantize", full, small, "Q8_0"], capture_output=True, check=True)
        sides: dict[str, Callable[[], Timed]] = {"ours": partial(ours, PROJECT, model, prompts)}
        for commit in settings.commits:
            sides[commit] = partial(ours, unpack(commit, Path(scratch, commit)), model, prompts)
        sides["llama.cpp"] = partial(theirs, full, steps, settings.server_flags)
        sides["llama.cpp, 8 bits"] = partial(theirs, small, steps, settings.server_flags)

        runs: dict[str, list[Timed]] = {name: [] for name in sides}
        for _ in range(settings.repeats):
            for name, side in sides.items():
                runs[name].append(side())
                say(f"  {name}: {runs[name][-1].seconds:.1f} s", "dim")

    rows = []
    for name, found in runs.items():
        seconds, replies = [each.seconds for each in found], found[0].replies
        ratios = [each / own.seconds for each, own in zip(seconds, runs["ours"], strict=True)]
        limit = spread([each.products for each in found]) if found[0].products else ""
        alike = f"{len(replies)}", f"{fmean(map(len, replies)):.1f}", f"{_distinct(replies):.1f}"
        rows.append([name, spread(seconds), limit, spread(ratios, ".2f"), *alike])
    headings = ["seconds", "products", "times ours", "replies", "tokens each", "distinct of 8"]
    show_table(["", *headings], rows)


if __name__ == "__main__":
    run_script(main, Settings, __doc__)
