"""The frozen editor, which turns feedback into a patch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import Field

from repairgym.common import InputError
from repairgym.common.schema import Record
from repairgym.envs.config import EnvConfig
from repairgym.envs.episodes import EpisodeRequest, play
from repairgym.envs.feedback.env import hinted
from repairgym.envs.policy import Policy, in_order
from repairgym.envs.repair import RepairEnv
from repairgym.envs.scheduler import gather, run_all
from repairgym.rewards import Attempt
from repairgym.tasks import Task


class Editing(Record):
    """How the editor's replies are sampled. The defaults are Coffee-Gym's."""

    edits: int = Field(default=1, ge=1)
    """How many are sampled for each feedback. Their scores are averaged."""
    temperature: float = Field(default=0.4, ge=0)
    """The sampling temperature of the edits that reward feedback."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """The nucleus sampling threshold of those edits."""


GREEDY = Editing(temperature=0)


@dataclass(frozen=True)
class EditRequest:
    """A task, the feedback that the editor is to follow, and the seed of its first edit."""

    task: Task
    feedback: str | None
    seed: int = 0


@dataclass(frozen=True)
class Editor:
    """A policy that repairs code as feedback tells it to."""

    policy: Policy
    config: EnvConfig

    def edit(self, requests: Sequence[EditRequest], editing: Editing) -> list[tuple[Attempt, ...]]:
        """The edits for each request. Feedback that makes the prompt too long gets patches that do not apply."""
        return in_order(run_all(self.follow(request, editing) for request in requests))

    async def follow(self, request: EditRequest, editing: Editing) -> tuple[Attempt, ...]:
        if self.config.agent is not None:
            raise InputError("here an editor must answer in one reply, but this one is an agent")
        task, env = hinted(request.task, request.feedback), RepairEnv(self.config)
        seeds = range(request.seed, request.seed + editing.edits)
        starts = (EpisodeRequest(task, seed, editing.temperature, editing.top_p) for seed in seeds)
        episodes = await gather(play(env, start, self.policy) for start in starts)
        return tuple(as_edit(episode.attempt, request.task, self.config) for episode in episodes)


def as_edit(attempt: Attempt, task: Task, config: EnvConfig) -> Attempt:
    """An editor's attempt as a whole reply to the task itself, which has no hint."""
    return replace(attempt, task=task, text=config.reply_prefix + attempt.text)
