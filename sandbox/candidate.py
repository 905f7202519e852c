"""A patched task, ready to run in a slot."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from repairgym.sandbox.command import Command, Outcome
from repairgym.sandbox.container import Environment
from repairgym.sandbox.slot import Slot
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import TestResult


@dataclass(frozen=True)
class Candidate:
    task: Task
    files: Mapping[str, str | None]
    """What to write into the workspace: the task's files after the patch. None deletes one."""
    slot: Slot
    environment: Environment

    def run(self, command: Command) -> Outcome:
        """Runs in a clean copy of the candidate's files, under the task's limits."""
        env = {"REPAIRGYM_COVERAGE": "1"} if self.slot.config.coverage else {}
        command = replace(
            command, files={**self.files, **command.files}, env={**env, **command.env}, limits=self.task.limits
        )
        return self.slot.run(command, self.environment)

    def should_stop(self, results: list[TestResult]) -> bool:
        allowed = self.slot.config.max_timeouts
        return allowed is not None and sum(result.status == "timeout" for result in results) >= allowed
