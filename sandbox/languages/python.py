"""Python, in a fork of the warm runner."""

import ast
import re
from functools import lru_cache
from pathlib import PurePosixPath

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.command import Command
from repairgym.sandbox.reports import Harness
from repairgym.tasks.task import AssertTests

TOOLS = ()
_RUNTIME_MB = 16


def program(candidate: Candidate) -> Command:
    return _fork(candidate, {})


def asserts(candidate: Candidate, tests: AssertTests) -> Harness:
    module = PurePosixPath(candidate.task.entry_path).stem.strip("_")
    job = {"module": module, "prelude": tests.prelude, "setup": guard_comparisons(tests.setup)}

    def harness(done: list[str]) -> Command:
        cases = [(str(n), guard_comparisons(case)) for n, case in enumerate(tests.cases) if str(n) not in done]
        return _fork(candidate, {**job, "cases": cases})

    return harness


def _fork(candidate: Candidate, job: dict[str, object]) -> Command:
    entry = PurePosixPath(candidate.task.entry_path)
    paths = [PurePosixPath(path) for path, text in candidate.files.items() if text is not None]
    importable = [path.relative_to(entry.parent) if path.is_relative_to(entry.parent) else path for path in paths]
    shadowed = [path.parts[0].removesuffix(".py") for path in importable]
    # A refused allocation is a clean MemoryError. But threads reserve stacks that they hardly touch.
    has_threads = any(
        word in (text or "") for text in candidate.files.values() for word in ("hread", "asyncio", "Pool")
    )
    job = {**job, "entry": str(entry), "shadowed": shadowed}
    return Command(python=job, runtime_mb=_RUNTIME_MB, refuse_memory=not has_threads)


@lru_cache(maxsize=8192)
def guard_comparisons(source: str) -> str:
    """Turns `f(x) == 3` into `__honest__(f(x)) == 3`, which refuses an object that equals everything."""
    if "==" not in source:
        return source
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return source
    data = source.encode()
    line_starts = [0, *(match.end() for match in re.finditer(rb"\r\n|\r|\n", data))]
    insertions = []
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
            sides = [side for side in (node.left, node.comparators[0]) if not _is_literal(side)]
            if len(sides) == 1:
                side = sides[0]
                insertions.append((line_starts[side.lineno - 1] + side.col_offset, b"__honest__(("))
                insertions.append((line_starts[(side.end_lineno or 0) - 1] + (side.end_col_offset or 0), b"))"))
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
