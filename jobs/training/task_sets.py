"""The tasks of a run, which are stored in its folder so that a resumed run sees the same ones, and their prompts."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from repairgym.common import InputError
from repairgym.envs import Chat, Env
from repairgym.jobs.console import say
from repairgym.jobs.recipes.schema import TasksConfig
from repairgym.jobs.store import RunFolder
from repairgym.tasks import Grader, Task, load_tasks, save_tasks
from repairgym.tasks.inject import inject_bugs
from repairgym.tasks.split import split_tasks

T = TypeVar("T")


@dataclass(frozen=True)
class TaskSets:
    """A run's training, held-out and benchmark tasks. `is_stored` says that they came from its folder."""

    train: list[Task]
    held_out: list[Task]
    benchmarks: dict[str, list[Task]]
    is_stored: bool = False

    @property
    def all(self) -> list[Task]:
        return [*self.train, *self.held_out, *(task for tasks in self.benchmarks.values() for task in tasks)]

    def map(self, change: Callable[[list[Task]], list[Task]]) -> "TaskSets":
        benchmarks = {name: change(tasks) for name, tasks in self.benchmarks.items()}
        return replace(self, train=change(self.train), held_out=change(self.held_out), benchmarks=benchmarks)


def read_task_sets(config: TasksConfig, folder: RunFolder) -> TaskSets:
    """Loads the tasks. It needs no sandbox, so that a bad file is reported before anything starts."""
    if folder.training_tasks.exists():
        stored = {name: load_tasks(folder.eval_folder(name) / "tasks.jsonl") for name in config.benchmarks}
        train, held_out = load_tasks(folder.training_tasks), load_tasks(folder.eval_folder() / "tasks.jsonl")
        return TaskSets(train, held_out, stored, is_stored=True)
    held_out = load_tasks(config.held_out) if isinstance(config.held_out, str) else []
    sets = TaskSets(load_tasks(config.train), held_out, {name: load_tasks(s) for name, s in config.benchmarks.items()})
    if shared := {task.family for task in sets.train} & {task.family for task in held_out}:
        raise InputError(f"{len(shared)} programs are in both tasks.train and tasks.held_out, such as {min(shared)}")
    return sets


def complete_task_sets(sets: TaskSets, config: TasksConfig, grader: Grader) -> TaskSets:
    """Injects bugs if the recipe asks for it, and splits off the held-out tasks."""
    if sets.is_stored:
        return sets
    if config.inject is not None:
        held_out = sets.held_out and _inject(sets.held_out, config.inject, grader)
        sets = replace(sets, train=_inject(sets.train, config.inject, grader), held_out=held_out)
    if unbroken := [task.id for task in sets.all if task.reference and task.reference.items() <= task.files.items()]:
        raise InputError(
            f"{len(unbroken)} tasks, such as {unbroken[0]}, are the same as their reference; "
            "to put bugs in correct programs, set tasks.inject or use `repairgym tasks inject`"
        )
    if isinstance(config.held_out, str):
        return sets
    train, held_out = split_tasks(sets.train, config.held_out)
    return replace(sets, train=train, held_out=held_out)


def _inject(programs: list[Task], per_program: int, grader: Grader) -> list[Task]:
    injection = inject_bugs(programs, grader, per_program)
    if not injection.tasks:
        raise InputError(f"tasks.inject made {injection.describe()}")
    say(f"Injected bugs: {injection.describe()}")
    return injection.tasks


def store_task_sets(sets: TaskSets, folder: RunFolder) -> None:
    if not sets.is_stored:
        for name, tasks in [(None, sets.held_out), *sets.benchmarks.items()]:
            save_tasks(folder.eval_folder(name) / "tasks.jsonl", tasks)
        save_tasks(folder.training_tasks, sets.train)  # Last, because it says that the rest is there.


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
