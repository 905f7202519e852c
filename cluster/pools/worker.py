"""One actor of a pool, as the pool sees it."""

import contextlib
import time
from collections import deque
from collections.abc import Hashable
from typing import Any, TypeVar, cast

import ray

from repairgym.cluster import metrics
from repairgym.cluster.errors import ActorLost
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call, Job, Ref, await_all, fetch
from repairgym.cluster.pools.host import Host, actor_options

START_SECONDS = 1800
PING_SECONDS = 60
"""An actor that takes longer than this to answer a ping has hung."""
T = TypeVar("T")


class Worker:
    """A handle on one actor, and that actor's state in the pool. Another actor may be sent a copy, to `ask` it."""

    def __init__(
        self, allocation: Allocation, slot: int, max_concurrency: int, deadline: float, direct_calls: int
    ) -> None:
        self._role, self.slot, self._max_concurrency, self._deadline = allocation.role, slot, max_concurrency, deadline
        concurrency = 1 if max_concurrency == 1 else max_concurrency + 2  # For a broadcast, and for pings and `close`.
        self._run = allocation.run
        kind = type(f"{allocation.role.title()}Actor", (Host,), {})
        actor: Any = ray.remote(concurrency_groups={"direct": direct_calls})(kind) if direct_calls else ray.remote(kind)
        self.actor = actor.options(**actor_options(allocation, slot), max_concurrency=concurrency).remote()
        self.is_placed = self.is_ready = self.is_leaving = False
        self.num_busy, self.node = 0, ""
        self.served: deque[Hashable] = deque(maxlen=16)

    def submit(self, call: Call[Any]) -> tuple[Ref[Any], Ref[Any]]:
        """Sends a call past the queue. The first ref only says that it succeeded, and the second is its result."""
        receipt, result = self.actor.call.options(num_returns=2).remote(call.method, None, *call.arguments)
        return receipt, result

    def ask(self, call: Call[T], is_work: bool) -> T:
        """Calls a borrowed worker. Work has threads of its own, so that a broadcast or a ping never waits behind it."""
        if is_work:
            method = self.actor.work.options(num_returns=2, concurrency_group="direct")
            receipt, result = method.remote(call.method, *call.arguments)
            metrics.time_call(self.wait(call, receipt, result, is_work=True), run=self._run, role=self._role)
        else:
            receipt, result = self.submit(call)
            self.wait(call, receipt, result)
        return fetch(cast(Ref[T], result))

    def wait(self, call: Call[Any], receipt: Ref[Any], *outputs: Ref[Any], is_work: bool = False) -> float:
        """Waits for a call, and returns its seconds. A worker with a spare thread must answer pings meanwhile.

        Any amount of work may be ahead of a call that `is_work`, so its deadline starts again whenever some ends.
        """
        began, remaining, purpose = time.monotonic(), self._deadline, f"the {self._role}'s {call.method}"
        while not ray.wait([receipt], timeout=min(PING_SECONDS / 4, remaining), fetch_local=False)[0]:
            if is_work:
                seconds = self.ping()
                began = max(began, time.monotonic() - seconds)
            elif self._max_concurrency > 1 and remaining > PING_SECONDS:
                self.ping()
            if (remaining := began + self._deadline - time.monotonic()) <= 0:
                raise ActorLost(f"waited {self._deadline:g} s for {purpose}")
        try:
            return float(await_all([receipt], self._deadline, purpose)[0])
        except Exception:
            for output in outputs:  # Each holds the error too, and Ray prints any that nobody has read.
                with contextlib.suppress(Exception):
                    ray.get(output, timeout=0)
            raise

    def ping(self) -> float:
        """Raises ActorLost unless the actor answers. Returns the seconds since a borrower's work last ended."""
        answer: Ref[float] = self.actor.seconds_since_work_ended.remote()
        return await_all([answer], PING_SECONDS, f"a sign of life from a {self._role} worker")[0]

    def run(self, job: Job, arguments: list[Any]) -> tuple[float, list[Ref[Any]]]:
        call = job.call
        method = self.actor.call.options(num_returns=1 + len(job.futures))
        receipt, *outputs = method.remote(call.method, job.num_outputs, *arguments)
        return self.wait(call, receipt, *outputs), outputs

    def end(self, *, gently: bool) -> None:
        if gently and self.is_ready and (self._max_concurrency > 1 or not self.num_busy):
            with contextlib.suppress(Exception):
                ray.get(self.actor.close.remote(), timeout=10)
        ray.kill(self.actor)
