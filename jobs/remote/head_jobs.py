"""What `scale` and `jobs fetch` do on the head, as short jobs. Each ends by printing an answer."""

import dataclasses
import json
import os
import tarfile
import tempfile
import time
from pathlib import Path

from repairgym.cluster.session import ray_session
from repairgym.common.errors import InputError
from repairgym.common.storage import Bucket, is_remote

ANSWER = "Answer: "


def scale(run: str, least: int, most: int, seconds: float) -> None:
    with ray_session():
        from repairgym.cluster.elastic import Bounds, find_scalers, rebound

        running = find_scalers()
        names = ", ".join(sorted(name for name, _ in running))
        chosen = [(name, scaler) for name, scaler in running if run in ("", name)]
        if len(chosen) > 1:
            raise InputError(f"several pools are running; choose one with --job: {names}")
        if not chosen:
            raise InputError(f"{run} has no pool; these have: {names}" if running else "no job or service has a pool")
        load = rebound(chosen[0][1], Bounds(least, most), seconds)
        _answer({"run": chosen[0][0], **dataclasses.asdict(load)})


def offer(location: str, everything: bool) -> None:
    """Ray's log service can send a file from a node's logs. So the archive lies there, until this job is stopped."""
    from repairgym.jobs.store.run_folder import MARKER, locate

    location, logs = locate(location), Path(os.readlink("/proc/self/fd/1")).parent

    def is_wanted(name: str) -> bool:
        return (everything and name == MARKER) or not name.startswith("." if everything else (".", "stages/"))

    with tempfile.TemporaryDirectory(dir=logs, prefix="fetch-") as scratch:
        if MARKER not in (Bucket(location).listing() if is_remote(location) else _names(Path(location))):
            raise InputError(f"the head finds no job or run folder {location}")
        folder = Path(scratch, "run") if is_remote(location) else Path(location)
        if is_remote(location):
            Bucket(location).download(folder, is_wanted)
        with tarfile.open(archive := Path(scratch, "run.tar"), "w", dereference=True) as tar:
            for name in filter(is_wanted, _names(folder)):
                tar.add(folder / name, name)
        _answer({"file": str(archive.relative_to(logs)), "bytes": archive.stat().st_size})
        time.sleep(24 * 3600)


def _names(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]


def _answer(content: dict[str, object]) -> None:
    print(f"{ANSWER}{json.dumps(content)}", flush=True)
