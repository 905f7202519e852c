"""What every stage has, and the settings that stages of several kinds share."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from repairgym.common.schema import Record
from repairgym.jobs.recipes.controls import ValidationConfig
from repairgym.rewards import RewardConfig

Name = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]
BASE = "base"
"""The name of the stage that scores the untrained model."""
Earlier = Mapping[str, "StageConfig"]
"""The stages that come before a given one, by name."""


def _with_own_names(rewards: tuple[RewardConfig, ...]) -> tuple[RewardConfig, ...]:
    if len({reward.label for reward in rewards}) < len(rewards):
        raise ValueError("give rewards of one kind a `name` each")
    return rewards


Rewards = Annotated[
    tuple[RewardConfig, ...],
    Field(min_length=1, description="The rewards of an episode. Their weighted sum is its total reward."),
    AfterValidator(_with_own_names),
]
Validation = Annotated[
    ValidationConfig | None,
    Field(description="Evaluates the policy during training, to keep its best checkpoint or to stop early."),
]


class StageConfig(Record):
    """A step of a recipe. Its `output` says what later stages can take from it."""

    output: ClassVar[Literal["policy", "editor", "reward model", "data"]] = "data"
    kind: str
    name: Name | None = None
    """The name by which other stages, overrides and `--stage` refer to this stage. By default its kind."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def scored_by(self) -> tuple[RewardConfig, ...]:
        """Its rewards, if it has any."""
        return ()

    @property
    def validated_by(self) -> ValidationConfig | None:
        """Its `validation`, if it has one."""
        return None

    @property
    def features(self) -> set[str]:
        """Its kind and those of its parts, by which a recipe tells whether it suits patches or feedback."""
        found = {self.kind}
        for reward in self.scored_by:
            found.add(reward.kind)
            if reward.needs_effects:
                found.add("measured")
            if reward.needs_coverage:
                found.add("by_coverage")
        return found

    @property
    def reward_models(self) -> list[tuple[str, str]]:
        """The role and the name of each learned reward model that it scores with."""
        return [each for reward in self.scored_by for each in reward.models.items()]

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


class ModelStage(StageConfig):
    """A stage that samples from a model or trains one."""

    starts_from: ClassVar[tuple[str, ...]] = ("policy",)
    """The outputs that it can start from. The first is the default."""
    start_from: Name | None = None
    """The earlier stage whose model this one starts from; by default the latest policy (or editor, for an editor)."""

    def parent(self, earlier: Earlier) -> str:
        usual = [name for name, stage in earlier.items() if stage.output == self.starts_from[0]]
        return self.start_from or [BASE, *usual][-1]

    def check(self, earlier: Earlier) -> None:
        parent = self.parent(earlier)
        if parent != BASE and (parent not in earlier or earlier[parent].output not in self.starts_from):
            wanted = "an editor" if self.output == "editor" else "a policy"
            raise ValueError(f"start_from: no earlier stage with {wanted} is called {parent!r}")
