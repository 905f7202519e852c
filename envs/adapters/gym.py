"""The environments as Gymnasium's. An observation is the text of the new messages, and an action is a whole reply."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repairgym.common import InputError
from repairgym.envs.env import Env
from repairgym.envs.episodes import Conversation, Episode
from repairgym.envs.feedback.editor import EditRequest
from repairgym.envs.policy import Turn
from repairgym.rewards import Attempt, CreditRule, execution_reward, leak_of, with_unrepaired, with_verdicts
from repairgym.tasks import Grader, Submission, Task

Info = dict[str, Any]
Transition = tuple[str, float, bool, bool, Info]
_SAMPLE_LENGTH = 32


class AnyText(gymnasium.Space[str]):
    """The space of all strings. Gymnasium's own `Text` needs its characters listed, and a program may hold any."""

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return "".join(self.np_random.choice(list(string.printable), _SAMPLE_LENGTH))

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText)


@dataclass(frozen=True)
class BatchedEnv:
    """The tasks, and how a reply to one is scored. With an editor, a reply is feedback."""

    tasks: Sequence[Task]
    env: Env
    grader: Grader
    edit: Callable[[list[EditRequest]], list[tuple[Attempt, ...]]] | None = None
    partial_credit: float = 1.0
    close: Callable[[], None] = lambda: None
    credit_for: CreditRule = "fixed"

    def start(self, rng: np.random.Generator, options: Info | None = None) -> Conversation:
        """Starts an episode of the task that `options` name by `task_id`, or else of a random one."""
        task: Task | None
        if (wanted := (options or {}).get("task_id")) is None:
            task = self.tasks[int(rng.integers(len(self.tasks)))]
        elif (task := next((task for task in self.tasks if task.id == wanted), None)) is None:
            raise InputError(f"there is no task {wanted!r}")
        return Conversation(self.env, task, int(rng.spawn(1)[0].integers(2**31)))

    def step(
        self, conversations: Sequence[Conversation], replies: Sequence[str], rng: np.random.Generator
    ) -> list[Transition]:
        """Gives each conversation its reply, and scores those that end as one batch."""
        if len(replies) != len(conversations) or not all(isinstance(reply, str) for reply in replies):
            raise InputError(f"expected {len(conversations)} replies, each a string")
        episodes = [each.advance(Turn(reply)) for each, reply in zip(conversations, replies, strict=True)]
        graded = iter(self._grade([episode.attempt for episode in episodes if episode], rng))

        def transition(conversation: Conversation, episode: Episode | None) -> Transition:
            if episode is None:
                return _observation(conversation), 0.0, False, False, {"task_id": conversation.task.id}
            attempt, is_truncated = next(graded), episode.ending != "done"
            reward = execution_reward(attempt, self.partial_credit, self.credit_for)
            return "", reward, not is_truncated, is_truncated, _info(attempt)

        return list(map(transition, conversations, episodes))

    def _grade(self, attempts: list[Attempt], rng: np.random.Generator) -> list[Attempt]:
        """Adds edits and verdicts. A sandbox failure raises, so that it never becomes a reward."""
        if self.edit is not None:
            requests = [EditRequest(attempt.task, attempt.text, int(rng.integers(2**31))) for attempt in attempts]
            edits = self.edit(requests)
            attempts = [replace(attempt, edits=own) for attempt, own in zip(attempts, edits, strict=True)]
        attempts = with_verdicts(attempts, lambda rs: self.grader.grade(Submission(r.task, r.reply.patch) for r in rs))
        return with_unrepaired(attempts, self.grader, self.credit_for) if self.partial_credit else attempts


class TextEnv(gymnasium.Env[str, str]):
    """A Gymnasium environment that runs one episode at a time."""

    def __init__(self, batched: BatchedEnv) -> None:
        self.batched, self.observation_space, self.action_space = batched, AnyText(), AnyText()
        self._conversation: Conversation | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        super().reset(seed=seed)
        _close(self._conversation)
        self._conversation = self.batched.start(self.np_random, options)
        return _observation(self._conversation), {"task_id": self._conversation.task.id}

    def step(self, action: str) -> Transition:
        """A step after the episode's end starts another episode of the same task."""
        if self._conversation is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        if not self._conversation.is_open:
            self._conversation = self.batched.start(self.np_random, {"task_id": self._conversation.task.id})
        return self.batched.step([self._conversation], [action], self.np_random)[0]

    def close(self) -> None:
        _close(self._conversation)
        self.batched.close()


class TextVectorEnv(VectorEnv[Any, Any, Any]):
    """Several episodes, whose replies are tested as one batch. An episode that ends is replaced in the same step."""

    def __init__(self, batched: BatchedEnv, num_envs: int) -> None:
        self.batched, self.num_envs = batched, num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = AnyText(), AnyText()
        self.observation_space, self.action_space = (batch_space(AnyText(), num_envs) for _ in range(2))
        self.conversations: list[Conversation] = []

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[tuple[str, ...], Info]:
        super().reset(seed=seed)
        _close(*self.conversations)
        self.conversations = [self.batched.start(self.np_random, options) for _ in range(self.num_envs)]
        return self._observe()

    def step(self, actions: Sequence[str]) -> tuple[tuple[str, ...], Any, Any, Any, Info]:
        if not self.conversations:
            raise gymnasium.error.ResetNeeded("call reset before step")
        _, *columns, own_infos = zip(*self.batched.step(self.conversations, actions, self.np_random), strict=True)
        ended = [number for number, each in enumerate(self.conversations) if not each.is_open]
        for number in ended:
            self.conversations[number] = self.batched.start(self.np_random)
        observations, infos = self._observe()
        for number in ended:
            infos = self._add_info(infos, {"final_obs": "", "final_info": own_infos[number]}, number)
        rewards, terminated, truncated = map(np.array, columns)
        return observations, rewards, terminated, truncated, infos

    def close_extras(self, **_: Any) -> None:
        _close(*self.conversations)
        self.batched.close()

    def _observe(self) -> tuple[tuple[str, ...], Info]:
        infos = Info()
        for number, conversation in enumerate(self.conversations):
            infos = self._add_info(infos, {"task_id": conversation.task.id}, number)
        return tuple(map(_observation, self.conversations)), infos


def _close(*conversations: Conversation | None) -> None:
    for conversation in filter(None, conversations):
        conversation.close()


def _observation(conversation: Conversation) -> str:
    return "\n\n".join(message["content"] for message in conversation.observation)


def _info(attempt: Attempt) -> Info:
    verdict = attempt.verdict
    info = {"task_id": attempt.task.id, "status": verdict.status, "passed": verdict.passed, "total": verdict.total}
    info |= {"void_reason": verdict.void_reason} if verdict.void_reason else {}
    return info | ({"edit": attempt.edits[0].text, "leak": leak_of(attempt)} if attempt.edits else {})
