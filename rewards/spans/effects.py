"""Measures what each span of a patch does, by running the patch without it."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, islice

from repairgym.rewards.attempt import Attempt
from repairgym.tasks import Grader, PatchError, Submission, find_spans, undo_spans

MAX_EXACT_SPANS = 4
"""The most spans that get exact Shapley values, which cost 2^n - 1 more runs for n spans."""
MAX_SPANS = 32

Subset = frozenset[int]
Effects = tuple[float, ...]


def subsets_to_run(num_spans: int) -> list[Subset]:
    """The sets of spans to keep: every proper subset or, with many spans, every set that lacks just one."""
    sizes = range(num_spans) if num_spans <= MAX_EXACT_SPANS else [num_spans - 1]
    return [frozenset(kept) for size in sizes for kept in combinations(range(num_spans), size)]


def span_effects(num_spans: int, scores: Mapping[Subset, float]) -> Effects:
    """Each span's Shapley value or, with many spans, what is lost without it."""
    whole = frozenset(range(num_spans))
    if num_spans > MAX_EXACT_SPANS:
        return tuple(scores[whole] - scores[whole - {span}] for span in range(num_spans))

    def shapley(span: int) -> float:
        return math.fsum(
            (scores[others | {span}] - scores[others]) / (num_spans * math.comb(num_spans - 1, len(others)))
            for others in scores
            if span not in others
        )

    return tuple(round(shapley(span), 12) for span in range(num_spans))


def measure_effects(attempts: Sequence[Attempt], sources: Mapping[str, str], grader: Grader) -> list[Effects | None]:
    """Measures each span's effect on the share of tests passed. Gives None for a patch that `_plan` leaves out."""
    plans = [_plan(attempt, sources) for attempt in attempts]
    verdicts = grader.grade(submission for plan in plans for submission in plan.values())
    effects: list[Effects | None] = []
    for attempt, plan in zip(attempts, plans, strict=True):
        shares = (verdict.or_raise(attempt.task).share_passed for verdict in islice(verdicts, len(plan)))
        scores = dict(zip(plan, shares, strict=True))
        num_spans = 1 + max(map(len, plan), default=-1)
        scores[frozenset(range(num_spans))] = attempt.verdict.share_passed
        effects.append(span_effects(num_spans, scores) if plan else None)
    return effects


def _plan(attempt: Attempt, sources: Mapping[str, str]) -> dict[Subset, Submission]:
    """A submission for each subset. Empty if the patch does not apply, or its spans overlap or are too many."""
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
