"""The mathematics, as pure functions. Tensors hold one value for each action token, unless they say otherwise.

Every loss is a sum divided by the token count of the whole optimizer step, so that the gradient does not depend on
how the step is cut into micro-batches or ranks.
"""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def sft_loss(logprobs: Tensor, num_tokens: int) -> Tensor:
    return -logprobs.sum() / num_tokens


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, weights: Tensor, clip: float, num_tokens: int
) -> Tensor:
    """PPO's clipped surrogate loss, with an importance weight for each token."""
    ratio = (logprobs - old_logprobs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    return -(weights * gain).sum() / num_tokens


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float, num_tokens: int) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).sum() / num_tokens


def kl_loss(logprobs: Tensor, reference_logprobs: Tensor, num_tokens: int) -> Tensor:
    """The k3 estimate of KL(policy, reference), which is never negative."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=20)
    return (log_ratio.expm1() - log_ratio).sum() / num_tokens


def ranking_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The logistic loss over a group's pairs of replies with different targets: their mean, or 0 with no pair."""
    margins = (scores[:, None] - scores[None, :])[targets[:, None] > targets[None, :]]
    return -torch.nn.functional.logsigmoid(margins).sum() / max(len(margins), 1)


def dpo_loss(log_ratios: Tensor, beta: float) -> Tensor:
    """DPO's loss. Each row has the chosen and the rejected reply's log-probability, minus the reference's."""
    return -torch.nn.functional.logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1])).mean()


def truncated_importance_weights(learner_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for the sampler's distribution, token by token: a product over a reply would discard long ones."""
    return (learner_logprobs - sampler_logprobs).exp().clamp(max=cap)


def gae(rewards: Tensor, values: Tensor, lengths: list[int], gamma: float, lam: float) -> Tensor:
    """Generalised advantages. A reply that was cut off is judged as it stands, so nothing follows its last token."""
    padded_rewards, padded_values = (pad_sequence(list(x.double().split(lengths))) for x in (rewards, values))
    next_values = torch.cat([padded_values[1:], torch.zeros_like(padded_values[:1])])
    advantages = padded_rewards + gamma * next_values - padded_values
    for power in range(len(advantages).bit_length()):  # Each round doubles how far ahead the discounted sums reach.
        reach = 1 << power
        advantages[:-reach] += (gamma * lam) ** reach * advantages[reach:]
    return torch.cat([advantages[:length, column] for column, length in enumerate(lengths)]).float()


def group_advantages(scores: Tensor) -> Tensor:
    """Standardises the scores of a group's replies. Equal scores, or a lone one, give 0."""
    centered = scores.double() - scores.double().mean()
    return (centered / (centered.square().mean().sqrt() + 1e-4)).float()


def bonus_scale(bonuses: Tensor, scores: Tensor) -> float:
    """What GRPO divides a group's bonuses by: the spread of its scores, or their own size if that is larger."""
    return max(scores.double().std(correction=0).item(), bonuses.square().mean().sqrt().item()) + 1e-4


def adapt_kl_coefficient(coefficient: float, kl: float, target: float, num_samples: int, horizon: int) -> float:
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(num_samples / horizon, 1))


def lr_share(step: int, num_steps: int, warmup_steps: int, final_share: float) -> float:
    """The share of the peak learning rate at a step, counted from 0: a linear warm-up times a cosine decay."""
    cosine = (1 + math.cos(math.pi * step / num_steps)) / 2
    return min((step + 1) / (warmup_steps + 1), 1) * (final_share + (1 - final_share) * cosine)
