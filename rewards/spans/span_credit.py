"""Shares a patch's score among its spans, as reward or as advantage."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from repairgym.common.schema import Record
from repairgym.rewards.attempt import Attempt, Credit, Score
from repairgym.rewards.spans.placement import spread

SpanScorer = Callable[[Sequence[Attempt]], Sequence[Sequence[float]]]


class Sharing(Record):
    """The settings of a reward that say how its score is shared."""

    measured: bool = False
    """Shares the score by each span's effect on the tests, for which the patch is run without it."""
    temperature: float = Field(default=0.5, gt=0)
    """The temperature of the softmax that shares the score among the spans."""
    credit: Literal["reward", "advantage"] = "reward"
    """Where the score goes. With `reward`, as published, it goes to the spans. With `advantage` it goes to the last
    token, and the spans share the patch's advantage over its group, always as with `sign_aware`."""
    sign_aware: bool = False
    """A negative score goes mostly to the worst spans. As published, it goes mostly to the best."""

    def share(
        self, attempts: Sequence[Attempt], scores: Sequence[float], score_spans: SpanScorer | None = None
    ) -> list[Score]:
        """Shares the score of each attempt at one task. One whose spans have no scores keeps it on the last token."""
        is_tied = self.credit == "advantage" and len(set(scores)) == 1  # No attempt has an advantage to share.
        if is_tied or not (self.measured or score_spans):
            return list(scores)
        span_scores = score_spans(attempts) if score_spans else [attempt.span_effects or () for attempt in attempts]

        def share_one(attempt: Attempt, score: float, own: Sequence[float]) -> Score:
            if not own:
                return score
            if self.credit == "reward":
                return spread(attempt, allocate(score, own, self.temperature, sign_aware=self.sign_aware))
            bonuses = advantage_bonuses(score - fmean(scores), own, self.temperature)
            return [Credit(0, 0, score), *spread(attempt, bonuses, is_bonus=True)]

        return [share_one(*each) for each in zip(attempts, scores, span_scores, strict=True)]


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
