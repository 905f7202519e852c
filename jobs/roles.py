"""The four roles of a run, joined by object refs."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from repairgym.actors.executor.actor import ExecutorPool, affinity
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.rollout.actor import RolloutPool
from repairgym.actors.rollout.worker import Mode, Request
from repairgym.cluster.host import Ref
from repairgym.cluster.pool import Call, Pool
from repairgym.envs.repair import RepairEnv
from repairgym.rewards.registry import RewardConfig
from repairgym.tasks.task import Task


@dataclass(frozen=True)
class InFlight:
    """One group on its way to the learner."""

    task: Task
    experience: Future[Ref]
    report: Future[Ref] | None = None


@dataclass(frozen=True)
class Roles:
    rollout: RolloutPool
    executor: ExecutorPool
    scorer: Pool
    learner: LearnerGroup
    batch_samples: int

    def attempt(self, requests: Sequence[Request], mode: Mode, rewards: Sequence[RewardConfig]) -> list[InFlight]:
        """rollout -> executor -> scorer. Returns at once, and each group moves on when it is ready.

        What is sampled together is fixed by the order of the requests, because rounding depends on it.
        """
        flights = []
        size = max(self.batch_samples // len(requests[0].seeds), 1)
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            groups = self.rollout.scatter(Call("roll_out", (batch, mode)), len(batch))
            for request, group in zip(batch, groups, strict=True):
                judged = self.executor.submit(Call("execute", (group,), affinity(request.task)))
                flights.append(InFlight(request.task, *self.scorer.scatter(Call("score", (judged, rewards)), 2)))
        return flights

    def demonstrate(self, tasks: Sequence[Task], env: RepairEnv) -> list[InFlight]:
        experiences = self.rollout.scatter(Call("demonstrate", (tasks, env)), len(tasks))
        return [InFlight(task, experience) for task, experience in zip(tasks, experiences, strict=True)]

    def send_weights(self) -> None:
        self.rollout.follow(self.learner)

    def busy_seconds(self) -> dict[str, float]:
        """So far, summed over each pool's calls."""
        pools = {"rollout": self.rollout, "executor": self.executor, "scorer": self.scorer}
        return {f"{role}_seconds": pool.busy_seconds for role, pool in pools.items()}
