"""`Run`: all that surrounds a training loop, so that the loop itself stays plain PyTorch.

It chooses the device, shares the batches out among processes, logs, saves, resumes, and fills the
output folder. With one process on a CPU, `backward` and `clip_gradients` are PyTorch's own calls.

A run writes into a draft folder. An earlier checkpoint stays whole until the new one is complete,
and is then moved aside (folder.py). A plot or a tracker that fails costs only a note. Any other
failure in the loop saves the last whole step (saves.py).
"""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from support.checkpoint.recipe import Recipe, fingerprint, make_recipe
from support.console import only_a_note, say
from support.data.loading import Data, stored_keys
from support.errors import NothingToLearnError, Stopped, UserError
from support.lm.hub import full_name, is_local, weights_fingerprint
from support.lm.models import Model, describes_scalar_head, load_config, load_model
from support.outputs import DRAFT, finished_draft, writing_to
from support.rows.records import Record
from support.run.folder import Output, check_output_dir, move_finished_run_up, sole_use
from support.run.log import RunLog
from support.run.processes import (
    TOKENS_ELSEWHERE,
    TOKENS_ON_CUDA,
    MicroBatch,
    Processes,
    micro_batches,
)
from support.run.saves import Saves
from support.run.stopping import deferred_signals
from support.run.weights import BestWeights, load_trainable, whole_model

Item = TypeVar("Item")
Value = TypeVar("Value")
Metrics = Mapping[str, Tensor | float]  # of a tensor, the mean is logged
Validate = Callable[[], dict[str, float]]


class Run:
    def __init__(
        self,
        method: str,
        data: Data,
        *,
        shown: Sequence[str] = ("loss",),  # the metrics to print; all of them are logged
        can_shard: bool = True,  # whether it works with the weights split between processes
        seconds_before: float = 0.0,  # of work that the run needed, and that was done earlier
        **output: Any,  # see Output
    ) -> None:
        self.settings, self.template, self.tools = data.settings, data.template, data.tools
        self.folder = data.settings.output_dir / DRAFT
        self._processes = processes = Processes(self.settings, can_shard)
        self.machine, self.is_main = processes.machine, processes.is_main
        self.items_per_step = self.settings.batch_size * self.settings.grad_accum * processes.count

        self._data, self._output = data, Output(**output)
        self._recipe = _recipe(method, data, processes)
        shown = [*shown, "calls", "failed_calls"] if data.tools else shown
        self._log = RunLog(self.folder, processes, shown)
        self._log.earlier_seconds = seconds_before
        self._best = BestWeights(processes, self._log, self.folder, len(data.check or data.scored))
        self._saves = Saves(data, self._recipe, self._log, self._best)
        self._metrics: dict[str, float] = {}  # of the step that is under way
        self._signals: list[int] = []
        self._validate: Validate = dict
        self._training = ExitStack()  # holds signals back, and keeps the progress bar up

    def __enter__(self) -> Self:
        """Take the output folder, and find any save to go on from."""
        settings, output_dir = self.settings, self.settings.output_dir
        if output_dir.is_file():
            raise UserError(f"{output_dir} is a file. Choose a folder for --output-dir.")
        with ExitStack() as held:
            is_free = held.enter_context(sole_use(output_dir)) if self.is_main else True
            if is_free and self.is_main:  # in case a run was killed at the very last moment
                move_finished_run_up(output_dir, overwrite=False)
            if not self._processes.from_main(is_free):
                raise UserError(
                    f"Another run is using {output_dir}. Wait, or choose another --output-dir."
                )
            self.is_finished = self._saves.find_where_to_go_on()
            if self.is_finished:
                say(f"The run in {output_dir} has already finished.")
            else:
                if settings.keep_best and not (self._recipe["held_out"] or self._saves.resumed):
                    raise UserError("--keep-best needs validation rows. See --val-fraction.")
                check_output_dir(settings, self._output.plot, self._output.files)
                if self.is_main:
                    self._drop_unfinished_draft()  # left by a run that was killed
                    self.folder.mkdir()
                    held.callback(self._drop_unfinished_draft)
            held.enter_context(self._training)
            self._held = held.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._held:
            if error and not isinstance(error, Stopped | NothingToLearnError):
                self._saves.save_after(error, self._signals)

    def _drop_unfinished_draft(self) -> None:
        if not finished_draft(self.settings.output_dir):
            shutil.rmtree(self.folder, ignore_errors=True)

    # Before the loop

    def load_model(self, scalar_head: bool = False) -> Model:
        """--model, ready to train: with dropout off, and with any LoRA adapters."""
        if scalar_head and not describes_scalar_head(load_config(self.settings.model)):
            self._best.may_keep_start = False  # a new head gives every reply the same score
        return load_trainable(self.template, self._processes, scalar_head)

    def prepare(self, model: Model, optimizer: Any, scheduler: LambdaLR) -> tuple[Model, Any]:
        """Hand over what a save must hold. A launcher of several processes wraps the first two."""
        self._saves.scheduler = scheduler
        return self._processes.prepare(model, optimizer)

    @property
    def model(self) -> Model:
        """The model in training, without any such wrapper. Generate with this one."""
        return self._processes.model

    def validate_before_training(self, validate: Validate) -> bool:
        """Returns whether it did, since a resumed run has done so already. If that run failed in
        the middle of a later check, `steps` makes up for it with this same function."""
        self._validate = validate
        if not self._saves.resumed:
            self._log.before_training(self._processes.from_main(validate()))
            self._offer(0)
        return not self._saves.resumed

    # In the loop

    def steps(self, plan: Sequence[Item]) -> Iterator[tuple[int, Item]]:
        """enumerate(plan, start=1), but from where --resume left off, and until --patience ends."""
        self._total = len(plan)
        self._saves.check_room(self._total)
        if self._saves.resumed:
            self._saves.restore(self._validate)
        self._signals = self._training.enter_context(deferred_signals(self._saves.can_save_alone))
        self._training.enter_context(self._log.tracking(self._total))
        if unchecked := self._saves.resumed.get("unchecked"):
            self._metrics, self._rate = unchecked["metrics"], unchecked["rate"]
            self.validate_and_save_if_due(self._log.step + 1, self._validate)
        for step in range(self._log.step + 1, self._total + 1):
            if self._best.has_stalled:
                patience = self.settings.patience
                say(f"Stopping, since the last {patience} validations showed no gain.")
                return
            self._saves.is_whole = True
            self._metrics, self._rate = {}, self._processes.optimizer.param_groups[0]["lr"]
            yield step, plan[step - 1]

    def batches(
        self, items: Sequence[Item], whole_step: Sequence[Item] | None = None
    ) -> Iterator[MicroBatch[Item]]:
        """A step's items, a forward pass at a time. Pass `whole_step` if some need no pass."""
        batches = self._divided(items, whole_step or items)
        logged_before = dict(self._metrics)
        while True:  # once, unless fp16 overflows
            for batch, counts in self._processes.my_share(batches):
                yield batch if counts else MicroBatch(batch, batch.whole_step, 0.0)
            if not self._processes.start_over_if_overflowed():
                return
            self._metrics = dict(logged_before)

    def autocast(self) -> torch.autocast:
        """Inside this, matrix products run in 16 bits if the machine has them."""
        return self.machine.autocast()

    def backward(self, loss: Tensor) -> None:
        self._processes.backward(loss)

    def log(self, metrics: Metrics, batch: MicroBatch[Any] | None = None) -> None:
        """Note the metrics of one batch, or without a batch, of the whole step."""
        self._add(self._metrics, metrics, batch)

    def clip_gradients(self, limit: float) -> None:
        self._metrics["grad_norm"] = self._processes.clip_gradients(limit)
        self._saves.is_whole = False  # the optimizer's step comes next

    def validate_and_save_if_due(self, step: int, validate: Validate) -> bool:
        """Ends a step, writes its metrics, and returns whether it validated. After Ctrl-C or
        SIGTERM, it saves and raises Stopped."""
        self._saves.unchecked = {"metrics": self._metrics, "rate": self._rate}
        self._saves.is_whole = True
        is_due = self._log.is_time_to_validate(step)
        held_out = self._processes.from_main(validate()) if is_due else {}
        # The log may find that the step diverged.
        self._saves.is_whole, self._saves.unchecked = False, None
        self._log.write(step, self._metrics, self._rate, held_out)
        is_last = step == self._total
        if is_due:
            self._offer(step, is_last)

        every = self.settings.save_every
        stop = any(self._processes.sum([len(self._signals)])) and not is_last
        if stop or (every and step % every == 0):
            # After the last step there is a model to save, which matters more.
            with only_a_note("the last save failed") if is_last else nullcontext():
                self._saves.save(step)
        if stop:
            raise Stopped(step, self._saves.path(step), self._signals)
        return is_due

    def _offer(self, step: int, is_last: bool = False) -> None:
        with writing_to(self.settings.output_dir, can_resume=bool(self._saves.own)):
            self._best.offer(step, is_last)

    # Passes that learn nothing

    @torch.no_grad()
    def mean_metrics(
        self, batch_loss: Callable[[Any], tuple[Tensor, Metrics]], items: Sequence[Any]
    ) -> dict[str, float]:
        """The metrics of batch_loss over all the items, as if they were one batch."""
        means: dict[str, float] = {}
        with self.autocast():  # around all batches, so that the weights are converted once
            for batch in self.batches(items):
                self._add(means, batch_loss(batch)[1], batch)
        return means

    @torch.no_grad()
    def map(
        self, function: Callable[[Any], list[Value]], items: Sequence[Any], title: str = ""
    ) -> list[Value]:
        """One result for each item, from a function of a batch. Every process gets them all."""
        batches = self._divided(items, items)
        with self.autocast():
            return [each for own in self._processes.map(function, batches, title) for each in own]

    def remember(self, name: str, compute: Callable[[], Value], afresh: bool = False) -> Value:
        """Compute a JSON value once. Every process gets that same value, and so does a resumed
        run, unless its reward or its rows have changed."""
        start = time.perf_counter()
        value = self._saves.remember(name, compute, afresh)
        if not self._saves.scheduler:  # the clock is yet to start, but this is work too
            self._log.earlier_seconds += time.perf_counter() - start
        return value

    def _divided(self, items: Sequence[Item], whole: Sequence[Item]) -> list[MicroBatch[Item]]:
        max_tokens = TOKENS_ON_CUDA if self.machine.device.type == "cuda" else TOKENS_ELSEWHERE
        return micro_batches(items, self.settings.batch_size, max_tokens, whole)

    def _add(self, sums: dict[str, float], metrics: Metrics, batch: MicroBatch[Any] | None) -> None:
        values = [v.float().mean().item() if isinstance(v, Tensor) else v for v in metrics.values()]
        if batch is not None:
            values = self._processes.sum([value * batch.share_of_step for value in values])
        for name, value in zip(metrics, values, strict=True):
            sums[name] = sums.get(name, 0.0) + value

    # After the loop

    def final_metrics(self) -> dict[str, float]:
        """What was logged for the weights that are kept."""
        return self._log.line_at(self._best.kept_step)

    def finished_model(self) -> Model:
        """What an earlier command trained, if `is_finished`."""
        folder = self.settings.output_dir
        scores = describes_scalar_head(load_config(folder))
        return load_model(folder, self.template, self.machine, quiet=True, scalar_head=scores)

    def finish(self, trained_on: Iterable[Record]) -> Model:
        """Save the last model or the best, its plot and run.json. Returns it, adapters merged.

        A signal that came too late to stop the training raises Stopped once that is done.
        """
        folder, recipe = self.settings.output_dir, self._recipe
        saves, best = self._saves, self._best
        best.say_choice()
        with self._training:
            with writing_to(folder, can_resume=bool(saves.own)):
                model = whole_model(self.template, self._processes, best, recipe["weights"])
                if self.is_main:
                    saves.move_others_aside()
                    step, keys = best.kept_step, stored_keys(trained_on)
                    self._output.complete_draft(model, self._data, recipe, self._log, step, keys)
            if self.is_main:
                move_finished_run_up(folder, self.settings.overwrite)
                with only_a_note("the run's saves could not be removed"):
                    saves.tidy_up()
            self._processes.accelerator.wait_for_everyone()
        self._output.say_where(folder)
        if any(self._processes.sum([len(self._signals)])):
            raise Stopped(self._log.step, folder, self._signals, is_finished=True)
        return model


def _recipe(method: str, data: Data, processes: Processes) -> Recipe:
    model = data.settings.model
    name = model and (Path(full_name(model)).name if is_local(model) else full_name(model))
    return make_recipe(
        data.settings,
        method=method,
        model=data.parent.id if data.parent else name,
        weights=weights_fingerprint(model) if model else None,
        rows=fingerprint([(row.prompt, row.reply, row.rejected) for row in data.train]),
        processes=processes.count,
        sharding=processes.sharding,
        fp16=processes.machine.fp16,
        **data.facts,
    )
