"""Settings of the scorer pool."""

from pydantic import Field

from repairgym.tasks.schema import Record


class ScorerConfig(Record):
    workers: int = Field(1, ge=1)
    cpus: float | None = Field(None, gt=0)
    """Cores reserved for each worker. By default the roles share the machine's."""
    gpus: float = Field(0, ge=0, le=1)
    """For each worker's reward models."""
    deadline_seconds: float = Field(1800, gt=0)
