"""What the stages that compute rewards share."""

from pathlib import Path
from typing import TypeVar

from repairgym.actors.scorer.worker import Scorer
from repairgym.cluster.calls import Call
from repairgym.common.storage import local_copy
from repairgym.jobs.recipes.stages import ScoredStage
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.rewards.model_card import ModelCard
from repairgym.rewards.registry import RewardConfig

Stage = TypeVar("Stage", bound=ScoredStage)


class ScoredRunner(StageRunner[Stage]):
    """Runs a stage that has `rewards`."""

    def check(self) -> None:
        """Loads every reward but the learned ones, whose models earlier stages may have yet to train."""
        self.workers.scorer.broadcast(Call(Scorer.prepare, [each for each in self.stage.rewards if not each.models]))
        for role, source in self.stage.reward_models:
            if source not in self.recipe.named_stages:
                ModelCard.read(Path(local_copy(source, weights=False)), f"{role}_reward")

    @property
    def rewards(self) -> tuple[RewardConfig, ...]:
        """The stage's rewards, in which a model that is named by its stage has that stage's folder."""

        def folders(reward: RewardConfig) -> dict[str, str]:
            return {role: self.model_of(n) for role, n in reward.models.items() if n in self.recipe.named_stages}

        return tuple(reward.model_copy(update=folders(reward)) for reward in self.stage.rewards)
