"""Each DPO loss gives the value and the gradients of TRL's trainer on the same batch."""

import pytest
import torch
import transformers
from conftest import FACTS, load, load_plainly

from dpo_pairs import build_pairs
from dpo_train import DPOSettings, batch_loss, reply_log_probs
from support.rows.records import Record

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


def nudge(model):
    """Move a policy off its reference, the same way each time."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn(weight.shape, generator=generator)
    return model


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"loss_type": ["sigmoid"]}),
        ({"loss": "ipo"}, {"loss_type": ["ipo"]}),
        ({"loss": "hinge"}, {"loss_type": ["hinge"]}),
        ({"length_normalize": True}, {"loss_type": ["sigmoid_norm"]}),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
        # TRL applies its label_smoothing e only in its "robust" loss. The smoothed sigmoid loss is
        # 2(1 - e) sigmoid - (1 - 2e) robust.
        (
            {"label_smoothing": 0.1},
            {
                "loss_type": ["sigmoid", "robust"],
                "loss_weights": [1.8, -0.8],
                "label_smoothing": 0.1,
            },
        ),
    ],
)
def test_loss_and_gradients_agree(lively, engine, ours, theirs):
    rows = [
        {"prompt": question + "\n", "chosen": answer, "rejected": FACTS[index - 1][1]}
        for index, (question, answer) in enumerate(FACTS)
    ]
    policy, template = load(lively)
    pairs = build_pairs([Record(*row.values()) for row in rows], template, 256)
    for pair, logps in zip(pairs, reply_log_probs(policy, pairs, engine).T.tolist(), strict=True):
        pair.reference_logps = logps
    engine.settings = DPOSettings(beta=0.3, **ours)
    loss, _ = batch_loss(nudge(policy), pairs, pairs, engine)
    loss.backward()

    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    trainer = trl.DPOTrainer(
        model=nudge(load_plainly(lively)),
        ref_model=load_plainly(lively),
        args=trl.DPOConfig("trl", beta=0.3, **plain, **theirs),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(lively),
    )
    expected = trainer.compute_loss(
        trainer.model, trainer.data_collator(list(trainer.train_dataset))
    )
    expected.backward()

    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for weight, peer in zip(policy.parameters(), trainer.model.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, peer.grad, atol=1e-4, rtol=1e-3)
