"""Collects evaluated replies: as samples for the tasks that the page holds, and as outcomes for every task."""

from collections.abc import Callable
from dataclasses import dataclass, field

from repairgym.jobs.report.content import Evaluation, Outcome, Sample
from repairgym.jobs.report.diffs import ShownPatch
from repairgym.jobs.report.samples import make_sample
from repairgym.jobs.report.stored import StoredReply


@dataclass
class Replies:
    """The samples of one run, and the outcomes of each of its evaluations."""

    task_ids: frozenset[str]
    """The tasks whose replies become samples."""
    samples: list[Sample] = field(default_factory=list)
    num_seen: int = 0
    _outcomes: dict[tuple[str, str], dict[str, Outcome]] = field(default_factory=dict)

    def add(
        self, row: StoredReply, source: str, stage: str, digest: str | None, show: Callable[[StoredReply], ShownPatch]
    ) -> None:
        """Adds a reply, whose patch `show` draws if it is needed. Only a greedy reply is its task's outcome."""
        self.num_seen += 1
        if is_held := row.task_id in self.task_ids:
            self.samples.append(make_sample(row, source, stage, show(row)))
        if row.sample:
            return
        if (source, stage) not in self._outcomes:
            # A round has replies only to the tasks that still fail, so the others keep their earlier outcome.
            earlier = next(reversed(self._outcomes.values()), {}) if row.round else {}
            self._outcomes[source, stage] = dict(earlier)
        place = len(self.samples) - 1 if is_held else None
        self._outcomes[source, stage][row.task_id] = Outcome(row.task_id, row.status, digest, place)

    @property
    def evaluations(self) -> list[Evaluation]:
        return [Evaluation(source, stage, list(own.values())) for (source, stage), own in self._outcomes.items()]
