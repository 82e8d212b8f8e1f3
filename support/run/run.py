"""What surrounds a training loop: its device, its log, its saves, and the folder that it fills.

A run writes into a draft folder. An earlier checkpoint stays whole until the new one is complete.
If the final move is refused, the next script that uses the folder completes it. A plot or a tracker
that fails costs only a note.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch.optim.lr_scheduler import LambdaLR

from support.atomic import DRAFT, file_names, finished_files, move_finished_run_up, sync, writing_to
from support.console import only_a_note, say
from support.errors import Stopped, UserError
from support.lm.hub import full_name
from support.lm.models import Model, load_config, load_model, save_model
from support.lm.scalar_head import describes_scalar_head
from support.run.data import Prepared
from support.run.log import RunLog
from support.run.overwriting import check_output_dir, sole_use
from support.run.plot import plot_run
from support.run.processes import Engine
from support.run.run_file import Run
from support.run.saves import Saves
from support.run.signals import deferred_signals
from support.run.trainable import whole_model
from support.settings import TrainSettings, flag_values

Step = TypeVar("Step")
_Read = TypeVar("_Read", bound=Prepared[Any], covariant=True)
_Input = TypeVar("_Input", bound=Prepared[Any])
_Settings = TypeVar("_Settings", bound=TrainSettings)


@dataclass(frozen=True)
class Method:
    """All that the plumbing knows of a training script."""

    name: str  # for run.json
    plot: str = "loss.png"  # the file for its curves
    shown: tuple[str, ...] = ("loss",)  # the metrics to print; all of them are logged
    files: tuple[str, ...] = ()  # what the script itself writes into job.folder
    has_reference: bool = False  # evaluation then measures from the model that it started from
    makes_base_model: bool = False  # later steps then take neither its data nor its template


@dataclass
class Job(Generic[_Read]):
    method: str
    data: _Read
    engine: Engine
    saves: Saves
    log: RunLog
    folder: Path  # the draft
    about: Method = Method("")

    @property
    def settings(self: "Job[Prepared[_Settings]]") -> _Settings:
        return self.data.settings

    @property
    def is_finished(self) -> bool:
        """Whether --resume found nothing left to do."""
        return self.saves.is_finished

    @property
    def starts_afresh(self) -> bool:
        return not self.saves.resumed

    def start_or_resume(self, total_steps: int, scheduler: LambdaLR) -> int:
        """Returns the first step to take. From here on, Ctrl-C waits for `save_if_due`."""
        return self.saves.start_or_resume(total_steps, scheduler, self.log)

    def save_if_due(self, step: int) -> None:
        """For --save-every, --keep-best, Ctrl-C or SIGTERM. After a signal it raises Stopped."""
        self.saves.save_if_due(step)

    def steps(self, plan: Sequence[Step], scheduler: LambdaLR) -> Iterator[tuple[int, Step]]:
        """Those two calls as one iterator, for scripts of earlier releases."""
        for numbered in self.saves.resumable(plan, scheduler, self.log):
            yield numbered
            self.log.warn_if_sunk("chosen_logp")

    def finished_model(self) -> Model:
        folder, template = self.data.settings.output_dir, self.data.template
        scores = describes_scalar_head(load_config(folder))
        return load_model(folder, template, self.engine.machine, quiet=True, scalar_head=scores)


@contextmanager
def start_job(method: Method, data: _Input, **facts: object) -> Iterator[Job[_Input]]:
    """`facts` are whatever else decides the weights, for --resume to compare."""
    engine, folder = Engine(data.settings), data.settings.output_dir
    draft = folder / DRAFT
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a folder for --output-dir.")
    with sole_use(folder) if engine.is_main else nullcontext(True) as is_free:
        if not engine.from_main(is_free):
            raise UserError(f"Another run is using {folder}. Wait, or choose another --output-dir.")
        saves, log = Saves(method.name, data, engine, **facts), RunLog(draft, engine, method.shown)
        job = Job(method.name, data, engine, saves, log, draft, method)
        if job.is_finished:
            say(f"The run in {folder} has already finished.")
            yield job
            return
        check_output_dir(data.settings, (method.plot, *method.files))
        if engine.is_main:
            shutil.rmtree(draft, ignore_errors=True)  # left by a run that was killed
            draft.mkdir()
        try:
            with saves.while_training:
                yield job
        finally:
            if engine.is_main and finished_files(draft) is None:
                shutil.rmtree(draft, ignore_errors=True)


def finish(job: Job[Any], trained_on: Iterable[str]) -> Model:
    """Save the last model or the best, its plots and run.json. Returns it, adapters merged.

    A signal that came too late to stop the training raises Stopped once that is done.
    """
    engine, draft, folder, plot = job.engine, job.folder, job.folder.parent, job.about.plot
    with job.saves.while_training, deferred_signals() as signals:
        job.saves.end_training()
        with writing_to(folder, job.saves.can_resume):
            model = whole_model(job.data, engine, draft)
            if engine.is_main:
                system = getattr(job.data.settings, "system", None)  # older settings have none
                save_model(model, job.data.template, draft, system)
                run = _describe(job, set(trained_on))
                with only_a_note(f"{plot} could not be drawn"):
                    plot_run(run, job.log.lines).savefig(draft / plot)
                sync(draft)
                run.write(draft, files=file_names(draft))
                sync(draft)
        if engine.is_main:
            move_finished_run_up(folder)
            with only_a_note("the run's saves could not be removed"):
                job.saves.tidy_up()
        engine.accelerator.wait_for_everyone()
    drawn = f", metrics.jsonl and {plot}" if (folder / plot).is_file() else " and metrics.jsonl"
    say(f"\nSaved the model{drawn} in {folder}.")
    signals = job.saves.signals + signals
    if any(engine.sum([len(signals)])):
        raise Stopped(job.log.step, folder, signals[0] if signals else None, is_finished=True)
    return model


def _describe(job: Job[Any], trained_on: set[str]) -> Run:
    data, log, earlier = job.data, job.log, job.data.parent
    parent = full_name(data.settings.model) if data.settings.model else ""
    return Run(
        method=job.method,
        parent=parent,
        parent_id=earlier.id if earlier else "",
        base=earlier.base if earlier and earlier.is_post_training else parent,
        template=data.template.name,
        settings=flag_values(data.settings),
        recipe=job.saves.recipe,
        step=log.kept_step,
        data_fingerprint=data.fingerprint,
        held_out=data.held_out_keys,
        trained_on=sorted(trained_on.union(earlier.trained_on if earlier else ())),
        initial_metrics=log.initial,
        is_base_model=job.about.makes_base_model,
        has_reference=job.about.has_reference,
    )
