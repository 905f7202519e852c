"""Shares a patch's score among its spans, as reward or as advantage."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, Protocol

from repairgym.rewards.attempt import Attempt, Credit, Score
from repairgym.rewards.spans.placement import spread


class Sharing(Protocol):
    """The settings of a reward that say how its score is shared."""

    @property
    def measured(self) -> bool: ...

    @property
    def temperature(self) -> float: ...

    @property
    def credit(self) -> Literal["reward", "advantage"]: ...

    @property
    def sign_aware(self) -> bool: ...


def share_scores(
    sharing: Sharing, attempts: Sequence[Attempt], scores: Sequence[float], span_scores: Sequence[Sequence[float]]
) -> list[Score]:
    """Shares the score of each attempt at one task. One with no `span_scores` keeps its score on the last token."""
    if is_tied(sharing, scores):
        return list(scores)

    def share(attempt: Attempt, score: float, own: Sequence[float]) -> Score:
        if not own:
            return score
        if sharing.credit == "reward":
            return spread(attempt, allocate(score, own, sharing.temperature, sign_aware=sharing.sign_aware))
        bonuses = advantage_bonuses(score - fmean(scores), own, sharing.temperature)
        return [Credit(0, 0, score), *spread(attempt, bonuses, is_bonus=True)]

    return [share(*each) for each in zip(attempts, scores, span_scores, strict=True)]


def is_tied(sharing: Sharing, scores: Sequence[float]) -> bool:
    """Whether the spans are to share an advantage, and no attempt has one."""
    return sharing.credit == "advantage" and len(set(scores)) == 1


def allocate(score: float, span_scores: Sequence[float], temperature: float, *, sign_aware: bool) -> list[float]:
    """Splits a patch's score among its spans, in the shares softmax(span_scores / temperature).

    That gives most of a negative score to the best spans. `sign_aware` gives it to the worst.
    """
    sign = -1 if sign_aware and score < 0 else 1
    logits = [sign * span_score / temperature for span_score in span_scores]
    weights = [math.exp(logit - max(logits)) for logit in logits]
    return [score * weight / math.fsum(weights) for weight in weights]


def advantage_bonuses(advantage: float, span_scores: Sequence[float], temperature: float) -> list[float]:
    """What to add to each span's advantage, to move a positive one to the best spans and a negative one to the worst.

    The additions sum to 0, and are all 0 where the scores are equal. No span's advantage changes its sign.
    """
    parts = allocate(advantage, span_scores, temperature, sign_aware=True)
    return [len(parts) * part - advantage for part in parts]
