"""What the driver holds of a step's groups: futures while they are under way, and then refs and counts."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Self

from repairgym.actors import Experience, GroupSize, GroupSummary, SampleReport
from repairgym.cluster.errors import WorkDropped
from repairgym.cluster.pools.calls import Ref, fetch
from repairgym.jobs.training.workers import LeftOut, ScoredGroup
from repairgym.rewards import TaskExamples


@dataclass(frozen=True)
class EncodedGroup:
    """The future of a group of stored texts that is being tokenised. Its size is estimated from their characters."""

    task_id: str
    experience: Future[Ref[Experience]]
    size: GroupSize


PendingGroup = ScoredGroup | EncodedGroup
Launch = Callable[[int], Sequence[PendingGroup]]
"""Launches the batch of a given number."""


@dataclass
class Batch:
    """A step's groups once they are ready."""

    num_logged: int = 0
    """How many groups' samples are fetched for the log."""
    experiences: list[Ref[Experience]] = field(default_factory=list)
    sizes: list[GroupSize] = field(default_factory=list)
    summaries: list[GroupSummary] = field(default_factory=list)
    logged: list[tuple[str, SampleReport]] = field(default_factory=list)
    examples: list[TaskExamples] = field(default_factory=list)
    """The tested groups, if they are kept for reward models to learn from."""
    dropped: list[tuple[str, str]] = field(default_factory=list)
    """The task and the cause of each group that an infrastructure failure dropped. It is never scored."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """The same for each task that was not sampled at all."""

    @property
    def with_signal(self) -> list[int]:
        """The positions of the groups that prefer some episode to another."""
        return [at for at, size in enumerate(self.sizes) if not (size.is_tied or size.is_empty)]

    def collect(self, groups: Sequence[PendingGroup]) -> Self:
        """Waits for these groups, and adds them."""
        for group in groups:
            try:
                self._add(group)
            except LeftOut as error:
                self.left_out.append((group.task_id, str(error)))
            except WorkDropped as error:
                self.dropped.append((group.task_id, str(error)))
        return self

    def train_only(self, positions: Sequence[int]) -> None:
        """Keeps the other groups from the learner. They still count in the metrics."""
        self.experiences = [self.experiences[at] for at in positions]
        self.sizes = [self.sizes[at] for at in positions]

    def _add(self, group: PendingGroup) -> None:
        experience = group.experience.result()
        if isinstance(group, EncodedGroup):
            size = group.size
        else:
            if group.examples is not None:
                self.examples.append(fetch(group.examples.result()))
            self.summaries.append(fetch(group.summary.result()))
            size = self.summaries[-1].size
            if len(self.summaries) <= self.num_logged:
                self.logged += [(group.task_id, report) for report in fetch(group.reports.result())]
        self.experiences.append(experience)
        self.sizes.append(size)
