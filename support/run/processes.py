"""Hugging Face accelerate, set up so that one loop serves one process or many.

With one process each method is the plain PyTorch call of the same name. With several, each takes
its share of a step's batches, and their gradients and metrics are added up.
"""

import atexit
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from support.console import counting
from support.errors import UserError
from support.fast.packing import Relay
from support.lm.devices import Machine, set_up_machine
from support.lm.models import Model
from support.outputs import beside
from support.settings import TrainSettings

Batch = TypeVar("Batch")
Item = TypeVar("Item")
Result = TypeVar("Result")

TOKENS_ON_CUDA, TOKENS_ELSEWHERE = 16_384, 1_280  # in a pass. GPT-2 needs over 1 MB for each.


class Processes:
    def __init__(self, settings: TrainSettings, can_shard: bool = True) -> None:
        # LoRA has no large gradients to make again, and is chosen to save memory.
        machine = set_up_machine(settings, spare_memory=bool(settings.lora_rank))
        self.settings = settings
        self.accelerator = _start_accelerate(machine, settings)
        self.count: int = self.accelerator.num_processes
        self.is_main: bool = self.accelerator.is_main_process
        kind = self.accelerator.distributed_type.value
        self.sharding = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed"}.get(kind)
        if os.environ.get("ACCELERATE_USE_FSDP") == "true" and not self.sharding:
            raise UserError("accelerate runs FSDP only on GPUs. Launch without its config file.")
        if self.sharding and not can_shard:
            raise UserError(
                f"This script does not run under {self.sharding}. Launch with torchrun."
            )
        if self.sharding and settings.load_in_4bit:
            raise UserError(f"--load-in-4bit does not work with {self.sharding}. Drop one.")
        if self.accelerator.use_distributed:
            machine = Machine(self.accelerator.device, machine.bf16, machine.fp16)
        self.machine = machine
        self.model: Model = None  # as it is underneath any wrapper
        self._wrapped: Model = None
        self.optimizer: Any = None
        self._has_gradient = False
        self.ready_at = time.perf_counter()

    def prepare(self, model: Model, optimizer: Any) -> tuple[Model, Any]:
        """Wrap both as the launcher asked: in DDP, FSDP, DeepSpeed, or not at all."""
        self.model = model
        if self.accelerator.use_distributed and not self.sharding:
            model = Relay(model)
        self._wrapped, self.optimizer = self.accelerator.prepare(model, optimizer)
        self.ready_at = time.perf_counter()  # a run's clock leaves out the loading
        return self._wrapped, self.optimizer

    @property
    def trained_weights(self) -> dict[str, Tensor]:
        return {name: w for name, w in self.model.named_parameters() if w.requires_grad}

    def my_share(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, bool]]:
        """This process's batches, and whether each counts. All must call the model equally often,
        so one that runs short repeats a batch."""
        for start in range(0, len(batches), self.count):
            index = start + self.accelerator.process_index
            counts = index < len(batches)
            is_last = self.accelerator.sync_gradients = start + self.count >= len(batches)
            wait = not (is_last or self.sharding)  # DDP need only exchange a step's final sum
            with self.accelerator.no_sync(self._wrapped) if wait else nullcontext():
                yield batches[index if counts else start], counts

    def backward(self, loss: Tensor) -> None:
        """The wrappers average gradients over processes. Ours are shares, and must add up."""
        weight = self.count * (self.settings.grad_accum if self.sharding == "DeepSpeed" else 1)
        self.accelerator.backward(loss * weight)
        self._has_gradient = True

    def start_over_if_overflowed(self) -> bool:
        """If the step's gradient overflowed fp16, drop it and halve the loss scale.

        Left alone, the scaler would skip the step, and a short run could lose all of its steps. A
        gradient that overflows unscaled stays, so that the run stops.
        """
        if not (self.machine.fp16 and self._has_gradient):
            return False
        if self.sharding == "DeepSpeed":  # it has done both, or stopped the run itself
            return not self._wrapped.was_step_applied()
        scale = self.accelerator.scaler.get_scale()
        [norm] = self.sum([float(torch.nn.utils.get_total_norm(self._gradients()))])
        if math.isfinite(norm) or scale <= 1:
            return False
        self.optimizer.zero_grad()
        self.accelerator.scaler.update(scale / 2)
        return True

    def clip_gradients(self, limit: float) -> float:
        """Returns the norm before clipping, with any fp16 loss scale taken out."""
        if not self._has_gradient:  # then it is zero. AdamW would take None as no step at all.
            for weight in self._wrapped.parameters():
                if weight.requires_grad and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            if self.accelerator.scaler:  # it sets itself up at its first use
                self.accelerator.scaler.scale(torch.zeros((), device=self.machine.device))
        self._has_gradient = False
        if self.sharding:
            return float(self.accelerator.clip_grad_norm_(self._wrapped.parameters(), limit))
        self.accelerator.unscale_gradients()
        # A CPU adds up a tensor's squares one by one, and a large sum rounds the later ones away.
        chunks = [chunk for whole in self._gradients() for chunk in whole.flatten().split(2**18)]
        norm = torch.nn.utils.get_total_norm(chunks)
        torch.nn.utils.clip_grads_with_norm_(self._wrapped.parameters(), limit, norm)
        return float(norm)

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._wrapped.parameters() if weight.grad is not None]

    def sum(self, values: list[float]) -> list[float]:
        """Each value, added up over the processes."""
        if self.count == 1:
            return values
        own = torch.tensor(values, dtype=torch.float64, device=self.accelerator.device)
        return self.accelerator.reduce(own, "sum").tolist()

    def map(
        self, function: Callable[[Batch], Result], batches: Sequence[Batch], title: str = ""
    ) -> list[Result]:
        """function(batch) for every batch, with the work shared out. All get every result."""
        own = []
        with counting(title, math.ceil(len(batches) / self.count) if title else 0) as advance:
            for batch, _ in self.my_share(batches):
                own.append(function(batch))
                advance(1)
        in_turns = zip(*self._gather(own), strict=True)
        return [result for turn in in_turns for result in turn][: len(batches)]

    def from_main(self, value: Result) -> Result:
        """The main process's value, on every process."""
        return self._gather(value if self.is_main else None)[0]

    def gather_weights(self) -> dict[str, Tensor]:
        """Every weight, whole, on the main process. All processes must call this."""
        if self.sharding:
            return self.accelerator.get_state_dict(self._wrapped)
        return dict(self.model.named_parameters())

    def _gather(self, value: Any) -> list[Any]:
        from accelerate.utils import gather_object

        return gather_object([value]) if self.count > 1 else [value]


def _start_accelerate(machine: Machine, settings: TrainSettings) -> Any:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState, PartialState

    # Its settings are global, and an earlier run in this process may have had others.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if machine.device.type == "cpu":  # else DeepSpeed's processes would each think itself alone
        PartialState(cpu=True)
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":  # a sharded save would hold a pickle
        os.environ["FSDP_STATE_DICT_TYPE"] = "FULL_STATE_DICT"
    # Machine.autocast does bf16, except under DeepSpeed, which turns autocast off.
    precision = "fp16" if machine.fp16 else "bf16" if machine.bf16 and deepspeed else "no"
    accelerator = Accelerator(
        cpu=machine.device.type != "cuda" and not (deepspeed or machine.fp16),
        device_placement=False,
        mixed_precision=precision,
        log_with=settings.report_to,
        project_dir=beside(settings.output_dir, "logs"),  # TensorBoard's files name the machine
    )
    accelerator.gradient_accumulation_steps = 1  # the loops weigh each batch themselves
    if deepspeed:  # it clips and steps inside its backward call, so it must be told how
        accelerator.state.deepspeed_plugin.deepspeed_config.update(
            train_micro_batch_size_per_gpu=settings.batch_size,
            gradient_accumulation_steps=settings.grad_accum,
            gradient_clipping=settings.grad_clip,
        )
        from transformers.integrations import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()  # else every from_pretrained shards, and waits for all ranks
        warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    if accelerator.use_distributed:
        atexit.register(_leave_process_group)
    return accelerator


def _leave_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        # The group's threads need the GIL to free their last tensors. One that asks for it once
        # Python is shutting down aborts the process, so they get their turn now.
        time.sleep(0.5)


# An optimizer step is divided into forward passes, whose gradients add up to the step's. A batch of
# long rows is divided further, by its items' `tokens`, so memory stays in bounds.


class MicroBatch(list[Item]):
    """The items of one forward pass. Its mean loss, times `share_of_step`, is its part of the
    mean over the `whole_step`. An item counts once, unless it has a `weight`."""

    def __init__(
        self, items: Iterable[Item], whole_step: Sequence[Item], share_of_step: float
    ) -> None:
        super().__init__(items)
        self.whole_step, self.share_of_step = whole_step, share_of_step


def micro_batches(
    items: Sequence[Item], batch_size: int, max_tokens: int, whole_step: Sequence[Item]
) -> list[MicroBatch[Item]]:
    total = _weight(whole_step)
    batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    parts = (part for batch in batches for part in _within(batch, max_tokens))
    return [MicroBatch(part, whole_step, _weight(part) / total) for part in parts]


def _within(items: Sequence[Item], max_tokens: int) -> Iterator[Sequence[Item]]:
    """An item that is longer than that goes alone."""
    start, tokens = 0, 0
    for place, item in enumerate(items):
        tokens += getattr(item, "tokens", 0)
        if tokens > max_tokens and place > start:
            yield items[start:place]
            start, tokens = place, getattr(item, "tokens", 0)
    yield items[start:]


def _weight(items: Sequence[Any]) -> float:
    return sum(getattr(item, "weight", 1) for item in items)
