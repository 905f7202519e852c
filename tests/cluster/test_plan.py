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


def test_executors_take_sandbox_cores_where_any_node_offers_them():
    demands = [Demand("rollout", 1), Demand("executor", 2, dedicated=None)]
    assert make_plan(demands, [{"CPU": 8}])["executor"].bundle == {"CPU": 0.1}
    plan = make_plan(demands, [{"CPU": 8}, {"sandbox": 4}])
    assert (plan["executor"].bundle, plan["executor"].threads, plan["rollout"].bundle) == (
        {"sandbox": 0.1},
        2,
        {"CPU": 0.1},
    )


def test_a_run_that_will_wait_is_planned_for_nodes_that_are_not_there_yet():
    demands = [Demand("executor", 2, cpus=4, dedicated=True)]
    with pytest.raises(DoesNotFit, match="needs 8 sandbox cores"):
        make_plan(demands, [{"CPU": 8}])
    assert make_plan(demands, [{"CPU": 8}], wait_seconds=900)["executor"].wait_seconds == 900
