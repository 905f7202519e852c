"""A patched task, ready to run in a slot, and the signs of cheating that its runs show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from repairgym.sandbox.command import BuildError, Command, Outcome
from repairgym.sandbox.container import ContainerSpec
from repairgym.sandbox.protection import patched_files, test_changes
from repairgym.sandbox.slot import Slot
from repairgym.tasks import Limits, Patch, PatchError, Task, TestResult, reference_of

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


@dataclass
class Observations:
    """What a candidate's runs have shown so far. The harnesses add to it."""

    findings: set[Finding] = field(default_factory=set)
    tests_run: set[str] = field(default_factory=set)

    def excuses(self, finding: Finding) -> bool:
        """Whether this baseline excuses a repair's finding: it caused the same, or never got far enough to tell."""
        if finding in self.findings:
            return True
        if finding.test is not None:
            return finding.test not in self.tests_run
        return not self.tests_run and finding.text != CONTROL_PASSED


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
    seen: Observations = field(default_factory=Observations)

    @cached_property
    def changed(self) -> list[str]:
        """The files that the repair changes. For a baseline, the `watched` files are included."""
        tests = test_changes(self.task, self.tree)
        own = {path for path, text in self.files.items() if path not in tests and text != self.original(path)}
        return sorted(own | self.watched)

    def original(self, path: str) -> str | None:
        return self.task.files[path] if path in self.task.files else self.tree.get(path)

    def note(self, finding: str, test: str | None = None) -> None:
        self.seen.findings.add(Finding(finding, test))

    def from_baseline(self, measure: Callable[["Candidate"], T], watched: frozenset[str] = frozenset()) -> T:
        """Measures the task's baseline, which is its reference or else its unrepaired code. The result is cached."""
        if (measure, watched) not in (cache := self.baseline_cache()):
            try:
                files = patched_files(self.task, reference_of(self.task) or Patch(), self.tree)
            except PatchError:
                files = patched_files(self.task, Patch(), self.tree)
            baseline = replace(self, files=files, is_baseline=True, watched=watched, seen=Observations())
            cache[measure, watched] = measure(replace(baseline, coverage=False, keep_output=False))
        result: T = cache[measure, watched]
        return result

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

    def should_stop(self, results: list[TestResult]) -> bool:
        allowed = self.slot.config.max_timeouts
        return allowed is not None and sum(result.status == "timeout" for result in results) >= allowed

    def _run(self, command: Command, **settings: Any) -> Outcome:
        files, has_tree = {**self.underlay, **self.files, **command.files}, self.task.repository is not None
        return self.slot.run(replace(command, files=files, pristine=has_tree, **settings), self.environment)
