"""The records that describe an update of the weights, on its way from the learner to the rollout workers."""

from dataclasses import dataclass
from typing import Any, Literal

from repairgym.common import InfrastructureError

Backend = Literal["nccl", "ipc"]
"""vLLM's way to transfer weights: `nccl` between GPUs, or `ipc` between processes on one GPU."""


@dataclass(frozen=True)
class Route:
    """Where weights go when they travel from device to device."""

    backend: Backend
    receivers: tuple[Any, ...]
    """The rollout actors."""
    gpus_each: int
    in_float32: bool = False
    """Whether the receivers run in float32, so that an adapter can be merged for them without rounding."""

    @property
    def num_gpus(self) -> int:
        return len(self.receivers) * self.gpus_each


@dataclass(frozen=True)
class Probe:
    """A short text and the learner's log-probabilities of it, by which a sampler verifies the weights it was sent."""

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    max_gap: float

    def check(self, sampler_logprobs: tuple[float, ...]) -> float:
        """Returns the mean absolute difference, and raises if that is too large."""
        pairs = zip(self.logprobs, sampler_logprobs, strict=True)
        gap = sum(abs(ours - theirs) for ours, theirs in pairs) / len(self.logprobs)
        if not gap <= self.max_gap:
            raise InfrastructureError(
                f"after an update of the weights, a sampler differs from the learner by {gap:.3g} nats a token, "
                f"and max_logprob_gap is {self.max_gap}"
            )
        return gap


@dataclass(frozen=True)
class Weights:
    """The learner's weights at one version. The large parts are object refs."""

    version: int
    frozen_since: int | None
    """Under LoRA, the stage that loaded the frozen weights. The chunks stay the same for as long as this does."""
    chunks: list[Any]
    """Empty if the weights have already gone from device to device."""
    adapter: Any
    probe: Probe | None = None
