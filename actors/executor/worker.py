"""Gives groups their verdicts. It needs no Ray."""

from collections.abc import Sequence
from dataclasses import replace

from repairgym.actors.group import Group
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.grader import LocalGrader
from repairgym.sandbox.requirements import Requirements
from repairgym.tasks.errors import InfrastructureError
from repairgym.tasks.verdict import Submission, Verdict


class Executor:
    def __init__(self, config: SandboxConfig, requirements: Requirements | None = None) -> None:
        self._grader = LocalGrader(config)
        self._grader.check(requirements)

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        return list(self._grader.grade(submissions))

    def execute(self, group: Group) -> Group:
        """Raises where the sandbox failed, so that our failure is retried and never becomes a reward."""
        verdicts = self.grade([Submission(group.task, attempt.reply.patch) for attempt in group.attempts])
        for verdict in verdicts:
            if verdict.status == "executor_error":
                raise InfrastructureError(verdict.message)
        judged = (replace(attempt, verdict=v) for attempt, v in zip(group.attempts, verdicts, strict=True))
        return replace(group, attempts=tuple(judged))

    def close(self) -> None:
        self._grader.close()
