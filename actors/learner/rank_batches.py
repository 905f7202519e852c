"""Plans a step from the sizes of its groups: which are trained on, in which updates, and by which rank."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from repairgym.actors.experience import GroupSize
from repairgym.actors.learner.config import ObjectiveConfig, PolicyGradient


@dataclass(frozen=True)
class Part:
    """The episodes that one rank trains on, of a group that several ranks are sent."""

    group: int
    """The group's index among the step's."""
    episodes: list[int]


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step. The ranks of a sequence-parallel set all have the same."""

    groups: list[int]
    """The indices of its groups among the step's."""
    updates: list[list[int]]
    """For each optimizer update, the positions in `groups` of those that take part."""
    parts: dict[int, Part]
    """For the groups that it does not train on whole, by their positions in `groups`."""


def plan_rank_batches(
    sizes: Sequence[GroupSize], config: ObjectiveConfig, seed: str, num_ranks: int
) -> list[RankBatch]:
    """The updates do not depend on the number of ranks. Only PPO and GRPO divide a group between ranks."""
    chosen, epochs, minibatches = [group for group, size in enumerate(sizes) if not size.is_empty], 1, 1
    if isinstance(config, PolicyGradient):
        epochs, minibatches = config.epochs, config.minibatches
        chosen = [group for group in chosen if not (config.skip_tied_groups and sizes[group].is_tied)] or chosen
    updates: list[set[int]] = []
    order, minibatches = list(chosen), min(minibatches, len(chosen))
    for epoch in range(epochs):
        random.Random(f"{seed}/{epoch}").shuffle(order)
        updates += [set(order[number::minibatches]) for number in range(minibatches)]

    loads = np.zeros((num_ranks, len(updates)), np.int64)
    takes_part = {group: np.array([group in update for update in updates]) for group in chosen}
    # The largest group goes first, to the rank with the least work in the updates that it takes part in.
    owners: dict[int, int] = {}
    for group in sorted(chosen, key=lambda group: -sizes[group].num_tokens):
        owners[group] = int(loads[:, takes_part[group]].sum(1).argmin())
        loads[owners[group], takes_part[group]] += sizes[group].num_tokens
    holders: dict[int, dict[int, list[int]]] = {group: {owner: []} for group, owner in owners.items()}
    if isinstance(config, PolicyGradient):
        holders = {group: _spread(sizes[group], owner, loads, takes_part[group]) for group, owner in owners.items()}

    def batch_of(rank: int) -> RankBatch:
        groups = [group for group in chosen if rank in holders[group]]
        parts = {at: Part(group, holders[group][rank]) for at, group in enumerate(groups) if len(holders[group]) > 1}
        positions = [[at for at, group in enumerate(groups) if group in update] for update in updates]
        return RankBatch(groups, positions, parts)

    return [batch_of(rank) for rank in range(num_ranks)]


def _spread(size: GroupSize, owner: int, loads: NDArray[np.int64], updates: NDArray[np.bool_]) -> dict[int, list[int]]:
    """Moves a group's episodes to ranks that would still finish sooner, though each must compute the prompt again.

    It changes `loads`, and returns each rank's episodes. The owner keeps at least one.
    """
    prompt = size.num_tokens - sum(size.episode_tokens)
    holders = {owner: list(range(len(size.episode_tokens)))}
    for episode in sorted(holders[owner], key=lambda episode: -size.episode_tokens[episode]):
        costs = np.full(len(loads), prompt + size.episode_tokens[episode])
        costs[list(holders)] -= prompt
        work = loads[:, updates].mean(1)
        rank = int((work + costs).argmin())
        if len(holders[owner]) > 1 and work[rank] + costs[rank] < work[owner]:
            loads[owner, updates] -= size.episode_tokens[episode]
            loads[rank, updates] += costs[rank]
            holders[owner].remove(episode)
            holders.setdefault(rank, []).append(episode)
    return holders
