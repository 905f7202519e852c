"""Converts verdicts to the JSON rows that result files hold."""

from typing import Any

from repairgym.tasks import TestResult, Verdict


def verdict_row(verdict: Verdict) -> dict[str, Any]:
    row: dict[str, Any] = {"status": verdict.status, "passed": verdict.passed, "total": verdict.total}
    if verdict.message:
        row["message"] = verdict.message
    if verdict.void_reason:
        row["void_reason"] = verdict.void_reason
    return row | {"tests": [_test_row(test) for test in verdict.tests]}


def _test_row(test: TestResult) -> dict[str, Any]:
    evidence = {"message": test.message, "frames": [vars(frame) for frame in test.frames], "covered": test.covered}
    given = {name: value for name, value in evidence.items() if value}
    return {"name": test.name, "status": test.status, "seconds": test.seconds, **given}
