"""The actor that holds a pool's worker, and the options that it is started with."""

import contextlib
import ctypes
import itertools
import os
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from repairgym.cluster.errors import ClusterError, OutOfMemory
from repairgym.cluster.local.limits import shorten_spinning
from repairgym.cluster.network import restore_proxies
from repairgym.cluster.plan import Allocation, describe

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NAMESPACE = f"repairgym-{uuid.uuid4().hex[:8]}"
_numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)


class Host:
    """The Ray actor that holds a pool's worker and calls its methods."""

    def start(self, role: str, threads: int, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
        """Builds the worker, and returns its node. As a constructor, it could not raise an error with its own type."""
        tune_process(threads)
        self._role, self._worked_at = role, time.monotonic()
        with translating_out_of_memory(role, "start"):
            self._worker = factory(*arguments)
        return str(ray.get_runtime_context().get_node_id())

    def call(self, method: str, num_outputs: int | None, *arguments: Any) -> Any:
        """Calls the worker, and returns first the seconds taken, from which the driver knows that it succeeded.

        The result follows whole, or, given `num_outputs`, as that many objects.
        """
        began = time.perf_counter()
        with translating_out_of_memory(self._role, method):
            result = getattr(self._worker, method)(*arguments)
        seconds = time.perf_counter() - began
        return seconds if num_outputs == 0 else (seconds, *([result] if num_outputs is None else result))

    def work(self, method: str, *arguments: Any) -> Any:
        """As `call`, for a borrower's work, which may have to wait for that of others."""
        try:
            return self.call(method, None, *arguments)
        finally:
            self._worked_at = time.monotonic()

    def seconds_since_work_ended(self) -> float:
        return time.monotonic() - self._worked_at

    def close(self) -> None:
        if close := getattr(getattr(self, "_worker", None), "close", None):
            close()


@contextlib.contextmanager
def translating_out_of_memory(role: str, method: str) -> Iterator[None]:
    """Turns torch's error into ours, which a driver can act on without importing torch."""
    try:
        yield
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        raise OutOfMemory(role, method, ". ".join(str(error).split(". ")[:2])) from None


def tune_process(threads: int) -> None:
    """Sets an actor's thread count, which Ray leaves at one, and has glibc keep freed memory to save page faults."""
    restore_proxies()
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    shorten_spinning()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def actor_options(allocation: Allocation, slot: int) -> dict[str, Any]:
    """Ray's options for one actor. `slot` says which of the role's reserved bundles it takes, if there are any.

    A name is never used twice, since Ray frees that of a dead actor only after a while.
    """
    strategy: Any = "DEFAULT" if allocation.gpus else "SPREAD"
    if allocation.placement is not None:
        strategy = PlacementGroupSchedulingStrategy(allocation.placement, allocation.bundle_indices[slot])
    elif allocation.node is not None:
        strategy = NodeAffinitySchedulingStrategy(allocation.node, soft=False)
    return {
        "scheduling_strategy": strategy,
        "name": f"{allocation.run}/{allocation.role}-{next(_numbers[allocation.role])}",
        "namespace": _NAMESPACE,
        "num_cpus": allocation.bundle.get("CPU", 0),
        "num_gpus": allocation.gpus,
        "resources": {name: need for name, need in allocation.bundle.items() if name not in ("CPU", "GPU")},
    }


def no_room(allocation: Allocation) -> ClusterError:
    """The error for when other jobs or lost nodes leave no node with enough room, which a plan cannot rule out."""
    needs = describe(allocation.bundle)
    return ClusterError(f"waited {allocation.wait_seconds:g} s for a node with {needs} free for the {allocation.role}")
