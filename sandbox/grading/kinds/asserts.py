"""Runs `asserts` tests: snippets of source that pass if they run to their end."""

from contextlib import suppress

from repairgym.sandbox.containers.command import BuildError
from repairgym.sandbox.grading.candidate import CONTROL_PASSED, Candidate
from repairgym.sandbox.grading.controls import control_for
from repairgym.sandbox.grading.languages import python, toolchain
from repairgym.sandbox.grading.languages.python_literals import NotLiteral
from repairgym.sandbox.grading.reports import printable, require_checks, run_harness
from repairgym.tasks import AssertTests, Frame, TestResult, reference_of


def run(candidate: Candidate, tests: AssertTests) -> list[TestResult]:
    """Runs the cases. Python's run outside the repair's process, unless even the reference cannot pass that way."""
    if candidate.task.language != "python":
        return _run_with_control(candidate, tests)
    with suppress(NotLiteral):
        return _run_for_answers(candidate, tests)
    if (results := _run_apart(candidate, tests)) is not None:
        has_failed = any(result.status != "passed" for result in results)
        if not (has_failed and reference_of(candidate.task) is not None and candidate.from_baseline(_fails_apart)):
            return results
    return _run_with_control(candidate, tests)


def _run_for_answers(candidate: Candidate, tests: AssertTests) -> list[TestResult]:
    """Makes the cases' calls in the sandbox and compares the results on the host, or raises NotLiteral.

    It is not used for coverage, which would then include the calls after a failed assertion.
    """
    if candidate.wants_coverage or (plan := python.asserts_by_answers(candidate, tests)) is None:
        raise NotLiteral
    harness, cases = plan
    finished, results = run_harness(candidate, harness, len(cases)), []
    for number, case in enumerate(cases):
        result, answers = finished.result(str(number)), finished.answers.get(str(number), [])
        if failure := case.first_failure(answers):
            frames = (Frame("<case>", failure[0], "<module>"),)
            result = TestResult(result.name, "failed", result.seconds, printable(failure[1]), frames)
        elif result.status == "passed" and len(answers) != len(case.assertions):
            result = TestResult(result.name, "failed", result.seconds, "it did not answer each call once")
        results.append(result)
    return results


def _run_apart(candidate: Candidate, tests: AssertTests) -> list[TestResult] | None:
    """Runs the cases in a separate process from the repair. Returns None if they need to share one."""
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
    finished = run_harness(candidate, harness, len(cases), control=True)
    if control not in finished.results:
        require_checks(candidate, finished)
    elif finished.results.pop(control).status == "passed":
        candidate.note(CONTROL_PASSED)
    if language == "java":
        require_checks(candidate, finished)
    candidate.seen.tests_run.update(finished.results)
    return [finished.result(str(number)) for number in range(len(tests.cases))]
