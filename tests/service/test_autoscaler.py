"""Ray's autoscaler, on its fake provider, follows the queue of `repairgym serve`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from network import TOKEN, answers, http, network

from support import COMMAND, wait_for

pytestmark = [pytest.mark.service, pytest.mark.long]
HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
EXECUTOR_NODE = {"CPU": 0, "sandbox": 1, "object_store_memory": 100 << 20}
CLUSTER = {
    "cluster_name": "test",
    "max_workers": 3,
    "idle_timeout_minutes": 0.05,
    "head_node_type": "ray.head.default",
    **{key: {} for key in ("auth", "file_mounts")},
    **{key: [] for key in ("setup_commands", "head_setup_commands", "worker_setup_commands", "cluster_synced_files")},
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "executor": {"resources": EXECUTOR_NODE, "node_config": {}, "min_workers": 0, "max_workers": 3},
    },
    "provider": {
        "type": "external",  # As `fake_multinode` it needs a file of defaults that Ray's wheel lacks.
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "head_node_id": HEAD_ID,
        "launch_multiple": True,
        **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
    },
}
VARIABLES = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}


def num_executor_nodes():
    reply = http().get("http://127.0.0.1:8265/api/v0/nodes", headers={"Authorization": f"Bearer {TOKEN}"}).json()
    time.sleep(0.5)
    return sum(
        node["state"] == "ALIVE" and "sandbox" in node["resources_total"] for node in reply["data"]["result"]["result"]
    )


def test_executor_nodes_come_with_the_queue_and_go_with_it():
    with network(0) as [hub]:
        (hub.home / "cluster.yaml").write_text(yaml.safe_dump(CLUSTER))
        identity = {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
        options = [f"--autoscaling-config={hub.home}/cluster.yaml", f"--object-store-memory={100 << 20}"]
        hub.repairgym("cluster", "up", "--cpus", 0, "--", *options, env=hub.env | VARIABLES | identity)
        assert num_executor_nodes() == 0
        executor = "executor={dedicated: true, cpus: 1, max_workers: 3, idle_seconds: 4}"
        server = hub.start(
            *COMMAND, "serve", "--address", "127.0.0.1:6379", executor, "wait_seconds=200", "queue_seconds=200"
        )
        wait_for(lambda: server.poll() is not None or answers("http://127.0.0.1:8000/v1/ping"), 300)
        assert num_executor_nodes() == 1
        assert http().post("http://127.0.0.1:8000/run_code", headers={"Host": "example.invalid"}).status_code == 403

        is_busy, began = True, time.monotonic()

        def keep_asking(number):
            body = {"code": f"import time; time.sleep(0.5); print({number})", "language": "python"}
            while is_busy:
                assert (
                    http().post("http://127.0.0.1:8000/run_code", json=body).json()["run_result"]["stdout"]
                    == f"{number}\n"
                )

        with ThreadPoolExecutor(12) as threads:
            clients = [threads.submit(keep_asking, number) for number in range(12)]
            try:
                wait_for(lambda: num_executor_nodes() == len(hub.find("ray::ExecutorActor")) == 3, 200)
            finally:
                is_busy, grown = False, time.monotonic()
        for client in clients:
            client.result()
        wait_for(lambda: num_executor_nodes() == 1, 200)
        print(f"Three nodes after {grown - began:.0f} s, and one again after {time.monotonic() - grown:.0f} s more")
        hub.repairgym("cluster", "down")
        wait_for(lambda: not hub.find("raylet"))
