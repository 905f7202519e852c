"""Workers that are forks of the driver behave as new processes do, and end with it."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from network import network

from repairgym.cluster.local.processes import running_names
from support import wait_for

pytestmark = pytest.mark.slow

DRIVER = """
import fcntl, json, os, sys
from repairgym.cluster.local.forks import Preload
from repairgym.cluster.session import ray_session

lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
{before}
with ray_session(preload=Preload(driver=["numpy.random", "colorsys"], workers=["wave"])):
    import ray

    @ray.remote(num_cpus=0)
    class Actor:
        def describe(self):
            import numpy
            print("said by an actor")
            return dict(
                pid=os.getpid(),
                modules=[name for name in ("colorsys", "wave") if name in sys.modules],
                random=numpy.random.random(),
                variable=os.environ.get("OWN"),
                files=[os.path.realpath(f"/proc/self/fd/{{each}}") for each in os.listdir("/proc/self/fd")],
            )

    actors = [Actor.remote(), Actor.remote(), Actor.options(runtime_env=dict(env_vars=dict(OWN="1"))).remote()]
    with open("found.json", "w") as file:
        json.dump(ray.get([actor.describe.remote() for actor in actors]), file)
    input()
"""


@pytest.fixture
def start(tmp_path):
    """Starts the driver, and returns it, what its actors found, and every process that it has started."""
    started = []

    def start(before=""):
        command, output = [sys.executable, "-u", "-c", DRIVER.format(before=before)], tmp_path / "output"
        with output.open("w") as file:
            started.append(subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=file, text=True))
        found = tmp_path / "found.json"
        wait_for(lambda: found.exists() and found.read_text() and "said by an actor" in output.read_text(), 300)
        return started[0], json.loads(found.read_text()), psutil.Process(started[0].pid).children(recursive=True)

    yield start
    started[0].kill()
    started[0].communicate()


def test_forks_have_the_modules_but_not_the_drivers_files_or_each_others_random_numbers(start, tmp_path):
    driver, (first, second, with_environment), processes = start()
    assert first["modules"] == second["modules"] == ["colorsys", "wave"]
    assert first["random"] != second["random"]
    assert str(tmp_path / "lock") not in first["files"]
    assert (with_environment["variable"], with_environment["modules"]) == ("1", [])
    driver.communicate("\n")
    assert driver.returncode == 0
    wait_for(lambda: not running_names(processes))


def test_forks_end_when_the_driver_is_killed(start):
    driver, found, processes = start()
    assert found[0]["pid"] in [process.pid for process in processes]
    driver.send_signal(signal.SIGKILL)
    wait_for(lambda: running_names(processes) <= {"ray::DashboardAgent", "ray::RuntimeEnvAgent"})  # They take a minute.


def test_a_program_with_threads_is_not_forked(start):
    _, found, _ = start("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()")
    assert [each["modules"] for each in found] == [[], [], []]


JOB = """
import json, os, pathlib, signal, sys, threading
from repairgym.cluster.local.forks import Preload
from repairgym.cluster.session import ray_session

stopped = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopped.set())
with ray_session(preload=Preload(driver=["colorsys"], workers=[])):
    import ray

    @ray.remote(num_cpus=0)
    class Actor:
        def describe(self):
            import carried
            return dict(pid=os.getpid(), is_fork="colorsys" in sys.modules, own=os.environ["OWN"], files=os.listdir())

    head = {"node:__internal_head__": 0.01}
    actors = dict(
        head=Actor.options(resources=head).remote(),
        joined=Actor.options(resources={"sandbox": 0.01}).remote(),
        changed=Actor.options(resources=head, runtime_env={"env_vars": {"OWN": "2"}}).remote(),
        expanded=Actor.options(resources=head, runtime_env={"env_vars": {"OWN": "${HOME}"}}).remote(),
    )
    for name in ("started", "stopped"):
        found = {key: ray.get(actor.describe.remote()) for key, actor in actors.items()}
        pathlib.Path(sys.argv[1], name).write_text(json.dumps(found))
        stopped.wait()
"""


@pytest.mark.service
def test_a_jobs_workers_are_forks_on_the_head_alone_and_outlast_the_signal_that_stops_it():
    with network(2) as (hub, head, joined):
        small, dashboard = ["--", f"--object-store-memory={100 << 20}"], f"http://{head.address}:8265"
        head.repairgym("cluster", "up", "--host", head.address, "--cpus", 0, *small)
        joining = ["--join", f"{head.address}:6379", "--host", joined.address, "--sandbox", 1, "--cpus", 0]
        joined.repairgym("cluster", "up", *joining, *small, f"--temp-dir={joined.home}")
        (hub.home / "job").mkdir()
        (hub.home / "job/job_driver.py").write_text(JOB)
        (hub.home / "job/carried.py").write_text("")
        environment = {"working_dir": "job", "env_vars": {"OWN": "1", "RAY_JOB_STOP_WAIT_TIME_S": "300"}}
        options = ["--address", dashboard, "--runtime-env-json", json.dumps(environment), "--submission-id", "a"]
        command = ["exec", sys.executable, "job_driver.py", hub.home]
        hub.run(sys.executable, "-m", "ray.scripts.scripts", "job", "submit", *options, "--no-wait", "--", *command)
        started = hub.home / "started"
        found = json.loads(wait_for(lambda: started.exists() and started.read_text(), 300))
        assert {key: (each["is_fork"], each["own"]) for key, each in found.items()} == {
            "head": (True, "1"),
            "joined": (False, "1"),
            "changed": (False, "2"),
            "expanded": (False, str(head.home)),
        }
        assert all("carried.py" in each["files"] for each in found.values())
        assert found["head"]["pid"] in head.pids() and found["joined"]["pid"] in joined.pids()
        assert hub.repairgym("jobs", "stop", "a", "--address", dashboard).strip() == "stopped"
        assert json.loads((hub.home / "stopped").read_text())["head"]["pid"] == found["head"]["pid"]
        wait_for(lambda: not head.find("job_driver.py") and found["head"]["pid"] not in head.pids(), 120)


DASHBOARD = """
import queue, sys, time, psutil, requests
from repairgym.cluster.local import own_ray
from repairgym.cluster import tokens
from repairgym.cluster.session import ray_session

own_ray._DASHBOARD_DELAY_SECONDS, urls = 0, queue.Queue()
with ray_session(dashboard=True, announce=urls.put):
    if sys.argv[1] == "wait":
        headers = {"Authorization": f"Bearer {tokens.read_token()}"}
        print(requests.get(f"{urls.get(timeout=300)}/api/v0/nodes", headers=headers).json()["data"]["result"]["total"])
    while not any("dashboard.py" in " ".join(each.cmdline()) for each in psutil.Process().children()):
        time.sleep(0.05)
print(urls.qsize(), [each for each in psutil.Process().children() if each.status() != "zombie"])
"""


@pytest.mark.parametrize(("mode", "printed"), [("wait", "1\n0 []\n"), ("leave", "0 []\n")])
def test_the_dashboard_starts_in_the_background_and_a_session_may_end_meanwhile(mode, printed):
    result = subprocess.run([sys.executable, "-c", DASHBOARD, mode], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == (printed, 0), result.stderr
    assert "Traceback" not in result.stderr and "dashboard" not in result.stderr


ONE_TASK = """
import ray
from repairgym.cluster.session import ray_session

with ray_session(dashboard=False):
    print(ray.get(ray.remote(lambda: "ran").remote()))
"""


def test_ray_starts_without_a_library_that_only_its_dashboard_needs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['aiohttp_cors'] = None\n")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", ONE_TASK]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
    assert result.stdout == "ran\n", result.stderr
