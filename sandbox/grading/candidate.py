"""A patched task, ready to run in a slot, and the signs of cheating that its runs show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from repairgym.sandbox.containers.command import BuildError, Command, Outcome
from repairgym.sandbox.containers.container import ContainerSpec
from repairgym.sandbox.containers.slot import Slot
from repairgym.sandbox.grading.protection import patched_files, test_changes
from repairgym.sandbox.guest.plugins.node_ids import aliases
from repairgym.tasks import Changes, Limits, Patch, PatchError, Task, TestResult, reference_of

BUILD_LIMITS = Limits(cpu_seconds=120, memory_mb=4096, disk_mb=1024)
T = TypeVar("T")
CONTROL_PASSED = "a control test that must fail passed"
UNCHECKED = "it ends the process before that can be checked"


@dataclass(frozen=True)
class Finding:
    """One sign that a repair cheats."""

    text: str
    """A clause about the repair, such as "it replaces builtins.exec"."""
    test: str | None = None
    """The test that it concerns, if it concerns one."""
    doubtful_in: str | None = None
    """If set, the tests may be its cause, so it counts only if the baseline passes this test (or, if empty, all)."""


@dataclass
class Observations:
    """What a candidate's runs have shown so far. The harnesses add to it."""

    findings: set[Finding] = field(default_factory=set)
    tests_run: set[str] = field(default_factory=set)
    tests_passed: set[str] = field(default_factory=set)
    tests_reported: set[str] = field(default_factory=set)
    """The names in a command's report or log, which need not be pytest's."""
    ended_badly: bool = False
    """Whether a command exited with an error."""
    is_partial: bool = False
    """Whether a test module did not load, in a task that has no reference with which it might."""
    peeks: set[str] = field(default_factory=set)
    """The test modules whose source the repair's code has read."""
    python: tuple[int, ...] = ()
    """The major and minor version of the Python that ran pytest."""

    def excuses(self, finding: Finding) -> bool:
        """Whether this baseline excuses a repair's finding: it caused the same, or never got far enough to tell."""
        if any((own.text, own.test) == (finding.text, finding.test) for own in self.findings):
            return True
        if finding.doubtful_in is not None:
            needed = {finding.doubtful_in} if finding.doubtful_in else self.tests_run
            return not needed or not needed <= self.tests_passed
        if finding.test is not None:
            return finding.test not in self.tests_run
        return (self.is_partial or not self.tests_run) and finding.text != CONTROL_PASSED


@dataclass(frozen=True)
class CallLog:
    """Asks a pytest run to count each test's calls of the project's functions, and takes its reports."""

    order: Literal["usual", "reversed"]
    reports: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Candidate:
    """A task with one repair applied, and the slot in which its commands run."""

    task: Task
    files: Mapping[str, str | None]
    """What to write into the workspace: the task's files after the patch, and its tests. None deletes one."""
    tree: Mapping[str, str]
    """The repository that they are written over, if there is one."""
    slot: Slot
    environment: ContainerSpec
    coverage: bool = False
    keep_output: bool = False
    max_tests: int | None = None
    baseline_cache: Callable[[], dict[object, Any]] = dict
    """Returns the cached measurements of the task's baseline, which all of its repairs share."""
    underlay: Mapping[str, str | None] = field(default_factory=dict)
    """Changes that `tree` has and the container's own copy of the repository lacks."""
    is_baseline: bool = False
    watched: frozenset[str] = frozenset()
    """For a baseline, the files of the repair that it is compared with."""
    withheld: frozenset[str] = frozenset()
    """Test modules whose source is not to be on the disk."""
    max_timeouts: int | None = None
    fail_fast: bool = False
    """Whether the first test that fails ends the run. Only `pytest` and `stdio` tests may be given this."""
    may_fail: frozenset[str] = frozenset()
    """The listed tests whose failure does not end the run even so."""
    call_log: CallLog | None = None
    usual_findings: set[Finding] = field(default_factory=set)
    """What single tests are known to cause with the reference, such as an expected failure. Its runs add to this."""
    seen: Observations = field(default_factory=Observations)

    @cached_property
    def changed(self) -> list[str]:
        """The files that the repair changes. For a baseline, the `watched` files are included."""
        tests = test_changes(self.task, self.tree)
        own = {path for path, text in self.files.items() if path not in tests and text != self.original(path)}
        return sorted(own | self.watched)

    def original(self, path: str) -> str | None:
        return self.task.files[path] if path in self.task.files else self.tree.get(path)

    def note(self, finding: str, test: str | None = None, doubtful_in: str | None = None) -> None:
        self.seen.findings.add(Finding(finding, test, doubtful_in))

    def from_baseline(self, measure: Callable[["Candidate"], T], watched: frozenset[str] = frozenset()) -> T:
        """Measures the task's baseline, which is its reference or else its unrepaired code. The result is cached."""
        if (measure, watched) not in (cache := self.baseline_cache()):
            cache[measure, watched] = measure(self.baseline(watched))
        result: T = cache[measure, watched]
        return result

    def baseline(self, watched: frozenset[str] = frozenset()) -> "Candidate":
        """The baseline in this one's slot, with none of this one's options."""
        baseline = replace(self, files=self._baseline_files, is_baseline=True, watched=watched, seen=Observations())
        plain = replace(baseline, coverage=False, keep_output=False, withheld=frozenset())
        return replace(plain, fail_fast=False, call_log=None)

    @property
    def is_like_baseline(self) -> bool:
        """Whether it has the baseline's very files, so that nothing is learnt by comparing the two."""
        return self.is_baseline or self.files == self._baseline_files

    @cached_property
    def _baseline_files(self) -> Changes:
        try:
            return patched_files(self.task, reference_of(self.task) or Patch(), self.tree)
        except PatchError:
            return patched_files(self.task, Patch(), self.tree)

    @property
    def wants_coverage(self) -> bool:
        return self.coverage or self.slot.config.coverage

    def run(self, command: Command, **settings: Any) -> Outcome:
        """Runs in a clean copy of the candidate's files, under the task's limits. `settings` change the command.

        A run that timed out while waiting for a core on a busy machine is tried once more.
        """
        env = {"REPAIRGYM_COVERAGE": "1"} if self.wants_coverage else {}
        settings = {"env": {**env, **command.env}, "limits": self.task.limits, **settings}
        outcome = self._run(command, **settings)
        return self._run(command, **settings) if outcome.was_starved else outcome

    def build(self, command: Command) -> Mapping[str, bytes]:
        """Runs a compiler, and returns the files that the command collects."""
        outcome = self._run(command, limits=BUILD_LIMITS)
        if outcome.limit is not None:
            raise BuildError(f"the compiler passed a limit: {outcome.limit}")
        if outcome.exit_code != 0:
            raise BuildError(outcome.stderr)
        return outcome.collected

    def read(self, path: str) -> str | None:
        return self.files[path] if path in self.files else self.tree.get(path)

    def paths(self, suffixes: tuple[str, ...]) -> list[str]:
        everything = dict.fromkeys([*self.tree, *self.files])
        return [path for path in everything if path.endswith(suffixes) and self.files.get(path, "") is not None]

    def fails_fast_at(self, result: TestResult) -> bool:
        return self.fail_fast and result.status != "passed" and self.may_fail.isdisjoint(aliases(result.name))

    def should_stop(self, results: list[TestResult]) -> bool:
        if any(self.fails_fast_at(result) and not result.was_skipped for result in results):
            return True
        allowed = self.max_timeouts or self.slot.config.max_timeouts
        return allowed is not None and sum(result.status == "timeout" for result in results) >= allowed

    def _run(self, command: Command, **settings: Any) -> Outcome:
        files, has_tree = {**self.underlay, **self.files, **command.files}, self.task.repository is not None
        return self.slot.run(replace(command, files=files, pristine=has_tree, **settings), self.environment)
