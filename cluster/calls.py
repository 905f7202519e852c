"""Calls on their way through a pool, and which of them a free worker takes."""

import itertools
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from repairgym.cluster.host import Ref

_AFFINITY_WINDOW = 64


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Any, ...] = ()
    affinity: Hashable | None = None
    """A free worker prefers calls like those it has served."""


@dataclass(eq=False)
class Job:
    call: Call
    num_outputs: int | None
    futures: list[Future[Ref]]
    attempts: int = 0

    def fail(self, error: BaseException) -> None:
        for future in self.futures:
            future.set_exception(error)


def choose(queue: deque[Job], served: Collection[Hashable], idle: Sequence[Collection[Hashable]]) -> Job | None:
    """The oldest call, unless this worker is better placed for a later one, or an idle worker is for that one.

    Each worker is known by the affinities that it has served.
    """
    window = list(itertools.islice(queue, _AFFINITY_WINDOW))
    if not window or window[0].call.affinity is None:
        return next(iter(window), None)
    own = (job for job in window if job.call.affinity in served)
    unclaimed = (job for job in window if not any(job.call.affinity in other for other in idle))
    return next(itertools.chain(own, unclaimed), None)
