"""Splits tasks so that related ones stay on one side: by program, or by repository, date or file."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date

from repairgym.common import InputError
from repairgym.tasks.fingerprints import answer_fingerprint
from repairgym.tasks.origins import fix_date, fix_hunks, module_path, project_of
from repairgym.tasks.task import Task

_OVERSHOOT = 2
"""How many times as many tasks as were asked for may be held out, to keep a repository or a file whole."""


def split_tasks(tasks: Sequence[Task], held_out: float, *, for_agent: bool = False) -> tuple[list[Task], list[Task]]:
    """Training tasks and held-out ones. `held_out` is a number of tasks or, below 1, a share of them.

    An agent reads the whole of a repository, so for one, more is given up to hold out whole repositories.
    """
    wanted = held_out if held_out >= 1 else held_out * len(tasks)
    programs = [task for task in tasks if task.repository is None]
    others = [task for task in tasks if task.repository is not None]
    wanted_of_others = round(wanted * len(others) / len(tasks)) if programs else wanted
    chosen = _of_repositories(others, wanted_of_others, for_agent) | _of_programs(programs, wanted - wanted_of_others)
    train, rest = ([task for task in tasks if (task.family in chosen) == side] for side in (False, True))
    if not train:
        raise _nothing_left(wanted, len(tasks))
    return train, rest


def held_out_families(sizes: Counter[str], held_out: float) -> set[str]:
    """Chooses the families to hold out, by names and sizes alone, so that every run chooses the same ones."""
    wanted = held_out if held_out >= 1 else held_out * sizes.total()
    if len(chosen := _first(sizes, wanted)) == len(sizes):
        raise _nothing_left(wanted, sizes.total())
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


def _of_programs(tasks: Sequence[Task], wanted: float) -> set[str]:
    """Families whose correct code is the same up to renaming count as one, unless that leaves none to train on."""
    groups = _linked(tasks, lambda task: [answer_fingerprint(task)])
    if len(chosen := _first(Counter({name: len(own) for name, own in groups.items()}), wanted)) == len(groups):
        return _first(Counter(task.family for task in tasks), wanted)
    return {task.family for name in chosen for task in groups[name]}


def _of_repositories(tasks: Sequence[Task], wanted: float, for_agent: bool) -> set[str]:
    projects = _grouped(tasks, lambda task: [project_of(task)])
    must_be_whole = for_agent and not all(map(fix_date, tasks))
    if whole := _whole_groups(projects, wanted, len(tasks), may_take_half=must_be_whole):
        return whole
    chosen, lacking = set[str](), 0.0
    for own in map(projects.__getitem__, _shuffled(projects)):
        lacking += wanted * len(own) / len(tasks)
        if lacking > 1e-9:
            chosen |= (
                _latest(own, lacking)
                or _whole_groups(_linked(own, _fixed_files), lacking, len(own), may_take_half=True)
                or _whole_groups(_grouped(own, _fixed_files), lacking, len(own), may_take_half=True)
                or _first(Counter(task.family for task in own), lacking)
            )
            lacking -= sum(task.family in chosen for task in own)
    return chosen


def _latest(tasks: Sequence[Task], wanted: float) -> set[str]:
    """The families of the last days of a project's history. It is empty unless all the tasks are from that history."""
    days = sorted(filter(None, map(fix_date, tasks)), reverse=True)
    if len(days) < len(tasks):
        return set()
    since = next((day for count, day in enumerate(days, 1) if count >= wanted), days[-1])
    late = [task for task in tasks if task.date and task.date >= since]
    is_few = len(late) <= max(_OVERSHOOT * wanted, len(tasks) / 2) and len(late) < len(tasks)
    return {task.family for task in late} if is_few else set()


def _whole_groups(groups: Mapping[str, list[Task]], wanted: float, total: int, *, may_take_half: bool) -> set[str]:
    """The families of some whole groups, which may overlap. It is empty if no choice comes near `wanted` tasks."""
    members = [{task.id: task.family for task in groups[name]} for name in _shuffled(groups)]
    chosen: dict[str, str] = {}
    for own in members:
        if len(chosen) < wanted and len(chosen | own) <= min(_OVERSHOOT * wanted, total - 1):
            chosen |= own
    if len(chosen) < wanted and may_take_half:
        larger = (chosen | own for own in members if len(chosen) < len(chosen | own) <= total / 2)
        chosen = min(larger, key=len, default=chosen)
    least = wanted / 2 if may_take_half else wanted
    return set(chosen.values()) if len(chosen) >= least else set()


def _fixed_files(task: Task) -> Iterable[str]:
    return map(module_path, fix_hunks(task))


def _linked(tasks: Sequence[Task], marks_of: Callable[[Task], Iterable[str]]) -> dict[str, list[Task]]:
    """Groups the families that share a mark, even through others. Each group has the first of its families' names."""
    linked = {task.family: [task.family] for task in tasks}
    for own in _grouped(tasks, marks_of).values():
        names = {linked[task.family][0] for task in own}
        merged = sorted(family for name in names for family in linked[name])
        linked |= dict.fromkeys(merged, merged)
    return _grouped(tasks, lambda task: [linked[task.family][0]])


def _grouped(tasks: Sequence[Task], names_of: Callable[[Task], Iterable[str]]) -> dict[str, list[Task]]:
    groups = defaultdict(list)
    for task in tasks:
        for name in names_of(task):
            groups[name].append(task)
    return groups


def _first(sizes: Counter[str], wanted: float) -> set[str]:
    chosen, count = set(), 0
    for name in _shuffled(sizes):
        if count >= wanted:
            break
        chosen.add(name)
        count += sizes[name]
    return chosen


def _shuffled(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())


def _nothing_left(wanted: float, total: int) -> InputError:
    return InputError(f"holding out {wanted:g} of {total} tasks, by whole programs, leaves none to train on")
