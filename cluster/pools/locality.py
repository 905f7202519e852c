"""Keeps calls on the nodes that already hold what they need, such as a Docker image."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from repairgym.cluster.pools.calls import Job

PATIENCE_SECONDS = 120
"""A call waits this long for a node that holds its item, which is about what fetching an image elsewhere takes."""
_MAX_WAITING = 4
"""An item that more queued calls need is worth having on another node too."""


@dataclass(frozen=True)
class Resident:
    """The affinity of a call that needs an item which is slow to fetch, and which a node's workers share."""

    item: Hashable


class Locality:
    """Remembers which nodes have served each `Resident`. Pools on the same nodes may share it."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, frozenset[str]] = defaultdict(frozenset)

    def add(self, affinity: Hashable, node: str) -> None:
        if isinstance(affinity, Resident):
            self._nodes[affinity] |= {node}

    def nodes_of(self, affinity: Hashable) -> frozenset[str]:
        return self._nodes.get(affinity, frozenset())

    def allowed(self, jobs: Sequence[Job], node: str, living: Collection[str]) -> list[Job]:
        """The jobs that a worker on this node may take. The others wait for a living node that holds their item."""
        waiting = Counter(job.affinity for job in jobs)
        overdue = time.monotonic() - PATIENCE_SECONDS

        def is_elsewhere(job: Job) -> bool:
            holders = self.nodes_of(job.affinity).intersection(living)
            is_urgent = waiting[job.affinity] > _MAX_WAITING or job.queued_at < overdue
            return bool(holders) and node not in holders and not is_urgent

        return [job for job in jobs if not is_elsewhere(job)]
