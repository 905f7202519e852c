"""Settings of the executor pool."""

from pydantic import Field

from repairgym.sandbox.config import SandboxConfig


class ExecutorConfig(SandboxConfig):
    workers: int = Field(default=1, ge=1)
    cpus: float | None = Field(default=None, gt=0)
    """Cores reserved for each worker. By default the roles share the machine's."""
