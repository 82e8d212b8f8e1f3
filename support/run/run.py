"""`Run`: all that surrounds a training loop, so that the loop itself stays plain PyTorch.

It chooses the device, shares the batches out among processes, logs, saves, resumes, and fills the
output folder. With one process on a CPU, `backward` and `clip_gradients` are PyTorch's own calls.

A run writes into a draft folder. An earlier checkpoint stays whole until the new one is complete,
and is then moved aside. A plot or a tracker that fails costs only a note. Any other failure in the
loop saves the last whole step.
"""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from support.atomic import (
    DRAFT,
    file_names,
    finished_files,
    give_usual_mode,
    move_finished_run_up,
    sync,
    writing_to,
)
from support.console import only_a_note, say
from support.errors import Stopped, UserError
from support.lm.hub import full_name, is_local, weights_fingerprint
from support.lm.models import Model, load_config, load_model, save_model
from support.lm.scalar_head import describes_scalar_head
from support.rows.records import Record
from support.run.batches import TOKENS_ELSEWHERE, TOKENS_ON_CUDA, MicroBatch, micro_batches
from support.run.checking import describe_choice, set_aside
from support.run.data import Data, stored_keys
from support.run.log import RunLog
from support.run.overwriting import check_output_dir, plan_to_make_way, say_where_it_went, sole_use
from support.run.plot import plot_run
from support.run.processes import Processes
from support.run.recipe import fingerprint, make_recipe
from support.run.run_file import RunFile
from support.run.save_tensors import read_state
from support.run.saves import Saves
from support.run.signals import deferred_signals
from support.run.trainable import load_trainable, whole_model
from support.siblings import beside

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
        plot: str = "loss.png",  # the file for their curves
        files: Sequence[str] = (),  # rows that the script writes in `folder`; they end up beside it
        has_reference: bool = False,  # evaluation then measures from the starting model
        is_base_model: bool = False,  # later steps then take neither its data nor its template
        can_shard: bool = True,  # whether it works with the weights split between processes
        **facts: object,  # whatever else decides the weights, for --resume to compare
    ) -> None:
        self.settings = settings = data.settings
        self.template, self.held_out_rows = data.template, data.held_out
        self.folder = settings.output_dir / DRAFT
        if settings.keep_best and not data.held_out_fingerprint:
            raise UserError("--keep-best needs held-out rows. See --val-fraction.")

        self._processes = processes = Processes(settings, can_shard)
        self.machine, self.is_main = processes.machine, processes.is_main
        self.is_sharded = bool(processes.sharding)
        # No process of a sharded run holds enough of the model to write replies.
        to_check = 0 if self.is_sharded else getattr(settings, "check_prompts", 0)
        self.train_rows, self.check_rows = set_aside(data.train, to_check)
        self.rows_left_out, self.reply_limit = data.left_out, data.reply_limit
        self.items_per_step: int = settings.batch_size * settings.grad_accum * processes.count

        self._method, self._data, self._plot, self._files = method, data, plot, files
        self._roles = {"has_reference": has_reference, "is_base_model": is_base_model}
        self._recipe = make_recipe(
            settings,
            method=method,
            model=data.parent.id if data.parent else settings.model and _short_name(settings.model),
            weights=weights_fingerprint(settings.model) if settings.model else None,
            data=data.fingerprint,
            held_out=data.held_out_fingerprint,
            processes=processes.count,
            sharding=processes.sharding,
            fp16=self.machine.fp16,
            **facts,
        )
        self._log = RunLog(self.folder, processes, shown)
        self._metrics: dict[str, float] = {}  # of the step that is under way
        self._signals: list[int] = []
        self._validate: Validate = dict
        self._is_whole = False  # whether weights, optimizer and log could be saved this instant
        self._unchecked: dict[str, Any] | None = None  # of a step that awaits its validation
        self._training = ExitStack()  # holds signals back, and keeps the progress bar up

    def __enter__(self) -> Self:
        """Take the output folder, and find any save to go on from."""
        output_dir = self.settings.output_dir
        if output_dir.is_file():
            raise UserError(f"{output_dir} is a file. Choose a folder for --output-dir.")
        with ExitStack() as held:
            is_free = held.enter_context(sole_use(output_dir)) if self.is_main else True
            if not self._processes.from_main(is_free):
                raise UserError(
                    f"Another run is using {output_dir}. Wait, or choose another --output-dir."
                )
            self._saves = Saves(self._recipe, self._data.defaults, self._processes)
            self.is_finished = self._saves.is_finished  # --resume found nothing left to do
            if self.is_finished:
                say(f"The run in {output_dir} has already finished.")
            else:
                check_output_dir(self.settings, [self._plot], self._files)
                if self.is_main:
                    shutil.rmtree(self.folder, ignore_errors=True)  # left by a run that was killed
                    self.folder.mkdir()
                    held.callback(self._drop_unfinished_draft)
            held.enter_context(self._training)
            self._held = held.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._held:
            if error and not isinstance(error, Stopped):
                self._save_after(error)

    def _can_save_alone(self) -> bool:
        return self._is_whole and not self.is_sharded

    def _save_after(self, error: BaseException) -> None:
        """Save the last whole step, if there is one, and add to the error how to go on."""
        can_save, self._is_whole, step = self._can_save_alone(), False, None
        if can_save and (self._log.step or self._unchecked):
            with only_a_note("the run could not be saved"):
                if self._is_finite():
                    state = self._scheduler, self._log, self.template
                    step = self._saves.save_alone(*state, self._unchecked)
        # When one process stops, the others learn of it by an error.
        is_told = self._signals and self._processes.count > 1 and isinstance(error, RuntimeError)
        if step and (is_told or isinstance(error, KeyboardInterrupt)):
            raise Stopped(step, self._saves.path(step), next(iter(self._signals), None)) from None
        if step:
            error.add_note(
                f"Step {step} is saved in {self._saves.path(step)}. To go on from there, run the "
                "same command with --resume."
            )
        elif self._log.step and (save := self._saves.latest):
            error.add_note(f"The last save is {save}.")

    def _is_finite(self) -> bool:
        metrics = self._unchecked["metrics"] if self._unchecked else {}
        # With fp16 a gradient may overflow, and the step is then skipped.
        values = [v for name, v in metrics.items() if name != "grad_norm" or not self.machine.fp16]
        weights = (weight for weight in self.model.parameters() if weight.requires_grad)
        return all(map(math.isfinite, values)) and all(w.sum().isfinite() for w in weights)

    def _drop_unfinished_draft(self) -> None:
        if finished_files(self.folder) is None:
            shutil.rmtree(self.folder, ignore_errors=True)

    # Before the loop

    def load_model(self, scalar_head: bool = False) -> Model:
        """--model, ready to train: with dropout off, and with any LoRA adapters."""
        return load_trainable(self.template, self._processes, scalar_head)

    def prepare(self, model: Model, optimizer: Any, scheduler: LambdaLR) -> tuple[Model, Any]:
        """Hand over what a save must hold. A launcher of several processes wraps the first two."""
        model, self._optimizer = self._processes.prepare(model, optimizer)
        self._scheduler = scheduler
        return model, self._optimizer

    @property
    def model(self) -> Model:
        """The model in training, without any such wrapper. Generate with this one."""
        return self._processes.model

    def validate_before_training(self, validate: Validate) -> bool:
        """Returns whether it did, since a resumed run has done so already."""
        self._validate = validate
        if not self._saves.resumed:
            self._log.before_training(self._processes.from_main(validate()))
        return not self._saves.resumed

    # In the loop

    def steps(
        self, plan: Sequence[Item], validate: Validate | None = None
    ) -> Iterator[tuple[int, Item]]:
        """enumerate(plan, start=1), but from where --resume left off. That may be in the middle of
        a check, so a loop that does not validate before training passes its `validate` here."""
        self._total = len(plan)
        self._saves.check_room(self._total)
        if self._saves.resumed:
            self._saves.restore(self._scheduler, self._log)
        self._signals = self._training.enter_context(deferred_signals(self._can_save_alone))
        self._training.enter_context(self._log.tracking(self._total))
        if unchecked := self._saves.resumed.get("unchecked"):
            self._metrics, self._rate = unchecked["metrics"], unchecked["rate"]
            self.validate_and_save_if_due(self._log.step + 1, validate or self._validate)
        for step in range(self._log.step + 1, self._total + 1):
            self._is_whole = True
            self._metrics, self._rate = {}, self._optimizer.param_groups[0]["lr"]
            yield step, plan[step - 1]

    def batches(
        self, items: Sequence[Item], whole_step: Sequence[Item] | None = None
    ) -> Iterator[MicroBatch[Item]]:
        """A step's items, a forward pass at a time. Pass `whole_step` if some need no pass."""
        batches = self._divided(items, whole_step or items)
        for batch, counts in self._processes.my_share(batches):
            yield batch if counts else MicroBatch(batch, batch.whole_step, 0.0)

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
        self._is_whole = False  # the optimizer's step comes next

    def validate_and_save_if_due(self, step: int, validate: Validate) -> bool:
        """Ends a step, writes its metrics, and returns whether it validated. After Ctrl-C or
        SIGTERM, it saves and raises Stopped."""
        self._unchecked = {"metrics": self._metrics, "rate": self._rate}
        self._is_whole = True
        is_due = self._log.is_time_to_validate(step)
        held_out = self._processes.from_main(validate()) if is_due else {}
        self._is_whole, self._unchecked = False, None  # the log may find that the step diverged
        self._log.write(step, self._metrics, self._rate, held_out)

        every, is_last = self.settings.save_every, step == self._total
        stop = any(self._processes.sum([len(self._signals)])) and not is_last
        is_best = self._log.best_step == step and not is_last
        if stop or is_best or (every and step % every == 0):
            # After the last step there is a model to save, which matters more.
            with only_a_note("the last save failed") if is_last else nullcontext():
                self._saves.save(self._scheduler, self._log, self.template)
        if stop:
            raise Stopped(step, self._saves.path(step), next(iter(self._signals), None))
        return is_due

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
        """Compute a JSON value once. Every process, and a resumed run, gets that same value."""
        if afresh or name not in self._saves.remembered:
            self._saves.remembered[name] = self._processes.from_main(compute())
        return self._saves.remembered[name]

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
        return next(line for line in self._log.all_lines if line["step"] == self._log.kept_step)

    def finished_model(self) -> Model:
        """What an earlier command trained, if `is_finished`."""
        folder = self.settings.output_dir
        scores = describes_scalar_head(load_config(folder))
        return load_model(folder, self.template, self.machine, quiet=True, scalar_head=scores)

    def finish(self, trained_on: Iterable[Record]) -> Model:
        """Save the last model or the best, its plot and run.json. Returns it, adapters merged.

        A signal that came too late to stop the training raises Stopped once that is done.
        """
        draft, folder, processes = self.folder, self.settings.output_dir, self._processes
        old = None  # where an earlier model goes
        with self._training:
            self._go_back_to_best()
            with writing_to(folder, self._saves.can_resume):
                model = whole_model(self.template, processes, draft)
                if self.is_main:
                    old = self._write(model, stored_keys(trained_on))
            if self.is_main:
                move_finished_run_up(folder)
                with only_a_note("the run's saves could not be removed"):
                    self._saves.tidy_up()
            processes.accelerator.wait_for_everyone()
        has_plot = (folder / self._plot).is_file()
        drawn = f", metrics.jsonl and {self._plot}" if has_plot else " and metrics.jsonl"
        say(f"\nSaved the model{drawn} in {folder}.")
        if self._files:
            say(f"Beside it: {', '.join(str(beside(folder, name)) for name in self._files)}.")
        if old:
            say_where_it_went(old)
        if any(processes.sum([len(signals := self._signals)])):
            raise Stopped(self._log.step, folder, next(iter(signals), None), is_finished=True)
        return model

    def _go_back_to_best(self) -> None:
        log, processes = self._log, self._processes
        if self.check_rows and log.best_step is not None:
            say(describe_choice(log.all_lines, len(self.check_rows)))
        elif log.kept_step != log.step:
            say(f"Keeping the model of step {log.kept_step}, whose held-out loss was lowest.")
        if log.kept_step == 0:  # these weights are in --model, and so need no save
            self._optimizer.state.clear()  # to make room for them
            processes.model = load_trainable(self.template, processes, scalar_head=False)
        elif log.kept_step != log.step:
            read_state(self._saves.path(log.kept_step), processes)

    def _write(self, model: Model, trained_on: set[str]) -> Path | None:
        """run.json comes last, since it marks the draft as complete. Returns where any earlier
        model is to go."""
        data, settings, draft = self._data, self.settings, self.folder
        save_model(model, self.template, draft, settings.system, data.reply_limit)
        with only_a_note(f"{self._plot} could not be drawn"):
            plot_run(self._log.initial, self._log.lines).savefig(draft / self._plot)
        earlier, parent = data.parent, full_name(settings.model) if settings.model else ""
        flags = {name: value for name, value in vars(settings).items() if name not in _PLACES}
        if self._recipe.get("reward_file"):
            flags["reward"] = str(Path(flags["reward"]).expanduser().resolve())
        rows = [name for name in self._files if (draft / name).is_file()]
        run_file = RunFile(
            id=fingerprint(self._recipe),
            method=self._method,
            parent=parent,
            parent_id=earlier.id if earlier else "",
            base=earlier.base if earlier and not earlier.is_base_model else parent,
            template=self.template.name,
            settings=flags,
            defaults=data.defaults,
            recipe=self._recipe,
            step=self._log.kept_step,
            reply_limit=data.reply_limit,
            data_fingerprint=data.fingerprint,
            held_out=sorted(stored_keys(data.held_out)),
            trained_on=sorted(trained_on.union(earlier.trained_on if earlier else ())),
            initial_metrics=self._log.initial,
            files=[name for name in file_names(draft) if name not in rows],
            beside=rows,
            **self._roles,
        )
        old_saves = self._saves.of_finished_runs()
        old = plan_to_make_way(settings.output_dir, settings.overwrite, rows, old_saves)
        give_usual_mode(draft)
        sync(draft)
        (draft / "run.json").write_text(run_file.to_json(settings.output_dir), encoding="utf-8")
        sync(draft)
        return old


_PLACES = ("model", "output_dir", "tokens_dir")  # settings that say only where something lies


def _short_name(model: str) -> str:
    return Path(full_name(model)).name if is_local(model) else full_name(model)
