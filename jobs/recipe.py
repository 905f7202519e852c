"""The schema of a recipe."""

from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from repairgym.actors.executor.config import ExecutorConfig
from repairgym.actors.learner.config import LearnerConfig
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.scorer.config import ScorerConfig
from repairgym.cluster.plan import Demand
from repairgym.envs.repair import EnvConfig
from repairgym.jobs.stages.kinds import (
    DemonstrationsStage,
    LineRewardStage,
    Name,
    PolicyStage,
    RewardModelStage,
    RlStage,
    SamplesStage,
    SequenceRewardStage,
    SftStage,
    Stage,
    TrainedStage,
)
from repairgym.rewards.registry import LearnedReward
from repairgym.tasks.replies import ReplyFormat
from repairgym.tasks.schema import Record

BASE = "base"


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

    @property
    def demands(self) -> list[Demand]:
        rollout, executor, scorer, learner = self.rollout, self.executor, self.scorer, self.learner
        return [
            Demand("rollout", rollout.workers, rollout.cpus, rollout.gpus),
            Demand("executor", executor.workers, executor.cpus),
            Demand("scorer", scorer.workers, scorer.cpus, scorer.gpus),
            Demand("learner", learner.ranks, learner.cpus, learner.gpus),
        ]

    def parent_of(self, name: str) -> str:
        """The stage whose model this one takes."""
        latest = self._earlier(name, PolicyStage)[-1:] or [BASE]
        return getattr(self.named_stages[name], "start_from", None) or latest[0]

    def data_of(self, name: str) -> str | None:
        """The stage that makes this one's training data."""
        stage = self.named_stages[name]
        if not isinstance(stage, SftStage | RewardModelStage):
            return None
        makers = self._earlier(name, DemonstrationsStage if isinstance(stage, SftStage) else SamplesStage)
        return stage.data or next(reversed(makers), None)

    def inputs_of(self, name: str) -> list[str]:
        """The stages that must finish before this one."""
        stage = self.named_stages[name]
        has_own_model = isinstance(stage, RewardModelStage) and stage.model is not None
        parent = BASE if has_own_model or isinstance(stage, DemonstrationsStage) else self.parent_of(name)
        models = [model for reward in _learned_rewards(stage) for model in reward.models.values()]
        return [parent, *(other for other in [self.data_of(name), *models] if other and other in self.named_stages)]

    def _earlier(self, name: str, kind: Any) -> list[str]:
        before = takewhile(lambda other: other != name, self.named_stages)
        return [other for other in before if isinstance(self.named_stages[other], kind)]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.model is None) == (self.scratch is None):
            raise ValueError("give either `model` or `scratch`")
        names = [BASE, "tasks", *(stage.name or stage.kind for stage in self.stages)]
        if taken := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"stages: the name {taken!r} is taken; give the stage another `name`")
        for name, stage in self.named_stages.items():
            starts = self._earlier(name, TrainedStage if isinstance(stage, RewardModelStage) else PolicyStage)
            if (parent := self.parent_of(name)) not in [BASE, *starts]:
                raise ValueError(f"stages.{name}.start_from: no earlier stage with a policy is called {parent!r}")
            self._check_data(name, stage)
            for role, model in (each for reward in _learned_rewards(stage) for each in reward.models.items()):
                kind = SequenceRewardStage if role == "sequence" else LineRewardStage
                if model in names and model not in self._earlier(name, kind):
                    raise ValueError(f"stages.{name}.rewards: {model!r} is not an earlier {role}_reward stage")
        return self

    def _check_data(self, name: str, stage: Stage) -> None:
        source = self.data_of(name)
        if isinstance(stage, SftStage) and source not in [None, *self._earlier(name, DemonstrationsStage)]:
            raise ValueError(f"stages.{name}.data: {source!r} is not an earlier demonstrations stage")
        if isinstance(stage, RewardModelStage):
            if source is None or source not in self._earlier(name, SamplesStage):
                raise ValueError(f"stages.{name}.data: a reward model needs an earlier samples stage")
            if getattr(stage, "labels", None) == "measured" and vars(self.named_stages[source])["measure"] != "all":
                raise ValueError(f"stages.{name}.labels: `measured` needs stages.{source}.measure=all")


def _learned_rewards(stage: Stage) -> list[LearnedReward]:
    return [r for r in stage.rewards if isinstance(r, LearnedReward)] if isinstance(stage, RlStage) else []
