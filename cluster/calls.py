"""Calls on their way through a pool, and which of them a free worker takes."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from repairgym.cluster.host import Ref

_AFFINITY_WINDOW = 64
P = ParamSpec("P")
Result = TypeVar("Result", covariant=True)
T = TypeVar("T")


class Call(Generic[Result]):
    """A call of a worker's method, such as `Call(Executor.grade, submissions)`, which a type checker can verify."""

    def __init__(self, method: Callable[Concatenate[Any, P], Result], *arguments: P.args, **none: P.kwargs) -> None:
        assert not none, "Ray resolves object refs by position"
        self.method, self.arguments = method.__name__, tuple[Any, ...](arguments)


def when_ready(future: Future[Ref[T]]) -> T:
    """Passes another call's result as an argument. The worker receives the value, and the driver never reads it."""
    return cast(T, future)


@dataclass(eq=False)
class Job:
    """A call in a pool's queue, with a future for each of its outputs."""

    call: Call[Any]
    num_outputs: int | None
    futures: list[Future[Ref[Any]]]
    affinity: Hashable | None = None
    """A free worker prefers jobs with an affinity that it has served."""
    attempts: int = 0

    def fail(self, error: BaseException) -> None:
        for future in self.futures:
            future.set_exception(error)


def choose(queue: deque[Job], served: Collection[Hashable], idle: Sequence[Collection[Hashable]]) -> Job | None:
    """Picks a free worker's next job: the oldest, except that jobs go to workers that have served their affinity.

    `served` holds this worker's affinities, and `idle` those of each worker that could take a job now.
    """
    window = list(itertools.islice(queue, _AFFINITY_WINDOW))
    if not window or window[0].affinity is None:
        return next(iter(window), None)
    own = (job for job in window if job.affinity in served)
    unclaimed = (job for job in window if not any(job.affinity in other for other in idle))
    return next(itertools.chain(own, unclaimed), None)
