"""The settings that several scripts share, and the values that make sense for each.

Settings are frozen. A default that depends on the data, the model or another setting is None until
`load_data` fills it in, once. A script that has no use for one of a group's settings declares it
again as a ClassVar. It then has a fixed value, and no flag. One that is declared again with no
help keeps the group's.
"""

import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_origin

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from support.errors import UserError

GPT2 = "openai-community/gpt2"
PRETRAIN_DIR = Path("checkpoints/pretrain")
SFT_DIR = Path("checkpoints/sft")
DPO_DIR = Path("checkpoints/dpo")
USUAL_REPLY = 256  # tokens, where there is no answer to go by
USUAL_EPISODE = 512  # and with tools, where there is no transcript
PATIENCE = 3  # validations
LARGEST_REWARD = 1e15  # in size. Sums and squares of much larger ones overflow.

TemplateName = Literal["instruction", "chatml", "model", "none"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Schedule = Literal["cosine", "linear"]
TwoOrMore = Annotated[int, Field(ge=2)]
Share = Annotated[float, Field(ge=0, lt=1)]

Settings = TypeVar("Settings", bound="Checked")


def _with_weights(given: Any) -> tuple[tuple[Any, float], ...]:
    terms = []
    for each in given if isinstance(given, tuple | list) else [given] * (given is not None):
        source, weight = each if isinstance(each, tuple | list) else (each, 1.0)
        source = str(source) if isinstance(source, Path) else source
        found = isinstance(each, str) and re.fullmatch(r"(.+)=([-+]?[\d.]+(?:[eE][-+]?\d+)?)", each)
        if found and not os.path.isdir(each):  # noqa: PTH112 (a folder's own name may end that way)
            source, weight = found[1], float(found[2])
        is_weight = isinstance(weight, int | float) and abs(weight) <= LARGEST_REWARD
        if not (is_weight and (isinstance(source, str) or callable(source))):
            raise ValueError("Give a reward and a finite weight")
        terms.append((source, float(weight)))
    return tuple(terms)


# Each is given as NAME or NAME=WEIGHT, or from Python as a function too, and becomes (it, weight).
Rewards = Annotated[tuple[str, ...], PlainValidator(_with_weights)]


def is_sharded() -> bool:
    """Whether the launcher splits the model between its processes."""
    return any(os.environ.get(f"ACCELERATE_USE_{way}") == "true" for way in ("FSDP", "DEEPSPEED"))


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@cache
def _validator(declared: Any) -> TypeAdapter[Any]:
    return TypeAdapter(declared, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


def as_declared(name: str, value: Any, declared: Any) -> Any:
    """A value from a flag, a file or Python, in its setting's type and range."""
    given = str(value) if isinstance(value, Path) else value
    if get_origin(declared) in (tuple, list):
        items = given if isinstance(given, tuple | list) else [given] * (given is not None)
        given = [str(each) if isinstance(each, Path) else each for each in items]
    try:
        return _with_home(_validator(declared).validate_python(given))
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].replace("Input should be", "Make it")
        wanted = wanted.removeprefix("Value error, ")
        raise UserError(f"{flag(name)} is {reprlib.repr(value)}. {wanted}.") from None


def _with_home(value: Any) -> Any:
    """No shell expands a ~ in a config file, or on Windows."""
    if isinstance(value, tuple | list):
        return type(value)(map(_with_home, value))
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # noqa: PTH111


@dataclass(frozen=True, kw_only=True)
class Checked:
    """Refuses a senseless value as soon as the settings are made, before anything loads."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = as_declared(each.name, getattr(self, each.name), each.type)
            object.__setattr__(self, each.name, value)

    def dependent_defaults(self, rows: Sequence[Any], reward: Any) -> dict[str, Any]:
        """What the settings that are still None become, given the training rows and reward."""
        return {}


def unset(settings: Checked) -> list[str]:
    return [name for name, value in vars(settings).items() if value in (None, ())]


def filled_in(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Settings that were given stay as they are."""
    return replace(settings, **{name: values[name] for name in unset(settings) if name in values})


@dataclass(frozen=True, kw_only=True)
class DataSettings(Checked):
    """Which rows to read, how they become tokens, and which to hold out."""

    data: tuple[Path, ...] = ()
    """Files, a folder, or a Hugging Face data set as OWNER/NAME:SPLIT. By default what the model
    was trained on, else the shipped file."""
    prompt_column: tuple[str, ...] = ()
    """The key or column that holds the prompt, if its name is not recognised. Several are joined
    in the order given."""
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
    label_is: Literal["class", "verdict"] | None = None
    """What a yes-or-no key such as "label" or "approved" is. A verdict of no leaves its row out. By
    default you are asked."""
    answer_list: Literal["one", "several"] | None = None
    """Whether a list under "answer" is one answer, learned as JSON, or several that are all right.
    By default you are asked about a list of texts or numbers."""
    other_text: Literal["ask", "ignore"] | None = None
    """What to do about an unused column that may be part of the prompt, or the class of a text. By
    default you are asked."""
    system: str | None = None
    """The system prompt for rows that have none. By default the one that all rows share, else as
    the model was trained."""
    max_length: TwoOrMore | None = None
    """Most tokens in an example. A reply that goes beyond it is cut. By default rows are whole, up
    to the model's context."""
    template: TemplateName | None = None
    """How turns become text. By default the model's, else chatml for several turns, else
    instruction."""
    val_fraction: Share | None = None
    """Share of prompts to hold out; 0 trains on all. By default as the model was, else 0.1."""
    val_data: Path | None = None
    """Hold out this file instead of a share of --data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_data and self.val_fraction:
            raise UserError("--val-data and --val-fraction both say what to hold out. Pass one.")


@dataclass(frozen=True, kw_only=True)
class MachineSettings(Checked):
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto takes CUDA, then Apple's MPS, then the CPU."""
    precision: Precision = "auto"
    """Type for matrix products. auto takes bf16 where the hardware has it, else fp16 on CUDA, else
    fp32."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the order of the data and every random draw."""


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Checked):
    overwrite: bool = False
    """Delete what stands where the output goes. Without this, earlier output is moved aside to
    NAME.old-1, and a file of yours is left alone."""


@dataclass(frozen=True, kw_only=True)
class ToolSettings(Checked):
    tools: Path | None = None
    """A Python file whose functions the model may call. --max-new-tokens then counts all of its
    calls, their results and its reply."""
    max_turns: PositiveInt = 5
    """With --tools: the most turns that the model gets, with the one for its reply."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(OutputSettings, DataSettings, MachineSettings):
    """What the training loops share."""

    model: str = GPT2
    """The model to start from: a Hugging Face name or a folder."""
    output_dir: Path = SFT_DIR
    """Where the trained model goes."""
    epochs: PositiveFloat | None = None
    """Passes over the training data. By default 1."""
    max_steps: PositiveInt | None = None
    """Take exactly this many optimizer steps, in place of --epochs."""
    batch_size: PositiveInt | None = 8
    """Examples (for DPO, pairs) in one forward pass of one process."""
    grad_accum: PositiveInt = 1
    """Batches whose gradients add up to one optimizer step."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. By default 1e-4, or 1e-3 with LoRA."""
    warmup_steps: NonNegativeInt | None = 10
    """Steps over which the learning rate climbs to its peak."""
    schedule: Schedule = "cosine"
    """How the learning rate then falls towards zero."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's pull of the weight matrices towards zero."""
    grad_clip: PositiveFloat = 1.0
    """A gradient longer than this is scaled down to it."""
    log_every: PositiveInt = 10
    """Steps between lines of metrics."""
    eval_every: PositiveInt | None = None
    """Steps between validations. By default there are three, or eight with --patience."""
    keep_best: bool = False
    """End with the weights that had the lowest validation loss."""
    patience: NonNegativeInt | None = None
    """Stop once this many validations in a row show no gain, and keep the best weights; 0 never
    stops. By default 3 in a long run whose length you leave to the script."""
    save_every: PositiveInt | None = None
    """Steps between saves for --resume. Ctrl-C and SIGTERM always save."""
    keep_last: PositiveInt = 2
    """How many saves to keep."""
    resume: bool = False
    """Go on from the last save in --output-dir."""
    report_to: Literal["tensorboard", "wandb"] | None = None
    """Also send the metrics there."""
    lora_rank: NonNegativeInt = 0
    """Train LoRA adapters of this rank and freeze the rest; 0 trains every weight."""
    gradient_checkpointing: bool = False
    """Use less memory, by running each layer again in the backward pass."""
    load_in_4bit: bool = False
    """QLoRA: hold the frozen weights in 4 bits. Needs --lora-rank."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.load_in_4bit and not self.lora_rank:
            raise UserError("4-bit weights cannot be trained. Add adapters with --lora-rank 8.")
        require("--report-to", self.report_to)
        require("--lora-rank", "peft" if self.lora_rank else None)
        require("--load-in-4bit", "bitsandbytes" if self.load_in_4bit else None)

    def dependent_defaults(self, rows: Sequence[Any], reward: Any) -> dict[str, Any]:
        return {"epochs": 1.0, "learning_rate": self.rate_for_lora(1e-4)}

    @property
    def optimizer_options(self) -> dict[str, Any]:
        names = ("learning_rate", "warmup_steps", "weight_decay", "schedule")
        return {name: getattr(self, name) for name in names}

    @property
    def is_open_ended(self) -> bool:
        """Whether the run's length is left to the script."""
        return not (self.epochs or self.max_steps)

    def rate_for_lora(self, rate: float) -> float:
        """Adapters start from zero, and need ten times the rate of a whole model."""
        return rate * (10 if self.lora_rank else 1)


@dataclass(frozen=True, kw_only=True)
class PolicySettings(TrainSettings):
    """What the methods share that move an SFT model further."""

    model: str = str(SFT_DIR)
    """The model to start from, which is also the reference."""
    max_new_tokens: PositiveInt | None = None
    """Cut a reply off after this many tokens. By default the data's longest answer, with room to
    spare, and at least what the reward asks for."""
    check_prompts: NonNegativeInt | None = None
    """Selection prompts: these are not trained on, and choose the weights that the run keeps. 0
    keeps the last. By default a fifth of them, but 48 at most, or in a large file one in twenty
    and 100 at most. With --keep-best it is 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_best and self.check_prompts:
            raise UserError("--keep-best and --check-prompts both choose the weights. Pass one.")

    def dependent_defaults(self, rows: Sequence[Any], reward: Any) -> dict[str, Any]:
        prompts = len({row.key for row in rows})
        usual = 0 if self.keep_best else min(prompts // 5, max(48, prompts // 20), 100)
        is_checked = self.keep_best or (usual if self.check_prompts is None else self.check_prompts)
        may_stop = self.is_open_ended and is_checked and reward and reward.checks_answers(rows)
        own = {"check_prompts": usual, "patience": PATIENCE if may_stop else 0}
        return super().dependent_defaults(rows, reward) | own


@dataclass(frozen=True, kw_only=True)
class GroupSettings(ToolSettings, PolicySettings):
    """What the methods share that sample a group of replies to each prompt, at every step."""

    reward: Rewards = ()
    """What a good reply is: a name in rewards.py, FILE.py:FUNCTION, or a reward model's folder.
    Several are summed, and NAME=0.2 gives one a weight. By default one-sentence, but only for the
    shipped data."""
    group_size: TwoOrMore = 8
    """Replies to sample for each prompt."""
    epochs: PositiveFloat | None = None
    """Passes over the prompts, in place of --max-steps."""
    warmup_steps: NonNegativeInt = 2
    log_every: PositiveInt = 1
    keep_best: bool = False
    """End with the weights that had the highest validation reward."""

    def steps_for(self, prompts: int, rows: Sequence[Any], batch_size: int) -> int | None:
        """To practise on that many prompts, in four passes over the rows at most."""
        per_step = (self.batch_size or batch_size) * self.grad_accum
        return None if self.epochs else math.ceil(min(prompts, 4 * len(rows)) / per_step)


def require(flag: str, package: str | None) -> None:
    if package and not find_spec(package):
        raise UserError(f"{flag} needs the {package} package. Run: pip install {package}")
