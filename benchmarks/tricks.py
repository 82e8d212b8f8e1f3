"""What each speed-up is worth: python -m benchmarks.tricks

Times the same few training steps with one speed-up at a time taken out. The line for "nothing"
shows the noise.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.processes import spread
from data_loader import Batch, in_groups, make_batch
from dpo_pairs import build_pairs
from support.cli import run_script
from support.console import show_table
from support.fast.matmul import onednn_is_faster
from support.fast.packing import Packing, pack
from support.lm.devices import set_up_machine
from support.lm.models import Model, load_model
from support.lm.templates import Template
from support.rows.reading import SHIPPED_PAIRS, read_data_file
from support.settings import GPT2, MachineSettings, Precision
from utils import compute_token_log_probs, load_tokenizer

STEPS = 7
EVERY_POSITION = "logits only where a token is learned"


@dataclass(frozen=True, kw_only=True)
class Settings:
    pairs: Path = SHIPPED_PAIRS
    """An SFT step reads the chosen side of 8 of these, and a DPO step both sides."""
    precision: Precision = "auto"
    """Type for matrix products."""


def pack_apart(input_ids: Tensor, learned: Tensor) -> Packing:
    """Rows are given different ids while they are packed, so that none shares a beginning."""
    packing = pack(input_ids + 10**6 * torch.arange(len(input_ids))[:, None], learned)
    return packing._replace(tokens=packing.tokens % 10**6)


@contextmanager
def python_gelu(model: Model) -> Iterator[None]:
    from transformers.activations import NewGELUActivation

    with ExitStack() as stack:
        for block in model.transformer.h:
            stack.enter_context(patch.object(block.mlp.act, "forward", NewGELUActivation().forward))
        yield


def main(settings: Settings) -> None:
    machine = set_up_machine(MachineSettings(device="cpu", precision=settings.precision))
    template = Template("instruction", load_tokenizer())
    model = load_model(GPT2, template, machine)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    groups = in_groups(build_pairs(read_data_file(settings.pairs).records, template, 256), 8)[
        :STEPS
    ]
    sft = [make_batch([pair.chosen for pair in group]) for group in groups]
    dpo = [make_batch([side for p in group for side in (p.chosen, p.rejected)]) for group in groups]

    def step_seconds(batch: Batch, every_position: bool) -> float:
        if every_position:
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            batch = batch | {"labels": labels}
        start = time.perf_counter()
        with machine.autocast():
            log_probs = compute_token_log_probs(model, **batch)
        (-log_probs.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    without: dict[str, Callable[[], AbstractContextManager[Any]]] = {
        "nothing": nullcontext,  # first, so that its untimed steps warm the normal step up
        "shared beginnings": lambda: patch("support.fast.output_layer.pack", pack_apart),
        EVERY_POSITION: nullcontext,
        "the fused GELU": lambda: python_gelu(model),
        "fused AdamW": lambda: patch.dict(optimizer.param_groups[0], fused=False),
        "the whole packed path": lambda: patch("utils.can_pack", return_value=False),
    }
    if onednn_is_faster() and not machine.bf16:
        without["oneDNN on AMD"] = lambda: patch(
            "support.fast.matmul.onednn_is_faster", lambda: False
        )

    def measure(name: str, batch: Batch) -> float:
        with without[name]():
            return step_seconds(batch, name == EVERY_POSITION)

    def slowdown(name: str, batch: Batch) -> float:
        """The two steps run back to back, since a machine's speed drifts."""
        measure(name, batch)  # untimed: compiles kernels and grows the heap
        return measure(name, batch) / step_seconds(batch, every_position=False)

    rows = [
        [name, *(spread([slowdown(name, b) for b in batches], ".2f") for batches in (sft, dpo))]
        for name in without
    ]
    show_table(["taken out", "SFT step, times as long", "DPO step, without the reference"], rows)


if __name__ == "__main__":
    run_script(main, Settings, __doc__)
