"""Gives the pytest that an agent starts, by its `test` tool or in its shell, a warm process and kept bytecode."""

import json

from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.command import Command
from repairgym.sandbox.containers.container import guest_source
from repairgym.sandbox.environments.prepared import Prepared
from repairgym.sandbox.grading.pytest_guard import SITE, harness_files
from repairgym.sandbox.warm.pytest_runs import WARM_UP_LIMITS
from repairgym.sandbox.warm.warm_records import Findings, record_of
from repairgym.tasks import CommandTests, PytestTests, Task, reference_changes
from repairgym.tasks.analysis.library_set_up import changes_set_up

_SHELL_MODULES = ("session_client", "session_bytecode")
_WARM_MODULES = (*_SHELL_MODULES, "evidence", "confinement", "preloading", "rehearsal", "warm_pytest", "warm_session")
_OF_ONE_TASK = ("TEST_FILES", "TEST_NAMES")


def uses_pytest(task: Task) -> bool:
    """Whether it has a repository that pytest tests. A writable container has no runner to keep a process warm."""
    if task.repository is None or task.repository.writable:
        return False
    tests = task.tests
    return isinstance(tests, PytestTests) or (isinstance(tests, CommandTests) and "pytest" in " ".join(tests.argv))


def shell_files(may_fork: bool) -> dict[str, str]:
    """What the session needs in SITE, which must be on its PYTHONPATH.

    One that may not fork lacks the client, since its container may hold an earlier session's warm pytest.
    """
    modules = _SHELL_MODULES if may_fork else ("session_bytecode",)
    return {f"{SITE}/sitecustomize.py": guest_source("session_site.py"), **harness_files(modules)}


def warm_up_command(task: Task, config: SandboxConfig, prepared: Prepared) -> Command | None:
    """Starts a session's warm pytest. None if a trial has ruled out forks, or if its libraries could hide the bug."""
    tests = task.tests
    assert isinstance(tests, PytestTests | CommandTests)
    findings, activate = Findings(), ""
    if isinstance(tests, PytestTests):
        findings, activate = record_of(config, prepared.environment, tests, None).findings, tests.activate
    if not all(findings.is_forkable.values()):
        return None
    if findings.libraries:
        repaired = reference_changes(task, task.sources(prepared.tree))
        if changes_set_up(prepared.tree, {**task.files, **repaired}, task.files):
            return None
    shell = "bash" if activate else "sh"
    return Command(
        argv=(shell, "-c", f"{activate}\nexec python3 {SITE}/repairgym_warm_session.py"),
        files=harness_files(_WARM_MODULES),
        env={name: value for name, value in tests.env.items() if name not in _OF_ONE_TASK},
        secret=json.dumps({"preload": findings.libraries}),
        limits=WARM_UP_LIMITS,
        stays_warm=True,
    )
