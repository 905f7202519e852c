"""The kinds of stage: the settings of each, which earlier stages it takes its inputs from, and how it checks them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from repairgym.actors import FrozenModel, ObjectiveConfig, SftConfig
from repairgym.actors.learner.config import DpoConfig, GrpoConfig, Optimization, PpoConfig, RankingConfig
from repairgym.common import InputError
from repairgym.common.schema import Record
from repairgym.jobs.recipes.controls import AuditConfig, CurriculumConfig, ValidationConfig
from repairgym.jobs.recipes.presets import PRESETS, Preset
from repairgym.rewards import Change, CreditRule, ExecutionReward, Reads, RewardConfig, Target

Name = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]
BASE = "base"
"""The name of the stage that scores the untrained model."""
Earlier = Mapping[str, "Stage"]
"""The stages that come before a given one, by name."""


class _Stage(Record):
    """A step of a recipe. Its `output` says what later stages can take from it."""

    output: ClassVar[Literal["policy", "editor", "reward model", "data"]] = "data"
    name: Name | None = None
    """The name by which other stages, overrides and `--stage` refer to this stage. By default its kind."""

    @property
    def label(self) -> str:
        return self.name or str(vars(self)["kind"])

    @property
    def features(self) -> set[str]:
        """Its kind and those of its parts, by which a recipe tells whether it suits patches or feedback."""
        return {vars(self)["kind"]}

    @property
    def reward_models(self) -> list[tuple[str, str]]:
        """The role and the name of each learned reward model that it scores with."""
        return []

    def parent(self, earlier: Earlier) -> str:
        """The stage whose model it takes."""
        return BASE

    def data_stage(self, earlier: Earlier) -> str | None:
        """The stage that makes its training data."""
        return None

    def held_out_stage(self, earlier: Earlier) -> str | None:
        """The `samples` stage on whose held-out patches its reward model is judged."""
        return None

    def check(self, earlier: Earlier) -> None:
        """Raises ValueError, naming the setting at fault, unless the earlier stages give what it needs."""


class Teacher(FrozenModel):
    """A model that writes demonstrations."""

    attempts: int = Field(default=1, ge=1)
    """How many replies the teacher writes for each task. The first is greedy."""
    temperature: float = Field(default=0.7, gt=0)
    """The sampling temperature of the attempts after the first."""


class DemonstrationsStage(_Stage):
    """Gathers replies for SFT to imitate, and keeps those that pass the tests."""

    kind: Literal["demonstrations"] = "demonstrations"
    teacher: Teacher | None = None
    """A model that writes demonstrations."""
    file: Path | None = None
    """A file of your own demonstrations, in the format of predictions."""
    references: bool = False
    """Whether a task with no demonstration uses its reference repair. With no `teacher` and no `file`, all do."""
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks the teacher and the references cover; by default all."""


class _UsesModel(_Stage):
    """A stage that samples from a model or trains one."""

    starts_from: ClassVar[tuple[str, ...]] = ("policy",)
    """The outputs that it can start from. The first is the default."""
    start_from: Name | None = None
    """The earlier stage whose model this one starts from; by default the latest policy (or editor, for an editor)."""

    def parent(self, earlier: Earlier) -> str:
        usual = [name for name, stage in earlier.items() if stage.output == self.starts_from[0]]
        return BASE if vars(self).get("model") else self.start_from or [BASE, *usual][-1]

    def check(self, earlier: Earlier) -> None:
        parent, wanted = self.parent(earlier), "an editor" if self.output == "editor" else "a policy"
        if parent != BASE and (parent not in earlier or earlier[parent].output not in self.starts_from):
            raise ValueError(f"start_from: no earlier stage with {wanted} is called {parent!r}")


class SamplesStage(_UsesModel):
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


class _Trains(_UsesModel):
    """A stage that runs the training loop."""

    objective_type: ClassVar[type[ObjectiveConfig]] = SftConfig
    batch_tasks: int = Field(default=8, ge=1)
    """How many tasks, or examples, each training step takes."""
    checkpoint_every: int = Field(default=50, ge=1)
    """The number of steps between checkpoints. One is also saved at the end."""

    def count_steps(self, num_items: int) -> int:
        return int(vars(self)["steps"])

    def objective(self, num_items: int) -> ObjectiveConfig:
        """The settings that the learner needs, for a data set of this size."""
        settings = {name: getattr(self, name) for name in self.objective_type.model_fields if name != "kind"}
        return self.objective_type.model_validate(settings | {"steps": self.count_steps(num_items)})


class _Supervised(_Trains):
    """A stage that trains on stored text."""

    steps: int | None = Field(default=None, ge=1)
    """How many steps to train for. Give this or `epochs`."""
    epochs: float | None = Field(default=None, gt=0)
    """How many passes to make over the data. With `steps` too, training ends at whichever comes first."""
    data: Name | None = None
    """The earlier stage that makes the training data; by default the latest one of the right kind."""

    @property
    def data_kinds(self) -> tuple[str, ...]:
        """The kinds of stage that can make its data. With none, it learns from the tasks' own feedback."""
        return ()

    def data_stage(self, earlier: Earlier) -> str | None:
        suitable = [name for name, stage in earlier.items() if stage.kind in self.data_kinds]
        return (self.data or next(reversed(suitable), None)) if self.data_kinds else None

    def check(self, earlier: Earlier) -> None:
        super().check(earlier)
        if self.data and not self.data_kinds:
            raise ValueError("data: this stage learns from the tasks' own feedback")
        source = earlier.get(self.data_stage(earlier) or "")
        is_needed = self.data or self.objective_type is not SftConfig  # SFT can learn from the tasks' references.
        if self.data_kinds and is_needed:
            self._check_data(source)

    def _check_data(self, source: "Stage | None") -> None:
        if source is None or source.kind not in self.data_kinds:
            problem = f"{self.data!r} is not" if self.data else "it needs"
            raise ValueError(f"data: {problem} an earlier {' stage or '.join(self.data_kinds)} stage")

    def count_steps(self, num_items: int) -> int:
        by_epochs = self.epochs and math.ceil(self.epochs * num_items / self.batch_tasks)
        return int(min(filter(None, [self.steps, by_epochs])))

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("give `steps` or `epochs`")
        return self


class _TrainsPolicy(_Trains):
    """A stage that trains the policy."""

    output = "policy"
    validation: ValidationConfig | None = None
    """Evaluates the policy during training, to keep its best checkpoint or to stop early."""


class SftStage(_Supervised, _TrainsPolicy, SftConfig):  # type: ignore[misc]
    """Supervised fine-tuning of the policy on demonstrations."""

    demonstrations: int | None = Field(default=None, ge=1)
    """How many demonstrations to learn from; by default all. With no `data` stage, they are reference repairs."""
    min_reward: float = 1.0
    """With data from a `candidates` stage, the least reward that a task's best sample needs to be learnt."""

    @property
    def data_kinds(self) -> tuple[str, ...]:
        return "demonstrations", "candidates"


class DpoStage(_Supervised, _TrainsPolicy, DpoConfig):  # type: ignore[misc]
    """Direct preference optimisation of the policy, on pairs of a better and a worse reply."""

    objective_type = DpoConfig
    pairs: Literal["best_worst", "teacher_student", "correct_wrong"] = "best_worst"
    """What is paired: the best and worst candidate, the reference and a candidate, or correct and wrong feedback."""

    @property
    def features(self) -> set[str]:
        return {self.kind, self.pairs}

    @property
    def data_kinds(self) -> tuple[str, ...]:
        return () if self.pairs == "correct_wrong" else ("candidates",)


class _HasOwnModel(_Supervised):
    """A stage that trains another model than the policy."""

    model: str | None = None
    """A Hugging Face name or folder to start from, in place of an earlier stage's model."""

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if self.model is not None and self.start_from is not None:
            raise ValueError("give `model` or `start_from`, not both")
        return self


class EditorStage(_HasOwnModel, Optimization):  # type: ignore[misc]
    """Trains the editor that follows the policy's feedback."""

    output = "editor"
    starts_from = ("editor",)
    kind: Literal["editor"] = "editor"
    feedback: Literal["both", "correct"] = "both"
    """The feedback to train on. `correct` omits the wrong kind, so the editor is not taught to follow bad advice."""
    keywords: bool = False
    """Whether each target begins with [Correct] or [Wrong], as in the first phase of Coffee-Gym's training."""

    def check(self, earlier: Earlier) -> None:
        if any(stage.output != "editor" for stage in earlier.values()):
            raise ValueError("kind: editor stages come before all others")
        super().check(earlier)


class _RewardModelStage(_HasOwnModel, RankingConfig):  # type: ignore[misc]
    """A stage that trains a reward model."""

    output = "reward model"
    objective_type = RankingConfig
    starts_from = ("policy", "reward model", "editor")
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
        if (
            self.keep_head
            and not self.model
            and getattr(earlier.get(self.parent(earlier)), "kind", "") != vars(self)["kind"]
        ):
            raise ValueError(f"keep_head: `start_from` must name an earlier {vars(self)['kind']} stage")

    def _check_data(self, source: "Stage | None") -> None:
        if not isinstance(source, _RlStage):
            super()._check_data(source)
        elif not source.audit.keep_samples:
            raise ValueError(f"data: to learn from its audit, set stages.{source.label}.audit.keep_samples=true")


class SequenceRewardStage(_RewardModelStage):
    """Trains R_seq, the reward model that scores a whole patch."""

    kind: Literal["sequence_reward"] = "sequence_reward"
    target: Target = Target()
    """The score that the reward model learns to give each patch."""
    calibration_share: float = Field(default=0, ge=0, lt=1)
    """The share of its tasks on which its scores are calibrated, by Platt scaling."""
    calibrate_in_sample: bool = False
    """Trains on those tasks too. No data is lost, but a model that has overfitted them is then too sure of itself."""


class LineRewardStage(_RewardModelStage):
    """Trains R_line, the reward model that scores each span of a patch."""

    kind: Literal["line_reward"] = "line_reward"
    regression: float = Field(default=0.0, ge=0)
    """The weight of the squared error, beside the ranking loss."""
    labels: Literal["cascade", "measured"] = "cascade"
    """Where the spans' labels come from: BoostAPR's cascade of rules, or tests of each patch without each span."""

    def check(self, earlier: Earlier) -> None:
        super().check(earlier)
        source = earlier[str(self.data_stage(earlier))]
        if self.labels == "measured" and isinstance(source, SamplesStage) and source.measure != "all":
            raise ValueError(f"labels: `measured` needs stages.{source.label}.measure=all")
        if self.labels == "measured" and isinstance(source, _RlStage) and "measured" not in source.features:
            raise ValueError(f"labels: `measured` needs a reward of {source.label} with `measured: true`")


class _Scored(_UsesModel):
    """A stage that rewards the policy's episodes."""

    rewards: tuple[RewardConfig, ...] = Field(default=(ExecutionReward(),), min_length=1)
    """The rewards of an episode. Their weighted sum is its total reward."""

    @property
    def features(self) -> set[str]:
        measured = {"measured" for reward in self.rewards if reward.needs_effects}
        covered = {"by_coverage" for reward in self.rewards if reward.needs_coverage}
        return super().features | {reward.kind for reward in self.rewards} | measured | covered

    @property
    def reward_models(self) -> list[tuple[str, str]]:
        return [each for reward in self.rewards for each in reward.models.items()]

    @model_validator(mode="after")
    def _rewards_have_their_own_names(self) -> Self:
        if len({reward.label for reward in self.rewards}) < len(self.rewards):
            raise ValueError("rewards: give rewards of one kind a `name` each")
        return self


class CandidatesStage(_Scored):
    """Samples and scores replies, from which SFT takes the best and DPO takes pairs."""

    kind: Literal["candidates"] = "candidates"
    tasks: int | None = Field(default=None, ge=1)
    """How many training tasks to sample for; by default all."""
    group_size: int = Field(default=10, ge=1)
    """How many replies are sampled for each task."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature."""


class _RlStage(_TrainsPolicy, _Scored):
    """A stage that trains the policy on its own episodes."""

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
    def features(self) -> set[str]:
        used = {"keep_samples": self.audit.keep_samples, "self_distillation": vars(self)["self_distillation"]}
        return super().features | {name for name, is_used in used.items() if is_used}

    @model_validator(mode="after")
    def _has_room_to_carry_over(self) -> Self:
        if self.carry_over and self.max_staleness < 2:
            raise ValueError("carry_over: it needs a max_staleness of at least 2")
        return self

    @model_validator(mode="after")
    def _can_refill(self) -> Self:
        if self.max_refills and self.group_size == 1:
            raise ValueError("max_refills: a group of one is always tied, so it needs a group_size of at least 2")
        return self


class PpoStage(_RlStage, PpoConfig):
    """Proximal policy optimisation, with a critic."""

    objective_type = PpoConfig

    def check_signal(self) -> None:
        """Raises for settings under which the policy cannot learn. They do not keep a stored recipe from opening."""
        if self.center == "group" and self.group_size == 1:
            remedy = "raise group_size, or use `center: batch`"
            raise InputError(f"stages.{self.label}.center: centering a group of one erases its reward; {remedy}")


class GrpoStage(_RlStage, GrpoConfig):
    """Group relative policy optimisation, which compares the episodes of one task and needs no critic."""

    objective_type = GrpoConfig
    group_size: int = Field(default=8, ge=2)
    """How many episodes are sampled for each task."""
    preset: Preset | None = None
    """A published variant, which gives its values to the settings that the stage does not have itself."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: Any) -> Any:
        return PRESETS.get(str(data.get("preset")), {}) | data if isinstance(data, dict) else data


class RllibStage(_UsesModel):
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


RlStage = PpoStage | GrpoStage
RewardModelStage = SequenceRewardStage | LineRewardStage
TrainedStage = SftStage | DpoStage | RlStage | RewardModelStage | EditorStage
ScoredStage = RlStage | CandidatesStage
Stage = TrainedStage | RllibStage | DemonstrationsStage | SamplesStage | CandidatesStage
