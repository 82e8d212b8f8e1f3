"""Times the sampler of the commit that it runs in. benchmarks/sampling.py starts it."""

import json
import time
from pathlib import Path

import torch
import tyro

from benchmarks.products import timed_products
from support.fast.allocator import keep_freed_memory
from support.lm.devices import Machine
from support.lm.models import load_model
from support.lm.templates import Template
from utils import Sampling, generate_tokens, load_tokenizer


def main(model: str, prompts: Path, group_size: int, max_new_tokens: int) -> None:
    """`prompts` holds a list of steps, and each step is a list of prompts as token ids."""
    keep_freed_memory()
    template = Template("none", load_tokenizer(model))
    policy = load_model(model, template, Machine(torch.device("cpu"), False), quiet=True)
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=1.0)
    warm_up, *steps = json.loads(prompts.read_bytes())
    generate_tokens(policy, warm_up, template.stop_ids, sampling, seed=0)

    replies, start = [], time.perf_counter()
    with timed_products() as products:
        for seed, step in enumerate(steps):
            rows = [prompt for prompt in step for _ in range(group_size)]
            replies += generate_tokens(policy, rows, template.stop_ids, sampling, seed)
    print(json.dumps([time.perf_counter() - start, replies, sum(products)]))


if __name__ == "__main__":
    tyro.cli(main)
