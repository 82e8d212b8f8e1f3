"""The glossary's names for TRL's settings and metrics are TRL's own."""

import inspect
import re
from dataclasses import fields

import pytest
import transformers

from support.rows.reading import PROJECT

trl = pytest.importorskip("trl")

PAGE = (PROJECT / "docs" / "reference" / "glossary.md").read_text(encoding="utf-8")
METHODS = ("SFT", "DPO", "Reward", "GRPO")


def trl_names(heading):
    """The names that a section calls shared, and those in its table's second column."""
    section = PAGE.split(f"\n## {heading}")[1].split("\n## ")[0]
    shared = section.partition("\n|")[0]
    theirs = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    spans = re.findall(r"`([^`]+)`", " ".join([shared, *theirs]))
    assert len(spans) > 10
    return {span.removeprefix("--").replace("-", "_") for span in spans}


def test_every_setting_is_a_field_of_a_trl_config():
    configs = [getattr(trl, f"{name}Config") for name in (*METHODS, "Model")]
    known = {field.name for config in configs for field in fields(config)}
    assert not trl_names("Settings") - known


def test_every_metric_is_logged_by_a_trl_trainer():
    trainers = [transformers.Trainer, *(getattr(trl, f"{name}Trainer") for name in METHODS)]
    source = "".join(inspect.getsource(inspect.getmodule(trainer)) for trainer in trainers)
    logged = re.findall(r'(?:_metrics\[mode\]|logs)\["([^"]+)"\]', source)
    assert not trl_names("Metrics") - set(logged)
