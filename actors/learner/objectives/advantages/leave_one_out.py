"""RLOO's advantage: a reward less the mean of the others in its group."""

from torch import Tensor

from repairgym.actors.learner.objectives.inputs import GroupRewards


def leave_one_out(group: GroupRewards) -> tuple[Tensor, float]:
    others_share = max(len(group.rewards) - 1, 1) / len(group.rewards)
    return (group.rewards - group.rewards.mean()) / others_share, others_share
