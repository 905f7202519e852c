"""From a score to a reward for each token, without tokenising the text again."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from repairgym.rewards.attempt import Credit, Score


def token_rewards(score: Score, token_ends: Sequence[int]) -> NDArray[np.float64]:
    """The rewards sum to the score. Credit for text that no token wrote goes to the last token."""
    credits = [Credit(0, 0, float(score))] if isinstance(score, Real | np.bool_) else score
    if not isinstance(credits, list | tuple) or not all(isinstance(credit, Credit) for credit in credits):
        raise ValueError(f"expected a number or a list of Credit, got {score!r}")
    ends = np.array(token_ends)
    starts = np.concatenate([[0], ends[:-1]])
    # A token that completes no character holds the first bytes of the next one, if there is a next one.
    ends = np.minimum(np.maximum(ends, starts + 1), ends[-1])
    rewards = np.zeros(len(ends))
    for credit in credits:
        if not math.isfinite(credit.value):
            raise ValueError(f"expected a finite number, got {credit.value}")
        extents = [(credit.start, credit.end), *credit.also]
        touched = np.any([np.maximum(starts, start) < np.minimum(ends, end) for start, end in extents], axis=0)
        if touched.any():
            rewards[touched] += credit.value / touched.sum()
        else:
            rewards[-1] += credit.value
    return rewards
