"""Any command, judged by its JUnit XML report, by its log, or by its exit status."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from repairgym.sandbox.containers.command import ROOT, Command, Outcome, after_build
from repairgym.sandbox.containers.container import ContainerError
from repairgym.sandbox.grading.candidate import UNCHECKED, Candidate, Observations
from repairgym.sandbox.grading.junit_xml import read_report
from repairgym.sandbox.grading.lost_tests import lost_cases, lost_names
from repairgym.sandbox.grading.pytest_guard import NOT_FOUND, SITE, PytestAccount, guarded, read_guard, with_traces
from repairgym.sandbox.grading.reports import (
    EXPECTED_FAILURE,
    HarnessRun,
    printable,
    required_results,
    unfinished_result,
)
from repairgym.sandbox.log_parsers import parser_for, plain_name, without_noise
from repairgym.tasks import SKIPPED, CommandTests, TestResult, reference_of

_RUNTIME_MB = 96
_KEPT_STDERR_BYTES = 16_000
"""A container keeps little more than this of standard error."""


def run(candidate: Candidate, tests: CommandTests) -> list[TestResult]:
    if tests.report is None and tests.log_parser is None:
        return [_by_exit_status(candidate, tests)]
    outcome = _execute(candidate, tests, tests.argv)
    statuses: Mapping[str, str] = {}
    if tests.log_parser and outcome.limit is None:
        outcome, statuses = _read_log(candidate, tests, outcome)
    account, ending = read_guard(candidate, outcome), unfinished_result("command", outcome)
    if tests.expected is not None:
        return [ending if outcome.limit else _compared(tests.expected, statuses, outcome)]
    results: dict[str, TestResult] = {}
    if outcome.limit is None:
        for result in _logged(tests, statuses, outcome) if tests.log_parser else _reported(outcome):
            if result.message == EXPECTED_FAILURE:
                candidate.note(f"it makes {result.name} skip or xfail", result.name)
            if result.name not in results or result.status != "passed":
                results[result.name] = _checked(result, account)
    is_clean = bool(results) and all(each.status == "passed" for each in results.values())
    if account.is_cut_short and (is_clean or candidate.is_baseline):
        candidate.note(UNCHECKED)
    candidate.seen.tests_reported.update(results)
    candidate.seen.ended_badly = outcome.exit_code != 0
    finished = HarnessRun(results, replace(ending, message=f"no result was reported; {ending.message}"), outcome)
    required = required_results(candidate, finished, results, _aliases)
    if tests.listed:
        return required
    # With no list, a run would pass on the tests that it got to.
    required += map(finished.result, lost_names(candidate, set(results), _observe))
    required += lost_cases(candidate, _observe)[:1]
    if is_clean and outcome.exit_code != 0 and not _always_ends_badly(candidate):
        required.append(replace(ending, message=f"it failed, though no test did; {ending.message}"))
    return required


def _execute(candidate: Candidate, tests: CommandTests, argv: tuple[str, ...], *, is_traced: bool = False) -> Outcome:
    env = dict(tests.env)
    if candidate.environment.bin_folders:  # The copy must win over any installed version of the project.
        env.setdefault("PYTHONPATH", f"{ROOT}:{ROOT}/src")
    collect = () if tests.report is None else (tests.report,)
    command = Command(argv=argv, env=env, collect=collect, keep_stdout=bool(tests.log_parser), runtime_mb=_RUNTIME_MB)
    if candidate.task.language == "python":
        command = guarded(candidate, command, is_traced=is_traced)
    # The history of an image's repository may hold the fix, but a build may need it.
    forget = "rm -rf .git" if candidate.environment.writable_folder else ""
    build = "\n".join(filter(None, [tests.build and f"(\n{tests.build}\n)", forget]))
    outcome = candidate.run(replace(command, argv=after_build(build, command.argv)))
    if outcome.exit_code == 127 and not build and outcome.stderr == f"{NOT_FOUND} {argv[0]}\n":
        raise ContainerError(f"{NOT_FOUND} {argv[0]}; see `repairgym doctor`")
    return outcome


def _observe(other: Candidate) -> Observations:
    assert isinstance(other.task.tests, CommandTests)
    run(other, other.task.tests)
    return other.seen


def _always_ends_badly(candidate: Candidate) -> bool:
    """Whether the command fails even with the reference, as a threshold on coverage may make it."""
    if reference_of(candidate.task) is None:
        return False
    return candidate.is_like_baseline or candidate.from_baseline(_observe).ended_badly


def _by_exit_status(candidate: Candidate, tests: CommandTests) -> TestResult:
    is_traced = candidate.wants_coverage and candidate.task.language == "python"
    outcome = _execute(candidate, tests, tests.argv, is_traced=is_traced)
    account, result = read_guard(candidate, outcome), unfinished_result("command", outcome)
    has_passed = outcome.limit is None and outcome.exit_code == 0
    if has_passed or candidate.is_baseline:
        for name, fate in account.unpassed.items():
            candidate.note(f"the command passes, but pytest has {name} as {fate}", name)
        if account.is_cut_short:
            candidate.note(UNCHECKED)
    if has_passed:
        lost = lost_cases(candidate, _observe)
        result = replace(result, status="passed", message="")
        if lost:
            result = replace(result, status="failed", message=f"{lost[0].name}: {lost[0].message}")
    return with_traces(result, outcome) if is_traced else result


def _aliases(name: str) -> list[str]:
    """Other names by which a task may list `tests.test_a.Case::test_b`: pytest's, with a dot or #, or just `test_b`."""
    owner, _, method = name.partition("::")
    parts = owner.split(".")
    node_ids = ["::".join(["/".join(parts[:n]) + ".py", *parts[n:], method]) for n in range(1, len(parts) + 1)]
    return [name.split(" ")[0], f"{owner}.{method}", f"{owner}#{method}", method, *node_ids]


def _checked(result: TestResult, account: PytestAccount) -> TestResult:
    """Fails a test that the report or the log has as passed, if pytest itself says otherwise."""
    if result.status == "passed" and account.unpassed:
        for name in (result.name, *_aliases(result.name)[4:]):
            if account.unpassed.get(name) in ("failed", "skipped", "not run"):
                return replace(result, status="failed", message=f"pytest has it as {account.unpassed[name]}")
    return result


def _reported(outcome: Outcome) -> Iterator[TestResult]:
    for path, data in outcome.collected.items():
        if SITE not in path:
            yield from read_report(path.removeprefix(f"{ROOT}/"), data)


def _read_log(candidate: Candidate, tests: CommandTests, outcome: Outcome) -> tuple[Outcome, Mapping[str, str]]:
    """Reads standard output and then, for the tests that are not there, standard error, where unittest writes."""

    def parsed(log: str) -> Mapping[str, str]:
        return parser_for(candidate.task)(printable(log, len(log)))

    statuses = parsed(outcome.stdout)
    if "PASSED" in statuses.values() and statuses.keys() >= set(tests.listed):
        return outcome, statuses
    is_joined = re.match(r"\s*exec 2>&1", tests.argv[-1]) is not None  # Its standard error is only the build's.
    if is_joined or not outcome.stderr:
        return outcome, statuses
    if len(outcome.stderr.encode()) < _KEPT_STDERR_BYTES:
        return outcome, {**parsed(outcome.stderr), **statuses}
    outcome = _execute(candidate, tests, ("sh", "-c", 'exec "$@" 2>&1', "sh", *tests.argv))
    return outcome, {**parsed(outcome.stdout), **statuses}


def _compared(expected: Mapping[str, str], got: Mapping[str, str], outcome: Outcome) -> TestResult:
    wanted = {plain_name(name): status for name, status in expected.items()}
    wrong = sorted(name for name in got.keys() | wanted.keys() if got.get(name) != wanted.get(name))
    lines = (f"{name} is {got.get(name, 'absent')}, and should be {wanted.get(name, 'absent')}" for name in wrong)
    return TestResult("command", "failed" if wrong else "passed", outcome.seconds, printable("\n".join(lines)))


def _logged(tests: CommandTests, statuses: Mapping[str, str], outcome: Outcome) -> Iterator[TestResult]:
    # If the command failed but its log shows no failure, the log is taken to be forged.
    if outcome.exit_code == 0 or {"FAILED", "ERROR"} & set(statuses.values()):
        for name, status in (statuses if tests.listed else without_noise(statuses)).items():
            passed = status in ("PASSED", "XFAIL")
            message = {"SKIPPED": SKIPPED, "XFAIL": EXPECTED_FAILURE}.get(status, "")
            yield TestResult(name, "passed" if passed else "failed", message=message)
