"""From a patched task to a verdict."""

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.command import BuildError
from repairgym.sandbox.kinds import asserts, stdio
from repairgym.sandbox.reports import printable
from repairgym.tasks.patch import PatchError
from repairgym.tasks.task import AssertTests, StdioTests, Task
from repairgym.tasks.verdict import Status, TestResult, Verdict


def judge(candidate: Candidate) -> Verdict:
    """Raises ContainerError where the failure is ours."""
    try:
        match tests := candidate.task.tests:
            case StdioTests():
                return Verdict.of(stdio.run(candidate, tests))
            case AssertTests():
                return Verdict.of(asserts.run(candidate, tests))
    except BuildError as error:
        return unrun(candidate.task, "build_error", str(error))
    except PatchError as error:
        return unrun(candidate.task, "patch_error", str(error))


def unrun(task: Task, status: Status, message: str) -> Verdict:
    """The verdict when no test could run. It still lists the tests that were expected."""
    tests = tuple(TestResult(str(number), "not_run") for number in range(len(task.tests.cases)))
    return Verdict(status, tests, printable(message))
