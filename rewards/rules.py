"""Rewards that need no model."""

from statistics import fmean

from repairgym.rewards.attempt import Attempt
from repairgym.tasks.replies import Form
from repairgym.tasks.verdict import Verdict

FORMAT_PENALTIES: dict[Form, float] = {"valid": 0.0, "recoverable": -0.4, "malformed": -1.0, "missing": -1.5}


def execution_reward(attempt: Attempt, partial_credit: float) -> float:
    """1 when every test passes, and otherwise `partial_credit` times the share that do.

    Feedback gets the mean over its edits, which with full partial credit is CoffeeEval.
    """
    if attempt.edits:
        return fmean(execution_reward(edit, partial_credit) for edit in attempt.edits)
    return verdict_reward(attempt.verdict, partial_credit)


def verdict_reward(verdict: Verdict, partial_credit: float) -> float:
    if verdict.status in ("executor_error", "not_run"):
        raise ValueError(f"a verdict of {verdict.status} says nothing about the repair")
    return 1.0 if verdict.status == "passed" else partial_credit * verdict.share_passed


def format_penalty(attempt: Attempt) -> float:
    return FORMAT_PENALTIES[attempt.reply.form]
