"""For each method: how a step is divided, which loss its gradient comes from, and its plot."""

import pkgutil

import pytest
from launched import train
from matplotlib.image import imread

GRPO = {"reward": lambda prompt, reply, answer: len(reply), "group_size": 4, "max_new_tokens": 40}


@pytest.fixture
def run(lively, pairs, story, gradients):
    """Two steps, since a reward model's head starts at zero. Returns the gradient of each."""

    def run(method, **options):
        options = {"max_steps": 2, "grad_clip": 1e9, "val_fraction": 0} | options
        if method in ("dpo", "grpo", "rejection"):
            options.setdefault("check_prompts", 0)
        gradients.clear()
        if method == "pretrain":
            train(method, story, **options)
        else:
            sampling = GRPO if method in ("grpo", "rejection") else {}
            train(method, pairs, lively, **sampling, **options)
        return gradients.copy()

    return run


def assert_alike(found, expected):
    assert expected.norm() > 0
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("pretrain", {}),
        ("sft", {}),
        ("dpo", {}),
        ("dpo", {"loss": "ipo", "sft_weight": 1.0}),
        ("reward", {}),
        ("rejection", {}),
        ("grpo", {}),
        ("grpo", {"beta": 0.1, "num_iterations": 2}),
    ],
)
def test_two_batches_of_2_give_the_gradient_of_one_batch_of_4(run, method, options):
    whole = run(method, batch_size=4, **options)
    halves = run(method, batch_size=2, grad_accum=2, **options)
    assert len(whole) == 2
    for found, expected in zip(halves, whole, strict=True):
        assert_alike(found, expected)


@pytest.mark.parametrize(
    ("method", "taught"),
    [
        ("dpo", "dpo_train.dpo_loss"),
        ("rejection", "rejection_train.batch_loss"),
        ("reward", "reward_train.bradley_terry_loss"),
        ("grpo", "grpo_train.policy_gradient_loss"),
    ],
)
def test_doubling_the_taught_loss_doubles_the_gradient(run, monkeypatch, method, taught):
    original = pkgutil.resolve_name(taught)

    def doubled(*arguments):
        result = original(*arguments)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    [plain] = run(method, max_steps=1)
    monkeypatch.setattr(taught, doubled)
    [found] = run(method, max_steps=1)
    assert_alike(found, 2 * plain)


@pytest.mark.parametrize(
    ("method", "taught", "options"),
    [
        ("dpo", "dpo_train.dpo_loss", {"loss": "ipo"}),
        ("grpo", "grpo_train.policy_gradient_loss", {"num_iterations": 2}),
    ],
)
def test_a_variant_takes_the_place_of_the_taught_loss(run, monkeypatch, method, taught, options):
    monkeypatch.setattr(taught, lambda *_: pytest.fail(f"{taught} was called"))
    assert all(gradient.any() for gradient in run(method, val_fraction=0.1, **options))


@pytest.mark.untrimmed
@pytest.mark.parametrize(
    ("method", "plot", "options"),
    [
        ("pretrain", "loss.png", {}),
        ("dpo", "reward_margin.png", {"sft_weight": 0.5, "check_prompts": 2}),
        ("reward", "accuracy.png", {}),
        ("rejection", "reward.png", {"check_prompts": 2}),
        ("grpo", "reward.png", {"beta": 0.1, "num_iterations": 2, "check_prompts": 2}),
    ],
)
def test_a_run_draws_its_curves(run, method, plot, options):
    run(method, val_fraction=0.1, **options)
    assert imread(f"out/{plot}").std() > 0
