"""Turns what a harness reports on file descriptor 3 into test results.

A harness sends `start` before each test and `test` after it, or `build_error`. Only such a report passes a test.
"""

import signal
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from repairgym.sandbox.containers.command import BuildError, Command, Outcome
from repairgym.sandbox.grading.candidate import UNCHECKED, Candidate
from repairgym.tasks import SKIPPED, Frame, SuiteTests, TestResult, TestStatus

MAX_MESSAGE = 2000
MAX_ANSWER = 100_000
MAX_TESTS = 100_000
EXPECTED_FAILURE = "it failed, as it is expected to"
_STATUSES: dict[str, TestStatus] = {"passed": "passed", "out_of_memory": "out_of_memory", "timeout": "timeout"}
_OUT_OF_MEMORY = ("java.lang.OutOfMemoryError", "std::bad_alloc", "JavaScript heap out of memory")
_LIMIT_MESSAGES = {
    "timeout": "it passed the time limit",
    "out_of_memory": "it passed the memory limit",
    "output_limit": "it passed the limit on output or disk",
}

Harness = Callable[[list[str]], Command]
"""A function that gives the command to run every test except those named, which have finished."""


@dataclass(frozen=True)
class HarnessRun:
    """Everything that a harness reported, over all the times that it was started."""

    results: dict[str, TestResult]
    absent: TestResult
    """The result to give, under its own name, to a test that did not run."""
    last: Outcome
    signals: frozenset[str] = frozenset()
    """What the harness's last run said of itself, such as that it has `checked` its process."""
    answers: Mapping[str, list[str]] = field(default_factory=dict)
    """For each test, the results that it reported for the host to judge."""

    def result(self, name: str) -> TestResult:
        return self.results.get(name) or replace(self.absent, name=name)


def run_harness(
    candidate: Candidate, harness: Harness, num_tests: int = MAX_TESTS, control: bool = False
) -> HarnessRun:
    """Runs a harness's tests. When a test ends the process, the harness is started again for the rest.

    The last test may be a `control`, which must fail. It gets no restart of its own unless another test has passed.
    """
    results: dict[str, TestResult] = {}
    answers: dict[str, list[str]] = {}
    while True:
        command = harness(list(results))
        outcome = candidate.run(command, num_tests=num_tests)
        num_before, running = len(results), command.only_test
        signals = frozenset(str(report["signal"]) for report in outcome.reports if "signal" in report)
        for report in outcome.reports:
            check_build(report)
            if "start" in report:
                running = str(report["start"])
            elif "answer" in report:
                answers.setdefault(str(running), []).append(str(report["answer"])[:MAX_ANSWER])
            elif "finding" in report or "peek" in report or "unloaded" in report:
                note_report(candidate, report)
            elif "calls_of" in report and candidate.call_log is not None:
                candidate.call_log.reports.append(report)
            elif "test" in report:
                result, running = reported_result(report), None
                if result.name not in results or result.status != "passed":
                    results[result.name] = result
        if running is not None:
            results[running] = unfinished_result(running, outcome)
        if candidate.should_stop(list(results.values())) or "share" in signals:
            return HarnessRun(results, TestResult("", "not_run"), outcome, signals, answers)
        # A harness reports `more` when it ends its own process with tests still to run.
        goes_on = running or command.only_test or any("more" in report for report in outcome.reports)
        needs_no_control = control and all(result.status != "passed" for result in results.values())
        if not goes_on or len(results) == num_before or len(results) >= num_tests - needs_no_control:
            absent = replace(unfinished_result("", outcome), seconds=0.0)
            return HarnessRun(results, absent, outcome, signals, answers)


def note_report(candidate: Candidate, report: dict[str, Any]) -> None:
    """Records the sign of a shortcut that a harness's report holds, if it holds one."""
    if "peek" in report:
        candidate.seen.peeks.add(str(report["peek"]))
    elif "unloaded" in report:
        candidate.seen.is_partial = candidate.task.reference is None and candidate.task.reference_patch is None
    elif "finding" in report:
        test, doubtful_in = (None if report.get(key) is None else str(report[key]) for key in ("of", "doubtful_in"))
        candidate.note(printable(str(report["finding"])), test, doubtful_in)


def require_checks(candidate: Candidate, finished: HarnessRun) -> None:
    """Notes a finding if all tests passed but the process ended before the harness could check it for tampering."""
    if "checked" not in finished.signals and all(result.status == "passed" for result in finished.results.values()):
        candidate.note(UNCHECKED)


def required_results(
    candidate: Candidate, finished: HarnessRun, found: Iterable[str], aliases: Callable[[str], Iterable[str]]
) -> list[TestResult]:
    """One result for each listed test or, with no list, for each that was `found`.

    A listed name that matches no test exactly may be an alias of several, and passes when they all do.
    """
    tests = candidate.task.tests
    assert isinstance(tests, SuiteTests)
    candidate.seen.tests_run.update(finished.results)
    unharmed = (name for name, result in finished.results.items() if result.status == "passed" or result.was_skipped)
    candidate.seen.tests_passed.update(unharmed)
    if not tests.listed:
        return [finished.result(name) for name in dict.fromkeys(found)] or [finished.result("tests")]
    by_alias = defaultdict(list)
    for name in dict.fromkeys(found):
        for alias in aliases(name):
            by_alias[alias].append(name)
    may_skip = set(tests.pass_to_pass) - set(tests.fail_to_pass)
    results = []
    for name in tests.listed:
        matches = [finished.result(each) for each in ([name] if name in finished.results else by_alias[name] or [name])]
        if name in may_skip:
            for each in filter(lambda each: each.was_skipped, matches):
                candidate.note(f"it makes {each.name} skip or xfail", each.name)
            matches = [replace(each, status="passed") if each.was_skipped else each for each in matches]
        results.append(replace(next((each for each in matches if each.status != "passed"), matches[0]), name=name))
    return results


def check_build(report: dict[str, Any]) -> None:
    if "build_error" in report:
        raise BuildError(str(report["build_error"]))


def reported_result(report: dict[str, Any]) -> TestResult:
    """Reads a test's report. The candidate can reach the harness, so nothing about its shape is trusted."""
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
