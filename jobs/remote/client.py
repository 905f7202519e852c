"""The user's end of a cluster."""

import json
import os
import re
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repairgym.cluster.dashboard import Dashboard
from repairgym.cluster.errors import ClusterError
from repairgym.cluster.nodes import started_nodes
from repairgym.common.cache import cache_folder
from repairgym.common.errors import InputError
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.remote.head_jobs import ANSWER
from repairgym.jobs.remote.packaging import RECIPE_FILE, pack
from repairgym.jobs.store.run_folder import FOLDER_LINE

_PACK_SECONDS = 3600


def connect(address: str | None) -> Dashboard:
    """By default the one that Ray's own variables name, or else a head that `cluster up` started here."""
    named = [os.environ.get("RAY_API_SERVER_ADDRESS"), os.environ.get("RAY_ADDRESS", "")]
    ours = [node.dashboard for node in started_nodes(cache_folder() / "nodes") if node.dashboard and node.processes()]
    usual = next((each for each in [*named, *ours] if each and each.startswith("http")), "http://127.0.0.1:8265")
    for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):  # Ray would let them win over the address that it is given.
        os.environ.pop(name, None)
    return Dashboard(address or usual)


def submit(
    address: str | None, recipe: Recipe, includes: Sequence[Path], flags: Sequence[str]
) -> tuple[Dashboard, str]:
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
    """`source` is a job, or a run folder as the head knows it."""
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
