"""No model, answer, report or finished step is lost, and no model passes for another's child."""

import errno
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from conftest import (
    assert_same_metrics,
    assert_same_weights,
    read_jsonl,
    save_tiny,
    signal_during,
    snapshot,
    write_jsonl,
)

import compare_runs
import data_loader
import export
import generate
from dpo_train import train_dpo
from evaluate import evaluate_models
from grpo_train import train_grpo
from reward_train import train_reward
from sft_train import train_sft
from support.checkpoint.opening import find_parent, latest_checkpoint
from support.checkpoint.run_file import read_run
from support.errors import Stopped, UserError
from support.outputs import LEDGER
from support.rows.reading import PROJECT

SFT, DPO = Path("checkpoints/sft"), Path("checkpoints/dpo")
QUICK = {"max_rows": 3, "max_new_tokens": 3}


@pytest.fixture
def sft(pairs, tiny):
    return lambda **options: train_sft(**{"data": pairs, "model": tiny, "max_steps": 2} | options)


def dpo(*model, **options):
    train_dpo(*model, check_prompts=0, **options)


def contents(folder):
    return {path.relative_to(folder): content for path, content in snapshot(folder).items()}


def names(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


# Models


def test_a_rerun_moves_the_earlier_model_aside_and_leaves_the_users_files(sft, capsys):
    sft(save_every=2)
    earlier = contents(SFT)
    (SFT / "notes.txt").write_text("mine")
    sft(seed=1)
    assert contents("checkpoints/sft.old-1") == earlier
    assert (SFT / "notes.txt").read_text() == "mine"
    assert f"Moved the earlier model to {SFT}.old-1. Delete" in capsys.readouterr().out
    assert read_run("checkpoints/sft.old-1").parent == read_run(SFT).parent
    assert compare_runs.find_runs(Path("checkpoints")) == [SFT]
    assert compare_runs.find_runs(Path("checkpoints/sft.old-1"))


def test_only_overwrite_deletes_a_model_and_it_is_no_part_of_the_recipe(sft, tiny, pairs):
    sft()
    first = read_run(SFT).id
    sft(overwrite=True)
    assert (names("checkpoints"), read_run(SFT).id) == (["sft"], first)
    train_reward(tiny, SFT, pairs, max_steps=1)
    assert read_run("checkpoints/sft.old-1").id == first


def test_someone_elses_model_needs_overwrite(sft):
    save_tiny(SFT)
    (SFT / "model-00001-of-00002.safetensors").write_text("theirs")
    with pytest.raises(UserError, match="--overwrite"):
        sft()
    (SFT / "run.json").write_text("theirs")
    sft(overwrite=True)
    assert [path.name for path in SFT.glob("model*")] == ["model.safetensors"]


def test_rows_follow_their_model_and_a_users_rows_stay(sft):
    sft()
    rows = Path("checkpoints/dpo.pairs.jsonl")
    rows.write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        dpo(max_steps=1)
    dpo(max_steps=1, overwrite=True)
    with pytest.raises(UserError, match="is an input"):
        train_dpo(jsonl_path=rows, overwrite=True)
    dpo(max_steps=2)
    old = "checkpoints/dpo.old-1"
    assert read_jsonl(read_run(old).rows_file(old, "pairs.jsonl")) == read_jsonl(rows)
    shutil.rmtree(DPO)
    dpo(max_steps=1)  # the rows that were left behind are still known as ours
    assert Path("checkpoints/dpo.old-2.pairs.jsonl").is_file()


@pytest.mark.slow
def test_a_kill_at_any_move_loses_neither_model(sft, monkeypatch):
    class Killed(BaseException):
        pass

    sft()
    dpo(max_steps=1)
    earlier, replace = contents(DPO), Path.replace
    shutil.copytree("checkpoints", "start")
    for fatal in count():
        left = iter(range(fatal))

        def until_killed(path, target, left=left):
            if next(left, None) is None:
                raise Killed
            return replace(path, target)

        shutil.rmtree("checkpoints")
        shutil.copytree("start", "checkpoints")
        with monkeypatch.context() as patched, suppress(Killed):
            patched.setattr(Path, "replace", until_killed)
            dpo(max_steps=2)
            break
        before = snapshot("checkpoints")
        with suppress(UserError):  # which names --resume
            assert read_run(DPO).step == 1
        assert snapshot("checkpoints") == before  # opening a model only reads
        dpo(max_steps=2, resume=fatal > 0)  # until the first move, the run has not finished
        assert read_run(DPO).step == 2
        assert contents("checkpoints/dpo.old-1") == earlier
        assert len(list(Path("checkpoints").glob("*.jsonl"))) == 4
    assert fatal > 2 * len(earlier)


def test_a_model_is_moved_aside_across_disks(sft, monkeypatch):
    sft()
    earlier, replace = contents(SFT), Path.replace

    def within_a_disk(path, target):
        if path.parts[1] != target.parts[1]:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", within_a_disk)
    sft(seed=1)
    assert contents("checkpoints/sft.old-1") == earlier


# Answers, exports and reports


def answer(tiny, data, **options):
    options = {"max_new_tokens": 2} | options
    generate.main(generate.GenerateSettings(model=tiny, data=(data,), **options))


def export_examples(tiny, data, output=Path("answers.jsonl"), **options):
    data_loader.main(data_loader.LoaderSettings(model=tiny, data=(data,), export=output, **options))


@pytest.mark.parametrize("write", [answer, export_examples])
def test_an_earlier_file_of_ours_is_kept_unless_it_is_the_same(write, tiny, facts, pairs):
    write(tiny, facts)
    first = Path("answers.jsonl").read_bytes()
    write(tiny, facts)
    write(tiny, pairs)
    write(tiny, facts, overwrite=True)
    assert [path.read_bytes() for path in Path().glob("answers.old-*")] == [first]


@pytest.mark.parametrize("write", [answer, export_examples])
@pytest.mark.parametrize("row", [{"prompt": "a", "reply": "b"}, {"input_ids": [1, 2]}])
def test_a_users_file_that_looks_like_ours_needs_overwrite(write, row, tiny, facts):
    theirs = write_jsonl(Path("answers.jsonl"), [row])
    with pytest.raises(UserError, match="--overwrite"):
        write(tiny, facts)
    assert read_jsonl(theirs) == [row]
    write(tiny, facts, overwrite=True)
    assert read_jsonl(theirs) != [row]


@pytest.mark.parametrize("write", [answer, export_examples])
def test_no_input_is_ever_replaced(write, facts):
    model = save_tiny("model")
    Path("link.jsonl").symlink_to(facts)
    for output in (facts, Path("link.jsonl"), Path("model/config.json")):
        with pytest.raises(UserError, match=r"is an input|part of the model"):
            write(model, facts, output=output, overwrite=True)


def test_an_interrupted_export_leaves_no_file():
    def examples():
        yield [1, 2], [1, 2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        data_loader.data_report.export(examples(), Path("out.jsonl"), overwrite=False)
    assert not list(Path().iterdir())


def test_an_earlier_gguf_is_kept_with_its_modelfile(sft):
    pytest.importorskip("gguf")
    sft()
    export.main(export.ExportSettings())
    earlier = contents("exports/sft")
    del earlier[Path(LEDGER)]
    sft(seed=1)
    export.main(export.ExportSettings())
    assert contents("exports/sft/sft.old-1") == earlier


def test_an_earlier_report_is_kept_and_a_users_is_left_alone(sft):
    sft()
    evaluate_models(**QUICK)
    first = Path("reports/results.json").read_bytes()
    evaluate_models(**QUICK, seed=1)
    assert Path("reports/report.old-1/results.json").read_bytes() == first
    Path("reports/report.html").write_text("mine")
    with pytest.raises(UserError, match=r"report\.html would be overwritten"):
        evaluate_models(**QUICK)
    Path("reports/val_loss_comparison.png").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        compare_runs.main(compare_runs.CompareSettings())
    compare_runs.main(compare_runs.CompareSettings(overwrite=True))


@pytest.mark.parametrize(
    ("script", "settings", "file"),
    [
        ("break_it", "BreakSettings", "break_it.png"),
        ("scaling_laws", "ScalingSettings", "scaling_laws.json"),
        ("sentiment_experiment", "SentimentSettings", "pairs.jsonl"),
        ("compare_methods", "MethodSettings", "results.json"),
        ("practice", "PracticeSettings", "results.json"),
    ],
)
def test_an_experiment_refuses_a_users_file_before_its_work(script, settings, file, sft):
    sft()
    Path(file).write_text("mine")
    module = __import__(script)
    with pytest.raises(UserError, match="--overwrite"):
        module.main(getattr(module, settings)(output_dir=Path()))


# Lineage


def test_a_dpo_model_is_taken_only_if_it_came_from_todays_sft(sft, capsys):
    sft()
    dpo(max_steps=1)
    assert latest_checkpoint(SFT, DPO, Path("none")) == str(DPO)
    assert list(evaluate_models(**QUICK)["models"]) == ["base", "SFT", "DPO"]
    sft(seed=1)
    assert latest_checkpoint(SFT, DPO, Path("none")) == str(SFT)
    assert f"Using {SFT}, since {DPO} was not trained from it" in capsys.readouterr().err
    results = evaluate_models(**QUICK)
    assert list(results["models"]) == ["base", "SFT"]
    assert "was not trained from today's" in results["warnings"][0]


def test_a_named_dpo_model_is_compared_with_its_true_parent(sft):
    sft()
    dpo(max_steps=1)
    sft(seed=1)
    assert Path(find_parent(read_run(DPO))).name == "sft.old-1"
    results = evaluate_models(**QUICK, models=[SFT, DPO])
    assert (results["reference"], results["verdict"][-1]["from"]) == ("sft.old-1", "sft.old-1")
    assert results["pairs"]
    shutil.rmtree("checkpoints/sft.old-1")
    with pytest.raises(UserError, match="which is gone"):
        evaluate_models(**QUICK, models=[SFT, DPO])


def test_the_same_recipe_with_other_weights_is_another_parent(sft):
    sft()
    dpo(max_steps=1)
    sft()
    assert latest_checkpoint(SFT, DPO, Path("none")) == str(DPO)
    sft(seed=1, output_dir="other")
    shutil.copy("other/model.safetensors", SFT)
    assert latest_checkpoint(SFT, DPO, Path("none")) == str(SFT)


def test_lineage_goes_through_a_stage_between_and_back_to_the_base(sft, tiny):
    sft(output_dir="first")
    sft(model="first")
    sft(model=SFT, output_dir="between")
    dpo("between", max_steps=1)
    assert latest_checkpoint(SFT, DPO, Path("none")) == str(DPO)
    sft(model=save_tiny("base"))
    save_tiny("base", initializer_range=0.1)
    assert list(evaluate_models(**QUICK)["models"]) == ["SFT"]


# Failures in the loop

GOOD = "def score(prompt, reply, answer):\n    return sum(map(ord, reply)) % 7\n"
FAULTY = """import os, signal, time
calls = []

def score(prompt, reply):
    calls.append(0)
    if len(calls) == {call} and os.environ.get("RANK", "1") == "1":
        {fault}
    return sum(map(ord, reply)) % 7
"""
# With 2 validation prompts, calls 1-2 validate, 3-6 are step 1, 7-10 step 2, 11-12 validate, ...
GRPO = {"max_steps": 4, "eval_every": 2, "batch_size": 2, "group_size": 2, "max_new_tokens": 4}
GRPO |= {"check_prompts": 0}


@pytest.fixture
def grpo(tiny, facts):
    held_out = write_jsonl(Path("val.jsonl"), [{"instruction": f"{n}?"} for n in range(2)])

    def train(source, output_dir="out", **options):
        Path("r.py").write_text(source)
        usual = GRPO | {"reward": "r.py:score", "val_data": held_out, "learning_rate": 1e-3}
        return train_grpo(tiny, output_dir, facts, **usual | options)

    return train


def assert_resumes_as_a_straight_run(grpo, **options):
    grpo(GOOD, resume=True, **options)
    grpo(GOOD, "straight", **options)
    assert_same_weights("out", "straight")
    assert_same_metrics("out", "straight")


@pytest.mark.parametrize(
    ("fault", "call", "step", "options"),
    [
        ("1 / 0", 8, 1, {}),
        ("return None", 18, 3, {"lora_rank": 2}),
        ("return float('nan')", 11, 2, {"save_every": 2}),
        ("1 / 0", 22, 4, {"keep_best": True}),
    ],
)
def test_a_bad_reward_costs_no_step_once_it_is_mended(grpo, fault, call, step, options, capsys):
    with pytest.raises(UserError, match="The reward") as failure:
        grpo(FAULTY.format(call=call, fault=fault), **options)
    [note] = failure.value.__notes__
    assert f"Step {step} is saved" in note and "--resume" in note
    assert_resumes_as_a_straight_run(grpo, **options)
    assert "The file of --reward has changed" in capsys.readouterr().out


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
@pytest.mark.parametrize("signals", [["SIGINT"] * 2, ["SIGTERM"] * 2, ["SIGTERM"]])
def test_a_signal_ends_a_hung_reward_with_a_save(grpo, signals, monkeypatch):
    monkeypatch.setattr("support.run.stopping.PATIENCE", 0.2 if len(signals) == 1 else 100)
    hang = "".join(f"signal.raise_signal(signal.{name}); " for name in signals) + "time.sleep(60)"
    start = time.monotonic()
    with pytest.raises(Stopped, match="after step 2"):
        grpo(FAULTY.format(call=14, fault=hang))
    assert time.monotonic() - start < 30
    assert_resumes_as_a_straight_run(grpo)


def test_a_finished_run_starts_again_for_a_mended_reward(grpo):
    grpo(GOOD, save_every=2)
    grpo(GOOD.replace("% 7", "% 5"), resume=True)
    assert read_run("out").recipe["reward_file"] != read_run("out.old-1").recipe["reward_file"]


@pytest.mark.parametrize("mending", ["% 7 + 0", "% 7 * -1"])
def test_dpo_goes_on_with_a_mended_reward_only_if_it_gives_the_same_pairs(
    lively, facts, mending, capsys
):
    options = {"reward": "r.py:score", "pairs_from": "best-of-n", "max_new_tokens": 4}
    options |= {"max_steps": 3, "learning_rate": 1e-3, "jsonl_path": facts}
    Path("r.py").write_text(GOOD)
    with signal_during(2), pytest.raises(Stopped):
        dpo(lively, "out", **options)
    Path("r.py").write_text(GOOD.replace("% 7", mending))
    dpo(lively, "out", resume=True, **options)
    assert ("Resuming from" in capsys.readouterr().out) == ("+" in mending)
    dpo(lively, "straight", **options)
    assert read_jsonl(Path("out.pairs.jsonl")) == read_jsonl(Path("straight.pairs.jsonl"))
    assert_same_weights("out", "straight")


def test_a_reward_model_with_other_weights_is_not_a_mended_reward(grpo, tiny, pairs):
    train_reward(tiny, "judge", pairs, max_steps=1)
    with signal_during(2), pytest.raises(Stopped):
        grpo("", "learned", reward="judge")
    train_reward(tiny, "judge", pairs, max_steps=2)
    with pytest.raises(UserError, match="--reward changed"):
        grpo("", "learned", reward="judge", resume=True)


@pytest.mark.parametrize("fault", ["half-applied", "diverged", "diverged, and validation fails"])
def test_a_broken_step_is_never_saved(sft, fault, monkeypatch):
    step, calls = torch.optim.AdamW.step, count(1)

    def third_breaks(optimizer, *rest):
        step(optimizer, *rest)
        if next(calls) == 3:
            if fault == "half-applied":
                raise UserError("broken")
            optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)
            if "validation" in fault:
                monkeypatch.setattr("sft_train.show_sample", lambda *_: int("broken"))

    monkeypatch.setattr(torch.optim.AdamW, "step", third_breaks)
    monkeypatch.setattr("sft_train.show_sample", lambda *_: None)
    with pytest.raises(ValueError) as failure:
        sft(max_steps=6, save_every=2, eval_every=3)
    [save] = SFT.glob("saves/step-*")
    assert (save.name, failure.value.__notes__) == ("step-2", [f"The last save is {save}."])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the launchers are tested on Linux")
def test_a_reward_that_fails_in_one_process_of_two_is_saved_and_resumed(tiny, facts):
    def launch(source, *flags):
        Path("r.py").write_text(source)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--nproc-per-node", "2", PROJECT / "grpo_train.py", "--model", tiny]
        command += ["--data", facts, "--reward", "r.py:score", "--val-fraction", "0"]
        command += ["--device", "cpu", "--precision", "fp32", "--learning-rate", "1e-3"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in GRPO.items()]
        return subprocess.run([*command, *flags], capture_output=True, text=True, timeout=200)

    assert "Step 2 is saved" in launch(FAULTY.format(call=10, fault="1 / 0")).stderr
    assert "step-2" in launch(GOOD, "--resume").stdout
    alone = GRPO | {"batch_size": 4, "learning_rate": 1e-3, "val_fraction": 0}
    train_grpo(tiny, "straight", facts, reward="r.py:score", **alone)
    assert_same_weights("checkpoints/grpo", "straight", 1e-4)
