"""A student learns from its teacher's text, or from its probabilities through a KL divergence."""

import math
from pathlib import Path

import pytest
import torch
from conftest import flat_gradient, load, load_plainly, save_tiny, small_tokenizer, write_jsonl

from data_loader import make_batch, reply_example
from distill_train import Lesson, batch_loss, forward_kl, reverse_kl, train_distill
from generate import answer
from sft_train import train_sft
from utils import compute_logits

END = 0  # the id of the end token, and of padding
REPLIES = [([5, 6, 7], [8, 9, END]), ([5, 6], [11, END]), ([12], [13, 14, 15, 16])]


def test_from_text_a_student_with_any_tokenizer_inherits_even_the_teachers_mistake(tiny):
    taught = {"Is a list mutable?": "Yes.", "Name a sorting method.": "A mutex."}
    rows = [{"instruction": question, "response": reply} for question, reply in taught.items()]
    options = {"max_steps": 60, "learning_rate": 5e-3, "val_fraction": 0}
    train_sft(write_jsonl(Path("worked.jsonl"), rows), "teacher", model=tiny, **options)

    questions = write_jsonl(Path("questions.jsonl"), [{"instruction": each} for each in taught])
    student = save_tiny(Path("untrained"), tokenizer=small_tokenizer(vocab_size=300))
    train_distill("teacher", questions, "student", model=student, **options)
    assert answer(list(taught), "student", unconstrained=True) == ["Yes.", "A mutex."]


def log_of(*probabilities):
    return torch.tensor([probabilities]).log()


def test_each_direction_weighs_the_log_ratio_by_its_own_first_distribution():
    student, teacher = log_of(0.5, 0.5), log_of(0.9, 0.1)
    reverse = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    forward = 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5)
    assert reverse_kl(student, teacher).item() == pytest.approx(reverse)
    assert forward_kl(student, teacher).item() == pytest.approx(forward)


def test_forward_kl_from_a_teacher_that_is_sure_is_sfts_loss():
    student, sure = log_of(0.2, 0.5, 0.3), log_of(1e-12, 1e-12, 1.0)
    assert forward_kl(student, sure).item() == pytest.approx(-math.log(0.3))


def test_reverse_kl_prefers_one_good_token_and_forward_kl_prefers_to_cover_both():
    teacher = log_of(0.495, 0.495, 0.01)
    narrow, broad = log_of(0.98, 0.01, 0.01), log_of(1 / 3, 1 / 3, 1 / 3)
    assert reverse_kl(narrow, teacher) < reverse_kl(broad, teacher)
    assert forward_kl(broad, teacher) < forward_kl(narrow, teacher)


def our_loss(student, teacher, divergence, given=0):
    """The first replies are `given`, and the student is taken to have sampled the others."""
    examples = [reply_example(*each) for each in REPLIES]
    lessons = [Lesson(each, each if n >= given else None) for n, each in enumerate(examples)]

    def log_probs(asked, width):
        return compute_logits(teacher, **make_batch(asked)).log_softmax(dim=-1).detach()

    return batch_loss(student, lessons[::-1], log_probs, divergence)[0]


@pytest.mark.parametrize("given", [0, 1, 3])
@pytest.mark.parametrize("divergence", [reverse_kl, forward_kl])
def test_the_loss_and_its_gradient_are_those_of_one_token_at_a_time(
    divergence, given, tiny, lively
):
    plain, teacher, losses = load_plainly(tiny), load_plainly(lively), []
    for row, (prompt, reply) in enumerate(REPLIES):
        for place, token in enumerate(reply):
            ids = torch.tensor([prompt + reply[:place]])
            q, p = plain(ids).logits[0, -1].softmax(0), teacher(ids).logits[0, -1].softmax(0)
            a, b = (q, p.detach()) if divergence is reverse_kl else (p.detach(), q)
            losses.append(-q[token].log() if row < given else (a * (a / b).log()).sum())
    assert len(losses) == 9  # both end tokens count, though padding has their id
    torch.stack(losses).mean().backward()

    student = load(tiny)[0]
    loss = our_loss(student, load(lively)[0], divergence, given)
    loss.backward()
    torch.testing.assert_close(loss, torch.stack(losses).mean())
    torch.testing.assert_close(flat_gradient(student), flat_gradient(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("divergence", "beta"), [(reverse_kl, 1.0), (forward_kl, 0.0)])
def test_the_loss_is_trls(divergence, beta, tiny, lively):
    peer = pytest.importorskip("trl.trainer.distillation_trainer")
    batch = make_batch([reply_example(*each) for each in REPLIES])
    models = load_plainly(tiny), load_plainly(lively)
    hidden = [model.base_model(batch["input_ids"]).last_hidden_state for model in models]
    heads = [model.lm_head.weight for model in models]
    theirs = peer._chunked_divergence_loss(*hidden, *heads, batch["labels"] >= 0, beta)[0]
    torch.testing.assert_close(our_loss(load(tiny)[0], load(lively)[0], divergence), theirs)
