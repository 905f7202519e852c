"""BoostAPR's reward: R_seq's score of a patch, spread over the patch's spans."""

import math
from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from repairgym.rewards.attempt import Attempt, Credit, Score
from repairgym.rewards.examples import change_of, preamble_of, span_texts
from repairgym.rewards.placement import spread
from repairgym.rewards.registry import LearnedReward
from repairgym.rewards.reward_model import load_reward_model


class SpanCredit:
    """Scores the attempts at one task with R_seq, and shares each score among its patch's spans."""

    def __init__(self, config: LearnedReward, device: str) -> None:
        self._config = config
        self._sequence = load_reward_model(config.sequence, device)
        self._line = None if config.line is None else load_reward_model(config.line, device)

    def __call__(self, attempts: Sequence[Attempt]) -> list[Score]:
        card = self._sequence.card
        changes = [change_of(attempt, card.change) for attempt in attempts]
        scores = self._sequence.score(preamble_of(attempts[0].task, card.reads), changes)
        if self._config.credit == "advantage" and len(set(scores)) == 1:
            return list(scores)
        return [
            self._share(attempt, score, fmean(scores), span_scores) if span_scores else score
            for attempt, score, span_scores in zip(attempts, scores, self._span_scores(attempts), strict=True)
        ]

    def _share(self, attempt: Attempt, score: float, group_mean: float, span_scores: Sequence[float]) -> list[Credit]:
        config = self._config
        if config.credit == "reward":
            return spread(attempt, allocate(score, span_scores, config.temperature, sign_aware=config.sign_aware))
        bonuses = advantage_bonuses(score - group_mean, span_scores, config.temperature)
        return [Credit(0, 0, score), *spread(attempt, bonuses, is_bonus=True)]

    def _span_scores(self, attempts: Sequence[Attempt]) -> list[Sequence[float]]:
        """Scores each attempt's spans. An attempt gets no scores if its reward should go to the last token."""
        if self._config.measured:
            return [attempt.span_effects or () for attempt in attempts]
        if self._line is None:
            return [() for _ in attempts]
        task = attempts[0].task
        spans = [span_texts(task, attempt.reply.patch, self._line.card.change) for attempt in attempts]
        texts = [text for own in spans if len(own) > 1 for text in own]  # A lone span needs no score.
        span_scores = iter(self._line.score(preamble_of(task, self._line.card.reads), texts))
        return [list(islice(span_scores, len(own))) if len(own) > 1 else [0.0] * len(own) for own in spans]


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
