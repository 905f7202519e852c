"""Gives repository tasks the code that their prompts show."""

from collections.abc import Callable, Sequence

from repairgym.envs.context import with_context
from repairgym.envs.feedback import Env
from repairgym.jobs.console import progress
from repairgym.sandbox.environments import Environments
from repairgym.tasks.task import Task

CountTokens = Callable[[list[dict[str, str]]], int]


def add_context(tasks: Sequence[Task], env: Env, count: CountTokens, environments: Environments) -> list[Task]:
    def fits(task: Task) -> bool:
        return count(env.messages(task)) <= env.config.max_prompt_tokens

    waiting = [task for task in tasks if task.repository is not None and task.context is None]
    done = {}
    if waiting:
        with progress(f"choosing code ({env.config.retrieval})", len(waiting)) as advance:
            for task in waiting:
                done[task.id] = with_context(task, environments.prepare(task).tree, env.config.retrieval, fits)
                advance("")
    return [done.get(task.id, task) for task in tasks]
