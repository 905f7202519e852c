"""A patched task, ready to run in a slot."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from repairgym.sandbox.command import BuildError, Command, Outcome
from repairgym.sandbox.container import Environment
from repairgym.sandbox.slot import Slot
from repairgym.tasks.task import Limits, Task
from repairgym.tasks.verdict import TestResult

BUILD_LIMITS = Limits(cpu_seconds=120, memory_mb=4096, disk_mb=1024)


@dataclass(frozen=True)
class Candidate:
    task: Task
    files: Mapping[str, str | None]
    """What to write into the workspace: the task's files after the patch, and its tests. None deletes one."""
    tree: Mapping[str, str]
    """The repository that they are written over, if there is one."""
    slot: Slot
    environment: Environment
    coverage: bool = False
    keep_output: bool = False

    @property
    def wants_coverage(self) -> bool:
        return self.coverage or self.slot.config.coverage

    def run(self, command: Command) -> Outcome:
        """Runs in a clean copy of the candidate's files, under the task's limits."""
        env = {"REPAIRGYM_COVERAGE": "1"} if self.wants_coverage else {}
        return self._run(replace(command, env={**env, **command.env}, limits=self.task.limits))

    def build(self, command: Command) -> Mapping[str, bytes]:
        """Runs a compiler, and returns the files that the command collects."""
        outcome = self._run(replace(command, limits=BUILD_LIMITS))
        if outcome.limit is not None:
            raise BuildError(f"the compiler passed a limit: {outcome.limit}")
        if outcome.exit_code != 0:
            raise BuildError(outcome.stderr)
        return outcome.collected

    def unpatched(self) -> "Candidate":
        return replace(self, files={})

    def read(self, path: str) -> str | None:
        return self.files[path] if path in self.files else self.tree.get(path)

    def paths(self, suffixes: tuple[str, ...]) -> list[str]:
        everything = dict.fromkeys([*self.tree, *self.files])
        return [path for path in everything if path.endswith(suffixes) and self.files.get(path, "") is not None]

    def should_stop(self, results: list[TestResult]) -> bool:
        allowed = self.slot.config.max_timeouts
        return allowed is not None and sum(result.status == "timeout" for result in results) >= allowed

    def _run(self, command: Command) -> Outcome:
        files, has_tree = {**self.files, **command.files}, self.task.repository is not None
        return self.slot.run(replace(command, files=files, pristine=has_tree), self.environment)
