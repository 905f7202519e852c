"""Decides which items each step samples, and which of the groups under way it trains on."""

import random
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from repairgym.jobs.recipes.controls import CurriculumConfig
from repairgym.jobs.training.groups import Launch, PendingGroup
from repairgym.tasks import Task

T = TypeVar("T")
GroupKey = tuple[int, int]
"""The step that a group was launched for, and its position among that step's items."""


class Schedule:
    """The groups that are under way. Each step trains on its own, while `lookahead` later steps are sampled."""

    def __init__(self, launch: Launch, steps: range, lookahead: int) -> None:
        self._launch, self._steps, self._lookahead = launch, steps, lookahead
        self._next_step = steps.start
        self._under_way: dict[GroupKey, PendingGroup] = {}

    def choose(self, step: int) -> list[GroupKey]:
        """Launches what is due, and returns the keys of the groups that this step is to train on."""
        while self._next_step < min(step + self._lookahead + 1, self._steps.stop):
            groups = self._launch(self._next_step)
            self._under_way |= {(self._next_step, position): group for position, group in enumerate(groups)}
            self._next_step += 1
        return self._select(step)

    def take(self, keys: Iterable[GroupKey]) -> list[PendingGroup]:
        return [self._under_way.pop(key) for key in keys]

    def launch_again(self, keys: Sequence[GroupKey]) -> None:
        steps = {step: self._launch(step) for step in sorted({step for step, _ in keys})}
        self._under_way |= {(step, position): steps[step][position] for step, position in keys}

    @property
    def unfinished(self) -> list[GroupKey]:
        """What a checkpoint must store, beyond its step, for no group to be lost or trained on twice."""
        return []

    def _select(self, step: int) -> list[GroupKey]:
        return [key for key in self._under_way if key[0] == step]


class CarryOverSchedule(Schedule):
    """Keeps two steps' groups under way, and gives each step those that finish first.

    A step waits for a slow group only if it would otherwise be more than `max_staleness` steps old. Its age counts
    from its launch, so the bound holds for each of its turns.
    """

    def __init__(self, launch: Launch, steps: range, size: int, max_staleness: int, unfinished: list[GroupKey]) -> None:
        super().__init__(launch, steps, lookahead=1)
        self._size, self._max_staleness = size, max_staleness
        if unfinished:  # The resumed step's own groups had been launched, and some may have been trained on.
            self._next_step += 1
            self.launch_again(unfinished)

    @property
    def unfinished(self) -> list[GroupKey]:
        return sorted(self._under_way)

    def _select(self, step: int) -> list[GroupKey]:
        due = [key for key in self.unfinished if step - max(key[0] - 1, 0) >= self._max_staleness]
        others = {key: self._under_way[key].experience for key in self.unfinished if key not in due}
        wait([self._under_way[key].experience for key in due])
        while True:
            waiting = [future for future in others.values() if not future.done()]
            if len(due) + len(others) - len(waiting) >= self._size or not waiting:
                return [*due, *(key for key, future in others.items() if future not in waiting)][: self._size]
            wait(waiting, return_when=FIRST_COMPLETED)


def batch_at(items: Sequence[Any], size: int, step: int, seed: str) -> list[Any]:
    """The items of a step, with no gap between epochs. They depend only on the step, so a run resumes exactly."""
    places = (divmod(position, len(items)) for position in range(step * size, (step + 1) * size))
    return [items[_shuffled(len(items), f"{seed}/{epoch}")[index]] for epoch, index in places]


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def epoch_of(tasks: Sequence[Task]) -> Sequence[Task]:
    """The tasks of one epoch of RL, each as often as its weight says."""
    return weighted(tasks, [task.weight for task in tasks])


def weighted(items: Sequence[T], weights: Sequence[float]) -> Sequence[T]:
    """An epoch in which each item comes as often as its weight says, and the lightest once.

    What rounding takes from one item goes to the next, so the share of any run of items is right.
    """
    if len(set(weights)) <= 1:
        return items
    least = min(weights)
    ends = [round(total / least) for total in accumulate(weights, initial=0.0)]
    return [item for item, (start, end) in zip(items, pairwise(ends), strict=True) for _ in range(end - start)]


def _chance_of(rate: float | None, config: CurriculumConfig) -> float:
    """The chance that a task is taken, given its latest pass rate if it has one."""
    if rate is None:
        return 1.0
    if not config.min_pass_rate <= rate <= config.max_pass_rate:
        return config.retry_share
    return max(4 * rate * (1 - rate), config.retry_share) if config.weighting == "variance" else 1.0


def follow_curriculum(
    batch: Sequence[Task], tasks: Sequence[Task], rates: Mapping[str, float], config: CurriculumConfig, seed: str
) -> list[Task]:
    """Draws another of `tasks` for each that has proved too easy or too hard. If none is left, that one stays."""
    rng, chosen = random.Random(seed), list(batch)
    for position, task in enumerate(batch):
        if rng.random() >= _chance_of(rates.get(task.id), config):
            taken = {each.id for each in chosen}
            weights = [0 if each.id in taken else _chance_of(rates.get(each.id), config) for each in tasks]
            chosen[position] = rng.choices(tasks, weights)[0] if any(weights) else task
    return chosen
