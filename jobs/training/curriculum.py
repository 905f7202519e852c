"""Replaces the tasks of a batch that have proved too easy or too hard to teach anything."""

import random
from collections.abc import Mapping, Sequence

from repairgym.jobs.recipes.controls import CurriculumConfig
from repairgym.tasks import Task


def chance_of(rate: float | None, config: CurriculumConfig) -> float:
    """The chance that a task is taken, given its latest pass rate if it has one."""
    if rate is None:
        return 1.0
    if not config.min_pass_rate <= rate <= config.max_pass_rate:
        return config.retry_share
    return max(4 * rate * (1 - rate), config.retry_share) if config.weighting == "variance" else 1.0


def follow_curriculum(
    batch: Sequence[Task], tasks: Sequence[Task], rates: Mapping[str, float], config: CurriculumConfig, seed: str
) -> list[Task]:
    """Draws another of `tasks` for each that is passed over. If none is left to draw, that one stays."""
    rng, chosen = random.Random(seed), list(batch)
    for position, task in enumerate(batch):
        if rng.random() >= chance_of(rates.get(task.id), config):
            taken = {each.id for each in chosen}
            weights = [0 if each.id in taken else chance_of(rates.get(each.id), config) for each in tasks]
            chosen[position] = rng.choices(tasks, weights)[0] if any(weights) else task
    return chosen
