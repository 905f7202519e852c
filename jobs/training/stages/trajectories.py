"""An agent's demonstrations: reading mini-swe-agent's files, and playing replies in a real session."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from repairgym.actors import Demonstration
from repairgym.actors.episodes.worker import EpisodeWorker
from repairgym.actors.executor.actor import affinity
from repairgym.cluster.pools.calls import Call, fetch
from repairgym.common import InputError, as_input_error, data_files, read_rows
from repairgym.envs import AgentEnv
from repairgym.envs.agents.tool_calls import ToolCall, write_call
from repairgym.envs.config import ToolFormat
from repairgym.envs.mini_swe_agent import SUBMIT
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.grade import describe
from repairgym.jobs.store import JsonlCache, digest
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.tasks import Task

Offered = Sequence[tuple[Task, list[str] | None]]
"""Tasks, each with replies to play. None stands for the reference's script."""


def read_trajectories(runner: StageRunner[Any], path: Path) -> Offered:
    """Reads mini-swe-agent's trajectories, except those of held-out tasks or of prompts that are too long."""
    agent, trainable = runner.recipe.env.agent, {task.id: task for task in runner.data.trainable}
    if agent is None or "shell" not in agent.tools:
        raise InputError(f"{runner.name}: mini-swe-agent's trajectories need `shell` among env.agent.tools")
    files = [file for file in (data_files(path) if path.is_dir() else [path]) if file.name != "preds.json"]
    if empty := next((file for file in files if not any(read_rows(file))), None):
        raise InputError(f"{empty} is empty, so it is not a trajectory of mini-swe-agent 2")
    offered: list[tuple[Task, list[str] | None]] = []
    for file, row in ((each, row) for each in files for row in read_rows(each)):
        name = str(row.fields.get("instance_id") or file.name.partition(".traj")[0])
        if name not in runner.data.by_id:
            raise InputError(f"{row.place}: there is no task {name!r}")
        with as_input_error(f"{row.place} is not a trajectory of mini-swe-agent 2", LookupError, TypeError):
            replies = list(_replies_of(row.fields["messages"], agent.tool_format))
        if name in trainable and replies:
            offered.append((trainable[name], replies))
    return offered


def rehearse(runner: StageRunner[Any], title: str, offered: Offered) -> tuple[list[Demonstration], Counter[str]]:
    """Plays what is offered. Returns the demonstrations that passed and fit the limits, and a count of each status."""
    pool, env, chat = runner.workers.episodes, runner.data.env, runner.data.chat
    assert isinstance(env, AgentEnv)

    def play(new: list[tuple[Task, list[str] | None]]) -> Iterator[tuple[int, Any]]:
        calls = [pool.submit(Call(EpisodeWorker.rehearse, task, env, own), affinity(task)) for task, own in new]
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
