"""Programs judged by their output. The expected output never enters the sandbox."""

import math
from dataclasses import replace

from repairgym.sandbox.containers.command import Outcome
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.languages import toolchain
from repairgym.sandbox.grading.reports import check_build, printable, reported_result, unfinished_result
from repairgym.tasks import StdioTests, TestResult


def run(candidate: Candidate, tests: StdioTests) -> list[TestResult]:
    program = toolchain(candidate.task.language).program(candidate)
    results: list[TestResult] = []
    for number, case in enumerate(tests.cases):
        if candidate.should_stop(results):
            results.append(TestResult(str(number), "not_run"))
        else:
            outcome = candidate.run(replace(program, stdin=case.input, keep_stdout=True, deep_stack=True))
            result = _judge(str(number), outcome, case.output, tests)
            if candidate.keep_output and outcome.limit is None and outcome.exit_code == 0:
                result = replace(result, output=outcome.stdout)
            results.append(result)
    return results


def _judge(name: str, outcome: Outcome, expected: str, tests: StdioTests) -> TestResult:
    result = unfinished_result(name, outcome)
    for report in outcome.reports:
        check_build(report)
        if "test" in report and outcome.limit is None:  # Evidence only: it cannot pass the test.
            evidence = reported_result(report)
            result = replace(result, frames=evidence.frames, covered=evidence.covered)
            if evidence.status == "out_of_memory":
                result = replace(result, status="out_of_memory")
    if outcome.limit is not None or outcome.exit_code != 0:
        return result
    if outputs_match(outcome.stdout, expected, tests):
        return replace(result, status="passed", message="")
    message = f"expected {expected[:400]!r}, got {outcome.stdout[:400]!r}"
    return replace(result, status="failed", message=printable(message))


def outputs_match(actual: str, expected: str, tests: StdioTests) -> bool:
    if tests.compare == "exact":
        return actual == expected
    if tests.compare == "lines":
        return _lines(actual) == _lines(expected)
    got, wanted = actual.split(), expected.split()
    if tests.compare == "tokens":
        return got == wanted
    return len(got) == len(wanted) and all(_close(*pair, tests.tolerance) for pair in zip(got, wanted, strict=True))


def _lines(text: str) -> list[str]:
    return [line.rstrip(" \t\r") for line in text.rstrip(" \t\r\n").split("\n")]


def _close(actual: str, expected: str, tolerance: float) -> bool:
    if actual == expected:
        return True
    try:
        return "_" not in actual and math.isclose(float(actual), float(expected), rel_tol=tolerance, abs_tol=tolerance)
    except ValueError:
        return False
