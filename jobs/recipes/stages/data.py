"""The stages that make training data."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from repairgym.actors import FrozenModel
from repairgym.jobs.recipes.stages.base import ModelStage, Rewards, StageConfig
from repairgym.rewards import ExecutionReward, RewardConfig


class Teacher(FrozenModel):
    """A model that writes demonstrations."""

    attempts: int = Field(default=1, ge=1)
    """How many replies the teacher writes for each task. The first is greedy."""
    temperature: float = Field(default=0.7, gt=0)
    """The sampling temperature of the attempts after the first."""


class DemonstrationsStage(StageConfig):
    """Gathers replies for SFT to imitate, and keeps those that pass the tests."""

    kind: Literal["demonstrations"] = "demonstrations"
    teacher: Teacher | None = None
    """A model that writes demonstrations."""
    file: Path | None = None
    """A file of your own demonstrations, in the format of predictions. An agent's are trajectories."""
    references: bool = False
    """Whether a task with no demonstration uses its reference repair. With no `teacher` and no `file`, all do."""
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks the teacher and the references cover; by default all."""


class SamplesStage(ModelStage):
    """Samples patches and labels them by their tests, as data for the reward models."""

    kind: Literal["samples"] = "samples"
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks to sample for; by default all."""
    held_out_tasks: int | None = Field(default=None, ge=1)
    """How many held-out tasks to sample for, on which the reward models are judged; by default all."""
    group_size: int = Field(default=4, ge=2)
    """How many patches are sampled for each task."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature."""
    measure: Literal["none", "held_out", "all"] = "held_out"
    """Which tasks' patches are also tested without each span (a run of changed lines), to measure its effect."""
    max_dropped_share: float = Field(default=0.1, ge=0, le=1)
    """The stage stops when infrastructure failures have dropped more than this share of the tasks."""


class CandidatesStage(ModelStage):
    """Samples and scores replies, from which SFT takes the best and DPO takes pairs."""

    kind: Literal["candidates"] = "candidates"
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks to sample for; by default all."""
    group_size: int = Field(default=10, ge=1)
    """How many replies are sampled for each task."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature."""
    rewards: Rewards = (ExecutionReward(),)

    @property
    def scored_by(self) -> tuple[RewardConfig, ...]:
        return self.rewards
