"""The inputs that each exercise is tried on. The first that fails is shown, so small ones lead."""

from typing import Any

import torch
from torch import Tensor, tensor

IGNORE = -100
Case = tuple[Any, ...]  # the arguments of one call

generator = torch.Generator().manual_seed(0)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=generator)


def floats(*values: Any) -> tuple[Tensor, ...]:
    return tuple(tensor(each, dtype=torch.float32) for each in values)


def scored(log_probs: list[list[float]], labels: list[list[int]]) -> tuple[Tensor, Tensor]:
    return tensor(log_probs, dtype=torch.float32), tensor(labels)


CASES: dict[str, list[Case]] = {
    "causal_attention": [
        floats([[[[1, 0, 1], [0, 2, 1]]]], [[[[1, 1, 0], [0, 1, 2]]]], [[[[1, 0, 2], [3, 4, 0]]]]),
        (noise(2, 3, 5, 4), noise(2, 3, 5, 4), noise(2, 3, 5, 4)),  # no two sizes are the same
        floats([[[[1, 2]]]], [[[[3, 4]]]], [[[[5, 6]]]]),
    ],
    "make_labels": [
        ([11, 12, 13], [21, 22, 23], 99),
        ([5], [6, 7], 0),
        ([5, 9, 6], [6, 5], 9),  # an earlier turn's end, and ids that are on both sides
        ([5, 6], [], 9),
    ],
    "pad_batch": [
        ([([1, 2, 3], [IGNORE, 3, 9]), ([4], [9])], 9),
        ([([4], [7]), ([1, 7, 2, 3], [IGNORE, IGNORE, 3, 7]), ([5, 7], [7, 6])], 7),
        ([([0, 1], [1, 50256])], 50256),
    ],
    "sequence_log_probs": [
        (*floats([[[1, 0], [0, 2], [3, 0]]]), tensor([[IGNORE, 0, 1]])),
        (noise(2, 4, 5), tensor([[IGNORE, 4, 0, 2], [1, IGNORE, 3, IGNORE]])),
        (*floats([[[0, 200], [1, 0]]]), tensor([[0, 1]])),  # e^-200 is 0 in float32
    ],
    "cosine_schedule": [
        *((step, 4, 14) for step in (1, 7, 0, 3, 4, 9, 13)),
        *((step, 0, 5) for step in (0, 2)),
        (2, 3, 3),
    ],
    "dpo_loss": [
        (*floats([-1, -6], [-4, -3], [-3, -5], [-2, -4]), 0.5),
        (*(noise(4, 5) * 5 - 30), 0.1),
        (*floats([-2], [-7], [-4], [-6]), 2.0),
        (*floats([-2010, -10], [-10, -2010], [-10, -10], [-10, -10]), 0.1),  # margins of 200
    ],
    # No ties, and no sum so near p that rounding would decide: right answers could differ there.
    "top_p_filter": [
        (*floats([[1, 3, 0, 2]]), 0.9),
        (*floats([[1, 2, 5, 0, -1], [0.2, -0.1, 0.4, 0, 0.3]]), 0.6),
        (*floats([[-1, -3, -2]]), 0.01),
        (*floats([[1, 0, 2]]), 1.0),
    ],
    "perplexity": [
        ([scored([[0, -3]], [[IGNORE, 5]]), scored([[-1, -2, -1]], [[6, 7, 8]])],),
        (
            [
                scored([[0, -1, -0.5], [-2, 0, 0]], [[IGNORE, 0, 4], [3, IGNORE, IGNORE]]),
                scored([[-4, 0]], [[1, 2]]),  # a learned token that the model is sure of
            ],
        ),
        # So many tokens that the product of their probabilities is 0 in any float.
        ([(-noise(4, 500).abs() * 3, torch.ones(4, 500, dtype=torch.long))],),
    ],
    "bradley_terry_loss": [
        floats([2, -1], [0.5, 0]),
        (noise(5) * 3, noise(5) * 3),
        floats([4], [4]),
        floats([-150, 150], [50, -50]),  # margins of 200
    ],
    # Spreads of 0 or of 5 and more, so that any small number in place of 1e-4 passes.
    "group_advantages": [
        floats([[0, 10, 20], [40, 10, 10]]),
        floats([[3, 3, 3, 3], [10, 0, 0, 0]]),
        floats([[-10, 10], [30, 0]]),  # square, where a missing keepdim raises no error
        (noise(3, 8) * 20,),
    ],
    "bullet_reward": [
        ("Name three colours.", reply, "")
        for reply in (
            "- red\n- green\n- blue",
            "",
            " \n",
            "- \n- \n- ",
            "- red\n-  \n- blue",
            "- red\n- red\n- red",
            "- red\n- green\n- red",
            "- red\n- Red\n- RED",
            "- red\n- red \n-  red",
            "- red",
            "- red\n- green",
            "- red\n- green\n- blue\n- pink",
            "- red\n- green\n- blue\nAnd so on, and so on.",
            "Sure!\n- red\n- green\n- blue",
            "- red\n\n- green\n- blue",
            "red\ngreen\nblue",
            "-red\n-green\n-blue",
            "- red\nor - green\n- blue",
            "- red\n- green\n- blue\n- blue",
            " - red\n- green\n- blue\n",
            "- Dark red\n- Dark green - or olive\n- Blue-grey",
        )
    ],
    "best_replies": [
        ([[("5", 0.0), ("4", 1.0), ("5", 0.0)]],),
        ([[("four", 1.0), ("4", 1.0), ("4", 1.0), ("5", 0.0)], [("no", 0.2), ("yes", 0.7)]],),
        ([[("6", 1.0), ("six", 1.0)], [("1", 0.0), ("2", 0.0)], [("8", 0.0), ("9", 1.0)]],),
        ([[("bad", -3.0), ("poor", -1.0)]],),  # a reward model's scores may all be below 0
        ([[("b", 1.0), ("c", 1.0), ("a", 1.0), ("d", 0.0)]],),
    ],
    "distillation_loss": [
        (*floats([[[1, 0, 0], [0, 2, 1]]], [[[0, 3, 1], [2, 0, 0]]]), tensor([[0, 1]])),
        (noise(2, 3, 4), noise(2, 3, 4) * 2, tensor([[IGNORE, 3, 0], [IGNORE, 1, IGNORE]])),
        (*floats([[[0, 200], [1, 0]]], [[[1, 0], [0, 200]]]), tensor([[1, 0]])),  # e^-200 again
    ],
    "episode_labels": [
        ([11, 12], [([21, 22], True), ([31, 32, 33], False), ([23, 99], True)]),
        ([5, 6], [([7, 5], True), ([8], False), ([7, 8], True), ([4], False), ([4, 0], True)]),
        ([5], [([6, 9], True)]),  # no call
        ([5], [([6], True), ([7, 8], False)]),  # cut off after the tool's result
    ],
}
