"""What the benchmarks on real projects share: a project's task, plain pytest, and a clock of processor time."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from repairgym.jobs.datasets.mining.project import Project
from repairgym.sandbox import Session, SessionLimits
from repairgym.sandbox.containers.docker_engine import LABEL, engine, owner_label
from repairgym.tasks import Git, Snapshot, Task

LIMITS = SessionLimits(command_seconds=7200, max_seconds=1e6, disk_mb=1024)
OPTIONS = ("-q", "--tb=no", "-p", "no:cacheprovider", "--continue-on-collection-errors")


def project_task(folder: Path, listed: Sequence[str] = (), venv: Path | None = None) -> Task:
    """The project's latest commit, in the environment that `tasks inject` gives it, with these tests or else all."""
    project = Project(Git.at(folder), venv=venv)
    commit = project.git.resolve("HEAD")
    files = Snapshot(project.git, commit)
    modules = [] if listed else sorted(project.suite(files))
    tests = project.tests(files, modules, files={path: files[path] for path in modules}, pass_to_pass=tuple(listed))
    return Task(id=project.name, repository=project.repository(commit, files), **tests)


def time_plain_pytest(session: Session, runs: list[dict], is_first: bool) -> list[dict]:
    """What `plain_pytest.py` prints for these runs. On its first call it writes the bytecode before it times them."""
    session.write("/tmp/plain_pytest.py", Path(__file__).with_name("plain_pytest.py").read_text())
    job = json.dumps({"runs": runs, "is_first": is_first})
    result = session.run("python3 /tmp/plain_pytest.py 2>/tmp/errors || cat /tmp/errors", stdin=job, plain=True)
    try:
        return json.loads(result.output.splitlines()[-1])
    except (ValueError, IndexError):
        raise SystemExit(f"plain pytest could not be timed: {result.describe()}") from None


def processor_seconds(*, with_docker: bool = False) -> float:
    """The time that this process and all below it have used so far, including those that have ended.

    `with_docker` adds the containers that this process has open, each with the engine's process that relays its
    streams. A container takes its time with it when it closes, so read the clock before that.
    """
    own, ended = psutil.Process(), os.times()
    others = own.children(recursive=True)
    for top in _container_processes() if with_docker else ():
        others += [top, *top.children(recursive=True)]
    seconds = time.process_time() + ended.children_user + ended.children_system
    for process in others:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _container_processes() -> Iterator[psutil.Process]:
    with engine() as client:
        for container in client.containers.list(filters={"label": f"{LABEL}={owner_label()}"}):
            yield psutil.Process(container.attrs["State"]["Pid"]).parent()
