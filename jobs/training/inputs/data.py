"""A run's tasks as the policy gets them: prepared when they are needed, and with prompts that fit."""

import random
import time
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from repairgym.common import InputError
from repairgym.envs import Chat, Env
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.preparation import NeededSet, Preparer
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.store import RunFolder
from repairgym.jobs.training.inputs.task_sets import TaskSets
from repairgym.sandbox import Sandbox
from repairgym.tasks import Task, reference_of, save_tasks

T = TypeVar("T")
_STORING_SHARE = 0.02
"""During training, the share of the time that may go to storing the prompts' code."""


def has_own_prompt(recipe: Recipe) -> bool:
    """Whether the policy's prompt is not the built-in one, which asks for a reply format."""
    return bool(recipe.editor or recipe.env.template is not None or recipe.env.entry_point or recipe.env.agent)


class TrainingData:
    """A run's task sets, with the environment and the tokenizer that turn them into the policy's prompts."""

    def __init__(self, sets: TaskSets, env: Env, chat: Chat, seed: int, sandbox: Sandbox, folder: RunFolder) -> None:
        self.sets, self.env, self.chat, self.seed, self._folder = sets, env, chat, seed, folder

        def preparer(name: str, tasks: Sequence[Task]) -> Preparer:
            return Preparer(sandbox, env, chat.count_tokens, NeededSet(name, len(tasks)))

        training = NeededSet("training", len(sets.train), is_scored=False)
        self.preparer = Preparer(sandbox, env, chat.count_tokens, training, sets.screen)
        self.preparers = {name: preparer(name or "held-out", tasks) for name, tasks in sets.evaluated.items()}
        """One for each set that is evaluated. `preparer` is that of the training tasks."""
        self.validation_preparer = preparer("validation", sets.validation)
        self._num_stored: dict[object, int] = {}
        self._next_store = 0.0

    @cached_property
    def trainable(self) -> list[Task]:
        """The training tasks, without those whose prompts are too long. Of some, that is not known until `ready`."""
        tasks, limit = self.sets.train, self.env.config.max_prompt_tokens
        if not (fitting := [task for task in tasks if self.preparer.needs_code(task) or self.fits(task)]):
            shortest = min(self.chat.count_tokens(self.env.messages(task)) for task in tasks)
            raise InputError(f"every prompt is longer than env.max_prompt_tokens={limit}; the shortest is {shortest}")
        if num_long := len(tasks) - len(fitting):
            say(f"{num_long} of {len(tasks)} training tasks are left out: their prompts are over {limit} tokens")
        return fitting

    @cached_property
    def by_id(self) -> Mapping[str, Task]:
        given = {task.id: task for task in [*self.sets.held_out, *self.sets.train]}
        return ChainMap(self.preparer.shown, self.preparers[None].shown, given)

    def use(self, sandbox: Sandbox) -> None:
        """Goes on with other executors. What is known of each task is kept."""
        for preparer in (self.preparer, self.validation_preparer, *self.preparers.values()):
            preparer.sandbox = sandbox

    def fits(self, task: Task) -> bool:
        return self.env.fits(task, self.chat.count_tokens)

    def ready(self, tasks: Sequence[Task], title: str, *, held_out: bool = False) -> list[Task]:
        """Those of the tasks that can be prepared and whose prompts fit, each with its prompt's code."""
        preparer = self.preparers[None] if held_out else self.preparer
        ready = [task for window in preparer.windows(tasks, title) for task in window]
        self.store()
        preparer.raise_unless_any(ready if tasks else self.sets.train)
        return [task for task in ready if task.id not in preparer.too_long and (not held_out or self.fits(task))]

    def with_code(self, tasks: Sequence[Task], title: str) -> list[Task]:
        """As `ready`, for training tasks whose tests will not be run. One that has its code is not prepared."""
        shown = self.preparer.with_code(tasks, title)
        self.store()
        self.preparer.raise_unless_any(shown if tasks else self.sets.train)
        return [task for task in shown if task.id not in self.preparer.too_long]

    def store(self, *, if_cheap: bool = False) -> None:
        """Adds the code that has been chosen to the stored tasks, for reports and for resuming.

        A training task whose prompt does not fit is stored without, or a resumed run would order its tasks differently.
        """
        if if_cheap and time.monotonic() < self._next_store:
            return
        began, folder = time.monotonic(), self._folder
        files = [(folder.eval_folder(n) / "tasks.jsonl", t, self.preparers[n]) for n, t in self.sets.evaluated.items()]
        files.append((folder.validation_tasks, self.sets.validation, self.validation_preparer))
        for path, tasks, preparer in [*files, (folder.training_tasks, self.sets.train, self.preparer)]:
            if len(preparer.shown) > self._num_stored.get(path, 0):
                self._num_stored[path] = len(preparer.shown)
                omitted = preparer.too_long if preparer is self.preparer else ()
                save_tasks(path, (task if task.id in omitted else preparer.shown.get(task.id, task) for task in tasks))
        self._next_store = began + (time.monotonic() - began) / _STORING_SHARE

    def choose(self, items: Sequence[T], count: int | None) -> list[T]:
        """A seeded sample. A larger count keeps the items of a smaller one."""
        return random.Random(self.seed).sample(items, len(items))[:count]

    def choose_with_references(self, count: int | None) -> list[Task]:
        """The tasks whose reference repairs SFT learns."""
        return self.choose([task for task in self.trainable if reference_of(task)], count)

    def choose_for_formats(self, recipe: Recipe) -> list[Task]:
        """The tasks on which the untrained model's reply format is chosen. There are none if there is no choice."""
        if has_own_prompt(recipe) or len(recipe.base.formats) == 1:
            return []
        return random.Random(0).sample(self.trainable, min(recipe.base.trial_tasks, len(self.trainable)))

    def choose_unseen(self, count: int | None) -> list[Task]:
        """A sample that prefers the tasks that SFT did not train on, by starting from the other end."""
        return self.choose(self.trainable, None)[::-1][:count]
