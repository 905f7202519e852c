"""Credit from which tests run each span or line of a patch. It needs coverage, and no further runs."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from repairgym.rewards.attempt import Attempt, Credit, Score
from repairgym.rewards.rules import CreditRule, credited_tests
from repairgym.rewards.spans.placement import Extent, credit_at, line_extents, span_extents
from repairgym.tasks import Span, Verdict


def tests_of_spans(spans: Sequence[Span], verdict: Verdict) -> tuple[frozenset[str], ...] | None:
    """The names of the tests that ran each span. None unless every test has its coverage."""
    if not verdict.tests or any(test.covered is None for test in verdict.tests):
        return None
    return tuple(
        frozenset(test.name for test in verdict.tests if set(span.lines) & set((test.covered or {}).get(span.path, ())))
        for span in spans
    )


def credit_by_coverage(
    attempts: Sequence[Attempt], scores: Sequence[float], partial_credit: float, credit_for: CreditRule
) -> list[Score]:
    """Takes out of each span's advantage the part that is due to the tests that ran only other spans.

    A score is a sum over tests, so its advantage is too. An edit cannot change the result of a test that never runs
    it, so to that edit such a test's term is only noise. A test that ran no span stays in every span's advantage,
    since it may fail for want of an edit. A span that no test ran keeps its whole advantage, since it may have run on
    import. So does an attempt whose score is no such sum, as when it does not apply, and the tests' means leave it out.
    """
    passes = [_passes(attempt, credit_for) for attempt in attempts]
    known = [own for own in passes if own]

    def credit(attempt: Attempt, score: float, own: dict[str, bool]) -> Score:
        parts = _parts(attempt) if own else []
        reached = frozenset[str]().union(*(tests for _, tests in parts))
        terms = {name: own[name] - fmean(each.get(name, False) for each in known) for name in own if name in reached}
        bonuses = []
        for extents, tests in parts:
            elsewhere = sum(term for name, term in terms.items() if name not in tests) if tests else 0.0
            bonuses.append(credit_at(extents, -partial_credit * elsewhere / len(own), is_bonus=True))
        return [Credit(0, 0, score), *bonuses] if any(bonus.value for bonus in bonuses) else score

    return [credit(*each) for each in zip(attempts, scores, passes, strict=True)]


def _parts(attempt: Attempt) -> list[tuple[list[Extent], frozenset[str]]]:
    """The places in the reply that are judged apart, each with the tests that ran it.

    They are the spans or, in a reply of whole files, all the lines that ran. There, to copy a line is also a choice,
    and judging it by other tests than an edit of that line would bias the policy for or against editing.
    """
    if attempt.reply.format != "whole":
        return list(zip(span_extents(attempt), attempt.span_tests, strict=True)) if attempt.span_tests else []
    ran = defaultdict(set)
    for test in attempt.verdict.tests:
        for path, lines in (test.covered or {}).items():
            for line in lines:
                ran[path, line].add(test.name)
    return [([extent], frozenset(ran[line])) for line, extent in line_extents(attempt).items() if line in ran]


def _passes(attempt: Attempt, credit_for: CreditRule) -> dict[str, bool]:
    """Whether each test that earns credit passed. Empty if the score is not the share of them that did."""
    if attempt.span_tests is None or attempt.verdict.void_reason:
        return {}
    passes = {test.name: test.status == "passed" for test in attempt.verdict.tests}
    wanted = credited_tests(attempt.task, attempt.verdict, credit_for, attempt.unrepaired) or passes.keys()
    has_broken_another = not all(has_passed for name, has_passed in passes.items() if name not in wanted)
    return {} if has_broken_another else {name: passes.get(name, False) for name in sorted(wanted)}
