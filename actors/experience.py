"""The records that pass between sampler and learner. They need nothing but Python."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Sample:
    token_ids: tuple[int, ...]
    """Ends with the stop token, unless it was cut off."""
    logprobs: tuple[float, ...] = ()
    """The sampler's, at its temperature. A demonstration has none."""
    stop_reason: Literal["stop", "length"] = "stop"
    policy_version: int = 0


@dataclass(frozen=True)
class Experience:
    """One prompt, its replies, and a reward for each token of each reply."""

    prompt_ids: tuple[int, ...]
    samples: tuple[Sample, ...]
    rewards: tuple[tuple[float, ...], ...] = ()
    bonuses: tuple[tuple[float, ...], ...] = ()
    """Added to each token's advantage, in the units of the rewards. Empty where there are none."""


@dataclass(frozen=True)
class Export:
    """What the learner's weights would be sent as."""

    version: int
    num_chunks: int
    frozen_since: int | None
    """Under LoRA only the adapter changes, and the chunks stay the same for as long as this does."""
