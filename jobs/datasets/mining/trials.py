"""Finds the tests that tell a bug from its repair, every time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from repairgym.tasks.diffs import reference_of
from repairgym.tasks.patch import Patch
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Grader, Submission, TestResult

_MAX_ROUNDS = 3

Results = Mapping[str, TestResult]


@dataclass(frozen=True)
class Finding:
    """It is stored as JSON."""

    fail_to_pass: list[str] = field(default_factory=list)
    pass_to_pass: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    """What the first few of `fail_to_pass` say of the bug."""
    reason: str = ""
    """Why it is no task, if it is none."""
    detail: str = ""


def run_tests(grader: Grader, task: Task, *, repaired: bool = False) -> Results:
    patch = reference_of(task) if repaired else None
    [verdict] = grader.grade([Submission(task, patch or Patch())])
    return {test.name: test for test in verdict.or_raise(task).tests}


def requiring(task: Task, fail_to_pass: Iterable[str], pass_to_pass: Iterable[str]) -> Task:
    lists = {"fail_to_pass": tuple(fail_to_pass), "pass_to_pass": tuple(pass_to_pass)}
    return task.model_copy(update={"tests": task.tests.model_copy(update=lists)})


def passes(results: Results) -> list[str]:
    return [name for name, test in results.items() if test.status == "passed"]


def failures(results: Results) -> list[str]:
    """Not those that met a limit: they would cost all of it at every sample that leaves the bug in."""
    return [name for name, test in results.items() if test.status == "failed" and not test.was_skipped]


def confirm(grader: Grader, task: Task, fail_to_pass: list[str], pass_to_pass: list[str], num_runs: int) -> Finding:
    """Runs just these tests, with the bug and without, and leaves out any that does otherwise, until none does."""
    for _ in range(_MAX_ROUNDS):
        trial = requiring(task, fail_to_pass, pass_to_pass)
        buggy = [run_tests(grader, trial) for _ in range(num_runs)]
        repaired = [run_tests(grader, trial, repaired=True) for _ in range(num_runs)]
        steady = set(fail_to_pass).intersection(*map(failures, buggy))
        steady |= set(pass_to_pass).intersection(*map(passes, buggy))
        steady.intersection_update(*map(passes, repaired))
        unsteady = [name for name in fail_to_pass + pass_to_pass if name not in steady]
        if not unsteady:
            return Finding(fail_to_pass, pass_to_pass, [buggy[0][name].message for name in fail_to_pass[:3]])
        fail_to_pass, pass_to_pass = ([n for n in names if n in steady] for names in (fail_to_pass, pass_to_pass))
        if not fail_to_pass:
            break
    return Finding(reason="flaky tests", detail=unsteady[0])


def first_problem(results: Results) -> str:
    """The end of a message, since that of a failed import is a whole traceback."""
    problems = (test for test in results.values() if test.status != "passed" and not test.was_skipped)
    return next((f"{test.name}: {' '.join(test.message.split())[-200:]}" for test in problems), "")
