"""What a reward reads, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from repairgym.tasks.replies import Reply
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Verdict

_UNJUDGED = Verdict("not_run", ())


@dataclass(frozen=True)
class Attempt:
    task: Task
    text: str
    reply: Reply
    verdict: Verdict = _UNJUDGED


@dataclass(frozen=True)
class Credit:
    """Reward for `text[start:end]`, shared equally by the tokens that wrote it."""

    start: int
    end: int
    value: float


Score = float | Sequence[Credit]
"""A number goes to the reply's last token."""
Reward = Callable[[Sequence[Attempt]], Sequence[Score]]
