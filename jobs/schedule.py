"""Which tasks a step gets, and each sample's seed: functions of the step alone, so that a run resumes exactly."""

import hashlib
import random
from collections.abc import Sequence
from functools import lru_cache

from repairgym.tasks.task import Task


def batch_at(tasks: Sequence[Task], size: int, step: int, seed: str) -> list[Task]:
    """Epochs follow each other without a gap, each in an order of its own."""
    places = (divmod(position, len(tasks)) for position in range(step * size, (step + 1) * size))
    return [tasks[_order(len(tasks), f"{seed}/{epoch}")[index]] for epoch, index in places]


def sample_seeds(seed: str, step: int, position: int, task: Task, count: int) -> tuple[int, ...]:
    keys = (f"{seed}/{step}/{position}/{task.id}/{index}".encode() for index in range(count))
    return tuple(int.from_bytes(hashlib.sha256(key).digest()[:7]) for key in keys)


@lru_cache(maxsize=4)
def _order(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)
