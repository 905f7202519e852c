"""The one training loop.

tasks -> rollout -> executor -> scorer -> learner
            ^                                |
            +---------- weights -------------+

SFT, DPO and the reward models use the same loop, with stored text in place of episodes.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from repairgym.actors import Experience, GroupSize, GroupSummary, SampleReport
from repairgym.cluster.calls import Ref, fetch
from repairgym.cluster.errors import WorkDropped, WorkLost
from repairgym.common import InfrastructureError
from repairgym.jobs.console import progress, say
from repairgym.jobs.recipes.stages import TrainedStage
from repairgym.jobs.store import RunFolder
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.batches import BatchSource, EncodedGroup, TrainState
from repairgym.jobs.training.interrupts import deferred_interrupt
from repairgym.jobs.training.schedule import CarryOverSchedule, PendingGroup, Place, Schedule, batch_at
from repairgym.jobs.training.workers import LeftOut, WorkerGroups

_MAX_SKIPPED_STEPS = 3
_MAX_LEFT_OUT_IN_A_ROW = 50


@dataclass
class Batch:
    """What the driver holds of a step's groups once they are ready: refs, counts, and the few samples that it logs."""

    experiences: list[Ref[Experience]] = field(default_factory=list)
    sizes: list[GroupSize] = field(default_factory=list)
    summaries: list[GroupSummary] = field(default_factory=list)
    logged: list[tuple[str, SampleReport]] = field(default_factory=list)
    dropped: list[tuple[str, str]] = field(default_factory=list)
    """The task and the cause of each group that an infrastructure failure dropped. It is never scored."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """The same for each task that was not sampled at all."""


@dataclass(frozen=True)
class Loop:
    """Trains one stage. An epoch goes through the `items`, in an order that depends on `seed` alone."""

    stage: TrainedStage
    items: Sequence[Any]
    seed: str
    source: BatchSource
    workers: WorkerGroups
    folder: RunFolder
    log: RunLog

    def run(self, state: TrainState, num_steps: int) -> None:
        """Advances `state`, whose weights the learner must already hold."""
        name, workers, num_skipped, schedule = self.stage.label, self.workers, 0, None
        num_empty = 0
        with progress(name, num_steps, state.step) as advance, deferred_interrupt() as interrupted:
            while state.step < num_steps:
                began, busy = time.monotonic(), workers.busy_seconds()
                metrics = self.source.before_step()
                sent = time.monotonic()
                schedule = schedule or self._schedule(state, num_steps)  # It may sample, so the weights come first.
                batch = self._wait(schedule, places := schedule.choose(state.step), state.step)
                if self.source.carries_over:
                    metrics["carried_over"] = sum(launched_for < state.step for launched_for, _ in places)
                self._count_dropped(batch, state)
                num_empty = 0 if batch.experiences else self._count_empty(batch, state, num_empty)
                self.source.check(batch.summaries, state.step + 1)
                waited = time.monotonic()
                metrics |= workers.learn(state.step, batch.experiences, batch.sizes) if batch.experiences else {}
                ended = time.monotonic()

                state.step, state.unfinished = state.step + 1, schedule.unfinished
                state.train_seconds += ended - began
                metrics |= {role: seconds - busy[role] for role, seconds in workers.busy_seconds().items()}
                metrics |= {"weights_seconds": sent - began, "learner_seconds": ended - waited}
                metrics |= {"step_seconds": ended - began, "dropped": len(batch.dropped) + len(batch.left_out)}
                num_skipped = self._count_skipped(state.step, num_skipped) if metrics.get("skipped_updates") else 0
                more, alarm = self.source.after_step(batch.summaries, state)
                advance(self.log.step(name, state.step, metrics | more, batch.summaries, batch.logged))

                must_stop = interrupted() or alarm is not None
                if must_stop or state.step % self.stage.checkpoint_every == 0 or state.step == num_steps:
                    with self.folder.new_checkpoint(name, state.step, asdict(state)) as checkpoint:
                        workers.learner.ranks.save_checkpoint(checkpoint)
                if must_stop:
                    raise KeyboardInterrupt if alarm is None else InfrastructureError(alarm)

    def _schedule(self, state: TrainState, num_steps: int) -> Schedule:
        steps, source = range(state.step, num_steps), self.source
        if source.carries_over:
            return CarryOverSchedule(self._launch, steps, self.stage.batch_tasks, source.lookahead, state.unfinished)
        return Schedule(self._launch, steps, source.lookahead)

    def _launch(self, step: int) -> Sequence[PendingGroup]:
        groups = self.source.launch(batch_at(self.items, self.stage.batch_tasks, step, self.seed), self.seed, step)
        self.source.prefetch(batch_at(self.items, self.stage.batch_tasks, step + 1, self.seed))
        return groups

    def _wait(self, schedule: Schedule, places: list[Place], step: int) -> Batch:
        """If a node dies while it holds some of the step's groups, the step is launched once more."""
        try:
            return self._collect(schedule.take(places))
        except WorkLost:
            say(f"{self.stage.label}: work for step {step + 1} was lost with a node, and is done again")
        schedule.launch_again(places)
        return self._collect(schedule.take(places))

    def _collect(self, groups: Sequence[PendingGroup]) -> Batch:
        batch = Batch()
        for group in groups:
            try:
                batch.experiences.append(group.experience.result())
            except (WorkDropped, LeftOut) as error:
                (batch.left_out if isinstance(error, LeftOut) else batch.dropped).append((group.task_id, str(error)))
                continue
            if isinstance(group, EncodedGroup):
                batch.sizes.append(group.size)
                continue
            batch.summaries.append(summary := fetch(group.summary.result()))
            batch.sizes.append(summary.size)
            if len(batch.summaries) <= self.log.groups_per_step:
                batch.logged += [(group.task_id, report) for report in fetch(group.reports.result())]
        return batch

    def _count_dropped(self, batch: Batch, state: TrainState) -> None:
        for task_id, cause in [*batch.left_out, *batch.dropped]:
            self.log.dropped(self.stage.label, state.step + 1, task_id, cause)
        state.left_out |= batch.left_out
        for task_id, cause in batch.dropped:
            say(f"Dropped task {task_id}: {cause}")
        state.num_dropped += len(batch.dropped)
        num_groups = (state.step + 1) * self.stage.batch_tasks
        if batch.dropped and (not batch.experiences or state.num_dropped > self.source.max_dropped_share * num_groups):
            count = f"{state.num_dropped} of {num_groups}"
            raise InfrastructureError(f"{count} groups were dropped; the last because {batch.dropped[-1][1]}")

    def _count_empty(self, batch: Batch, state: TrainState, before: int) -> int:
        """Counts the tasks of the latest steps that had nothing to train on, as when a registry is down."""
        count = before + len(batch.left_out)
        if count >= _MAX_LEFT_OUT_IN_A_ROW or len(state.left_out) >= len({id(each) for each in self.items}):
            task_id, cause = batch.left_out[-1]
            raise InfrastructureError(f"{count} tasks in a row were left out; for the last, {task_id}, {cause}")
        return count

    def _count_skipped(self, step: int, before: int) -> int:
        """Counts the steps in a row in which an update was skipped. One may be bad luck, but several are not."""
        if before + 1 >= _MAX_SKIPPED_STEPS:
            raise InfrastructureError(
                f"the gradient was not finite in {before + 1} steps of {self.stage.label} in a row, up to step {step}; "
                "try a lower lr, or learner.precision=float32"
            )
        say(f"Warning: at step {step} of {self.stage.label} the gradient was not finite, so that update was skipped")
        return before + 1
