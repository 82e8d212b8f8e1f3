"""Pretraining's settings, and the defaults that depend on whether there is a --model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from support.errors import UserError
from support.pretraining.gpt_files import read_sizes
from support.rows.reading import SHIPPED_DATA
from support.settings import PRETRAIN_DIR, Share, TrainSettings, TwoOrMore, flag

_USUAL_SIZES = {"n_layer": 4, "n_head": 4, "n_embd": 128, "block_size": 64}


@dataclass(frozen=True, kw_only=True)
class TextSettings(TrainSettings):
    max_length: ClassVar[None] = None  # type: ignore[misc]
    template: ClassVar[None] = None  # type: ignore[misc]
    system: ClassVar[None] = None  # type: ignore[misc]
    lora_rank: ClassVar[int] = 0  # type: ignore[misc]
    gradient_checkpointing: ClassVar[bool] = False  # type: ignore[misc]
    load_in_4bit: ClassVar[bool] = False  # type: ignore[misc]

    data: tuple[Path, ...] = ()
    """Plain text, or a file of rows whose text is joined. By default the shipped rows."""
    val_fraction: Share | None = None
    """Share of the text to hold out, from its end; 0 trains on all. By default 0.1."""
    model: str | None = None  # type: ignore[assignment]
    """Go on from this GPT-2, with its size and tokenizer, in place of random weights."""
    tokenizer: Literal["char", "bpe"] | None = None
    """A token for each character, or GPT-2's 50,257 pieces of words, whose output layer makes a
    step of the default model about ten times as slow. By default char."""
    n_layer: PositiveInt | None = None
    """Depth: the number of blocks. By default 4."""
    n_head: PositiveInt | None = None
    """Attention heads in a block. They share out the width. By default 4."""
    n_embd: PositiveInt | None = None
    """Width: how many numbers stand for a token. By default 128."""
    block_size: TwoOrMore | None = None
    """Context: the tokens in a window. By default 64."""
    output_dir: Path = PRETRAIN_DIR
    tokens_dir: Path | None = None
    """Where the tokenized text is kept, so that runs can share it. By default beside --output-dir,
    as NAME.tokens."""
    max_steps: PositiveInt | None = None
    """Optimizer steps. By default 2,000, or 60 with --model."""
    epochs: PositiveFloat | None = None
    """Passes over the text, in place of --max-steps."""
    batch_size: PositiveInt = 12
    """Windows in one forward pass of one process."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. By default 5e-3, less past a width of 128, and 1e-4 with --model."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate climbs to its peak. By default a tenth of the run."""
    weight_decay: NonNegativeFloat = 0.1
    log_every: PositiveInt = 100
    eval_windows: PositiveInt | None = None
    """Most validation windows to score at a time. By default 2,048, or 128 with --model."""

    def dependent_defaults(self, rows: Sequence[Any], reward: Any) -> dict[str, Any]:
        sizes = _sizes(self)
        # A wider layer adds up more weights, so the same step in each moves its output further.
        from_scratch = 5e-3 * 128 / max(sizes["n_embd"], 128)
        steps, windows, rate = (60, 128, 1e-4) if self.model else (2000, 2048, from_scratch)
        return sizes | {
            "data": SHIPPED_DATA,
            "max_steps": None if self.epochs else steps,
            "learning_rate": rate,
            "eval_windows": windows,
        }


def _sizes(settings: TextSettings) -> dict[str, Any]:
    given = {name: size for name in _USUAL_SIZES if (size := getattr(settings, name))}
    if not settings.model:
        sizes = _USUAL_SIZES | given
        if sizes["n_embd"] % sizes["n_head"]:
            raise UserError(
                f"--n-head {sizes['n_head']} cannot share out --n-embd {sizes['n_embd']} evenly. "
                "Make the width a multiple of the heads."
            )
        return sizes
    own = read_sizes(settings.model)
    block_size = given.pop("block_size", min(own["block_size"], _USUAL_SIZES["block_size"]))
    if block_size > own["block_size"]:
        raise UserError(
            f"--block-size is {block_size}, but {settings.model} reads {own['block_size']} tokens. "
            "Lower it."
        )
    for name, size in given.items():
        if size != own[name]:
            raise UserError(f"{settings.model} has {flag(name)} {own[name]}. Drop that flag.")
    return {name: own[name] for name in _USUAL_SIZES} | {"block_size": block_size}
