"""Whether tasks are sound: the bug fails and the reference passes, twice over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from repairgym.tasks.diffs import reference_of
from repairgym.tasks.patch import Patch
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Grader, Submission, Verdict

NUM_RUNS = 2


@dataclass(frozen=True)
class Check:
    task: Task
    finding: Literal["sound", "flaky", "broken", "weak", "unchecked"]
    """`unchecked` is a failure of ours."""
    reason: str = ""


def check_tasks(tasks: Sequence[Task], grader: Grader) -> Iterator[Check]:
    """The grader must not cache. A task without a reference is judged on its bug alone."""
    trials = [[Patch(), *filter(None, [reference_of(task)])] for task in tasks]
    pairs = zip(tasks, trials, strict=True)
    verdicts = grader.grade(Submission(task, patch) for task, own in pairs for patch in own for _ in range(NUM_RUNS))
    for task, own in zip(tasks, trials, strict=True):
        runs = list(islice(verdicts, NUM_RUNS * len(own)))
        yield _judge(task, runs[:NUM_RUNS], runs[NUM_RUNS:])


def _judge(task: Task, buggy: list[Verdict], reference: list[Verdict]) -> Check:
    if ours := [verdict for verdict in buggy + reference if verdict.status == "executor_error"]:
        return Check(task, "unchecked", ours[0].message)
    for subject, runs in (("the bug", buggy), ("the reference", reference)):
        passes = [{test.name for test in verdict.tests if test.status == "passed"} for verdict in runs]
        if passes and (unsteady := set.union(*passes) - set.intersection(*passes)):
            return Check(task, "flaky", f"with {subject}, test {min(unsteady)} passes only sometimes")
    if buggy[0].status == "passed":
        return Check(task, "broken", "the bug passes every test")
    if reference and reference[0].status != "passed":
        verdict = reference[0]
        detail = verdict.message or next(f"test {t.name}: {t.message}" for t in verdict.tests if t.status != "passed")
        return Check(task, "broken", f"the reference gets {verdict.status}: {detail}")
    return Check(task, "sound")
