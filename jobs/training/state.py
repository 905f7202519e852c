"""The state of a stage's training that lives in the driver."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from repairgym.jobs.training.monitoring.audit import Audited
from repairgym.jobs.training.monitoring.health import History

_ONLY_FOR_RESUMING = ("audited", "unfinished", "pass_rates", "watched", "best_passes", "improved_at_step")


@dataclass
class TrainState:
    """How far a stage has come. It is stored as a checkpoint's manifest."""

    step: int = 0
    num_dropped: int = 0
    num_refills: int = 0
    """How many batches were sampled in place of tied groups."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The cause for each task that could not be prepared at its latest turn, or whose prompt was too long."""
    train_seconds: float = 0.0
    audited: list[Audited] = field(default_factory=list)
    unfinished: list[tuple[int, int]] = field(default_factory=list)
    """With `carry_over`, the step and the position of each group that has been launched but not trained on."""
    parted_at_step: int | None = None
    """The step at which the audit first found that reward and tests had diverged."""
    last_good_step: int | None = None
    """The latest checkpoint before that, at which the audit's gap was not above its tolerance."""
    validations: list[tuple[int, float]] = field(default_factory=list)
    """The step and the pass rate of each evaluation on the validation tasks."""
    best_step: int | None = None
    """The step that did best on them, whose checkpoint is kept."""
    best_passes: dict[str, bool] = field(default_factory=dict)
    """Whether that step passed each task that it attempted."""
    improved_at_step: int = 0
    """The latest step that beat the best before it. Patience runs from there, since a tie is no progress."""
    pass_rates: dict[str, float] = field(default_factory=dict)
    """With a curriculum, the pass rate of each task's latest group."""
    watched: History = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)
    """What has gone wrong, by the name of each problem."""

    def add_validation(self, rate: float, passes: Mapping[str, bool]) -> None:
        """Compares this step with the best one, on the tasks that both attempted. A tie goes to the more trained."""
        if self.best_step is None:
            lead = 1.0
        elif shared := passes.keys() & self.best_passes.keys():
            lead = sum(passes[task_id] - self.best_passes[task_id] for task_id in shared)
        else:
            lead = rate - dict(self.validations)[self.best_step]
        self.validations.append((self.step, rate))
        if lead >= 0:
            self.best_step, self.best_passes = self.step, dict(passes)
        if lead > 0:
            self.improved_at_step = self.step

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and sum(step > self.improved_at_step for step, _ in self.validations) >= patience

    def as_result(self) -> dict[str, Any]:
        """The part that a stage's `result.json` holds."""
        return {name: value for name, value in vars(self).items() if name not in _ONLY_FOR_RESUMING}
