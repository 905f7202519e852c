"""A model that answers prompts with text, wherever it runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self

Messages = list[dict[str, str]]
RAW = "raw"
"""The role of a lone message that the model is given as it stands, without its chat template."""
_CHARACTERS_PER_TOKEN = 3


@dataclass(frozen=True)
class Question:
    messages: Messages
    temperature: float
    seed: int
    top_p: float = 1.0


class Unfinished(str):
    """The text of a reply that the model did not get to finish, with the reason."""

    reason: Literal["out_of_tokens", "prompt_too_long"]

    def __new__(cls, text: str, reason: Literal["out_of_tokens", "prompt_too_long"] = "out_of_tokens") -> Self:
        reply = super().__new__(cls, text)
        reply.reason = reason
        return reply


class Policy(Protocol):
    def count_tokens(self, messages: Messages) -> int: ...

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        """Each question's number and its reply, as they finish."""
        ...


def estimate_tokens(messages: Messages) -> int:
    """Where the tokenizer is unknown."""
    return sum(len(message["content"]) for message in messages) // _CHARACTERS_PER_TOKEN
