"""Settings of the sandbox."""

from typing import Literal

from pydantic import Field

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
    coverage: bool = False
    """Records the lines that each Python test ran."""
    max_timeouts: int | None = Field(default=None, ge=1)
    """After this many tests of a repair have timed out, the rest are `not_run`."""
    scratch_mb: int = Field(default=2048, ge=16)
    """The size of each in-memory folder of a container. A repository must fit in it."""
    start_seconds: float = Field(default=60, gt=0)
    """How long a container may take to become ready."""
