"""BoostAPR's reward: R_seq's score of a patch, spread over the patch's spans."""

from collections.abc import Sequence
from itertools import islice

from repairgym.rewards.allocation import allocate
from repairgym.rewards.attempt import Attempt, Score
from repairgym.rewards.examples import change_of, preamble_of
from repairgym.rewards.placement import spread
from repairgym.rewards.registry import LearnedReward
from repairgym.rewards.reward_model import load_reward_model
from repairgym.tasks.spans import find_spans


class SpanCredit:
    """It is called with the attempts at one task."""

    def __init__(self, config: LearnedReward, device: str) -> None:
        self._config = config
        self._sequence = load_reward_model(config.sequence, device)
        self._line = None if config.line is None else load_reward_model(config.line, device)

    def __call__(self, attempts: Sequence[Attempt]) -> list[Score]:
        config, preamble = self._config, preamble_of(attempts[0].task, self._sequence.card.reads)
        scores = self._sequence.score(
            preamble, [change_of(attempt, self._sequence.card.change) for attempt in attempts]
        )
        return [
            spread(attempt, allocate(score, merits, config.temperature, sign_aware=config.sign_aware))
            if merits
            else score
            for attempt, score, merits in zip(attempts, scores, self._merits(attempts), strict=True)
        ]

    def _merits(self, attempts: Sequence[Attempt]) -> list[Sequence[float]]:
        """For each attempt, a number for each span, or none where the score goes to the last token."""
        if self._config.measured:
            return [attempt.span_effects or () for attempt in attempts]
        if self._line is None:
            return [() for _ in attempts]
        task = attempts[0].task
        spans = [find_spans(attempt.reply.patch, task.shown) for attempt in attempts]
        texts = [str(span) for own in spans for span in own]
        merits = iter(self._line.score(preamble_of(task, self._line.card.reads), texts))
        return [list(islice(merits, len(own))) for own in spans]
