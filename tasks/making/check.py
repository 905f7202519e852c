"""Checks that tasks are sound: the bug fails, the reference passes, and no shortcut passes."""

import ast
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal
from xml.sax.saxutils import quoteattr

from repairgym.tasks.analysis.syntax import statements_of
from repairgym.tasks.making.gutting import gutted
from repairgym.tasks.making.whole_suite import listed_only
from repairgym.tasks.patches.diffs import reference_changes, reference_of
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import CommandTests, StdioTests, Task
from repairgym.tasks.verdict import Grader, Submission, Verdict

NUM_RUNS = 2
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
class Check:
    """What checking one task found. It is `unchecked` if the sandbox failed."""

    task: Task
    finding: Literal["sound", "flaky", "broken", "weak", "unchecked"]
    reason: str = ""
    flags: tuple[tuple[str, str], ...] = ()
    """What makes it unfair, each with its reason. Such a task still runs as it should."""


def check_tasks(tasks: Sequence[Task], grader: Grader) -> Iterator[Check]:
    """Runs each bug, and its reference if it has one, twice. The grader must not cache, or flaky tests go unseen."""
    trials = [[Patch(), *filter(None, [reference_of(task)])] for task in tasks]
    pairs = zip(tasks, trials, strict=True)
    verdicts = grader.grade(Submission(task, patch) for task, own in pairs for patch in own for _ in range(NUM_RUNS))
    for task, own in zip(tasks, trials, strict=True):
        runs = list(islice(verdicts, NUM_RUNS * len(own)))
        yield _judge(task, runs[:NUM_RUNS], runs[NUM_RUNS:])


def _judge(task: Task, buggy: list[Verdict], reference: list[Verdict]) -> Check:
    if failures := [verdict for verdict in buggy + reference if verdict.status == "executor_error"]:
        return Check(task, "unchecked", failures[0].message)
    for subject, runs in (("the bug", buggy), ("the reference", reference)):
        passes = [{test.name for test in verdict.tests if test.status == "passed"} for verdict in runs]
        if passes and (unsteady := set.union(*passes) - set.intersection(*passes)):
            return Check(task, "flaky", f"with {subject}, test {min(unsteady)} passes only sometimes")
    if buggy[0].status == "passed":
        return Check(task, "broken", "the bug passes every test")
    if reference and reference[0].status != "passed":
        verdict = reference[0]
        detail = verdict.message or next(f"test {t.name}: {t.message}" for t in verdict.tests if t.status != "passed")
        return Check(task, "broken", f"the reference gets {verdict.status}: {detail}")
    return Check(task, "sound")


def is_judged_by_exit_status(task: Task) -> bool:
    return isinstance(task.tests, CommandTests) and task.tests.report is None and task.tests.log_parser is None


def find_weak(tasks: Sequence[Task], grader: Grader, tree_of: Callable[[Task], Mapping[str, str]]) -> Iterator[Check]:
    """Grades shortcuts, which are wrong repairs that know nothing of a task. A task that one passes is `weak`."""
    tried = [dict(_shortcuts(task, task.sources(tree_of(task)))) for task in tasks]
    pairs = list(zip(tasks, tried, strict=True))
    verdicts = grader.grade(
        Submission(listed_only(task), patch, detail="status") for task, own in pairs for patch in own.values()
    )
    for task, shortcuts in pairs:
        runs = {reason: next(verdicts) for reason in shortcuts}
        if task.needs_whole_suite:  # That is slow, and matters only to a shortcut that has passed so far.
            passed = [reason for reason, verdict in runs.items() if verdict.status == "passed"]
            guarded = grader.grade(Submission(task, shortcuts[each], detail="status") for each in passed)
            runs.update(zip(passed, guarded, strict=True))
        if failure := next((verdict for verdict in runs.values() if verdict.status == "executor_error"), None):
            yield Check(task, "unchecked", failure.message)
        elif is_judged_by_exit_status(task):
            yield Check(task, "weak", BY_EXIT_STATUS)
        else:
            reasons = [reason for reason, verdict in runs.items() if verdict.status == "passed"]
            yield Check(task, "weak", reasons[0]) if reasons else Check(task, "sound")


def _shortcuts(task: Task, sources: Mapping[str, str]) -> Iterator[tuple[str, Patch]]:
    """Yields what to report if a shortcut passes, and its patch. It edits the reference's files, or those shown."""
    paths = (reference_of(task) or Patch()).paths or task.shown
    texts = {path: sources[path] for path in sorted(paths) if path in sources}

    def shortcut(description: str, advice: str, rewrite: Callable[[str, str], str]) -> Iterator[tuple[str, Patch]]:
        if changes := {path: new for path, text in texts.items() if (new := rewrite(path, text)) != text}:
            yield f"a repair that {description} passes; {advice}", Patch.from_files(changes)

    def exiting(path: str, text: str) -> str:
        code = _EXITS.get(path[path.rfind(".") :].replace("cpp", "c"))
        return f"{text}\n{code}" if code else text

    if isinstance(task.tests, StdioTests):
        if len({tuple(case.output.split()) for case in task.tests.cases}) == 1 and task.language == "python":
            answer = f"print({task.tests.cases[0].output!r}, end='')\n"
            yield from shortcut("always prints the same", _MORE_TESTS, lambda *_: answer)
        return
    yield from shortcut("exits at once", "list the tests that must pass in `fail_to_pass`", exiting)
    for description, (result, advice) in _RESULTS.items():
        yield from shortcut(description, advice, partial(_returning, result))
    repaired = {path: text for path, text in reference_changes(task, sources).items() if text is not None}
    for description, files in gutted(sources, repaired, task.description):
        yield f"a repair that {description} passes; {_MORE_TESTS}", Patch.from_files(files)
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
    body = statements_of(text) if path.endswith(".py") else []
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    return text + "".join(f"\ndef {name}(*given, **named):\n    return {result}\n" for name in names)
