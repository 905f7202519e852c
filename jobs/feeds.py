"""Where each step's experience comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from repairgym.actors.rollout.worker import Demonstration, Mode, Request
from repairgym.cluster.calls import Call
from repairgym.envs.feedback import Env
from repairgym.jobs.roles import InFlight, Roles
from repairgym.jobs.schedule import batch_at, sample_seeds
from repairgym.jobs.stages.kinds import RlStage
from repairgym.rewards.examples import Ranking
from repairgym.tasks.task import Task


@dataclass(frozen=True)
class SampleFeed:
    """The policy's own attempts. Unless a reward needs verdicts, only the audit's share is executed."""

    items: Sequence[Task]
    stage: RlStage
    seed: str
    env: Env
    roles: Roles

    def launch(self, step: int) -> list[InFlight]:
        stage, tasks = self.stage, batch_at(self.items, self.stage.batch_tasks, step, self.seed)
        requests = [Request(t, sample_seeds(self.seed, step, n, t, stage.group_size)) for n, t in enumerate(tasks)]
        share = 1 if any(reward.needs_verdict for reward in stage.rewards) else stage.audit.share
        mode = Mode(self.env, stage.temperature, mend=True)
        return self.roles.attempt(requests, mode, stage.rewards, math.ceil(share * len(requests)))


@dataclass(frozen=True)
class DemonstrationFeed:
    items: Sequence[Demonstration]
    batch_size: int
    seed: str
    env: Env
    roles: Roles
    model: str | None = None
    """Whose tokens, if not the policy's."""

    def launch(self, step: int) -> list[InFlight]:
        batch = batch_at(self.items, self.batch_size, step, self.seed)
        experiences = self.roles.rollout.scatter(Call("demonstrate", (batch, self.env, self.model)), len(batch))
        return [InFlight(shown.task.id, experience) for shown, experience in zip(batch, experiences, strict=True)]


@dataclass(frozen=True)
class RankingFeed:
    """For a reward model, in the tokens of `model`."""

    items: Sequence[Ranking]
    batch_size: int
    seed: str
    model: str
    roles: Roles

    def launch(self, step: int) -> list[InFlight]:
        batch = batch_at(self.items, self.batch_size, step, self.seed)
        experiences = self.roles.scorer.scatter(Call("encode", (batch, self.model)), len(batch))
        return [InFlight(ranking.task_id, experience) for ranking, experience in zip(batch, experiences, strict=True)]
