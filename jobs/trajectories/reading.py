"""Finds the trajectories in a file or a folder, whichever program saved them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field

from repairgym.common import InputError, Row, as_input_error, data_files, read_rows
from repairgym.common.schema import validating
from repairgym.envs.agents.tools import load_tools
from repairgym.envs.config import BUILT_IN_TOOLS, ToolFormat
from repairgym.jobs.console import say
from repairgym.jobs.trajectories import mini
from repairgym.jobs.trajectories.atif import Agent, Trajectory
from repairgym.jobs.trajectories.conversations import StepReader
from repairgym.jobs.trajectories.evaluations import is_evaluation, read_evaluation
from repairgym.jobs.trajectories.messages import Message, decoded, joined
from repairgym.tasks.task import Identifier

_BASH = {
    "name": mini.TOOL,
    "description": "Execute a bash command",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The bash command to execute"}},
        "required": ["command"],
    },
}
"""The one tool of mini-swe-agent, whose files do not describe it."""


@dataclass(frozen=True)
class Found:
    """A trajectory, which always names a task, and its place for messages."""

    place: str
    trajectory: Trajectory

    @property
    def task_id(self) -> str:
        return str(self.trajectory.outcome.task_id)


class _Chat(BaseModel):
    """A file of mini-swe-agent, or a row of chat data."""

    messages: Annotated[list[Message], BeforeValidator(decoded)]
    tools: Annotated[list[dict[str, Any]] | None, BeforeValidator(decoded)] = None
    task_id: Identifier | None = Field(
        default=None,
        validation_alias=AliasChoices("instance_id", "task_id", AliasPath("info", "config", "environment", "task_id")),
    )
    sample: int | None = None
    status: str | None = None
    ending: str | None = Field(default=None, validation_alias=AliasChoices("ending", AliasPath("info", "exit_status")))
    model: str | None = Field(default=None, validation_alias=AliasPath("info", "config", "model", "model_name"))
    mini_version: str | None = Field(default=None, validation_alias=AliasPath("info", "mini_version"))
    trajectory_format: str = ""


class _Trial(BaseModel):
    """The `result.json` of a Harbor trial."""

    task: str = Field(validation_alias=AliasChoices(AliasPath("task_id", "path"), "task_name"))
    rewards: dict[str, float] | None = Field(default=None, validation_alias=AliasPath("verifier_result", "rewards"))
    error: str | None = Field(default=None, validation_alias=AliasPath("exception_info", "exception_type"))

    @property
    def status(self) -> str | None:
        if not self.rewards:
            return None
        return "passed" if self.rewards.get("reward", min(self.rewards.values())) >= 1 else "failed"


def read_trajectories(path: Path) -> Iterator[Found]:
    """Raises InputError if there is none, or if a file of data is something else."""
    found = _in_folder(path) if path.is_dir() else _in_file(path)
    if (first := next(found, None)) is None:
        raise InputError(f"{path} has no trajectory")
    yield from chain([first], found)


def _in_folder(folder: Path) -> Iterator[Found]:
    if is_evaluation(folder):
        yield from (Found(*each) for each in read_evaluation(folder))
        return
    if folder.name == "agent" and _is_trial(folder.parent):
        folder = folder.parent
    if _is_trial(folder):
        if (folder / "agent/trajectory.json").exists():
            yield from _in_file(folder / "agent/trajectory.json")
        else:
            say(f"{folder} is left out, because this trial has no agent/trajectory.json")
        return
    inner = [each for each in sorted(folder.iterdir()) if each.is_dir() and not each.name.startswith(".")]
    if not any(map(_is_trial, inner)):  # The files beside a job's trials are its settings and its summary.
        files = [file for file in data_files(folder) if file.parent == folder and file.name != "preds.json"]
        parts = {part for file in files for part in _parts_of(file)} if len(files) > 1 else set()
        for file in files:
            if file not in parts:
                yield from _in_file(file)
    for each in inner:
        if not (each.is_symlink() and folder.resolve().is_relative_to(each.resolve())):
            yield from _in_folder(each)


def _is_trial(folder: Path) -> bool:
    return (folder / "trial.log").exists() or (folder / "agent/trajectory.json").exists()


def _parts_of(file: Path) -> Iterator[Path]:
    """The other files that belong to this one's episode: its continuation, and its sub-agents."""
    for row in read_rows(file):
        if "steps" in row.fields:
            with validating(row.place):
                own = Trajectory.model_validate(row.non_null)
            agents = (ref for step in own.steps for each in step.results for ref in each.subagent_trajectory_ref or ())
            names = [own.continued_trajectory_ref, *(ref.trajectory_path for ref in agents)]
            yield from (file.parent / name for name in names if name)


def _in_file(file: Path) -> Iterator[Found]:
    if file.name == "completions.jsonl" and is_evaluation(file.parent):
        yield from _in_folder(file.parent)
        return
    rows = read_rows(file)
    if (first := next(rows, None)) is None:
        raise InputError(f"{file} is empty, so it is not a trajectory")
    if "role" in first.fields:  # The file is the messages of one episode.
        first = Row(str(file), {"messages": [row.fields for row in chain([first], rows)]})
    for row in chain([first], rows):
        with as_input_error(row.place, ValueError), validating(row.place):
            if "steps" in row.non_null:
                trajectory = _with_continuations(Trajectory.model_validate(row.non_null), file)
            elif "messages" in row.non_null:
                trajectory = _from_chat(_Chat.model_validate(row.non_null))
            else:
                raise ValueError("it is not a trajectory, which has ATIF's `steps` or a list of `messages`")
        yield Found(row.place, _with_task(trajectory, file))


def _with_continuations(trajectory: Trajectory, file: Path) -> Trajectory:
    seen = {file.resolve()}
    while name := trajectory.continued_trajectory_ref:
        following = (file.parent / name).resolve()
        if following in seen or not following.is_relative_to(file.parent.resolve()):
            raise ValueError(f"continued_trajectory_ref: {name} must be a further file in the same folder")
        seen.add(following)
        row = next(read_rows(following), Row(str(following), {}))
        with validating(row.place):
            rest = Trajectory.model_validate(row.non_null)
        steps = [step.model_copy(update={"step_id": n}) for n, step in enumerate(trajectory.steps + rest.steps, 1)]
        trajectory = rest.model_copy(update={"steps": steps, "extra": rest.extra or trajectory.extra})
    return trajectory


def _with_task(trajectory: Trajectory, file: Path) -> Trajectory:
    """Takes the task and the verdict from a Harbor trial. Failing that and the record, the file's name is the task."""
    folder = file.resolve().parent
    if folder.name == "agent" and (folder.parent / "result.json").exists():
        row = next(read_rows(folder.parent / "result.json"), Row(str(folder.parent / "result.json"), {}))
        with validating(row.place):
            trial = _Trial.model_validate(row.fields)
        return trajectory.with_outcome(task_id=Path(trial.task).name, status=trial.status, ending=trial.error)
    if trajectory.outcome.task_id is not None:
        return trajectory
    notes = trajectory.extra.model_dump() if trajectory.extra else {}
    if isinstance(named := notes.get("task_id", notes.get("instance_id")), str | int):
        return trajectory.with_outcome(task_id=str(named))
    name = re.sub(r"\.traj.*|(\.(atif|jsonl?|parquet|gz))+$", "", file.name)
    return trajectory.with_outcome(task_id=folder.name if name == "trajectory" else name)


def _from_chat(chat: _Chat) -> Trajectory:
    texts = [joined(message.content) for message in chat.messages]
    is_mini = chat.trajectory_format.startswith(mini.NAME) or any(map(mini.MARKER.search, texts))
    is_mini = is_mini or any(message.extra.actions for message in chat.messages)
    has_calls = any(message.calls for message in chat.messages)
    tool_format: ToolFormat = "hermes" if has_calls or any("<tool_call>" in text for text in texts) else "text"
    ours = [tool.schema for tool in load_tools(BUILT_IN_TOOLS).values()]
    steps = StepReader(chat.tools or ours, tool_format, is_mini=is_mini and not has_calls).read(chat.messages)
    if not steps:
        raise ValueError("it has no messages")
    ending = chat.ending or chat.messages[-1].extra.exit_status or None
    agent = Agent(
        name=mini.NAME if is_mini else "unknown",
        version=chat.mini_version or "unknown",
        model_name=chat.model,
        tool_definitions=chat.tools or ([{"type": "function", "function": _BASH}] if is_mini and has_calls else None),
    )
    ending = "done" if ending == "Submitted" else ending
    trajectory = Trajectory(agent=agent, steps=steps)
    return trajectory.with_outcome(task_id=chat.task_id, sample=chat.sample, status=chat.status, ending=ending)
