"""The stages that train reward models."""

from typing import Literal

from pydantic import Field

from repairgym.actors.learner.config import RankingConfig, SpanRankingConfig
from repairgym.jobs.recipes.stages.base import Earlier, StageConfig
from repairgym.jobs.recipes.stages.data import SamplesStage
from repairgym.jobs.recipes.stages.rl import RlStage
from repairgym.jobs.recipes.stages.supervised import OwnModelStage
from repairgym.rewards import Change, Reads, Target


class RewardModelStage(OwnModelStage):
    """A stage that trains a reward model."""

    output = "reward model"
    starts_from = ("policy", "reward model", "editor")
    objective: RankingConfig = RankingConfig()
    reads: Reads = "diff"
    """What the reward model sees beside the change: nothing, the description, or that and the buggy code."""
    change: Change = "diff"
    """Whether the reward model sees a change as a diff, or as the code that results from it."""

    @property
    def data_kinds(self) -> tuple[str, ...]:
        return ("samples",)

    def held_out_stage(self, earlier: Earlier) -> str | None:
        samples = [name for name, stage in earlier.items() if stage.kind == "samples"]
        return self.data if self.data in samples else next(reversed(samples), None)

    def check(self, earlier: Earlier) -> None:
        super().check(earlier)
        if self.held_out_stage(earlier) is None:
            raise ValueError("data: it also needs an earlier samples stage, on whose held-out patches it is judged")
        parent = earlier.get(self.parent(earlier))
        if self.objective.keep_head and not self.model and (parent is None or parent.kind != self.kind):
            raise ValueError(f"keep_head: `start_from` must name an earlier {self.kind} stage")

    def _check_data(self, source: StageConfig | None) -> None:
        if not isinstance(source, RlStage):
            super()._check_data(source)
        elif not source.audit.keep_samples:
            raise ValueError(f"data: to learn from its audit, set stages.{source.label}.audit.keep_samples=true")


class SequenceRewardStage(RewardModelStage):
    """Trains R_seq, the reward model that scores a whole patch."""

    kind: Literal["sequence_reward"] = "sequence_reward"
    target: Target = Target()
    """The score that the reward model learns to give each patch."""
    calibration_share: float = Field(default=0, ge=0, lt=1)
    """The share of its tasks on which its scores are calibrated, by Platt scaling."""
    calibrate_in_sample: bool = False
    """Trains on those tasks too. No data is lost, but a model that has overfitted them is then too sure of itself."""


class LineRewardStage(RewardModelStage):
    """Trains R_line, the reward model that scores each span of a patch."""

    kind: Literal["line_reward"] = "line_reward"
    objective: SpanRankingConfig = SpanRankingConfig()
    labels: Literal["cascade", "measured"] = "cascade"
    """Where the spans' labels come from: BoostAPR's cascade of rules, or tests of each patch without each span."""

    def check(self, earlier: Earlier) -> None:
        super().check(earlier)
        source = earlier[str(self.data_stage(earlier))]
        if self.labels == "measured" and isinstance(source, SamplesStage) and source.measure != "all":
            raise ValueError(f"labels: `measured` needs stages.{source.label}.measure=all")
        if self.labels == "measured" and isinstance(source, RlStage) and "measured" not in source.features:
            raise ValueError(f"labels: `measured` needs a reward of {source.label} with `measured: true`")
