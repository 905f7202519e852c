"""Which lines of a task's Python code each of its tests runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from repairgym.tasks import CommandTests, Grader, Patch, Submission, Task, TestResult, Verdict


@dataclass(frozen=True)
class Coverage:
    """The result of a traced run of a task's tests."""

    verdict: Verdict
    """The verdict of the whole run. A command is judged here by its exit status alone."""
    tests: Mapping[str, TestResult]
    """By id, in the order in which they ran. Skipped tests are left out."""


def measure_coverage(grader: Grader, task: Task, patch: Patch | None = None) -> Coverage:
    """Runs the task's tests once, traced, which takes a few times as long. Raises InfrastructureError.

    Under pytest, be it a `pytest` task or a command that starts it, each test has its node id, and the lines that it
    and its fixtures ran: not those that ran on import, or in another process. Any other command is one test, called
    `command`, with the lines of all its Python processes. So is a failing command in which no test of pytest's failed,
    as when a module cannot be imported. A script that replaces PYTHONPATH is not traced.
    """
    if isinstance(task.tests, CommandTests):
        bare = {"report": None, "log_parser": None, "fail_to_pass": (), "pass_to_pass": ()}
        task = task.model_copy(update={"tests": task.tests.model_copy(update=bare)})
    [verdict] = grader.grade([Submission(task, patch or Patch(), coverage=True)])
    verdict.or_raise(task)
    is_void = verdict.void_reason is not None
    results = [result for whole in verdict.tests for result in _itemised(whole, is_void) if not result.was_skipped]
    return Coverage(verdict, {result.name: result for result in results})


def _itemised(whole: TestResult, is_void: bool) -> tuple[TestResult, ...]:
    failed = any(part.status != "passed" and not part.was_skipped for part in whole.parts)
    is_explained = failed or whole.status == "passed" or is_void
    return whole.parts if whole.parts and is_explained else (*whole.parts, whole)
