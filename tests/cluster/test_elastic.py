from hypothesis import given
from hypothesis import strategies as st

from repairgym.cluster.pools.elastic import Bounds, Sizer
from repairgym.cluster.pools.pool import Load


def sizes(queues, bounds, size=1):
    """One tick a second, with two calls at a time for each worker."""
    sizer = Sizer(max_concurrency=2, idle_seconds=10)
    return [size := sizer.size(now, Load(size, 0, 0, queued, 0), bounds) for now, queued in enumerate(queues)]


def test_a_short_burst_adds_no_worker_and_a_lasting_queue_does():
    assert sizes([0] * 5 + [50, 50] + [0] * 5, Bounds(1, 8)) == [1] * 12
    assert sizes([7] * 5, Bounds(1, 8)) == [1, 1, 1, 4, 4]


def test_workers_stay_between_the_steps_of_a_run_and_leave_after_it():
    history = sizes(([50] * 4 + [0] * 6) * 3 + [0] * 10, Bounds(2, 8))
    assert set(history[3:33]) == {8}
    assert history[-1] == 2


@given(st.lists(st.integers(0, 100), min_size=1), st.integers(1, 5), st.integers(0, 5), st.integers(1, 20))
def test_the_size_is_always_within_the_bounds(queues, least, more, size):
    assert all(least <= each <= least + more for each in sizes(queues, Bounds(least, least + more), size))
