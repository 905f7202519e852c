"""Turns a score into a reward and a bonus for each token, without tokenising the text again."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from repairgym.rewards.attempt import Credit, Score


def token_rewards(score: Score, token_ends: Sequence[int]) -> NDArray[np.float64]:
    """Each token's reward. They sum to the score: credit for text that no token wrote goes to the last token."""
    rewards = np.zeros(len(token_ends))
    for value, touched in _placed(score, token_ends, bonuses=False):
        if touched.any():
            rewards[touched] += value / touched.sum()
        else:
            rewards[-1] += value
    return rewards


def token_bonuses(score: Score, token_ends: Sequence[int]) -> NDArray[np.float64]:
    """What to add to each token's advantage. A bonus for text that no token wrote is dropped."""
    bonuses = np.zeros(len(token_ends))
    for value, touched in _placed(score, token_ends, bonuses=True):
        bonuses[touched] += value
    return bonuses


def placed_credits(score: Score, weight: float) -> list[Credit]:
    """The credits of a score that cover some text, weighted, and with NumPy's numbers converted to Python's."""
    credits = []
    for credit in score if isinstance(score, Sequence) else ():
        if credit.start < credit.end or credit.also:
            value, also = weight * float(credit.value), tuple((int(start), int(end)) for start, end in credit.also)
            credits.append(Credit(int(credit.start), int(credit.end), value, also, bool(credit.is_bonus)))
    return credits


def _placed(score: Score, token_ends: Sequence[int], *, bonuses: bool) -> Iterator[tuple[float, NDArray[np.bool_]]]:
    """Yields the value of each reward or of each bonus, with a mask of the tokens that wrote its text."""
    credits = [Credit(0, 0, float(score))] if isinstance(score, Real | np.bool_) else score
    if not isinstance(credits, list | tuple) or not all(isinstance(credit, Credit) for credit in credits):
        raise ValueError(f"expected a number or a list of Credit, got {score!r}")
    ends = np.array(token_ends)
    starts = np.concatenate([[0], ends[:-1]])
    # A token that completes no character holds the first bytes of the next one, if there is a next one.
    ends = np.minimum(np.maximum(ends, starts + 1), ends[-1])
    for credit in credits:
        if not math.isfinite(credit.value):
            raise ValueError(f"expected a finite number, got {credit.value}")
        if credit.is_bonus == bonuses:
            extents = [(credit.start, credit.end), *credit.also]
            overlaps = [np.maximum(starts, start) < np.minimum(ends, end) for start, end in extents]
            yield credit.value, np.any(overlaps, axis=0)
