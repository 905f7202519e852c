"""Loads the advantage and the policy loss that a stage names, ours or a user's, and checks what they return."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from repairgym.actors.learner.config import GrpoConfig, PolicyGradient
from repairgym.actors.learner.objectives.inputs import GroupRewards, TokenBatch
from repairgym.common import InputError
from repairgym.common.user_code import import_object, running_user_code


class _Plugin:
    """A function that is named as `module:function`, or else by its file in one of our folders."""

    _kind: ClassVar[str]
    _folder: ClassVar[str]

    def __init__(self, name: str) -> None:
        self.title = f"the {self._kind} {name}"
        reference = name if ":" in name else f"{__package__}.{self._folder}.{name}:{name}"
        self._function = import_object(reference, self._kind)

    def _call(self, given: GroupRewards | TokenBatch) -> tuple[Any, Any]:
        """Returns the function's result, and its optional second one."""
        with running_user_code(self.title):
            result = self._function(given)
        if isinstance(result, tuple) and len(result) == 2:
            return result[0], result[1]
        return result, None

    def _expect(self, result: Any, count: int, each: str) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != (count,):
            found = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.80}"
            raise InputError(f"{self.title} must return a tensor with {each}, of shape [{count}], but gave {found}")
        return result


class Advantage(_Plugin):
    """Turns a group's rewards into an advantage for each episode, and perhaps a divisor for its tokens' bonuses."""

    _kind, _folder = "advantage", "advantages"

    def __call__(self, group: GroupRewards) -> tuple[list[float], float]:
        rewards = group.rewards.tolist()
        result, divisor = self._call(group)
        advantages = self._expect(result, len(rewards), "a number for each episode").float().tolist()
        if not all(map(math.isfinite, advantages)):
            raise InputError(f"{self.title} gave {advantages} for the rewards {rewards}, but each must be finite")
        if divisor is None:
            return advantages, 1.0
        if isinstance(divisor, Tensor) and divisor.numel() == 1:
            divisor = divisor.item()
        if not (isinstance(divisor, int | float) and divisor > 0):
            raise InputError(f"{self.title} gave {divisor!r:.80} as the bonuses' divisor, which must be above 0")
        return advantages, divisor


class PolicyLoss(_Plugin):
    """Gives each token a loss, and perhaps says which tokens were clipped. No check here waits for a GPU."""

    _kind, _folder = "policy loss", "policy_losses"

    def __call__(self, tokens: TokenBatch) -> tuple[Tensor, Tensor | None]:
        result, is_clipped = self._call(tokens)
        losses = self._expect(result, len(tokens.logprobs), "a loss for each token")
        if not losses.requires_grad:
            raise InputError(f"{self.title} has no gradient; compute it from `logprobs`, and do not detach it")
        if is_clipped is None:
            return losses, None
        return losses, self._expect(is_clipped, len(losses), "whether each token was clipped").detach()


def try_plugins(config: PolicyGradient, group_size: int, device: torch.device) -> None:
    """Calls a stage's functions on made-up data, so that a mistake in one is found before any stage has run."""
    if isinstance(config, GrpoConfig):
        advantage = Advantage(config.advantage)
        for others in (0.0, 1.0):  # One episode passes, and then all do.
            rewards = torch.tensor([1.0] + [others] * (group_size - 1), dtype=torch.float64)
            advantage(GroupRewards(rewards, lengths=torch.arange(1, group_size + 1, dtype=torch.float64)))
    loss = PolicyLoss(config.policy_loss)
    # The tokens' log-probabilities, old ones, advantages, episodes and lengths. The last episode is on policy and tied.
    columns = [[-1, -2, -3, -1], [-2, -1, -2, -1], [1, 1, -1, 0], [0, 0, 1, 2], [2, 2, 1, 1]]
    logprobs, old, advantages, episodes, lengths = (torch.tensor(each, device=device).float() for each in columns)
    losses, _ = loss(TokenBatch(logprobs.requires_grad_(), old, advantages, episodes.long(), lengths, *config.clips))
    with running_user_code(loss.title):
        [gradient] = torch.autograd.grad(losses.sum(), logprobs)
    if not (losses.isfinite().all() and gradient.isfinite().all()):
        found = f"the losses {losses.tolist()} and the gradients {gradient.tolist()}"
        raise InputError(f"{loss.title} gave {found} on a trial, but each must be finite")
