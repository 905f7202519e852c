"""Finds the folders that a report is asked for, here or in object storage, and reads each by its kind."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from repairgym.common import Bucket, InputError, is_remote, stamp_of
from repairgym.jobs.report.content import RunReport
from repairgym.jobs.report.readers import evaluation, training
from repairgym.jobs.report.selection import allot

_NEEDED = ("*", "eval/*", "eval/*/*", "stages/*/result.json", "stages/*/checkpoints/*/manifest.json")
"""The files that a report may read. Weights are not among them."""
_NEEDED_NAME = re.compile("|".join(re.escape(pattern).replace(r"\*", "[^/]+") for pattern in _NEEDED))
_LEASE = ".lease"
_PLAIN_NAMES = ("run", "out", "output", "eval", "results")
"""A folder with such a name is shown with its parent's."""


@dataclass(frozen=True)
class Source:
    """One folder of a report."""

    name: str
    location: str
    """As the user gave it."""
    folder: Path
    """The folder itself, or the local copy of one in object storage."""

    def sync(self) -> dict[Path, tuple[int, int]]:
        """Brings the copy up to date, if there is one, and returns the size and time of each file that is read."""
        if is_remote(self.location):
            bucket = Bucket(self.location)
            names = {name for name in bucket.listing() if _NEEDED_NAME.fullmatch(name) and name != _LEASE}
            for gone in set(self._files()) - {self.folder / name for name in names}:
                gone.unlink()
            bucket.download(self.folder, names.__contains__)
        stamps = {}
        for path in self._files():
            with suppress(FileNotFoundError):
                stamps[path] = stamp_of(path)
        return stamps

    def is_training(self) -> bool:
        """Whether it is a training run's folder, and not an evaluation's. Raises InputError if it is neither."""
        if self._has("recipe.yaml") and self._has(".repairgym-run", "metrics.jsonl", "summary.json"):
            return True
        has_replies = self._has("completions.jsonl", "results.jsonl") and self._has("settings.json", "summary.json")
        if has_replies or self._has(".repairgym-eval", ".repairgym-rounds"):
            return False
        if not self.folder.exists():
            raise InputError(f"there is no folder {self.location}")
        problem = f"{self.location} is not the folder of a run or of an evaluation"
        if any(self.folder.glob("*/recipe.yaml")):
            problem += f"; for those inside it, give {Path(self.location, '*')}"
        raise InputError(problem)

    def _has(self, *any_of: str) -> bool:
        return any((self.folder / name).is_file() for name in any_of)

    def _files(self) -> list[Path]:
        return [path for pattern in _NEEDED for path in self.folder.glob(pattern) if path.is_file()]


@contextmanager
def open_sources(locations: Sequence[str]) -> Iterator[list[Source]]:
    """Names each folder by the shortest end of its path that is unique. Any copies last until the block ends."""
    places = {_absolute(location): location for location in locations}
    with tempfile.TemporaryDirectory(prefix="repairgym-report-") as copies:
        yield [
            Source(_name(place, list(places)), given, Path(tempfile.mkdtemp(dir=copies) if is_remote(place) else place))
            for place, given in places.items()
        ]


def read_sources(sources: Sequence[Source], max_samples: int) -> dict[str, RunReport]:
    """Reads folders that have been synced."""
    runs = [source for source in sources if source.is_training()]
    replies = [path for each in sources for path in (training if each in runs else evaluation).reply_files(each.folder)]
    allowance = allot(replies, [run.folder / "samples.jsonl" for run in runs], len(sources), max_samples)
    return {
        each.name: (training.read_training if each in runs else evaluation.read_evaluation)(each.folder, allowance)
        for each in sources
    }


def read_runs(locations: Sequence[str], max_samples: int) -> dict[str, RunReport]:
    """Reads each folder once. Together they give at most `max_samples` samples."""
    with open_sources(locations) as sources:
        for source in sources:
            source.sync()
        return read_sources(sources, max_samples)


def _absolute(location: str) -> str:
    return location.rstrip("/") if is_remote(location) else os.path.abspath(os.path.expanduser(location))


def _name(place: str, places: Sequence[str]) -> str:
    parts, others = place.split("/"), [other.split("/") for other in places if other != place]
    sizes = range(2 if parts[-1] in _PLAIN_NAMES else 1, len(parts) + 2)
    size = next(size for size in sizes if all(other[-size:] != parts[-size:] for other in others))
    return "/".join(parts[-size:])
