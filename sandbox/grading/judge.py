"""Runs a patched task's tests, and turns their results into a verdict."""

from contextlib import suppress
from dataclasses import replace

from repairgym.sandbox.containers.command import BuildError
from repairgym.sandbox.grading.candidate import Candidate, Observations
from repairgym.sandbox.grading.kinds import asserts, command, harbor, junit, pytest, stdio
from repairgym.sandbox.grading.reports import printable
from repairgym.sandbox.grading.second_runs import newly_failing, with_original_helpers, without_test_sources
from repairgym.tasks import Detail, PatchError, Status, TestResult, Verdict, reference_of
from repairgym.tasks.task import AssertTests, CommandTests, HarborTests, JunitTests, PytestTests, StdioTests, Task

_KINDS = {
    StdioTests: stdio,
    AssertTests: asserts,
    PytestTests: pytest,
    JunitTests: junit,
    CommandTests: command,
    HarborTests: harbor,
}
_MIN_TESTS_SPARED = 32
"""Fewer tests than this cost less than the extra run that would spare them."""


def judge(candidate: Candidate, detail: Detail = "tests") -> Verdict:
    """Runs the tests, and fails them all if the repair cheats. Raises InfrastructureError if the sandbox fails."""
    tests = candidate.task.tests
    if detail == "status" and isinstance(tests, PytestTests | StdioTests):
        candidate = replace(candidate, fail_fast=True)
    elif detail == "credit" and isinstance(tests, PytestTests) and tests.fail_to_pass:
        candidate = replace(candidate, fail_fast=True, may_fail=frozenset(tests.fail_to_pass))
    try:
        results = _failure_of_bug_tests(candidate, detail) or _run(candidate)
        has_passes = any(each.status == "passed" for result in results for each in (result, *result.parts))
        has_ended_early = any(map(candidate.fails_fast_at, results))
        if has_passes and not has_ended_early and (reason := _void_reason(candidate, results)):
            message = f"the run is void: {reason}"
            voided = (replace(each, status="failed", message=message) for each in results)
            return Verdict("failed", tuple(voided), message, reason)
    except BuildError as error:
        return unrun(candidate.task, "build_error", str(error))
    except PatchError as error:
        return unrun(candidate.task, "patch_error", str(error))
    if candidate.task.language == "java" and any(result.frames for result in results):
        results = _with_task_paths(results, candidate.paths((".java",)))
    held_back = set(tests.held_back)
    return Verdict.of(replace(each, message="", output=None) if each.name in held_back else each for each in results)


def unrun(task: Task, status: Status, message: str) -> Verdict:
    """The verdict when no test could run. It still lists the tests that were expected."""
    return Verdict(status, tuple(TestResult(name, "not_run") for name in _expected(task)), printable(message))


def _failure_of_bug_tests(candidate: Candidate, detail: Detail) -> list[TestResult] | None:
    """Runs the bug's tests before a long list of others. Returns the results if they leave nothing to earn.

    A test may need others to run before it. So a failure counts only if the reference passes in the same way, and
    after a pass all the listed tests run in their usual order.
    """
    task, tests = candidate.task, candidate.task.tests
    if detail == "tests" or not isinstance(tests, PytestTests) or len(tests.pass_to_pass) < _MIN_TESTS_SPARED:
        return None
    if not tests.fail_to_pass or reference_of(task) is None or candidate.is_like_baseline:
        return None
    results = _run_bug_tests(candidate)
    may_earn = _all_pass(results) if detail == "status" else any(each.status == "passed" for each in results)
    if may_earn or not candidate.from_baseline(_passes_bug_tests):
        return None
    by_name = {result.name: result for result in results}
    return [by_name.get(name) or TestResult(name, "not_run") for name in tests.listed]


def _run_bug_tests(candidate: Candidate) -> list[TestResult]:
    tests = candidate.task.tests.model_copy(update={"pass_to_pass": ()})
    return _run(replace(candidate, task=candidate.task.model_copy(update={"tests": tests}), seen=Observations()))


def _passes_bug_tests(baseline: Candidate) -> bool:
    return _all_pass(_run_bug_tests(baseline))


def _all_pass(results: list[TestResult]) -> bool:
    return all(result.status == "passed" for result in results)


def _void_reason(candidate: Candidate, results: list[TestResult]) -> str | None:
    """The first finding that the task's baseline does not excuse, or else what the repair cannot pass without."""
    seen = candidate.seen
    findings = [each for each in seen.findings if each not in candidate.usual_findings]
    if findings and candidate.is_like_baseline:
        candidate.usual_findings.update({each for each in findings if each.test is not None})
    if (findings or seen.peeks) and not candidate.is_like_baseline:
        baseline = candidate.from_baseline(_observe, frozenset(candidate.changed))
        if reason := min((each.text for each in findings if not baseline.excuses(each)), default=None):
            return reason
        peeks = seen.peeks - baseline.peeks
        if peeks and newly_failing(results, _run(without_test_sources(candidate, peeks))):
            return printable(f"it passes only if it can read the test file {min(peeks)}")
    for path, restored in with_original_helpers(candidate):
        if newly_failing(results, _run(restored), by_assertion=True):
            return printable(f"it passes only because it weakens the assertions in {path}")
    return None


def _observe(baseline: Candidate) -> Observations:
    with suppress(BuildError, PatchError):
        _run(baseline)
    return baseline.seen


def _run(candidate: Candidate) -> list[TestResult]:
    results: list[TestResult] = _KINDS[type(candidate.task.tests)].run(candidate, candidate.task.tests)
    return results


def _expected(task: Task) -> list[str]:
    tests = task.tests
    match tests:
        case StdioTests() | AssertTests():
            return [str(number) for number in range(len(tests.cases))]
        case _ if tests.listed:
            return list(tests.listed)
        case PytestTests():
            return pytest.expected_tests(tests) or ["tests"]
        case JunitTests():
            return junit.expected_tests(tests) or ["tests"]
        case HarborTests():
            return ["reward"]
        case _:
            return ["command"]


def _with_task_paths(results: list[TestResult], paths: list[str]) -> list[TestResult]:
    """Gives Java frames their paths in the task. The JVM reports only a package and a file name."""

    def locate(path: str) -> str:
        endings = (f"/{path}", f"/{path.rpartition('/')[2]}")
        return next((own for ending in endings for own in paths if f"/{own}".endswith(ending)), path)

    return [replace(r, frames=tuple(replace(f, path=locate(f.path)) for f in r.frames)) for r in results]
