"""What a sampler does, whichever engine is behind it: token ids in, token ids out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from repairgym.actors.experience import Sample
from repairgym.actors.learner.config import LoraConfig
from repairgym.actors.transfer import Backend

if TYPE_CHECKING:
    from repairgym.actors.chunks import Adapter, Chunk


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    seeds: tuple[int, ...]
    """One for each sample."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: tuple[int, ...]
    top_p: float = 1.0


@dataclass(frozen=True)
class ModelSource:
    path: str
    max_tokens: int
    """The longest prompt and reply together."""
    has_weights: bool = True
    """Otherwise the folder holds only the configuration, and `load_weights` must come before sampling."""
    lora: LoraConfig | None = None
    """The adapter that the learner trains, if any."""
    transfer: Backend | None = None
    """How weights will come from device to device, if they will."""


class Sampler(Protocol):
    version: int
    takes_adapter: bool
    """Whether it is given a LoRA adapter by `load_adapter`. Otherwise the adapter is merged into its weights."""

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[tuple[Sample, ...]]: ...

    def load_weights(self, version: int, chunks: Iterable["Chunk"]) -> None:
        """Takes every tensor. One that is unknown, missing or of the wrong shape raises."""
        ...

    def load_adapter(self, version: int, adapter: "Adapter") -> None: ...

    def score(self, token_ids: tuple[int, ...]) -> tuple[float, ...]:
        """The log-probability of each token after the first, at a temperature of 1."""
        ...

    def sleep(self) -> None:
        """Leaves the GPU's memory to other roles, until the next call."""
        ...
