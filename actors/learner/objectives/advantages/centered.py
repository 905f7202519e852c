"""Dr. GRPO's advantage: a reward less its group's mean."""

from torch import Tensor

from repairgym.actors.learner.objectives.inputs import GroupRewards


def centered(group: GroupRewards) -> Tensor:
    return group.rewards - group.rewards.mean()
