"""The objectives' mathematics, as pure functions. A tensor has one value for each action token, unless it says not.

A loss is a sum divided by a count of the whole optimizer step, so that the gradient does not depend on how the step is
cut into micro-batches or ranks. Functions that return a loss for each token leave that to their caller.
"""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def sft_loss(logprobs: Tensor, num_tokens: int) -> Tensor:
    return -logprobs.sum() / num_tokens


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float, num_tokens: int) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).sum() / num_tokens


def kl_estimates(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """For each token, the k3 estimate of KL(policy, reference), which is never negative."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=20)
    return log_ratio.expm1() - log_ratio


def ranking_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The logistic loss over a group's pairs of replies with different targets: their mean, or 0 with no pair."""
    margins = (scores[:, None] - scores[None, :])[targets[:, None] > targets[None, :]]
    return -torch.nn.functional.logsigmoid(margins).sum() / max(len(margins), 1)


def dpo_loss(log_ratios: Tensor, beta: float) -> Tensor:
    """DPO's loss. Each row has the chosen and the rejected reply's log-probability, minus the reference's."""
    return -torch.nn.functional.logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1])).mean()


def importance_weights(learner: Tensor, sampler: Tensor, cap: float, *, mask: bool = False) -> tuple[Tensor, Tensor]:
    """Corrects for the sampler's log-probabilities, token by token: a product over a reply would discard long ones.

    Returns the weights, truncated or masked, and which of them were out of bounds.
    """
    weights = (learner - sampler).exp()
    is_outside = (weights > cap) | (weights < 1 / cap) if mask else weights > cap
    return weights.masked_fill(is_outside, 0 if mask else cap), is_outside


def adaptive_lambdas(lengths: list[int], least: float, horizon: float) -> Tensor:
    """A lambda for each reply, at which a reward has fallen to 1/e after `horizon` times the reply's length."""
    return (-1 / (horizon * torch.tensor(lengths, dtype=torch.float64))).exp().clamp(min=least)


def gae(rewards: Tensor, values: Tensor, lengths: list[int], gamma: float, lam: float | Tensor) -> Tensor:
    """Generalised advantages, with one `lam` or one for each reply. Nothing follows a reply that was cut off."""
    padded_rewards, padded_values = (pad_sequence(list(x.double().split(lengths))) for x in (rewards, values))
    next_values = torch.cat([padded_values[1:], torch.zeros_like(padded_values[:1])])
    advantages = padded_rewards + gamma * next_values - padded_values
    for power in range(len(advantages).bit_length()):  # Each round doubles how far ahead the discounted sums reach.
        reach = 1 << power
        advantages[:-reach] += (gamma * lam) ** reach * advantages[reach:]
    return torch.cat([advantages[:length, column] for column, length in enumerate(lengths)]).float()


def adapt_kl_coefficient(coefficient: float, kl: float, target: float, num_samples: int, horizon: int) -> float:
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(num_samples / horizon, 1))


def lr_share(step: int, num_steps: int, warmup_steps: int, final_share: float) -> float:
    """The share of the peak learning rate at a step, counted from 0: a linear warm-up times a cosine decay."""
    cosine = (1 + math.cos(math.pi * step / num_steps)) / 2
    return min((step + 1) / (warmup_steps + 1), 1) * (final_share + (1 - final_share) * cosine)
