import pytest

from repairgym.cluster.errors import DoesNotFit
from repairgym.cluster.plan import Demand, make_plan


def test_roles_share_a_small_machine_and_workers_of_one_role_divide_it():
    plan = make_plan([Demand("rollout", 1), Demand("learner", 2), Demand("executor", 1, cpus=1)], [{"CPU": 2}])
    assert [share.threads for share in plan.values()] == [2, 1, 1]


def test_a_shortfall_is_given_as_need_against_supply():
    with pytest.raises(DoesNotFit, match=r"needs 6 GPUs \(rollout 2, learner 4\); the cluster has 4"):
        make_plan([Demand("rollout", 1, gpus=2), Demand("learner", 4, gpus=1)], [{"CPU": 8, "GPU": 4}])


def test_a_worker_must_fit_on_one_node():
    nodes = [{"CPU": 8, "GPU": 2}] * 2
    assert make_plan([Demand("learner", 2, gpus=1), Demand("rollout", 1, gpus=2)], nodes)["rollout"].gpus == 2
    with pytest.raises(DoesNotFit, match="4 GPUs on one node"):
        make_plan([Demand("rollout", 1, gpus=4)], nodes)
