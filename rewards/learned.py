"""BoostAPR's reward: R_seq's score of a patch, spread over the patch's spans."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from repairgym.common import local_copy
from repairgym.rewards.attempt import Attempt, Score
from repairgym.rewards.models.examples import change_of, preamble_of, span_texts
from repairgym.rewards.models.model_card import ModelCard
from repairgym.rewards.models.reward_model import RewardModel, load_reward_model
from repairgym.rewards.spans.span_credit import Sharing


class SpanCredit:
    """Scores the attempts at one task with R_seq, and shares each score among its patch's spans."""

    def __init__(self, sequence: str, line: str | None, sharing: Sharing, device: str) -> None:
        """`sequence` and `line` are the folders of R_seq and R_line."""
        self._sharing = sharing
        self._sequence = load_reward_model(sequence, device)
        # The model may have been loaded to fit its calibration, before its card had one.
        self._card = ModelCard.read(Path(local_copy(sequence, weights=False)))
        self._line = None if line is None else load_reward_model(line, device)

    def __call__(self, attempts: Sequence[Attempt]) -> list[Score]:
        card = self._card
        changes = [change_of(attempt, card.change) for attempt in attempts]
        scores = list(map(card.calibrated, self._sequence.score(preamble_of(attempts[0].task, card.reads), changes)))
        return self._sharing.share(attempts, scores, None if self._line is None else partial(_span_scores, self._line))


def _span_scores(line: RewardModel, attempts: Sequence[Attempt]) -> list[list[float]]:
    task = attempts[0].task
    spans = [span_texts(task, attempt.reply.patch, line.card.change) for attempt in attempts]
    texts = [text for own in spans if len(own) > 1 for text in own]  # A lone span needs no score.
    span_scores = iter(line.score(preamble_of(task, line.card.reads), texts))
    return [list(islice(span_scores, len(own))) if len(own) > 1 else [0.0] * len(own) for own in spans]
