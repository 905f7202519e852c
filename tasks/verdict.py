"""What running the tests showed, and the protocol of anything that can run them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from repairgym.common import InfrastructureError
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import Task

TestStatus = Literal["passed", "failed", "timeout", "out_of_memory", "output_limit", "not_run"]
Status = TestStatus | Literal["patch_error", "build_error", "executor_error"]
Detail = Literal["tests", "credit", "status"]
"""How much of a verdict is read: every test's result, only what partial credit needs, or only whether it passed."""
SKIPPED = "it was skipped"


def without_addresses(message: str) -> str:
    """A failure's message without the memory addresses, which differ from run to run."""
    return re.sub(r"0x[0-9A-Fa-f.]{5,}|(?<=\.\.\.)[x0-9A-Fa-f]+(?=>)", "", message)


@dataclass(frozen=True)
class Frame:
    """One entry of a traceback."""

    path: str
    line: int
    function: str


@dataclass(frozen=True)
class TestResult:
    """The outcome of one test."""

    name: str
    status: TestStatus
    seconds: float = 0.0
    message: str = ""
    frames: tuple[Frame, ...] = ()
    """The traceback, outermost call first."""
    covered: dict[str, list[int]] | None = None
    """The lines that ran, by path, where coverage was asked for."""
    output: str | None = None
    """What a `stdio` program printed, where that was asked for and it ended well."""
    parts: tuple["TestResult", ...] = ()
    """The tests that pytest ran for a command with no report, where coverage was asked for."""

    @property
    def may_be_renamed(self) -> bool:
        """Whether it is a case of a parametrised test, and fails as it would if the run had no case of its name."""
        return self.name.endswith("]") and self.status == "failed" and not self.frames

    @property
    def was_skipped(self) -> bool:
        return self.message == SKIPPED

    @property
    def lines(self) -> dict[str, set[int]]:
        """What is `covered`, under plain paths. A module may have been imported through `tests/../src`."""
        lines: dict[str, set[int]] = defaultdict(set)
        for path, numbers in (self.covered or {}).items():
            lines[posixpath.normpath(path)].update(numbers)
        return dict(lines)


@dataclass(frozen=True)
class Verdict:
    """The outcome of running all of a task's tests on one repair."""

    status: Status
    tests: tuple[TestResult, ...]
    message: str = ""
    void_reason: str | None = None
    """What showed that the repair took a shortcut. Every test then counts as failed."""
    is_input_error: bool = False
    """Whether an `executor_error` is the fault of the task itself, so that another try would end in the same way."""

    @classmethod
    def of(cls, tests: Iterable[TestResult]) -> "Verdict":
        """Combines tests' results. The status is that of the first test that ran and did not pass."""
        results = tuple(tests)
        unpassed = [test for test in results if test.status != "passed"]
        if results and not unpassed:
            return cls("passed", results)
        return cls(next((test.status for test in unpassed if test.status != "not_run"), "failed"), results)

    def or_raise(self, task: Task) -> "Verdict":
        """Raises where the sandbox failed, so that our failure is never counted against a repair."""
        if self.status == "executor_error":
            raise InfrastructureError(f"the tests of {task.id} could not be run: {self.message}")
        return self

    @property
    def passed(self) -> int:
        return sum(test.status == "passed" for test in self.tests)

    @property
    def total(self) -> int:
        return len(self.tests)

    @property
    def share_passed(self) -> float:
        return self.passed / max(self.total, 1)


@dataclass(frozen=True)
class Submission:
    """A repair to grade, with options for what to record."""

    task: Task
    patch: Patch
    coverage: bool = False
    """Asks for the lines that each test ran, whatever the sandbox's own setting."""
    keep_output: bool = False
    max_tests: int | None = None
    """The most tests that a pytest task may collect. More is an input error."""
    max_timeouts: int | None = None
    """After this many tests time out the rest are not run, whatever the sandbox's own setting."""
    detail: Detail = "tests"
    """With less than `tests`, a run may end early and leave tests `not_run`. With `status` it may end at the first
    failure, and with `credit` once all of the bug's tests have failed."""


class Grader(Protocol):
    """Anything that runs tests on repairs, on this machine or on a cluster."""

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        """One verdict for each submission, in order. A failure of ours is the status `executor_error`."""
