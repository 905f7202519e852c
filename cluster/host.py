"""The actor that holds a pool's worker, and waiting on actors with a deadline."""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ray
from ray.exceptions import RayError, RayTaskError

from repairgym.cluster.errors import ClusterError
from repairgym.cluster.plan import Allocation

Ref: TypeAlias = Any
"""A Ray object ref."""
_PLACEMENT_SECONDS = 180
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Host:
    def start(self, threads: int, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """Not a constructor, so that an error reaches the driver as itself."""
        tune_process(threads)
        self._worker = factory(*arguments)

    def call(self, method: str, num_outputs: int | None, *arguments: Any) -> Any:
        """Returns the seconds taken first: from that alone the driver knows that the call succeeded.

        The result follows whole, or, given `num_outputs`, as that many objects.
        """
        began = time.perf_counter()
        result = getattr(self._worker, method)(*arguments)
        seconds = time.perf_counter() - began
        return seconds if num_outputs == 0 else (seconds, *([result] if num_outputs is None else result))

    def close(self) -> None:
        if close := getattr(getattr(self, "_worker", None), "close", None):
            close()


def tune_process(threads: int) -> None:
    """Ray would give every actor one thread. And glibc would hand each freed tensor back, to fault it in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def await_placement(actors: Sequence[Any], share: Allocation) -> None:
    """The plan cannot rule out that other jobs, or our own other roles, leave no node with enough room."""
    purpose = f"a node with {share.cpus:g} CPUs and {share.gpus:g} GPUs free for the {share.role}"
    await_all([actor.__ray_ready__.remote() for actor in actors], _PLACEMENT_SECONDS, purpose)


def await_all(refs: Sequence[Ref], seconds: float, purpose: str) -> list[Any]:
    """The results. The first failure is raised at once, as the actor raised it."""
    deadline, pending = time.monotonic() + seconds, list(refs)
    try:
        while pending:
            ready, pending = ray.wait(pending, timeout=max(deadline - time.monotonic(), 0), fetch_local=False)
            if not ready:
                raise ClusterError(f"waited {seconds:g} s for {purpose}")
            ray.get(ready)
        return list(ray.get(list(refs)))
    except RayTaskError as error:
        error.cause.add_note(str(error))
        raise error.cause from None
    except RayError as error:
        raise ClusterError(f"an actor died while we waited for {purpose}: {error}") from None
