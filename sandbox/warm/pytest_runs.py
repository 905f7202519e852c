"""Starts our pytest harness, in a new process or as a fork of the warm pytest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from repairgym.sandbox.containers.command import ROOT, Command, after_build
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.pytest_guard import SITE, guard_files, guard_job, harness_files
from repairgym.sandbox.grading.reports import MAX_TESTS, HarnessRun, run_harness
from repairgym.tasks import Limits, PytestTests

_RUNTIME_MB = 96
WARM_UP_LIMITS = Limits(cpu_seconds=120, memory_mb=4096)


@dataclass(frozen=True)
class HeadStart:
    """The work that a run finds done."""

    is_forked: bool = False
    libraries: tuple[str, ...] = ()
    """The modules that the warm pytest has imported."""
    compiled: Mapping[str, bytes] = field(default_factory=dict)
    """Code for the project's files, by the names that guest/plugins/loading.py gives it."""


def run_pytest(candidate: Candidate, tests: PytestTests, job: Mapping[str, Any], start: HeadStart) -> HarnessRun:
    """Runs the tests. The `job` names at least their `paths` and the `control` test."""
    # The copy must win over any installed version of the project.
    whole = {"import_paths": [ROOT, f"{ROOT}/src"], "wanted": [], "max_tests": MAX_TESTS, "lists_imports": False}
    whole |= {"options": tests.options, "is_traced": candidate.wants_coverage, **guard_job(candidate)}
    whole |= {"has_attachment": bool(start.compiled), "may_fail": sorted(candidate.may_fail), "may_restart": True}
    whole |= {"fail_fast": candidate.fail_fast, "count_calls": candidate.call_log and candidate.call_log.order, **job}
    return run_harness(candidate, lambda done: pytest_command(candidate, tests, {**whole, "finished": done}, start))


def pytest_command(candidate: Candidate, tests: PytestTests, job: Mapping[str, Any], start: HeadStart) -> Command:
    return Command(
        argv=_argv(tests, tests.build if needs_build(candidate, tests) else ""),
        files=guard_files(candidate),
        env=tests.env,
        secret=json.dumps(job),
        attachment=start.compiled,
        runtime_mb=_RUNTIME_MB,
        forked_from=warm_up_command(candidate, tests, start.libraries) if start.is_forked else None,
    )


def warm_up_command(candidate: Candidate, tests: PytestTests, libraries: tuple[str, ...]) -> Command:
    """The command that starts the warm pytest. It runs on the repository as it was prepared, with no task's files."""
    return Command(
        argv=_argv(tests, ""),
        files=harness_files(),
        env=tests.env,
        secret=json.dumps({"preload": libraries, "options": tests.options}),
        pristine=candidate.task.repository is not None,
        limits=WARM_UP_LIMITS,
        stays_warm=True,
    )


def needs_build(candidate: Candidate, tests: PytestTests) -> bool:
    """Python needs no build. Anything else in a repository was built when it was prepared."""
    return bool(tests.build) and (candidate.task.repository is None or changes_more_than_python(candidate))


def changes_more_than_python(candidate: Candidate) -> bool:
    return not all(path.endswith(".py") for path in candidate.changed)


def _argv(tests: PytestTests, build: str) -> tuple[str, ...]:
    shell = ("bash", "-c", f'{tests.activate}\nexec "$@"', "bash") if tests.activate else ()
    return (*shell, *after_build(build, ("python3", f"{SITE}/repairgym_run_pytest.py")))
