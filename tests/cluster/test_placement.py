"""A run's GPUs as one placement group. Ray only counts GPUs, so a cluster can be told that it has some."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.cluster.placement import pack
from repairgym.cluster.plan import Allocation

SHARES = st.tuples(st.integers(1, 8), st.sampled_from([0.02, 0.1, 0.25, 0.49, 0.51, 0.7, 1, 2]))


def plan_of(**shares):
    return {role: Allocation(role, n, 0.1, gpus, 1, wait_seconds=3) for role, (n, gpus) in shares.items()}


@given(learner=SHARES, rollout=SHARES, scorer=SHARES)
def test_every_worker_has_a_bundle_that_holds_it_and_no_gpu_is_overfilled(learner, rollout, scorer):
    bundles, indices = pack(plan := plan_of(learner=learner, rollout=rollout, scorer=scorer))
    taken = Counter()
    for role, share in plan.items():
        assert len(indices[role]) == share.workers
        for index in indices[role]:
            taken[index] += share.gpus
    assert [bundle["GPU"] for bundle in bundles] == pytest.approx([taken[n] for n in range(len(bundles))])
    assert all(bundle["GPU"] <= 1 or bundle["GPU"] % 1 == 0 for bundle in bundles)


def reserve_on_two_gpus():
    import ray

    from repairgym.cluster.errors import ClusterError
    from repairgym.cluster.placement import Reservation
    from repairgym.cluster.pools.host import actor_options
    from support import wait_for

    @ray.remote
    class Worker:
        def gpus(self):
            return ray.get_gpu_ids()

    ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False)
    too_many = Reservation(plan_of(learner=(2, 1), rollout=(1, 1)))
    with pytest.raises(ClusterError, match="waited 3 s for nodes with room for the learner, rollout: 3 of"):
        too_many.wait()
    assert ray.available_resources()["GPU"] == 2
    too_many.close()

    (shared := Reservation(plan_of(rollout=(2, 0.3), learner=(2, 0.7)))).wait()
    workers = [Worker.options(**actor_options(share, n)).remote() for share in shared.plan.values() for n in (0, 1)]
    first, second, *ranks = ray.get([worker.gpus.remote() for worker in workers])
    assert [first, second] == ranks
    assert first != second
    shared.close()
    wait_for(lambda: ray.available_resources().get("GPU") == 2)


@pytest.mark.slow
def test_gpus_are_taken_all_together_or_not_at_all_and_roles_that_share_meet_on_one():
    subprocess.run([sys.executable, __file__], check=True, timeout=300)


if __name__ == "__main__":  # In a process of its own, because the other tests share one Ray that has no GPU.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    reserve_on_two_gpus()
