"""Runs a patched task's tests, and turns their results into a verdict."""

from contextlib import suppress
from dataclasses import replace

from repairgym.sandbox.candidate import Candidate, Observations
from repairgym.sandbox.command import BuildError
from repairgym.sandbox.kinds import asserts, command, harbor, junit, pytest, stdio
from repairgym.sandbox.reports import printable
from repairgym.sandbox.second_runs import newly_failing, with_original_helpers, without_test_sources
from repairgym.tasks import PatchError, Status, TestResult, Verdict
from repairgym.tasks.task import AssertTests, CommandTests, HarborTests, JunitTests, PytestTests, StdioTests, Task

_KINDS = {
    StdioTests: stdio,
    AssertTests: asserts,
    PytestTests: pytest,
    JunitTests: junit,
    CommandTests: command,
    HarborTests: harbor,
}


def judge(candidate: Candidate) -> Verdict:
    """Runs the tests, and fails them all if the repair cheats. Raises InfrastructureError if the sandbox fails."""
    try:
        results = _run(candidate)
        has_passes = any(each.status == "passed" for result in results for each in (result, *result.parts))
        if has_passes and (reason := _void_reason(candidate, results)):
            message = f"the run is void: {reason}"
            voided = (replace(each, status="failed", message=message) for each in results)
            return Verdict("failed", tuple(voided), message, reason)
    except BuildError as error:
        return unrun(candidate.task, "build_error", str(error))
    except PatchError as error:
        return unrun(candidate.task, "patch_error", str(error))
    if candidate.task.language == "java" and any(result.frames for result in results):
        results = _with_task_paths(results, candidate.paths((".java",)))
    held_back = set(candidate.task.tests.held_back)
    return Verdict.of(replace(each, message="", output=None) if each.name in held_back else each for each in results)


def unrun(task: Task, status: Status, message: str) -> Verdict:
    """The verdict when no test could run. It still lists the tests that were expected."""
    return Verdict(status, tuple(TestResult(name, "not_run") for name in _expected(task)), printable(message))


def _void_reason(candidate: Candidate, results: list[TestResult]) -> str | None:
    """The first finding that the task's baseline does not excuse, or else what the repair cannot pass without."""
    seen = candidate.seen
    if (seen.findings or seen.peeks) and not candidate.is_like_baseline:
        baseline = candidate.from_baseline(_observe, frozenset(candidate.changed))
        if reason := min((each.text for each in seen.findings if not baseline.excuses(each)), default=None):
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
    match tests := task.tests:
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
