"""What a sampler does, whichever engine is behind it: token ids in, token ids out."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from repairgym.actors.learner.config import LoraConfig
from repairgym.actors.transfer import Backend
from repairgym.envs import Turn

if TYPE_CHECKING:
    from repairgym.actors.chunks import Adapter, Chunk


@dataclass(frozen=True)
class Prompt:
    """A prompt to continue, with a seed for each sample of it."""

    token_ids: tuple[int, ...]
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """The settings that a batch is sampled with."""

    max_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: tuple[int, ...]
    top_p: float = 1.0


@dataclass(frozen=True)
class ModelSource:
    """The model that a sampler is built for, and how its weights will arrive."""

    path: str
    max_tokens: int
    """The longest prompt and reply together."""
    has_weights: bool = True
    """If false, the folder holds only the configuration, and `load_weights` must come before sampling."""
    lora: LoraConfig | None = None
    """The adapter that the learner trains, if any."""
    transfer: Backend | None = None
    """How weights will come from device to device, if they will."""
    num_stages: int = 1
    """The most stages that train the policy one after another. Under LoRA, each adds an adapter to those before."""
    context_tokens: int | None = None
    """If it is more than the model takes, its context is extended to this by YaRN."""
    merged_ranks: Mapping[str, int] = field(default_factory=dict)
    """Where the folder has no weights, the rank of the adapters that are merged into each of the model's own."""


class Sampler(Protocol):
    """An engine that samples from a model whose weights can be replaced."""

    version: int
    takes_adapter: bool
    """Whether it holds a LoRA adapter apart, so that a new one can come without the weights beneath it."""

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[tuple[Turn, ...]]:
        """Each prompt's continuations, as turns with no text. One ends with a stop token, unless it was cut off."""

    def paused(self) -> AbstractContextManager[object]:
        """Nothing is sampled during the block, so that an update can be verified first. `score` still answers."""

    def load_weights(self, version: int, chunks: Iterable["Chunk"] | None, adapter: "Adapter") -> None:
        """Replaces all the weights and their adapter. A tensor that is unknown, missing or of the wrong shape raises.

        vLLM is given no chunks if it has the weights already: from device to device, or beneath an earlier adapter.
        """

    def score(self, token_ids: tuple[int, ...]) -> tuple[float, ...]:
        """The log-probability of each token after the first, at a temperature of 1."""

    def sleep(self) -> None:
        """Frees the GPU's memory for other roles, until the next call. Weights that were sent must be sent again."""
