"""Turns tasks into groups of episodes. It needs no Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from repairgym.actors.group import Group, GroupRequest
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import (
    GREEDY,
    AgentEnv,
    Editing,
    Env,
    Episode,
    EpisodeRequest,
    FeedbackModel,
    Messages,
    Policy,
    Turn,
)
from repairgym.envs.episodes import play, replay
from repairgym.envs.feedback.advice import play_feedback
from repairgym.envs.policy import in_order
from repairgym.envs.scheduler import MAX_THREADS, gather, run_all
from repairgym.envs.slots import Slots
from repairgym.sandbox import ContainerError, LocalGrader, SandboxConfig
from repairgym.tasks import Submission, Task

Model = TypeVar("Model")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Player(Generic[Model]):
    """A model, and the environment in which it is asked."""

    model: Model
    env: Env


@dataclass(frozen=True)
class Setup(Generic[Model]):
    """Who takes part in episodes, and how they are sampled. The driver's models are pools, and a worker's policies."""

    policy: Player[Model]
    temperature: float = 0
    top_p: float = 1.0
    adviser: Player[Model] | None = None
    """The feedback model that speaks between the policy's turns."""
    editor: Player[Model] | None = None
    """Where the policy writes feedback, the model that follows it."""
    editing: Editing = GREEDY

    @property
    def players(self) -> list[Player[Model]]:
        return [each for each in (self.policy, self.adviser, self.editor) if each is not None]

    @property
    def has_agent(self) -> bool:
        return any(each.env.config.agent is not None for each in self.players)

    def map(self, change: Callable[[Player[Model]], Player[Other]]) -> "Setup[Other]":
        adviser, editor = (change(each) if each else None for each in (self.adviser, self.editor))
        return Setup(change(self.policy), self.temperature, self.top_p, adviser, editor, self.editing)


class EpisodeWorker:
    """Owns the sessions of the episodes that it runs. All its calls together have at most `config.sessions` open."""

    def __init__(self, config: SandboxConfig) -> None:
        self._sandbox, self._slots = LocalGrader(config), Slots(config.sessions)

    def roll_out(self, requests: Sequence[GroupRequest], setup: Setup[Policy]) -> list[Group]:
        """Groups to train on, or to score."""
        groups = self._play(requests, setup)
        for group in groups:
            if not all(episode.turns for episode in group.episodes):
                raise InputError(f"the first prompt of task {group.task.id} is over env.max_prompt_tokens")
        return groups

    def transcribe(self, requests: Sequence[GroupRequest], setup: Setup[Policy]) -> list[Group]:
        """Groups for a driver to read, so without token ids. An episode whose prompt is too long has no turns."""

        def as_text(episode: Episode) -> Episode:
            return replace(episode, turns=tuple(Turn(turn.text, turn.stop_reason) for turn in episode.turns))

        return [Group(group.task, tuple(map(as_text, group.episodes))) for group in self._play(requests, setup)]

    def rehearse(self, task: Task, env: AgentEnv, replies: Sequence[str] | None) -> tuple[str, Messages]:
        """Plays these replies, or else the reference's script, in a session. Returns a status and the transcript.

        An external agent is run on the replies, and its transcript begins with the prompt that it wrote.
        """
        replies = replies or env.script(task, task.sources(self._sandbox.tree_of(task)))
        if not replies:
            return "no_reference", []
        with self._slots.claim() as granted:
            granted.result()
            episode = replay(env.in_sandbox(self._sandbox), EpisodeRequest(task), list(map(Turn, replies)))
        if episode.ending != "done" and (env.settings.external or "submit" in env.settings.tools):
            return "unfinished", []
        [verdict] = self._sandbox.grade([Submission(task, episode.attempt.reply.patch, detail="status")])
        prompt = episode.prompt if env.settings.external else []
        return verdict.or_raise(task).status, [*prompt, *episode.transcript]

    def close(self) -> None:
        self._sandbox.close()

    def _play(self, requests: Sequence[GroupRequest], setup: Setup[Policy]) -> list[Group]:
        with self._slots_for(requests, setup) as slots:
            setup = setup.map(lambda each: Player(each.model, each.env.in_sandbox(self._sandbox, slots)))
            return in_order(run_all([play_group(each, setup) for each in requests], max(slots.count, MAX_THREADS)))

    @contextmanager
    def _slots_for(self, requests: Sequence[GroupRequest], setup: Setup[Policy]) -> Iterator[Slots]:
        """A call in lock step takes all its slots at once, since other calls would otherwise decide its batches."""
        if not (setup.has_agent and any(each.model.in_lock_step for each in setup.players)):
            yield self._slots
            return
        count = min(sum(len(each.seeds) for each in requests) * setup.editing.edits, self._slots.count)
        with self._slots.claim(count) as granted:
            granted.result()
            yield Slots(count)


async def play_group(request: GroupRequest, setup: Setup[Policy]) -> Group:
    """An episode whose session keeps dying is left out of its group. If none is left, that is an error."""
    policy, env = setup.policy.model, setup.policy.env
    starts = [EpisodeRequest(request.task, seed, setup.temperature, setup.top_p) for seed in request.seeds]
    if setup.editor is not None:
        editing = setup.editor.env, setup.editor.model, setup.editing
        return Group(request.task, await play_feedback(starts, FeedbackModel(policy, env), *editing))
    adviser = FeedbackModel(setup.adviser.model, setup.adviser.env) if setup.adviser else None

    async def play_or_drop(start: EpisodeRequest) -> Episode | None:
        try:
            return await play(env, start, policy, adviser)
        except ContainerError:
            return None

    episodes = tuple(filter(None, await gather(map(play_or_drop, starts))))
    if not episodes:
        raise InfrastructureError(f"every session of task {request.task.id} died, again and again")
    return Group(request.task, episodes)
