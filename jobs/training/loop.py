"""The one training loop.

tasks -> rollout -> executor -> scorer -> learner
            ^                                |
            +---------- weights -------------+

SFT, DPO and the reward models use the same loop, with stored text in place of episodes.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from repairgym.actors import Experience, GroupSize, GroupSummary, SampleReport
from repairgym.cluster.errors import WorkDropped, WorkLost
from repairgym.cluster.pools.calls import Ref, fetch
from repairgym.common import InfrastructureError
from repairgym.jobs.console import progress, say
from repairgym.jobs.recipes.stages import RlStage, TrainedStage
from repairgym.jobs.store import RunFolder
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.batches import BatchSource, EncodedGroup
from repairgym.jobs.training.curriculum import follow_curriculum
from repairgym.jobs.training.interrupts import deferred_interrupt
from repairgym.jobs.training.monitoring import health
from repairgym.jobs.training.monitoring.held_out import Evaluation
from repairgym.jobs.training.schedule import CarryOverSchedule, PendingGroup, Place, Schedule, batch_at
from repairgym.jobs.training.state import TrainState
from repairgym.jobs.training.workers import LeftOut, ScoredGroup, WorkerGroups
from repairgym.rewards import TaskExamples

_MAX_SKIPPED_STEPS = 3
_MAX_LEFT_OUT_IN_A_ROW = 50


class AuditStop(InfrastructureError):
    """The audit has stopped a stage, which has saved a checkpoint."""


@dataclass
class Batch:
    """What the driver holds of a step's groups once they are ready: refs, counts, and the few samples that it logs."""

    experiences: list[Ref[Experience]] = field(default_factory=list)
    sizes: list[GroupSize] = field(default_factory=list)
    summaries: list[GroupSummary] = field(default_factory=list)
    logged: list[tuple[str, SampleReport]] = field(default_factory=list)
    examples: list[TaskExamples] = field(default_factory=list)
    """The tested groups, if they are kept for reward models to learn from."""
    dropped: list[tuple[str, str]] = field(default_factory=list)
    """The task and the cause of each group that an infrastructure failure dropped. It is never scored."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """The same for each task that was not sampled at all."""

    @property
    def with_signal(self) -> list[int]:
        """The positions of the groups that prefer some episode to another."""
        return [at for at, size in enumerate(self.sizes) if not (size.is_tied or size.is_empty)]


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
    validate: Callable[[], Evaluation] | None = None
    """Evaluates the learner's weights on the validation tasks."""

    def run(self, state: TrainState, num_steps: int) -> None:
        """Advances `state`, whose weights the learner must already hold."""
        name, workers, num_skipped, schedule = self.stage.label, self.workers, 0, None
        num_empty, alarm, validation = 0, None, getattr(self.stage, "validation", None)
        with progress(name, num_steps, state.step) as advance, deferred_interrupt() as interrupted:
            while state.step < num_steps and not state.is_out_of_patience(validation and validation.patience):
                began, busy = time.monotonic(), workers.busy_seconds()
                metrics = self.source.before_step()
                sent = time.monotonic()
                schedule = schedule or self._schedule(state, num_steps)  # It may sample, so the weights come first.
                batch = self._wait(schedule, places := schedule.choose(state.step), state.step)
                if self.source.carries_over:
                    metrics["carried_over"] = sum(launched_for < state.step for launched_for, _ in places)
                metrics |= self._refill(batch, state)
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
                if self.validate and validation and (state.step % validation.every == 0 or state.step == num_steps):
                    evaluation = self.validate()
                    more["validation_pass_rate"] = rate = evaluation.summary()["pass_at_1"]
                    state.add_validation(rate, evaluation.passes_by_id)
                advance(self.log.step(name, state.step, metrics | more, batch.summaries, batch.logged))
                self.log.audited(name, state.step, batch.examples)
                self._watch(batch, state)

                must_stop = interrupted() or alarm is not None
                is_last = state.step == num_steps or state.is_out_of_patience(validation and validation.patience)
                if (
                    must_stop
                    or is_last
                    or state.step % self.stage.checkpoint_every == 0
                    or state.step == state.best_step
                ):
                    kept = (state.best_step, state.last_good_step)
                    with self.folder.new_checkpoint(name, state.step, asdict(state), kept) as checkpoint:
                        workers.learner.ranks.save_checkpoint(checkpoint)
                if must_stop:
                    break
        if alarm is not None:
            raise AuditStop(alarm)

    def _schedule(self, state: TrainState, num_steps: int) -> Schedule:
        steps, source = range(state.step, num_steps), self.source

        def launch(step: int) -> Sequence[PendingGroup]:
            groups = source.launch(self._choose(step, self.seed, state), self.seed, step)
            if step + 1 < num_steps:
                source.prefetch(self._choose(step + 1, self.seed, state))
            return groups

        if source.carries_over:
            return CarryOverSchedule(launch, steps, self.stage.batch_tasks, source.lookahead, state.unfinished)
        return Schedule(launch, steps, source.lookahead)

    def _choose(self, number: int, seed: str, state: TrainState) -> list[Any]:
        batch = batch_at(self.items, self.stage.batch_tasks, number, seed)
        if isinstance(self.stage, RlStage) and self.stage.curriculum:
            usable = [task for task in self.items if task.id not in state.left_out]
            return follow_curriculum(batch, usable, state.pass_rates, self.stage.curriculum, f"{seed}/{number}")
        return batch

    def _refill(self, batch: Batch, state: TrainState) -> dict[str, float]:
        """Replaces the tied groups, if the stage asks for that. Returns metrics of all the groups that were sampled."""
        stage, seed, count = self.stage, f"{self.seed}/refill", 0
        if not isinstance(stage, RlStage) or stage.group_size == 1 or not batch.sizes:
            return {}
        while count < stage.max_refills and len(batch.with_signal) < stage.batch_tasks:
            number, count = state.step * stage.max_refills + count, count + 1
            self._collect(self.source.launch(self._choose(number, seed, state), seed, number), batch)
        state.num_refills += count
        metrics = {"tied_groups": 1 - len(batch.with_signal) / len(batch.sizes)}
        if stage.max_refills:
            kept = batch.with_signal[: stage.batch_tasks] or range(min(stage.batch_tasks, len(batch.sizes)))
            batch.experiences, batch.sizes = [batch.experiences[at] for at in kept], [batch.sizes[at] for at in kept]
            metrics["refills"] = count
        return metrics

    def _watch(self, batch: Batch, state: TrainState) -> None:
        """Notes the tasks' pass rates for the curriculum, and warns once of each problem that the metrics show."""
        if not isinstance(self.stage, RlStage):
            return
        for summary in batch.summaries if self.stage.curriculum else ():
            if passes := [figures["pass_rate"] for figures in summary.figures if "pass_rate" in figures]:
                state.pass_rates[summary.task_id] = fmean(passes)
        health.record(state.watched, self.log.latest_metrics)
        for problem, description in health.find_problems(state.watched):
            if problem not in state.warnings:
                state.warnings[problem] = f"at step {state.step} of {self.stage.label}, {description}"
                say(f"Warning: {state.warnings[problem]}")

    def _wait(self, schedule: Schedule, places: list[Place], step: int) -> Batch:
        """If a node dies while it holds some of the step's groups, the step is launched once more."""
        try:
            return self._collect(schedule.take(places))
        except WorkLost:
            say(f"{self.stage.label}: work for step {step + 1} was lost with a node, and is done again")
        schedule.launch_again(places)
        return self._collect(schedule.take(places))

    def _collect(self, groups: Sequence[PendingGroup], batch: Batch | None = None) -> Batch:
        batch = batch or Batch()
        for group in groups:
            try:
                experience = group.experience.result()
                if isinstance(group, ScoredGroup) and group.examples is not None:
                    batch.examples.append(fetch(group.examples.result()))
            except (WorkDropped, LeftOut) as error:
                (batch.left_out if isinstance(error, LeftOut) else batch.dropped).append((group.task_id, str(error)))
                continue
            batch.experiences.append(experience)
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
        for summary in batch.summaries:
            state.left_out.pop(summary.task_id, None)
        state.left_out |= batch.left_out
        for task_id, cause in batch.dropped:
            say(f"Dropped task {task_id}: {cause}")
        state.num_dropped += len(batch.dropped)
        num_groups = (state.step + 1 + state.num_refills) * self.stage.batch_tasks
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
