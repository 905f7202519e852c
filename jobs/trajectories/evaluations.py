"""Reads the episodes of `repairgym eval --agent` from its folder. No code that the folder names is imported."""

from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from repairgym.common import InputError, as_input_error, read_rows
from repairgym.common.schema import validating
from repairgym.envs import AgentEnv, EnvConfig
from repairgym.envs.config import BUILT_IN_TOOLS
from repairgym.envs.policy import RAW, TOOLS, Messages
from repairgym.jobs.console import say
from repairgym.jobs.store import read_json
from repairgym.jobs.trajectories.atif import Agent, Trajectory
from repairgym.jobs.trajectories.conversations import StepReader
from repairgym.jobs.trajectories.messages import Message
from repairgym.tasks import load_tasks
from repairgym.tasks.task import Identifier


class _Completion(BaseModel):
    """A row of `completions.jsonl`. One whose first prompt was too long has no ending and no transcript."""

    task_id: Identifier
    sample: int
    ending: str = "prompt_too_long"
    prompt: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = []
    transcript: list[dict[str, Any]] = []


class _Verdict(BaseModel):
    """A row of a file of results."""

    task_id: Identifier
    status: str


def is_evaluation(folder: Path) -> bool:
    return (folder / "settings.json").is_file() and (folder / "completions.jsonl").is_file()


def read_statuses(path: Path) -> dict[tuple[str, int], str]:
    """The statuses in a file of results, by the task and by the result's place among those of that task."""
    counts, statuses = Counter[str](), {}
    for row in read_rows(path):
        with validating(row.place):
            verdict = _Verdict.model_validate(row.fields)
        statuses[verdict.task_id, counts[verdict.task_id]] = verdict.status
        counts[verdict.task_id] += 1
    return statuses


def read_evaluation(folder: Path) -> Iterator[tuple[str, Trajectory]]:
    """Yields each episode with its place. One that has not been graded yet has no status."""
    settings, completions = read_json(folder / "settings.json") or {}, folder / "completions.jsonl"
    with validating(folder / "settings.json"):
        config = EnvConfig.model_validate({name: settings[name] for name in EnvConfig.model_fields if name in settings})
    if config.agent is None:
        remedy = f"a `demonstrations` stage takes {completions} as its `file`"
        raise InputError(f"{folder} is an evaluation of single replies, and not of an agent; {remedy}")
    statuses = read_statuses(folder / "results.jsonl") if (folder / "results.jsonl").exists() else {}
    name, tool_format = config.agent.external or "repairgym", config.agent.tool_format
    agent, earlier = Agent(name=name, version=version("repairgym"), model_name=settings.get("model")), None
    for row in read_rows(completions):
        with as_input_error(row.place, ValueError), validating(row.place):
            own = _Completion.model_validate(row.fields)
            if own.prompt is None and own.transcript:
                earlier = earlier or _rebuilt_prompts(folder, config)
                own.prompt, own.tools = earlier[0].get(own.task_id), earlier[1]
            shown = [each for each in own.prompt or [{"role": "user"}] if each.get("role") != TOOLS]
            shown = [each | {"role": "user"} if each.get("role") == RAW else each for each in shown]
            steps = StepReader(own.tools, tool_format).read([*map(Message.model_validate, shown + own.transcript)])
        status = statuses.get((own.task_id, own.sample))
        trajectory = Trajectory(
            session_id=f"{folder.resolve().name}/{own.task_id}/{own.sample}",
            agent=agent.model_copy(update={"tool_definitions": own.tools or None}),
            steps=steps,
        )
        yield (
            row.place,
            trajectory.with_outcome(task_id=own.task_id, sample=own.sample, status=status, ending=own.ending),
        )


def _rebuilt_prompts(folder: Path, config: EnvConfig) -> tuple[dict[str, Messages], list[dict[str, Any]]]:
    """The prompts and the tools of an evaluation that did not store them. Only our own can be made again."""
    assert config.agent is not None
    built_in = tuple(name for name in config.agent.tools if name in BUILT_IN_TOOLS)
    if config.agent.external or built_in != config.agent.tools:
        say(f"{folder} did not store its agent's own prompts and tools, so its trajectories have ours")
    agent = config.agent.model_copy(update={"tools": built_in})
    env = AgentEnv(config.model_copy(update={"agent": agent}))
    prompts = {task.id: env.messages(task) for task in load_tasks(str(folder / "tasks.jsonl"))}
    return prompts, [] if agent.external else env.tool_schemas
