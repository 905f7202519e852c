"""CISPO's loss. The clipped ratio is only a weight, so no token loses its gradient."""

from torch import Tensor

from repairgym.actors.learner.objectives.inputs import TokenBatch


def cispo(tokens: TokenBatch) -> tuple[Tensor, Tensor]:
    ratios = (tokens.logprobs - tokens.old_logprobs).exp().detach()
    most = 1 + tokens.clip_high
    return -ratios.clamp(max=most) * tokens.advantages * tokens.logprobs, ratios > most
