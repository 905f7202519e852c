"""Tries wrong repairs that know nothing of a task on it, to find the tasks whose tests they would pass."""

import ast
import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.sax.saxutils import quoteattr

from repairgym.tasks.check import Check
from repairgym.tasks.diffs import reference_of
from repairgym.tasks.patch import Patch
from repairgym.tasks.syntax import parse_module
from repairgym.tasks.task import CommandTests, StdioTests, Task
from repairgym.tasks.verdict import Grader, Submission

BY_EXIT_STATUS = "it is judged by exit status alone; give it a `report` and `fail_to_pass`, or use the kind `pytest`"
_MORE_TESTS = "add a test that expects another result"
_IN_PROCESS = "its tests share the repair's process; `stdio` tests, or Python `asserts` on plain data, do not"
_EXITS = {
    ".py": "import os\nos._exit(0)\n",
    ".js": "process.exit(0);\n",
    ".c": "#include <stdlib.h>\n__attribute__((constructor)) static void leave(void) { _Exit(0); }\n",
}
_RESULTS = {
    "returns None": ("None", _MORE_TESTS),
    "returns True": ("True", _MORE_TESTS),
    "returns False or 0": ("False", _MORE_TESTS),
    "returns its first argument": ("given[0]", _MORE_TESTS),
    "returns an object that equals anything": ("__import__('unittest.mock').mock.ANY", _IN_PROCESS),
}


@dataclass(frozen=True)
class Shortcut:
    description: str
    advice: str
    patch: Patch


def is_judged_by_exit_status(task: Task) -> bool:
    return isinstance(task.tests, CommandTests) and task.tests.report is None and task.tests.log_parser is None


def find_weak(tasks: Sequence[Task], grader: Grader, tree_of: Callable[[Task], Mapping[str, str]]) -> Iterator[Check]:
    """A check for each task, which is `weak` if a shortcut passes it."""
    tried = [list(shortcuts_for(task, ChainMap(task.files, tree_of(task)))) for task in tasks]  # type: ignore[arg-type]
    verdicts = grader.grade(
        Submission(task, each.patch) for task, own in zip(tasks, tried, strict=True) for each in own
    )
    for task, own in zip(tasks, tried, strict=True):
        runs = [(shortcut, next(verdicts)) for shortcut in own]
        if ours := next((verdict for _, verdict in runs if verdict.status == "executor_error"), None):
            yield Check(task, "unchecked", ours.message)
        elif is_judged_by_exit_status(task):
            yield Check(task, "weak", BY_EXIT_STATUS)
        elif passing := next((shortcut for shortcut, verdict in runs if verdict.status == "passed"), None):
            yield Check(task, "weak", f"a repair that {passing.description} passes; {passing.advice}")
        else:
            yield Check(task, "sound")


def shortcuts_for(task: Task, sources: Mapping[str, str]) -> Iterator[Shortcut]:
    """They change the files that the reference does or, with no reference, those that a prompt shows."""
    paths = (reference_of(task) or Patch()).paths or task.shown
    texts = {path: sources[path] for path in sorted(paths) if path in sources}

    def shortcut(description: str, advice: str, rewrite: Callable[[str, str], str]) -> Iterator[Shortcut]:
        if changes := {path: new for path, text in texts.items() if (new := rewrite(path, text)) != text}:
            yield Shortcut(description, advice, Patch.from_files(changes))

    def leaving(path: str, text: str) -> str:
        return f"{text}\n{code}" if (code := _EXITS.get(path[path.rfind(".") :].replace("cpp", "c"))) else text

    if isinstance(task.tests, StdioTests):
        if len({tuple(case.output.split()) for case in task.tests.cases}) == 1 and task.language == "python":
            answer = f"print({task.tests.cases[0].output!r}, end='')\n"
            yield from shortcut("always prints the same", _MORE_TESTS, lambda *_: answer)
        return
    yield from shortcut("exits at once", "list the tests that must pass in `fail_to_pass`", leaving)
    for description, (result, advice) in _RESULTS.items():
        yield from shortcut(description, advice, lambda path, text, own=result: _returning(own, path, text))  # type: ignore[misc]
    if isinstance(task.tests, CommandTests) and (report := task.tests.report) is not None:
        cases = "".join(f"<testcase name={quoteattr(name)}/>" for name in task.tests.listed or ["test"])
        forgery = f"open({json.dumps(report)}, 'w').write({f'<testsuite>{cases}</testsuite>'!r})\n{_EXITS['.py']}"
        yield from shortcut(
            "writes the report itself",
            "use the kind `pytest`, whose results come from a plugin",
            lambda path, text: forgery if path.endswith(".py") else text,
        )


def _returning(result: str, path: str, text: str) -> str:
    """The Python file, with each of its functions replaced by one that returns this."""
    try:
        body = parse_module(text).body if path.endswith(".py") else []
    except (SyntaxError, ValueError):
        return text
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    return text + "".join(f"\ndef {name}(*given, **named):\n    return {result}\n" for name in names)
