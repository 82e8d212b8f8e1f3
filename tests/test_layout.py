"""The map in CONTRIBUTING.md holds: imports point one way, and plumbing knows no method."""

import ast
import inspect
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import torch
from conftest import assert_same_weights, load, signal_during

from data_loader import build_examples, make_batch, numbered, plan_steps
from dpo_train import DPOSettings
from evaluate import evaluate_models
from grpo_train import GRPOSettings
from pretrain import PretrainSettings
from reward_train import RewardSettings
from sft_train import SFTSettings
from support.errors import Stopped
from support.lm.devices import choose_machine, set_up_machine
from support.rows.reading import PROJECT
from support.run.data import load_data
from support.run.plot import plot_run
from support.run.run import Method, finish, start_job
from support.run.run_file import read_metrics, read_run
from support.run.trainable import load_trainable
from support.settings import MachineSettings, TrainSettings
from utils import compute_log_probs, create_optimizer

# A file may import from its own line, and from any line above it.
LAYERS = [
    "support.errors support.console support.commands support.released",
    "support.settings support.atomic support.answers",
    "support.rows",
    "support.cli support.config_files",
    "support.fast",
    "support.lm",
    "support.exporting",
    "support.history",
    "support.drawing",
    "support.training",
    "support.evaluation",
    "support.pretraining",
    "support.retired",
    "data_loader utils gpt rewards",
    "dpo_pairs dpo_variants grpo_groups grpo_variants",
    "pretrain sft_train dpo_train reward_train grpo_train evaluate generate export",
    "break_it compare_methods compare_runs scaling_laws sentiment_experiment quickstart",
]
STEPS = LAYERS[-2].split()
SOURCES = [*PROJECT.glob("*.py"), *PROJECT.glob("support/**/*.py")]


def name_of(path):
    return ".".join(path.relative_to(PROJECT).with_suffix("").parts)


def layer(module):
    group = ".".join(module.split(".")[:2]) if module.startswith("support.") else module
    return next(index for index, names in enumerate(LAYERS) if group in names.split())


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "support":
            yield from (f"support.{each.name}" for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_imports_point_one_way():
    ours = {"support", *map(name_of, SOURCES)}
    edges = {
        (name_of(path), module)
        for path in SOURCES
        for module in imports(path)
        if module.split(".")[0] in ours and path.name != "__init__.py"
    }
    upwards = {(user, used) for user, used in edges if layer(used) > layer(user)}
    assert upwards == {
        ("support.settings", "support.retired")
    }  # only when an old name is asked for
    assert not [edge for edge in edges if set(edge) <= set(STEPS)]


def test_the_map_names_every_package():
    page = (PROJECT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    for path in PROJECT.glob("support/**/[!_]*.py"):
        assert path.stem in page and path.parent.name in page, path


def test_no_product_code_uses_a_mock_or_names_a_method_in_the_plumbing():
    assert not [path for path in SOURCES if "unittest.mock" in imports(path)]
    naming = {
        name_of(path)
        for path in PROJECT.glob("support/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in ("sft", "dpo", "pretrain", "grpo")
    }
    assert naming == {"support.commands", "support.released", "support.retired"}


@pytest.mark.parametrize(
    "settings", [SFTSettings, DPOSettings, PretrainSettings, RewardSettings, GRPOSettings]
)
def test_every_setting_is_one_hop_from_the_scripts_class(settings):
    near = [inspect.get_annotations(each) for each in (settings, *settings.__bases__)]
    assert {field.name for field in fields(settings)} <= set().union(*near)


def test_only_setting_up_seeds_and_tunes_the_allocator(tiny, monkeypatch):
    calls = []
    monkeypatch.setattr("platform.libc_ver", lambda: calls.append("allocator") or ("", ""))
    monkeypatch.setattr("torch.manual_seed", calls.append)
    choose_machine(MachineSettings(seed=5))
    load(tiny)
    assert not calls
    set_up_machine(MachineSettings(seed=5))
    assert calls == [5, "allocator"]


@dataclass(kw_only=True)
class OwnSettings(TrainSettings):
    model: str = ""


def train_a_new_method(settings):
    data = load_data(settings, settings.model)
    steps = plan_steps(build_examples(data.train, data.template, data.max_length), settings)
    method = Method("own", plot="own.png", shown=("doubt",), has_reference=True)
    with start_job(method, data) as job:
        model = load_trainable(data, job.engine)
        optimizer, scheduler = create_optimizer(model, len(steps), settings)
        model, optimizer = job.engine.prepare(model, optimizer)
        for step, [batch] in numbered(steps, job.start_or_resume(len(steps), scheduler)):
            loss = torch.square(compute_log_probs(model, **make_batch(batch))).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            job.log.write(step, {"loss": loss.item(), "doubt": loss.item() ** 0.5}, 0.1, {})
            job.save_if_due(step)
        finish(job, (record.key for record in data.train))


def test_a_new_method_needs_no_change_in_support(facts, tiny, lively, capsys):
    def train(folder, **more):
        flags = {"data": facts, "model": tiny, "max_steps": 3, "output_dir": Path(folder)}
        train_a_new_method(OwnSettings(**flags, **more))

    train("straight")
    assert "step 3/3  doubt" in capsys.readouterr().out
    with signal_during(2), pytest.raises(Stopped):
        train("own")
    train("own", resume=True)
    assert_same_weights("own", "straight")
    assert Path("own/own.png").is_file()
    panels = plot_run(read_run("own"), read_metrics("own")).axes
    assert [panel.get_title() for panel in panels] == ["Loss", "Doubt", "Learning rate"]
    summary = evaluate_models(facts, models=[lively, "own"], max_new_tokens=2)
    assert summary["reference"] == Path(tiny).name
