"""tutorial.ipynb calls the steps, shows their results, and installs nothing outside Colab."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import read_jsonl

from support.rows.reading import PROJECT, SHIPPED_DATA

NOTEBOOK = PROJECT / "tutorial.ipynb"
CELLS = {cell["id"]: cell for cell in json.loads(NOTEBOOK.read_bytes())["cells"]}
COLOUR = re.compile(r"\x1b\[[\d;]*m")
PLOTS = {
    "sft-train": "checkpoints/sft/loss.png",
    "dpo-train": "checkpoints/dpo/reward_margin.png",
    "evaluate": "reports/comparison.png",
}


def source(kind):
    return "\n".join("".join(c["source"]) for c in CELLS.values() if c["cell_type"] == kind)


def test_the_notebook_is_committed_without_outputs():
    for name, cell in CELLS.items():
        assert not cell.get("outputs") and not cell.get("execution_count"), name


def test_the_notebooks_links_lead_somewhere():
    links = re.findall(r"\]\((?!https?:)([^)#]+)", source("markdown"))
    assert links
    assert not [link for link in links if not (PROJECT / link).exists()]


def set_up(url=""):
    exec("".join(CELLS["set-up"]["source"]), {"os": os, "REPOSITORY_URL": url})


@pytest.fixture
def colab(monkeypatch):
    """Colab, as far as the set-up cell can tell. git is real, and pip only notes its arguments."""
    colab, run = Mock(pip_calls=[]), subprocess.run

    def run_all_but_pip(command, **options):
        if command[0] == "git":
            return run(command, **options)
        colab.pip_calls.append(command[3:])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setitem(sys.modules, "google.colab", colab)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0+colab")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(subprocess, "run", run_all_but_pip)
    return colab


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            original = PROJECT / Path(name).name
            archive.writestr(name, original.read_bytes() if original.exists() else "")
    return {"project.zip": content.getvalue()}


def test_the_notebook_asks_colab_for_a_gpu():
    assert json.loads(NOTEBOOK.read_bytes())["metadata"]["accelerator"] == "GPU"


def test_outside_colab_the_set_up_runs_no_command(monkeypatch):
    monkeypatch.setattr(subprocess, "run", Mock())
    set_up("some-url")
    subprocess.run.assert_not_called()


@pytest.mark.parametrize("top", ["", "fine-tune-llm-main/"])  # from git archive, or from a website
def test_in_colab_one_upload_brings_the_code_and_pytorch_stays(colab, tmp_path, top):
    files = (f"{top}sft_train.py", f"{top}requirements.txt", f"__MACOSX/{top}._sft_train.py")
    colab.files.upload.side_effect = [{}, {"notes.txt": b"a"}, zipped("other.py"), zipped(*files)]
    for _ in range(3):
        with pytest.raises(ValueError, match="no zip file with sft_train"):
            set_up()
    assert not colab.pip_calls

    set_up()
    [(verb, *pins)] = colab.pip_calls
    kept = {f"{name}==1.0+colab" for name in ("torch", "numpy", "matplotlib")}
    tested = Path("requirements.txt").read_text().splitlines()
    others = {pin for pin in tested if not pin.startswith(("#", "torch=", "numpy=", "matplotlib="))}
    assert (verb, set(pins)) == ("install", kept | others)

    for folder in (Path.cwd(), tmp_path):  # the cell is run again, and then after a restart
        os.chdir(folder)
        set_up()
        assert Path.cwd() == tmp_path / "fine-tune-llm" == Path(sys.path[0])


@pytest.mark.skipif(not (PROJECT / ".git").exists(), reason="there is no repository to clone")
def test_in_colab_an_address_takes_the_place_of_the_upload(colab, tmp_path):
    with pytest.raises(RuntimeError, match=r"git clone .* failed"):
        set_up(str(tmp_path / "missing"))
    set_up(PROJECT.as_uri())
    assert (tmp_path / "fine-tune-llm/sft_train.py").samefile("sft_train.py")
    colab.files.upload.assert_not_called()


@pytest.mark.slow
def test_a_brief_run_shows_the_plots_and_replies_and_no_warning(tmp_path):
    if not os.environ.get("CI"):
        pytest.importorskip("nbclient")
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook, version=4, version_minor=5)
    probe = """
import gc, torch
gc.collect()
alive = sum(issubclass(type(each), torch.nn.Embedding) for each in gc.get_objects())
print(json.dumps([alive, base_reply, sft_reply, dpo_reply]))
"""
    notebook.cells.append(nbformat.v4.new_code_cell(probe, id="probe"))
    env = {"TUTORIAL_BRIEF": "1", "PYTHONPATH": str(PROJECT), "IPYTHONDIR": str(tmp_path)}
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=os.environ | env)
    nbformat.write(notebook, "executed.ipynb")  # to look at, if an assertion fails

    printed, pictures = dict.fromkeys(CELLS.keys() | {"probe"}, ""), {}
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stdout":
                printed[cell.id] += COLOUR.sub("", output.text)
            else:  # so there is no stderr, HTML, Markdown or repr
                assert set(output.get("data", ())) == {"image/png", "text/plain"}, output
                pictures[cell.id] = base64.b64decode(output.data["image/png"])
    assert pictures == {name: Path(path).read_bytes() for name, path in PLOTS.items()}
    for text in printed.values():
        assert not re.search(r"Traceback|Warning|\x1b", text), text

    row, pair = read_jsonl(SHIPPED_DATA)[0], read_jsonl(Path("checkpoints/dpo.pairs.jsonl"))[0]
    assert json.dumps(row["response"]) in printed["mask"] and "[<|endoftext|>]" in printed["mask"]
    alive, *replies = json.loads(printed["probe"])
    assert not alive
    tables = {
        "sft-reply": replies[:2],
        "dpo-reply": replies,
        "dpo-pair": [pair["prompt"], pair["chosen"], pair["rejected"]],
    }
    for name, texts in tables.items():
        for words in map(str.split, texts):  # a table wraps its cells
            assert words and all(word[:20] in printed[name] for word in words), printed[name]
    assert "multiple-choice questions" in printed["evaluate"]
    assert Path("reports/report.html").resolve().as_uri() in printed["report"]
