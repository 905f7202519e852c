"""The work that a recipe gives each role: its models, and the shape of its episodes.

Every prompt and reply is taken to reach its limit, so the estimates are high where most are much shorter.
"""

import math
from dataclasses import dataclass
from typing import Self

from repairgym.actors import LearnerConfig, RolloutConfig
from repairgym.envs import EnvConfig
from repairgym.jobs.recipes import stages
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources.sizes import ModelSize, size_of
from repairgym.rewards import ModelReward

SAMPLED_SHARE = 0.25
"""The share of a conversation that the policy is taken to write, for the time estimate. Tools print the rest."""


@dataclass(frozen=True)
class Episodes:
    """The tokens of a group's episodes."""

    group_size: int
    shared: int
    """The prompt that they have in common."""
    own: int
    """What each has after that."""
    most_sampled: int
    """How many of those the policy can have written."""
    turns: int

    @classmethod
    def of(cls, env: EnvConfig, group_size: int) -> Self:
        """With several turns, the limit is on the whole conversation, of which the first prompt is a small part."""
        if env.max_turns == 1 or (env.agent is None and env.entry_point is None):
            return cls(group_size, env.max_prompt_tokens, env.max_reply_tokens, env.max_reply_tokens, 1)
        length = env.max_prompt_tokens + env.max_reply_tokens
        return cls(group_size, 0, length, min(env.max_turns * env.max_reply_tokens, length), env.max_turns)

    @property
    def length(self) -> int:
        return self.shared + self.own

    @property
    def sampled(self) -> float:
        """The tokens that the policy is taken to write in each."""
        return self.own if self.turns == 1 else min(self.most_sampled, SAMPLED_SHARE * self.own)

    def tokens(self, count: int) -> int:
        """The distinct tokens of this many episodes, in as few groups as possible."""
        return math.ceil(count / self.group_size) * self.shared + count * self.own


@dataclass(frozen=True)
class SamplingLoad:
    """The model, settings and episodes of a pool of samplers."""

    config: RolloutConfig
    size: ModelSize
    episodes: Episodes


@dataclass(frozen=True)
class TrainingLoad:
    """The model, networks and batch of a stage that trains."""

    size: ModelSize
    episodes: Episodes
    groups: int
    """In each step."""
    can_divide_groups: bool = False
    num_trained: int = 1
    """The policy, and any separate critic."""
    has_reference: bool = False
    epochs: int = 1
    early_passes: int = 0
    """The forward passes for old log-probabilities and values, before any gradient is taken."""

    def episodes_of_replica(self, config: LearnerConfig) -> int:
        """The most episodes that a rank, or a set of sequence-parallel ranks, is given in a step."""
        if self.can_divide_groups:
            return math.ceil(self.groups * self.episodes.group_size / config.replicas)
        return math.ceil(self.groups / config.replicas) * self.episodes.group_size

    def step_tokens(self, config: LearnerConfig) -> int:
        """The tokens of those episodes."""
        count = self.episodes_of_replica(config)
        return self.episodes.tokens(count) if config.share_prefixes else count * self.episodes.length

    def micro_batch_tokens(self, config: LearnerConfig) -> int:
        """The largest micro-batch. An episode is never split, and a prompt comes on top of the budget."""
        episodes, budget = self.episodes, config.token_budget * config.sequence_parallel
        own = max(min(episodes.group_size * episodes.own, budget), episodes.own)
        return min(max(budget, episodes.shared + own), self.step_tokens(config))


def sampling_loads(recipe: Recipe) -> dict[str, SamplingLoad]:
    """The load of each role that samples from a model of its own."""
    episodes = Episodes.of(recipe.env, min((stage.group_size for stage in recipe.rl_stages), default=1))
    loads = {"rollout": SamplingLoad(recipe.rollout, size_in(recipe), episodes)}
    if (editor := recipe.editor) is not None and editor.endpoint is None:
        size = size_in(recipe, editor.model)
        loads["editor"] = SamplingLoad(editor.rollout, size, Episodes.of(editor.env, editor.edits))
    if (adviser := recipe.adviser) is not None and adviser.endpoint is None:
        one_reply = recipe.env.model_copy(update={"agent": None})
        loads["adviser"] = SamplingLoad(adviser.rollout, size_of(adviser.model), Episodes.of(one_reply, 1))
    if teachers := recipe.local_teachers:
        largest = max((size_of(teacher.model) for teacher in teachers), key=lambda size: size.parameters)
        loads["teacher"] = SamplingLoad(teachers[0].rollout, largest, Episodes.of(recipe.env, 1))
    return loads


def training_loads(recipe: Recipe) -> dict[str, TrainingLoad]:
    """The load of each stage that trains, by its name."""
    return {own.label: _training_load(recipe, own) for own in recipe.stages if isinstance(own, stages.TrainedStage)}


def size_in(recipe: Recipe, name: str = stages.BASE) -> ModelSize:
    """The size of the model that a stage descends from. Any other name is taken for a model's own."""
    if name == stages.BASE:
        return size_of(recipe.model or recipe.scratch or "")
    if (stage := recipe.named_stages.get(name)) is None:
        return size_of(name)
    own = stage.model if isinstance(stage, stages.OwnModelStage) else None
    return size_of(own) if own else size_in(recipe, recipe.parent_of(name))


def scorer_models(recipe: Recipe) -> set[str]:
    """The names of all the run's reward models, because a scorer keeps each one that it has used."""
    trained = {name for name, stage in recipe.named_stages.items() if stage.output == "reward model"}
    return trained.union(*map(reward_models_of, recipe.stages))


def reward_models_of(stage: stages.StageConfig) -> set[str]:
    """The names of the stages, or of the models, with which the scorer scores this stage's episodes."""
    classifiers = {reward.model for reward in stage.scored_by if isinstance(reward, ModelReward)}
    return classifiers | {model for _, model in stage.reward_models}


def _training_load(recipe: Recipe, stage: stages.TrainedStage) -> TrainingLoad:
    size = size_in(recipe, stage.label)
    env = recipe.editor.env if recipe.editor and stage.output == "editor" else recipe.env
    if not isinstance(stage, stages.RlStage):
        is_dpo = isinstance(stage, stages.DpoStage)
        source = recipe.named_stages[str(recipe.data_of(stage.label))] if stage.output == "reward model" else None
        usual = 2 if is_dpo else 1
        group_size = source.group_size if isinstance(source, stages.SamplesStage | stages.RlStage) else usual
        return TrainingLoad(size, Episodes.of(env, group_size), stage.batch_tasks, has_reference=is_dpo)
    objective = stage.objective
    critic = stage.objective.critic if isinstance(stage, stages.PpoStage) else None
    needs_old_policy = objective.epochs * objective.minibatches > 1 or (critic is not None and stage.max_staleness > 0)
    return TrainingLoad(
        size,
        Episodes.of(env, stage.group_size),
        stage.batch_tasks,
        can_divide_groups=True,
        num_trained=2 if critic == "separate" else 1,
        has_reference=objective.kl_coefficient > 0,
        epochs=objective.epochs,
        early_passes=int(needs_old_policy or critic == "shared") + int(critic == "separate"),
    )
