"""Uses the scripts of the checkout that is on the path as a user would, in the working directory.

use.py start     runs every command to its end, and stops a copy of each training run halfway
use.py resume    resumes those copies, and evaluates the finished runs again
"""

import runpy
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

import utils

MACHINE = "--device cpu --precision fp32"
TRAINING = {
    "pretrain": "pretrain.py --data story.txt --n-layer 1 --n-embd 16 --block-size 16",
    "sft": "sft_train.py --data rows.jsonl --model base --learning-rate 1e-2 --val-fraction 0.3",
    "dpo": "dpo_train.py --max-new-tokens 8",
    "dpo-file": "dpo_train.py --data pairs.jsonl --learning-rate 1e-3 --sft-weight 0.5",
    "best-of-n": "dpo_train.py --pairs-from best-of-n --max-new-tokens 8",
    "lora": "sft_train.py --data rows.jsonl --model base --lora-rank 2 --keep-best",
}
EVALUATE = f"evaluate.py --max-new-tokens 8 {MACHINE}"
OTHERS = (
    "data_loader.py --data rows.jsonl --model base --export ids.jsonl",
    EVALUATE,
    f"generate.py --prompt Hi --temperature 1 --seed 3 --model checkpoints/sft {MACHINE}",
    "compare_runs.py",
    "gpt.py --model base",
    f"break_it.py shift-twice dropout --model base --max-steps 2 --max-rows 2 {MACHINE}",
)


def run(command):
    sys.argv = command.split()
    runpy.run_path(str(Path(utils.__file__).with_name(sys.argv[0])), run_name="__main__")


def train(name, folder, flags=""):
    run(f"{TRAINING[name]} --max-steps 6 --log-every 1 {MACHINE} --output-dir {folder} {flags}")


def stop_halfway(name):
    steps = iter(range(1, 7))
    hook = register_optimizer_step_post_hook(
        lambda *_: signal.raise_signal(signal.SIGTERM) if next(steps) == 3 else None
    )
    try:
        train(name, f"stopped/{name}")
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGTERM, stop
    hook.remove()


if __name__ == "__main__":
    if sys.argv[1] == "start":
        for name in TRAINING:
            train(name, f"checkpoints/{name}")
            stop_halfway(name)
        for command in OTHERS:
            print(f"$ {command}")
            run(command)
    else:
        for name in TRAINING:
            train(name, f"stopped/{name}", "--resume")
            train(name, f"checkpoints/{name}", "--resume")
        run(f"{EVALUATE} --output-dir again")
        run("compare_runs.py --output-dir again")
