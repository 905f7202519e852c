"""An agent's demonstrations: replies that are played in a real session, and kept if their diff passes the tests.

They come from mini-swe-agent's files, from a teacher, or from a script that makes the task's reference repair.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from repairgym.actors import Demonstration, GroupRequest, resolve_model_path
from repairgym.actors.executor.actor import affinity
from repairgym.actors.executor.agents import AgentWorker
from repairgym.actors.rollout.actor import frozen_pool
from repairgym.cluster.pools.calls import Call, fetch
from repairgym.common import InputError, as_input_error, data_files, read_rows
from repairgym.envs import AgentEnv, sample_seeds
from repairgym.envs.agents.tool_calls import ToolCall, write_call
from repairgym.envs.config import ToolFormat
from repairgym.envs.mini_swe_agent import SUBMIT
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.grade import describe
from repairgym.jobs.recipes.stages import DemonstrationsStage, Teacher
from repairgym.jobs.store import JsonlCache, JsonlStore, Row, digest
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.tasks import Task

Offered = Sequence[tuple[Task, list[str] | None]]
"""Tasks, each with replies to play. None stands for the reference's script."""


class TrajectoriesRunner(StageRunner[DemonstrationsStage]):
    """The `demonstrations` stage of a recipe whose policy is an agent."""

    def check(self) -> None:
        if self.stage.file is not None:
            self._read_files(self.stage.file)

    def run(self) -> dict[str, Any]:
        stage, sources, kept = self.stage, {}, list[Demonstration]()
        tasks = self.data.choose(self.data.trainable, stage.tasks)

        def verify(source: str, offered: Offered) -> None:
            ready = {task.id for task in self.data.ready([task for task, _ in offered], self.name)}
            offered = [(task, replies) for task, replies in offered if task.id in ready]
            passing, counts = rehearse(self, f"{self.name}, from the {source}", offered)
            share = len(passing) / len(offered) if offered else None
            sources[source] = {"offered": len(offered), "kept": len(passing), "yield": share, "statuses": counts}
            kept.extend(passing)

        if stage.file is not None:
            verify("file", self._read_files(stage.file))
        if stage.teacher is not None:
            verify("teacher", self._ask(stage.teacher, self.data.ready(tasks, self.name)))
        if stage.references or not sources:
            covered = {each.task.id for each in kept}
            verify("references", [(task, None) for task in tasks if task.id not in covered])
        self.store_demonstrations([{"task_id": each.task.id, "transcript": each.transcript} for each in kept])
        return {"kept": len(kept), "tasks_covered": len({each.task.id for each in kept}), "sources": sources}

    def _read_files(self, path: Path) -> Offered:
        """Reads mini-swe-agent's trajectories, except those of held-out tasks or of prompts that are too long."""
        agent, trainable = self.recipe.env.agent, {task.id: task for task in self.data.trainable}
        if agent is None or "shell" not in agent.tools:
            raise InputError(f"{self.name}: mini-swe-agent's trajectories need `shell` among env.agent.tools")
        files, offered = data_files(path.expanduser()) if path.expanduser().is_dir() else [path.expanduser()], []
        files = [file for file in files if file.name != "preds.json"]
        if empty := next((file for file in files if not any(read_rows(file))), None):
            raise InputError(f"{empty} is empty, so it is not a trajectory of mini-swe-agent 2")
        for file, row in ((f, row) for f in files for row in read_rows(f)):
            name = str(row.fields.get("instance_id") or file.name.partition(".traj")[0])
            if name not in self.data.by_id:
                raise InputError(f"{row.place}: there is no task {name!r}")
            with as_input_error(f"{row.place} is not a trajectory of mini-swe-agent 2", LookupError, TypeError):
                replies = list(_replies_of(row.fields["messages"], agent.tool_format))
            offered += [(trainable[name], replies)] if name in trainable and replies else []
        return offered

    def _ask(self, teacher: Teacher, tasks: Sequence[Task]) -> Offered:
        """Runs the teacher's episodes, and stores their replies as they come. The first of each task is greedy."""
        agents, env = self.workers.agents, self.data.env
        assert agents is not None
        model = teacher if teacher.endpoint else teacher.model_copy(update={"model": resolve_model_path(teacher.model)})
        seeds = {task.id: sample_seeds(self.seed, 0, 0, task, teacher.attempts) for task in tasks}
        wanted = {(task.id, number): (task, number) for task in tasks for number in range(teacher.attempts)}

        def sample(missing: list[tuple[Task, int]]) -> Iterator[Row]:
            with closing(
                frozen_pool(model, env.config, self.workers.plan["teacher" if teacher.endpoint is None else "agent"])
            ) as pool:
                for is_greedy in (True, False):
                    own = [(task, number) for task, number in missing if (number == 0) == is_greedy]
                    requests = [GroupRequest(task, (seeds[task.id][number],)) for task, number in own]
                    groups = (
                        agents.roll_out(requests, env, 0 if is_greedy else teacher.temperature, pool) if own else []
                    )
                    for (task, number), group in zip(own, groups, strict=True):
                        replies = [turn.text for turn in fetch(group.result()).episodes[0].turns]
                        yield {"task_id": task.id, "sample": number, "replies": replies}

        store = JsonlStore(self.folder.stage_folder(self.name) / "replies.jsonl", "task_id", "sample")
        store.fill(f"{self.name}, asking the teacher", wanted, sample)
        return [(task, store.rows[key]["replies"]) for key, (task, _) in wanted.items()]


def rehearse(runner: StageRunner[Any], title: str, offered: Offered) -> tuple[list[Demonstration], Counter[str]]:
    """Plays what is offered. Returns the demonstrations that passed and fit the limits, and a count of each status."""
    agents, env, chat = runner.workers.agents, runner.data.env, runner.data.chat
    assert agents is not None and isinstance(env, AgentEnv)

    def play(new: list[tuple[Task, list[str] | None]]) -> Iterator[tuple[int, Any]]:
        calls = [agents.submit(Call(AgentWorker.rehearse, task, env, own), affinity(task)) for task, own in new]
        return enumerate(fetch(call.result()) for call in calls)

    cache, kept, counts = JsonlCache(runner.folder.stage_folder(runner.name) / "rehearsals.jsonl"), [], Counter[str]()
    results = cache.resolve(title, [(digest(task.id, own), (task, own)) for task, own in offered], play)
    for (task, _), (status, transcript) in zip(offered, results, strict=True):
        turns = chat.turns_of(env.messages(task), transcript) if status == "passed" else []
        lengths = [len(ids) for turn in turns for ids in (turn.observation_ids, turn.action_ids)]
        fits = env.config.allows(sum(lengths[:-1])) and max(lengths[1::2], default=0) <= env.config.max_reply_tokens
        counts[status if fits else "too_long"] += 1
        kept += [Demonstration(task, "", transcript=transcript)] if turns and fits else []
    say(f"{title}: {describe(counts)}")
    return kept, counts


def _replies_of(messages: list[dict[str, Any]], tool_format: ToolFormat) -> Iterator[str]:
    """Rewrites mini-swe-agent's replies as ours: each one's prose, and then its commands as calls of `shell`."""
    for message in (each for each in messages if each["role"] == "assistant"):
        commands = [action["command"] for action in message["extra"]["actions"]]
        calls = (ToolCall("submit") if SUBMIT in each else ToolCall("shell", {"command": each}) for each in commands)
        prose = re.sub(r"(?s)```.*", "", message.get("content") or "").strip()
        yield "\n".join(filter(None, [prose, *(write_call(call, tool_format) for call in calls)]))
