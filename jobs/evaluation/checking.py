"""Runs all of `tasks check`, with the parts that read a repository done where its tests run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from repairgym.jobs.console import tracked
from repairgym.jobs.evaluation.journal import Journal
from repairgym.sandbox import LocalGrader, Sandbox
from repairgym.tasks import Patch, Submission, Task
from repairgym.tasks.making.check import Check, check_tasks, find_weak
from repairgym.tasks.making.fairness import unfairness


def examine(tasks: Sequence[Task], sandbox: Sandbox, journal: Journal, *, shortcuts: bool) -> list[Check]:
    checks, waits = list[Check](), {}
    for each in tracked("checking", check_tasks(tasks, journal), len(tasks)):
        if each.finding == "sound" and shortcuts:
            waits[len(checks)] = _start_shortcuts(each, sandbox, journal)
        elif each.finding == "sound":
            waits[len(checks)] = sandbox.inspect(_flagged, each.task, each)
        elif each.task.caveat:
            each = replace(each, reason=f"{each.task.caveat}; {each.reason}")
        checks.append(each)
    finished = (waits[number]() if number in waits else each for number, each in enumerate(checks))
    return list(tracked("trying shortcuts" if shortcuts else "looking for leaks", finished, len(checks)))


def _start_shortcuts(sound: Check, sandbox: Sandbox, journal: Journal) -> Callable[[], Check]:
    task = sound.task
    key = journal.key(Submission(task, Patch()), ["shortcuts", task.id, task.description])
    known = journal.find(key)
    if known is not None:
        return sandbox.inspect(_flagged, task, Check(task, *known))
    wait = sandbox.inspect(_try_shortcuts, task)

    def finish() -> Check:
        check = wait()
        if check.finding != "unchecked":
            journal.keep(key, [check.finding, check.reason])
        return check

    return finish


def _try_shortcuts(sandbox: LocalGrader, task: Task) -> Check:
    [check] = find_weak([task], sandbox, sandbox.tree_of)
    return _flagged(sandbox, task, check)


def _flagged(sandbox: LocalGrader, task: Task, check: Check) -> Check:
    return replace(check, flags=tuple(unfairness(task, sandbox.tree_of(task))))
