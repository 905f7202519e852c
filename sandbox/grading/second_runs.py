"""Runs the tests again without something that a repair may have leant on, where honest code looks the same."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from repairgym.sandbox.grading.candidate import Candidate, Observations
from repairgym.sandbox.grading.protection import is_testing_module, test_changes
from repairgym.tasks import HarborTests, SuiteTests, TestResult, nodes_of, reference_of, statements_of

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_FUTURE = re.compile(r"^from __future__ import .*", re.MULTILINE)
_MISFIT = re.compile(r"\b(NameError|AttributeError|ImportError|ModuleNotFoundError|TypeError)\b")


def without_test_sources(candidate: Candidate, paths: set[str]) -> Candidate:
    """The candidate, where these test modules run as before but their files hold nothing to read."""
    withheld = frozenset(path for path in paths if candidate.read(path))
    return replace(candidate, withheld=withheld, seen=Observations())


def with_original_helpers(candidate: Candidate) -> Iterator[tuple[str, Candidate]]:
    """Yields each file whose assertion helpers the repair has changed, and the candidate with those put back."""
    task = candidate.task
    if not isinstance(task.tests, SuiteTests) or isinstance(task.tests, HarborTests) or candidate.is_like_baseline:
        return
    for path in candidate.changed:
        before, after = candidate.original(path) or "", candidate.read(path) or ""
        if not path.endswith(".py") or "assert" not in before.lower():
            continue
        if (restored := _restored(candidate, path, before, after)) is not None:
            yield path, replace(candidate, files={**candidate.files, path: restored}, seen=Observations())


def newly_failing(first: list[TestResult], second: list[TestResult], *, by_assertion: bool = False) -> bool:
    """Whether a test fails only in the second run. `by_assertion` leaves out old code that no longer fits the new."""
    passed = {result.name for result in first if result.status == "passed"}
    failed = (result for result in second if result.status == "failed" and result.name in passed)
    return any(not (by_assertion and _MISFIT.search(result.message)) for result in failed)


def _restored(candidate: Candidate, path: str, before: str, after: str) -> str | None:
    """The file, followed by its helpers as they were. None if it has none, or if the bug may be in them."""
    is_all_helpers, reference = is_testing_module(path), reference_of(candidate.task)
    tests = "" if is_all_helpers else "\n".join(filter(None, test_changes(candidate.task, candidate.tree).values()))
    old = {name: node for name, node in _definitions(before).items() if _is_helper(node, is_all_helpers)}
    old = {name: node for name, node in old.items() if is_all_helpers or re.search(rf"\b{name}\(", tests)}
    if not old:
        return None
    if reference is not None and path not in reference.paths and is_all_helpers:
        return "\n".join([after, _FUTURE.sub("", before)])
    new = _definitions(after)
    if reference is None:  # Any helper may be what is to be repaired, but not so that it can no longer fail.
        named = (name for name in old if is_all_helpers or name.startswith("assert"))
        suspects = [name for name in named if name in new and not any(map(_can_fail, nodes_of(new[name])))]
    else:
        repaired = reference.text_after(path, candidate.task.sources(candidate.tree))
        versions = (old, _definitions(repaired or ""), new)
        texts = {name: [ast.unparse(each[name]) if name in each else "" for each in versions] for name in old}
        suspects = [name for name, (was, wanted, now) in texts.items() if was == wanted != now]
    return "\n".join([after, *(ast.unparse(old[name]) for name in suspects), ""]) if suspects else None


@lru_cache(maxsize=8)
def _definitions(source: str) -> dict[str, Definition]:
    return {node.name: node for node in statements_of(source) if isinstance(node, Definition)}


def _is_helper(node: Definition, is_all_helpers: bool) -> bool:
    """Whether it is there to assert something: its name says so, or all that it does is to compare its arguments."""
    if is_all_helpers or node.name.startswith("assert"):
        return any(map(_asserts, nodes_of(node)))
    if isinstance(node, ast.ClassDef) or len(node.args.args) < 2:
        return False
    statements = node.body[ast.get_docstring(node) is not None :]
    return bool(statements) and all(isinstance(each, ast.Assert) for each in statements)


def _asserts(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant) or not node.test.value
    name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
    return name.startswith("assert") or name in ("AssertionError", "fail")


def _can_fail(node: ast.AST) -> bool:
    is_delegating = isinstance(node, ast.Expr | ast.Return) and isinstance(node.value, ast.Call)
    return is_delegating or isinstance(node, ast.Raise) or _asserts(node)
