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
    checks = tracked("checking", check_tasks(tasks, journal), len(tasks))
    waits = [_look_further(each, sandbox, journal, shortcuts) for each in checks]
    return [wait() for wait in tracked("trying shortcuts" if shortcuts else "looking for leaks", waits, len(waits))]


def _look_further(first: Check, sandbox: Sandbox, journal: Journal, shortcuts: bool) -> Callable[[], Check]:
    """Starts the checks that only a sound task gets. Call the result to wait."""
    task = first.task
    if first.finding != "sound":
        return lambda: replace(first, reason=f"{task.caveat}; {first.reason}") if task.caveat else first
    if not shortcuts:
        return sandbox.inspect(_flagged, task, first)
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
