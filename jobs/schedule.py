"""Which tasks a step gets, and each sample's seed: functions of the step alone, so that a run resumes exactly."""

import hashlib
import random
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from repairgym.tasks.task import Task

Item = TypeVar("Item")


def batch_at(items: Sequence[Item], size: int, step: int, seed: str) -> list[Item]:
    """Epochs follow each other without a gap, each in an order of its own."""
    places = (divmod(position, len(items)) for position in range(step * size, (step + 1) * size))
    return [items[_order(len(items), f"{seed}/{epoch}")[index]] for epoch, index in places]


def sample_seeds(seed: str, step: int, position: int, task: Task, count: int) -> tuple[int, ...]:
    keys = (f"{seed}/{step}/{position}/{task.id}/{index}".encode() for index in range(count))
    return tuple(int.from_bytes(hashlib.sha256(key).digest()[:7]) for key in keys)


@lru_cache(maxsize=4)
def _order(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)
