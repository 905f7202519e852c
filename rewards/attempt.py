"""What a reward reads, and what it returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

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
    span_effects: tuple[float, ...] | None = None
    """What each span of the patch adds to the share of tests passed, where that was measured."""
    was_cut_off: bool = False
    """The reply reached the token limit before its end."""
    edits: tuple["Attempt", ...] = ()
    """Where the text is feedback, what the editor made of it. The verdict is then that of the first."""


@dataclass(frozen=True)
class Credit:
    """Reward for `text[start:end]`, shared equally by the tokens that wrote it."""

    start: int
    end: int
    value: float
    also: tuple[tuple[int, int], ...] = ()
    """More starts and ends of text that shares it."""
    is_bonus: bool = False
    """A bonus is no reward. Each of those tokens has `value` added to its advantage, and no other token is affected."""


Score = float | Sequence[Credit]
"""A number goes to the reply's last token."""
Reward = Callable[[Sequence[Attempt]], Sequence[Score]]


def with_verdicts(attempts: Sequence[Attempt], grade: Callable[[list[Attempt]], Iterable[Verdict]]) -> list[Attempt]:
    """`grade` is given each attempt, or for feedback its edits. Raises where the sandbox failed."""
    runs = [each for attempt in attempts for each in attempt.edits or [attempt]]
    verdicts = [verdict.or_raise(run.task) for run, verdict in zip(runs, grade(runs), strict=True)]
    remaining, judged = iter(verdicts), []
    for attempt in attempts:
        edits = tuple(replace(edit, verdict=next(remaining)) for edit in attempt.edits)
        judged.append(replace(attempt, edits=edits, verdict=edits[0].verdict if edits else next(remaining)))
    return judged
