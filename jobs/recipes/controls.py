"""The settings by which a stage watches and steers its training: the audit, validation and the curriculum."""

from typing import Literal, Self

from pydantic import Field, model_validator

from repairgym.common.schema import Record


class AuditConfig(Record):
    """Checks during RL that a rise in a learned reward still means that more tests pass."""

    share: float = Field(default=0.125, gt=0, le=1)
    """The share of each step's groups that is tested for the audit. All are tested if a reward needs test results."""
    window: int = Field(default=64, ge=2)
    """How many tested groups are in each of the two windows that are compared: the first and the latest."""
    tolerance: float = Field(default=0.2, ge=0)
    """How far the gain in pass rate may fall short of what the reward predicts, beyond two standard errors."""
    action: Literal["warn", "stop"] = "warn"
    """Whether to warn, or to save a checkpoint and stop, when the reward and the tests have diverged."""
    keep_samples: bool = False
    """Stores the tested samples in `audit.jsonl`, so that a later stage can train a reward model on them."""


class ValidationConfig(Record):
    """Evaluates the policy on `tasks.validation` while it trains, and keeps its best checkpoint."""

    every: int = Field(ge=1)
    """The number of steps between evaluations. There is also one after the last step."""
    patience: int | None = Field(default=None, ge=1)
    """The stage ends early after this many evaluations in a row that do not beat the best one."""
    final_model: Literal["best", "last"] = "best"
    """The checkpoint that the stage ends with."""


class CurriculumConfig(Record):
    """Chooses tasks by the pass rate of their latest group. A task that has not been tried is always taken."""

    min_pass_rate: float = Field(default=0.01, ge=0, le=1)
    """A task with a lower rate is passed over as too hard."""
    max_pass_rate: float = Field(default=0.99, ge=0, le=1)
    """A task with a higher rate is passed over as too easy."""
    retry_share: float = Field(default=0.1, ge=0, le=1)
    """The chance that such a task is taken all the same, since its rate changes as the policy learns."""
    weighting: Literal["equal", "variance"] = "equal"
    """With `variance`, a task with the rate p is taken with the chance 4p(1 - p), which favours rates near a half."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.min_pass_rate > self.max_pass_rate:
            raise ValueError("min_pass_rate is above max_pass_rate")
        return self
