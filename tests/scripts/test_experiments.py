"""compare_runs.py and scaling_laws.py."""

import json
import random
from dataclasses import asdict
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from conftest import load_plainly, pretrain, read_jsonl

import compare_runs
import scaling_laws
from compare_runs import CompareSettings
from dpo_train import train_dpo
from scaling_laws import Law, Point, ScalingSettings, fit_law
from sft_train import train_sft
from support.console import console
from support.errors import UserError
from support.evaluation.experiments import plot_held_out

GRID = list(product([10**4, 4 * 10**4, 2 * 10**5, 10**6], [10**5, 10**6, 10**7, 10**8]))


def points_of(E, A, B, alpha, beta):
    return [Point(n, d, E + A * n**-alpha + B * d**-beta) for n, d in GRID]


@pytest.mark.parametrize(
    "true", [(1.69, 406.4, 410.7, 0.34, 0.28), (0.5, 30, 9000, 0.123, 0.77), (0, 9, 20, 0.1, 0.2)]
)
def test_the_fit_recovers_a_known_law(true):
    fitted = list(asdict(fit_law(points_of(*true))).values())
    assert fitted[3:] == pytest.approx(true[3:], abs=1e-3)
    assert fitted[:3] == pytest.approx(true[:3], rel=0.01, abs=0.02)


def test_the_fit_bears_some_noise():
    noise = random.Random(0)
    points = points_of(1.69, 406.4, 410.7, 0.34, 0.28)
    law = fit_law([point._replace(loss=point.loss + noise.gauss(0, 0.05)) for point in points])
    assert (law.alpha, law.beta) == pytest.approx((0.34, 0.28), abs=0.02)


def test_loss_that_rises_with_size_has_no_law():
    with pytest.raises(UserError, match="no law to fit"):
        fit_law(points_of(9, -40, 400, 0.3, 0.3))


def test_the_best_size_is_the_one_that_a_search_finds():
    law, sizes = Law(1.69, 406.4, 410.7, 0.34, 0.28), np.geomspace(1e3, 1e13, 100_000)
    for compute in (1e12, 1e21):
        searched = sizes[law.loss(sizes, compute / 6 / sizes).argmin()]
        assert law.best_size(compute) == pytest.approx(searched, rel=1e-3)


def test_the_larger_run_is_predicted_without_being_fitted(story, monkeypatch):
    fitted, law = [], Law(1, 9, 9, 0.2, 0.2)
    monkeypatch.setattr(scaling_laws, "fit_law", lambda points: fitted.extend(points) or law)
    monkeypatch.setattr("pretrain.show_sample", lambda *_: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())
    grid = {"widths": [16, 32, 48], "budgets": [384, 800, 1200], "n_layer": 1}
    results = scaling_laws.main(ScalingSettings(data=story, **grid))
    assert [point.tokens for point in fitted] == [384, 768, 1152] * 3
    [folder] = Path("checkpoints/scaling").glob("runs-*/width-80-tokens-2400")
    size, loss = load_plainly(folder).num_parameters(), read_jsonl(folder / "metrics.jsonl")[-1]
    assert results["larger"] == {"size": size, "tokens": 2304, "loss": loss["val_loss"]}
    assert results["predicted_loss"] == pytest.approx(1 + 9 / size**0.2 + 9 / 2304**0.2)
    assert json.loads(Path("checkpoints/scaling/scaling_laws.json").read_text()) == results
    assert len(list(Path("checkpoints").rglob("tokens-*.bin"))) == 1

    monkeypatch.setattr("pretrain.training_loop", None)  # finished runs are not repeated
    assert scaling_laws.main(ScalingSettings(data=story, **grid)) == results


def test_a_law_needs_held_out_text(story):
    with pytest.raises(UserError, match="fitted to validation loss"):
        scaling_laws.main(ScalingSettings(data=story, val_fraction=0))


def test_the_table_has_what_differs_and_each_runs_figures(story, capsys, monkeypatch):
    monkeypatch.setattr(console, "width", 200)
    for depth in (1, 2):
        pretrain(story, f"checkpoints/depth-{depth}", n_layer=depth, log_every=depth)
    capsys.readouterr()
    compare_runs.main(CompareSettings())
    out = capsys.readouterr().out
    header, _, _, row, *_ = (line.split() for line in out.strip().splitlines())
    assert header == ["run", "settings", "parameters", "best", "loss", "time"]
    best = min(read_jsonl(Path("checkpoints/depth-2/metrics.jsonl")), key=lambda x: x["val_loss"])
    size = load_plainly("checkpoints/depth-2").num_parameters()
    assert row[:6] == ["depth-2", "n-layer=2", f"{size:,}", f"{best['val_loss']:.3f}", "at", "3"]
    assert "Note" not in out
    assert Path("reports/val_loss_comparison.png").stat().st_size
    compare_runs.main(CompareSettings(runs=[Path("checkpoints/depth-*")]))
    assert capsys.readouterr().out == out


def test_runs_of_every_kind_are_drawn_with_a_warning(story, pairs, tiny, capsys):
    pretrain(story, "a")
    train_sft(pairs, "b", max_steps=1, model=tiny)
    train_dpo("b", "c", max_steps=1)
    pretrain(story, "d", val_fraction=0)
    Path("a/model.safetensors").unlink()
    compare_runs.main(CompareSettings(runs=[Path(name) for name in "abcd"]))
    assert "not their heights" in capsys.readouterr().out
    with pytest.raises(UserError, match="No run has a validation loss"):
        compare_runs.main(CompareSettings(runs=[Path("d")]))
    with pytest.raises(UserError, match="no run to compare"):
        compare_runs.main(CompareSettings(runs=[Path("nowhere")]))
    compare_runs.main(CompareSettings(runs=[Path("b"), story]))
    assert "story.txt holds no finished run, and is left out" in capsys.readouterr().out
    Path("a/metrics.jsonl").write_text("[1]\n")
    with pytest.raises(UserError, match="missing or damaged"):
        compare_runs.main(CompareSettings(runs=[Path("a")]))


def test_a_runs_name_stays_text_in_the_plot():
    names = ["_first", r"$\nonsense$"]
    figure = plot_held_out({name: [(0, 3.0), (5, 2.0)] for name in names})
    figure.savefig("plot.png")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names


def test_losses_of_different_methods_never_share_an_axis():
    curves = {"a": [(0, 3.0)], "b": [(0, 0.7)], "c": [(0, 2.0)]}
    panels = plot_held_out(curves, {"a": "sft", "b": "dpo", "c": "sft"}).axes
    drawn = {each.get_title(): [line.get_ydata()[0] for line in each.lines] for each in panels}
    assert drawn == {"Validation loss: sft": [3, 2], "Validation loss: dpo": [0.7]}
