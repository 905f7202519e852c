"""Tasks whose images come from a real registry, with some missing or rate-limited, and a small disk."""

import contextlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import docker
import pytest
import yaml
from images import CREDENTIALS, Registry, archive, system_files
from network import network

from repairgym.common import InfrastructureError, write_rows
from repairgym.jobs.evaluation.preparation import NeededSet, Preparer
from repairgym.sandbox import LocalGrader, RateLimited, SandboxConfig
from repairgym.sandbox.environments.disk_cache import Contents, DiskCache
from repairgym.tasks import load_tasks, write_diff
from support import COMMAND, ONE_THREAD, read_lines, run_command, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.docker]
BALLAST, SYSTEM = 1_000_000, system_files()
SCRIPT = """cd /testbed
: '>>>>> Start Test Output'
grep -q 'return 2' lib.c && echo 'PASS: f' || echo 'FAIL: f'
: '>>>>> End Test Output'
"""
REPAIR = "lib.c\n<<<<<<< SEARCH\n  return 1;\n=======\n  return 2;\n>>>>>>> REPLACE\n"
"""Every reply begins with this, so that a random model's replies are tested, and pass."""


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    with (
        contextlib.closing(Registry(tmp_path / "registry")) as started,
        contextlib.closing(docker.from_env()) as client,
    ):
        started.held = lambda: {
            tag for image in client.api.images() for tag in image["RepoTags"] or () if "owner_1776_lib-" in tag
        }
        started.client = client
        yield started
        for name in started.held():
            client.images.remove(name, force=True)


def publish(registry, count, address=None):
    """Returns rows of SWE-bench Multilingual's form. Every tenth has no image, and every seventh is refused twice."""
    base, rows = archive(SYSTEM), []
    for number in range(count):
        name, code = (
            f"swebench/sweb.eval.x86_64.owner_1776_lib-{number}",
            {"lib.c": f"f{number}() {{\n  return 1;\n}}\n"},
        )
        if number % 10 != 9:
            own = {"testbed/lib.c": code["lib.c"], "opt/ballast": random.Random(number).randbytes(BALLAST)}
            registry.push(name, base, archive(own))
        registry.refusals[name] = 4 * (number % 7 == 6)  # A pull asks twice.
        row = {"instance_id": f"lib-{number}", "repo": "owner/lib", "problem_statement": "It should return 2."}
        row |= {"patch": write_diff(code, {"lib.c": code["lib.c"].replace("return 1", "return 2")}), "test_patch": ""}
        row |= {"FAIL_TO_PASS": ["f"], "PASS_TO_PASS": [], "eval_script": SCRIPT, "log_parser": "parse_log_jq"}
        rows.append(row | {"image": f"{address or registry.address}/{name}:latest"})
    return rows


def gigabytes_for(num_images):
    return (sum(map(len, SYSTEM.values())) + (num_images + 0.9) * BALLAST) / 1e9


@contextlib.contextmanager
def watching(registry):
    """Counts the engine's images, again and again."""
    counts, done = [], threading.Event()

    def watch():
        while not done.wait(0.5):
            counts.append(len(registry.held()))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield counts
    finally:
        done.set()
        thread.join()


def test_prepare_backs_off_resumes_and_evicts_only_what_it_pulled(registry, tmp_path):
    write_rows(registry_rows := tmp_path / "rows.jsonl", rows := publish(registry, 10))
    registry.client.images.pull(users := rows[0]["image"])
    result = run_command("tasks", "prepare", registry_rows, "--out", "ready.jsonl")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("unprepared\tlib-9\t") and "there is no Docker image" in result.stdout
    assert (len(read_lines("ready.jsonl")), len(registry.held()), registry.refusals.total()) == (9, 9, 0)

    pulls = registry.pulls.total()
    assert run_command("tasks", "prepare", "ready.jsonl").returncode == 0
    assert registry.pulls.total() == pulls

    write_rows(registry_rows, [*publish(registry, 13)[10:], *rows[1:6]])
    budget = os.environ | {"REPAIRGYM_DISK_GB": str(gigabytes_for(3))}
    result = run_command("grade", registry_rows, "--reference", "--slots", 1, "--out", "out.jsonl", env=budget)
    assert "8 passed" in result.stderr and "exceeded" not in result.stderr, result.stderr
    assert users in registry.held() and len(registry.held()) <= 4


def test_an_image_that_the_user_has_since_given_the_same_name_is_not_evicted(registry, tmp_path):
    first, *others = rows = publish(registry, 4)
    write_rows(tmp_path / "rows.jsonl", [first])
    assert run_command("tasks", "prepare", "rows.jsonl").returncode == 0
    registry.client.images.remove(first["image"])
    (own := registry.client.images.pull(rows[1]["image"])).tag(first["image"].removesuffix(":latest"))
    write_rows(tmp_path / "rows.jsonl", others[1:])
    assert run_command("tasks", "prepare", "rows.jsonl", "--disk-gb", gigabytes_for(1)).returncode == 0
    assert registry.client.images.get(first["image"]).id == own.id


def test_an_empty_cache_prepares_few_tasks_until_it_knows_their_size(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path))
    cache = DiskCache(1000, lambda _: True)
    assert cache.capacity() == 2
    cache.acquire("first", lambda _: Contents(parts={"first": 100}))
    assert cache.capacity() == 10


@pytest.mark.parametrize(("shared", "kept"), [(500, [0, 1, 2]), (0, [2])])
def test_the_first_entry_stays_until_the_second_shows_what_they_share(shared, kept, tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path))
    cache, held = DiskCache(1000, lambda _: True), []

    def fill(number):
        held.append([each for each in range(3) if cache.peek(each).token])
        return Contents(parts={"base": shared, f"own {number}": 600 - shared})

    for number in range(3):
        cache.acquire(number, lambda _, number=number: fill(number))
    assert held == [[], [0], kept[:-1]]
    assert [each for each in range(3) if cache.peek(each).token] == kept


def test_a_mirror_stands_in_for_a_registry_and_gets_dockers_credentials(registry, tmp_path):
    [row] = publish(registry, 1, address="localhost:1")
    write_rows(tmp_path / "rows.jsonl", [row])
    registry.private.add(row["image"].partition("/")[2].removesuffix(":latest"))
    env = os.environ | {"REPAIRGYM_MIRRORS": f"localhost:1={registry.address}", "DOCKER_CONFIG": str(tmp_path)}
    refused = run_command("tasks", "prepare", "rows.jsonl", env=env)
    assert refused.returncode == 3 and "needs `docker login`" in refused.stderr
    (tmp_path / "config.json").write_text(json.dumps({"auths": {registry.address: {"auth": CREDENTIALS}}}))
    assert run_command("tasks", "prepare", "rows.jsonl", env=env).returncode == 0
    assert registry.held() == {row["image"]}


def test_a_registry_that_keeps_answering_429_stops_the_preparing_and_no_task_is_left_out_for_it(registry, tmp_path):
    write_rows(tmp_path / "rows.jsonl", publish(registry, 7)[::-1])
    registry.refusals["swebench/sweb.eval.x86_64.owner_1776_lib-6"] = 1000
    with LocalGrader(SandboxConfig(pull_seconds=1, parallel_pulls=1)) as grader:
        preparer = Preparer(grader)
        with pytest.raises(RateLimited, match=f"the rate limit of {registry.address} has been reached"):
            preparer.ready(load_tasks(tmp_path / "rows.jsonl"))
    assert not preparer.left_out and not registry.given


def test_a_registry_that_is_briefly_down_costs_no_task(registry, tmp_path):
    write_rows(tmp_path / "rows.jsonl", publish(registry, 1))
    registry.refusal, registry.refusals["swebench/sweb.eval.x86_64.owner_1776_lib-0"] = (503, "UNAVAILABLE"), 7
    with LocalGrader() as grader:
        assert len(Preparer(grader).ready(load_tasks(tmp_path / "rows.jsonl"))) == 1
    assert not registry.refusals.total()


def test_a_task_whose_image_could_not_be_pulled_comes_back_after_a_rest(registry, tmp_path, monkeypatch):
    monkeypatch.setattr("repairgym.sandbox.environments.prepared._LEAST_REST_SECONDS", 2)
    monkeypatch.setattr("repairgym.sandbox.environments.prepared._REST_FACTOR", 0)
    write_rows(tmp_path / "rows.jsonl", publish(registry, 1))
    registry.refusal, registry.refusals["swebench/sweb.eval.x86_64.owner_1776_lib-0"] = (503, "UNAVAILABLE"), 1000
    with LocalGrader(SandboxConfig(pull_seconds=0.1)) as grader:
        preparer, tasks = Preparer(grader), load_tasks(tmp_path / "rows.jsonl")
        assert not preparer.ready(tasks) and "cannot pull" in preparer.left_out["lib-0"]
        registry.refusals.clear()
        assert wait_for(lambda: preparer.ready(tasks)) == tasks and not preparer.left_out


def test_training_stops_once_most_of_its_latest_tasks_are_missing_though_most_of_the_set_is_there(registry, tmp_path):
    rows = publish(registry, 10)
    chosen = [rows[0]] * 200 + [rows[9]] * 60
    write_rows(tmp_path / "rows.jsonl", [row | {"instance_id": f"t{n}"} for n, row in enumerate(chosen)])
    tasks = load_tasks(tmp_path / "rows.jsonl")
    with LocalGrader() as grader:
        preparer = Preparer(grader, needed=NeededSet("training", len(tasks)))
        assert sum(len(preparer.ready(tasks[start : start + 10])) for start in range(0, 250, 10)) == 200
        with pytest.raises(
            InfrastructureError, match=r"60 of 100 training tasks .*\n  60 like t200: .*no Docker image"
        ):
            preparer.ready(tasks[250:])


HEAD = """import sys
from repairgym.cluster.session import ray_session

with ray_session():
    import ray

    print("address", ray.get_runtime_context().gcs_address, flush=True)
    for _ in sys.stdin:
        print(len(ray.util.placement_group_table()), flush=True)
"""


@pytest.fixture
def train_on_a_gpu(registry, tiny_model, tmp_path):
    """Trains on a Ray with a fake GPU, which the scorer reserves and never uses.

    Returns the result, and the numbers of the images that were asked for before and after the run's first reservation.
    """
    pipes, env = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=os.environ | env, text=True, **pipes) as head:
        address, asking = next(line for line in head.stdout if line.startswith("address")).split()[1], threading.Lock()

        def count_reservations():
            with asking:
                print(file=head.stdin, flush=True)
                return int(next(line for line in head.stdout if line.strip().isdecimal()))

        def train(*overrides):
            earlier, asked = count_reservations(), ([], [])
            registry.on_request = lambda name: asked[count_reservations() > earlier].append(name.rpartition("-")[2])
            result = run_command("train", "recipe.yaml", *overrides)
            assert "Traceback" not in result.stderr, result.stderr
            result.has_reserved = count_reservations() > earlier
            return result, *(set(map(int, names)) for names in asked)

        recipe = {
            "model": tiny_model,
            "run_dir": "run",
            "cluster": {"address": address},
            "tasks": {"train": "train.jsonl", "held_out": "held_out.jsonl"},
            "env": {"max_reply_tokens": 4, "template": "{{ description }}", "chat": False, "reply_prefix": REPAIR},
            "rollout": {"backend": "transformers", **ONE_THREAD},
            "scorer": {"gpus": 1},
            "learner": ONE_THREAD,
            "stages": [{"kind": "grpo", "steps": 3, "batch_tasks": 2, "group_size": 2}],
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        yield train


def publish_sets(registry, count):
    """All the images exist. The first two tasks are held out."""
    rows = [row for number, row in enumerate(publish(registry, count)) if number % 10 != 9]
    registry.refusals.clear()
    write_rows(Path("held_out.jsonl"), rows[:2])
    write_rows(Path("train.jsonl"), rows[2:])


def trained_on():
    return {int(row["task_id"].removeprefix("lib-")) for row in read_lines("run/samples.jsonl")}


def test_a_run_prepares_before_it_reserves_gpus_stops_at_a_rate_limit_and_goes_on_later(registry, train_on_a_gpu):
    publish_sets(registry, 16)
    registry.quota = 3
    result, before, _ = train_on_a_gpu("executor.parallel_pulls=1")
    assert result.returncode == 3 and f"the rate limit of {registry.address} has been reached" in result.stderr
    assert not result.has_reserved and "Left out" not in result.stderr
    assert (len(before), len(registry.refused), len(registry.held())) == (4, 1, 3)

    arrived, registry.quota = {int(name.rpartition("-")[2]) for name in registry.given}, None
    result, before, after = train_on_a_gpu("executor.parallel_pulls=1")
    assert result.returncode == 0 and result.has_reserved, result.stderr
    assert (before, after) == (({0, 1} | trained_on()) - arrived, set())
    assert len(trained_on()) == 6


def test_a_run_stops_if_most_tasks_are_missing_and_later_prepares_only_what_the_disk_holds(registry, train_on_a_gpu):
    rows = publish(registry, 2)
    write_rows(Path("held_out.jsonl"), rows)
    names = {number: rows[0]["image"].replace("lib-0", f"lib-{number}") for number in range(2, 8)}
    write_rows(Path("train.jsonl"), [rows[0] | {"instance_id": f"lib-{n}", "image": name} for n, name in names.items()])
    budget = f"executor.disk_gb={gigabytes_for(5)}"
    result, *_ = train_on_a_gpu(budget)
    assert result.returncode == 3 and not result.has_reserved
    assert "4 of 6 training tasks could not be prepared" in result.stderr and "  4 like lib-" in result.stderr

    publish_sets(registry, 8)
    result, before, after = train_on_a_gpu(budget)
    assert result.returncode == 0 and "Prepared 5 environments, which fill the disk budget" in result.stderr
    assert len(before) == 3 and not before & after and before | after >= set(names)
    assert trained_on() == set(names)


@pytest.fixture
def machines(tmp_path):
    """A user's machine, a head that has no Docker and runs the driver, and a node that runs the tests."""
    with network(2) as (hub, head, sandbox):
        small = ["--", f"--object-store-memory={200 << 20}"]
        no_docker = head.env | {"DOCKER_HOST": f"unix://{tmp_path}/none"}
        head.repairgym("cluster", "up", "--host", head.address, "--cpus", 4, *small, env=no_docker)
        joining = ["--join", f"{head.address}:6379", "--host", sandbox.address, "--sandbox", 2, "--cpus", 0]
        sandbox.repairgym("cluster", "up", *joining, *small, f"--temp-dir={sandbox.home}")
        yield hub, head


@pytest.mark.long
@pytest.mark.service
@pytest.mark.timeout(3000)
def test_a_job_whose_driver_has_no_docker_trains_an_epoch_within_the_budget(registry, tiny_model, tmp_path, request):
    """With `-s`, it prints how long the first step took to come, for task sets of three sizes."""
    rows, room, run = publish(registry, 210), 40, tmp_path / "run-200"
    hub, head = request.getfixturevalue("machines")  # From here on, this thread cannot reach the registry.
    write_rows(tmp_path / "held_out.jsonl", rows[206:])
    copies = [rows[n % 200] | {"instance_id": f"more-{n}"} for n in range(1800)]
    recipe = {
        "model": tiny_model,
        "tasks": {"held_out": str(tmp_path / "held_out.jsonl")},
        "env": {"max_reply_tokens": 4, "template": "{{ description }}", "chat": False, "reply_prefix": REPAIR},
        "base": {"formats": ["edits"]},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "executor": {"disk_gb": gigabytes_for(room)},
        "learner": ONE_THREAD,
        "stages": [{"kind": "grpo", "batch_tasks": 10, "group_size": 2}],
    }
    (hub.home / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    address = ["--address", f"http://{head.address}:8265"]
    with watching(registry) as counts:
        for count, steps in [(200, 20), (20, 1), (2000, 1)]:
            write_rows(tasks := tmp_path / f"train-{count}.jsonl", [*rows[:200], *copies][:count])
            metrics, began = tmp_path / f"run-{count}/metrics.jsonl", time.time()
            settings = [f"tasks.train={tasks}", f"run_dir={metrics.parent}", f"stages.grpo.steps={steps}"]
            with (tmp_path / "log").open("w") as log:
                job = hub.start(*COMMAND, "submit", "recipe.yaml", *settings, "--follow", *address, stdout=log)
            wait_for(lambda job=job, metrics=metrics: job.poll() is not None or metrics.exists(), 600)
            print(f"With {count} tasks, the first step ended after {time.time() - began:.0f} s")
            assert job.wait(2400) == 0, (tmp_path / "log").read_text()
            print(f"The job ended after {time.time() - began:.0f} s, with at most {max(counts)} of {room} images held")
    assert max(counts) <= room and not (head.home / "cache/environments").exists()
    base, trained = json.loads((run / "summary.json").read_text())["stages"]
    assert (base["num_tasks"], base["pass_at_1"], list(base["left_out"])) == (4, 0.75, ["lib-209"])
    assert set(trained["training_tasks_left_out"]) == {f"lib-{number}" for number in range(9, 200, 10)}
    assert sum(row["executed"] * row["pass_rate"] for row in read_lines(run / "metrics.jsonl")) == pytest.approx(360)
    assert sum("context" in row for row in read_lines(run / "tasks.jsonl")) == 180
