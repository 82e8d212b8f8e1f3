"""Writes and reads the tensors of a save: weights, optimizer, loss scale and random state."""

import os
import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from support.errors import UserError, first_line, is_out_of_memory
from support.lm.models import save_description
from support.lm.templates import Template
from support.run.processes import Processes

_FORCED = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def _trains_everything(processes: Processes) -> bool:
    return not processes.settings.lora_rank


def _weights_file(folder: Path, processes: Processes) -> Path:
    return folder / ("model.safetensors" if _trains_everything(processes) else "lora.safetensors")


def write_state(
    folder: Path, processes: Processes, template: Template, alone: bool = False
) -> None:
    """`alone`, one process writes for all. Unless they shard, each holds the whole state."""
    from safetensors.torch import save_file

    # accelerate would write the frozen weights too, and under its wrappers' names.
    with processes.accelerator.register_save_state_pre_hook(lambda _, weights, __: weights.clear()):
        processes.accelerator.save_state(str(folder))
    if alone:
        _stand_in_for_others(folder, processes)
    if (processes.is_main or alone) and not processes.sharding:
        weights = {name: w.detach().contiguous() for name, w in processes.trained_weights.items()}
        save_file(weights, _weights_file(folder, processes), metadata={"format": "pt"})
        if _trains_everything(processes):  # then the save is a model folder as well
            save_description(processes.model, template, folder, processes.settings.system)


def _stand_in_for_others(folder: Path, processes: Processes) -> None:
    own = folder / f"random_states_{processes.accelerator.process_index}.pkl"
    for other in {folder / f"random_states_{i}.pkl" for i in range(processes.count)} - {own}:
        shutil.copyfile(own, other)
    if not processes.is_main:  # accelerate leaves this file to the main process
        torch.save(processes.optimizer.state_dict(), folder / "optimizer.bin")


def read_state(folder: Path, processes: Processes) -> None:
    with _naming_damage(folder):
        _check_random_state(folder, processes)
        with (
            processes.accelerator.register_load_state_pre_hook(lambda models, _: models.clear()),
            _only_tensors(processes),
        ):
            processes.accelerator.load_state(str(folder))
    if not processes.sharding:
        read_weights(folder, processes)


def read_weights(folder: Path, processes: Processes) -> None:
    """Into the model that is there, a tensor at a time."""
    if processes.sharding:  # only the launcher knows where each shard goes
        return read_state(folder, processes)
    with _naming_damage(folder), open_unmapped(_weights_file(folder, processes)) as saved:
        for name, weight in processes.trained_weights.items():
            weight.detach().copy_(saved.get_tensor(name))


def open_unmapped(path: Path) -> Any:
    """All that was read of a mapped file would stay in memory until the file is closed."""
    return safe_open(path, "pt", backend="pread")


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file raises errors of many kinds
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{folder} does not load ({first_line(error)}). Delete it to use the save before it."
        ) from None


def _check_random_state(folder: Path, processes: Processes) -> None:
    """accelerate goes on without a word if this file does not load."""
    from accelerate.utils import load

    with _only_tensors(processes):
        states = load(folder / f"random_states_{processes.accelerator.process_index}.pkl")
    random.Random().setstate(states["random_state"])
    np.random.RandomState().set_state(states["numpy_random_seed"])
    torch.Generator().set_state(states["torch_manual_seed"])


@contextmanager
def _only_tensors(processes: Processes) -> Iterator[None]:
    """DeepSpeed asks torch.load to run whatever a file holds. Allow only its own plain classes."""
    allowed: list[type] = []
    if processes.sharding == "DeepSpeed":
        from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
        from deepspeed.runtime.zero.config import ZeroStageEnum

        allowed = [DynamicLossScaler, LossScaler, ZeroStageEnum]
    earlier = os.environ.get(_FORCED, "0")
    os.environ[_FORCED] = "1"
    try:
        with torch.serialization.safe_globals(list(allowed)):
            yield
    finally:
        os.environ[_FORCED] = earlier
