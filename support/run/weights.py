"""The weights of a run: made ready to train, kept if they are the best so far, and handed back."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from support.checkpoint.opening import places_of
from support.checkpoint.recipe import chooses_best
from support.checkpoint.run_file import shown_path
from support.console import say
from support.errors import UserError
from support.fast.matmul import fast_products
from support.fast.packing import is_packed
from support.lm.devices import CPU
from support.lm.hub import weights_fingerprint
from support.lm.models import (
    Model,
    add_adapters,
    already_quantized,
    describes_scalar_head,
    load_config,
    load_model,
    merge_adapters,
)
from support.lm.templates import Template
from support.run.log import Line, RunLog
from support.run.processes import Processes

_GUARDED = {"exact_match": "exact matches", "stops": "replies that stop"}


# Choosing the weights to keep. A check is a line of metrics, without their prefix.


def is_better(check: Line, best: Line | None, earlier: Sequence[Line], prompts: int) -> bool:
    """The one rule. `best` is None if none of the `earlier` checks' weights may be kept.

    A share of right answers is too noisy to choose by. So the later weights win unless they are a
    standard error below the highest share. They must also beat the starting weights, by as much or
    by their loss.
    """
    if best is None:
        return True
    start = earlier[0]
    if harm(check, start, prompts):
        return False
    rewards = [each.get("reward", math.inf) for each in (*earlier, check)]
    peak = max(rewards[:-1])
    if not (peak and all(_is_share(reward, prompts) for reward in rewards)):
        new, old = _rank(check, best), _rank(best, check)
        return new > old or (new == old and best["step"] > 0)
    margin = _noise(start["reward"], prompts) if start["reward"] else 0
    has_gained = check["reward"] > start["reward"] + margin
    has_lower_loss = check.get("loss", 0) < start.get("loss", 0)
    return (has_gained or has_lower_loss) and check["reward"] >= peak - _noise(peak, prompts)


def _is_share(value: float, prompts: int) -> bool:
    return prompts > 0 and 0 <= value <= 1 and math.isclose(value * prompts, round(value * prompts))


def _noise(share: float, prompts: int) -> float:
    """Its standard error, with one more right and one more wrong answer so that it is never 0."""
    smoothed = (share * prompts + 1) / (prompts + 2)
    return math.sqrt(smoothed * (1 - smoothed) / prompts)


def checks_without_gain(checks: Sequence[Line]) -> int:
    """How many of the last set no record, neither for the reward nor for the loss."""
    rewards = [check.get("reward", 0) for check in checks]
    losses = [check.get("loss", 0) for check in checks]
    return len(checks) - 1 - max(rewards.index(max(rewards)), losses.index(min(losses)))


def _rank(check: Line, other: Line) -> tuple[float, ...]:
    """Where no reply ended, a reward could only rank them. While it stands still, as it may at 0,
    the loss still shows progress."""
    stops = check.get("stops", 1)
    if "reward" not in check:
        return (-check["loss"],)
    counts = stops > 0 or check["reward"] == other["reward"]
    return counts, check["reward"], -check.get("loss", 0), stops


def harm(check: Line, start: Line, prompts: int) -> str:
    """What rules weights out, whatever they score: a share that fell by more than noise."""
    for name in sorted(_GUARDED.keys() & check.keys() & start.keys()):
        before, after = start[name], check[name]
        mean = (before + after) / 2
        if before - after > 1.96 * math.sqrt(2 * mean * (1 - mean) / max(prompts, 1)):
            return f"{_GUARDED[name]} fell from {before:.0%} to {after:.0%}"
    return ""


class BestWeights:
    """Keeps a copy of the weights of the best check so far, which may be the starting ones.

    --keep-best goes by the validation rows. A run's own check goes by its selection prompts, so
    the validation rows play no part in the choice, and remain a fair test.
    """

    def __init__(self, processes: Processes, log: RunLog, folder: Path, prompts: int) -> None:
        self._processes, self._log, self._prompts = processes, log, prompts
        self._prefix = "check_" if getattr(processes.settings, "check_prompts", 0) else "val_"
        self.is_wanted = chooses_best(processes.settings)
        self.may_keep_start = bool(processes.settings.model)  # random weights are no model
        self.file = folder / "best.safetensors"
        self.step: int | None = None
        self.checked: list[int] = []  # the steps whose scores can be compared

    def offer(self, step: int, is_last: bool = False) -> None:
        """The model holds that step's weights, and the log its metrics."""
        check, earlier = self._check(step), list(map(self._check, self.checked))
        if not (self.is_wanted and check.keys() & {"reward", "loss"}):
            return
        self.checked.append(step)
        best = None if self.step is None else self._check(self.step)
        if (step or self.may_keep_start) and is_better(check, best, earlier, self._prompts):
            self.step = step
            # If no step follows, the model goes on holding them. But a save cannot gather shards.
            if self._processes.sharding or not (is_last or self.has_stalled):
                self.copy_from_model()

    @property
    def has_stalled(self) -> bool:
        """A method may get worse before it gets better, so the start sets no record."""
        patience = self._processes.settings.patience
        trained = [self._check(step) for step in self.checked if step]
        return bool(patience and trained and checks_without_gain(trained) >= patience)

    def _check(self, step: int) -> Line:
        line = self._log.line_at(step).items()
        own = {k.removeprefix(self._prefix): v for k, v in line if k.startswith(self._prefix)}
        return own | {"step": step}

    def copy_from_model(self) -> None:
        weights = self._processes.gather_weights()
        if self._processes.is_main:
            write_weights({n: weights[n] for n in self._processes.trained_weights}, self.file)

    @property
    def kept_step(self) -> int:
        """The step whose weights the run ends with."""
        return self._log.step if self.step is None else self.step

    @property
    def is_earlier(self) -> bool:
        return self.kept_step != self._log.step

    def say_choice(self) -> None:
        is_own = self._prefix == "check_"
        if self.step is None:
            if is_own and self._prompts:
                say(
                    f"Keeping the last weights unchecked, since none of the {self._prompts} "
                    "selection prompts gave a pair."
                )
            return
        start, kept, last = map(self._check, (0, self.step, self._log.step))
        on = f"On the {self._prompts} selection prompts" if is_own else "On the validation rows"
        name = "reward" if "reward" in kept else "loss"

        def change(check: Line) -> str:
            return f"the {name} went from {start[name]:.3f} to {check[name]:.3f}"

        if self.step:
            which = "last weights" if kept == last else f"weights of step {self.step}"
            checks = map(self._check, self.checked)
            is_top = all(_rank(kept, each) >= _rank(each, kept) for each in checks)
            how = "best" if is_top else "as well as any, within noise"
            say(f"Keeping the {which}, which did {how}. {on}, {change(kept)}.")
        else:
            cause = name in last and (harm(last, start, self._prompts) or change(last))
            say(
                "Keeping the starting weights, since no later ones did better. "
                + f"{on}, by the last step {cause}. " * bool(cause)
                + "Try a lower --learning-rate, or more rows."
            )


def write_weights(weights: dict[str, Tensor], file: Path) -> None:
    tensors = {name: weight.detach().contiguous() for name, weight in weights.items()}
    save_file(tensors, file, metadata={"format": "pt"})


def read_weights(file: Path, model: Model) -> None:
    """Into those of the model that train, a tensor at a time."""
    # All that was read of a mapped file would stay in memory until the file is closed.
    with safe_open(file, "pt", backend="pread") as saved:
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.detach().copy_(saved.get_tensor(name))


# Before and after training


def load_trainable(template: Template, processes: Processes, scalar_head: bool) -> Model:
    """With dropout off, and with whatever the settings ask for to save memory."""
    settings = processes.settings
    if getattr(load_config(settings.model), "quantization_config", None) and not settings.lora_rank:
        raise already_quantized(settings.model)
    model = load_model(
        settings.model,
        template,
        processes.machine,
        four_bit=settings.load_in_4bit,
        to_be_sharded=bool(processes.sharding),
        scalar_head=scalar_head,
    )
    if settings.gradient_checkpointing:
        _checkpoint_layers(model, settings.model)
    return add_adapters(model, settings.lora_rank, template)


def _checkpoint_layers(model: Model, name: str) -> None:
    """transformers' own switch for this works only in training mode, which turns dropout on."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(f"{name} has no layers marked for --gradient-checkpointing. Drop the flag.")
    for layer in layers:
        layer.forward = partial(_computed_twice, layer.forward, is_packed(model))


def _computed_twice(forward: Callable[..., Any], packed: bool, *args: Any, **kwargs: Any) -> Any:
    """Keep only a layer's input, and run the layer again when its gradient is needed."""

    def run(*args: Any) -> Any:
        with fast_products(args[0]) if packed else nullcontext():  # both runs must be alike
            return forward(*args, **kwargs)

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(run, *args, use_reentrant=False)


def whole_model(
    template: Template, processes: Processes, best: BestWeights, started_from: str | None
) -> Model:
    """The model to keep, unsharded, unquantized and merged. Only the main process gets it.

    `started_from` is the fingerprint of the weights of --model.
    """
    model, settings = processes.model, processes.settings
    is_in_pieces, is_earlier = processes.sharding or settings.load_in_4bit, best.is_earlier
    if is_in_pieces and not is_earlier:
        best.copy_from_model()
    if not processes.is_main:
        return None
    if is_in_pieces:
        # Adapters belong on the very weights that they were trained on.
        name = _find(settings.model, started_from) if settings.lora_rank else settings.model
        scores = describes_scalar_head(model.config)
        model = load_model(name, template, CPU, quiet=True, scalar_head=scores)
        model = add_adapters(model, settings.lora_rank, template, quiet=True)
    if is_in_pieces or is_earlier:
        read_weights(best.file, model)
    best.file.unlink(missing_ok=True)
    for layer in model.modules():  # checkpointing, fp16 and the output layer put wrappers here
        vars(layer).pop("forward", None)
    return merge_adapters(model, best.file.parent, shown_path(settings.model or ""))


def _find(name: str, fingerprint: str | None) -> str:
    for place in places_of(name):
        with suppress(UserError):
            if weights_fingerprint(place) == fingerprint:
                return place
    raise UserError(f"{name} was replaced while this run trained on it. Run this again.")
