"""The environments as Gymnasium's. An episode is one step: a prompt is observed, and the action is the whole reply."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repairgym.envs.editor import Advice, Editing, Editor
from repairgym.envs.feedback import Env
from repairgym.rewards.attempt import Attempt, with_verdicts
from repairgym.rewards.leak import leak_of
from repairgym.rewards.rules import CreditRule, execution_reward
from repairgym.tasks.errors import InputError
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Grader, Submission

Info = dict[str, Any]
_SAMPLE_LENGTH = 32


class AnyText(gymnasium.Space[str]):
    """Gymnasium's own `Text` needs its characters listed, and a program may hold any."""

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
class Game:
    """The tasks, and how a reply to one is scored. With an editor, a reply is feedback."""

    tasks: Sequence[Task]
    env: Env
    grader: Grader
    editor: Editor | None = None
    editing: Editing = Editing()  # noqa: RUF009
    partial_credit: float = 1.0
    close: Callable[[], None] = lambda: None
    credit_for: CreditRule = "fail_to_pass"

    def prompt(self, task: Task) -> str:
        return "\n\n".join(message["content"] for message in self.env.messages(task))

    def draw(self, rng: np.random.Generator, options: Info | None = None) -> Task:
        if (wanted := (options or {}).get("task_id")) is None:
            return self.tasks[int(rng.integers(len(self.tasks)))]
        if (task := next((task for task in self.tasks if task.id == wanted), None)) is None:
            raise InputError(f"there is no task {wanted!r}")
        return task

    def play(self, tasks: Sequence[Task], replies: Sequence[str], rng: np.random.Generator) -> list[tuple[float, Info]]:
        """Raises where the sandbox failed, so that our failure never becomes a reward."""
        if len(replies) != len(tasks) or not all(isinstance(reply, str) for reply in replies):
            raise InputError(f"expected {len(tasks)} replies, each a string")
        pairs = list(zip(tasks, replies, strict=True))
        attempts = [Attempt(task, text, self.env.read(task, text, mend=False)) for task, text in pairs]
        if self.editor is not None:
            advice = [Advice(task, text, int(rng.integers(2**31))) for task, text in pairs]
            edits = self.editor.follow(advice, self.editing)
            attempts = [replace(attempt, edits=own) for attempt, own in zip(attempts, edits, strict=True)]
        judged = with_verdicts(
            attempts, lambda runs: self.grader.grade(Submission(r.task, r.reply.patch) for r in runs)
        )
        return [(execution_reward(each, self.partial_credit, self.credit_for), _info(each)) for each in judged]


class TextEnv(gymnasium.Env[str, str]):
    def __init__(self, game: Game) -> None:
        self.game, self.observation_space, self.action_space = game, AnyText(), AnyText()
        self._task: Task | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """`options` may name a `task_id`."""
        super().reset(seed=seed)
        self._task = self.game.draw(self.np_random, options)
        return self.game.prompt(self._task), {"task_id": self._task.id}

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        if self._task is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        [(reward, info)] = self.game.play([self._task], [action], self.np_random)
        return "", reward, True, False, info

    def close(self) -> None:
        self.game.close()


class TextVectorEnv(VectorEnv[Any, Any, Any]):
    """Its replies are edited and tested as one batch. A step returns the next prompts, so no reply is wasted."""

    def __init__(self, game: Game, num_envs: int) -> None:
        self.game, self.num_envs = game, num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = AnyText(), AnyText()
        self.observation_space, self.action_space = (batch_space(AnyText(), num_envs) for _ in range(2))
        self.tasks: list[Task] = []

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[tuple[str, ...], Info]:
        super().reset(seed=seed)
        self.tasks, infos = [self.game.draw(self.np_random, options) for _ in range(self.num_envs)], Info()
        for number, task in enumerate(self.tasks):
            infos = self._add_info(infos, {"task_id": task.id}, number)
        return tuple(map(self.game.prompt, self.tasks)), infos

    def step(self, actions: Sequence[str]) -> tuple[tuple[str, ...], Any, Any, Any, Info]:
        if not self.tasks:
            raise gymnasium.error.ResetNeeded("call reset before step")
        outcomes = self.game.play(self.tasks, actions, self.np_random)
        prompts, infos = self.reset()
        for number, (_, info) in enumerate(outcomes):
            infos = self._add_info(infos, {"final_obs": "", "final_info": info}, number)
        ended = np.ones(self.num_envs, dtype=bool)
        return prompts, np.array([reward for reward, _ in outcomes]), ended, ~ended, infos

    def close_extras(self, **_: Any) -> None:
        self.game.close()


def _info(attempt: Attempt) -> Info:
    verdict = attempt.verdict
    info = {"task_id": attempt.task.id, "status": verdict.status, "passed": verdict.passed, "total": verdict.total}
    info |= {"void_reason": verdict.void_reason} if verdict.void_reason else {}
    return info | ({"edit": attempt.edits[0].text, "leak": leak_of(attempt)} if attempt.edits else {})
