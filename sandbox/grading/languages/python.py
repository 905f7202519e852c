"""Python, in a fork of the warm runner."""

import ast
import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePosixPath

from repairgym.sandbox.containers.command import Command
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.languages.python_literals import LiteralCase, literal_case
from repairgym.sandbox.grading.languages.python_names import Names, names_of
from repairgym.sandbox.grading.reports import Harness
from repairgym.tasks import AssertTests, PatchError, Task, reference_of
from repairgym.tasks.analysis.syntax import line_offsets, statements_of

TOOLS = ()
_RUNTIME_MB = 16
_THREAD_WORDS = ("hread", "asyncio", "Pool")  # The first matches both "thread" and "Thread".


def program(candidate: Candidate) -> Command:
    return replace(_fork(candidate, {}), secret="")


def asserts(candidate: Candidate, tests: AssertTests) -> Harness:
    """The harness that runs the cases in the repair's own process."""
    names = _names(candidate.task, tests)
    return _harness(candidate, tests, {}, {"kept": names.kept, "modules": names.modules})


def asserts_apart(candidate: Candidate, tests: AssertTests) -> Harness | None:
    """The harness that runs the cases in a separate process from the repair, or None if they need to share one."""
    if (names := _names(candidate.task, tests)).prelude is None:
        return None
    secret = {"prelude": guard_comparisons(names.prelude), "defined": names.defined, "unbound": names.unbound}
    harness = _harness(candidate, tests, {"names": (*names.defined, *names.unbound)}, {**secret})
    return lambda done: replace(harness(done), runtime_mb=2 * _RUNTIME_MB, num_helpers=1)


def asserts_by_answers(candidate: Candidate, tests: AssertTests) -> tuple[Harness, list[LiteralCase]] | None:
    """The harness that only makes the cases' calls, or None unless every case compares calls with literals."""
    names = _names(candidate.task, tests)
    if names.prelude is None or tests.setup:
        return None
    cases = [found for case in tests.cases if (found := literal_case(case, names.defined))]
    if len(cases) < len(tests.cases):
        return None
    calls = [case.source for case in cases]
    command = _fork(candidate, {"module": _module_of(candidate.task.entry_path), "prelude": tests.prelude})

    def harness(done: list[str]) -> Command:
        return replace(command, secret=json.dumps({"calls": [e for e in enumerate(calls) if str(e[0]) not in done]}))

    return harness, cases


@lru_cache(maxsize=4096)
def _module_of(entry: str) -> str:
    return PurePosixPath(entry).stem.strip("_")


def _names(task: Task, tests: AssertTests) -> Names:
    entry, codes = task.entry_path, [task.files[task.entry_path]]
    if task.reference is not None:
        codes.append(task.reference.get(entry) or codes[0])
    elif (reference := reference_of(task)) is not None:
        with suppress(PatchError):
            codes.append(reference.apply(task.files).get(entry) or codes[0])
    own_modules = frozenset(part.removesuffix(".py") for path in task.files for part in path.split("/"))
    return names_of((tests.setup, *tests.cases), tests.prelude, tuple(codes), own_modules)


def _harness(candidate: Candidate, tests: AssertTests, job: dict[str, object], secret: dict[str, object]) -> Harness:
    """Builds a harness. The repair's process gets the `job`, and the process that runs the cases reads the `secret`."""
    module = _module_of(candidate.task.entry_path)
    command = _fork(candidate, {**job, "module": module, "prelude": tests.prelude})
    secret = {**secret, "module": module, "setup": guard_comparisons(tests.setup)}

    def harness(done: list[str]) -> Command:
        cases = [(str(n), guard_comparisons(case)) for n, case in enumerate(tests.cases) if str(n) not in done]
        return replace(command, secret=json.dumps({**secret, "cases": cases}))

    return harness


def _fork(candidate: Candidate, job: dict[str, object]) -> Command:
    entry = candidate.task.entry_path
    folder = entry[: entry.rfind("/") + 1]
    importable = [path.removeprefix(folder) for path, text in candidate.files.items() if text is not None]
    shadowed = [path.partition("/")[0].removesuffix(".py") for path in importable]
    # A refused allocation is a clean MemoryError. But threads reserve stacks that they hardly touch.
    has_threads = any(word in text for text in candidate.files.values() if text for word in _THREAD_WORDS)
    job = {**job, "entry": entry, "shadowed": shadowed}
    return Command(python=job, runtime_mb=_RUNTIME_MB, refuse_memory=not has_threads)


@lru_cache(maxsize=8192)
def guard_comparisons(source: str) -> str:
    """Turns `f(x) == 3` into `__honest__(f(x)) == 3`, which notices an object that equals everything."""
    if not (statements := statements_of(source)):
        return source
    data = source.encode()
    line_starts = line_offsets(data)
    insertions = []
    pending: list[ast.AST] = [*statements]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.In):
            for number, side in enumerate(each for each in (node.left, node.comparators[0]) if not _is_literal(each)):
                insertions.append((line_starts[side.lineno - 1] + side.col_offset, b"__honest__(("))
                end = line_starts[(side.end_lineno or 0) - 1] + (side.end_col_offset or 0)
                insertions.append((end, b"), False)" if number else b"))"))
        elif not isinstance(node, ast.JoinedStr):
            pending += ast.iter_child_nodes(node)
    for offset, text in sorted(insertions, reverse=True):
        data = data[:offset] + text + data[offset:]
    return data.decode()


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True
