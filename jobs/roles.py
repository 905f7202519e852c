"""The four roles of a run, joined by object refs."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from repairgym.actors.executor.actor import ExecutorPool, affinity
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.learner.config import ObjectiveConfig
from repairgym.actors.rollout.actor import RolloutPool
from repairgym.actors.rollout.worker import Mode, Request
from repairgym.cluster.calls import Call
from repairgym.cluster.host import Ref
from repairgym.cluster.pool import Pool
from repairgym.jobs.editors import Editors
from repairgym.rewards.registry import RewardConfig
from repairgym.tasks.task import Task


@dataclass(frozen=True)
class InFlight:
    """One group on its way to the learner."""

    task_id: str
    experience: Future[Ref]
    report: Future[Ref] | None = None


@dataclass(frozen=True)
class Roles:
    rollout: RolloutPool
    executor: ExecutorPool
    scorer: Pool
    learner: LearnerGroup
    batch_samples: int
    editors: Editors | None = None

    def attempt(
        self, requests: Sequence[Request], mode: Mode, rewards: Sequence[RewardConfig], num_executed: int | None = None
    ) -> list[InFlight]:
        """rollout -> (editor ->) executor -> scorer. Returns at once, and each group moves on when it is ready.

        Groups after the first `num_executed` pass the executor by.
        """
        flights, measure = [], any(reward.needs_effects for reward in rewards)
        for number, (task, group) in enumerate(self.roll_out(requests, mode)):
            if num_executed is None or number < num_executed:
                group = self.executor.submit(Call("execute", (group, measure), affinity(task)))
            flights.append(InFlight(task.id, *self.scorer.scatter(Call("score", (group, rewards)), 2)))
        return flights

    def roll_out(self, requests: Sequence[Request], mode: Mode) -> Iterator[tuple[Task, Future[Ref]]]:
        size = max(self.batch_samples // len(requests[0].seeds), 1) if requests else 1
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            groups = self.rollout.roll_out(batch, mode)
            if self.editors is not None:
                groups = self.editors.edit(groups, [request.seeds[0] for request in batch], greedy=not mode.temperature)
            yield from zip((request.task for request in batch), groups, strict=True)

    def begin(self, model: str, objective: ObjectiveConfig, seed: int) -> list[str]:
        """Returns the learner's notes on the fast paths that it cannot use."""
        self.rollout.unfollow()
        with self.rollout.giving_way(self.learner):
            return list(self.learner.call("begin", model, objective, seed))

    def learn(self, experiences: Sequence[Ref]) -> dict[str, float]:
        with self.rollout.giving_way(self.learner):
            return dict(self.learner.call("step", *experiences))

    def send_weights(self, *, verify: bool = True) -> float | None:
        """With `verify`, returns the largest gap between a worker and the learner on a short text."""
        return self.rollout.follow(self.learner, verify=verify)

    def busy_seconds(self) -> dict[str, float]:
        """So far, how long each pool has had a call under way, and the processor time of the driver."""
        pools = {"rollout": self.rollout, "executor": self.executor, "scorer": self.scorer}
        seconds = {f"{role}_seconds": pool.busy_seconds for role, pool in pools.items()}
        seconds["driver_seconds"] = time.process_time()
        return seconds | ({} if self.editors is None else {"editor_seconds": self.editors.busy_seconds})
