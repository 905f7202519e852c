"""The short Ray jobs that `scale` and `jobs fetch` run on the head node. Each prints its answer for the client."""

import dataclasses
import json
import os
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from repairgym.cluster.session import ray_session
from repairgym.common import Bucket, InputError, is_remote

ANSWER = "Answer: "
app = Typer(help="What `scale` and `jobs fetch` run on the head node.")


@app.command()
def scale(run: str, least: int, most: int, seconds: float) -> None:
    """Resize a running job's pool of test workers."""
    with ray_session():
        from repairgym.cluster.pools.elastic import Bounds, find_scalers, rebound

        running = find_scalers()
        names = ", ".join(sorted(name for name, _ in running))
        chosen = [(name, scaler) for name, scaler in running if run in ("", name)]
        if len(chosen) > 1:
            raise InputError(f"several pools are running; choose one with --job: {names}")
        if not chosen:
            raise InputError(f"{run} has no pool; these have: {names}" if running else "no job or service has a pool")
        load = rebound(chosen[0][1], Bounds(least, most), seconds)
        _answer({"run": chosen[0][0], **dataclasses.asdict(load)})


@app.command()
def offer(location: str, everything: Annotated[bool, Option(help="As `jobs fetch --all`.")] = False) -> None:
    """Archive a run's folder for a client to download. It lies among the logs, which Ray serves, until stopped."""
    from repairgym.jobs.store import MARKER, locate

    location, logs = locate(location), Path(os.readlink("/proc/self/fd/1")).parent

    def is_wanted(name: str) -> bool:
        return (everything and name == MARKER) or not name.startswith("." if everything else (".", "stages/"))

    with tempfile.TemporaryDirectory(dir=logs, prefix="fetch-") as scratch:
        if MARKER not in (Bucket(location).listing() if is_remote(location) else _names(Path(location))):
            raise InputError(f"the head finds no job or run folder {location}")
        folder = Path(scratch, "run") if is_remote(location) else Path(location)
        if is_remote(location):
            Bucket(location).download(folder, is_wanted)
        archive = Path(scratch, "run.tar")
        with tarfile.open(archive, "w", dereference=True) as tar:
            for name in filter(is_wanted, _names(folder)):
                tar.add(folder / name, name)
        _answer({"file": str(archive.relative_to(logs)), "bytes": archive.stat().st_size})
        time.sleep(24 * 3600)


def _names(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]


def _answer(content: dict[str, object]) -> None:
    print(f"{ANSWER}{json.dumps(content)}", flush=True)
