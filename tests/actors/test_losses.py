import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors.learner.objectives import losses
from repairgym.actors.learner.objectives.inputs import TokenBatch
from repairgym.actors.learner.objectives.plugins import PolicyLoss
from support import group_advantages

numbers = st.floats(-3, 3, width=32)


def policy_loss(name, logprobs, ratios, advantages, lengths, clip_high):
    lengths, old = torch.tensor(lengths), logprobs.detach() - torch.tensor(ratios).log()
    episodes = torch.repeat_interleave(lengths)
    tokens = TokenBatch(logprobs, old, torch.tensor(advantages), episodes, lengths[episodes], 0.2, clip_high)
    return PolicyLoss(name)(tokens)


def test_gae_matches_a_worked_example_for_stopped_and_cut_off_replies():
    # The first reply stops after 3 tokens; the second is cut off after 2. Neither borrows a value past its end.
    rewards = torch.tensor([0.0, 0.0, 1.0, 0.0, -1.0])
    values = torch.tensor([0.5, 0.6, 0.8, 0.3, 0.4])
    # deltas: 0.9*0.6 - 0.5 = 0.04, 0.9*0.8 - 0.6 = 0.12, 1 - 0.8 = 0.2; and 0.9*0.4 - 0.3 = 0.06, -1 - 0.4 = -1.4
    expected = [0.04 + 0.45 * 0.21, 0.12 + 0.45 * 0.2, 0.2, 0.06 - 0.45 * 1.4, -1.4]
    assert losses.gae(rewards, values, [3, 2], gamma=0.9, lam=0.5).tolist() == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=6), min_size=1, max_size=4))
def test_undiscounted_advantage_is_reward_to_go_less_value(replies):
    rewards, values = torch.tensor([pair for reply in replies for pair in reply]).T
    expected = [sum(r for r, _ in reply[at:]) - reply[at][1] for reply in replies for at in range(len(reply))]
    actual = losses.gae(rewards, values, [len(reply) for reply in replies], 1, 1)
    assert actual.tolist() == pytest.approx(expected, abs=1e-4)


def test_policy_loss_matches_a_worked_example_and_clipped_tokens_get_no_gradient():
    logprobs = torch.zeros(4, requires_grad=True)
    each, is_clipped = policy_loss("clipped", logprobs, [1.5, 0.5, 1.5, 0.5], [1, 1, -1, -1], [4], clip_high=0.28)
    each.sum().backward()
    assert each.tolist() == pytest.approx([-1.28, -0.5, 1.5, 0.8])
    assert logprobs.grad.tolist() == pytest.approx([0, -0.5, 1.5, 0])
    assert is_clipped.tolist() == [True, False, False, True]


def test_cispo_caps_a_tokens_weight_and_keeps_its_gradient():
    logprobs = torch.tensor([-1.0, -2.0], requires_grad=True)
    each, is_clipped = policy_loss("cispo", logprobs, [8, 0.5], [1, -2], [2], clip_high=4)
    each.sum().backward()
    assert each.tolist() == pytest.approx([5, -2]) and logprobs.grad.tolist() == pytest.approx([-5, 1])
    assert is_clipped.tolist() == [True, False]


def test_gspo_gives_each_token_the_geometric_mean_of_its_replys_ratios():
    each, _ = policy_loss("gspo", torch.zeros(5, requires_grad=True), [2, 8, 1, 1, 27], [-1] * 5, [2, 3], clip_high=0.2)
    assert each.tolist() == pytest.approx([4, 4, 3, 3, 3])


def test_importance_weights_out_of_bounds_are_truncated_or_masked():
    gaps = torch.tensor([0.4, 0.6, 1.5, 3]).log()
    for mask, expected, count in [(False, [0.4, 0.6, 1.5, 2], 1), (True, [0, 0.6, 1.5, 0], 2)]:
        weights, is_outside = losses.importance_weights(gaps, torch.zeros(4), cap=2, mask=mask)
        assert weights.tolist() == pytest.approx(expected) and is_outside.sum() == count


def test_centered_and_leave_one_out_advantages_match_a_worked_example():
    scores = [1.0, 0.0, 0.0, 0.2]
    assert group_advantages(scores, "centered").tolist() == pytest.approx([0.7, -0.3, -0.3, -0.1])
    assert group_advantages(scores, "leave_one_out").tolist() == pytest.approx([14 / 15, -0.4, -0.4, -2 / 15])


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1, 0, 0, 0], [3, -1, -1, -1]),
        ([1, 1, 1, 0], [1 / 3, 1 / 3, 1 / 3, -1]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([1, -1, 0, 0], [2, -2, 0, 0]),
        ([0, -1, -1, -2], [1, 0, 0, -1]),
    ],
)
def test_mean_normalized_advantages_match_a_worked_example(scores, expected):
    assert group_advantages(scores, "mean_normalized").tolist() == pytest.approx(expected, 1e-3)


def test_with_a_horizon_the_same_share_of_a_reward_reaches_the_start_of_any_long_reply():
    lengths = [5, 101, 2001]
    rewards = torch.cat([torch.arange(length) == length - 1 for length in lengths]).float()
    advantages = losses.gae(rewards, rewards * 0, lengths, 1, losses.adaptive_lambdas(lengths, 0.95, horizon=1))
    firsts = [own[0].item() for own in advantages.split(lengths)]
    assert firsts == pytest.approx([0.95**4, 1 / math.e, 1 / math.e], rel=0.02)


def test_value_loss_takes_the_worse_of_clipped_and_unclipped():
    loss = losses.value_loss(torch.tensor([0.9, -1.0]), torch.zeros(2), torch.ones(2), 0.2, num_tokens=4)
    assert loss.item() == pytest.approx(0.5 * (0.8**2 + 2**2) / 4)


@given(numbers, numbers)
def test_kl_estimate_is_never_negative(policy, reference):
    kl = losses.kl_estimates(torch.tensor([policy]), torch.tensor([reference])).item()
    assert kl >= 0
    assert kl == pytest.approx(math.exp(reference - policy) - 1 - (reference - policy), rel=1e-4, abs=1e-5)


def test_the_correction_keeps_the_same_share_of_long_and_short_replies():
    for length in (2, 2000):
        gaps = torch.tensor([-0.05, 1.0] * (length // 2))
        weights, _ = losses.importance_weights(gaps, torch.zeros(length), cap=2)
        assert weights.mean().item() == pytest.approx((math.exp(-0.05) + 2) / 2)


@pytest.mark.parametrize("scores", [[0.7] * 3, [0.0, 0.0], [0.3], [0.0, 1.0, 0.0], [100.0, 100.001], [1.0, 1 - 1e-9]])
def test_group_advantages_match_float64(scores):
    expected = (np.array(scores) - np.mean(scores)) / (np.std(scores) + 1e-4)
    actual = group_advantages(scores)
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=1e-6, abs=1e-10)


def test_the_kl_coefficient_moves_towards_its_target_by_bounded_steps():
    adapted = [losses.adapt_kl_coefficient(1.0, kl, 0.1, 50, 100) for kl in (0.0, 0.1, 0.11, 9.0)]
    assert adapted == pytest.approx([0.9, 1.0, 1.05, 1.1])


def test_the_learning_rate_warms_up_then_falls():
    assert losses.lr_share(0, 100, 3, 1.0) == 0.25
    assert losses.lr_share(50, 100, 3, 0.2) == pytest.approx(0.6)


def test_dpo_loss_matches_a_worked_example():
    # The policy gives the two replies -10 and -14, and the reference -12 and -11: a margin of 0.1 * (2 + 3).
    # The second pair has a margin of 0.1 * (-1 - 1).
    log_ratios = (torch.tensor([[-10.0, -14], [-6, -4]]) - torch.tensor([[-12.0, -11], [-5, -5]])).requires_grad_()
    loss = losses.dpo_loss(log_ratios, beta=0.1)
    loss.backward()
    assert loss.item() == pytest.approx((0.474077 + 0.798139) / 2)
    assert log_ratios.grad[0].tolist() == pytest.approx([-0.05 * 0.377541, 0.05 * 0.377541], abs=1e-7)
