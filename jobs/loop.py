"""The one training loop.

tasks -> rollout -> executor -> scorer -> learner
            ^                                |
            +---------- weights -------------+

SFT is the same loop, with demonstrations in place of samples.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import ray

from repairgym.actors.rollout.worker import Mode, Request
from repairgym.cluster.errors import WorkDropped
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import progress, say
from repairgym.jobs.interrupts import deferred_interrupt
from repairgym.jobs.recipe import SftStage, Stage
from repairgym.jobs.roles import InFlight, Roles
from repairgym.jobs.run_folder import RunFolder
from repairgym.jobs.run_log import RunLog
from repairgym.jobs.schedule import batch_at, sample_seeds
from repairgym.tasks.errors import InfrastructureError
from repairgym.tasks.task import Task


@dataclass
class Position:
    """How far a stage has come. It is a checkpoint's manifest."""

    step: int = 0
    num_dropped: int = 0
    train_seconds: float = 0.0


@dataclass(frozen=True)
class Loop:
    name: str
    stage: Stage
    tasks: Sequence[Task]
    env: RepairEnv
    seed: str
    roles: Roles
    folder: RunFolder
    log: RunLog

    def run(self, at: Position) -> None:
        """The learner holds the weights of `at`, which advances."""
        stage, roles = self.stage, self.roles
        samples = not isinstance(stage, SftStage)
        lead = 1 if isinstance(stage, SftStage) else stage.max_staleness
        ahead: deque[list[InFlight]] = deque()
        with progress(self.name, stage.steps, at.step) as advance, deferred_interrupt() as interrupted:
            while at.step < stage.steps:
                began, busy = time.monotonic(), roles.busy_seconds()
                if samples:
                    roles.send_weights()
                sent = time.monotonic()
                while len(ahead) <= lead and at.step + len(ahead) < stage.steps:
                    ahead.append(self._launch(at.step + len(ahead)))
                arrived = self._await(ahead.popleft(), at)
                waited = time.monotonic()
                metrics = roles.learner.call("step", *(flight.experience.result() for flight in arrived))
                ended = time.monotonic()

                at.step += 1
                at.train_seconds += ended - began
                metrics |= {role: seconds - busy[role] for role, seconds in roles.busy_seconds().items()}
                metrics |= {"weights_seconds": sent - began, "learner_seconds": ended - waited}
                metrics |= {"step_seconds": ended - began, "dropped": stage.batch_tasks - len(arrived)}
                reports = ray.get([flight.report.result() for flight in arrived if flight.report])
                advance(self.log.step(self.name, at.step, metrics, reports))

                must_stop = interrupted()
                if must_stop or at.step % stage.checkpoint_every == 0 or at.step == stage.steps:
                    with self.folder.new_checkpoint(self.name, at.step, asdict(at)) as checkpoint:
                        roles.learner.call("save_checkpoint", checkpoint)
                if must_stop:
                    raise KeyboardInterrupt

    def _launch(self, step: int) -> list[InFlight]:
        stage = self.stage
        tasks = batch_at(self.tasks, stage.batch_tasks, step, self.seed)
        if isinstance(stage, SftStage):
            return self.roles.demonstrate(tasks, self.env)
        requests = [Request(t, sample_seeds(self.seed, step, n, t, stage.group_size)) for n, t in enumerate(tasks)]
        return self.roles.attempt(requests, Mode(self.env, stage.temperature, mend=True), stage.rewards)

    def _await(self, flights: list[InFlight], at: Position) -> list[InFlight]:
        """The groups that arrived, in task order. One that we failed on is dropped, and never scored."""
        arrived, cause = [], None
        for flight in flights:
            try:
                flight.experience.result()
                arrived.append(flight)
            except WorkDropped as error:
                at.num_dropped, cause = at.num_dropped + 1, error
                self.log.dropped(self.name, at.step + 1, flight.task.id, str(error))
                say(f"Dropped task {flight.task.id}: {error}")
        num_groups = (at.step + 1) * self.stage.batch_tasks
        allowed = 0 if isinstance(self.stage, SftStage) else self.stage.max_dropped_share * num_groups
        if cause is not None and (not arrived or at.num_dropped > allowed):
            raise InfrastructureError(f"{at.num_dropped} of {num_groups} groups were dropped; the last because {cause}")
        return arrived
