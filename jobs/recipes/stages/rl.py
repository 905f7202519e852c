"""The stages that train the policy on its own episodes."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from repairgym.actors.learner.config import GrpoConfig, PpoConfig
from repairgym.common import InputError
from repairgym.jobs.recipes.controls import AuditConfig, CurriculumConfig, ValidationConfig
from repairgym.jobs.recipes.stages.base import ModelStage, Rewards, Validation
from repairgym.jobs.recipes.stages.trained import TrainedStage
from repairgym.rewards import CreditRule, ExecutionReward, RewardConfig

Preset = Literal["dapo", "dr_grpo", "rloo", "gspo", "cispo"]
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"clip_high": 0.28, "skip_tied_groups": True, "max_refills": 3, "mask_cut_off": True, "kl_coefficient": 0},
    "dr_grpo": {"advantage": "centered", "loss_average": "sum", "kl_coefficient": 0},
    "rloo": {"advantage": "leave_one_out", "loss_average": "sum"},
    "gspo": {"policy_loss": "gspo", "loss_average": "sequence", "clip": 3e-4, "clip_high": 4e-4, "kl_coefficient": 0},
    "cispo": {"policy_loss": "cispo", "clip_high": 4.0, "kl_coefficient": 0},
}


class RlStage(TrainedStage):
    """A stage that trains the policy on its own episodes."""

    output = "policy"
    objective: PpoConfig | GrpoConfig
    steps: int = Field(ge=1)
    """The number of steps, each of which takes one batch."""
    rewards: Rewards = (ExecutionReward(),)
    validation: Validation = None
    group_size: int = Field(default=8, ge=1)
    """How many episodes are sampled for each task."""
    audit: AuditConfig = AuditConfig()
    """Checks a learned reward against the tests."""
    curriculum: CurriculumConfig | None = None
    """Passes over the tasks that have proved too easy or too hard."""
    max_refills: int = Field(default=0, ge=0)
    """DAPO's dynamic sampling: up to this many more batches are sampled, to replace a step's tied groups."""
    mask_cut_off: bool = False
    """Leaves an episode out of its group if its last reply reached the token limit."""
    strict: bool = True
    """Tests a patch exactly as written, as evaluation does. With `false`, slips in its format are first corrected."""
    max_staleness: int = Field(default=0, ge=0)
    """How many steps sampling may run ahead of learning."""
    carry_over: bool = False
    """Each step trains on the groups that finish first, and slow ones go to a later step, within `max_staleness`."""
    max_dropped_share: float = Field(default=0.1, ge=0, le=1)
    """The run stops when infrastructure failures have dropped more than this share of the groups."""
    max_void_share: float = Field(default=1, ge=0, le=1)
    """The run stops before an update if more than this share of the step's test runs are void (not to be trusted)."""

    @property
    def scored_by(self) -> tuple[RewardConfig, ...]:
        return self.rewards

    @property
    def validated_by(self) -> ValidationConfig | None:
        return self.validation

    @property
    def features(self) -> set[str]:
        used = {"keep_samples": self.audit.keep_samples, "self_distillation": self.objective.self_distillation}
        return super().features | {name for name, is_used in used.items() if is_used}

    @property
    def tested_share(self) -> float:
        """The share of its groups whose tests are run. Unless something needs verdicts, it is only the audit's."""
        needs_verdicts = self.objective.self_distillation or any(reward.needs_verdict for reward in self.rewards)
        return 1 if needs_verdicts else self.audit.share

    def count_steps(self, num_items: int) -> int:
        return self.steps

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.carry_over and self.max_staleness < 2:
            raise ValueError("carry_over: it needs a max_staleness of at least 2")
        if self.max_refills and self.group_size == 1:
            raise ValueError("max_refills: a group of one is always tied, so it needs a group_size of at least 2")
        return self


class PpoStage(RlStage):
    """Proximal policy optimisation, with a critic."""

    kind: Literal["ppo"] = "ppo"
    objective: PpoConfig = PpoConfig()

    def check_signal(self) -> None:
        """Raises for settings under which the policy cannot learn. They do not keep a stored recipe from opening."""
        if self.objective.center == "group" and self.group_size == 1:
            remedy = "raise group_size, or use `center: batch`"
            raise InputError(f"stages.{self.label}.center: centering a group of one erases its reward; {remedy}")


class GrpoStage(RlStage):
    """Group relative policy optimisation, which compares the episodes of one task and needs no critic."""

    kind: Literal["grpo"] = "grpo"
    objective: GrpoConfig = GrpoConfig()
    group_size: int = Field(default=8, ge=2)
    """How many episodes are sampled for each task."""
    preset: Preset | None = None
    """A published variant, which gives its values to the settings that the stage does not have itself."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: Any) -> Any:
        return PRESETS.get(str(data.get("preset")), {}) | data if isinstance(data, dict) else data


class RllibStage(ModelStage):
    """Trains a small policy with RLlib's PPO, as a baseline."""

    output = "policy"
    kind: Literal["rllib"] = "rllib"
    steps: int = Field(ge=1)
    """How many of RLlib's training iterations to run."""
    batch_tasks: int = Field(default=128, ge=2)
    """How many episodes each step takes, one for each task."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature."""
    lr: float = Field(default=1e-5, gt=0)
    """The learning rate, which is constant."""
    epochs: int = Field(default=1, ge=1)
    """How many passes are made over each step's episodes."""
    clip: float = Field(default=0.2, gt=0)
    """PPO's clipping range: how far an action's probability ratio may move from 1 and still improve the loss."""
    value_coefficient: float = Field(default=0.1, ge=0)
    """The weight of the value loss."""
    partial_credit: float = Field(default=1.0, ge=0, le=1)
    """The reward of a failing repair is this times the share of tests that it passes."""
    credit_for: CreditRule = "fixed"
    """Which tests earn partial credit, as for the `execution` reward."""
    checkpoint_every: int = Field(default=50, ge=1)
    """The number of steps between checkpoints. One is also saved at the end."""
