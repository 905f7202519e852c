"""Turns a score into a reward and a bonus for each token, without tokenising the text again."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from repairgym.rewards.attempt import Credit, Score


def token_credit(score: Score, token_ends: Sequence[int]) -> NDArray[np.float64]:
    """Two rows: each token's reward, and what to add to its advantage.

    A reward for text that no token wrote goes to the last token, so the rewards sum to the score. Such a bonus is lost.
    """
    credits = [Credit(0, 0, float(score))] if isinstance(score, Real | np.bool_) else score
    if not isinstance(credits, list | tuple) or not all(isinstance(credit, Credit) for credit in credits):
        raise ValueError(f"expected a number or a list of Credit, got {score!r}")
    rewards, bonuses = placed = np.zeros((2, len(token_ends)))
    starts = np.array([0, *token_ends[:-1]])
    # A token that completes no character holds the first bytes of the next one, if there is a next one.
    ends = np.minimum(np.maximum(token_ends, starts + 1), token_ends[-1])
    for credit in credits:
        if not math.isfinite(credit.value):
            raise ValueError(f"expected a finite number, got {credit.value}")
        extents = [(credit.start, credit.end), *credit.also]
        touched = np.any([np.maximum(starts, start) < np.minimum(ends, end) for start, end in extents], axis=0)
        if credit.is_bonus:
            bonuses[touched] += credit.value
        else:
            rewards[touched if touched.any() else -1] += credit.value / max(touched.sum(), 1)
    return placed


def placed_credits(score: Score, weight: float) -> list[Credit]:
    """The credits of a score that cover some text, weighted, and with NumPy's numbers converted to Python's."""
    credits = []
    for credit in score if isinstance(score, Sequence) else ():
        if credit.start < credit.end or credit.also:
            value, also = weight * float(credit.value), tuple((int(start), int(end)) for start, end in credit.also)
            credits.append(Credit(int(credit.start), int(credit.end), value, also, bool(credit.is_bonus)))
    return credits


def credit_turns(
    score: Score, authors: Sequence[tuple[int, int, int]] | None, turns: Sequence[tuple[int, int]]
) -> Score:
    """Moves each credit from lines of an agent's diff to the turns that wrote them, whose extents are given."""
    if authors is None or not isinstance(score, list | tuple) or not all(isinstance(each, Credit) for each in score):
        return score
    moved = []
    for credit in score:
        extents = [(credit.start, credit.end), *credit.also]
        own = {turn for start, end, turn in authors for low, high in extents if max(start, low) < min(end, high)}
        moved.append(Credit(0, 0, credit.value, tuple(turns[turn] for turn in sorted(own)), credit.is_bonus))
    return moved
