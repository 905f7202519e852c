"""The stages that train the policy or an editor on stored text."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from repairgym.actors.learner.config import DpoConfig, SftConfig
from repairgym.jobs.recipes.controls import ValidationConfig
from repairgym.jobs.recipes.stages.base import BASE, Earlier, Name, StageConfig, Validation
from repairgym.jobs.recipes.stages.trained import TrainedStage


class SupervisedStage(TrainedStage):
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
        return self.data or next(reversed(suitable), None)

    def check(self, earlier: Earlier) -> None:
        super().check(earlier)
        if self.data_kinds:
            self._check_data(earlier.get(self.data_stage(earlier) or ""))
        elif self.data:
            raise ValueError("data: this stage learns from the tasks' own feedback")

    def _check_data(self, source: StageConfig | None) -> None:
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


class _PolicyStage(SupervisedStage):
    """A stage that trains the policy on stored replies."""

    output = "policy"
    validation: Validation = None

    @property
    def validated_by(self) -> ValidationConfig | None:
        return self.validation


class SftStage(_PolicyStage):
    """Supervised fine-tuning of the policy on demonstrations."""

    kind: Literal["sft"] = "sft"
    objective: SftConfig = SftConfig()
    demonstrations: int | None = Field(default=None, ge=1)
    """How many demonstrations to learn from; by default all. With no `data` stage, they are reference repairs."""
    min_reward: float = 1.0
    """With data from a `candidates` stage, the least reward that a task's best sample needs to be learnt."""

    @property
    def data_kinds(self) -> tuple[str, ...]:
        return "demonstrations", "candidates"

    def _check_data(self, source: StageConfig | None) -> None:
        if self.data:  # With no stage to learn from, it learns the tasks' references.
            super()._check_data(source)


class DpoStage(_PolicyStage):
    """Direct preference optimisation of the policy, on pairs of a better and a worse reply."""

    kind: Literal["dpo"] = "dpo"
    objective: DpoConfig = DpoConfig()
    pairs: Literal["best_worst", "teacher_student", "correct_wrong"] = "best_worst"
    """What is paired: the best and worst candidate, the reference and a candidate, or correct and wrong feedback."""

    @property
    def features(self) -> set[str]:
        return {self.kind, self.pairs}

    @property
    def data_kinds(self) -> tuple[str, ...]:
        return () if self.pairs == "correct_wrong" else ("candidates",)


class OwnModelStage(SupervisedStage):
    """A stage that trains another model than the policy."""

    model: str | None = None
    """A Hugging Face name or folder to start from, in place of an earlier stage's model."""

    def parent(self, earlier: Earlier) -> str:
        return BASE if self.model else super().parent(earlier)

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if self.model is not None and self.start_from is not None:
            raise ValueError("give `model` or `start_from`, not both")
        return self


class EditorStage(OwnModelStage):
    """Trains the editor that follows the policy's feedback."""

    output = "editor"
    starts_from = ("editor",)
    kind: Literal["editor"] = "editor"
    objective: SftConfig = SftConfig()
    feedback: Literal["both", "correct"] = "both"
    """The feedback to train on. `correct` omits the wrong kind, so the editor is not taught to follow bad advice."""
    keywords: bool = False
    """Whether each target begins with [Correct] or [Wrong], as in the first phase of Coffee-Gym's training."""

    def check(self, earlier: Earlier) -> None:
        if any(stage.output != "editor" for stage in earlier.values()):
            raise ValueError("kind: editor stages come before all others")
        super().check(earlier)
