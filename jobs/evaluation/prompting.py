"""Gives repository tasks the code that their prompts show."""

from collections.abc import Sequence
from functools import partial

from repairgym.envs import CountTokens, Env, hides_the_repair, with_context
from repairgym.jobs.console import say, tracked
from repairgym.sandbox import Environments
from repairgym.tasks import Task


def add_context(tasks: Sequence[Task], env: Env, count: CountTokens, environments: Environments) -> list[Task]:
    fits = partial(env.fits, count_tokens=count)
    waiting = [task for task in tasks if env.shows_code and task.repository is not None and task.context is None]
    chosen = tracked(f"choosing code ({env.config.retrieval})", waiting, len(waiting)) if waiting else ()
    done = {task.id: with_context(task, environments.prepare(task).tree, env.config.retrieval, fits) for task in chosen}
    if num_hidden := sum(map(hides_the_repair, done.values())):
        remedy = "a higher `max_prompt_tokens`" + " or `oracle` retrieval" * (env.config.retrieval != "oracle")
        say(f"{num_hidden} of {len(done)} prompts lack code that their reference changes; {remedy} would show more")
    return [done.get(task.id, task) for task in tasks]
