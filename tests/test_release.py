"""What worked with a release, and what a release stored, still works. See CONTRIBUTING.md."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import (
    FACTS,
    assert_same_weights,
    read_jsonl,
    save_tiny,
    snapshot,
    write_jsonl,
)

import export

pytestmark = pytest.mark.slow

RELEASES = ["239a786"]
HELPERS = Path(__file__).parent / "release"
PROJECT = HELPERS.parent.parent

_REFUSALS = "tests/test_files.py::test_a_bad_file_gets_a_message_that_names_the_cause"
# Of a release's own tests, these do not apply to later code.
NOT_ABOUT_THE_INTERFACE = {
    "tests/test_docs.py": "its docs quote its own code",
    "tests/test_exercises.py": "today's copy covers the same",
    "tests/test_identities.py::test_the_tied_matrix_keeps": "it spies on a private class",
    "tests/test_generation.py::test_finished_rows": "it expects prompts to be padded",
    "tests/test_evaluate.py::test_a_model_compared_with_itself": "it counts the metrics",
    "tests/test_saves.py::test_no_code_from_a_save_runs[random": "it expects damage to be ignored",
    f"{_REFUSALS}[d.csv-My data": "a title above the header is now passed over",
    f"{_REFUSALS}[d.json-content13": "an object that wraps the rows is now read",
    "tests/test_pretrain.py::test_sft_does_not_inherit": "it counts the shipped rows",
    "tests/test_memory.py::test_fp16_skips": "it replaces the engine's private parts",
}


def python(*arguments, code, cwd, given=""):
    """Runs with `code` as the checkout."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(code), "PYTHONUTF8": "1"},
        input=given,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    for extra in ("peft", "trl"):
        pytest.importorskip(extra)
    command = ["git", "archive", "--format=zip", request.param]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, check=False)
    if done.returncode and not os.environ.get("CI"):
        pytest.skip("needs the repository's whole history")
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder)
    return folder


def use(code, folder):
    rows = [{"instruction": f"{n}. {q}", "response": a} for n in range(6) for q, a in FACTS]
    write_jsonl(folder / "rows.jsonl", rows)
    pairs = [{"prompt": row["instruction"], "chosen": "Yes.", "rejected": "No!"} for row in rows]
    write_jsonl(folder / "pairs.jsonl", pairs)
    (folder / "story.txt").write_text("\n".join(row["response"] for row in rows))
    save_tiny(folder / "base")
    return python(HELPERS / "use.py", "start", code=code, cwd=folder)


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    """A folder in which the release was used, and what it printed."""
    folder = tmp_path_factory.mktemp("stored")
    return folder, use(release, folder)


def assert_same_runs(ours, theirs):
    runs = list(theirs.iterdir())
    assert len(runs) == 6
    for run in runs:
        assert_same_weights(ours / run.name, run, 1e-4)
        new, old = (read_jsonl(folder / "metrics.jsonl") for folder in (ours / run.name, run))
        assert_holds(new, [{k: v for k, v in line.items() if k != "seconds"} for line in old])
        assert {path.name for path in run.iterdir()} <= set(os.listdir(ours / run.name))  # noqa: PTH208


def assert_holds(new, old, where=""):
    """Everything in `old` stands in `new`, which may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{where}/{key}")
    elif isinstance(old, list):
        for ours, theirs in zip(new, old, strict=True):
            assert_holds(ours, theirs, where)
    elif isinstance(old, float):
        assert new == pytest.approx(old, rel=2e-4, abs=2e-4), where
    else:
        assert new == old, where


def results(folder):
    """Without the verdict, which only puts the differences into words, or the models' paths."""
    summary = json.loads((folder / "results.json").read_bytes())
    for model in summary["models"].values():
        model["model"] = Path(model["model"]).name
    assert all(each["title"] and each["sentences"] for each in summary.pop("verdict"))
    return summary


def broken_calls(old, new):
    """Both are lists of (name, kind, has a default)."""
    places = [name for name, kind, _ in new if kind != "KEYWORD_ONLY"]
    optional = {name: has_default or kind.startswith("VAR") for name, kind, has_default in new}
    for place, (name, kind, has_default) in enumerate(old):
        if name not in optional or (has_default and not optional[name]):
            yield f"{name} is gone or required"
        elif kind.startswith("POSITIONAL") and places[place : place + 1] != [name]:
            yield f"{name} has moved"
    added = optional.keys() - {name for name, _, _ in old}
    yield from (f"{name} is new and required" for name in added if not optional[name])


def breaks(old, new):
    for name, before in old.items():
        now = new.get(name, {"calls": {}, "has": []})
        yield from (f"{name} lost {each}" for each in before["has"] if each not in now["has"])
        for member, call in before["calls"].items():
            gone = member not in now["calls"]
            faults = ["is gone"] if gone else broken_calls(call, now["calls"][member])
            yield from (f"{name}.{member}: {fault}" for fault in faults)


def test_every_public_name_argument_and_flag_is_still_there(release):
    described = python(HELPERS / "describe.py", code=release, cwd=release).splitlines()[-1]
    today = python(HELPERS / "describe.py", code=PROJECT, cwd=PROJECT, given=described)
    old, new = json.loads(described), json.loads(today.splitlines()[-1])
    assert "loss=ipo" in old["dpo_train:DPOSettings"]["has"]
    assert "a number as the default of epochs" in old["dpo_train:DPOSettings"]["has"]
    assert not list(breaks(old, new))

    del new["support.models:load_model"]
    new["utils:generate_text"]["calls"][""].insert(0, ["extra", "POSITIONAL_OR_KEYWORD", False])
    assert {"support.models:load_model.: is gone", "utils:generate_text.: model has moved"} < set(
        breaks(old, new)
    )


def test_its_own_tests_pass_on_todays_code(release, tmp_path):
    leftovers = shutil.ignore_patterns(".*", "tests", "checkpoints", "reports", "build")
    shutil.copytree(PROJECT, code := tmp_path / "today", ignore=leftovers)
    shutil.copytree(release / "tests", code / "tests")
    skipped = [f"--deselect={name}" for name in NOT_ABOUT_THE_INTERFACE]
    python("-m", "pytest", "-q", *skipped, code=code, cwd=code)


def test_its_scripts_give_the_same_results_on_todays_support(release, stored, tmp_path):
    shutil.copytree(release, code := tmp_path / "mixed", ignore=shutil.ignore_patterns("support"))
    shutil.copytree(PROJECT / "support", code / "support")
    (folder, said), says = stored, use(code, tmp_path)
    assert_same_runs(tmp_path / "checkpoints", folder / "checkpoints")
    assert_holds(results(tmp_path / "reports"), results(folder / "reports"))
    for start, end in (("$ generate.py", "$ compare_runs.py"), ("step 1/6  loss 0.693", "\n")):
        assert says.split(start)[1].split(end)[0] == said.split(start)[1].split(end)[0]


@pytest.mark.parametrize("name", ["sft", "dpo", "lora"])
def test_what_it_stored_exports(stored, name):
    gguf = pytest.importorskip("gguf")
    export.main(export.ExportSettings(model=str(stored[0] / "checkpoints" / name)))
    fields = gguf.GGUFReader(f"exports/{name}/{name}.gguf").fields
    assert "### Instruction:" in fields["tokenizer.chat_template"].contents()
    assert "### Instruction:" in Path("exports", name, "Modelfile").read_text(encoding="utf-8")


def test_what_it_stored_opens_and_resumes_to_the_same_weights(stored):
    from support.plots import plot_comparison

    folder, _ = stored
    finished = snapshot(folder / "checkpoints")
    says = python(HELPERS / "use.py", "resume", code=PROJECT, cwd=folder)
    assert says.count("Resuming from") == says.count("has already finished") == 6
    assert snapshot(folder / "checkpoints") == finished
    assert_same_runs(folder / "stopped", folder / "checkpoints")
    assert not list(folder.glob("stopped/*/saves-*"))
    assert_holds(results(folder / "again"), earlier := results(folder / "reports"))
    assert len(plot_comparison(earlier["models"]).axes) == 11


@pytest.mark.parametrize(
    "command",
    [
        "sft_train.py --model base",
        "dpo_train.py --model base --pairs-from data --num-pairs 8 --max-new-tokens 4",
        "pretrain.py --n-layer 1 --n-embd 16 --eval-windows 8",
    ],
)
def test_a_run_on_its_shipped_rows_resumes_on_those_rows(release, command, tmp_path):
    save_tiny(tmp_path / "base")
    script, *flags = f"{command} --max-steps 4 --save-every 2 --precision fp32".split()
    python(release / script, *flags, "--output-dir", "whole", code=release, cwd=tmp_path)
    [save] = tmp_path.glob("whole/saves-*/step-2")
    shutil.copytree(save, tmp_path / "stopped" / save.parent.name / save.name)
    flags += ["--output-dir", "stopped", "--resume"]
    assert "Resuming from" in python(PROJECT / script, *flags, code=PROJECT, cwd=tmp_path)
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole", 1e-4)


def test_its_model_is_scored_on_the_shipped_rows_that_it_held_out(release, tmp_path):
    save_tiny(tmp_path / "base")
    shutil.copytree(release, code := tmp_path / "checkout")
    python(code / "sft_train.py", "--model", "base", "--max-steps", "2", code=code, cwd=tmp_path)
    flags = ["--max-new-tokens", "2", "--output-dir"]
    python(code / "evaluate.py", *flags, "then", code=code, cwd=tmp_path)
    shutil.rmtree(code)
    python(PROJECT / "evaluate.py", *flags, "now", code=PROJECT, cwd=tmp_path)
    then, now = (results(tmp_path / name)["models"]["SFT"]["figures"] for name in ("then", "now"))
    assert_holds(now["perplexity"], then["perplexity"])
