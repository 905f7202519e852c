"""MaxRL's advantage: a reward less its group's mean, in units of the group's mean absolute reward."""

from torch import Tensor

from repairgym.actors.learner.objectives.inputs import GroupRewards


def mean_normalized(group: GroupRewards) -> tuple[Tensor, float]:
    size = group.rewards.abs().mean().item()
    return (group.rewards - group.rewards.mean()) / (size + 1e-4), max(size, group.bonus_size) + 1e-4
