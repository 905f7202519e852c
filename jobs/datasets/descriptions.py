"""Writes tasks' descriptions from their failing tests, in place of commit messages, which often give the fix away."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from repairgym.common import InfrastructureError
from repairgym.envs.prompts.suspects import failing_test_sources
from repairgym.jobs.console import say, tracked
from repairgym.sandbox import LocalGrader, Sandbox
from repairgym.tasks import Patch, Submission, SuiteTests, Task, answer_of, fence

if TYPE_CHECKING:
    from repairgym.jobs.evaluation.cached_policy import CachedPolicy

_MAX_TESTS, _MAX_SOURCE, _MAX_MESSAGE = 3, 1500, 400
_ADDRESS = re.compile(r"0x[0-9A-Fa-f]{6,}|(?<=\.\.\.)x?[0-9a-f]{4,}(?=>)")
"""An object's address differs from run to run. pytest may have cut off its beginning."""
_ERROR_LINE = re.compile(r"(?m)^.*(?:Error|Exception|\berror): ")
_REQUEST = """Write the bug report that a user of this project could have filed. Say what goes wrong and what should \
happen, with every name and message that the tests depend on. Do not mention the tests, and do not say how to fix it."""


def describe_by_tests(tasks: Sequence[Task], sandbox: Sandbox) -> list[Task]:
    """A task keeps its description if none of its tests may be shown, or if they cannot be run."""
    started, described = [sandbox.inspect(_description, task) for task in tasks], []
    for task, wait in zip(tasks, tracked("running the tests", started, len(tasks)), strict=True):
        try:
            text = wait()
        except InfrastructureError as error:
            say(f"Task {task.id} keeps its description: {error}")
            text = ""
        described.append(task.model_copy(update={"description": text, "described_by": "tests"}) if text else task)
    return described


def describe_by_model(tasks: Sequence[Task], writer: "CachedPolicy") -> list[Task]:
    """Turns descriptions by tests into bug reports. The model sees neither the fix nor the commit's message."""
    given = [task for task in tasks if task.described_by == "tests"]
    replies = writer.ask([(f"{task.description}\n\n{_REQUEST}", 0) for task in given])
    reports = {task.id: answer_of(reply or "").strip() for task, reply in zip(given, replies, strict=True)}
    updates = {
        key: {"description": text, "described_by": f"model:{writer.model}"} for key, text in reports.items() if text
    }
    return [task.model_copy(update=updates.get(task.id)) for task in tasks]


def _description(sandbox: LocalGrader, task: Task) -> str:
    [verdict] = sandbox.grade([Submission(task, Patch())])
    failing = [test for test in verdict.or_raise(task).tests if test.status != "passed" and not test.was_skipped]
    messages = {test.name: test.message or verdict.message or test.status for test in failing}
    return description_of(task, sandbox.tree_of(task), messages)


def description_of(task: Task, tree: Mapping[str, str], messages: Mapping[str, str]) -> str:
    """Quotes the first few failing tests that may be shown, each with its message."""
    visible = [name for name in messages if name not in task.tests.held_back][:_MAX_TESTS]
    sources = failing_test_sources(task, tree, visible)
    parts = []
    for name in visible:
        source = sources.get(name) if isinstance(task.tests, SuiteTests) else str(task.tests.cases[int(name)])
        message = _excerpt(_ADDRESS.sub("0x...", messages[name]).strip())
        quoted = [fence(source[:_MAX_SOURCE], task.language)] if source else []
        parts.append("\n".join([f"The test {name} fails.", *quoted, fence(message, "")]))
    return "\n\n".join(parts)


def _excerpt(message: str) -> str:
    """A long message from its first error on, or else its end. A runner's output ends with a summary, not a cause."""
    latest = max(len(message) - _MAX_MESSAGE, 0)
    error = _ERROR_LINE.search(message)
    start = min(error.start(), latest) if error else latest
    return message[start : start + _MAX_MESSAGE]
