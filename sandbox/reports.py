"""Test results from what a harness reports on descriptor 3.

A harness sends `start` before each test and `test` after it, or `build_error`. Only such a report passes a test.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.command import BuildError, Command, Outcome
from repairgym.tasks.verdict import SKIPPED, Frame, TestResult, TestStatus

MAX_MESSAGE = 2000
MAX_TESTS = 100_000
_STATUSES: dict[str, TestStatus] = {"passed": "passed", "out_of_memory": "out_of_memory", "timeout": "timeout"}
_OUT_OF_MEMORY = ("java.lang.OutOfMemoryError", "std::bad_alloc", "JavaScript heap out of memory")
_LIMIT_MESSAGES = {
    "timeout": "it passed the time limit",
    "out_of_memory": "it passed the memory limit",
    "output_limit": "it passed the limit on output or disk",
}

Harness = Callable[[list[str]], Command]
"""The command that runs all tests but those named."""


@dataclass(frozen=True)
class HarnessRun:
    results: dict[str, TestResult]
    absent: TestResult
    """What a test that did not run should get, but for its name."""
    last: Outcome

    def result(self, name: str) -> TestResult:
        return self.results.get(name) or replace(self.absent, name=name)


def run_harness(candidate: Candidate, harness: Harness, num_tests: int = MAX_TESTS) -> HarnessRun:
    """When a test ends the process, the harness is started again for the others."""
    results: dict[str, TestResult] = {}
    while True:
        outcome = candidate.run(replace(harness(list(results)), num_tests=num_tests))
        num_before, running = len(results), None
        for report in outcome.reports:
            check_build(report)
            if "start" in report:
                running = str(report["start"])
            elif "test" in report:
                result, running = reported_result(report), None
                if result.name not in results or result.status != "passed":
                    results[result.name] = result
        if running is not None:
            results[running] = unfinished_result(running, outcome)
        if candidate.should_stop(list(results.values())):
            return HarnessRun(results, TestResult("", "not_run"), outcome)
        # A harness that runs one test a process says `more`.
        goes_on = running is not None or any("more" in report for report in outcome.reports)
        if not goes_on or len(results) in (num_before, num_tests):
            return HarnessRun(results, replace(unfinished_result("", outcome), seconds=0.0), outcome)


def check_build(report: dict[str, Any]) -> None:
    if "build_error" in report:
        raise BuildError(str(report["build_error"]))


def reported_result(report: dict[str, Any]) -> TestResult:
    """The candidate can reach the harness, so nothing about the report's shape is trusted."""
    name, seconds = printable(str(report["test"]), 10_000), round(report["seconds"], 6)
    try:
        frames = tuple(Frame(printable(str(p)), int(n), printable(str(f))) for p, n, f in report.get("frames") or ())
        covered = report.get("covered") and {str(p): [int(n) for n in ns] for p, ns in report["covered"].items()}
        status = _STATUSES.get(report["status"], "failed")
    except (TypeError, ValueError, AttributeError, KeyError):
        return TestResult(name, "failed", seconds, "its report was damaged")
    message = SKIPPED if report["status"] == "skipped" else printable(str(report.get("message", "")))
    return TestResult(name, status, seconds, message, frames[:64], covered)


def unfinished_result(name: str, outcome: Outcome) -> TestResult:
    """The result of a test whose process ended, or was stopped, before the test did."""
    seconds = round(outcome.seconds, 6)
    if outcome.limit is not None:
        return TestResult(name, outcome.limit, seconds, _LIMIT_MESSAGES[outcome.limit])
    code = outcome.exit_code or 0
    status: TestStatus = "failed"
    if any(sign in outcome.stderr for sign in _OUT_OF_MEMORY):
        status = "out_of_memory"
    elif code == -signal.SIGXFSZ:
        status = "output_limit"
    ending = f"it was ended by signal {-code}" if code < 0 else f"it exited with status {code}"
    return TestResult(name, status, seconds, f"{ending}\n{outcome.stderr[-MAX_MESSAGE + 50 :]}".strip())


def printable(text: str, size: int = MAX_MESSAGE) -> str:
    return text[:size].encode("utf-8", "replace").decode()
