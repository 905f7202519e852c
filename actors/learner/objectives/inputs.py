"""What an advantage and a policy loss are given. These records are public, and importing them loads no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GroupRewards:
    """The episodes of one task, which an advantage compares. Each tensor has a float64 number for each episode."""

    rewards: "Tensor"
    lengths: "Tensor"
    """How many tokens the policy sampled."""
    bonus_size: float = 0.0
    """The root mean square of the bonuses that rewards have put on the group's tokens."""


@dataclass(frozen=True)
class TokenBatch:
    """Some whole episodes, one after another. Each tensor has a number for each sampled token."""

    logprobs: "Tensor"
    """Under the weights as they are now. Only these have a gradient."""
    old_logprobs: "Tensor"
    """Under the weights that the step began with."""
    advantages: "Tensor"
    episodes: "Tensor"
    """The index of the token's episode among these."""
    lengths: "Tensor"
    """The length of the token's episode."""
    clip: float
    clip_high: float

    def episode_means(self, values: "Tensor") -> "Tensor":
        """Gives each token the mean of its episode's values."""
        return values.new_zeros(len(values)).index_add(0, self.episodes, values)[self.episodes] / self.lengths
