"""Counts the groups and the updates that a stage loses. A few are bad luck, and many stop the run."""

from dataclasses import dataclass

from repairgym.common import InfrastructureError
from repairgym.jobs.console import say
from repairgym.jobs.recipes.stages import TrainedStage
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.groups import Batch
from repairgym.jobs.training.state import TrainState

_MAX_SKIPPED_STEPS = 3
_MAX_LEFT_OUT_IN_A_ROW = 50


@dataclass
class Failures:
    """The failures of one stage. Each method is about the step that is under way, which follows `state.step`."""

    stage: TrainedStage
    num_items: int
    max_dropped_share: float
    state: TrainState
    log: RunLog
    left_out_in_a_row: int = 0
    """The tasks of the latest steps that had nothing to train on, as when a registry is down."""
    skipped_in_a_row: int = 0

    def count_groups(self, batch: Batch) -> None:
        state, step = self.state, self.state.step + 1
        for task_id, cause in [*batch.left_out, *batch.dropped]:
            self.log.dropped(self.stage.label, step, task_id, cause)
        for summary in batch.summaries:
            state.left_out.pop(summary.task_id, None)
        state.left_out |= batch.left_out
        for task_id, cause in batch.dropped:
            say(f"Dropped task {task_id}: {cause}")
        state.num_dropped += len(batch.dropped)
        num_groups = (step + state.num_refills) * self.stage.batch_tasks
        if batch.dropped and (not batch.experiences or state.num_dropped > self.max_dropped_share * num_groups):
            count = f"{state.num_dropped} of {num_groups}"
            raise InfrastructureError(f"{count} groups were dropped; the last because {batch.dropped[-1][1]}")
        if batch.experiences:
            self.left_out_in_a_row = 0
            return
        self.left_out_in_a_row += len(batch.left_out)
        if self.left_out_in_a_row >= _MAX_LEFT_OUT_IN_A_ROW or len(state.left_out) >= self.num_items:
            task_id, cause = batch.left_out[-1]
            problem = f"{self.left_out_in_a_row} tasks in a row were left out"
            raise InfrastructureError(f"{problem}; for the last, {task_id}, {cause}")

    def count_update(self, *, was_skipped: bool) -> None:
        name, step = self.stage.label, self.state.step + 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if was_skipped else 0
        if self.skipped_in_a_row >= _MAX_SKIPPED_STEPS:
            raise InfrastructureError(
                f"the gradient was not finite in {self.skipped_in_a_row} steps of {name} in a row, up to step {step}; "
                "try a lower lr, or learner.precision=float32"
            )
        if was_skipped:
            say(f"Warning: at step {step} of {name} the gradient was not finite, so that update was skipped")
