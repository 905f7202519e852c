"""The one training loop.

tasks -> rollout -> executor -> scorer -> learner
            ^                                |
            +---------- weights -------------+

SFT and the reward models have the same loop, fed with stored text in place of samples.
"""

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

from repairgym.actors.group import GroupReport
from repairgym.cluster.errors import WorkDropped, WorkLost
from repairgym.cluster.host import fetch
from repairgym.jobs.audit import Audited, Finding, audit, remember
from repairgym.jobs.console import progress, say
from repairgym.jobs.interrupts import deferred_interrupt
from repairgym.jobs.roles import InFlight, Roles
from repairgym.jobs.run_folder import RunFolder
from repairgym.jobs.run_log import RunLog
from repairgym.jobs.stages.kinds import RlStage, TrainedStage
from repairgym.tasks.errors import InfrastructureError

_MAX_SPOILT_STEPS = 3


class Feed(Protocol):
    @property
    def items(self) -> Sequence[object]:
        """What an epoch goes through."""
        ...

    def launch(self, step: int) -> list[InFlight]: ...


@dataclass
class Position:
    """How far a stage has come. It is a checkpoint's manifest."""

    step: int = 0
    num_dropped: int = 0
    train_seconds: float = 0.0
    parted_at_step: int | None = None
    """When the audit first found reward and tests apart."""
    audited: list[Audited] = field(default_factory=list)


@dataclass(frozen=True)
class Loop:
    name: str
    stage: TrainedStage
    num_steps: int
    feed: Feed
    roles: Roles
    folder: RunFolder
    log: RunLog

    def run(self, at: Position) -> None:
        """The learner holds the weights of `at`, which advances."""
        stage, roles = self.stage, self.roles
        samples = isinstance(stage, RlStage)
        lead = stage.max_staleness if isinstance(stage, RlStage) else 1
        audit_stops = isinstance(stage, RlStage) and stage.audit.action == "stop"
        ahead: deque[list[InFlight]] = deque()
        num_spoilt = 0
        with progress(self.name, self.num_steps, at.step) as advance, deferred_interrupt() as interrupted:
            while at.step < self.num_steps:
                began, busy = time.monotonic(), roles.busy_seconds()
                # The learner checks every sample that is not stale against itself. Where some are, a probe must.
                probe_gap = roles.send_weights(verify=lead > 0) if samples else None
                sent = time.monotonic()
                while len(ahead) <= lead and at.step + len(ahead) < self.num_steps:
                    ahead.append(self.feed.launch(at.step + len(ahead)))
                flights, reports = self._settle(ahead.popleft(), at.step)
                arrived = self._arrived(flights, at)
                self._stop_on_void(reports, at.step + 1)
                waited = time.monotonic()
                metrics = roles.learn([flight.experience.result() for flight in arrived])
                ended = time.monotonic()

                at.step += 1
                at.train_seconds += ended - began
                metrics |= {role: seconds - busy[role] for role, seconds in roles.busy_seconds().items()}
                metrics |= {"weights_seconds": sent - began, "learner_seconds": ended - waited}
                metrics |= {"step_seconds": ended - began, "dropped": stage.batch_tasks - len(arrived)}
                metrics |= {} if probe_gap is None else {"probe_gap": probe_gap}
                num_spoilt = self._count_spoilt(metrics, at.step, num_spoilt)
                if finding := self._audit(reports, at):
                    metrics["audit_gap"] = finding.gap
                advance(self.log.step(self.name, at.step, metrics, reports))

                alarm = finding if finding and finding.has_parted and audit_stops else None
                must_stop = interrupted() or alarm is not None
                if must_stop or at.step % stage.checkpoint_every == 0 or at.step == self.num_steps:
                    with self.folder.new_checkpoint(self.name, at.step, asdict(at)) as checkpoint:
                        roles.learner.save("save_checkpoint", checkpoint)
                if alarm is not None:
                    raise InfrastructureError(f"the audit stopped {self.name}: {alarm.description}")
                if must_stop:
                    raise KeyboardInterrupt

    def _stop_on_void(self, reports: Sequence[GroupReport], step: int) -> None:
        tested = [
            (report.task_id, each.verdict) for report in reports if report.was_executed for each in report.samples
        ]
        void = [(task_id, verdict.void_reason) for task_id, verdict in tested if verdict.void_reason]
        if isinstance(self.stage, RlStage) and len(void) > self.stage.max_void_share * len(tested):
            raise InfrastructureError(
                f"{len(void)} of {len(tested)} runs in step {step} of {self.name} are void, which is more than "
                f"max_void_share allows; on task {void[0][0]}, {void[0][1]}"
            )

    def _count_spoilt(self, metrics: dict[str, float], step: int, before: int) -> int:
        """Counts the steps in a row in which an update was skipped. One may be bad luck, but several are not."""
        if not metrics.get("skipped_updates"):
            return 0
        if before + 1 >= _MAX_SPOILT_STEPS:
            raise InfrastructureError(
                f"the gradient was not finite in {before + 1} steps of {self.name} in a row, up to step {step}; "
                "try a lower lr, or learner.precision=float32"
            )
        say(f"Warning: at step {step} of {self.name} the gradient was not finite, so that update was skipped")
        return before + 1

    def _audit(self, reports: Sequence[GroupReport], at: Position) -> Finding | None:
        if not isinstance(self.stage, RlStage) or not (names := [r.label for r in self.stage.rewards if r.is_audited]):
            return None
        groups = [
            [(sum(sample.rewards[name] for name in names), sample.verdict.status == "passed") for sample in r.samples]
            for r in reports
            if r.was_executed
        ]
        at.audited = remember(at.audited, groups, self.stage.audit.window)
        finding = audit(at.audited, self.stage.audit)
        if finding and finding.has_parted:
            if at.parted_at_step is None:
                say(f"Warning: at step {at.step} of {self.name}, reward and tests have parted: {finding.description}")
            at.parted_at_step = at.parted_at_step or at.step
        return finding

    def _settle(self, flights: list[InFlight], step: int) -> tuple[list[InFlight], list[GroupReport]]:
        """Waits for a step's groups. If a node took some with it, the step is launched once more."""
        with contextlib.suppress(WorkLost):
            return flights, _reports(flights)
        say(f"{self.name}: work for step {step + 1} was lost with a node, and is done again")
        flights = self.feed.launch(step)
        return flights, _reports(flights)

    def _arrived(self, flights: list[InFlight], at: Position) -> list[InFlight]:
        """The groups that arrived, in task order. One that we failed on is dropped, and never scored."""
        arrived, cause = [], None
        for flight in flights:
            try:
                flight.experience.result()
                arrived.append(flight)
            except WorkDropped as error:
                at.num_dropped, cause = at.num_dropped + 1, error
                self.log.dropped(self.name, at.step + 1, flight.task_id, str(error))
                say(f"Dropped task {flight.task_id}: {error}")
        num_groups = (at.step + 1) * self.stage.batch_tasks
        allowed = self.stage.max_dropped_share * num_groups if isinstance(self.stage, RlStage) else 0
        if cause is not None and (not arrived or at.num_dropped > allowed):
            raise InfrastructureError(f"{at.num_dropped} of {num_groups} groups were dropped; the last because {cause}")
        return arrived


def _reports(flights: Sequence[InFlight]) -> list[GroupReport]:
    reports = []
    for flight in flights:
        with contextlib.suppress(WorkDropped):
            flight.experience.result()
            reports += [] if flight.report is None else [fetch(flight.report.result())]
    return reports
