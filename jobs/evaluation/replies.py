"""Samples an evaluation's episodes into a file, so that an interrupted evaluation goes on where it stopped."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import Field

from repairgym.common.schema import Record
from repairgym.envs.config import EnvConfig
from repairgym.envs.env import Env
from repairgym.envs.episodes import Episode, EpisodeRequest, replay, run_episodes, sample_seeds
from repairgym.envs.policy import Policy, Turn
from repairgym.jobs.store.jsonl import JsonlStore, Row
from repairgym.tasks.task import Task

Key = tuple[str, int]
"""A task's id and the number of a sample. Sample 0 is the greedy one."""


class EvalConfig(Record):
    """The model under evaluation, and how it is sampled."""

    model: str
    endpoint: str | None = None
    env: EnvConfig
    samples: int = Field(default=0, ge=0)
    """How many are drawn for pass@k, beside the greedy reply."""
    temperature: float = Field(default=0.2, gt=0)
    seed: int = 0


def collect_episodes(
    config: EvalConfig, env: Env, tasks: Sequence[Task], policy: Policy, path: Path
) -> dict[Key, Episode]:
    """Only the replies are stored, and every episode is rebuilt from those."""
    requests = {
        (task.id, number): EpisodeRequest(task, seed, config.temperature if number else 0)
        for task in tasks
        for number, seed in enumerate(sample_seeds(str(config.seed), 0, 0, task, config.samples + 1))
    }

    def sample(keys: list[Key]) -> Iterator[Row]:
        for index, episode in run_episodes(env, [requests[key] for key in keys], policy):
            yield {"task_id": keys[index][0], "sample": keys[index][1], **_row(episode)}

    (store := JsonlStore(path, "task_id", "sample")).fill("sampling", {key: key for key in requests}, sample)
    return {key: replay(env, request, _turns(store.rows[key])) for key, request in requests.items()}


def _row(episode: Episode) -> Row:
    if not episode.turns:
        return {"completion": "", "unfinished": "prompt_too_long"}
    *earlier, last = episode.turns
    row: Row = {"completion": last.text} | ({"unfinished": "out_of_tokens"} if last.stop_reason == "length" else {})
    return row | ({"earlier_replies": [turn.text for turn in earlier]} if earlier else {})


def _turns(row: Row) -> list[Turn]:
    if (reason := row.get("unfinished")) == "prompt_too_long":
        return []
    return [*map(Turn, row.get("earlier_replies", ())), Turn(row["completion"], "length" if reason else "stop")]
