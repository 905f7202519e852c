"""What the stages of one run share."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from repairgym.actors.learner.config import SftConfig
from repairgym.actors.rollout.frozen import FrozenModel, anchored
from repairgym.cluster.plan import Allocation
from repairgym.envs.chat import Chat
from repairgym.envs.editor import Editor
from repairgym.envs.feedback import Env, FeedbackEnv
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.loop import Feed, Loop, Position
from repairgym.jobs.recipe import BASE, Recipe
from repairgym.jobs.roles import Roles
from repairgym.jobs.run_folder import RunFolder
from repairgym.jobs.run_log import RunLog
from repairgym.jobs.stages.kinds import TrainedStage, objective_of
from repairgym.jobs.stages.pooled import PooledPolicy
from repairgym.jobs.task_sets import TaskSets
from repairgym.rewards.registry import LearnedReward, RewardConfig
from repairgym.tasks.errors import InputError
from repairgym.tasks.task import Task


def env_of(recipe: Recipe) -> Env:
    return RepairEnv(recipe.env) if recipe.editor is None else FeedbackEnv(recipe.env)


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    base_model: str
    sets: TaskSets
    chat: Chat
    roles: Roles
    folder: RunFolder
    log: RunLog
    plan: dict[str, Allocation]

    @property
    def env(self) -> Env:
        return env_of(self.recipe)

    @cached_property
    def trainable(self) -> list[Task]:
        tasks, limit = self.sets.train, self.recipe.env.max_prompt_tokens
        if not (fitting := self.fitting(tasks)):
            shortest = min(map(self._prompt_length, tasks))
            raise InputError(f"every prompt is longer than env.max_prompt_tokens={limit}; the shortest is {shortest}")
        if num_long := len(tasks) - len(fitting):
            say(f"{num_long} of {len(tasks)} training tasks are left out: their prompts are over {limit} tokens")
        return fitting

    def fitting(self, tasks: Sequence[Task]) -> list[Task]:
        return [task for task in tasks if self._prompt_length(task) <= self.recipe.env.max_prompt_tokens]

    def choose(self, tasks: Sequence[Task], count: int | None) -> list[Task]:
        """By the run's seed. A larger count keeps the tasks of a smaller one."""
        return random.Random(self.recipe.seed).sample(tasks, len(tasks))[:count]

    def unfamiliar(self, count: int | None) -> list[Task]:
        """From the far end of that order, away from the tasks whose demonstrations the policy knows by heart."""
        return self.choose(self.trainable, None)[::-1][:count]

    def with_folders(self, rewards: Sequence[RewardConfig]) -> tuple[RewardConfig, ...]:
        """Reward models that are named by their stage get its folder."""

        def folders(reward: RewardConfig) -> dict[str, str]:
            models = reward.models if isinstance(reward, LearnedReward) else {}
            return {role: self.model_of(name) for role, name in models.items() if name in self.recipe.named_stages}

        return tuple(reward.model_copy(update=folders(reward)) for reward in rewards)

    def start_editor(self, stage: str | None = None) -> Editor:
        """The recipe's, or that of an editor stage. The policy's feedback goes to the one started last."""
        config, ours = self.recipe.editor, stage or self.recipe.editor_stage
        assert config is not None and self.roles.editors is not None
        source = FrozenModel.model_validate(config.model_dump(include=set(FrozenModel.model_fields)))
        if ours or config.endpoint is None:
            source = FrozenModel(model=anchored(self.model_of(ours) if ours else config.model), rollout=config.rollout)
        policy = PooledPolicy(self.roles.editors.use(source), source.open(config.env), config.rollout.max_samples)
        return Editor(policy, config.env)

    def model_of(self, stage: str) -> str:
        return self.base_model if stage == BASE else self.folder.where(self.folder.model_of(stage))

    def sample_from(self, stage: str) -> None:
        """Gives the rollout workers this stage's policy."""
        self.roles.begin(self.model_of(stage), SftConfig(steps=1), self.recipe.seed)
        self.roles.send_weights()

    def train(self, name: str, stage: TrainedStage, model: str, feed: Feed) -> dict[str, Any]:
        """Goes on from the stage's checkpoint, if it has one, and saves the model."""
        learner, objective = self.roles.learner, objective_of(stage, len(feed.items))
        for note in self.roles.begin(model, objective, self.recipe.seed):
            say(note)
        at = Position()
        if checkpoint := self.folder.checkpoint(name):
            learner.resume(self.folder.where(checkpoint[0]))
            at = Position(**checkpoint[1])
            say(f"{name}: resuming after step {at.step}")
        self.log.begin(name, at.step)
        Loop(name, stage, objective.steps, feed, self.roles, self.folder, self.log).run(at)
        self.folder.remove(self.folder.model_of(name))  # Its files may be linked from `model/`.
        learner.save("save_model", self.model_of(name))
        return {field: value for field, value in vars(at).items() if field != "audited"}

    def _prompt_length(self, task: Task) -> int:
        return self.chat.count_tokens(self.env.messages(task))
