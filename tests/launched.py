"""What test_processes.py launches: several runs in each process, to pay for start-up once."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
from accelerate import DistributedType, PartialState
from conftest import pretrain, signal_during, trim_extras

from dpo_train import train_dpo
from grpo_train import train_grpo
from rejection_train import train_rejection
from reward_train import train_reward
from sft_train import train_sft
from support.errors import Stopped


def train(method, data, model=None, output_dir="out", **options):
    if method == "pretrain":
        return pretrain(data, output_dir, **options)
    if method == "sft":
        return train_sft(data, output_dir, model=model, **options)
    later = {"dpo": train_dpo, "reward": train_reward, "grpo": train_grpo}
    later["rejection"] = train_rejection
    return later[method](model, output_dir, data, **options)


def pass_for_gpus():
    """accelerate turns FSDP on only for GPUs, though FSDP itself also runs on CPUs."""
    set_device = PartialState.set_device

    def then_pretend(state):
        set_device(state)
        state.distributed_type = DistributedType.MULTI_GPU

    PartialState.set_device = then_pretend


if __name__ == "__main__":
    trim_extras(pytest.MonkeyPatch())
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        pass_for_gpus()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        # Else it spends minutes compiling a faster all-reduce for CPUs.
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    for job in json.loads(Path(sys.argv[1]).read_bytes()):
        if stop_at := job.pop("stop_at", None):
            # One process alone is told to stop. The other must follow it.
            with signal_during(stop_at if os.environ["RANK"] == "1" else -1), suppress(Stopped):
                train(**job)
                sys.exit("The run did not stop.")
        train(**job, resume=bool(stop_at))
