"""Ray starts within a container's limits, and a start that fails says why and leaves nothing running."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import uuid
from pathlib import Path

import psutil
import pytest

import repairgym.common.limits as limits
from support import COMMAND

GIB = 1 << 30
IN_CONTAINER = """
import json, os, subprocess, sys, unittest.mock
from repairgym.cluster.local.limits import object_store_bytes
from repairgym.cluster.session import ray_session
from repairgym.common.limits import usable_cores
from repairgym.jobs.resources.machine import ray_cluster, this_machine

def describe(address=None):
    with ray_session(address):
        import numpy, ray
        total = ray.get(ray.remote(lambda array: int(array.sum())).remote(numpy.ones(100 << 20, "uint8")))
        return {"sum": total, "planned": ray_cluster().host_memory, **ray.cluster_resources()}

found = {"own": describe(), "cores": usable_cores(), "memory": this_machine().host_memory}
subprocess.run([*sys.argv[1:], "cluster", "up", "--", "--include-dashboard=false"], check=True)
found["up"] = describe("127.0.0.1:6379")
with unittest.mock.patch("ray._common.utils.get_system_memory", lambda: 2 << 40):
    from ray._private.services import determine_plasma_store_config
    found["folder_on_a_large_host"] = determine_plasma_store_config(object_store_bytes(), "/tmp")[0]
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.docker
def test_ray_runs_with_64_mb_of_shared_memory_and_within_limits_far_below_the_hosts():
    import docker

    folders = {sys.prefix, sys.base_prefix, sysconfig.get_path("purelib"), str(Path(__file__).parents[2]), "/usr"}
    container = docker.from_env().containers.run(
        os.environ["REPAIRGYM_TEST_IMAGE"],
        entrypoint=[sys.executable, "-c", IN_CONTAINER, *COMMAND],
        volumes=[f"{folder}:{folder}:ro" for folder in folders],
        environment={"RAY_AUTH_TOKEN": uuid.uuid4().hex},
        network_mode="none",
        shm_size="64m",
        mem_limit=2 * GIB,
        nano_cpus=1_500_000_000,
        detach=True,
    )
    try:
        assert container.wait(timeout=500)["StatusCode"] == 0, container.logs().decode()
        found = json.loads(container.logs(stderr=False).splitlines()[-1])
    finally:
        container.remove(force=True)
    assert (found["cores"], found["memory"], found["folder_on_a_large_host"]) == (1, 2 * GIB, "/tmp")
    for node in (found["own"], found["up"]):
        assert (node["sum"], node["CPU"], node["planned"]) == (100 << 20, 1, 2 * GIB)
        assert 100 << 20 < node["object_store_memory"] < 0.31 * 2 * GIB


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": GIB, "cpu.max": "150000 100000"}),
        ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max", "job/cpu.max": "50000 100000"}),
        (
            "4:memory:/docker/1\n1:cpu,cpuacct:/docker/1\n0::/",
            {"memory/memory.limit_in_bytes": GIB, "cpu/cpu.cfs_quota_us": 1000, "cpu/cpu.cfs_period_us": 1000},
        ),
    ],
)
def test_the_limits_of_a_cgroup_and_of_those_above_it_are_found(membership, files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text(membership)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert (limits.usable_cores(), limits.usable_memory()) == (64, psutil.virtual_memory().total)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (limits.usable_cores(), limits.usable_memory()) == (1, GIB)


def running_with(variable):
    found = psutil.process_iter(["environ", "cmdline", "status"])
    return [each for each in found if variable in (each.info["environ"] or ()) and each.info["status"] != "zombie"]


FAILING_START = """
import sys, unittest.mock, ray
from repairgym.cluster.session import ray_session

try:
    # Ray asks for its node once every process has been started.
    with unittest.mock.patch("ray._private.services.get_node", side_effect={failure}), ray_session():
        pass
except BaseException as error:
    print(type(error).__name__, str(error).replace("\\n", " "), flush=True)
input()
with ray_session():
    print(ray.get(ray.put("it starts")))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("Exception('timed out')", "ClusterError cannot start Ray: timed out"),
        ("KeyboardInterrupt", "KeyboardInterrupt"),
    ],
)
def test_a_start_that_fails_leaves_no_process_while_its_caller_lives_on(failure, message):
    variable, pipes = f"TEST_{uuid.uuid4().hex}", dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", FAILING_START.format(failure=failure)]
    with subprocess.Popen(command, env=os.environ | {variable: "1"}, text=True, **pipes) as caller:
        said, running = caller.stdout.readline(), running_with(variable)
        stdout, stderr = caller.communicate("\n")
    assert said.startswith(message)
    assert [each.pid for each in running] == [caller.pid]
    assert "it starts" in stdout and "Traceback" not in stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", [["doctor", "--gpu"], ["cluster", "up", "--port=6391", "--dashboard-port=8291"]])
def test_a_command_whose_ray_times_out_says_so_without_a_traceback(command, tmp_path):
    variable = f"TEST_{uuid.uuid4().hex}"
    env = os.environ | {variable: "1", "REPAIRGYM_CACHE": str(tmp_path), "RAY_AUTH_TOKEN": variable}
    env["RAY_gcs_storage"] = "nowhere"  # Ray's first server exits on this, and Ray waits for it in vain.
    env["RAY_gcs_server_port_wait_time_s"] = "1"
    result = subprocess.run([*COMMAND, *command], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 3
    assert re.search("(cannot start Ray|Ray did not start).*Timed out", result.stderr, re.DOTALL), result.stderr
    assert "Traceback" not in result.stderr and 'File "' not in result.stderr, result.stderr
    assert not running_with(variable)
