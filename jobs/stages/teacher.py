"""Asks a teacher for demonstrations."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from repairgym.actors.rollout.actor import frozen_pool
from repairgym.actors.rollout.frozen import anchored
from repairgym.actors.rollout.worker import Demonstration
from repairgym.jobs.evaluation.replies import EvalConfig, collect_replies
from repairgym.jobs.stages.kinds import Teacher
from repairgym.jobs.stages.pooled import PooledPolicy
from repairgym.jobs.stages.run import Run
from repairgym.tasks.task import Task


def ask_teacher(run: Run, teacher: Teacher, tasks: Sequence[Task], path: Path) -> list[Demonstration]:
    """Replies are kept in `path` as they come, and none is asked for twice. A pool lives only while it answers."""
    env = run.recipe.env
    sampling = {"samples": teacher.attempts - 1, "temperature": teacher.temperature, "seed": run.recipe.seed}
    config = EvalConfig.model_validate({"model": teacher.model, "env": env, **sampling})
    with ExitStack() as stack:
        policy = teacher.open(env)
        if teacher.endpoint is None:
            local = teacher.model_copy(update={"model": anchored(teacher.model)})
            # The prompts were measured in the policy's tokens, and the teacher's may be more.
            longest = max((policy.count_tokens(run.env.messages(task)) for task in tasks), default=1)
            pool = frozen_pool(local, env.model_copy(update={"max_prompt_tokens": longest}), run.plan["teacher"])
            policy = PooledPolicy(stack.enter_context(closing(pool)), policy, teacher.rollout.max_samples)
        replies = collect_replies(config, tasks, policy, path)
    return [Demonstration(task, replies[task.id, number]) for task in tasks for number in range(teacher.attempts)]
