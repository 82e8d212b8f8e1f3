"""Times one way of generating replies, in a process of its own. benchmarks/speed.py starts it."""

import json
import time
from pathlib import Path
from typing import Literal

import torch
import tyro
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.fast.allocator import keep_freed_memory
from support.lm.devices import Machine
from support.lm.models import load_model
from support.lm.templates import Template
from utils import Sampling, generate_replies, load_tokenizer

MAX_NEW_TOKENS = 80
BATCH_SIZES = (16, 32, 64, 128)
WARM_UP = 16  # prompts that each side first answers untimed, which reads the weights from disk


def ours(folder: str, prompts: list[str], precision: Literal["fp32", "bf16"]) -> dict[str, float]:
    machine = Machine(torch.device("cpu"), precision == "bf16")
    template = Template("none", load_tokenizer(folder))
    model, rates = load_model(folder, template, machine, quiet=True), {}
    with machine.autocast():
        generate_replies(model, template, prompts[:WARM_UP], Sampling(max_new_tokens=2))
    for mode, temperature in (("greedy", 0.0), ("sampled", 1.0)):
        sampling = Sampling(max_new_tokens=MAX_NEW_TOKENS, temperature=temperature, top_k=50)
        start = time.perf_counter()
        with machine.autocast():
            replies = generate_replies(model, template, prompts, sampling, seed=0)
        rates[mode] = sum(map(len, replies)) / (time.perf_counter() - start)
    return rates


def theirs(folder: str, prompts: list[str], precision: Literal["fp32", "bf16"]) -> dict[str, float]:
    """model.generate with sorted prompts, weights stored in `precision`, at its best batch size."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(prompts[:WARM_UP], padding=True, return_tensors="pt")
    model.generate(**batch, max_new_tokens=2)
    prompts = sorted(prompts, key=lambda prompt: len(tokenizer.encode(prompt)))
    rates = {"greedy": 0.0, "sampled": 0.0}
    for mode in rates:
        for size in BATCH_SIZES:
            torch.manual_seed(0)
            useful, start = 0, time.perf_counter()
            for first in range(0, len(prompts), size):
                batch = tokenizer(prompts[first : first + size], padding=True, return_tensors="pt")
                options = {"do_sample": True, "top_k": 50} if mode == "sampled" else {}
                output = model.generate(**batch, max_new_tokens=MAX_NEW_TOKENS, **options)
                ends = output[:, batch["input_ids"].shape[1] :] == tokenizer.eos_token_id
                useful += int((ends.cumsum(dim=1) - ends.long() == 0).sum())  # up to the first end
            rates[mode] = max(rates[mode], useful / (time.perf_counter() - start))
    return rates


def main(
    side: Literal["ours", "theirs"], model: str, data: Path, precision: Literal["fp32", "bf16"]
) -> None:
    keep_freed_memory()  # both sides get our allocator settings
    prompts = [json.loads(line)["prompt"] for line in data.read_bytes().splitlines()]
    print(json.dumps((ours if side == "ours" else theirs)(model, prompts, precision)))


if __name__ == "__main__":
    tyro.cli(main)
