"""The state of a stage's training that lives in the driver."""

from dataclasses import dataclass, field
from typing import Any

from repairgym.jobs.training.audit import Audited
from repairgym.jobs.training.health import History

_ONLY_FOR_RESUMING = ("audited", "unfinished", "pass_rates", "watched")


@dataclass
class TrainState:
    """How far a stage has come. It is stored as a checkpoint's manifest."""

    step: int = 0
    num_dropped: int = 0
    num_refills: int = 0
    """How many batches were sampled in place of tied groups."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The cause for each task that could not be prepared, or whose prompt was too long."""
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
    pass_rates: dict[str, float] = field(default_factory=dict)
    """With a curriculum, the pass rate of each task's latest group."""
    watched: History = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)
    """What has gone wrong, by the name of each problem."""

    @property
    def best_step(self) -> int | None:
        """The step with the highest validation score. Of several, it is the earliest."""
        return max(self.validations, key=lambda each: each[1])[0] if self.validations else None

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and sum(step > (self.best_step or 0) for step, _ in self.validations) >= patience

    def as_result(self) -> dict[str, Any]:
        """The part that a stage's `result.json` holds."""
        reported = {name: value for name, value in vars(self).items() if name not in _ONLY_FOR_RESUMING}
        return reported | {"best_step": self.best_step}
