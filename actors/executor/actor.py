"""Executors as a pool of Ray actors."""

import secrets
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from repairgym.actors.executor.config import ExecutorConfig
from repairgym.actors.executor.worker import Executor
from repairgym.cluster import metrics
from repairgym.cluster.errors import WorkDropped, WorkLost
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call, Ref, fetch
from repairgym.cluster.pools.elastic import Bounds, Scaler
from repairgym.cluster.pools.locality import Resident
from repairgym.cluster.pools.pool import Pool
from repairgym.cluster.pools.worker import Worker
from repairgym.common import InputError
from repairgym.sandbox import LOOK_AHEAD, LocalGrader, Requirements, SandboxConfig, environment_key
from repairgym.sandbox.grading.judge import unrun
from repairgym.tasks import Submission, Task, Verdict

P = ParamSpec("P")
T = TypeVar("T")


def affinity(task: Task) -> Hashable | None:
    """The key by which a task goes, if it can, to an executor that already holds its environment."""
    if task.image is not None:
        return Resident(task.image)
    return environment_key(task) if task.has_environment else None


def scaler_for(config: ExecutorConfig, run: str) -> Scaler:
    return Scaler(run, Bounds(config.workers, config.max_workers or config.workers), config.idle_seconds)


class CountingExecutor(Executor):
    """An executor that reports its verdicts to Ray's metrics."""

    def __init__(self, config: SandboxConfig, requirements: Requirements | None, run: str) -> None:
        super().__init__(config, requirements)
        self._run = run

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        verdicts = super().grade(submissions)
        for status, count in Counter("void" if verdict.void_reason else verdict.status for verdict in verdicts).items():
            metrics.count("verdicts", count, run=self._run, status=status)
        return verdicts


class ExecutorPool(Pool):
    """The executors of a run or a service. It is also a `Sandbox`."""

    def __init__(self, config: ExecutorConfig, allocation: Allocation, needs: Requirements | None = None) -> None:
        slots = config.slots or allocation.threads
        self._capacities: dict[str, int | None] = {}
        super().__init__(
            allocation,
            CountingExecutor,
            (config.model_copy(update={"slots": slots}), needs, allocation.run),
            max_concurrency=slots + 1,  # One call waits in the actor, so that a slot is never idle.
            deadline=config.deadline_seconds,
            fatal=(InputError,),
        )

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        pending: deque[tuple[Submission, Future[Ref[list[Verdict]]]]] = deque()
        for submission in submissions:
            pending.append((submission, self._submit_one(submission)))
            if len(pending) >= LOOK_AHEAD:
                yield self._verdict(*pending.popleft())
        while pending:
            yield self._verdict(*pending.popleft())

    def inspect(
        self, function: Callable[Concatenate[LocalGrader, Task, P], T], task: Task, *arguments: P.args, **none: P.kwargs
    ) -> Callable[[], T]:
        details = (secrets.token_hex(8), function, task, arguments)
        started = self.submit(Call(Executor.start_inspection, *details), affinity(task))

        def wait() -> T:
            started.exception()
            call = Call(Executor.finish_inspection, *details)
            try:
                result, node, self._capacities[node] = fetch(self.submit(call, affinity(task)).result())
            except WorkLost:
                result, node, self._capacities[node] = fetch(self.submit(call, affinity(task)).result())
            return result  # type: ignore[no-any-return]

        return wait

    def capacity(self) -> int | None:
        return sum(filter(None, list(self._capacities.values()))) or None

    def _greet(self, worker: Worker) -> None:
        call = Call(Executor.describe_node, True)
        receipt, result = worker.submit(call)
        worker.wait(call, receipt, result)
        node, self._capacities[node], images = fetch(result)
        for image in images:
            self.locality.add(Resident(image), worker.node)

    def _submit_one(self, submission: Submission) -> Future[Ref[list[Verdict]]]:
        return self.submit(Call(Executor.grade, [submission]), affinity(submission.task))

    def _verdict(self, submission: Submission, future: Future[Ref[list[Verdict]]]) -> Verdict:
        try:
            with suppress(WorkLost):  # A result that was lost with its node is computed once more.
                return fetch(future.result())[0]
            return fetch(self._submit_one(submission).result())[0]
        except (WorkDropped, WorkLost) as error:
            return unrun(submission.task, "executor_error", str(error))
