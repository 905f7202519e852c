"""Which tests of a commit pass every time, and the lines of source that each of them runs."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from repairgym.common.errors import InfrastructureError, InputError
from repairgym.jobs.datasets.mining.harvest import Workshop
from repairgym.jobs.datasets.mining.project import Project, is_source, is_test_module, is_text
from repairgym.jobs.datasets.mining.trials import first_problem, passes, run_tests
from repairgym.sandbox.coverage import measure_coverage
from repairgym.tasks.git import Snapshot
from repairgym.tasks.task import PytestTests, Repository, Task
from repairgym.tasks.verdict import Grader

_NUM_PLAIN_RUNS = 3
_MAX_TRACED_SECONDS = 2
"""A slower test would be paid for at every sample."""


@dataclass(frozen=True)
class Survey:
    tests_of: dict[str, dict[int, list[str]]]
    """By path and line."""
    module_seconds: dict[str, float]
    num_tests: int
    num_usable: int
    problem: str
    """Why one of the others is not usable."""


def survey_tests(project: Project, repository: Repository, grader: Grader, workshop: Workshop) -> Survey:
    files = Snapshot(project.git, repository.commit)
    modules = [
        Task(id=path, repository=repository, tests=PytestTests(files={path: text}, options=project.pytest_options))
        for path in files
        if is_test_module(path) and is_text(text := files[path])
    ]
    if not modules:
        raise InputError(f"commit {repository.commit[:10]} of {project.git.path} has no test_*.py or *_test.py")
    reports = workshop.answer("measuring coverage", modules, lambda module: _measure(grader, module)).values
    tests_of: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        if isinstance(report, InfrastructureError):
            raise report
        for name, lines in report["lines"].items():
            for path in filter(files.__contains__, lines):
                for number in lines[path]:
                    tests_of[path][number].append(name)
    return Survey(
        tests_of,
        {module.id: report["seconds"] for module, report in zip(modules, reports, strict=True)},
        sum(report["num_tests"] for report in reports),
        sum(len(report["lines"]) for report in reports),
        next((report["problem"] for report in reports if report["problem"]), ""),
    )


def _measure(grader: Grader, module: Task) -> dict[str, Any]:
    coverage = measure_coverage(grader, module)
    began = time.monotonic()
    runs = [run_tests(grader, module) for _ in range(_NUM_PLAIN_RUNS)]
    seconds = (time.monotonic() - began) / _NUM_PLAIN_RUNS
    steady = set(coverage.tests).intersection(*map(passes, runs))
    lines = {
        name: {path: sorted(numbers) for path, numbers in test.lines.items() if is_source(path)}
        for name, test in coverage.tests.items()
        if name in steady and test.status == "passed" and test.seconds < _MAX_TRACED_SECONDS
    }
    return {"lines": lines, "seconds": seconds, "num_tests": len(runs[0]), "problem": first_problem(runs[0])}
