"""The mathematics, as pure functions. Tensors hold one value for each action token, unless they say otherwise.

A loss is a sum divided by a count of the whole optimizer step, so that the gradient does not depend on how the step is
cut into micro-batches or ranks. Functions that return a loss for each token leave that to their caller.
"""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def sft_loss(logprobs: Tensor, num_tokens: int) -> Tensor:
    return -logprobs.sum() / num_tokens


def clipped_losses(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's surrogate loss for each token, and whether the clip took its gradient away."""
    free, clipped = ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(free, clipped), clipped < free


def cispo_losses(logprobs: Tensor, ratios: Tensor, advantages: Tensor, high: float) -> tuple[Tensor, Tensor]:
    """CISPO's loss for each token, and whether its ratio was clipped. The ratio is only a weight."""
    return -ratios.detach().clamp(max=1 + high) * advantages * logprobs, ratios > 1 + high


def sequence_ratios(log_ratios: Tensor, is_first: Tensor, lengths: Tensor) -> Tensor:
    """GSPO's ratio: the geometric mean over each token's reply, which begins where `is_first` is 1.

    The gradient goes through each token's own log-probability, so that a reply's tokens may differ in advantage.
    """
    reply, fixed = is_first.long().cumsum(0) - 1, log_ratios.detach()
    means = torch.zeros_like(fixed).index_add(0, reply, fixed)[reply] / lengths
    return (means + log_ratios - fixed).exp()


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


def group_advantages(scores: Tensor, kind: str = "standardized") -> Tensor:
    """Compares the scores of a group's replies. Equal scores, or a lone one, give 0."""
    return ((scores.double() - scores.double().mean()) / advantage_scale(scores, kind)).float()


def advantage_scale(scores: Tensor, kind: str, bonuses: Tensor | None = None) -> float:
    """What a group's centered scores are divided by. `bonuses` are divided by their own size if that is larger."""
    if kind not in ("standardized", "mean_normalized"):
        return max(len(scores) - 1, 1) / len(scores) if kind == "leave_one_out" else 1.0
    scale = scores.double().std(correction=0) if kind == "standardized" else scores.double().abs().mean()
    least = 0.0 if bonuses is None else bonuses.square().mean().sqrt().item()
    return max(scale.item(), least) + 1e-4


def adapt_kl_coefficient(coefficient: float, kl: float, target: float, num_samples: int, horizon: int) -> float:
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(num_samples / horizon, 1))


def lr_share(step: int, num_steps: int, warmup_steps: int, final_share: float) -> float:
    """The share of the peak learning rate at a step, counted from 0: a linear warm-up times a cosine decay."""
    cosine = (1 + math.cos(math.pi * step / num_steps)) / 2
    return min((step + 1) / (warmup_steps + 1), 1) * (final_share + (1 - final_share) * cosine)
