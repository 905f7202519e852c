"""Runs one stage: trains, saves the model and evaluates it."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from repairgym.actors.learner.config import SftConfig
from repairgym.envs.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.folders import write_json
from repairgym.jobs.held_out import evaluate
from repairgym.jobs.loop import Loop, Position
from repairgym.jobs.recipe import BASE, Recipe, SftStage, Stage, objective_of
from repairgym.jobs.roles import Roles
from repairgym.jobs.run_folder import PROMPTING_FILE, RunFolder
from repairgym.jobs.run_log import RunLog
from repairgym.jobs.statistics import paired_gain
from repairgym.jobs.task_sets import TaskSets
from repairgym.tasks.errors import InputError
from repairgym.tasks.rows import read_rows
from repairgym.tasks.task import Task


@dataclass(frozen=True)
class StageRunner:
    recipe: Recipe
    base_model: str
    sets: TaskSets
    chat: Chat
    roles: Roles
    folder: RunFolder
    log: RunLog

    @property
    def env(self) -> RepairEnv:
        return RepairEnv(self.recipe.env)

    @cached_property
    def trainable(self) -> list[Task]:
        limit = self.recipe.env.max_prompt_tokens
        lengths = [len(self.chat.prompt_ids(self.env.messages(task))) for task in self.sets.train]
        if min(lengths) > limit:
            raise InputError(
                f"every prompt is longer than env.max_prompt_tokens={limit}; the shortest is {min(lengths)}"
            )
        if num_long := sum(length > limit for length in lengths):
            say(f"{num_long} of {len(lengths)} training tasks are left out: their prompts are over {limit} tokens")
        return [task for task, length in zip(self.sets.train, lengths, strict=True) if length <= limit]

    def tasks_for(self, stage: Stage) -> Sequence[Task]:
        if not isinstance(stage, SftStage):
            return self.trainable
        solved = [task for task in self.trainable if task.reference is not None]
        if not solved:
            raise InputError("an sft stage needs tasks with a `reference`, and there are none")
        return random.Random(self.recipe.seed).sample(solved, len(solved))[: stage.demonstrations]

    def run(self, name: str) -> None:
        result = self._score_base() if name == BASE else self._train(name)
        say(f"{name}: held-out pass@1 is {result['pass_at_1']:.1%}")
        self.folder.finish(name, {"name": name, **result})

    def _score_base(self) -> dict[str, Any]:
        self.roles.learner.call("begin", self.base_model, SftConfig(steps=1), self.recipe.seed)
        self.roles.send_weights()
        envs = [RepairEnv(self.recipe.env.model_copy(update={"reply_format": f})) for f in self.recipe.base.formats]
        trial = random.Random(0).sample(self.trainable, min(self.recipe.base.trial_tasks, len(self.trainable)))

        def merit(env: RepairEnv) -> float:
            return fmean(evaluate(f"base, trying {env.config.reply_format}", trial, env, self.chat, self.roles).passes)

        return self._evaluate(BASE, max(envs, key=merit) if len(envs) > 1 else envs[0])

    def _train(self, name: str) -> dict[str, Any]:
        stage, parent, learner = self.recipe.named_stages[name], self.recipe.parent_of(name), self.roles.learner
        model = self.base_model if parent == BASE else str(self.folder.model_of(parent))
        if not learner.call("begin", model, objective_of(stage), self.recipe.seed):
            say("This architecture cannot share a prompt between samples, so the learner computes each in full.")
        at = Position()
        if checkpoint := self.folder.checkpoint(name):
            learner.call("load_checkpoint", checkpoint[0])
            at = Position(**checkpoint[1])
            say(f"{name}: resuming after step {at.step}")
        self.log.begin(name, at.step)
        seed = f"{self.recipe.seed}/{name}"
        Loop(name, stage, self.tasks_for(stage), self.env, seed, self.roles, self.folder, self.log).run(at)
        shutil.rmtree(self.folder.model_of(name), ignore_errors=True)  # Its files may be linked from `model/`.
        learner.call("save_model", self.folder.model_of(name))
        prompting = self.recipe.env.model_dump(include={"reply_format", "system_prompt"})
        write_json(self.folder.model_of(name) / PROMPTING_FILE, prompting)
        self.roles.send_weights()
        left_out = {"training_prompts_too_long": len(self.sets.train) - len(self.trainable)}
        return {**self._evaluate(name, self.env, parent), **asdict(at), **left_out}

    def _evaluate(self, name: str, env: RepairEnv, parent: str | None = None) -> dict[str, Any]:
        summaries = {}
        for benchmark, tasks in [(None, self.sets.held_out), *self.sets.benchmarks.items()]:
            evaluation = evaluate(f"{name}, {benchmark or 'held-out'}", tasks, env, self.chat, self.roles)
            folder = self.folder.eval_folder(benchmark)
            evaluation.save(folder / f"{name}.jsonl")
            summary = summaries[benchmark] = evaluation.summary()
            if parent is not None:
                before = [row.fields["status"] == "passed" for row in read_rows(folder / f"{parent}.jsonl")]
                gain = paired_gain(before, evaluation.passes, [task.family for task in tasks])
                summary["gain"] = {"over": parent, "value": gain.value, "interval": [gain.low, gain.high]}
        retrieval = env.config.retrieval if any(task.repository for task in self.sets.all) else None
        prompting = {"reply_format": env.config.reply_format, "retrieval": retrieval}
        return {**summaries.pop(None), **prompting, "benchmarks": summaries}
