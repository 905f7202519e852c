"""The unit of work, one task and its samples, and the small report of it that the driver reads."""

from dataclasses import dataclass

from repairgym.actors.experience import Sample
from repairgym.rewards.attempt import Attempt, Credit
from repairgym.tasks.replies import Form
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Verdict


@dataclass(frozen=True)
class Group:
    task: Task
    prompt_ids: tuple[int, ...]
    samples: tuple[Sample, ...]
    token_ends: tuple[tuple[int, ...], ...]
    """For each sample, how many characters of its text are complete after each token."""
    attempts: tuple[Attempt, ...]
    """Their verdicts are filled in by the executor."""


@dataclass(frozen=True)
class SampleReport:
    completion: str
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


@dataclass(frozen=True)
class GroupReport:
    task_id: str
    samples: tuple[SampleReport, ...]

    @property
    def was_executed(self) -> bool:
        return self.samples[0].verdict.status != "not_run"
