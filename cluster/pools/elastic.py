"""Resizes a pool to fit its queue, within bounds that a user can change while it runs."""

import math
import threading
import time
import uuid
from collections import deque
from dataclasses import dataclass

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repairgym.cluster.errors import ActorLost, ClusterError
from repairgym.cluster.pools.calls import await_all
from repairgym.cluster.pools.pool import Load, Pool

GROW_SECONDS = 3
"""A queue that is gone sooner than this is not worth a new worker."""
_TICK_SECONDS = 0.5
_SUFFIX = "/scaler"


@dataclass(frozen=True)
class Bounds:
    """The fewest and the most workers that a pool may have."""

    least: int
    most: int


class Sizer:
    """Chooses a pool's size. It grows to a need that lasts `GROW_SECONDS`, and shrinks to the peak of recent need."""

    def __init__(self, max_concurrency: int, idle_seconds: float) -> None:
        self._max_concurrency, self._idle_seconds = max_concurrency, idle_seconds
        self._needs: deque[tuple[float, int]] = deque()

    def size(self, now: float, load: Load, bounds: Bounds) -> int:
        self._needs.append((now, math.ceil((load.queued + load.running) / self._max_concurrency)))
        while len(self._needs) > 1 and self._needs[1][0] <= now - max(self._idle_seconds, GROW_SECONDS):
            self._needs.popleft()
        size, seen = load.ready + load.starting, now - self._needs[0][0]
        if seen >= GROW_SECONDS:
            size = max(size, min(need for at, need in self._needs if at >= now - GROW_SECONDS))
        if seen >= self._idle_seconds:
            size = min(size, max(need for _, need in self._needs))
        return min(max(size, bounds.least), bounds.most)


class ScalerActor:
    """A named actor through which `repairgym scale` reaches a pool, since nobody can call the pool's driver."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds, self._load = bounds, Load(0, 0, 0, 0, 0)

    def exchange(self, load: Load) -> Bounds:
        self._load = load
        return self._bounds

    def rebound(self, bounds: Bounds) -> Load:
        self._bounds = bounds
        return self._load


class Scaler:
    """Resizes a pool from a background thread. It outlives its pools, so a requested size survives a restart."""

    def __init__(self, run: str, bounds: Bounds, idle_seconds: float) -> None:
        self._run, self._bounds, self._idle_seconds = run, bounds, idle_seconds
        self._pool: Pool | None = None
        self._actor = self._start_actor()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def follow(self, pool: Pool) -> None:
        self._sizer, self._pool = Sizer(pool.max_concurrency, self._idle_seconds), pool

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)
        ray.kill(self._actor)

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if (pool := self._pool) is not None:
                try:
                    [self._bounds] = await_all([self._actor.exchange.remote(pool.load())], 60, "the scaler")
                except ActorLost:
                    ray.kill(self._actor)
                    self._actor = self._start_actor()
                pool.resize(self._sizer.size(time.monotonic(), pool.load(), self._bounds))

    def _start_actor(self) -> "ray.actor.ActorHandle":
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        name = {"name": f"{self._run}{_SUFFIX}", "namespace": uuid.uuid4().hex}
        return ray.remote(ScalerActor).options(**name, num_cpus=0, scheduling_strategy=here).remote(self._bounds)


def find_scalers() -> list[tuple[str, "ray.actor.ActorHandle"]]:
    """Finds the scaler of every run on the cluster, each with its run's name."""
    named = [each for each in ray.util.list_named_actors(all_namespaces=True) if each["name"].endswith(_SUFFIX)]
    return [(each["name"].removesuffix(_SUFFIX), ray.get_actor(**each)) for each in named]


def rebound(scaler: "ray.actor.ActorHandle", bounds: Bounds, seconds: float) -> Load:
    """Sets a pool's bounds, and waits up to `seconds` for it to come within them."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            load: Load = await_all([scaler.rebound.remote(bounds)], 60, "the scaler")[0]
        except ActorLost:
            raise ClusterError("the run ended before its pool was resized") from None
        has_settled = bounds.least <= load.ready and load.ready + load.starting + load.draining <= bounds.most
        if has_settled or time.monotonic() > deadline:
            return load
        time.sleep(_TICK_SECONDS)
