"""Splits tasks by program, so that no two mutants of one program end on different sides."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from datetime import date

from repairgym.common import InputError
from repairgym.tasks.task import Task


def split_tasks(tasks: Sequence[Task], held_out: float) -> tuple[list[Task], list[Task]]:
    """Training tasks and held-out ones. `held_out` is a number of tasks or, below 1, a share of them."""
    chosen = held_out_families(Counter(task.family for task in tasks), held_out)
    return [task for task in tasks if task.family not in chosen], [task for task in tasks if task.family in chosen]


def held_out_families(sizes: Counter[str], held_out: float) -> set[str]:
    """Chooses the families to hold out, by names and sizes alone, so that every run chooses the same ones."""
    wanted = held_out if held_out >= 1 else held_out * sizes.total()
    chosen, count = set(), 0
    for family in sorted(sizes, key=lambda name: hashlib.sha256(name.encode()).digest()):
        if count >= wanted:
            break
        chosen.add(family)
        count += sizes[family]
    if len(chosen) == len(sizes):
        raise InputError(f"holding out {wanted:g} of {sizes.total()} tasks, by whole programs, leaves none to train on")
    return chosen


def split_by_date(tasks: Sequence[Task], since: date) -> tuple[list[Task], list[Task]]:
    """The tasks from before a date, and the others. A program that has tasks on both sides is held out whole."""
    if undated := [task.id for task in tasks if task.date is None]:
        raise InputError(
            f"a split by date needs each task's `date`, and {len(undated)} have none, such as {undated[0]}"
        )
    days = sorted(task.date for task in tasks if task.date)
    late = {task.family for task in tasks if task.date and task.date >= since}
    train, held_out = ([task for task in tasks if (task.family in late) == side] for side in (False, True))
    if not (train and held_out):
        raise InputError(f"a split at {since} leaves one side empty: the tasks go from {days[0]} to {days[-1]}")
    return train, held_out
