"""The settings that several scripts share, and the values that make sense for each.

A script that has no use for one of a group's settings declares it again as a ClassVar. It then has
a fixed value, and no flag.
"""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from importlib.util import find_spec
from math import inf
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

from support.errors import UserError

GPT2 = "openai-community/gpt2"
PRETRAIN_DIR = Path("checkpoints/pretrain")
SFT_DIR = Path("checkpoints/sft")
DPO_DIR = Path("checkpoints/dpo")
REWARD_DIR = Path("checkpoints/reward")
GRPO_DIR = Path("checkpoints/grpo")
# The tutorial's checkpoints in the order that they are made, and the script that makes each.
STAGES = {PRETRAIN_DIR: "pretrain.py", SFT_DIR: "sft_train.py", DPO_DIR: "dpo_train.py"}
LATER_STAGES = {REWARD_DIR: "reward_train.py", GRPO_DIR: "grpo_train.py"}

TemplateName = Literal["instruction", "chatml", "model", "none"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Schedule = Literal["cosine", "linear"]

# (test, what to ask for, the settings that it applies to). NaN fails every test.
_RULES: list[tuple[Callable[[float], bool], str, str]] = [
    (
        lambda value: value >= 1,
        "1 or more",
        "batch_size grad_accum max_steps log_every eval_every num_pairs max_new_tokens "
        "max_rows row repeats save_every keep_last n_layer n_head n_embd eval_windows "
        "num_iterations",
    ),
    (lambda value: value >= 2, "2 or more", "max_length num_samples block_size group_size"),
    (lambda value: 0 < value < inf, "above 0", "learning_rate epochs beta grad_clip epsilon"),
    (
        lambda value: 0 <= value < inf,
        "0 or more",
        "warmup_steps weight_decay lora_rank temperature top_k sft_weight side_repeats",
    ),
    (lambda value: 0 <= value < 1, "at least 0 and below 1", "val_fraction momentum"),
    (lambda value: 0 <= value < 0.5, "at least 0 and below 0.5", "label_smoothing"),
    (lambda value: 0 < value <= 1, "above 0 and at most 1", "top_p"),
    (lambda value: 0 <= value < 2**32, "from 0 to 4294967295", "seed"),
]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Unset(float):
    """A default that the run may overrule. Unlike None, it is a number to programs that read it."""


def flag_values(settings: Any) -> dict[str, Any]:
    """The settings as a run records them, with None for one that was left unset."""
    values = asdict(settings)
    return values | {name: None for name, value in values.items() if isinstance(value, Unset)}


def _as_declared(name: str, value: Any, annotation: Any) -> Any:
    """A value from Python, held to what its flag would take."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    kind, wanted = kinds[0], ""
    if value is None and (NoneType in kinds or get_origin(kind) is not Literal):
        return value
    if get_origin(kind) is tuple and get_args(kind)[0] in (str, Path):
        items = [value] if isinstance(value, str | Path) else value
        return tuple(_as_declared(name, item, get_args(kind)[0]) for item in items)
    if get_origin(kind) is Literal and value not in get_args(kind):
        wanted = f"one of: {', '.join(map(str, get_args(kind)))}"
    elif kind is bool and value not in (True, False):
        wanted = "True or False"
    elif kind in (int, float) and not isinstance(value, Real):
        wanted = "a number"
    elif kind is int and value % 1:
        wanted = "a whole number"
    if wanted:
        raise UserError(f"{flag(name)} is {value!r}. Make it {wanted}.")
    if kind is Path:  # no shell expands a ~ in a config file, or on Windows
        return Path(os.path.expanduser(value))  # noqa: PTH111 (never raises)
    if kind is str and isinstance(value, Path):
        return str(value)
    return int(value) if kind is int else value


@dataclass(kw_only=True)
class Checked:
    """Refuses a senseless value as soon as the settings are made, before anything loads."""

    may_be_zero: ClassVar[tuple[str, ...]] = ()  # for these, 0 turns something off

    def __post_init__(self) -> None:
        for each in fields(self):
            setattr(self, each.name, _as_declared(each.name, getattr(self, each.name), each.type))
        for is_sensible, wanted, names in _RULES:
            for name in names.split():
                value = getattr(self, name, None)
                is_off = value == 0 and name in self.may_be_zero
                if value is not None and not is_off and not is_sensible(value):
                    raise UserError(f"{flag(name)} is {value}. Make it {wanted}.")


@dataclass(kw_only=True)
class DataSettings(Checked):
    """Which rows to read, how they become tokens, and which to hold out."""

    data: Path | None = None
    """Files, a folder, or a Hugging Face data set as OWNER/NAME:SPLIT. By default what the model
    was trained on, else the shipped file."""
    more_data: tuple[Path, ...] = ()
    """Further data to read after --data. Giving --data several names says the same."""
    prompt_column: str | None = None
    """The key or column that holds the prompt, if its name is not recognised."""
    response_column: str | None = None
    """The key or column that holds the reply. On a file with no prompt, it is read as text."""
    chosen_column: str | None = None
    """The key or column that holds the better reply of a pair."""
    rejected_column: str | None = None
    """The key or column that holds the worse reply of a pair."""
    skip_bad_rows: bool = False
    """Count faulty rows and go on without them."""
    ignore_keys: tuple[str, ...] = ()
    """Keys to pass over, such as a "label" or "weight" that says nothing about what to learn."""
    system: str | None = None
    """The system prompt for rows that have none. By default as the model was trained."""
    max_length: int | None = None
    """Most tokens in an example. By default as the model was trained, else 256."""
    template: TemplateName | None = None
    """How turns become text. By default the model's, else chatml for several turns, else
    instruction."""
    template_completions: bool | None = field(default=None, metadata={"older": False})
    """Whether prompt/completion rows get the template too. By default if you pass --template, or
    if they did when the model was trained."""
    val_fraction: float | None = None
    """Share of prompts to hold out; 0 trains on all. By default as the model was, else 0.1."""
    val_data: Path | None = None
    """Hold out this file instead of a share of --data."""

    def __post_init__(self) -> None:
        if isinstance(self.data, list | tuple):
            self.data, *rest = self.data or [None]
            self.more_data = (*rest, *self.more_data)
        super().__post_init__()
        if self.more_data and not self.data:
            raise UserError("--more-data adds to --data. Pass that too.")
        if self.val_data and self.val_fraction:
            raise UserError("--val-data and --val-fraction both say what to hold out. Pass one.")

    @property
    def sources(self) -> list[Path]:
        return [self.data, *self.more_data] if self.data else []


@dataclass(kw_only=True)
class MachineSettings(Checked):
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto takes CUDA, then Apple's MPS, then the CPU."""
    precision: Precision = "auto"
    """Type for matrix products. auto takes bf16 where the hardware has it, else fp16 on CUDA, else
    fp32."""
    seed: int = 0
    """Fixes the order of the data and every random draw."""


@dataclass(kw_only=True)
class TrainSettings(DataSettings, MachineSettings):
    """What the training loops share."""

    default_rate: ClassVar[float] = 1e-4
    can_shard: ClassVar[bool] = True

    output_dir: Path = SFT_DIR
    """Where the trained model goes."""
    epochs: float = 1.0
    """Passes over the training data."""
    max_steps: int | None = None
    """Take exactly this many optimizer steps, in place of --epochs."""
    batch_size: int = 8
    """Examples (for DPO, pairs) in one forward pass of one process."""
    grad_accum: int = 1
    """Batches whose gradients add up to one optimizer step."""
    learning_rate: float | None = None
    """The peak learning rate. By default 1e-4, or 1e-3 with LoRA."""
    warmup_steps: int | None = 10
    """Steps over which the learning rate climbs to its peak."""
    schedule: Schedule = "cosine"
    """How the learning rate then falls towards zero."""
    weight_decay: float = 0.01
    """AdamW's pull of the weight matrices towards zero."""
    grad_clip: float = 1.0
    """A gradient longer than this is scaled down to it."""
    log_every: int = 10
    """Steps between lines of metrics."""
    eval_every: int | None = None
    """Steps between checks on held-out data. By default three checks, evenly spaced."""
    keep_best: bool = False
    """End with the weights of the check that had the lowest held-out loss."""
    save_every: int | None = None
    """Steps between saves for --resume. Ctrl-C and SIGTERM always save."""
    keep_last: int = 2
    """How many saves to keep."""
    resume: bool = False
    """Go on from the last save in --output-dir."""
    report_to: Literal["tensorboard", "wandb"] | None = None
    """Also send the metrics there."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank and freeze the rest; 0 trains every weight."""
    gradient_checkpointing: bool = False
    """Use less memory, by running each layer again in the backward pass."""
    load_in_4bit: bool = False
    """QLoRA: hold the frozen weights in 4 bits. Needs --lora-rank."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.load_in_4bit and not self.lora_rank:
            raise UserError("4-bit weights cannot be trained. Add adapters with --lora-rank 8.")
        _require("--report-to", self.report_to)
        _require("--lora-rank", "peft" if self.lora_rank else None)
        _require("--load-in-4bit", "bitsandbytes" if self.load_in_4bit else None)

    @property
    def num_epochs(self) -> float:
        return self.epochs

    @property
    def peak_rate(self) -> float:
        """Adapters start from zero, and need ten times the rate."""
        return self.learning_rate or self.default_rate * (10 if self.lora_rank else 1)


def _require(flag: str, package: str | None) -> None:
    if package and not find_spec(package):
        raise UserError(f"{flag} needs the {package} package. Run: pip install {package}")
