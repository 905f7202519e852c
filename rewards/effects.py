"""Measures what each span of a patch does, by running the patch without it."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, islice

from repairgym.rewards.attempt import Attempt
from repairgym.tasks.patch import PatchError
from repairgym.tasks.spans import find_spans, undo_spans
from repairgym.tasks.verdict import Grader, Submission

MAX_EXACT_SPANS = 4
"""Shapley values cost 2^n - 1 more runs."""
MAX_SPANS = 32

Subset = frozenset[int]


def subsets_to_run(num_spans: int) -> list[Subset]:
    """Every way to leave spans out, or with many spans every way to leave out one."""
    sizes = range(num_spans) if num_spans <= MAX_EXACT_SPANS else [num_spans - 1]
    return [frozenset(kept) for size in sizes for kept in combinations(range(num_spans), size)]


def span_effects(num_spans: int, worth: Mapping[Subset, float]) -> tuple[float, ...]:
    """Each span's Shapley value or, with many spans, what is lost without it."""
    whole = frozenset(range(num_spans))
    if num_spans > MAX_EXACT_SPANS:
        return tuple(worth[whole] - worth[whole - {span}] for span in range(num_spans))

    def shapley(span: int) -> float:
        return math.fsum(
            (worth[others | {span}] - worth[others]) / (num_spans * math.comb(num_spans - 1, len(others)))
            for others in worth
            if span not in others
        )

    return tuple(round(shapley(span), 12) for span in range(num_spans))


def measure_effects(
    attempts: Sequence[Attempt], sources: Mapping[str, str], grader: Grader
) -> list[tuple[float, ...] | None]:
    """In shares of the tests. None for a patch that does not apply, or whose spans overlap or are too many."""
    plans = [_plan(attempt, sources) for attempt in attempts]
    verdicts = grader.grade(submission for plan in plans for submission in plan.values())
    effects: list[tuple[float, ...] | None] = []
    for attempt, plan in zip(attempts, plans, strict=True):
        shares = (verdict.or_raise(attempt.task).share_passed for verdict in islice(verdicts, len(plan)))
        worth = dict(zip(plan, shares, strict=True))
        num_spans = 1 + max(map(len, plan), default=-1)
        worth[frozenset(range(num_spans))] = attempt.verdict.share_passed
        effects.append(span_effects(num_spans, worth) if plan else None)
    return effects


def _plan(attempt: Attempt, sources: Mapping[str, str]) -> dict[Subset, Submission]:
    patch = attempt.reply.patch
    spans = find_spans(patch, sources)
    if attempt.verdict.status == "patch_error" or len(spans) > MAX_SPANS:
        return {}
    whole = frozenset(range(len(spans)))
    try:
        return {
            kept: Submission(attempt.task, undo_spans(patch, sources, spans, whole - kept))
            for kept in subsets_to_run(len(spans))
        }
    except PatchError:
        return {}
