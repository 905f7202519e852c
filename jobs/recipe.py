"""The schema of a recipe."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from repairgym.actors.executor.config import ExecutorConfig
from repairgym.actors.learner.config import GrpoConfig, LearnerConfig, ObjectiveConfig, PpoConfig, SftConfig
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.scorer.config import ScorerConfig
from repairgym.envs.repair import EnvConfig
from repairgym.rewards.registry import ExecutionReward, RewardConfig
from repairgym.tasks.replies import ReplyFormat
from repairgym.tasks.schema import Record

BASE = "base"
Name = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]


class ScratchModel(Record):
    """A small Llama with random weights."""

    width: int = Field(default=128, ge=8)
    layers: int = Field(default=4, ge=1)
    heads: int = Field(default=4, ge=1)
    vocabulary: int = Field(default=1024, ge=258)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        return self


class TasksConfig(Record):
    train: str
    held_out: Annotated[float, Field(gt=0)] | str = Field(default=0.1, union_mode="left_to_right")
    """How many of `train` to hold out (below 1, a share), or a source of its own."""
    inject: int | None = Field(default=None, ge=1)
    """Treats `train` and `held_out` as correct programs, and makes up to this many buggy tasks of each."""
    benchmarks: dict[Name, str] = Field(default_factory=dict)
    """More sources that every stage is evaluated on."""


class BaseStage(Record):
    formats: tuple[ReplyFormat, ...] = Field(default=("whole", "edits", "diff"), min_length=1)
    """The untrained model is scored in whichever of these does best on `trial_tasks` training tasks."""
    trial_tasks: int = Field(default=32, ge=1)


class _Stage(Record):
    name: Name | None = None
    """By default its kind."""
    start_from: Name | None = None
    """The stage whose model it starts from; by default the one before."""
    batch_tasks: int = Field(default=8, ge=1)
    checkpoint_every: int = Field(default=50, ge=1)


class SftStage(_Stage, SftConfig):
    demonstrations: int | None = Field(default=None, ge=1)
    """How many training tasks lend their reference repair; by default all that have one."""


class _RlStage(_Stage):
    group_size: int = Field(default=8, ge=1)
    """Samples for each task."""
    rewards: tuple[RewardConfig, ...] = Field(default=(ExecutionReward(),), min_length=1)
    max_staleness: int = Field(default=0, ge=0)
    """How many steps sampling may run ahead of learning."""
    max_dropped_share: float = Field(default=0.1, ge=0, le=1)
    """The run stops when failures of ours have cost more than this share of the groups."""

    @model_validator(mode="after")
    def _rewards_have_their_own_names(self) -> Self:
        if len({reward.label for reward in self.rewards}) < len(self.rewards):
            raise ValueError("rewards: give rewards of one kind a `name` each")
        return self


class PpoStage(_RlStage, PpoConfig):
    pass


class GrpoStage(_RlStage, GrpoConfig):
    group_size: int = Field(default=8, ge=2)


RlStage = PpoStage | GrpoStage
Stage = SftStage | PpoStage | GrpoStage


class ClusterConfig(Record):
    address: str | None = None
    """A Ray cluster to join. By default RAY_ADDRESS, or else a Ray of the run's own."""
    dashboard: bool = False
    """Whether a Ray of the run's own serves its dashboard."""


class LoggingConfig(Record):
    tensorboard: bool = True
    wandb_project: str | None = None
    groups_per_step: int = Field(default=4, ge=0)
    """How many of each step's groups go to `samples.jsonl`."""


class Recipe(Record):
    version: Literal[1] = 1
    run_dir: Path
    seed: int = Field(default=0, ge=0)
    model: str | None = None
    """A Hugging Face name or folder."""
    scratch: ScratchModel | None = None
    """In place of `model`."""
    tasks: TasksConfig
    env: EnvConfig = EnvConfig()
    base: BaseStage = BaseStage()
    stages: tuple[Annotated[Stage, Field(discriminator="kind")], ...] = Field(min_length=1)
    rollout: RolloutConfig = RolloutConfig()
    executor: ExecutorConfig = ExecutorConfig()
    scorer: ScorerConfig = ScorerConfig()
    learner: LearnerConfig = LearnerConfig()
    cluster: ClusterConfig = ClusterConfig()
    logging: LoggingConfig = LoggingConfig()

    @property
    def named_stages(self) -> dict[str, Stage]:
        return {stage.name or stage.kind: stage for stage in self.stages}

    def parent_of(self, name: str) -> str:
        names = [BASE, *self.named_stages]
        return self.named_stages[name].start_from or names[names.index(name) - 1]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.model is None) == (self.scratch is None):
            raise ValueError("give either `model` or `scratch`")
        seen = [BASE]
        for stage in self.stages:
            name = stage.name or stage.kind
            if name in (*seen, "tasks"):
                raise ValueError(f"stages: the name {name!r} is taken; give the stage another `name`")
            if stage.start_from not in (None, *seen):
                raise ValueError(f"stages.{name}.start_from: no earlier stage is called {stage.start_from!r}")
            seen.append(name)
        return self


def objective_of(stage: Stage) -> ObjectiveConfig:
    """The part of a stage that the learner needs."""
    kind = next(kind for kind in (SftConfig, PpoConfig, GrpoConfig) if isinstance(stage, kind))
    return kind(**{name: getattr(stage, name) for name in kind.model_fields})
