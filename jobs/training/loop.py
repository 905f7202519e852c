"""The one training loop. Each step samples, scores, learns and records.

tasks -> episodes -> executor -> scorer -> learner
            |                                 |
         rollout <--------- weights ----------+

SFT, DPO and the reward models use the same loop, with a `BatchSource` of stored text in place of episodes.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from repairgym.cluster.errors import WorkLost
from repairgym.jobs.console import progress, say
from repairgym.jobs.recipes.stages import TrainedStage
from repairgym.jobs.store import RunFolder
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.batches import BatchSource
from repairgym.jobs.training.failures import Failures
from repairgym.jobs.training.groups import Batch, PendingGroup
from repairgym.jobs.training.interrupts import deferred_interrupt
from repairgym.jobs.training.monitoring import health
from repairgym.jobs.training.monitoring.held_out import Evaluation
from repairgym.jobs.training.schedule import CarryOverSchedule, GroupKey, Schedule, batch_at
from repairgym.jobs.training.state import TrainState
from repairgym.jobs.training.workers import WorkerGroups

Metrics = dict[str, float]


@dataclass(frozen=True)
class Loop:
    """Trains one stage. An epoch goes through the `items`, in an order that depends on `seed` alone."""

    stage: TrainedStage
    items: Sequence[Any]
    seed: str
    source: BatchSource
    state: TrainState
    workers: WorkerGroups
    folder: RunFolder
    log: RunLog
    validate: Callable[[], Evaluation]
    """Evaluates the learner's weights on the validation tasks."""

    def run(self) -> None:
        """Advances `state`, whose weights the learner must already hold, to the end or the source's `alarm`."""
        bar = progress(self.stage.label, self._num_steps, self.state.step)
        with bar as advance, deferred_interrupt() as interrupted:
            while not self._is_finished():
                with self._timed_step() as metrics:
                    keys = self._sample(metrics)
                    batch = self._score(keys, metrics)
                    self._learn(batch, metrics)
                advance(self._record(batch, metrics))

                must_stop = interrupted() or self.source.alarm is not None
                if must_stop or self._is_checkpoint_due():
                    self._save_checkpoint()
                if must_stop:
                    break

    def _sample(self, metrics: Metrics) -> list[GroupKey]:
        """Gives the samplers the weights, launches the groups that are due, and chooses those of this step."""
        with _timing(metrics, "weights_seconds"):
            metrics |= self.source.before_step()
        keys = self._schedule.choose(self.state.step)
        if self.source.carries_over:
            metrics["carried_over"] = sum(launched_for < self.state.step for launched_for, _ in keys)
        return keys

    def _score(self, keys: list[GroupKey], metrics: Metrics) -> Batch:
        """Waits until the groups have been tested and scored, and checks that they are fit to learn from."""
        try:
            batch = Batch(self.log.groups_per_step).collect(self._schedule.take(keys))
        except WorkLost:
            say(f"{self.stage.label}: work for step {self.state.step + 1} was lost with a node, and is done again")
            self._schedule.launch_again(keys)
            batch = Batch(self.log.groups_per_step).collect(self._schedule.take(keys))
        metrics |= self.source.refill(batch, self.state, lambda number: self._launch(number, f"{self.seed}/refill"))
        metrics["dropped"] = len(batch.dropped) + len(batch.left_out)
        self._failures.count_groups(batch)
        self.source.check(batch.summaries, self.state.step + 1)
        return batch

    def _learn(self, batch: Batch, metrics: Metrics) -> None:
        with _timing(metrics, "learner_seconds"):
            if batch.experiences:
                metrics |= self.workers.learn(self.state.step, batch.experiences, batch.sizes)
        self._failures.count_update(was_skipped=bool(metrics.get("skipped_updates")))

    def _record(self, batch: Batch, metrics: Metrics) -> str:
        """Counts the step, audits and validates it if that is due, and logs it. Returns its main figures."""
        name, state, validation = self.stage.label, self.state, self.stage.validated_by
        state.step += 1
        state.unfinished = self._schedule.unfinished
        metrics |= self.source.after_step(batch.summaries, state)
        if validation is not None and (state.step % validation.every == 0 or state.step == self._num_steps):
            evaluation = self.validate()
            metrics["validation_pass_rate"] = evaluation.summary()["pass_at_1"]
            state.add_validation(metrics["validation_pass_rate"], evaluation.passes_by_id)
        figures = self.log.step(name, state.step, metrics, batch.summaries, batch.logged)
        self.log.audited(name, state.step, batch.examples)
        health.record(state.watched, self.log.latest[1])
        for problem, description in health.find_problems(state.watched):
            if problem not in state.warnings:
                state.warnings[problem] = f"at step {state.step} of {name}, {description}"
                say(f"Warning: {state.warnings[problem]}")
        return figures

    @property
    def _num_steps(self) -> int:
        return self.stage.count_steps(len(self.items))

    def _is_finished(self) -> bool:
        validation = self.stage.validated_by
        has_stalled = validation is not None and self.state.is_out_of_patience(validation.patience)
        return has_stalled or self.state.step >= self._num_steps

    def _is_checkpoint_due(self) -> bool:
        step = self.state.step
        return self._is_finished() or step % self.stage.checkpoint_every == 0 or step == self.state.best_step

    def _save_checkpoint(self) -> None:
        state = self.state
        kept = (state.best_step, state.last_good_step)
        with self.folder.new_checkpoint(self.stage.label, state.step, asdict(state), kept) as checkpoint:
            self.workers.learner.ranks.save_checkpoint(checkpoint)

    @cached_property
    def _failures(self) -> Failures:
        num_items = len({id(each) for each in self.items})  # An item with more weight is there several times.
        return Failures(self.stage, num_items, self.source.max_dropped_share, self.state, self.log)

    @cached_property
    def _schedule(self) -> Schedule:
        """Making it may launch groups, so it is first used once the samplers have the weights."""
        steps, source = range(self.state.step, self._num_steps), self.source

        def launch(step: int) -> Sequence[PendingGroup]:
            groups = self._launch(step, self.seed)
            if step + 1 in steps:
                source.prefetch(self._choose(step + 1, self.seed))
            return groups

        if source.carries_over:
            return CarryOverSchedule(launch, steps, self.stage.batch_tasks, source.lookahead, self.state.unfinished)
        return Schedule(launch, steps, source.lookahead)

    def _launch(self, number: int, seed: str) -> Sequence[PendingGroup]:
        return self.source.launch(self._choose(number, seed), seed, number)

    def _choose(self, number: int, seed: str) -> list[Any]:
        chosen = batch_at(self.items, self.stage.batch_tasks, number, seed)
        return self.source.steer(chosen, self.items, self.state, f"{seed}/{number}")

    @contextmanager
    def _timed_step(self) -> Iterator[Metrics]:
        """Yields a step's metrics, and at its end adds its own time and each role's."""
        metrics: Metrics = {}
        busy = self.workers.busy_seconds()
        with _timing(metrics, "step_seconds"):
            yield metrics
        metrics |= {role: seconds - busy[role] for role, seconds in self.workers.busy_seconds().items()}
        self.state.train_seconds += metrics["step_seconds"]


@contextmanager
def _timing(metrics: Metrics, name: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    metrics[name] = time.monotonic() - began
