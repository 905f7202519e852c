"""The interface of a model that replies to prompts, whether it runs here, in a pool of actors or at an endpoint."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

Messages = list[dict[str, str]]
CountTokens = Callable[[Messages], int]
RAW = "raw"
"""The role of a first message that the model is given as it stands, without its chat template."""
TOOLS = "tools"
"""The role of a first message whose content is the JSON schemas of the tools, in place of those of the settings."""
_CHARACTERS_PER_TOKEN = 3
T = TypeVar("T")


@dataclass(frozen=True)
class Turn:
    """One reply of a policy, with the tokens that it was shown and those that it sampled. An endpoint gives no ids."""

    text: str
    stop_reason: Literal["stop", "length", "prompt_too_long"] = "stop"
    observation_ids: tuple[int, ...] = ()
    """The tokens since the turn before. In the first turn they are the prompt."""
    action_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    token_ends: tuple[int, ...] = ()
    """How many characters of the text are complete after each action token."""
    versions: tuple[int, ...] = ()
    """The version of the weights that sampled each action token. They may change during a turn."""
    api_message: Mapping[str, Any] | None = field(default=None, compare=False)
    """The message as an endpoint sent it, since some want their reasoning or its signature back in later requests."""
    api_usage: tuple[int, int] | None = field(default=None, compare=False)
    """The numbers of tokens in the whole prompt and in the reply, if an endpoint has counted them."""


TOO_LONG = Turn("", "prompt_too_long")


@dataclass(frozen=True)
class GenerationRequest:
    """Asks a policy for the next turn of a conversation."""

    messages: Messages
    temperature: float
    seed: int
    top_p: float = 1.0
    history: tuple[Turn, ...] = ()
    """The earlier turns. Their ids are used again, so that sampled text is never tokenised."""


class Policy(Protocol):
    """A model that generates turns."""

    @property
    def in_lock_step(self) -> bool:
        """Whether it is asked only once every episode is waiting for a turn, so that timing never changes a batch.

        Otherwise it is sent turns as they come, from several threads.
        """

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int: ...

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        """Yields each request's index and its turn, in the order in which they finish."""


def in_order(results: Iterable[tuple[int, T]]) -> list[T]:
    """Waits for results that come with their indices, and returns them in the order of those."""
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]


def estimate_tokens(messages: Messages, history: Sequence[Turn] = ()) -> int:
    """A count for when the tokenizer is unknown."""
    return sum(len(message["content"]) for message in messages) // _CHARACTERS_PER_TOKEN
