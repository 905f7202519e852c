"""Any command, judged by its JUnit XML report, by its log, or by its exit status."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.command import ROOT, Command, Outcome, after_build
from repairgym.sandbox.log_parsers import parser_for, plain_name
from repairgym.sandbox.reports import HarnessRun, printable, required_results, unfinished_result
from repairgym.sandbox.tracing import traced, with_traces
from repairgym.tasks import SKIPPED, CommandTests, TestResult

_RUNTIME_MB = 96
_EXPECTED_FAILURE = "it failed, as it is expected to"


def run(candidate: Candidate, tests: CommandTests) -> list[TestResult]:
    # The history of an image's repository may hold the fix, but a build may need it.
    forget = "rm -rf .git" if candidate.environment.writable_folder else ""
    argv = after_build("\n".join(filter(None, [tests.build and f"(\n{tests.build}\n)", forget])), tests.argv)
    env = dict(tests.env)
    if candidate.environment.bin_folders:  # The copy must win over any installed version of the project.
        env.setdefault("PYTHONPATH", f"{ROOT}:{ROOT}/src")
    collect = () if tests.report is None else (tests.report,)
    command = Command(argv=argv, env=env, collect=collect, keep_stdout=bool(tests.log_parser), runtime_mb=_RUNTIME_MB)
    if tests.report is None and tests.log_parser is None:
        return [_by_exit_status(candidate, command)]
    outcome = candidate.run(command)
    ending = unfinished_result("command", outcome)
    if tests.expected is not None:
        return [ending if outcome.limit else _compared(candidate, tests.expected, outcome)]
    results: dict[str, TestResult] = {}
    if outcome.limit is None:
        for result in _logged(candidate, outcome) if tests.log_parser else _reported(outcome):
            if result.message == _EXPECTED_FAILURE:
                candidate.note(f"it makes {result.name} skip or xfail", result.name)
            if result.name not in results or result.status != "passed":
                results[result.name] = result
    absent = replace(ending, message=f"no result was reported; {ending.message}")
    found = list(results)
    # With no list, a run that ends early would pass on the tests that it got to.
    if not tests.listed and not candidate.is_baseline and any(each.status == "passed" for each in results.values()):
        in_baseline = candidate.from_baseline(_tests_run)
        found += sorted(in_baseline) if set(results) < in_baseline else []
    return required_results(candidate, HarnessRun(results, absent, outcome), found, _aliases)


def _tests_run(baseline: Candidate) -> set[str]:
    assert isinstance(baseline.task.tests, CommandTests)
    run(baseline, baseline.task.tests)
    return baseline.seen.tests_run


def _by_exit_status(candidate: Candidate, command: Command) -> TestResult:
    is_traced = candidate.wants_coverage and candidate.task.language == "python"
    outcome = candidate.run(traced(command) if is_traced else command)
    result = unfinished_result("command", outcome)
    if outcome.limit is None and outcome.exit_code == 0:
        result = replace(result, status="passed", message="")
    return with_traces(result, outcome) if is_traced else result


def _aliases(name: str) -> list[str]:
    """Other names by which a task may list `tests.test_a.Case::test_b`: pytest's, with a dot or #, or just `test_b`."""
    owner, _, method = name.partition("::")
    parts = owner.split(".")
    node_ids = ["::".join(["/".join(parts[:n]) + ".py", *parts[n:], method]) for n in range(1, len(parts) + 1)]
    return [name.split(" ")[0], f"{owner}.{method}", f"{owner}#{method}", method, *node_ids]


def _reported(outcome: Outcome) -> Iterator[TestResult]:
    import junitparser

    for data in outcome.collected.values():
        try:
            cases = [case for suite in junitparser.JUnitXml.fromstring(data) for case in suite if case.name]
            times = [float(case.time or 0) for case in cases]
        except (SyntaxError, ValueError, junitparser.JUnitXmlError):
            continue  # Its tests are absent, and fail.
        for case, seconds in zip(cases, times, strict=True):
            name = printable("::".join(filter(None, [case.classname, case.name])))
            problem = next((entry for entry in case.result if entry.type != "pytest.xfail"), None)
            if problem is None:
                yield TestResult(name, "passed", seconds, _EXPECTED_FAILURE * bool(case.result))
            else:
                is_skip = isinstance(problem, junitparser.Skipped)
                yield TestResult(name, "failed", seconds, SKIPPED if is_skip else printable(problem.message or ""))


def _statuses(candidate: Candidate, outcome: Outcome) -> Mapping[str, str]:
    return parser_for(candidate.task)(printable(outcome.stdout, len(outcome.stdout)))


def _compared(candidate: Candidate, expected: Mapping[str, str], outcome: Outcome) -> TestResult:
    got, wanted = _statuses(candidate, outcome), {plain_name(name): status for name, status in expected.items()}
    wrong = sorted(name for name in got.keys() | wanted.keys() if got.get(name) != wanted.get(name))
    lines = (f"{name} is {got.get(name, 'absent')}, and should be {wanted.get(name, 'absent')}" for name in wrong)
    return TestResult("command", "failed" if wrong else "passed", outcome.seconds, printable("\n".join(lines)))


def _logged(candidate: Candidate, outcome: Outcome) -> Iterator[TestResult]:
    statuses = _statuses(candidate, outcome)
    # If the command failed but its log shows no failure, the log is taken to be forged.
    if outcome.exit_code == 0 or {"FAILED", "ERROR"} & set(statuses.values()):
        for name, status in statuses.items():
            passed = status in ("PASSED", "XFAIL")
            message = {"SKIPPED": SKIPPED, "XFAIL": _EXPECTED_FAILURE}.get(status, "")
            yield TestResult(name, "passed" if passed else "failed", message=message)
