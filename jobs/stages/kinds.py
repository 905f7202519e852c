"""The schema of each kind of stage."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from repairgym.actors.learner.config import (
    DpoConfig,
    GrpoConfig,
    ObjectiveConfig,
    Optimization,
    PpoConfig,
    RankingConfig,
    SftConfig,
)
from repairgym.actors.rollout.frozen import FrozenModel
from repairgym.jobs.audit import AuditConfig
from repairgym.rewards.examples import Change, Reads, Target
from repairgym.rewards.registry import ExecutionReward, LearnedReward, RewardConfig
from repairgym.rewards.rules import CreditRule
from repairgym.tasks.schema import Record

Name = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]


class _Stage(Record):
    name: Name | None = None
    """By default its kind."""


class Teacher(FrozenModel):
    attempts: int = Field(default=1, ge=1)
    """For each task. The first is greedy."""
    temperature: float = Field(default=0.7, gt=0)
    """For the attempts after the first."""


class DemonstrationsStage(_Stage):
    kind: Literal["demonstrations"] = "demonstrations"
    teacher: Teacher | None = None
    """A model that writes them."""
    file: Path | None = None
    """The user's own, as predictions."""
    references: bool = False
    """Tasks that are left without one lend their reference repair. With no teacher and no file, all do."""
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks the teacher and the references cover; by default all."""


class _UsesModel(_Stage):
    start_from: Name | None = None
    """The stage whose model it takes; by default the latest policy. A reward model may start from another."""


class SamplesStage(_UsesModel):
    kind: Literal["samples"] = "samples"
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks; by default all."""
    held_out_tasks: int | None = Field(default=None, ge=1)
    """How many held-out tasks, on which the reward models are judged; by default all."""
    group_size: int = Field(default=4, ge=2)
    """Patches for each task."""
    temperature: float = Field(default=1.0, gt=0)
    """Of its samples."""
    measure: Literal["none", "held_out", "all"] = "held_out"
    """Whose patches are also run without each span."""
    max_dropped_share: float = Field(default=0.1, ge=0, le=1)
    """The stage stops when failures of ours have cost more than this share of the tasks."""


class _Trains(_UsesModel):
    batch_tasks: int = Field(default=8, ge=1)
    """Tasks, or examples, in each step."""
    checkpoint_every: int = Field(default=50, ge=1)
    """In steps. There is also one at the end."""


class _Supervised(_Trains):
    steps: int | None = Field(default=None, ge=1)
    """Give this or `epochs`."""
    epochs: float | None = Field(default=None, gt=0)
    """With `steps` too, it ends at whichever comes first."""
    data: Name | None = None
    """The stage that made its data; by default the latest one of the right kind."""

    def count_steps(self, num_items: int) -> int:
        by_epochs = self.epochs and math.ceil(self.epochs * num_items / self.batch_tasks)
        return int(min(filter(None, [self.steps, by_epochs])))

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("give `steps` or `epochs`")
        return self


class SftStage(_Supervised, SftConfig):  # type: ignore[misc]
    demonstrations: int | None = Field(default=None, ge=1)
    """How many to learn from; by default all. With no stage to make them, they are the tasks' reference repairs."""
    min_reward: float = 1.0
    """From a `candidates` stage it learns each task's best sample, if that has this reward."""


class DpoStage(_Supervised, DpoConfig):  # type: ignore[misc]
    pairs: Literal["best_worst", "teacher_student", "correct_wrong"] = "best_worst"
    """The best and worst candidate; the task's own demonstration and a candidate; or its two kinds of feedback."""


class _MayBringModel(_Supervised):
    model: str | None = None
    """A Hugging Face name or folder to start from, in place of a stage's."""

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if self.model is not None and self.start_from is not None:
            raise ValueError("give `model` or `start_from`, not both")
        return self


class EditorStage(_MayBringModel, Optimization):  # type: ignore[misc]
    kind: Literal["editor"] = "editor"
    feedback: Literal["both", "correct"] = "both"
    """`correct` leaves out the wrong feedback, and so makes an editor that is not faithful."""
    keywords: bool = False
    """The first of the paper's two phases: each target begins with [Correct] or [Wrong]."""


class _RewardModelStage(_MayBringModel, RankingConfig):  # type: ignore[misc]
    reads: Reads = "diff"
    """What it sees beside the change: nothing, the description, or that and the buggy code."""
    change: Change = "diff"
    """Whether it sees a change as a diff, or as the files that it leaves."""


class SequenceRewardStage(_RewardModelStage):
    kind: Literal["sequence_reward"] = "sequence_reward"
    target: Target = Target()
    """The score that it learns to give."""


class LineRewardStage(_RewardModelStage):
    kind: Literal["line_reward"] = "line_reward"
    regression: float = Field(default=0.0, ge=0)
    """The weight of the squared error, beside the ranking loss."""
    labels: Literal["cascade", "measured"] = "cascade"
    """From BoostAPR's rules, or from running each patch without each span."""


class _Scored(_UsesModel):
    rewards: tuple[RewardConfig, ...] = Field(default=(ExecutionReward(),), min_length=1)
    """Their weighted sum is the reward."""

    @model_validator(mode="after")
    def _rewards_have_their_own_names(self) -> Self:
        if len({reward.label for reward in self.rewards}) < len(self.rewards):
            raise ValueError("rewards: give rewards of one kind a `name` each")
        return self


class CandidatesStage(_Scored):
    kind: Literal["candidates"] = "candidates"
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks; by default all."""
    group_size: int = Field(default=10, ge=1)
    """Replies for each task."""
    temperature: float = Field(default=1.0, gt=0)
    """Of its samples."""


class _RlStage(_Trains, _Scored):
    group_size: int = Field(default=8, ge=1)
    """Samples for each task."""
    audit: AuditConfig = AuditConfig()
    """Checks a learned reward against the tests."""
    max_staleness: int = Field(default=0, ge=0)
    """How many steps sampling may run ahead of learning."""
    max_dropped_share: float = Field(default=0.1, ge=0, le=1)
    """The run stops when failures of ours have cost more than this share of the groups."""
    max_void_share: float = Field(default=1, ge=0, le=1)
    """The run stops, before it learns from a step, when more than this share of the step's tested samples are void."""


class PpoStage(_RlStage, PpoConfig):
    pass


class GrpoStage(_RlStage, GrpoConfig):
    group_size: int = Field(default=8, ge=2)
    """Samples for each task."""


class RllibStage(_UsesModel):
    kind: Literal["rllib"] = "rllib"
    steps: int = Field(ge=1)
    """RLlib's training iterations."""
    batch_tasks: int = Field(default=128, ge=2)
    """Episodes in each step, one for each task."""
    temperature: float = Field(default=1.0, gt=0)
    """Of its samples."""
    lr: float = Field(default=1e-5, gt=0)
    """The learning rate, which is constant."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each step's episodes."""
    clip: float = Field(default=0.2, gt=0)
    """How far an action's probability ratio may leave 1 and still gain."""
    value_coefficient: float = Field(default=0.1, ge=0)
    """The weight of the value loss."""
    partial_credit: float = Field(default=1.0, ge=0, le=1)
    """A failing repair gets this times the share of tests that it passes."""
    credit_for: CreditRule = "fail_to_pass"
    """Which tests count: those that a task lists as `fail_to_pass`, provided that no other fails, or `all`."""


RlStage = PpoStage | GrpoStage
PolicyStage = SftStage | DpoStage | RlStage | RllibStage
RewardModelStage = SequenceRewardStage | LineRewardStage
TrainedStage = SftStage | DpoStage | RlStage | RewardModelStage | EditorStage
ScoredStage = RlStage | CandidatesStage
Stage = TrainedStage | RllibStage | DemonstrationsStage | SamplesStage | CandidatesStage


def makers_for(stage: Stage) -> Any:
    """The kind of stage that can make this one's training data, if any can."""
    if isinstance(stage, SftStage):
        return DemonstrationsStage | CandidatesStage
    if isinstance(stage, DpoStage) and stage.pairs != "correct_wrong":
        return CandidatesStage
    return SamplesStage if isinstance(stage, RewardModelStage) else None


def learned_rewards(stage: Stage) -> list[LearnedReward]:
    return [r for r in stage.rewards if isinstance(r, LearnedReward)] if isinstance(stage, ScoredStage) else []


def objective_of(stage: TrainedStage, num_items: int) -> ObjectiveConfig:
    """The part of a stage that the learner needs."""
    kind = next(
        (kind for kind in (DpoConfig, PpoConfig, GrpoConfig, RankingConfig) if isinstance(stage, kind)), SftConfig
    )
    steps = stage.steps if isinstance(stage, RlStage) else stage.count_steps(num_items)
    return kind.model_validate(
        {name: getattr(stage, name) for name in kind.model_fields if name != "kind"} | {"steps": steps}
    )
