"""What a reward reads, and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from repairgym.tasks import Reply, Task, Verdict

_UNJUDGED = Verdict("not_run", ())


@dataclass(frozen=True)
class Attempt:
    """One reply to a task, with the patch read from it and the verdict of its tests."""

    task: Task
    text: str
    reply: Reply
    verdict: Verdict = _UNJUDGED
    span_effects: tuple[float, ...] | None = None
    """What each span of the patch adds to the share of tests passed, where that was measured."""
    was_cut_off: bool = False
    """The reply reached the token limit before its end."""
    edits: tuple["Attempt", ...] = ()
    """If the text is feedback, the repairs that the editor made from it. `verdict` is then the first one's."""
    authors: tuple[tuple[int, int, int], ...] | None = None
    """If the text is an agent's diff, the start and end of each changed line, and the turn that wrote it."""
    tool_uses: Mapping[str, int] = field(default_factory=dict)
    """How often an agent called each tool. Calls that failed, and replies with none, count as `invalid`."""
    tokens_left: int | None = None
    """How many tokens the last reply stayed under the limit, if it was sampled as tokens."""
    span_tests: tuple[frozenset[str], ...] | None = None
    """The names of the tests that ran each span of the patch, where coverage was measured."""
    unrepaired: Verdict | None = None
    """The verdict of the task's own code, where partial credit depends on it."""


@dataclass(frozen=True)
class Credit:
    """Reward for `text[start:end]`, shared equally by the tokens that wrote it."""

    start: int
    end: int
    value: float
    also: tuple[tuple[int, int], ...] = ()
    """The start and end of each further piece of text that shares the reward."""
    is_bonus: bool = False
    """If true, `value` is added to the advantage of each of those tokens, not to the reward, and affects no others."""


Score = float | Sequence[Credit]
"""What a reward gives one attempt: a number, which goes to the last token, or credits for parts of the text."""
Reward = Callable[[Sequence[Attempt]], Sequence[Score]]


def with_verdicts(attempts: Sequence[Attempt], grade: Callable[[list[Attempt]], Iterable[Verdict]]) -> list[Attempt]:
    """Fills in the verdicts by grading each attempt or, for feedback, its edits. Raises if the sandbox failed."""
    runs = [each for attempt in attempts for each in attempt.edits or [attempt]]
    verdicts = [verdict.or_raise(run.task) for run, verdict in zip(runs, grade(runs), strict=True)]
    remaining, judged = iter(verdicts), []
    for attempt in attempts:
        edits = tuple(replace(edit, verdict=next(remaining)) for edit in attempt.edits)
        judged.append(replace(attempt, edits=edits, verdict=edits[0].verdict if edits else next(remaining)))
    return judged
