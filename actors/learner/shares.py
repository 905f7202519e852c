"""Plans a step from the sizes of its groups: which are trained on, in which updates, and by which rank."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from repairgym.actors.experience import GroupSize
from repairgym.actors.learner.config import ObjectiveConfig, PolicyGradient


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    groups: list[int]
    """The indices of its groups among the step's."""
    updates: list[list[int]]
    """For each optimizer update, the positions in `groups` of those that take part."""


def plan_shares(sizes: Sequence[GroupSize], config: ObjectiveConfig, seed: str, num_ranks: int) -> list[Share]:
    """The updates do not depend on the number of ranks. A group is never split, so its statistics stay local."""
    chosen, epochs, minibatches = [group for group, size in enumerate(sizes) if not size.is_empty], 1, 1
    if isinstance(config, PolicyGradient):
        epochs, minibatches = config.epochs, config.minibatches
        chosen = [group for group in chosen if not (config.skip_tied_groups and sizes[group].is_tied)] or chosen
    updates: list[set[int]] = []
    order, minibatches = list(chosen), min(minibatches, len(chosen))
    for epoch in range(epochs):
        random.Random(f"{seed}/{epoch}").shuffle(order)
        updates += [set(order[number::minibatches]) for number in range(minibatches)]

    # The largest group goes first, to the rank with the least work in the updates that it takes part in.
    loads = np.zeros((num_ranks, len(updates)), np.int64)
    owned: list[list[int]] = [[] for _ in range(num_ranks)]
    for group in sorted(chosen, key=lambda group: -sizes[group].num_tokens):
        takes_part = np.array([group in update for update in updates])
        rank = int(loads[:, takes_part].sum(1).argmin())
        loads[rank, takes_part] += sizes[group].num_tokens
        owned[rank].append(group)
    return [
        Share(groups, [[at for at, group in enumerate(groups) if group in update] for update in updates])
        for groups in map(sorted, owned)
    ]
