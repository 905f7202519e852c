"""The memory of one worker, and what its process takes beside its tensors."""

from dataclasses import dataclass

from repairgym.jobs.resources.machine import GIB

BYTES = {"float32": 4, "bfloat16": 2}
TORCH_PROCESS = 0.5 * GIB
"""What a process with torch takes on the host before it loads a model."""
CUDA_CONTEXT = 1.0 * GIB
"""What a process takes on a GPU for CUDA's context and workspaces."""


@dataclass(frozen=True)
class Footprint:
    """The memory of one worker, in bytes."""

    parts: dict[str, float]
    """What it needs on its device, which for a worker without a GPU is the host."""
    host: float
    """What it needs on the host beside that."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def resting(self) -> float:
        """The memory that it keeps between steps."""
        return self.peak - self.parts.get("activations", 0) - self.parts.get("margin", 0)
