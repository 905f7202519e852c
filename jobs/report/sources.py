"""Finds the folders that a report is asked for, here or in object storage, and reads each by its kind."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from repairgym.common import Bucket, InputError, is_remote
from repairgym.jobs.report.content import RunReport
from repairgym.jobs.report.evaluation import read_evaluation
from repairgym.jobs.report.training import read_training

_MAX_BYTES = 200 << 20
"""The most bytes of stored samples to include. A browser cannot read a page many times larger."""


def read_runs(locations: Sequence[str], max_samples: int) -> dict[str, RunReport]:
    """Reads each folder, named by the shortest end of its path that is unique. They share the samples equally."""
    places = {_absolute(location): location for location in locations}
    limits = max_samples // len(places), _MAX_BYTES // len(places)
    return {_name(place, list(places)): _read(location, *limits) for place, location in places.items()}


def _absolute(location: str) -> str:
    return location.rstrip("/") if is_remote(location) else os.path.abspath(os.path.expanduser(location))


def _name(place: str, places: Sequence[str]) -> str:
    parts, others = place.split("/"), [other.split("/") for other in places if other != place]
    size = next(size for size in range(1, len(parts) + 2) if all(other[-size:] != parts[-size:] for other in others))
    return "/".join(parts[-size:])


def _read(location: str, max_samples: int, max_bytes: int) -> RunReport:
    with tempfile.TemporaryDirectory(prefix="repairgym-report-") as copy:
        folder = Path(copy) if is_remote(location) else Path(location).expanduser()
        if is_remote(location):
            Bucket(location).download(folder, _is_needed)
        if _has(folder, "recipe.yaml") and _has(folder, ".repairgym-run", "metrics.jsonl", "summary.json"):
            return read_training(folder, max_samples, max_bytes)
        if _has(folder, "completions.jsonl", "results.jsonl") and _has(folder, "settings.json", "summary.json"):
            return read_evaluation(folder, max_samples, max_bytes)
    if not folder.exists() and not is_remote(location):
        raise InputError(f"there is no folder {location}")
    inside = "" if not any(folder.glob("*/recipe.yaml")) else f"; for those inside it, give {Path(location, '*')}"
    raise InputError(f"{location} is not the folder of a run or of an evaluation{inside}")


def _has(folder: Path, *any_of: str) -> bool:
    return any((folder / name).is_file() for name in any_of)


def _is_needed(name: str) -> bool:
    return "/" not in name or name.startswith("eval/") or name.endswith("/result.json")
