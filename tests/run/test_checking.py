"""DPO and GRPO check themselves on prompts that they set aside, and keep their best weights."""

import shutil
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from conftest import (
    assert_same_metrics,
    assert_same_weights,
    read_jsonl,
    save_tiny,
    signal_during,
    write_jsonl,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import dpo_train
import grpo_train
import rollouts
from dpo_train import train_dpo
from grpo_train import train_grpo
from sft_train import train_sft
from support.checkpoint.run_file import read_run
from support.data.loading import set_aside
from support.errors import Stopped, UserError
from support.rows.reading import read_data_file
from support.rows.records import Record, ask, prompt_text
from support.run import weights as run_weights
from support.run.log import RunLog
from support.run.weights import checks_without_gain, harm, is_better

ROWS = [{"instruction": f"Question {n}?", "response": "Yes, gladly."} for n in range(30)]
QUICK = {"max_steps": 4, "eval_every": 1, "learning_rate": 1e-3, "max_new_tokens": 4}

both_methods = pytest.mark.parametrize("method", ["dpo", "grpo"])
only_grpo = pytest.mark.parametrize("method", ["grpo"])  # where both take the same path
with_lora_too = pytest.mark.parametrize("lora_rank", [0, 2])


def letters(prompt, reply, answer):
    return sum(map(str.isalpha, reply))


def checks(folder="out"):
    """From step 0 on."""
    lines = [{"step": 0, **read_run(folder).initial_metrics}]
    lines += read_jsonl(Path(folder, "metrics.jsonl"))
    return [line for line in lines if "check_stops" in line]


def kept_step(prompts=48, **metrics):
    """Of a run with a check at each step from 0, with these values."""
    rows = enumerate(zip(*metrics.values(), strict=True))
    checks = [{"step": step, **dict(zip(metrics, row, strict=True))} for step, row in rows]
    best = None
    for step, check in enumerate(checks):
        best = check if is_better(check, best, checks[:step], prompts) else best
    return best["step"]


@pytest.fixture
def train(method, lively):
    data = write_jsonl(Path("rows.jsonl"), ROWS)

    def run(folder="out", model=lively, **options):
        if options.get("lora_rank"):
            pytest.importorskip("peft")
        step = train_dpo if method == "dpo" else train_grpo
        return step(model, folder, data, **QUICK | {"reward": letters} | options)

    return run


@pytest.fixture
def foretold(monkeypatch):
    """Call it with the rewards that the next checks are to find. It returns a list that receives
    the trained weights at each check."""

    def foretell(*rewards):
        left, seen = iter(rewards), []

        def check(_, __, run):
            seen.append({n: w.detach().clone() for n, w in run.model.named_parameters()})
            return {"check_reward": next(left), "check_stops": 1.0}

        for script in (dpo_train, rollouts):
            monkeypatch.setattr(script, "self_check", check)
        return seen

    return foretell


def is_same(first, second):
    return all(weight.equal(second[name]) for name, weight in first.items())


@pytest.fixture(scope="module")
def taught(tiny, tmp_path_factory):
    """It answers every question with "Yes, gladly." and stops."""
    folder = tmp_path_factory.mktemp("taught")
    flags = {"learning_rate": 1e-2, "max_steps": 60, "device": "cpu", "precision": "fp32"}
    train_sft(write_jsonl(folder / "rows.jsonl", ROWS), folder / "sft", model=tiny, **flags)
    return folder / "sft"


# The choice


@pytest.mark.parametrize(
    ("metrics", "step"),
    [
        ({"reward": [0.5, 0.9, 0.7]}, 1),
        ({"reward": [0.5, 0.9, 0.9]}, 2),
        ({"reward": [0.5, 0.5, 0.4]}, 0),
        ({"loss": [0.69, 0.4, 0.5]}, 1),
        ({"loss": [0.69, 0.8, 0.7]}, 0),
        ({"reward": [0, 0, 0], "loss": [3, 1, 2]}, 1),
        ({"reward": [-2, -5], "stops": [0, 0.5]}, 1),  # no reply ended at first
    ],
)
def test_the_latest_of_the_best_checks_wins_if_it_beats_the_start(metrics, step):
    assert kept_step(**metrics) == step


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("exact_match", [0.5, 0.4, 0.25], "exact matches fell from 50% to 25%"),
        ("stops", [0.56, 0.5, 0.06], "replies that stop fell from 56% to 6%"),
    ],
)
def test_a_higher_reward_that_costs_exact_matches_or_endings_is_refused(name, values, cause):
    assert kept_step(reward=[0.1, 0.2, 0.9], **{name: values}) == 1
    assert harm({name: values[2]}, {name: values[0]}, prompts=48) == cause


@pytest.mark.parametrize("right", [1, 5, 9])
def test_one_exact_match_lost_of_nine_is_noise(right):
    assert kept_step(9, reward=[0, 1.9], exact_match=[right / 9, (right - 1) / 9]) == 1


@pytest.mark.parametrize(
    ("right", "step"),
    [
        ([0, 27, 31, 30, 30], 4),  # one row of 34 is noise, so the later weights stay
        ([0, 27, 31, 25, 26], 2),
        ([0, 31, 30, 29, 28], 2),  # and small steps down do not add up
        ([17, 19, 18], 0),  # nor is noise a gain over the start
        ([17, 19, 24], 2),
    ],
)
def test_a_share_of_right_answers_chooses_only_beyond_its_noise(right, step):
    assert kept_step(34, reward=[each / 34 for each in right]) == step


def test_four_held_out_rows_do_not_throw_away_a_run_whose_loss_fell():
    assert kept_step(4, reward=[0.5, 0.5, 0.5], loss=[3, 0.2, 0.3]) == 2


@pytest.mark.parametrize(
    ("rewards", "losses", "stalled"),
    [
        ([0.5, 0.7, 0.7, 0.6], [2, 1, 3, 4], 2),
        ([0.5, 0.6, 0.7, 0.8], [1, 2, 3, 4], 0),  # the loss has turned up, but answers still gain
        ([0, 0, 0, 0], [4, 3, 2, 1], 0),
    ],
)
def test_a_check_gains_if_its_reward_or_its_loss_is_a_record(rewards, losses, stalled):
    checks = [
        {"reward": reward, "loss": loss} for reward, loss in zip(rewards, losses, strict=True)
    ]
    assert checks_without_gain(checks) == stalled


# The weights


@only_grpo
def test_a_run_stops_when_its_checks_stall_and_a_resumed_one_at_the_same_step(train, foretold):
    options = {"max_steps": 9, "patience": 2}
    foretold(*[5, 2, 8, 7, 6] * 2)
    train("straight", **options)
    with signal_during(4), pytest.raises(Stopped):
        train(**options)
    train(resume=True, **options)
    assert (checks("straight")[-1]["step"], read_run("straight").step) == (4, 2)
    assert_same_metrics("out", "straight")
    assert_same_weights("out", "straight", 0)


@both_methods
@with_lora_too
def test_the_starting_weights_are_kept_bit_for_bit_when_training_harms(
    train, foretold, lively, lora_rank, capsys
):
    seen = foretold(5, 4, 3, 2, 1)
    model = train(lora_rank=lora_rank)
    assert not is_same(seen[0], seen[-1])
    assert_same_weights("out", lively, 0)
    assert is_same(load_file("out/model.safetensors"), model.state_dict())
    assert read_run("out").step == 0
    said = capsys.readouterr().out
    assert "Keeping the starting weights" in said and said.count("Loaded ") == 1


@only_grpo
@with_lora_too
@pytest.mark.parametrize("rewards", [(9, 1, 2, 3, 4), (1, 9, 2, 3, 4)])
def test_going_back_loads_no_second_model_and_no_optimizer(
    train, foretold, lora_rank, rewards, monkeypatch
):
    foretold(*rewards)
    loads = Mock(wraps=AutoModelForCausalLM.from_pretrained)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", loads)
    monkeypatch.setattr("accelerate.Accelerator.load_state", pytest.fail)
    train(lora_rank=lora_rank)
    assert (read_run("out").step, loads.call_count) == (rewards.index(9), 1)


@only_grpo
def test_the_starting_weights_are_kept_though_their_folder_is_trained_again(
    train, foretold, lively, monkeypatch
):
    def replace_the_model(log, *rest):
        save_tiny("start", initializer_range=0.1)
        write(log, *rest)

    shutil.copytree(lively, "start")
    foretold(5, 4, 3, 2, 1)
    write = RunLog.write
    monkeypatch.setattr(RunLog, "write", replace_the_model)
    train(model="start")
    assert_same_weights("out", lively, 0)


@only_grpo
@pytest.mark.parametrize(
    ("mended", "step"), [((5, 4, 3, 2), 0), ((1, 5, 3, 2), 1), ((1, 2, 5, 3), 3)]
)
def test_after_a_reward_is_mended_the_choice_is_on_its_new_scale(train, foretold, mended, step):
    source = "def f(prompt, reply, answer):\n    return sum(map(str.isalpha, reply))\n"
    Path("r.py").write_text(source)
    before = foretold(100, 900, 800)
    with signal_during(2), pytest.raises(Stopped):
        train(reward="r.py:f")
    Path("r.py").write_text(source + "# mended\n")
    after = foretold(*mended)  # for the steps 0, 1, 3 and 4
    with signal_during(3), pytest.raises(Stopped):
        train(reward="r.py:f", resume=True)
    train(reward="r.py:f", resume=True)
    assert is_same(before[0], after[0]) and is_same(before[1], after[1])
    assert read_run("out").step == step
    assert is_same(load_file("out/model.safetensors"), after[mended.index(5)])


@only_grpo
@pytest.mark.parametrize(("rows", "options"), [(4, {}), (5, {}), (4, {"check_prompts": 0})])
def test_a_run_with_too_few_prompts_to_check_itself_says_so(train, rows, options, capsys):
    write_jsonl(Path("rows.jsonl"), ROWS[:rows])
    train(max_steps=1, val_fraction=0, **options)
    assert bool(checks()) == (rows == 5)
    assert ("too few prompts" in capsys.readouterr().out) == (rows == 4 and not options)


@only_grpo
def test_an_earlier_best_step_is_kept(train, foretold, capsys):
    seen = foretold(1, 2, 9, 3, 4)
    train()
    kept = load_file("out/model.safetensors")
    assert [is_same(kept, weights) for weights in seen] == [False, False, True, False, False]
    assert read_run("out").step == 2
    assert "Keeping the weights of step 2" in capsys.readouterr().out
    assert not list(Path("out").glob("saves*"))


@only_grpo
@with_lora_too
def test_an_earlier_best_step_is_kept_across_resume(train, foretold, lora_rank, lively):
    options = {"lora_rank": lora_rank, "keep_last": 1}
    foretold(*[1, 9, 2, 3, 4] * 2)
    train("straight", **options)
    with signal_during(3), pytest.raises(Stopped):
        train(**options)
    train(resume=True, **options)
    assert read_run("out").step == 1
    assert_same_weights("out", "straight", 0)
    assert not is_same(*(load_file(Path(f, "model.safetensors")) for f in ("out", lively)))


@only_grpo
def test_the_best_weights_are_copied_only_if_another_step_follows(train, foretold, monkeypatch):
    seen = foretold(1, 0, 2, 0, 9)
    monkeypatch.setattr(run_weights, "save_file", writes := Mock(wraps=run_weights.save_file))
    train()
    assert writes.call_count == 2  # for the steps 0 and 2
    assert is_same(load_file("out/model.safetensors"), seen[4])


@only_grpo
@with_lora_too
@pytest.mark.parametrize(("rewards", "best"), [((1, 2, 9, 3, 4), 2), ((1, 2, 3, 4, 9), 4)])
def test_a_save_of_the_best_step_holds_its_weights_once_and_resumes_with_them(
    train, foretold, lora_rank, rewards, best
):
    options = {"lora_rank": lora_rank, "save_every": 2}
    foretold(*rewards * 2)
    train("straight", **options)
    full_disk = patch("support.run.folder.save_model", side_effect=OSError)
    with signal_during(2) if best == 2 else full_disk, pytest.raises((Stopped, UserError)):
        train(**options)
    assert len(list(Path(f"out/saves/step-{best}").glob("*.safetensors"))) == 1
    train(resume=True, **options)
    assert read_run("out").step == best
    assert_same_weights("out", "straight", 0)


@only_grpo
def test_a_check_that_failed_is_made_again_with_the_weights_of_its_step(train, foretold):
    foretold(1, 2)
    with pytest.raises((StopIteration, RuntimeError)):  # no reward is left for step 2
        train(val_fraction=0.3)
    foretold(9, 3, 4, *[1, 2, 9, 3, 4])
    train(val_fraction=0.3, resume=True)
    train("straight", val_fraction=0.3)
    assert read_run("out").step == 2
    assert_same_metrics("out", "straight")
    assert_same_weights("out", "straight", 0)


@both_methods
def test_with_no_prompts_to_check_the_last_weights_are_kept(train):
    train(check_prompts=0, val_fraction=0)
    assert (checks(), read_run("out").step) == ([], 4)


def test_a_model_that_gains_reward_by_unlearning_its_answers_is_not_kept(taught, capsys):
    def other(prompt, reply, answer):
        return float(reply != answer)

    train_grpo(taught, "out", reward=other, learning_rate=1e-2, max_steps=6)
    start, *_, last = checks()
    assert (start["check_reward"], start["check_exact_match"]) == (0, 1)
    assert last["check_reward"] > 0
    assert_same_weights("out", taught, 0)
    assert "exact matches fell from 100%" in capsys.readouterr().out


def test_with_a_file_of_pairs_the_check_goes_by_the_loss(taught, pairs):
    train_dpo(taught, "out", pairs, learning_rate=1e-4, max_steps=3)
    losses = [line["check_loss"] for line in checks()]
    assert not any("check_reward" in line for line in checks())
    assert losses[0] > losses[1] > losses[2] > losses[3]
    assert read_run("out").step == 3


def test_a_collapse_at_a_high_rate_is_not_kept(taught, pairs, capsys):
    train_dpo(taught, "out", pairs, learning_rate=1.0, max_steps=3)
    assert [line["check_exact_match"] for line in checks()] == [1, 0, 0, 0]
    assert_same_weights("out", taught, 0)
    assert "Keeping the starting weights" in capsys.readouterr().out


# The prompts


def test_all_rows_of_a_prompt_are_set_aside_whatever_their_order():
    rows = [Record(ask(f"Q{n % 10}"), str(n)) for n in range(20)]
    rest, aside = set_aside(rows, 3)
    assert (len(rest), len(aside)) == (14, 3)
    assert not {row.key for row in rest} & {row.key for row in aside}
    assert [row.key for row in set_aside(rows[::-1], 3)[1]] == [row.key for row in aside]
    assert len(set_aside(rows, 99)[0]) == 2  # one prompt is always left to train on


@both_methods
def test_prompts_that_are_set_aside_are_neither_trained_on_nor_held_out(method, train, monkeypatch):
    script, checked, trained = {"dpo": dpo_train, "grpo": grpo_train}[method], set(), set()
    checker = dpo_train if method == "dpo" else rollouts
    check, loss = checker.self_check, script.batch_loss

    def note_check(data, *rest):
        checked.update(prompt_text(row.prompt) for row in data.check)
        return check(data, *rest)

    def note_loss(model, batch, *rest, **options):
        result = loss(model, batch, *rest, **options)
        for item in batch if result[0].requires_grad else ():
            trained.add(prompt_text(item.record.prompt) if method == "dpo" else item.question)
        return result

    monkeypatch.setattr(checker, "self_check", note_check)
    monkeypatch.setattr(script, "batch_loss", note_loss)
    train(check_prompts=5, max_steps=8, val_fraction=0.3)
    assert len(checked) == 5
    assert len(trained) > 5
    assert not checked & trained
    run, rows = read_run("out"), read_data_file("rows.jsonl").records
    keys = {row.key for row in rows if prompt_text(row.prompt) in checked}
    assert not keys & {*run.trained_on, *run.held_out}


@pytest.mark.parametrize("flipped", [False, True])
def test_held_out_rows_play_no_part_in_the_choice(taught, pairs, flipped):
    sides = ["Yes, gladly.", "No!"][:: -1 if flipped else 1]
    rows = [
        {"instruction": f"Test {n}?", "chosen": sides[0], "rejected": sides[1]} for n in range(4)
    ]
    val_data = write_jsonl(Path("val.jsonl"), rows)
    train_dpo(taught, "out", pairs, val_data=val_data, learning_rate=1e-4, max_steps=3)
    start, *_, last = checks()
    assert (last["val_loss"] > start["val_loss"]) == flipped
    assert read_run("out").step == 3


@only_grpo
def test_two_ways_to_choose_the_weights_are_refused(train):
    with pytest.raises(UserError, match="--keep-best and --check-prompts"):
        train(keep_best=True, check_prompts=3)


def test_a_run_with_no_reward_and_no_pair_set_aside_keeps_its_last_weights(
    tiny, pairs, monkeypatch, capsys
):
    collect = dpo_train.collect_pairs
    monkeypatch.setattr("dpo_train.collect_pairs", lambda *a: collect(*a)._replace(set_aside=[]))
    train_dpo(tiny, "out", pairs, max_steps=1, max_new_tokens=2, check_prompts=2)
    assert read_run("out").step == 1
    assert "last weights" in capsys.readouterr().out
