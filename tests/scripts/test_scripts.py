"""The scripts as commands: mistakes, machines and what a model's folder may do."""

import json
import os
import pickle
import runpy
import shlex
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from conftest import load, read_jsonl, save_tiny
from torch.utils.data import DataLoader

from benchmarks import tutorial
from data_loader import create_dataloader
from support import cli, commands
from support.checkpoint.run_file import read_run
from support.cli import run_script
from support.errors import UserError
from support.lm.devices import choose_machine, has_bf16
from support.lm.hub import model_folder
from support.rows.reading import PROJECT
from support.settings import GPT2, MachineSettings, TrainSettings
from utils import load_tokenizer


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sft_train.py --data nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("sft_train.py --data empty.jsonl", "empty.jsonl is empty"),
        ("sft_train.py --data broken.jsonl", "broken.jsonl, line 2: not valid JSON"),
        ("sft_train.py --batch-size 0", "--batch-size is 0. Make it greater than 0"),
        ("sft_train.py --learning-rate nan", "--learning-rate is nan"),
        ("sft_train.py --val-fraction 1", "--val-fraction is 1.0"),
        ("sft_train.py --device cuda", "--device cuda is not available"),
        ("sft_train.py --precision bf16", "no bf16 instructions"),
        ("sft_train.py --model {tiny} --max-length 2000", "reads 1024 tokens"),
        ("sft_train.py --model {tiny} --output-dir empty.jsonl", "is a file"),
        ("sft_train.py --model {tiny} --template model", "has no chat template"),
        ("sft_train.py --precision fp16", "fp16 is for CUDA"),
        ("sft_train.py --load-in-4bit", "Add adapters"),
        ("sft_train.py --model {tiny} --keep-best --val-fraction 0", "needs validation rows"),
        ("sft_train.py --config none.yaml", "none.yaml does not exist"),
        ("dpo_train.py", "Run sft_train.py first"),
        ("dpo_train.py --loss ipo --label-smoothing 0.1", "does not apply"),
        ("evaluate.py", "Run sft_train.py first"),
        ("evaluate.py --habit (", "no regular expression"),
        ("generate.py --model checkpoints/dpo", "Run dpo_train.py first"),
        ("generate.py --top-p 0", "--top-p is 0.0"),
        ("data_loader.py --model {tiny} --row 9999", "--row is 9999"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_loads(monkeypatch, tiny, command, message):
    Path("empty.jsonl").touch()
    Path("broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", pytest.fail)
    monkeypatch.setattr("sys.argv", [word.format(tiny=tiny) for word in command.split()])
    with pytest.raises(SystemExit, match=message) as stop:
        runpy.run_path(str(PROJECT / sys.argv[0]), run_name="__main__")
    assert "\n" not in stop.value.code


def test_a_bad_file_exits_non_zero_without_a_traceback_or_transformers():
    command = [sys.executable, "-X", "importtime", PROJECT / "sft_train.py", "--data", "no.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: no.jsonl does not exist")
    assert "Traceback" not in done.stderr
    assert "| transformers\n" not in done.stderr
    assert "| matplotlib\n" not in done.stderr


@pytest.mark.parametrize(
    ("cuda", "mps", "device"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_device_is_cuda_then_mps_then_cpu(monkeypatch, cuda, mps, device):
    monkeypatch.setattr("torch.cuda.is_available", lambda: cuda)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: mps)
    assert choose_machine(MachineSettings()).device.type == device


@pytest.mark.parametrize(("feature", "bf16"), [("avx2", False), ("avx512_bf16", True)])
def test_bf16_is_used_only_where_the_cpu_has_it(monkeypatch, feature, bf16):
    monkeypatch.setattr("support.lm.devices.has_bf16", has_bf16)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {feature: True})
    assert choose_machine(MachineSettings()).bf16 == bf16
    assert not choose_machine(MachineSettings(precision="fp32")).bf16


def test_a_cached_model_needs_no_network(gpt2_tokenizer, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", pytest.fail)
    assert (model_folder(GPT2) / "config.json").is_file()


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


def test_no_code_from_a_models_folder_runs():
    folder = Path(save_tiny("pickled"))
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(UserError, match="does not load"):
        load(folder)

    folder = Path(save_tiny("custom"))
    (folder / "own.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="does not load"):
        load(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "damaged"), ('{"format_version": 2}', "damaged"), ('{"format_version": 99}', "newer")],
)
def test_an_unreadable_run_file_is_named(content, message):
    Path(save_tiny("run"), "run.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_run("run")


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp16")])
def test_a_gpu_without_bf16_gets_fp16(monkeypatch, native, precision):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("support.lm.devices.has_bf16", lambda device: native)
    assert str(choose_machine(MachineSettings())) == f"cuda in {precision}"


@pytest.mark.slow
def test_an_ascii_console_prints_cjk_and_emoji_and_gets_the_same_ids(tiny):
    row = {"instruction": "什么是栈？", "response": "後入れ先出し 🙂"}  # noqa: RUF001
    Path("d.jsonl").write_text(json.dumps(row, ensure_ascii=False), encoding="utf-8")
    flags = ["--data", "d.jsonl", "--model", tiny, "--val-fraction", "0", "--export", "ids.jsonl"]
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, PROJECT / "data_loader.py", *flags]
    subprocess.run(command, env=os.environ | ascii_only, check=True)
    [exported] = read_jsonl(Path("ids.jsonl"))
    tokenizer = load_tokenizer(tiny)
    learned = [label for label in exported["labels"] if label != -100]
    assert learned == [*tokenizer.encode(row["response"]), tokenizer.eot_token]


@pytest.mark.parametrize("unseen", ["\xa0", "\x00", "\x1b", "\u0301", "\u200b"])
def test_the_loader_points_out_a_character_that_is_hard_to_see(monkeypatch, capsys, tiny, unseen):
    rows = [
        {"instruction": "Q", "response": reply} for reply in ("Café\t👩\u200d💻", f"A{unseen}B")
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--model", tiny, "--data", "rows.jsonl", "--val-fraction", "0"]
    monkeypatch.setattr("sys.argv", ["data_loader.py", *flags])
    runpy.run_path(str(PROJECT / "data_loader.py"), run_name="__main__")
    shown = " ".join(" ".join(capsys.readouterr()).split())
    assert (
        f"1 row (first on line 2) a character that is hard to see, such as U+{ord(unseen):04X}"
        in shown
    )


@pytest.mark.slow
def test_loader_workers_under_spawn_give_the_same_batches(facts, tiny):
    plain = create_dataloader(facts, load_tokenizer(tiny), shuffle=False)
    spawned = DataLoader(
        plain.dataset,
        batch_size=plain.batch_size,
        collate_fn=plain.collate_fn,
        num_workers=1,
        multiprocessing_context="spawn",
    )
    torch.testing.assert_close(list(spawned), list(plain))


@pytest.mark.slow
def test_evaluate_py_and_hugging_faces_evaluate_both_work(tiny, facts):
    if not list(distributions(name="evaluate")):
        pytest.skip("Hugging Face's evaluate is not installed")
    flags = ["--models", tiny, "--data", facts, "--max-new-tokens", "2"]
    subprocess.run([sys.executable, PROJECT / "evaluate.py", *flags], check=True)
    assert Path("reports/report.html").is_file()
    # Python looks beside the script first. So anywhere else, the name is Hugging Face's.
    subprocess.run([sys.executable, "-c", "from evaluate import EvaluationModule"], check=True)


def test_a_tilde_is_the_home_folder_and_a_hint_quotes_its_paths(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["sft_train.py", "--output-dir", "~/my runs"])
    parsed = []
    run_script(parsed.append, TrainSettings, None)
    assert parsed[0].output_dir == tmp_path / "my runs"
    hint = commands.command("dpo_train.py", "--model", "my runs")
    assert shlex.split(hint) == ["python", "dpo_train.py", "--model", "my runs"]


def test_a_flag_gets_its_type_even_in_settings_that_check_nothing(monkeypatch):
    monkeypatch.setattr("sys.argv", ["tutorial.py", "--output-dir", "kept", "--commits", "a"])
    parsed = cli._parse(tutorial.Settings, None)
    assert (parsed.output_dir, parsed.commits) == (Path("kept"), ("a",))
