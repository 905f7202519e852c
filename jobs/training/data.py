"""The tasks of a run as its policy sees them, and the seeded choices that stages make among them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from repairgym.common.errors import InputError
from repairgym.envs.chat import Chat
from repairgym.envs.env import Env
from repairgym.jobs.console import say
from repairgym.jobs.training.task_sets import TaskSets
from repairgym.tasks.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingData:
    """A run's task sets, with the environment and the tokenizer that turn them into the policy's prompts."""

    sets: TaskSets
    env: Env
    chat: Chat
    seed: int

    @cached_property
    def trainable(self) -> list[Task]:
        """The training tasks whose prompts fit."""
        tasks, limit = self.sets.train, self.env.config.max_prompt_tokens
        if not (fitting := self.fitting(tasks)):
            shortest = min(self.chat.count_tokens(self.env.messages(task)) for task in tasks)
            raise InputError(f"every prompt is longer than env.max_prompt_tokens={limit}; the shortest is {shortest}")
        if num_long := len(tasks) - len(fitting):
            say(f"{num_long} of {len(tasks)} training tasks are left out: their prompts are over {limit} tokens")
        return fitting

    @cached_property
    def by_id(self) -> dict[str, Task]:
        return {task.id: task for task in [*self.sets.held_out, *self.sets.train]}

    def fitting(self, tasks: Sequence[Task]) -> list[Task]:
        return [task for task in tasks if self.env.fits(task, self.chat.count_tokens)]

    def choose(self, items: Sequence[T], count: int | None) -> list[T]:
        """A seeded sample. A larger count keeps the items of a smaller one."""
        return random.Random(self.seed).sample(items, len(items))[:count]

    def choose_unseen(self, count: int | None) -> list[Task]:
        """A sample that prefers the tasks that SFT did not train on, by starting from the other end."""
        return self.choose(self.trainable, None)[::-1][:count]
