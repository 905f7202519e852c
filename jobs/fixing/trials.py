"""Runs the user's test command on their project, with or without a repair."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from repairgym.common.errors import InfrastructureError
from repairgym.jobs.fixing.project import Project, Texts
from repairgym.sandbox.command import ROOT
from repairgym.sandbox.coverage import Coverage, CoveredTest, measure_coverage
from repairgym.tasks.patch import Patch
from repairgym.tasks.task import CommandTests, Limits, Task
from repairgym.tasks.verdict import Submission, TestResult

MAX_SECONDS = 7000
TIMED_OUT = "it exited with status 124"
_WHOLE = "command"
_MAX_QUOTED = 1200
# Where the sandbox has these only as modules, the usual commands still work. An interrupt, unlike the sandbox's own
# limit, leaves a traceback and coverage of code that loops.
_SCRIPT = f"""
mkdir /tmp/bin && export PATH="$PATH:/tmp/bin" PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{ROOT}:{ROOT}/src"
printf '#!/bin/sh\\nexec python3 "$@"' >/tmp/bin/python
printf '#!/bin/sh\\nexec python3 -m pytest "$@"' >/tmp/bin/pytest
chmod +x /tmp/bin/*
"""


@dataclass(frozen=True)
class Trial:
    changed: Texts
    coverage: Coverage

    @property
    def failing(self) -> dict[str, CoveredTest]:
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
        """For a model or a person to read."""
        named = [f"{name}: {test.message}".strip(": ") for name, test in self.failing.items() if name != _WHOLE]
        return "\n".join(line[: _MAX_QUOTED // 3] for line in named[:3]) or self.output[-_MAX_QUOTED:]

    @property
    def summary(self) -> str:
        if not self.failing:
            return "some tests are not run, or not as they were written"
        if _WHOLE in self.failing:
            return "the command fails"
        return f"{len(self.failing)} of {len(self.coverage.tests)} tests fail"

    def mends(self, before: "Trial") -> bool:
        """A repair that makes pytest skip a test or leave early, or that takes another shortcut, has not passed."""
        has_run_all = self.num_passed >= len(before.coverage.tests.keys() - {_WHOLE})
        return self.coverage.verdict.status == "passed" and has_run_all and not self._takes_a_shortcut(before)

    def _takes_a_shortcut(self, before: "Trial") -> bool:
        """What the tests showed before the repair is allowed. If none of them ran then, there is no telling."""
        now, earlier = ({text for test in t.coverage.verdict.tests for text in test.findings} for t in (self, before))
        return bool(now - earlier) and bool(before.coverage.tests.keys() - {_WHOLE})

    def improves(self, before: "Trial") -> bool:
        is_loading_now = _WHOLE in before.failing and _WHOLE not in self.failing
        fails_fewer = is_loading_now or self.failing.keys() < before.failing.keys()
        return self.num_passed > before.num_passed and fails_fewer and not self._takes_a_shortcut(before)


@dataclass(frozen=True)
class Tester:
    project: Project
    seconds: float

    def run(self, changed: Texts) -> TestResult:
        """The command as the user would run it."""
        [verdict] = self.project.grader.grade([Submission(self.task, Patch.from_files(self.project.files(changed)))])
        if verdict.status in ("executor_error", "patch_error"):
            raise InfrastructureError(verdict.message)
        return verdict.tests[0]

    def trace(self, changed: Texts) -> Trial:
        patch = Patch.from_files(self.project.files(changed))
        return Trial(changed, measure_coverage(self.project.grader, self.task, patch))

    @property
    def task(self) -> Task:
        project, seconds = self.project, min(self.seconds, MAX_SECONDS)
        mounted = map(Path, filter(None, [project.repository.venv, *project.repository.mounts]))
        links = [["ln", "-sfn", str(path), path.name] for path in mounted if path.parent == project.root]
        command = ["exec", "timeout", "-s", "INT", "-k", "5", f"{seconds:g}", "sh", "-c", project.command]
        return Task(
            id="project",
            repository=project.repository,
            tests=CommandTests(command=_SCRIPT + "\n".join(map(shlex.join, [*links, command]))),
            limits=Limits(
                cpu_seconds=7200, wall_seconds=seconds + 15, memory_mb=4096, output_mb=64, disk_mb=1024, processes=1024
            ),
        )
