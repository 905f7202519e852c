"""A call waits for the node that holds its image, but not for ever."""

import time

from repairgym.cluster.pools.calls import Job
from repairgym.cluster.pools.locality import PATIENCE_SECONDS, Locality, Resident


def job(affinity, age=0):
    return Job(None, None, [], affinity, queued_at=time.monotonic() - age)


def test_other_nodes_take_only_what_is_new_overdue_in_demand_or_orphaned():
    locality, image = Locality(), Resident("image")
    locality.add(image, "a")
    held, new, overdue, plain = job(image), job(Resident("other")), job(image, PATIENCE_SECONDS + 1), job(None)
    assert locality.allowed([held, new, overdue, plain], "b", {"a", "b"}) == [new, overdue, plain]
    assert locality.allowed([held], "a", {"a", "b"}) == locality.allowed([held], "b", {"b"}) == [held]
    assert len(locality.allowed([job(image) for _ in range(5)], "b", {"a", "b"})) == 5
