"""Step 2: the loss, the optimizer and the run's folder."""

import math
from pathlib import Path

import pytest
import torch
from conftest import FACTS, load, load_plainly, read_jsonl, save_tiny, snapshot, write_jsonl

import generate
from data_loader import build_examples, make_batch, make_example
from sft_train import train_sft, validate
from support.errors import UserError
from support.rows.reading import read_data_file
from support.run.processes import Engine
from support.run.run_file import read_run
from support.settings import TrainSettings
from utils import compute_log_probs, create_optimizer, learning_rate_factor


def hugging_face_loss(model, examples):
    """From the unshifted ids: transformers shifts them itself."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(e.input_ids) for e in examples], batch_first=True)
    labels = pad([torch.tensor(e.labels) for e in examples], batch_first=True, padding_value=-100)
    return model(input_ids=ids, labels=labels).loss


def test_the_loss_and_gradient_of_a_step_are_hugging_faces(facts, lively):
    model, template = load(lively)
    examples = build_examples(read_data_file(facts).records, template, 256)
    peer = load_plainly(lively)
    loss = hugging_face_loss(peer, examples)
    loss.backward()
    norm = torch.cat([weight.grad.flatten() for weight in peer.parameters()]).norm()

    train_sft(facts, "out", batch_size=8, max_steps=1, model=lively, val_fraction=0)
    [line] = read_jsonl(Path("out/metrics.jsonl"))
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    held_out = validate(model, examples, Engine(TrainSettings(batch_size=3)))
    assert held_out["loss"] == pytest.approx(loss.item(), rel=1e-5)
    means = compute_log_probs(peer, **make_batch(examples))
    assert -means[6].item() == pytest.approx(
        hugging_face_loss(peer, examples[6:7]).item(), rel=1e-5
    )


def test_eight_overfitted_replies_come_back_exactly_and_stop(facts, tiny, capsys):
    train_sft(facts, "out", learning_rate=1e-2, max_steps=120, model=tiny, val_fraction=0)
    capsys.readouterr()
    for question, answer in FACTS:
        generate.main(generate.GenerateSettings(model="out", prompt=question))
        assert capsys.readouterr().out == answer + "\n"


def test_accumulating_gives_the_gradients_of_one_large_batch(tmp_path, tiny, monkeypatch):
    rows = [
        {"instruction": "Short", "response": "~" * 4},
        {"instruction": "Long", "response": "^" * 99},
    ]
    data, seen = write_jsonl(tmp_path / "d.jsonl", rows), []

    def record(engine, limit):
        seen.append(torch.cat([weight.grad.flatten() for weight in engine.model.parameters()]))
        return seen[-1].norm().item()

    monkeypatch.setattr("support.run.processes.Engine.clip_grad_norm_", record)
    for size, accum in ((2, 1), (1, 2)):
        train_sft(data, "out", size, max_steps=1, grad_accum=accum, model=tiny, val_fraction=0)
    torch.testing.assert_close(seen[0], seen[1], atol=1e-6, rtol=1e-4)


def test_the_rate_warms_up_then_decays():
    cosine = [learning_rate_factor(step, 2, 6, "cosine") for step in range(6)]
    assert cosine == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)
    linear = [learning_rate_factor(step, 0, 4, "linear") for step in range(4)]
    assert linear == [1, 0.75, 0.5, 0.25]


def test_only_matrices_decay(tiny):
    model, _ = load(tiny)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    settings = TrainSettings(learning_rate=0.1, weight_decay=0.5, warmup_steps=0)
    optimizer, _ = create_optimizer(model, 5, settings)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, before[name] * (0.95 if weight.ndim == 2 else 1))


def test_a_run_leaves_metrics_a_plot_and_its_split(pairs, tiny, capsys):
    train_sft(pairs, "out", max_steps=6, log_every=4, eval_every=3, model=tiny)
    assert "trains on the chosen side" in capsys.readouterr().out
    lines = read_jsonl(Path("out/metrics.jsonl"))
    assert [(line["step"], "val_loss" in line) for line in lines] == [
        (1, False),
        (3, True),
        (4, False),
        (6, True),
    ]
    assert lines[0]["learning_rate"] * 3 == pytest.approx(lines[1]["learning_rate"])
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")
    run = read_run("out")
    assert len(run.held_out) + len(run.trained_on) == len({*run.held_out, *run.trained_on}) == 60


def test_the_same_seed_gives_the_same_weights(facts, tiny):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train_sft(facts, name, batch_size=2, max_steps=3, model=tiny, seed=seed)
    a, b, c = (Path(name, "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_a_non_finite_loss_stops_the_run_and_leaves_the_earlier_checkpoint_whole(facts, tiny):
    train_sft(facts, "out", max_steps=1, model=tiny)
    before = snapshot("out")
    with pytest.raises(UserError, match="diverged"):
        train_sft(facts, "out", learning_rate=1e30, max_steps=5, model=tiny)
    assert snapshot("out") == before


def test_other_files_in_the_output_folder_are_never_lost(facts, tiny):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    for _ in range(2):
        train_sft(facts, "out", max_steps=1, model=tiny)
    assert Path("out/notes.txt").read_text() == "mine"

    foreign = save_tiny("foreign")
    before = snapshot(foreign), snapshot("out")
    with pytest.raises(UserError, match="would be overwritten"):
        train_sft(facts, foreign, max_steps=1, model=tiny)
    with pytest.raises(UserError, match="holds the model to start from"):
        train_sft(facts, "out", max_steps=1, model="out")
    assert (snapshot(foreign), snapshot("out")) == before


def test_a_model_stored_in_bf16_trains_with_fp32_weights(facts):
    folder = save_tiny("stored")
    load_plainly(folder).bfloat16().save_pretrained(folder)
    model = train_sft(facts, "out", max_steps=1, model=folder)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_lora_changes_only_the_adapted_matrices_and_saves_both_forms(facts, tiny):
    peft = pytest.importorskip("peft")
    train_sft(facts, "out", learning_rate=1e-2, max_steps=4, model=tiny, lora_rank=2)
    base, merged = load_plainly(tiny), load_plainly("out")
    assert torch.equal(base.lm_head.weight, merged.lm_head.weight)
    change = merged.transformer.h[0].mlp.c_fc.weight - base.transformer.h[0].mlp.c_fc.weight
    assert torch.linalg.matrix_rank(change, atol=1e-5) == 2
    ids = torch.tensor([[5, 6, 7]])
    adapted = peft.PeftModel.from_pretrained(base, "out/adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)

    train_sft(facts, "out", max_steps=1, model=tiny)
    assert not Path("out/adapter").exists()


def test_a_model_that_ignores_its_input_loses_what_the_labels_say_on_paper(tiny, engine):
    """Tokens 5, 6 and 7 always get 1/2, 1/4 and 1/8, and the others share the rest."""
    model, template = load(tiny)
    probabilities = torch.full([size := template.tokenizer.n_vocab], 1 / 8 / (size - 3))
    probabilities[5:8] = torch.tensor([1 / 2, 1 / 4, 1 / 8])
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.zero_()[0] = 1
        model.lm_head.weight[:, 0] = probabilities.log()
    rows = [([9, 9, 5, 6], [-100, -100, 5, 6]), ([9, 7, 7], [-100, 7, 7])]
    loss = validate(model, [make_example(*row) for row in rows], engine)["loss"]
    assert loss == pytest.approx((1 + 2 + 3 + 3) / 4 * math.log(2))
