"""Runs the user's test command on their project, with or without a repair."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from repairgym.common import InfrastructureError
from repairgym.jobs.fixing.project import Project, Texts
from repairgym.sandbox import Coverage, measure_coverage
from repairgym.sandbox.containers.command import ROOT
from repairgym.tasks import CommandTests, Limits, Patch, Submission, Task, TestResult
from repairgym.tasks.verdict import without_addresses

MAX_SECONDS = 7000
TIMED_OUT = "it exited with status 124"
_WHOLE = "command"
_MAX_QUOTED = 1200
_MIN_TESTS_SPARED, _MAX_NAMES_LENGTH = 32, 50_000
# Provides `python` and `pytest` commands, in case the sandbox has only `python3` and the pytest module.
_SCRIPT = f"""
mkdir -p /tmp/bin && export PATH="$PATH:/tmp/bin" PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{ROOT}:{ROOT}/src"
printf '#!/bin/sh\\nexec python3 "$@"' >/tmp/bin/python
printf '#!/bin/sh\\nexec python3 -m pytest "$@"' >/tmp/bin/pytest
chmod +x /tmp/bin/*
"""


@dataclass(frozen=True)
class Trial:
    """A change to the project, and the traced run of the tests with it."""

    changed: Texts
    coverage: Coverage
    is_whole: bool = True
    """If not, only the tests that failed before the change have run, and they failed in the same way."""

    @property
    def failing(self) -> dict[str, TestResult]:
        return {name: test for name, test in self.coverage.tests.items() if test.status != "passed"}

    @property
    def num_passed(self) -> int:
        return len(self.coverage.tests) - len(self.failing)

    @property
    def output(self) -> str:
        """The end of what the command printed."""
        return "\n".join(test.message for test in self.coverage.verdict.tests)

    @property
    def failure(self) -> str:
        """A short account of the failures, for a model or a person to read."""
        named = [f"{name}: {test.message}".strip(": ") for name, test in self.failing.items() if name != _WHOLE]
        return "\n".join(line[: _MAX_QUOTED // 3] for line in named[:3]) or self.output[-_MAX_QUOTED:]

    @property
    def summary(self) -> str:
        if not self.is_whole:
            return "the failing tests fail as before"
        if not self.failing:
            return "some tests are not run, or not as they were written"
        if _WHOLE in self.failing:
            return "the command fails"
        return f"{len(self.failing)} of {len(self.coverage.tests)} tests fail"

    @property
    def messages(self) -> dict[str, str]:
        return {name: without_addresses(test.message) for name, test in self.failing.items()}

    def fixes(self, before: "Trial") -> bool:
        """Whether all tests ran and passed. A repair that makes pytest skip one or exit early does not count."""
        has_run_all = self.num_passed >= len(before.coverage.tests.keys() - {_WHOLE})
        return self.coverage.verdict.status == "passed" and has_run_all and not self._cheats(before)

    def _cheats(self, before: "Trial") -> bool:
        """Whether the sandbox saw a shortcut that was not there before. If no test ran before, it cannot tell."""
        is_new = self.coverage.verdict.void_reason not in (None, before.coverage.verdict.void_reason)
        return is_new and bool(before.coverage.tests.keys() - {_WHOLE})

    def improves(self, before: "Trial") -> bool:
        is_loading_now = _WHOLE in before.failing and _WHOLE not in self.failing
        fails_fewer = is_loading_now or self.failing.keys() < before.failing.keys()
        return self.num_passed > before.num_passed and fails_fewer and not self._cheats(before)


@dataclass(frozen=True)
class CommandRunner:
    """Runs the project's test command in the sandbox, with a time limit."""

    project: Project
    seconds: float

    def run(self, changed: Texts) -> TestResult:
        return self.run_patch(Patch.from_files(self.project.files(changed)))

    def run_patch(self, patch: Patch) -> TestResult:
        """Runs the command as the user would, without tracing."""
        [verdict] = self.project.grader.grade([Submission(self.task, patch)])
        if verdict.status in ("executor_error", "patch_error"):
            raise InfrastructureError(verdict.message)
        return verdict.tests[0]

    def trace(self, changed: Texts) -> Trial:
        patch = Patch.from_files(self.project.files(changed))
        return Trial(changed, measure_coverage(self.project.grader, self.task, patch))

    def trace_after(self, changed: Texts, before: Trial) -> Trial:
        """Runs the tests that failed before, and all the tests unless the change has made no difference to those."""
        names = json.dumps(list(before.failing))
        if _WHOLE in before.failing or before.num_passed < _MIN_TESTS_SPARED or len(names) > _MAX_NAMES_LENGTH:
            return self.trace(changed)
        tests = self.task.tests.model_copy(update={"env": {"REPAIRGYM_ONLY_TESTS": names}})
        patch = Patch.from_files(self.project.files(changed))
        coverage = measure_coverage(self.project.grader, self.task.model_copy(update={"tests": tests}), patch)
        if coverage.tests.keys() >= before.coverage.tests.keys():  # The command keeps its environment from pytest.
            return Trial(changed, coverage)
        trial = Trial(changed, coverage, is_whole=False)
        return trial if trial.messages == before.messages else self.trace(changed)

    @property
    def preamble(self) -> str:
        """Shell commands that provide Python, and link the project's dependencies into its copy."""
        return _SCRIPT + "".join(f"{shlex.join(['ln', '-sfn', str(path), path.name])}\n" for path in self.linked)

    @property
    def linked(self) -> list[Path]:
        repository = self.project.repository
        mounted = map(Path, filter(None, [repository.venv, *repository.mounts]))
        return [path for path in mounted if path.parent == self.project.root]

    @property
    def task(self) -> Task:
        project, seconds = self.project, min(self.seconds, MAX_SECONDS)
        # An interrupt, unlike the sandbox's own limit, leaves a traceback and the coverage of code that loops.
        command = ["exec", "timeout", "-s", "INT", "-k", "5", f"{seconds:g}", "sh", "-c", project.command]
        tests = CommandTests(command=self.preamble + shlex.join(command))
        limits = Limits(
            cpu_seconds=7200, wall_seconds=seconds + 15, memory_mb=4096, output_mb=64, disk_mb=1024, processes=1024
        )
        return Task(id="project", repository=project.repository, tests=tests, limits=limits)
