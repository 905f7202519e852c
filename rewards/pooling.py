"""A reward model's score from its outputs, the same in training and in use."""

from typing import Literal

from torch import Tensor


def pooled_score(values: Tensor, logprobs: Tensor, pooling: Literal["last", "mean"], likelihood: float) -> Tensor:
    """`values` are the head's, before the text's first token and after each. `logprobs` are of the text's tokens."""
    return (values[-1] if pooling == "last" else values.mean()) + likelihood * logprobs.sum()
