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
from urllib.parse import urlsplit

from rich.table import Column, Table

from repairgym.cluster.dashboard import Dashboard
from repairgym.cluster.errors import ClusterError
from repairgym.cluster.local.nodes import last_words_of, started_nodes
from repairgym.cluster.network import is_on_this_machine, is_same_address
from repairgym.cluster.plan import SANDBOX
from repairgym.cluster.tokens import check_recipient, has_our_token
from repairgym.common import InputError, cache_folder
from repairgym.jobs.console import output, waiting
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.remote.head_jobs import ANSWER
from repairgym.jobs.remote.packaging import RECIPE_FILE, pack
from repairgym.jobs.store import FOLDER_LINE

_PACK_SECONDS = 3600
_USUAL_DASHBOARD = "http://127.0.0.1:8265"


def connect(address: str | None, *, to_any_run: bool = False) -> Dashboard:
    """Connects to `address`, or else to the dashboard in Ray's variables, or to a head that `cluster up` started.

    With `to_any_run`, the last resort is the Ray that `train` or `serve` has started for itself.
    """
    # Ray would let these win over the address that it is given.
    named = [os.environ.pop(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")]
    address = address or next((each for each in named if each.startswith("http")), None)
    records = cache_folder() / "nodes"
    heads = {node: node.dashboard for node in started_nodes(records) if node.dashboard}
    heads = {node: own for node, own in heads.items() if address is None or is_same_address(own, address)}
    running = [own for node, own in heads.items() if node.holds_its_dashboard()]
    if not running and to_any_run and address is None and has_our_token(_USUAL_DASHBOARD):
        running = [_USUAL_DASHBOARD]
    # A machine that shares this home folder has records of its own here.
    ended = [node for node, own in heads.items() if is_on_this_machine(own)]
    if ended and not running:
        raise ClusterError(
            f"the cluster that `cluster up` started at {ended[0].dashboard} is not running, so nothing was sent there. "
            f"`repairgym cluster down` clears what is left. Its last words:\n{last_words_of(ended[0], records)}"
        )
    if address is None:
        address = _only_dashboard(running)
    check_recipient(address)
    if is_on_this_machine(address):
        _bypass_proxies(address)
    return Dashboard(address)


def _only_dashboard(running: Sequence[str]) -> str:
    if not running:
        raise ClusterError("no cluster was named, and none was started here; use --address, or `repairgym cluster up`")
    ours = list(filter(has_our_token, running))
    if len(ours) != 1:
        problem = "several clusters are running" if ours else "this machine's cluster has another token"
        raise InputError(f"{problem} ({', '.join(running)}); choose one with --address, and give its RAY_AUTH_TOKEN")
    return ours[0]


def _bypass_proxies(address: str) -> None:
    """A proxy would be given the token, and would pass it on to its own machine's loopback."""
    host = urlsplit(address if "://" in address else f"//{address}").hostname
    os.environ["no_proxy"] = f"{host},{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"


def submit(
    address: str | None, recipe: Recipe, includes: Sequence[Path], stage: str | None, rerun: bool
) -> tuple[Dashboard, str]:
    flags = [] if stage is None else [f"--stage={stage}"]
    if rerun:
        flags.append("--rerun")
    with tempfile.TemporaryDirectory(prefix="repairgym-job-") as folder:
        pack(recipe, includes, Path(folder))
        dashboard, name = connect(address), re.sub(r"[^\w.-]+", "-", Path(recipe.run_dir).name)
        return dashboard, dashboard.submit(name, ["repairgym", "train", RECIPE_FILE, *flags], Path(folder))


def scale(dashboard: Dashboard, run: str | None, least: int, most: int, seconds: float) -> dict[str, Any]:
    command = ["repairgym", "head-job", "scale", "--", run or "", str(least), str(most), str(seconds)]
    with waiting("Resizing the pool"), dashboard.head_job(command, ANSWER, seconds + 120) as (_, answer):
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
    flags = ["--everything"] if everything else []
    command = ["repairgym", "head-job", "offer", *flags, "--", location]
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
        table.add_row(f"{node.node_ip} (head)" if node.is_head_node else node.node_ip, node.state.lower(), *amounts)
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
