"""PPO's surrogate loss. A token whose ratio has moved far enough in its advantage's direction has no gradient."""

from torch import Tensor

from repairgym.actors.learner.objectives.inputs import TokenBatch


def clipped(tokens: TokenBatch) -> tuple[Tensor, Tensor]:
    return clipped_losses((tokens.logprobs - tokens.old_logprobs).exp(), tokens)


def clipped_losses(ratios: Tensor, tokens: TokenBatch) -> tuple[Tensor, Tensor]:
    free = ratios * tokens.advantages
    bounded = ratios.clamp(1 - tokens.clip, 1 + tokens.clip_high) * tokens.advantages
    return -free.minimum(bounded), bounded < free
