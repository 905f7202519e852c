"""Finds the tests outside a task's lists that a repair breaks.

A task does not name them, since a suite can be far larger than its bug. They are those that pass with the reference.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from repairgym.tasks.patches.diffs import reference_of
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.projects.runners import MAX_COMMAND_MODULES, command_variables
from repairgym.tasks.task import CommandTests, PytestTests, SuiteTests, Task
from repairgym.tasks.verdict import Detail, Submission, TestResult, Verdict

_NUM_CONFIRMATIONS = 4
"""A test that fails at random then costs a correct repair at most 1 time in 500."""
_NUM_SUSPECTS = 3


@dataclass(frozen=True)
class Batch:
    """Test modules that run together, and those of their tests that passed with the reference."""

    modules: tuple[str, ...]
    passing: tuple[str, ...]

    def only(self, names: Container[str]) -> "Batch":
        """The part of a batch of pytest's that holds these tests."""
        passing = tuple(name for name in self.passing if name in names)
        modules = set(map(module_of, passing))
        return Batch(tuple(path for path in self.modules if path in modules), passing)


def module_of(test: str) -> str:
    return test.partition("::")[0]


def function_of(test: str) -> str:
    return test.partition("[")[0]


def listed_only(task: Task) -> Task:
    """The task, judged without the rest of its suite."""
    if not task.needs_whole_suite:
        return task
    return task.model_copy(update={"tests": task.tests.model_copy(update={"whole_suite": False})})


def earns_credit(task: Task, verdict: Verdict) -> bool:
    """Whether some of the bug's tests pass, and no other listed test fails."""
    assert isinstance(task.tests, SuiteTests)
    failing = {test.name for test in verdict.tests if test.status != "passed"}
    return verdict.status == "passed" or set() < failing < set(task.tests.fail_to_pass)


@dataclass(frozen=True)
class WholeSuite:
    """All the tests of a task's repository."""

    task: Task
    modules: Mapping[str, str]
    """The text of each test module."""
    judge: Callable[[Submission], Verdict]
    control_runs: dict[bytes, frozenset[str]] = field(default_factory=dict)
    """The tests that did not pass in each run with the reference or the bug. All repairs share these runs."""

    def measure(self) -> list[Batch]:
        """Runs every module with the reference."""
        paths = list(self.modules)
        starts = range(0, len(paths), MAX_COMMAND_MODULES)
        return [batch for start in starts for batch in self._batches(paths[start : start + MAX_COMMAND_MODULES])]

    def check(
        self,
        patch: Patch,
        verdict: Verdict,
        batches: Sequence[Batch],
        narrow: Callable[[Batch], Batch] = lambda batch: batch,
        detail: Detail = "tests",
    ) -> Verdict:
        """The verdict on the listed tests, or a failure if the repair breaks others.

        A partial repair leaves some of the bug, so it answers only for the tests that pass with the bug too. `narrow`
        gives the part of a batch that the repair can affect.
        """
        controls = [self.reference] if verdict.status == "passed" else [Patch(), self.reference]
        may_stop = detail != "tests" and verdict.status == "passed" and isinstance(self._tests, PytestTests)
        for batch in filter(self._has_unlisted, batches):
            part = narrow(batch)
            if not self._has_unlisted(part):
                continue
            broken = self._first_broken(patch, part) if may_stop else None
            if broken is None:
                broken = self._broken(patch, batch, part, controls)
            if broken:
                note = f"it breaks tests that pass with the reference, such as {broken[0].name}"
                message = "\n".join(filter(None, [verdict.message, note]))
                return replace(verdict, status="failed", tests=(*verdict.tests, *broken), message=message)
        return verdict

    def submission(self, patch: Patch, modules: Sequence[str], names: Sequence[str]) -> Submission:
        """A run of the named tests of these modules, or of all. As the task's own files, the modules cannot be edited.

        It stops at a timeout, since a repair may hang in thousands of tests.
        """
        files = {path: self.modules[path] for path in modules} | self._tests.files
        fields = {"files": files, "fail_to_pass": tuple(names), "pass_to_pass": (), "held_back": ()}
        if isinstance(self._tests, CommandTests):
            fields["env"] = self._tests.env | command_variables(modules)
        task = self.task.model_copy(update={"tests": self._tests.model_copy(update=fields | {"whole_suite": False})})
        return Submission(task, patch, max_timeouts=1)

    @property
    def _tests(self) -> SuiteTests:
        assert isinstance(self.task.tests, SuiteTests)
        return self.task.tests

    @property
    def reference(self) -> Patch:
        return reference_of(self.task) or Patch()

    def _batches(self, modules: Sequence[str]) -> Iterator[Batch]:
        """One module that cannot be loaded may end a whole run, so a run in which nothing passes is halved."""
        if passing := self._passing(self.reference, modules):
            yield Batch(tuple(modules), passing)
            if isinstance(self._tests, PytestTests):  # It loads only one of several modules that have the same name.
                heard = set(map(module_of, passing))
                silent = [path for path in modules if path not in heard]
                if 0 < len(silent) < len(modules) and (more := self._passing(self.reference, silent)):
                    yield Batch(tuple(silent), more)
        elif half := len(modules) // 2:
            yield from self._batches(modules[:half])
            yield from self._batches(modules[half:])

    def _has_unlisted(self, batch: Batch) -> bool:
        return not set(self._tests.listed).issuperset(batch.passing)

    def _first_broken(self, patch: Patch, batch: Batch) -> list[TestResult] | None:
        """Stops at the first failure. Returns None if that settles nothing, as when the test is flaky."""
        submission = replace(self.submission(patch, batch.modules, batch.passing), detail="status")
        verdict = self.judge(submission).or_raise(self.task)
        if verdict.status == "passed":
            return []
        failed = [test for test in verdict.tests if test.status not in ("passed", "not_run")]
        suspects = [test for test in failed if test.name not in self._tests.listed][:1]
        if self._renamed(patch, batch, suspects):
            return None
        return self._confirmed(suspects, patch, [self.reference], batch.only([test.name for test in suspects])) or None

    def _broken(self, patch: Patch, batch: Batch, part: Batch, controls: Sequence[Patch]) -> list[TestResult]:
        """Runs a part of the batch, and all of it if a test turns out to need others that are not in the part."""
        listed = set(self._tests.listed)
        for results in self._rounds(patch, part.modules, part.passing):
            failed = [test for test in _failures(results) if test.name not in listed]
            renamed = self._renamed(patch, batch, failed)
            failed = [test for test in failed if function_of(test.name) not in renamed]
            if failed and len(controls) > 1 and isinstance(self._tests, PytestTests):
                excused = self._failing_by_bug(part.only({test.name for test in failed}))
                failed = [test for test in failed if test.name not in excused]
            trials = [(failed, Batch(part.modules, tuple(test.name for test in results)))]
            if isinstance(self._tests, PytestTests):
                # A few tests alone are quick. Only one that depends on those before it needs them all again.
                few = failed[:_NUM_SUSPECTS]
                trials.insert(0, (few, part.only([test.name for test in few])))
            for suspects, tried in trials:
                if broken := self._confirmed(suspects, patch, controls, tried):
                    return broken
            if failed and part != batch and self._control_failures(self.reference, part, 0):
                return self._broken(patch, batch, batch, controls)
        return []

    def _failing_by_bug(self, batch: Batch) -> frozenset[str]:
        """The tests that the bug fails when they run alone. Those that the reference fails too need other tests."""
        with_bug = self._control_failures(Patch(), batch, 0)
        return with_bug and with_bug - self._control_failures(self.reference, batch, 0)

    def _renamed(self, patch: Patch, batch: Batch, failed: Sequence[TestResult]) -> set[str]:
        """The parametrised tests that fail only because their cases' names come from the code, and have changed.

        Under the new names, none of the cases fails, and no fewer pass.
        """
        functions = {function_of(test.name) for test in failed if test.may_be_renamed}
        functions -= {function_of(test.name) for test in failed if test.frames}  # It has run under its old name.
        if not functions:
            return set()
        modules = [path for path in batch.modules if any(name.startswith(f"{path}::") for name in functions)]
        results = self._run(patch, modules or batch.modules, ())
        lost = Counter(map(function_of, batch.passing)) - Counter(
            function_of(test.name) for test in results if test.status == "passed"
        )
        failing = {function_of(test.name) for test in results if test.status != "passed" and not test.was_skipped}
        reported = {test.name for test in results}
        absent = {function_of(test.name) for test in failed if test.name not in reported}
        return (absent & functions) - lost.keys() - failing

    def _confirmed(
        self, failed: list[TestResult], patch: Patch, controls: Sequence[Patch], batch: Batch
    ) -> list[TestResult]:
        """Those of the tests that fail every time with the repair, and never with a control."""
        for number in range(_NUM_CONFIRMATIONS):
            for control in controls:
                if failed:
                    unsound = self._control_failures(control, batch, number)
                    failed = [test for test in failed if test.name not in unsound]
            if failed:
                again = {test.name for test in _failures(self._run(patch, batch.modules, batch.passing))}
                failed = [test for test in failed if test.name in again]
        return failed

    def _control_failures(self, control: Patch, batch: Batch, number: int) -> frozenset[str]:
        """The batch's tests that do not pass in the run of this number with the reference, or with the bug."""
        bug = None if control == self.reference else self.task.files
        key = hashlib.sha256(ascii([bug, batch, number]).encode()).digest()
        if key not in self.control_runs:
            passing = self._passing(control, batch.modules, batch.passing)
            self.control_runs[key] = frozenset(batch.passing).difference(passing)
        return self.control_runs[key]

    def _passing(self, patch: Patch, modules: Sequence[str], names: Sequence[str] = ()) -> tuple[str, ...]:
        results = chain.from_iterable(self._rounds(patch, modules, names))
        return tuple(test.name for test in results if test.status == "passed")

    def _rounds(self, patch: Patch, modules: Sequence[str], names: Sequence[str]) -> Iterator[Sequence[TestResult]]:
        """Yields the results of a run, and then of one more for the tests that each timeout leaves."""
        while True:
            results = self._run(patch, modules, names)
            yield results
            names = [test.name for test in results if test.status == "not_run"]
            if not (names and any(test.status == "timeout" for test in results)):
                return

    def _run(self, patch: Patch, modules: Sequence[str], names: Sequence[str]) -> tuple[TestResult, ...]:
        return self.judge(self.submission(patch, modules, names)).or_raise(self.task).tests


def _failures(results: Sequence[TestResult]) -> list[TestResult]:
    """A test that another's timeout kept from running has not failed. One that a failed build did has."""
    has_timeout = any(test.status == "timeout" for test in results)
    return [test for test in results if test.status != "passed" and not (has_timeout and test.status == "not_run")]
