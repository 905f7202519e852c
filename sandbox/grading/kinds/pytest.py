"""Runs pytest tests. Results come from a plugin, never from what is printed."""

import ast
import secrets
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath

from repairgym.common import InputError
from repairgym.sandbox.containers.container import ContainerError
from repairgym.sandbox.grading.candidate import CONTROL_PASSED, Candidate, Observations
from repairgym.sandbox.grading.kinds.syntax_errors import unless_unloadable
from repairgym.sandbox.grading.lost_tests import lost_cases
from repairgym.sandbox.grading.reports import MAX_TESTS, printable, require_checks, required_results
from repairgym.sandbox.guest.plugins.node_ids import aliases
from repairgym.sandbox.warm.head_starts import run_with_head_start
from repairgym.tasks import SKIPPED, PytestTests, TestResult, read_diff, statements_of


def run(candidate: Candidate, tests: PytestTests) -> list[TestResult]:
    return unless_unloadable(candidate, tests, partial(_run, candidate, tests))


def _run(candidate: Candidate, tests: PytestTests) -> list[TestResult]:
    control = f"test_{secrets.token_hex(4)}"
    paths, max_tests = _test_paths(tests), candidate.max_tests or MAX_TESTS
    job = {"paths": paths, "wanted": tests.listed, "max_tests": max_tests, "control": control}
    finished = run_with_head_start(candidate, tests, job)
    reports = finished.last.reports
    candidate.seen.python = next((tuple(report["python"]) for report in reports[:1] if "python" in report), ())
    if not reports and "No module named 'pytest'" in finished.last.stderr:
        raise ContainerError("the task's environment has no pytest")
    if "too_many" in finished.signals and (candidate.is_baseline or candidate.from_baseline(_has_too_many)):
        raise InputError(f"the task has more than {max_tests} tests, which is the most that are run")
    for name in [name for name in finished.results if name.endswith(f"::{control}")]:
        was_expected = any(finding.test == name for finding in candidate.seen.findings)  # Its module may be xfail.
        if finished.results.pop(name).status == "passed" and not was_expected:
            candidate.note(CONTROL_PASSED)
    require_checks(candidate, finished)
    skipped = tuple(f"{r['collection_skip']}{mark}" for r in reports if "collection_skip" in r for mark in ("::", "/"))
    for name in tests.listed:
        if name.startswith(skipped):
            finished.results.setdefault(name, TestResult(name, "failed", message=SKIPPED))
    found = [*finished.results, *(str(name) for report in reports for name in report.get("collected", ()))]
    broken = {str(r["collection_error"]): str(r.get("message")) for r in reports if "collection_error" in r}
    if broken:
        finished = replace(finished, absent=TestResult("", "failed", message=printable(next(iter(broken.values())))))
    for path in () if tests.listed else paths:
        is_silent = not any(name.startswith(f"{path}::") for name in found)
        if is_silent or path in broken:
            found += _written_tests(path, statements_of(candidate.read(path) or ""))
    if broken and not any(name not in finished.results for name in found):
        found += broken
    return [*required_results(candidate, finished, found, aliases), *lost_cases(candidate, _observe)]


def _observe(other: Candidate) -> Observations:
    assert isinstance(other.task.tests, PytestTests)
    run(other, other.task.tests)
    return other.seen


def _has_too_many(baseline: Candidate) -> bool:
    """Whether the baseline also has too many tests. If only the repair does, it fails, and the task is not blamed."""
    assert isinstance(baseline.task.tests, PytestTests)
    try:
        run(baseline, baseline.task.tests)
    except InputError:
        return True
    return False


def expected_tests(tests: PytestTests) -> list[str]:
    sources = {path: tests.files.get(path, "") for path in _test_paths(tests)}
    return [name for path, source in sources.items() for name in _written_tests(path, statements_of(source))]


def _test_paths(tests: PytestTests) -> list[str]:
    if tests.listed:
        return list(dict.fromkeys(name.partition("::")[0] for name in tests.listed if ".py::" in name))
    given = [path for path in [*tests.files, *sorted(read_diff(tests.patch or "").paths)] if path.endswith(".py")]
    usual = [path for path in given if any(fnmatchcase(PurePosixPath(path).name, p) for p in ("test*.py", "*_test.py"))]
    return usual or [path for path in given if PurePosixPath(path).name not in ("conftest.py", "__init__.py")]


def _written_tests(prefix: str, statements: list[ast.stmt]) -> Iterator[str]:
    """The tests that a file or class appears to hold, for when pytest cannot load it."""
    for node in statements:
        if isinstance(node, ast.ClassDef) and (node.name.startswith("Test") or node.bases):
            yield from _written_tests(f"{prefix}::{node.name}", node.body)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            count = 1
            for decorator in node.decorator_list:
                match decorator:
                    case ast.Call(ast.Attribute(_, "parametrize"), [_, ast.List(values) | ast.Tuple(values), *_]):
                        count *= len(values)
            yield from (f"{prefix}::{node.name}{f'[{number}]' if count > 1 else ''}" for number in range(count))
