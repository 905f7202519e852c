"""Finds the tests of a commit that always pass, and the lines of source that each of them runs."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repairgym.common import InfrastructureError, InputError
from repairgym.jobs.console import say
from repairgym.jobs.datasets.mining import trials
from repairgym.jobs.datasets.mining.project import Project, is_source
from repairgym.jobs.datasets.mining.trials import TrialRunner
from repairgym.sandbox import measure_coverage
from repairgym.tasks import Grader, PytestTests, Repository, Snapshot, Submission, Task, TestResult, Verdict
from repairgym.tasks.making.whole_suite import WholeSuite

_MODULES_AT_ONCE = 16
_MAX_TRACED_SECONDS = 2
"""Slower tests are not used, because every sample would have to run them."""
_SLOW_SECONDS, _MAX_SLOW_SHARE = 0.2, 0.05
"""Nor are those that take this long untraced, up to this share of the tests."""


@dataclass(frozen=True)
class SuiteCoverage:
    """Which tests of a commit pass every time, and the lines of source that they run."""

    tests_of: dict[str, dict[int, list[str]]]
    """The names of the tests that run each line, by path and line number."""
    seconds: dict[str, float]
    """For each usable test, the longer of the time to start a run and twice that of the slowest test in its batch.

    Any test counts, because whichever runs first pays for the fixtures that they share.
    """


def measure_tests(project: Project, repository: Repository, grader: Grader, runner: TrialRunner) -> SuiteCoverage:
    files = Snapshot(project.git, repository.commit)
    paths = project.suite(files)
    if not paths:
        raise InputError(f"commit {repository.commit[:10]} of {project.git.path} has no test_*.py or *_test.py")
    parts = []
    for start in range(0, len(paths), _MODULES_AT_ONCE):
        modules = {path: files[path] for path in paths[start : start + _MODULES_AT_ONCE]}
        tests = PytestTests(files=modules, options=project.pytest_options)
        parts.append(Task(id=f"{paths[start]} and the next modules", repository=repository, tests=tests))
    reports = runner.run_each("measuring coverage", parts, lambda part: _measure(grader, part))
    tests_of: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        if isinstance(report, InfrastructureError):
            raise report
        for name, lines in report["lines"].items():
            for path in filter(files.__contains__, lines):
                for number in lines[path]:
                    tests_of[path][number].append(name)
    seconds = {name: seconds for report in reports for name, seconds in report["seconds"].items()}
    num_tests = sum(report["num_tests"] for report in reports)
    problem = next((f"; {report['problem']}" for report in reports if report["problem"]), "")
    usable = f"{len(seconds)} of {num_tests} tests of commit {repository.commit[:10]} are usable{problem}"
    if not tests_of:
        raise InputError(f"no passing test runs the repository's source: {usable}")
    say(usable)
    return SuiteCoverage(tests_of, seconds)


def _measure(grader: Grader, part: Task) -> dict[str, Any]:
    """Runs the modules three times, of which the last is traced, and keeps the tests that always pass."""
    assert isinstance(part.tests, PytestTests)
    first: dict[str, TestResult] = {}

    def judge(submission: Submission) -> Verdict:
        [verdict] = grader.grade([submission])
        first.update((test.name, test) for test in verdict.tests)
        return verdict

    lines: dict[str, dict[str, list[int]]] = {}
    seconds: dict[str, float] = {}
    for batch in WholeSuite(_with_modules(part, {}), part.tests.files, judge).measure():
        task = _with_modules(part, {path: part.tests.files[path] for path in batch.modules})
        second = _second_run(grader, task, batch.passing, first)
        slow = slowest({name: min(test.seconds, first[name].seconds) for name, test in second.items()})
        # By now a run starts as a mutant's will.
        traced, start_seconds = _run_again(grader, task, [name for name in second if name not in slow], is_traced=True)
        usable = [name for name in second if name in traced and traced[name].seconds < _MAX_TRACED_SECONDS]
        for name in usable:
            lines[name] = {path: sorted(numbers) for path, numbers in traced[name].lines.items() if is_source(path)}
        seconds |= dict.fromkeys(usable, max([start_seconds, *(2 * second[name].seconds for name in usable)]))
    return {"lines": lines, "seconds": seconds, "num_tests": len(first), "problem": trials.first_problem(first)}


def slowest(seconds: Mapping[str, float]) -> set[str]:
    """The few tests that would take most of the time of any task that listed them."""
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return {name for name in ranked[: int(_MAX_SLOW_SHARE * len(ranked))] if seconds[name] > _SLOW_SECONDS}


def _with_modules(task: Task, modules: Mapping[str, str]) -> Task:
    return task.model_copy(update={"tests": task.tests.model_copy(update={"files": modules})})


def _second_run(grader: Grader, task: Task, names: Sequence[str], first: trials.Results) -> dict[str, TestResult]:
    """Those of the tests that pass. Unless a test hits a limit, whole modules run, as the warm pytest's trial needs."""
    if not trials.hits_a_limit(first):
        results = trials.run_tests(grader, task)
        if not trials.hits_a_limit(results):
            return {name: results[name] for name in names if name in results and results[name].status == "passed"}
    return _run_again(grader, task, names)[0]


def _run_again(
    grader: Grader, task: Task, names: Sequence[str], *, is_traced: bool = False
) -> tuple[dict[str, TestResult], float]:
    """Those of the tests that pass, and how long the run took apart from its tests.

    A timeout ends a run, so the tests after it get another.
    """
    if not names:
        return {}, 0
    listed, began = trials.with_test_lists(task, names, ()), time.monotonic()
    results = measure_coverage(grader, listed).tests if is_traced else trials.run_tests(grader, listed)
    start_seconds = time.monotonic() - began - sum(test.seconds for test in results.values())
    passed = {name: results[name] for name in trials.passes(results)}
    if any(test.status == "timeout" for test in results.values()):
        unrun = [name for name, test in results.items() if test.status == "not_run"]
        passed |= _run_again(grader, task, unrun, is_traced=is_traced)[0]
    return passed, start_seconds
