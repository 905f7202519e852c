"""Collects an evaluation's replies in a file, so that an interrupted one goes on where it stopped."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import Policy, Question, Unfinished
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import progress
from repairgym.jobs.folders import whole_lines
from repairgym.jobs.schedule import sample_seeds
from repairgym.tasks.rows import FORMAT_VERSION
from repairgym.tasks.schema import Record
from repairgym.tasks.task import Task

Replies = dict[tuple[str, int], str]
"""By task id and sample number. Sample 0 is the greedy one."""


class EvalConfig(Record):
    model: str
    endpoint: str | None = None
    env: EnvConfig
    samples: int = Field(default=0, ge=0)
    """For pass@k, beside the greedy reply."""
    temperature: float = Field(default=0.2, gt=0)
    seed: int = 0


def collect_replies(config: EvalConfig, tasks: Sequence[Task], policy: Policy, path: Path) -> Replies:
    replies = {(row["task_id"], row["sample"]): _text_of(row) for row in map(json.loads, whole_lines(path))}
    env = RepairEnv(config.env)
    keys, questions = [], []
    for task in tasks:
        for number, seed in enumerate(sample_seeds(str(config.seed), 0, 0, task, config.samples + 1)):
            if (task.id, number) not in replies:
                keys.append((task.id, number))
                questions.append(Question(env.messages(task), config.temperature if number else 0, seed))
    if questions:
        with path.open("a", buffering=1) as file, progress("sampling", len(questions)) as advance:
            for index, text in policy.answer(questions):
                task_id, number = keys[index]
                replies[task_id, number] = text
                row = {"version": FORMAT_VERSION, "task_id": task_id, "sample": number, "completion": text}
                row |= {"unfinished": text.reason} if isinstance(text, Unfinished) else {}
                file.write(json.dumps(row) + "\n")
                advance("")
    return replies


def _text_of(row: dict[str, Any]) -> str:
    return Unfinished(row["completion"], row["unfinished"]) if "unfinished" in row else str(row["completion"])
