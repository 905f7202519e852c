"""Settings of the executor pool."""

from typing import Self

from pydantic import Field, model_validator

from repairgym.cluster.plan import Demand
from repairgym.sandbox import SandboxConfig


class ExecutorConfig(SandboxConfig):
    """The pool of workers that run tests, and the settings of their sandboxes."""

    workers: int = Field(default=1, ge=1)
    """The number of actors, each with its own `slots`."""
    max_workers: int | None = Field(default=None, ge=1)
    """If set, the pool grows and shrinks with its queue, between `workers` and this number."""
    idle_seconds: float = Field(default=120, gt=0)
    """How long a worker above `workers` stays once it is not needed."""
    cpus: float | None = Field(default=None, gt=0)
    """Cores reserved for each worker. By default the roles share the machine's."""
    dedicated: bool | None = None
    """Whether executors go only to nodes that offer `sandbox`. By default, if any does when the run starts."""
    deadline_seconds: float = Field(default=6 * 3600, gt=0)
    """The limit for one call. It is long, as each test has its own limits and a call may prepare an environment."""

    @property
    def demand(self) -> Demand:
        return Demand("executor", self.workers, self.cpus, dedicated=self.dedicated)

    def episode_demand(self, has_agent: bool, num_samplers: int) -> Demand:
        """Episode workers that hold sessions follow the executors. Others mostly wait, and reserve nothing."""
        if has_agent:
            return Demand("episode", self.workers, dedicated=self.dedicated)
        return Demand("episode", num_samplers, cpus=0)

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.max_workers is not None and self.max_workers < self.workers:
            raise ValueError(f"max_workers is below workers={self.workers}")
        return self
