"""The one episode loop, through which training, evaluation, `fix` and the HTTP API all sample."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from repairgym.common.user_code import running_user_code
from repairgym.envs.config import EnvConfig
from repairgym.envs.env import Env
from repairgym.envs.policy import TOO_LONG, GenerationRequest, Messages, Policy, Turn
from repairgym.rewards import Attempt
from repairgym.tasks import Patch, Reply, Task

Ending = Literal["done", "max_turns", "prompt_too_long"]
NO_REPLY = Reply(None, "missing", Patch(problem="the prompt is too long"))
_SEED_STRIDE = 1_000_003
"""Separates the seeds of an episode's turns from those of episodes with neighbouring seeds."""


@dataclass(frozen=True)
class EpisodeRequest:
    """The task of one episode, and how its replies are sampled. A temperature of 0 is greedy."""

    task: Task
    seed: int = 0
    temperature: float = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Episode:
    """A finished episode. It has no turns if even its first prompt was too long."""

    turns: tuple[Turn, ...]
    ending: Ending
    attempt: Attempt

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return self.turns[0].observation_ids


class Conversation:
    """An episode under way in a fresh copy of `env`. Gymnasium steps one directly, with the replies it is given."""

    def __init__(self, env: Env, task: Task, seed: int) -> None:
        self.task = task
        self.turns: tuple[Turn, ...] = ()
        self.observation: Messages = []
        """The messages since the last reply."""
        self._config, self.is_open = env.config, True
        with self._calling_env():
            self._env = env.fresh()
            self._env.task = task
            self.messages = self.observation = _checked(self._env.reset(task, seed))

    def advance(self, turn: Turn) -> Episode | None:
        """Gives the environment the policy's turn, and returns the episode if that ends it."""
        if turn.stop_reason == "prompt_too_long":
            return self._finish("prompt_too_long")
        self.turns += (turn,)
        with self._calling_env():
            self._env.reply = turn.text
            observation = self._env.step(turn.text)
            self.observation = [] if observation is None else _checked(observation)
        self.messages = [*self.messages, {"role": "assistant", "content": turn.text}, *self.observation]
        if observation is None:
            return self._finish("done")
        return self._finish("max_turns") if len(self.turns) >= self._config.max_turns else None

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            with self._calling_env():
                self._env.close()

    def _finish(self, ending: Ending) -> Episode:
        attempt = Attempt(self.task, "", NO_REPLY)
        if self.turns:
            with self._calling_env():
                attempt = replace(self._env.result(), was_cut_off=self.turns[-1].stop_reason == "length")
        self.close()
        return Episode(self.turns, ending, attempt)

    def _calling_env(self) -> contextlib.AbstractContextManager[None]:
        name = self._config.entry_point
        return contextlib.nullcontext() if name is None else running_user_code(f"the environment {name}", self.task.id)


def run_episodes(env: Env, requests: Sequence[EpisodeRequest], policy: Policy) -> Iterator[tuple[int, Episode]]:
    """Runs an episode for each request, within the limits of `env.config`, and yields its index and itself as it ends.

    The episodes advance together, so the policy generates each turn of all of them as one batch.
    """
    running: dict[int, Conversation] = {}
    try:
        for index, request in enumerate(requests):
            running[index] = Conversation(env, request.task, request.seed)
        while indices := list(running):
            batch = [_next_request(requests[index], running[index]) for index in indices]
            for position, turn in generate_if_fits(env.config, batch, policy):
                if episode := running[index := indices[position]].advance(turn):
                    del running[index]
                    yield index, episode
    finally:
        for conversation in running.values():
            conversation.close()


def generate_if_fits(env: EnvConfig, requests: list[GenerationRequest], policy: Policy) -> Iterator[tuple[int, Turn]]:
    """Generates turns as the policy does, except that a prompt over the limit is never sent and gets `TOO_LONG`."""
    fitting = []
    for index, request in enumerate(requests):
        if env.allows(policy.count_tokens(request.messages, request.history)):
            fitting.append(index)
        else:
            yield index, TOO_LONG
    for position, turn in policy.generate([requests[index] for index in fitting]) if fitting else ():
        yield fitting[position], turn


def replay(env: Env, request: EpisodeRequest, turns: Sequence[Turn]) -> Episode:
    """Rebuilds an episode from its stored turns. If they do not end it, its next prompt was too long."""
    conversation = Conversation(env, request.task, request.seed)
    return next(filter(None, map(conversation.advance, [*turns, TOO_LONG])))


def sample_seeds(seed: str, step: int, position: int, task: Task, count: int) -> tuple[int, ...]:
    """Seeds for a task's episodes. They depend on the arguments alone, so that resumed work samples the same."""
    keys = (f"{seed}/{step}/{position}/{task.id}/{index}".encode() for index in range(count))
    return tuple(int.from_bytes(hashlib.sha256(key).digest()[:7]) for key in keys)


def _next_request(request: EpisodeRequest, conversation: Conversation) -> GenerationRequest:
    seed = request.seed + _SEED_STRIDE * len(conversation.turns)
    return GenerationRequest(conversation.messages, request.temperature, seed, request.top_p, conversation.turns)


def _checked(messages: Messages) -> Messages:
    def is_message(each: object) -> bool:
        return isinstance(each, dict) and all(isinstance(each.get(key), str) for key in ("role", "content"))

    if not (isinstance(messages, list) and messages and all(map(is_message, messages))):
        raise TypeError(f"expected a list of messages, each with a role and content, but got {messages!r:.80}")
    return messages
