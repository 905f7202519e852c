"""Executors as a pool of Ray actors."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future

import ray

from repairgym.actors.executor.worker import Executor
from repairgym.cluster.errors import WorkDropped
from repairgym.cluster.host import Ref
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pool import Call, Pool
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.grader import LOOK_AHEAD
from repairgym.sandbox.judge import unrun
from repairgym.sandbox.requirements import Requirements
from repairgym.tasks.errors import InputError
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Submission, Verdict

DEADLINE_SECONDS = 6 * 3600
"""A backstop: each test has its own limits, and a call may first have to prepare an environment."""


def affinity(task: Task) -> Hashable | None:
    """Work goes by preference to an executor that already holds its environment."""
    return (task.image, task.repository) if task.image or task.repository else None


class ExecutorPool(Pool):
    """It is also a `Grader`."""

    def __init__(self, config: SandboxConfig, allocation: Allocation, requirements: Requirements | None = None) -> None:
        slots = config.slots or allocation.threads
        super().__init__(
            allocation,
            Executor,
            (config.model_copy(update={"slots": slots}), requirements),
            lanes=slots + 1,  # One call waits in the actor, so that a slot is never idle.
            deadline=DEADLINE_SECONDS,
            fatal=(InputError,),
        )

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        pending: deque[tuple[Task, Future[Ref]]] = deque()
        for submission in submissions:
            pending.append((submission.task, self.submit(Call("grade", ([submission],), affinity(submission.task)))))
            if len(pending) >= LOOK_AHEAD:
                yield _verdict(*pending.popleft())
        while pending:
            yield _verdict(*pending.popleft())


def _verdict(task: Task, future: Future[Ref]) -> Verdict:
    try:
        verdicts: list[Verdict] = ray.get(future.result())
    except WorkDropped as error:
        return unrun(task, "executor_error", str(error))
    return verdicts[0]
