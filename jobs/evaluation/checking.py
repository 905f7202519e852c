"""Runs all of `tasks check`, with the parts that read a repository done where its tests run."""

from collections.abc import Sequence
from dataclasses import replace

from repairgym.jobs.console import tracked
from repairgym.sandbox import LocalGrader, Sandbox
from repairgym.tasks import Task
from repairgym.tasks.check import Check, check_tasks, find_weak
from repairgym.tasks.fairness import unfairness


def examine(tasks: Sequence[Task], sandbox: Sandbox, *, shortcuts: bool) -> list[Check]:
    checks, waits = list[Check](), {}
    for each in tracked("checking", check_tasks(tasks, sandbox), len(tasks)):
        if each.finding == "sound":
            waits[len(checks)] = sandbox.inspect(_examine_sound, each.task, shortcuts)
        elif each.task.caveat:
            each = replace(each, reason=f"{each.task.caveat}; {each.reason}")
        checks.append(each)
    finished = (waits[number]() if number in waits else each for number, each in enumerate(checks))
    return list(tracked("trying shortcuts", finished, len(checks)) if shortcuts else finished)


def _examine_sound(sandbox: LocalGrader, task: Task, shortcuts: bool) -> Check:
    [check] = find_weak([task], sandbox, sandbox.tree_of) if shortcuts else [Check(task, "sound")]
    return replace(check, flags=tuple(unfairness(task, sandbox.tree_of(task))))
