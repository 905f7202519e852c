"""Settings of the sandbox."""

import os
from typing import Literal

from pydantic import Field

from repairgym.common import as_input_error
from repairgym.common.schema import Record


class SandboxConfig(Record):
    """How tests are isolated, how many run at once, and what is recorded of them."""

    backend: Literal["bubblewrap", "docker"] = "bubblewrap"
    """A task with an `image` always runs in Docker."""
    image: str = "python:3.11-slim-bookworm"
    """For Docker, where a task names none. It needs `python3`, and the toolchain of each task's language."""
    slots: int | None = Field(default=None, ge=1)
    """Runs at a time. By default, one for each core."""
    sessions: int = Field(default=64, ge=1)
    """How many agent episodes are under way at a time, each in a container of its own."""
    cache_size: int = Field(default=4096, ge=0)
    """Verdicts kept, so that a repeated repair runs once. 0 runs everything."""
    narrow_suite: bool = True
    """Of the rest of a repository's suite, runs only the tests that can see what the repair changes."""
    coverage: bool = False
    """Records the lines that each Python test ran."""
    max_timeouts: int | None = Field(default=None, ge=1)
    """After this many tests of a repair have timed out, the rest are `not_run`."""
    scratch_mb: int = Field(default=2048, ge=16)
    """The size of each in-memory folder of a container. A repository must fit in it."""
    start_seconds: float = Field(default=60, gt=0)
    """How long a container may take to become ready."""
    disk_gb: float | None = Field(default=None, gt=0)
    """The disk on each node for the images and trees that we prepare. By default its REPAIRGYM_DISK_GB, or no limit."""
    registry_mirrors: dict[str, str] = Field(default_factory=dict)
    """Where to pull from in place of each registry, such as `docker.io`. They add to the node's REPAIRGYM_MIRRORS."""
    parallel_pulls: int = Field(default=4, ge=1)
    """How many environments each worker prepares at a time."""
    pull_seconds: float = Field(default=900, gt=0)
    """How long a pull is tried again while its registry answers that there are too many requests."""

    def __hash__(self) -> int:
        """The usual hash of a record cannot take its mirrors."""
        return hash((self.backend, self.image, self.slots))

    def image_for(self, own: str | None) -> str | None:
        """What a task with this image of its own, or with none, runs in. None is bubblewrap."""
        return own or (self.image if self.backend == "docker" else None)

    @property
    def disk_bytes(self) -> float | None:
        with as_input_error("REPAIRGYM_DISK_GB", ValueError):
            gigabytes = self.disk_gb or float(os.environ.get("REPAIRGYM_DISK_GB") or 0)
        return gigabytes * 1e9 if gigabytes > 0 else None

    @property
    def mirrors(self) -> dict[str, str]:
        pairs = os.environ.get("REPAIRGYM_MIRRORS", "").replace(",", " ").split()
        with as_input_error("REPAIRGYM_MIRRORS must be REGISTRY=MIRROR,...", ValueError):
            return dict(pair.split("=") for pair in pairs) | self.registry_mirrors
