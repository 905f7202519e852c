"""GRPO's own advantage: a reward less its group's mean, in units of the group's spread."""

from torch import Tensor

from repairgym.actors.learner.objectives.inputs import GroupRewards


def standardized(group: GroupRewards) -> tuple[Tensor, float]:
    spread = group.rewards.std(correction=0).item()
    # A tied group has no spread, which would magnify its bonuses without bound.
    return (group.rewards - group.rewards.mean()) / (spread + 1e-4), max(spread, group.bonus_size) + 1e-4
