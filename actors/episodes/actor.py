"""Episode workers as a pool of Ray actors."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from repairgym.actors.episodes.worker import EpisodeWorker, Player, Setup
from repairgym.actors.executor.actor import affinity
from repairgym.actors.executor.config import ExecutorConfig
from repairgym.actors.group import Group, GroupRequest
from repairgym.actors.rollout.actor import CALLS_PER_WORKER, RemotePolicy, TurnPool
from repairgym.cluster import metrics
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call, Ref, at_dispatch
from repairgym.cluster.pools.locality import Locality
from repairgym.cluster.pools.pool import Pool
from repairgym.common import InputError
from repairgym.envs import FeedbackEnv, Policy
from repairgym.sandbox import SandboxConfig


class EpisodeActor(EpisodeWorker):
    """An episode worker that reports its open sessions to Ray's metrics."""

    def __init__(self, config: SandboxConfig, run: str) -> None:
        super().__init__(config)
        metrics.report(lambda: metrics.gauge("sessions", self._sandbox.num_sessions, run=run))


class EpisodePool(Pool):
    """The workers that run every environment. They are not the executors, so episodes cannot starve grading."""

    def __init__(self, config: ExecutorConfig, allocation: Allocation, calls: int, locality: Locality) -> None:
        self._sessions = config.sessions
        sandbox = config.model_copy(update={"slots": config.slots or allocation.threads})
        super().__init__(
            allocation,
            EpisodeActor,
            (sandbox, allocation.run),
            deadline=config.deadline_seconds,
            max_concurrency=calls,
            fatal=(InputError,),
            locality=locality,
        )

    def roll_out(
        self,
        requests: Sequence[GroupRequest],
        setup: Setup[TurnPool],
        method: Callable[..., Any] = EpisodeWorker.roll_out,
    ) -> list[Future[Ref[Group]]]:
        """Returns a future for each group. The groups of one call have their images on the same nodes."""

        def near(number: int) -> Hashable:
            return affinity(requests[number].task) if setup.has_agent else None

        by_nodes, groups = defaultdict(list), dict[int, Future[Ref[Group]]]()
        for number in range(len(requests)):
            by_nodes[self.locality.nodes_of(near(number))].append(number)
        for own in by_nodes.values():
            size = self._groups_per_call(requests, setup)
            for numbers in (own[start : start + size] for start in range(0, len(own), size)):
                call = Call(method, [requests[number] for number in numbers], connected(setup))
                groups |= zip(numbers, self.scatter(call, len(numbers), near(numbers[0])), strict=True)
        return [groups[number] for number in range(len(requests))]

    def transcribe(self, requests: Sequence[GroupRequest], setup: Setup[TurnPool]) -> list[Future[Ref[Group]]]:
        return self.roll_out(requests, setup, EpisodeWorker.transcribe)

    def _groups_per_call(self, requests: Sequence[GroupRequest], setup: Setup[TurnPool]) -> int:
        """A call's groups arrive together. They share one only if no tool can delay them, or for a batch in lock step.

        Timing has no part in it, since rounding depends on which turns share a batch.
        """
        pool, group_size = setup.policy.model, len(requests[0].seeds)
        in_lock_step = any(each.model.in_lock_step for each in setup.players)
        if not in_lock_step and any(each.env.may_block for each in setup.players):
            return 1
        if setup.has_agent:  # One call's tools run while another's turns are sampled.
            calls = max(pool.allocation.workers // self.allocation.workers, 2)
            return max(self._sessions // calls // group_size, 1)
        size = max(pool.samples_per_call // group_size, 1)
        if pool.allocation.gpus and not in_lock_step:  # Calls are made small enough to fill every worker.
            return min(size, -(-len(requests) // (CALLS_PER_WORKER * pool.allocation.workers)))
        return size


def connected(setup: Setup[TurnPool]) -> Setup[Policy]:
    """The setup as a call's argument. Each attempt keeps to one living worker of each pool, for its prefix cache."""

    @contextmanager
    def connect() -> Iterator[Setup[Policy]]:
        with ExitStack() as stack:

            def borrow(player: Player[TurnPool]) -> Player[Policy]:
                pool, counts = player.model, setup.has_agent and isinstance(player.env, FeedbackEnv)
                worker = stack.enter_context(pool.borrow())
                return Player(RemotePolicy(worker, pool.in_lock_step, counts), player.env)

            yield setup.map(borrow)

    return at_dispatch(connect)
