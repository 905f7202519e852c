"""One job on three nodes that share no disk. It is resized, watched, and then broken in every way in turn.

The tests go in order, and `pytest -s` shows the recovery times.
"""

import json
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from network import HUB, TOKEN, Machine, answers, http, network
from safetensors.torch import load_file

from repairgym.tasks.sources import load_tasks, save_tasks
from support import COMMAND, read_lines, wait_for

pytestmark = [pytest.mark.service, pytest.mark.long]
DASHBOARD, PROMETHEUS = "http://10.77.0.1:8265", f"http://{HUB}:9090"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
STORAGE = {"AWS_ENDPOINT_URL": f"http://{HUB}:9000", "AWS_REGION": "test"}
STORAGE |= {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "a-secret"}
REWARDS = [{"kind": "execution"}, {"kind": "function", "function": "rewards:length"}]
NUM_STEPS = 24
RECIPE = {
    "scratch": {"width": 64, "layers": 2, "heads": 2},
    "tasks": {"train": "tasks.jsonl", "held_out": 4},  # An epoch is three steps.
    "env": {"reply_format": "whole", "max_prompt_tokens": 200, "max_reply_tokens": 56},
    "base": {"formats": ["whole"]},
    "rollout": {"backend": "transformers", "cpus": 1},
    "learner": {"cpus": 1, "ranks": 2, "zero_stage": 2},
    "stages": [
        {"kind": "sft", "steps": 60, "batch_tasks": 6, "lr": 5e-3},
        {
            "kind": "ppo",
            "steps": NUM_STEPS,
            "batch_tasks": 4,
            "group_size": 3,
            "rewards": REWARDS,
            "checkpoint_every": 2,
        },
    ],
}
# The reward lets through as many groups as the test allows, so that each fault meets a step in progress.
REWARD = (
    "from helper import await_turn\n\ndef length(attempt):\n    await_turn()\n    return len(attempt.text) % 7 / 7\n"
)
HELPER = """
import pathlib, time
def await_turn():
    gate = pathlib.Path({gate!r})
    while not (gate / "open").exists():
        try:
            return next(gate.glob("ticket-*")).unlink()
        except (StopIteration, FileNotFoundError):
            (gate / "waiting").touch()
            time.sleep(0.05)
"""
SMALL = ["--", f"--object-store-memory={200 << 20}"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@dataclass
class Site:
    hub: Machine
    head: Machine
    worker: Machine
    sandbox: Machine
    job: str = ""

    def command(self, *arguments, **options):
        return self.hub.repairgym(*arguments, "--address", DASHBOARD, **options)

    def submit(self, *overrides):
        return self.command("submit", "recipe.yaml", *overrides).strip()

    def ask(self, path):
        return http().get(DASHBOARD + path, headers=BEARER, timeout=60).json()

    def log(self, job=None):
        return self.ask(f"/api/jobs/{job or self.job}/logs")["logs"]

    def status(self, job=None):
        return self.ask(f"/api/jobs/{job or self.job}")["status"]

    def advance(self, num_steps=1):
        """Returns the seconds until that many more steps' samples are scored, and the next are waiting."""
        began, gate = time.monotonic(), self.hub.home / "gate"
        for number in range(12 * num_steps):
            (gate / f"ticket-{number}").touch()
        self.await_job(lambda: not list(gate.glob("ticket-*")))
        (gate / "waiting").unlink(missing_ok=True)
        self.await_job((gate / "waiting").exists)
        return time.monotonic() - began

    def await_job(self, condition):
        def check():
            assert self.status() in ("PENDING", "RUNNING"), self.log()
            return condition() or time.sleep(0.3)

        try:
            wait_for(check, 400)
        except AssertionError:
            print(self.log())
            raise

    def join(self, node):
        options = ["--sandbox", 2, "--cpus", 0] if node is self.sandbox else ["--cpus", 8]
        options += [*SMALL, f"--temp-dir={node.home}"]
        return node.start(*COMMAND, "cluster", "up", "--join", "10.77.0.1:6379", "--host", node.address, *options)


@pytest.fixture(scope="module")
def site():
    with network(3, **STORAGE, RAY_metrics_report_interval_ms="1000") as machines:
        site, home = Site(*machines), machines[0].home
        for folder in ("s3/bucket", "gate"):
            (home / folder).mkdir(parents=True)
        owner = {"MINIO_ROOT_USER": "key", "MINIO_ROOT_PASSWORD": "a-secret", "MINIO_UPDATE": "off", "CI": "true"}
        site.hub.start("minio", "server", f"--address={HUB}:9000", "s3", env=site.hub.env | owner, **QUIET)
        options = ["--host", site.head.address, "--cpus", 0, "--storage", "s3://bucket/team"]
        assert DASHBOARD in site.head.repairgym("cluster", "up", *options, *SMALL)
        assert [joining.wait() for joining in (site.join(site.worker), site.join(site.sandbox))] == [0, 0]
        scrape = yaml.safe_load(
            (Path(__file__).parents[2] / "docs/prometheus.yml").read_text().replace("HEAD", "10.77.0.1")
        )
        scrape["global"] = {"scrape_interval": "2s"}
        (home / "prometheus.yml").write_text(yaml.safe_dump(scrape))
        (home / "auth_token").write_text(TOKEN)
        site.hub.start("prometheus", f"--web.listen-address={HUB}:9090", **QUIET)
        save_tasks(home / "tasks.jsonl", load_tasks("builtin:micro:16"))
        (home / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
        (home / "rewards.py").write_text(REWARD)
        (home / "helper.py").write_text(HELPER.format(gate=str(home / "gate")))
        site.job = site.submit()
        site.advance()
        yield site


def test_the_cluster_and_its_job_are_listed_and_need_the_token(site):
    status = site.command("cluster", "status")
    assert status.count("alive") == 3
    assert site.job in status
    assert site.command("jobs", "status", site.job).splitlines()[:2] == [
        "running",
        "Run folder: s3://bucket/team/runs/recipe",
    ]
    assert f"Ray dashboard: {DASHBOARD}" in site.command("jobs", "logs", site.job)
    assert "no job nothing" in site.command("jobs", "status", "nothing", status=2)
    assert "RAY_AUTH_TOKEN" in site.command("jobs", "list", status=3, env=site.hub.env | {"RAY_AUTH_TOKEN": "wrong"})


def test_a_second_job_cannot_take_the_same_folder(site):
    assert "another run is using s3://" in site.command("submit", "recipe.yaml", "--follow", status=2)
    elsewhere = site.hub.repairgym("train", "recipe.yaml", "run_dir=s3://bucket/team/runs/recipe", status=2)
    assert "another run is using s3://" in elsewhere


def test_the_pool_goes_from_one_to_four_to_two_on_its_own_node(site):
    for size in (4, 2):
        assert site.command("scale", "executors", size).strip() == f"{site.job} has {size} executors"
        site.advance()
        assert len(site.sandbox.find("ray::ExecutorActor")) == size
    assert not site.worker.find("ray::ExecutorActor") + site.head.find("ray::ExecutorActor")
    assert not site.sandbox.find("ray::RolloutActor") + site.sandbox.find("ray::ScorerActor")


@pytest.mark.parametrize("role", ["Executor", "Rollout", "Scorer", "Learner"])
def test_a_killed_actor_is_replaced(site, role):
    (site.sandbox if role == "Executor" else site.worker).find(f"ray::{role}Actor")[-1].kill()
    print(f"{role}: {site.advance(2):.1f} s")
    assert ("from the last checkpoint" if role == "Learner" else f"Lost one {role.lower()} worker") in site.log()


def test_every_query_of_the_grafana_dashboard_has_data(site):
    print(f"No fault: {site.advance(2):.1f} s")
    wait_for(lambda: answers(f"{PROMETHEUS}/-/ready"))
    dashboard = json.loads((Path(__file__).parents[2] / "k8s/monitoring/grafana-dashboard.json").read_text())
    queries = [target["expr"].replace("$run", site.job) for panel in dashboard["panels"] for target in panel["targets"]]
    for query in (each for each in queries if "_sessions" not in each):  # This run has no agent.

        def has_data(query=query):
            rows = http().get(f"{PROMETHEUS}/api/v1/query", params={"query": query}).json()["data"]["result"]
            return any(row["value"][1] != "NaN" for row in rows) or time.sleep(1)

        wait_for(has_data, 60)


@pytest.mark.parametrize("which", ["sandbox", "worker"])
def test_a_lost_node_is_survived(site, which):
    getattr(site, which).pull_the_plug()
    joining = site.join(getattr(site, which))
    print(f"The {which} node: {site.advance(2):.1f} s")
    assert joining.wait() == 0
    # The run goes on with its first new executor, while the pool returns to the size that was asked for.
    wait_for(lambda: len(site.sandbox.find("ray::ExecutorActor")) == 2, 120)
    assert not site.worker.find("ray::ExecutorActor")


def test_a_killed_driver_leaves_no_sandbox_and_resumes_when_submitted_again(site):
    sandboxes = [child for actor in site.sandbox.find("ray::ExecutorActor") for child in actor.children(recursive=True)]
    trains = [each for each in site.head.find("repairgym train") if each.name() != "sh"]
    driver = min(trains, key=psutil.Process.create_time)  # Its fork server has the same command line.
    driver.send_signal(signal.SIGKILL)
    began, site.job = time.monotonic(), site.submit()
    site.await_job(lambda: "resuming after step" in site.log())
    site.advance(2)
    print(f"The driver: {time.monotonic() - began:.1f} s")
    assert sandboxes
    assert not [each for each in sandboxes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_the_run_ends_as_an_unbroken_one_beside_it_does(site):
    """The second is a plain `ray job submit`, and its folder is on a disk."""
    home, project = site.hub.home, site.hub.home / "project"
    project.mkdir()
    for name in ("tasks.jsonl", "recipe.yaml", "rewards.py"):
        (project / name).write_bytes((home / name).read_bytes())
    (project / "helper.py").write_text("def await_turn(): pass")
    command = ["repairgym", "train", "recipe.yaml", f"run_dir={home}/shared"]
    options = ["--address", DASHBOARD, "--working-dir", project, "--submission-id", "plain", "--no-wait"]
    site.hub.run(Path(COMMAND[0]).with_name("ray"), "job", "submit", *options, "--", *command)
    wait_for(lambda: site.status("plain") not in ("PENDING", "RUNNING") or time.sleep(1), 400)
    assert (site.status("plain"), site.status()) == ("SUCCEEDED", "RUNNING"), site.log("plain")
    (home / "gate/open").touch()
    followed = site.command("jobs", "logs", site.job, "--follow")
    assert followed.count("The model is in s3://bucket/team/runs/recipe/model") == 1 and site.log() in followed

    for job, out in ((site.job, "broken"), ("plain", "unbroken")):
        site.command("jobs", "fetch", job, "--out", out)
    broken, unbroken = (read_lines(home / out / "samples.jsonl") for out in ("broken", "unbroken"))
    assert not [row for row in broken if "dropped" in row or row["verdict"]["status"] == "executor_error"]
    tasks = [row["task_id"] for row in broken[::3]]
    assert len(tasks) == 4 * NUM_STEPS
    assert all(len(set(tasks[start : start + 12])) == 12 for start in range(0, len(tasks), 12))
    assert [row["rewards"] for row in broken] == [row["rewards"] for row in unbroken]
    assert len({row["rewards"]["execution"] for row in broken}) > 1
    weights = [load_file(home / out / "model/model.safetensors") for out in ("broken", "unbroken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    kept = (home / "s3/bucket/team/runs/recipe/stages/ppo/checkpoints").rglob("*.pt")
    assert {re.search(r"step-\d+", str(path))[0] for path in kept} == {f"step-{NUM_STEPS:08}"}


def test_down_stops_its_own_node_and_no_other(site):
    assert "Stopped a node" in site.worker.repairgym("cluster", "down")
    assert not site.worker.pids()
    assert site.sandbox.find("raylet")
    assert "nothing" in site.worker.repairgym("cluster", "down")
