"""GRPO makes a reply likelier by as much as it beats the rest of its group."""

import pytest
import torch

from grpo_train import (
    clipped_loss,
    group_advantages,
    kl_penalty,
    policy_gradient_loss,
)


def test_advantages_are_those_worked_out_on_paper():
    # The first group has mean 1/4 and standard deviation 1/2.
    found = group_advantages(torch.tensor([[1.0, 0, 0, 0], [7, 7, 7, 7], [-5, 5, 5, 5]]))
    expected = [[1.5, -0.5, -0.5, -0.5], [0, 0, 0, 0], [-1.5, 0.5, 0.5, 0.5]]
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-3, rtol=0)


def test_the_scale_and_the_level_of_a_reward_change_no_advantage():
    rewards = torch.tensor([[1.0, 0, 3, 2]])
    found = group_advantages(10 * rewards + 7)
    torch.testing.assert_close(found, group_advantages(rewards), atol=1e-3, rtol=0)


def test_the_gradient_on_a_log_probability_is_minus_its_advantage():
    log_probs = torch.tensor([-0.1, -3.0], requires_grad=True)
    policy_gradient_loss(log_probs, torch.tensor([1.5, -0.5])).sum().backward()
    assert log_probs.grad.tolist() == [-1.5, 0.5]


def test_clipping_stops_a_right_move_that_has_gone_far_enough_but_never_a_wrong_one():
    ratios = torch.tensor([1.1, 1.5, 0.5, 1.5, 0.5])  # each token's new probability over its old
    advantages = torch.tensor([1.0, 1.0, 1.0, -1.0, -1.0])
    log_probs = ratios.log().requires_grad_()
    losses, clipped = clipped_loss(log_probs, torch.zeros(5), advantages, epsilon=0.2)
    losses.sum().backward()
    assert clipped.tolist() == [False, True, False, False, True]
    assert log_probs.grad.tolist() == pytest.approx([-1.1, 0, -0.5, 1.5, 0])


def test_the_kl_penalty_is_never_negative_and_its_mean_is_the_kl_divergence():
    policy, reference = torch.tensor([0.5, 0.25, 0.25]), torch.tensor([0.1, 0.6, 0.3])
    penalties = kl_penalty(policy.log(), old=policy.log(), reference=reference.log())
    assert (penalties >= 0).all()
    divergence = (policy * (policy / reference).log()).sum()
    torch.testing.assert_close((policy * penalties).sum(), divergence)
