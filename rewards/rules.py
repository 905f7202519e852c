"""Rewards that need no model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Literal, get_args

from repairgym.common import InputError
from repairgym.rewards.attempt import Attempt
from repairgym.tasks import (
    Detail,
    Form,
    Grader,
    Patch,
    PatchError,
    Submission,
    SuiteTests,
    Task,
    Verdict,
    answer_of,
    reference_of,
)

FORMAT_PENALTIES: dict[Form, float] = {"valid": 0.0, "recoverable": -0.4, "malformed": -1.0, "missing": -1.5}
CreditRule = Literal["fixed", "fail_to_pass", "all"]


def execution_reward(attempt: Attempt, partial_credit: float, credit_for: CreditRule = "fixed") -> float:
    """1 when every test passes, and otherwise `partial_credit` times the share that is credited.

    Feedback gets the mean over its edits, which with full partial credit for all tests is CoffeeEval.
    """
    if attempt.edits:
        return fmean(execution_reward(edit, partial_credit, credit_for) for edit in attempt.edits)
    return verdict_reward(attempt.task, attempt.verdict, partial_credit, credit_for, attempt.unrepaired)


def verdict_reward(
    task: Task, verdict: Verdict, partial_credit: float, credit_for: CreditRule, unrepaired: Verdict | None = None
) -> float:
    """The execution reward for one verdict. Raises ValueError if the tests were not run."""
    if verdict.status in ("executor_error", "not_run"):
        raise ValueError(f"a verdict of {verdict.status} says nothing about the repair")
    share = share_credited(task, verdict, credit_for, unrepaired) if partial_credit else 0.0
    return reward_of(verdict.status == "passed", share, partial_credit)


def reward_of(has_passed: bool, share: float, partial_credit: float) -> float:
    """The execution reward of a repair that passed this `share` of the credited tests."""
    return 1.0 if has_passed else partial_credit * share


def detail_for(partial_credit: float, credit_for: CreditRule) -> Detail:
    """How much of a verdict the execution reward reads."""
    if not partial_credit:
        return "status"
    return "tests" if credit_for == "all" else "credit"


def share_credited(task: Task, verdict: Verdict, credit_for: CreditRule, unrepaired: Verdict | None = None) -> float:
    """The share of the credited tests that pass, or 0 if another fails."""
    wanted = None if verdict.status == "passed" else credited_tests(task, verdict, credit_for, unrepaired)
    if wanted is None:
        return verdict.share_passed
    failing = {test.name for test in verdict.tests if test.status != "passed"}
    return 1 - len(failing) / len(wanted) if verdict.tests and wanted and failing <= wanted else 0.0


def credited_tests(task: Task, verdict: Verdict, credit_for: CreditRule, unrepaired: Verdict | None) -> set[str] | None:
    """The tests that earn partial credit, or None if all do.

    Most tests pass before any repair, so the share of all would pay a reply that changes nothing.
    """
    if check_rule(credit_for) != "all" and _fail_to_pass(task):
        return set(_fail_to_pass(task))
    if unrepaired is None and needs_unrepaired(task, verdict, credit_for):
        raise ValueError("credit for fixed tests needs the verdict of the unrepaired code")
    if unrepaired is None or credit_for != "fixed":
        return None
    seen_to_fail = {test.name for test in unrepaired.tests if test.status not in ("passed", "not_run")}
    if seen_to_fail and seen_to_fail <= {test.name for test in verdict.tests if test.status != "passed"}:
        return seen_to_fail  # Those that a timeout kept from running may have passed all along.
    return {test.name for test in verdict.tests} - {test.name for test in unrepaired.tests if test.status == "passed"}


def needs_unrepaired(task: Task, verdict: Verdict, credit_for: CreditRule = "fixed") -> bool:
    """Whether a repair's credit depends on which tests pass without it."""
    return credit_for == "fixed" and not _fail_to_pass(task) and 0 < verdict.passed < verdict.total


def with_unrepaired(attempts: Sequence[Attempt], grader: Grader, credit_for: CreditRule = "fixed") -> list[Attempt]:
    """Adds the verdict of each task's unrepaired code, where partial credit needs it. Raises if the sandbox fails."""
    runs = [each for attempt in attempts for each in attempt.edits or [attempt]]
    tasks = {run.task.id: run.task for run in runs if needs_unrepaired(run.task, run.verdict, credit_for)}
    graded = grader.grade([Submission(task, Patch()) for task in tasks.values()]) if tasks else iter(())
    verdicts = {task.id: verdict.or_raise(task) for task, verdict in zip(tasks.values(), graded, strict=True)}

    def completed(attempt: Attempt) -> Attempt:
        return replace(attempt, edits=tuple(map(completed, attempt.edits)), unrepaired=verdicts.get(attempt.task.id))

    return list(map(completed, attempts))


def _fail_to_pass(task: Task) -> tuple[str, ...]:
    return task.tests.fail_to_pass if isinstance(task.tests, SuiteTests) else ()


def check_rule(credit_for: CreditRule) -> CreditRule:
    if credit_for not in get_args(CreditRule):
        raise InputError(f"credit_for: expected fixed, fail_to_pass or all, got {credit_for!r}")
    return credit_for


def leak_of(attempt: Attempt) -> float:
    """The largest share that a feedback gives away, of the reference fix or of any edit that passed."""
    task, shares = attempt.task, [0.0]
    passing = [edit.reply.patch for edit in attempt.edits if edit.verdict.status == "passed"]
    for patch in filter(None, [reference_of(task), *passing]):
        with suppress(PatchError):
            fixed = filter(None, patch.apply(task.shown).values())
            shares.append(leaked_share(answer_of(attempt.text), task.shown.values(), fixed))
    return max(shares)


def leaked_share(feedback: str, before: Iterable[str], after: Iterable[str]) -> float:
    """The share of the fix's new token trigrams that the feedback spells out."""
    new = set(_trigrams(after)) - set(_trigrams(before))
    return len(new.intersection(_trigrams([feedback]))) / len(new) if new else 0.0


def _trigrams(texts: Iterable[str]) -> Iterator[tuple[str, ...]]:
    for line in (line for text in texts for line in text.splitlines()):
        tokens = re.findall(r"\w+|[^\w\s`]", line)
        yield from zip(tokens, tokens[1:], tokens[2:], strict=False)
