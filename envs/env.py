"""The base class of environments. An environment turns a task into messages, and a policy's replies into an attempt."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import CountTokens, Messages, Turn
from repairgym.envs.slots import Slots
from repairgym.rewards import Attempt
from repairgym.sandbox import LocalGrader
from repairgym.tasks import Reply, Task


@dataclass(frozen=True)
class Draft:
    """An agent's work so far, after a turn in which it saw its tests fail."""

    task: Task
    sources: Mapping[str, str]
    diff: str
    failure: str
    num_turns: int


class Env(ABC):
    """An instance runs one episode, which by default ends after one reply.

    The episode loop sets `task` before it calls `reset`, and `reply` before each `step`. A `lenient` environment also
    accepts a patch that parses only after its format has been corrected. Evaluation is never lenient.
    """

    task: Task
    reply: str
    ending = "done"
    """Why the episode is over, once `step` has returned None."""
    shows_code = True
    """Whether the prompt shows the task's code, so that a repository's must be chosen for it."""
    slots: Slots | None = None
    """If its episodes hold sessions, what bounds their number."""
    draft: Draft | None = None
    """The work that a feedback model may comment on before the next turn, if there is any."""

    def __init__(self, config: EnvConfig, *, lenient: bool = False) -> None:
        self.config, self.lenient = config, lenient

    @abstractmethod
    def messages(self, task: Task) -> Messages:
        """The task's first prompt. It is also called outside episodes, so it must change nothing."""

    @abstractmethod
    def read(self, task: Task, text: str) -> Reply:
        """Finds the patch in a reply."""

    @abstractmethod
    def demonstration(self, task: Task) -> str | None:
        """A correct reply for SFT to imitate, if the task has one."""

    def reset(self, task: Task, seed: int) -> Messages:
        """Starts the episode, and returns the messages that the policy sees first."""
        return self.messages(task)

    def note_turns(self, turns: Sequence[Turn]) -> None:  # noqa: B027
        """Is shown the policy's turns before each `step`, for an environment that needs more than the reply's text."""

    def step(self, reply: str) -> Messages | None:
        """Returns the messages that follow the policy's reply, or None to end the episode."""
        return None

    def result(self) -> Attempt:
        """The attempt that is graded and rewarded. By default it is the last reply."""
        return Attempt(self.task, self.reply, self.read(self.task, self.reply))

    def close(self) -> None:  # noqa: B027
        """Frees what the episode holds, however it has ended."""

    @property
    def may_block(self) -> bool:
        """Whether its steps run tools or a user's code. They then run in threads, so that no other episode waits."""
        return self.config.agent is not None or self.config.entry_point is not None

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """The tools that the policy may call in this episode."""
        return []

    def in_sandbox(self, sandbox: LocalGrader, slots: Slots | None = None) -> Self:
        """The environment, ready to run episodes. One that needs sessions opens them there, within any `slots`."""
        return self

    def fresh(self, *, lenient: bool | None = None) -> Self:
        """Another environment of the same kind and settings."""
        return type(self)(self.config, lenient=self.lenient if lenient is None else lenient)

    def fits(self, task: Task, count_tokens: CountTokens) -> bool:
        """Whether the task's first prompt is short enough."""
        return self.config.allows(count_tokens(self.messages(task)))
