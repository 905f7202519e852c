"""Runs the tests that an agent may see: those in its working copy, and a task's cases that are not held back."""

import shlex

from repairgym.sandbox import CommandResult, Session
from repairgym.sandbox.containers.command import after_build
from repairgym.sandbox.sessions.held_back import later_half
from repairgym.tasks import AssertTests, CommandTests, JunitTests, PytestTests, StdioTests, Task, Verdict

_MAX_QUOTED = 600
_PASS = "The tests pass."
_NONE = "This task has no visible tests."


class FailedTests(str):
    """The output of a test run that did not pass."""


def run_visible_tests(session: Session) -> str:
    task, tests = session.task, session.task.tests
    if isinstance(tests, PytestTests):
        files = dict.fromkeys(path for name in tests.listed if (path := name.partition("::")[0]) in session.sources)
        held_back = {name.partition("::")[0] for name in tests.held_back}
        options = ["-q", "--tb=short", "--maxfail=3", "--no-header", "-p", "no:cacheprovider", *tests.options]
        paths = [f"./{path}" for path in files if path not in held_back]
        result = session.run(shlex.join(after_build(tests.build, ("python3", "-m", "pytest", *options, *paths))))
        return _NONE if result.exit_code == 5 else _described(result)
    if isinstance(tests, CommandTests) and not (task.repository and task.repository.hidden):
        return _described(session.run(shlex.join(after_build(tests.build, tests.argv))))
    if isinstance(tests, StdioTests | AssertTests) and not tests.held_back:
        return _run_with_some_held_back(session)
    if (visible := _without_hidden_tests(task)) is None:
        return _NONE
    verdict = session.grade(visible)
    return _PASS if verdict.status == "passed" else FailedTests(describe_failure(visible, verdict))


def _run_with_some_held_back(session: Session) -> str:
    """For a task that holds back no case itself. The rest may all pass with the bug, so a failure is still told."""
    task, cases = session.task, session.unrepaired.tests
    failing = [test.name for test in cases if test.status != "passed"]
    held_back = (*later_half(failing), *later_half([test.name for test in cases if test.status == "passed"]))
    guarded = task.model_copy(update={"tests": task.tests.model_copy(update={"held_back": held_back})})
    for each in filter(None, [_without_hidden_tests(guarded), guarded]):
        if (verdict := session.grade(each)).status != "passed":
            return FailedTests(describe_failure(each, verdict))
    return _PASS


def describe_failure(task: Task, verdict: Verdict) -> str:
    """Quotes the first failing test that is not held back."""
    failing = [(n, test) for n, test in enumerate(verdict.tests) if test.status not in ("passed", "not_run")]
    failed = next(((n, test) for n, test in failing if test.name not in task.tests.held_back), None)
    if failing and failed is None:
        return "A test that is held back fails."
    if failed is None:
        return f"The code gets {verdict.status.replace('_', ' ')}. {verdict.message[:_MAX_QUOTED]}".strip()
    number, test = failed
    case = test.name
    if isinstance(task.tests, StdioTests):
        case = f"the input {task.tests.cases[number].input!r}"
    elif isinstance(task.tests, AssertTests):
        case = task.tests.cases[number]
    outcome = test.message[:_MAX_QUOTED] or test.status.replace("_", " ")
    return f"This test fails:\n{case[:_MAX_QUOTED]}\n{outcome}"


def _described(result: CommandResult) -> str:
    return result.describe() if result.exit_code == 0 else FailedTests(result.describe())


def _without_hidden_tests(task: Task) -> Task | None:
    """The task with only its visible tests, or None if it has none. JUnit tests that the task brings are hidden."""
    tests, held_back = task.tests, set(task.tests.held_back)
    visible: dict[str, object]
    if isinstance(tests, StdioTests | AssertTests):
        visible = {"cases": tuple(case for number, case in enumerate(tests.cases) if str(number) not in held_back)}
    elif isinstance(tests, JunitTests) and not (tests.files or tests.patch or held_back):
        return task
    else:
        return None
    own = tests.model_copy(update={**visible, "held_back": ()})
    return task.model_copy(update={"tests": own}) if visible["cases"] else None
