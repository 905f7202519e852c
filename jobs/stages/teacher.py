"""Asks a teacher for demonstrations."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import ray

from repairgym.actors.rollout.actor import frozen_pool
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
from repairgym.actors.rollout.worker import Demonstration
from repairgym.cluster.pool import Call
from repairgym.envs.chat import Chat
from repairgym.jobs.evaluation.policies import EndpointPolicy, Messages, Policy, Question
from repairgym.jobs.evaluation.replies import EvalConfig, collect_replies
from repairgym.jobs.stages.kinds import Teacher
from repairgym.jobs.stages.run import Run
from repairgym.tasks.task import Task


def ask_teacher(run: Run, teacher: Teacher, tasks: Sequence[Task], path: Path) -> list[Demonstration]:
    """Replies are kept in `path` as they come, and none is asked for twice."""
    env, model = run.recipe.env, Path(teacher.model).expanduser()
    policy: Policy
    if teacher.endpoint is not None:
        policy = EndpointPolicy(teacher.endpoint, teacher.model, env, teacher.concurrency)
    else:
        source = str(model.resolve()) if model.is_dir() else teacher.model
        policy = _PooledTeacher(run, teacher, source, Chat(source))
    sampling = {"samples": teacher.attempts - 1, "temperature": teacher.temperature, "seed": run.recipe.seed}
    replies = collect_replies(
        EvalConfig.model_validate({"model": teacher.model, "env": env, **sampling}), tasks, policy, path
    )
    return [Demonstration(task, replies[task.id, number]) for task in tasks for number in range(teacher.attempts)]


@dataclass(frozen=True)
class _PooledTeacher:
    """Its pool lives only while it answers."""

    run: Run
    teacher: Teacher
    model: str
    chat: Chat

    def count_tokens(self, messages: Messages) -> int:
        return len(self.chat.prompt_ids(messages))

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        config, max_reply = self.teacher.rollout, self.run.recipe.env.max_reply_tokens
        prompts = [Prompt(self.chat.prompt_ids(question.messages), (question.seed,)) for question in questions]
        source = ModelSource(self.model, max(len(prompt.token_ids) for prompt in prompts) + max_reply)
        order = sorted(range(len(prompts)), key=lambda n: (questions[n].temperature, len(prompts[n].token_ids)))
        with closing(frozen_pool(config, self.run.plan["teacher"], source, self.chat)) as pool:
            calls = []
            for temperature, alike in groupby(order, key=lambda number: questions[number].temperature):
                numbers, sampling = list(alike), Sampling(max_reply, temperature, self.chat.stop_ids)
                for start in range(0, len(numbers), config.batch_samples):
                    batch = numbers[start : start + config.batch_samples]
                    calls.append((batch, pool.submit(Call("answer", ([prompts[n] for n in batch], sampling)))))
            for batch, texts in calls:
                yield from zip(batch, ray.get(texts.result()), strict=True)
