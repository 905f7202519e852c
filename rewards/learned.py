"""BoostAPR's reward: R_seq's score of a patch, spread over the patch's spans."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from repairgym.rewards.allocation import allocate, tilt
from repairgym.rewards.attempt import Attempt, Credit, Score
from repairgym.rewards.examples import change_of, preamble_of, span_texts
from repairgym.rewards.placement import spread
from repairgym.rewards.registry import LearnedReward
from repairgym.rewards.reward_model import load_reward_model


class SpanCredit:
    """It is called with the attempts at one task."""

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
            self._share(attempt, score, fmean(scores), merits) if merits else score
            for attempt, score, merits in zip(attempts, scores, self._merits(attempts), strict=True)
        ]

    def _share(self, attempt: Attempt, score: float, group_mean: float, merits: Sequence[float]) -> list[Credit]:
        config = self._config
        if config.credit == "reward":
            return spread(attempt, allocate(score, merits, config.temperature, sign_aware=config.sign_aware))
        bonuses = tilt(score - group_mean, merits, config.temperature)
        return [Credit(0, 0, score), *spread(attempt, bonuses, is_bonus=True)]

    def _merits(self, attempts: Sequence[Attempt]) -> list[Sequence[float]]:
        """For each attempt, a number for each span, or none where the score goes to the last token."""
        if self._config.measured:
            return [attempt.span_effects or () for attempt in attempts]
        if self._line is None:
            return [() for _ in attempts]
        task = attempts[0].task
        spans = [span_texts(task, attempt.reply.patch, self._line.card.change) for attempt in attempts]
        rivals = [text for own in spans if len(own) > 1 for text in own]  # A lone span gets all, whatever it is.
        merits = iter(self._line.score(preamble_of(task, self._line.card.reads), rivals))
        return [list(islice(merits, len(own))) if len(own) > 1 else [0.0] * len(own) for own in spans]
