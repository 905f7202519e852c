"""The client of a cluster's Ray dashboard: it submits, scales, lists and fetches jobs."""

import json
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from repairgym.cluster.dashboard import Dashboard
from repairgym.cluster.errors import ClusterError
from repairgym.cluster.nodes import started_nodes
from repairgym.cluster.plan import SANDBOX
from repairgym.common import InputError, cache_folder
from repairgym.jobs.console import output
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.remote.head_jobs import ANSWER
from repairgym.jobs.remote.packaging import RECIPE_FILE, pack
from repairgym.jobs.store import FOLDER_LINE

_PACK_SECONDS = 3600


def connect(address: str | None) -> Dashboard:
    """Connects to `address`, or else to the dashboard in Ray's variables, or to a head that `cluster up` started."""
    named = [os.environ.get("RAY_API_SERVER_ADDRESS"), os.environ.get("RAY_ADDRESS", "")]
    ours = [node.dashboard for node in started_nodes(cache_folder() / "nodes") if node.dashboard and node.processes()]
    usual = next((each for each in [*named, *ours] if each and each.startswith("http")), "http://127.0.0.1:8265")
    for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):  # Ray would let them win over the address that it is given.
        os.environ.pop(name, None)
    return Dashboard(address or usual)


def submit(
    address: str | None, recipe: Recipe, includes: Sequence[Path], stage: str | None, rerun: bool
) -> tuple[Dashboard, str]:
    flags = [f"--stage={stage}"] * (stage is not None) + ["--rerun"] * rerun
    with tempfile.TemporaryDirectory(prefix="repairgym-job-") as folder:
        pack(recipe, includes, Path(folder))
        dashboard, name = connect(address), re.sub(r"[^\w.-]+", "-", Path(recipe.run_dir).name)
        return dashboard, dashboard.submit(name, ["repairgym", "train", RECIPE_FILE, *flags], Path(folder))


def scale(dashboard: Dashboard, run: str | None, least: int, most: int, seconds: float) -> dict[str, Any]:
    command = ["repairgym", "errand", "scale", "--", run or "", str(least), str(most), str(seconds)]
    with dashboard.head_job(command, ANSWER, seconds + 120) as (_, answer):
        return dict(json.loads(answer))


def folder_of(log: str) -> str | None:
    return next((line.removeprefix(FOLDER_LINE) for line in log.splitlines() if line.startswith(FOLDER_LINE)), None)


def fetch(dashboard: Dashboard, source: str, out: Path, *, everything: bool) -> None:
    """Downloads a run's folder. `source` is a job's id, or the folder's location as the head node knows it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty; choose another with --out")
    is_job = any(job.submission_id == source for job in dashboard.jobs())
    if (location := folder_of(dashboard.logs(source)) if is_job else source) is None:
        raise InputError(f"the job {source} has no run folder; see `repairgym jobs logs {source}`")
    command = ["repairgym", "errand", "offer", *["--everything"] * everything, "--", location]
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".fetch-") as scratch:
        archive, unpacked = Path(scratch, "run.tar"), Path(scratch, "run")
        with dashboard.head_job(command, ANSWER, _PACK_SECONDS) as (job, answer), archive.open("wb") as file:
            offered = json.loads(answer)
            file.writelines(dashboard.read_file(job.driver_node_id, offered["file"]))
        if archive.stat().st_size != offered["bytes"]:
            raise ClusterError(f"{archive.stat().st_size} of {offered['bytes']} bytes arrived; try again")
        unpacked.mkdir()
        with tarfile.open(archive) as tar:
            tar.extractall(unpacked, filter="data")
        unpacked.replace(out)


def show_nodes(nodes: Sequence[Any]) -> None:
    table = Table("Node", "State", "CPUs", "GPUs", "Sandbox cores")
    for node in sorted(nodes, key=lambda node: (not node.is_head_node, node.node_ip)):
        amounts = (f"{node.resources_total.get(name, 0):g}" for name in ("CPU", "GPU", SANDBOX))
        table.add_row(node.node_ip + " (head)" * node.is_head_node, node.state.lower(), *amounts)
    output.print(table)


def show_jobs(jobs: Sequence[Any], if_none: str) -> None:
    table = Table(Column("Job", no_wrap=True), "Status", "Started", "Time")
    for job in jobs:
        began = job.start_time // 1000
        taken = timedelta(seconds=int(job.end_time / 1000 if job.end_time else time.time()) - began)
        table.add_row(job.submission_id, status_of(job), f"{datetime.fromtimestamp(began):%Y-%m-%d %H:%M}", str(taken))
    output.print(table if jobs else if_none)


def status_of(job: Any) -> str:
    return str(job.status.value).lower()
