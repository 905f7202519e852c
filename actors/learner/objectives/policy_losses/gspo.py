"""GSPO's loss: the clipped loss with one ratio for a whole episode, the geometric mean of its tokens' ratios."""

from torch import Tensor

from repairgym.actors.learner.objectives.inputs import TokenBatch
from repairgym.actors.learner.objectives.policy_losses.clipped import clipped_losses


def gspo(tokens: TokenBatch) -> tuple[Tensor, Tensor]:
    log_ratios = tokens.logprobs - tokens.old_logprobs
    fixed = log_ratios.detach()
    # The gradient goes through each token's own log-probability, so that an episode's tokens may differ in advantage.
    return clipped_losses((tokens.episode_means(fixed) + log_ratios - fixed).exp(), tokens)
