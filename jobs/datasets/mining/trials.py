"""Builds candidate tasks' references, runs their tests, and keeps those whose tests tell bug from repair."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from repairgym.common import InfrastructureError
from repairgym.jobs.console import say
from repairgym.jobs.store import JsonlCache, digest
from repairgym.tasks import Grader, Patch, PatchError, Submission, Task, TestResult, read_diff, reference_of, write_diff
from repairgym.tasks.patches.patch import is_text

UNRUN = "could not be run"
_MAX_ROUNDS = 3
_MAX_BATCH = 256
_MAX_FAILURES_IN_A_ROW = 5
_MAX_GATHERING_SECONDS = 4
"""Finding candidates in a long history is slow, so a batch is tried after this long even if it is not full."""
Results = Mapping[str, TestResult]


@dataclass(frozen=True)
class TrialResult:
    """What running a candidate's tests showed. It is cached as JSON."""

    fail_to_pass: list[str] = field(default_factory=list)
    pass_to_pass: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    """The failure messages of the first few tests in `fail_to_pass`."""
    reason: str = ""
    """Why the candidate is dropped. It is empty if the candidate becomes a task."""
    detail: str = ""
    suspects: list[Any] = field(default_factory=list)


def exact_diff(before: Mapping[str, str], changes: Mapping[str, str | None]) -> str | None:
    """Returns a diff, or None if it would not give exactly these texts, as with an empty file or new line ends."""
    diff = write_diff(before, changes)
    try:
        return diff if is_text(diff) and read_diff(diff).apply(before) == changes else None
    except PatchError:
        return None


def reference_fields(before: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, Any]:
    """A task's reference as a diff, which is small, or else as whole files."""
    if diff := exact_diff(before, changes):
        return {"reference_patch": diff}
    return {"reference": {path: text for path, text in changes.items() if text is not None}}


def run_tests(grader: Grader, task: Task, *, repaired: bool = False) -> Results:
    patch = reference_of(task) if repaired else None
    [verdict] = grader.grade([Submission(task, patch or Patch())])
    return {test.name: test for test in verdict.or_raise(task).tests}


def with_test_lists(
    task: Task, fail_to_pass: Iterable[str], pass_to_pass: Iterable[str], *, whole_suite: bool = False
) -> Task:
    lists = {"fail_to_pass": tuple(fail_to_pass), "pass_to_pass": tuple(pass_to_pass), "whole_suite": whole_suite}
    return task.model_copy(update={"tests": task.tests.model_copy(update=lists)})


def passes(results: Results) -> list[str]:
    return [name for name, test in results.items() if test.status == "passed"]


def failures(results: Results) -> list[str]:
    """Leaves out tests that hit a limit, which would use all of it on every sample that leaves the bug in."""
    return [name for name, test in results.items() if test.status == "failed" and not test.was_skipped]


def hits_a_limit(results: Results) -> bool:
    return any(test.status not in ("passed", "failed") for test in results.values())


def confirm(grader: Grader, task: Task, fail_to_pass: list[str], pass_to_pass: list[str], num_runs: int) -> TrialResult:
    """Reruns these tests with and without the bug, and drops the flaky ones until all behave as listed."""
    for _ in range(_MAX_ROUNDS):
        trial = with_test_lists(task, fail_to_pass, pass_to_pass)
        buggy = [run_tests(grader, trial) for _ in range(num_runs)]
        repaired = [run_tests(grader, trial, repaired=True) for _ in range(num_runs)]
        stable = set(fail_to_pass).intersection(*map(failures, buggy))
        stable |= set(pass_to_pass).intersection(*map(passes, buggy))
        stable.intersection_update(*map(passes, repaired))
        flaky = [name for name in fail_to_pass + pass_to_pass if name not in stable]
        if not flaky:
            return TrialResult(fail_to_pass, pass_to_pass, [buggy[0][name].message for name in fail_to_pass[:3]])
        fail_to_pass, pass_to_pass = ([n for n in names if n in stable] for names in (fail_to_pass, pass_to_pass))
        if not fail_to_pass:
            break
    return TrialResult(reason="flaky tests", detail=flaky[0])


def first_problem(results: Results) -> str:
    """Describes the first failure by the end of its message, since a failed import gives a whole traceback."""
    problems = (test for test in results.values() if test.status != "passed" and not test.was_skipped)
    return next((f"{test.name}: {' '.join(test.message.split())[-200:]}" for test in problems), "")


@dataclass(frozen=True)
class Dropped:
    """A candidate that did not become a task, and why."""

    id: str
    reason: str
    detail: str = ""


@dataclass
class MinedTasks:
    """The tasks that were made, and the candidates that were dropped."""

    tasks: list[Task] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)


class TrialRunner:
    """Tries candidates in parallel. Each result is cached at once, but an infrastructure error never is."""

    def __init__(self, folder: Path, num_threads: int, environment: object) -> None:
        self._cache = JsonlCache(folder / "trials.jsonl")
        self._num_threads, self._environment = num_threads, environment
        self._errors_in_a_row = 0

    def run_each(self, title: str, tasks: Sequence[Task], function: Callable[[Task], Any]) -> list[Any]:
        """Returns each task's value or InfrastructureError. It gives up after too many errors in a row."""
        keys = {task.id: digest(task.model_dump(exclude_defaults=True), self._environment) for task in tasks}
        errors: dict[str, InfrastructureError] = {}

        def work(new: list[Task]) -> Iterator[tuple[int, Any]]:
            threads = ThreadPoolExecutor(self._num_threads)
            waiting = {threads.submit(function, task): index for index, task in enumerate(new)}
            try:
                for future in as_completed(waiting):
                    index = waiting.pop(future)
                    try:
                        yield index, future.result()
                        self._errors_in_a_row = 0
                    except InfrastructureError as error:
                        errors[new[index].id] = error
                        self._errors_in_a_row += 1
                        if self._errors_in_a_row >= _MAX_FAILURES_IN_A_ROW:
                            break
                for future, index in waiting.items():  # If it gave up, results that had already come are kept.
                    if future.done() and future.exception() is None:
                        yield index, future.result()
                    else:
                        errors[new[index].id] = next(reversed(errors.values()))
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

        values = self._cache.resolve(title, [(keys[task.id], task) for task in tasks], work)
        return [errors.get(task.id) or value for task, value in zip(tasks, values, strict=True)]

    def collect(
        self,
        candidates: Iterable[Task | Dropped],
        trial: Callable[[Task], TrialResult],
        limit: int | None,
        per_family: int = 1,
        finish: Callable[[Task, TrialResult], Task] = lambda task, _: task,
    ) -> MinedTasks:
        """Tries candidates up to `limit` tasks. No batch can exceed a limit, so batching never changes the result."""
        mined, batch, kept = MinedTasks(), list[Task](), Counter[str]()
        last_tried = time.monotonic()

        def try_batch() -> bool:
            """Returns whether to go on."""
            nonlocal last_tried
            title = f"{len(mined.tasks)} tasks so far; trying"
            values = self.run_each(title, batch, lambda task: asdict(trial(task)))
            for task, value in zip(batch, values, strict=True):
                if not isinstance(value, dict):
                    mined.dropped.append(Dropped(task.id, UNRUN, str(value)))
                elif (found := TrialResult(**value)).reason:
                    mined.dropped.append(Dropped(task.id, found.reason, found.detail))
                else:
                    made = with_test_lists(task, found.fail_to_pass, found.pass_to_pass, whole_suite=True)
                    mined.tasks.append(finish(made, found))
                    kept[task.family] += 1
            batch.clear()
            last_tried = time.monotonic()
            return self._errors_in_a_row < _MAX_FAILURES_IN_A_ROW and len(mined.tasks) != limit

        for candidate in candidates:
            if time.monotonic() - last_tried > _MAX_GATHERING_SECONDS:
                if not try_batch():
                    break
                say(f"{len(mined.tasks)} tasks so far, and {len(mined.dropped)} candidates dropped")
            if isinstance(candidate, Dropped):
                mined.dropped.append(candidate)
                continue
            num_siblings = sum(task.family == candidate.family for task in batch)
            if num_siblings and kept[candidate.family] + num_siblings == per_family and not try_batch():
                break
            if kept[candidate.family] < per_family:
                batch.append(candidate)
                if (len(batch) == _MAX_BATCH or len(mined.tasks) + len(batch) == limit) and not try_batch():
                    break
        try_batch()
        return mined
