"""Cases of source that must run to their end."""

from dataclasses import replace

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.languages import toolchain
from repairgym.sandbox.reports import run_harness
from repairgym.tasks.task import AssertTests
from repairgym.tasks.verdict import TestResult


def run(candidate: Candidate, tests: AssertTests) -> list[TestResult]:
    harness = toolchain(candidate.task.language).asserts(candidate, tests)
    results, absent = run_harness(candidate, harness, len(tests.cases))
    by_name = {result.name: result for result in results}
    names = map(str, range(len(tests.cases)))
    return [by_name.get(name) or replace(absent, name=name) for name in names]
