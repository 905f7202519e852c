"""Calls to actors: their arguments, their turn in a pool's queue, and waiting for their results."""

import itertools
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repairgym.cluster.errors import ActorLost, WorkLost

AFFINITY_WINDOW, _FETCH_SECONDS = 64, 600
P = ParamSpec("P")
Result = TypeVar("Result", covariant=True)
T = TypeVar("T")


class Ref(Generic[T]):
    """For annotations: a Ray object ref to a value of this type."""


class Shared(Generic[T]):
    """A large argument of many calls. It is put in the object store once, and each worker fetches it once."""

    def __init__(self, value: T) -> None:
        self._ref = ray.put(value)

    def __call__(self) -> T:
        return cast(T, _fetch_once(self._ref))


class Call(Generic[Result]):
    """A call of a worker's method, such as `Call(Executor.grade, submissions)`, which a type checker can verify."""

    def __init__(self, method: Callable[Concatenate[Any, P], Result], *arguments: P.args, **none: P.kwargs) -> None:
        assert not none, "Ray resolves object refs by position"
        self.method, self.arguments = method.__name__, tuple[Any, ...](arguments)


def when_ready(future: Future[Ref[T]]) -> T:
    """Passes another call's result as an argument. The worker receives the value, and the driver never reads it."""
    return cast(T, future)


@dataclass(frozen=True)
class Late:
    """An argument that the driver opens each time its call is sent to a worker, and closes when that attempt ends."""

    open: Callable[[], AbstractContextManager[Any]]


def at_dispatch(open_argument: Callable[[], AbstractContextManager[T]]) -> T:
    return cast(T, Late(open_argument))


@dataclass(eq=False)
class Job:
    """A call in a pool's queue, with a future for each of its outputs."""

    call: Call[Any]
    num_outputs: int | None
    futures: list[Future[Ref[Any]]]
    affinity: Hashable | None = None
    """A free worker prefers jobs with an affinity that it has served."""
    attempts: int = 0
    queued_at: float = 0.0

    def fail(self, error: BaseException) -> None:
        for future in self.futures:
            future.set_exception(error)


def choose(queue: Iterable[Job], served: Collection[Hashable], idle: Sequence[Collection[Hashable]]) -> Job | None:
    """Picks a free worker's next job: the oldest, except that jobs go to workers that have served their affinity.

    `served` holds this worker's affinities, and `idle` those of each worker that could take a job now.
    """
    window = list(itertools.islice(queue, AFFINITY_WINDOW))
    if not window or window[0].affinity is None:
        return next(iter(window), None)
    own = (job for job in window if job.affinity in served)
    unclaimed = (job for job in window if not any(job.affinity in other for other in idle))
    return next(itertools.chain(own, unclaimed), None)


def await_all(refs: Sequence[Ref[T]], seconds: float, purpose: str) -> list[T]:
    """Waits for the results, within a deadline. The first failure is raised at once, as the actor raised it."""
    deadline, pending, results = time.monotonic() + seconds, list(refs), {}
    try:
        while pending:
            ready, pending = ray.wait(pending, timeout=max(deadline - time.monotonic(), 0), fetch_local=False)
            if not ready:
                raise ActorLost(f"waited {seconds:g} s for {purpose}")
            results[ready[0]] = ray.get(ready[0])
        return [results[ref] for ref in refs]
    except RayTaskError as error:
        if isinstance(error.cause, ObjectLostError):
            raise WorkLost(f"the input of {purpose} was lost with its node") from None
        error.cause.add_note(str(error))
        raise error.cause from None
    except ObjectLostError:
        raise WorkLost(f"the result of {purpose} was lost with its node") from None
    except RayError as error:
        cause = next((line.strip() for line in reversed(str(error).splitlines()) if line.strip()), "")
        raise ActorLost(f"an actor died while we waited for {purpose}: {cause}") from None


def fetch(ref: Ref[T]) -> T:
    """What a finished call returned."""
    return await_all([ref], _FETCH_SECONDS, "a finished call")[0]


_fetch_once = lru_cache(maxsize=2)(fetch)


def ask_gpu_nodes(function: Callable[[], T], purpose: str) -> list[T]:
    """Runs the function once on each node that has GPUs. It takes none of them."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    ask = ray.remote(num_cpus=0)(function)
    refs = [ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote() for node in nodes]
    return await_all(refs, 180, purpose)
