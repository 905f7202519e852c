"""Spreads a patch's score over its spans."""

import math
from collections.abc import Sequence


def allocate(score: float, merits: Sequence[float], temperature: float, *, sign_aware: bool) -> list[float]:
    """The parts sum to the score, in the shares softmax(merit / temperature).

    That gives most of a negative score to the best spans. `sign_aware` gives it to the worst.
    """
    sign = -1 if sign_aware and score < 0 else 1
    logits = [sign * merit / temperature for merit in merits]
    weights = [math.exp(logit - max(logits)) for logit in logits]
    return [score * weight / math.fsum(weights) for weight in weights]


def tilt(advantage: float, merits: Sequence[float], temperature: float) -> list[float]:
    """What to add to each span's advantage, so that the best spans earn a lead and the worst answer for a deficit.

    The additions sum to 0, and are all 0 where the merits are equal. No span's advantage changes its sign.
    """
    return [len(merits) * part - advantage for part in allocate(advantage, merits, temperature, sign_aware=True)]
