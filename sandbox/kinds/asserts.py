"""Cases of source that must run to their end."""

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.languages import toolchain
from repairgym.sandbox.reports import run_harness
from repairgym.tasks.task import AssertTests
from repairgym.tasks.verdict import TestResult


def run(candidate: Candidate, tests: AssertTests) -> list[TestResult]:
    harness = toolchain(candidate.task.language).asserts(candidate, tests)
    finished = run_harness(candidate, harness, len(tests.cases))
    return [finished.result(str(number)) for number in range(len(tests.cases))]
