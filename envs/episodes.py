"""The one episode loop, through which training, evaluation, `fix` and the HTTP API all sample."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from repairgym.common.user_code import running_user_code
from repairgym.envs.config import EnvConfig
from repairgym.envs.env import Draft, Env
from repairgym.envs.policy import TOO_LONG, GenerationRequest, Messages, Policy, Turn
from repairgym.envs.scheduler import MAX_THREADS, ask, in_thread, run_all, wait
from repairgym.rewards import Attempt
from repairgym.sandbox import ContainerError
from repairgym.tasks import Patch, Reply, Task, answer_of

NUM_STARTS = 3
NO_REPLY = Reply(None, "missing", Patch(problem="the prompt is too long"))
_SEED_STRIDE = 1_000_003
"""Separates the seeds of an episode's turns from those of episodes with neighbouring seeds."""
Adviser = Callable[[Draft], Awaitable[str | None]]
"""Gives feedback on an agent's draft, or none."""
T = TypeVar("T")


@dataclass(frozen=True)
class EpisodeRequest:
    """The task of one episode, and how its replies are sampled. A temperature of 0 is greedy."""

    task: Task
    seed: int = 0
    temperature: float = 0
    top_p: float = 1.0
    opening: tuple[Turn, ...] = ()
    """Turns of an earlier episode, which are played again before the policy takes over."""


@dataclass(frozen=True)
class Episode:
    """A finished episode. It has no turns if even its first prompt was too long."""

    turns: tuple[Turn, ...]
    ending: str
    """`done`, `max_turns`, `prompt_too_long`, or the name of the limit that spent its session."""
    attempt: Attempt
    transcript: Messages = field(default_factory=list)
    """The messages after the first prompt."""
    prompt: Messages = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    """An agent's first prompt, and the schemas of its tools. An external agent's are known only once it has run."""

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
            try:
                self.messages = self.observation = _checked(self._env.reset(task, seed))
            except BaseException:
                with contextlib.suppress(Exception):  # It may miss what `reset` did not get to, which is not the cause.
                    self._env.close()
                raise
        self._prompt_length = len(self.messages)

    def advance(self, turn: Turn) -> Episode | None:
        """Gives the environment the policy's turn, and returns the episode if that ends it."""
        if turn.stop_reason == "prompt_too_long":
            return self._finish("prompt_too_long")
        self.turns += (turn,)
        with self._calling_env():
            self._env.reply = turn.text
            self._env.note_turns(self.turns)
            observation = self._env.step(turn.text)
            self.observation = [] if observation is None else _checked(observation)
        self.messages = [*self.messages, {"role": "assistant", "content": turn.text}, *self.observation]
        if observation is None:
            return self._finish(self._env.ending)
        return self._finish("max_turns") if len(self.turns) >= self._config.max_turns else None

    @property
    def draft(self) -> Draft | None:
        return self._env.draft

    def add_feedback(self, feedback: str) -> None:
        """Appends feedback, without its author's thinking, to the message that the policy is about to read."""
        if text := answer_of(feedback).strip():
            *earlier, last = self.messages
            self.messages = [*earlier, last | {"content": f"{last['content']}\n\nFeedback: {text}"}]

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            with self._calling_env():
                self._env.close()

    def _finish(self, ending: str) -> Episode:
        attempt = Attempt(self.task, "", NO_REPLY)
        if self.turns:
            with self._calling_env():
                last = self.turns[-1]
                left = self._config.max_reply_tokens - len(last.action_ids) if last.action_ids else None
                attempt = replace(self._env.result(), was_cut_off=last.stop_reason == "length", tokens_left=left)
        self.close()
        prompt, transcript = self.messages[: self._prompt_length], self.messages[self._prompt_length :]
        if self._config.agent is None:
            return Episode(self.turns, ending, attempt, transcript)
        return Episode(self.turns, ending, attempt, transcript, prompt, self._env.tool_schemas)

    def _calling_env(self) -> contextlib.AbstractContextManager[None]:
        name = self._config.entry_point
        return contextlib.nullcontext() if name is None else running_user_code(f"the environment {name}", self.task.id)


async def play(
    env: Env,
    request: EpisodeRequest,
    policy: Policy,
    adviser: Adviser | None = None,
    on_restart: Callable[[], None] = lambda: None,
) -> Episode:
    """Runs one episode, within the limits of `env.config`. Between turns, the `adviser` is asked about any draft.

    If its session dies, it starts again from `reset` with the same seed. The last of `NUM_STARTS` such failures raises.
    """
    with contextlib.ExitStack() as stack:
        if env.slots is not None:
            await wait(stack.enter_context(env.slots.claim()))
        for _ in range(NUM_STARTS - 1):
            with contextlib.suppress(ContainerError):
                return await _play_once(env, request, policy, adviser)
            on_restart()
        return await _play_once(env, request, policy, adviser)


async def _play_once(env: Env, request: EpisodeRequest, policy: Policy, adviser: Adviser | None) -> Episode:
    async def in_env(function: Callable[[], T]) -> T:
        return await in_thread(function) if env.may_block else function()

    def start() -> Conversation:
        return stack.enter_context(contextlib.closing(Conversation(env, request.task, request.seed)))

    with contextlib.ExitStack() as stack:
        conversation, episode = await in_env(start), None
        while episode is None:
            if len(conversation.turns) < len(request.opening):
                turn = request.opening[len(conversation.turns)]
            else:
                if adviser and conversation.draft:
                    conversation.add_feedback(await adviser(conversation.draft) or "")
                fits = env.config.allows(policy.count_tokens(conversation.messages, conversation.turns))
                turn = await ask(policy, _next_request(request, conversation)) if fits else TOO_LONG
            episode = await in_env(partial(conversation.advance, turn))
        return episode


def run_episodes(
    env: Env, requests: Sequence[EpisodeRequest], policy: Policy, *, adviser: Adviser | None = None
) -> Iterator[tuple[int, Episode]]:
    """Plays the episodes side by side in this process, and yields each one's index and itself as it ends."""
    episodes = (play(env, request, policy, adviser) for request in requests)
    return run_all(episodes, env.slots.count if env.slots else MAX_THREADS)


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
    with contextlib.closing(Conversation(env, request.task, request.seed)) as conversation:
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
