"""Cases of source that must run to their end."""

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.command import BuildError
from repairgym.sandbox.controls import control_for
from repairgym.sandbox.findings import CONTROL_PASSED
from repairgym.sandbox.languages import python, toolchain
from repairgym.sandbox.reports import require_checks, run_harness
from repairgym.tasks.task import AssertTests
from repairgym.tasks.verdict import TestResult


def run(candidate: Candidate, tests: AssertTests) -> list[TestResult]:
    """Python's cases run apart from the repair, unless even the reference cannot pass them in that way."""
    if candidate.task.language == "python" and (results := _run_apart(candidate, tests)) is not None:
        has_failed = any(result.status != "passed" for result in results)
        if not (has_failed and candidate.has_reference and candidate.from_baseline(_fails_apart)):
            return results
    return _run_with_control(candidate, tests)


def _run_apart(candidate: Candidate, tests: AssertTests) -> list[TestResult] | None:
    """None if the cases need the repair's process."""
    if (harness := python.asserts_apart(candidate, tests)) is None:
        return None
    finished = run_harness(candidate, harness, len(tests.cases))
    return None if "share" in finished.signals else [finished.result(str(n)) for n in range(len(tests.cases))]


def _fails_apart(reference: Candidate) -> bool:
    assert isinstance(reference.task.tests, AssertTests)
    try:
        results = _run_apart(reference, reference.task.tests)
    except BuildError:
        return False
    return results is None or any(result.status != "passed" for result in results)


def _run_with_control(candidate: Candidate, tests: AssertTests) -> list[TestResult]:
    language, control = candidate.task.language, str(len(tests.cases))
    cases = (*tests.cases, control_for(tests.cases[0], language))
    harness = toolchain(language).asserts(candidate, tests.model_copy(update={"cases": cases}))
    finished = run_harness(candidate, harness, len(cases), control)
    if control not in finished.results:
        require_checks(candidate, finished)
    elif finished.results.pop(control).status == "passed":
        candidate.note(CONTROL_PASSED)
    if language == "java":
        require_checks(candidate, finished)
    candidate.seen.tests_run.update(finished.results)
    return [finished.result(str(number)) for number in range(len(tests.cases))]
