"""The unit of work, which is one task and its episodes, and what the driver reads of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from repairgym.actors.experience import GroupSize
from repairgym.envs import Episode, Messages
from repairgym.rewards import Attempt, Credit
from repairgym.tasks import Form, Task, Verdict


@dataclass(frozen=True)
class GroupRequest:
    """A task, and a seed for each of its episodes."""

    task: Task
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Group:
    """A task's episodes, on their way from the episode workers through the executors to the scorers."""

    task: Task
    episodes: tuple[Episode, ...]

    @property
    def attempts(self) -> list[Attempt]:
        return [episode.attempt for episode in self.episodes]

    def with_attempts(self, attempts: Iterable[Attempt]) -> "Group":
        pairs = zip(self.episodes, attempts, strict=True)
        return replace(self, episodes=tuple(replace(episode, attempt=attempt) for episode, attempt in pairs))


@dataclass(frozen=True)
class SampleReport:
    """An episode as `samples.jsonl` stores it. The driver fetches these only for the groups that it writes down."""

    completion: str
    """The last reply, or an agent's diff."""
    form: Form
    verdict: Verdict
    rewards: dict[str, float]
    """Each named reward, weighted."""
    num_tokens: int
    stop_reason: str
    policy_version: int
    edit: str | None = None
    """Where the completion is feedback, the editor's reply that the verdict is for."""
    leak: float | None = None
    credits: tuple[Credit, ...] = ()
    """What went to parts of the completion, weighted."""
    earlier_replies: tuple[str, ...] | None = None
    ending: str | None = None
    """This and the following fields are an agent's."""
    transcript: Messages | None = None
    tool_uses: dict[str, int] | None = None
    turn_credits: tuple[tuple[float, float], ...] | None = None
    """For each turn, the sum of its tokens' rewards and the bonus that each of them got."""


@dataclass(frozen=True)
class GroupSummary:
    """The few numbers that the driver reads of every group."""

    task_id: str
    size: GroupSize
    figures: tuple[dict[str, float], ...]
    """For each episode, its value of each metric that applies to it, such as `reward` and `pass_rate`."""
    void_reason: str | None = None
    """Why the first void run was void."""
