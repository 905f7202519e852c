"""Grades repairs and stores the results."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Literal

from repairgym.common import FORMAT_VERSION, InputError, write_rows
from repairgym.jobs.console import progress, tracked
from repairgym.jobs.store import Row, verdict_row
from repairgym.tasks import Detail, Grader, Patch, Submission, Task, Verdict, read_predictions, reference_of

Repairs = Path | Literal["reference", "buggy"]
"""A file of predictions, or the version of each task's own code to grade."""


@dataclass(frozen=True)
class GradingPlan:
    """The submissions to grade, which may be read lazily, and their number."""

    submissions: Iterable[Submission]
    count: int
    tasks: list[Task]
    """The tasks that have a submission."""


def plan_grading(tasks: list[Task], repairs: Repairs, detail: Detail = "tests") -> GradingPlan:
    """Prepares the submissions. Every record is checked now, so that a bad one is not found hours into the run."""
    if not isinstance(repairs, Path):
        patches = {task.id: Patch() if repairs == "buggy" else reference_of(task) for task in tasks}
        lacking = [task_id for task_id, patch in patches.items() if patch is None]
        if lacking:
            raise InputError(f"{len(lacking)} tasks have no reference, such as {lacking[0]}")
        own = [Submission(task, patches[task.id] or Patch(), detail=detail) for task in tasks]
        return GradingPlan(own, len(tasks), tasks)
    by_id = {task.id: task for task in tasks}
    held = None if repairs.is_file() else list(read_predictions(repairs, by_id))  # A pipe can be read only once.
    counts = Counter(prediction.task_id for prediction in held or read_predictions(repairs, by_id))
    if not counts:
        raise InputError(f"there are no predictions in {repairs}")
    predictions = held or read_predictions(repairs, by_id)
    submissions = (
        Submission(by_id[each.task_id], each.to_patch(by_id[each.task_id]), detail=detail) for each in predictions
    )
    return GradingPlan(submissions, counts.total(), [by_id[task_id] for task_id in counts])


def grade_to_file(plan: GradingPlan, grader: Grader, out: Path) -> Counter[str]:
    """Grades into a file and counts each status. It streams, so memory does not grow with the plan."""
    statuses: Counter[str] = Counter()

    def counted() -> Iterator[Row]:
        for row in graded_rows(plan.submissions, plan.count, grader):
            statuses[row["status"]] += 1
            yield row

    write_rows(out, counted())
    return statuses


def graded_rows(submissions: Iterable[Submission], count: int, grader: Grader) -> Iterator[Row]:
    (ahead, graded), num_passed = tee(submissions), 0
    with progress("grading", count) as advance:
        for verdict, submission in zip(grader.grade(ahead), graded, strict=True):
            num_passed += verdict.status == "passed"
            advance(f"{num_passed} passed")
            yield {"version": FORMAT_VERSION, "task_id": submission.task.id, **verdict_row(verdict)}


def grade_all(submissions: Sequence[Submission], grader: Grader, title: str) -> list[Verdict]:
    """Grades with a progress bar. Raises InfrastructureError if the sandbox failed on a submission."""
    verdicts = tracked(title, grader.grade(submissions), len(submissions))
    return [verdict.or_raise(each.task) for each, verdict in zip(submissions, verdicts, strict=True)]


def describe(statuses: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in statuses.most_common())


@dataclass(frozen=True)
class TrackedGrader:
    """A grader that shows the progress of each call."""

    grader: Grader
    title: str

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        listed = list(submissions)
        return tracked(self.title, self.grader.grade(listed), len(listed))
