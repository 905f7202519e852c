"""Settings of the scorer pool."""

from pydantic import Field

from repairgym.common.schema import Record


class ScorerConfig(Record):
    """The pool of workers that compute rewards."""

    workers: int = Field(default=1, ge=1)
    """Actors, each with a copy of the reward models."""
    cpus: float | None = Field(default=None, gt=0)
    """Cores reserved for each worker. By default the roles share the machine's."""
    gpus: float = Field(default=0, ge=0, le=1)
    """The share of a GPU that each worker has for its reward models."""
    deadline_seconds: float = Field(default=1800, gt=0)
    """A worker that takes longer over one call is replaced."""
