"""Turns tasks into groups of episodes. It needs no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from repairgym.actors.group import Group
from repairgym.actors.rollout.policy import LocalPolicy
from repairgym.actors.rollout.sampler import Sampler
from repairgym.common import InputError
from repairgym.envs import (
    Chat,
    Env,
    EnvConfig,
    EpisodeRequest,
    GenerationRequest,
    Turn,
    generate_if_fits,
    in_order,
    run_episodes,
)
from repairgym.tasks import Task


@dataclass(frozen=True)
class GroupRequest:
    """A task, and a seed for each of its episodes."""

    task: Task
    seeds: tuple[int, ...]


class RolloutWorker:
    """Runs episodes with the policy that is being trained."""

    def __init__(self, sampler: Sampler, chat: Chat, batch_samples: int) -> None:
        self.sampler, self._chat, self._batch_samples = sampler, chat, batch_samples

    def roll_out(self, requests: Sequence[GroupRequest], env: Env, temperature: float) -> list[Group]:
        policy = self._policy(env.config)
        starts = [EpisodeRequest(each.task, seed, temperature) for each in requests for seed in each.seeds]
        episodes = iter(in_order(run_episodes(env, starts, policy)))
        groups = [Group(each.task, tuple(islice(episodes, len(each.seeds)))) for each in requests]
        if unstarted := next((g.task.id for g in groups if not all(episode.turns for episode in g.episodes)), None):
            raise InputError(f"on task {unstarted}, the environment's `reset` gave a prompt over env.max_prompt_tokens")
        return groups

    def take_turns(self, requests: list[GenerationRequest], env: EnvConfig) -> list[Turn]:
        """The next turn of episodes that run elsewhere. Each turn is sampled wholly from one version of the weights."""
        return in_order(generate_if_fits(env, requests, self._policy(env)))

    def _policy(self, env: EnvConfig) -> LocalPolicy:
        return LocalPolicy(self._chat, lambda: self.sampler, env.max_reply_tokens, self._batch_samples)
