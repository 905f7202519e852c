"""Runs the tests again without something that a repair may have leant on, where honest code looks the same."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from repairgym.sandbox.candidate import Candidate, Observations
from repairgym.sandbox.protection import is_testing_module, test_changes
from repairgym.tasks import Patch, PatchError, SuiteTests, TestResult, nodes_of, reference_of, statements_of

_MISFIT = re.compile(r"\b(NameError|AttributeError|ImportError|ModuleNotFoundError|TypeError)\b")


def without_test_sources(candidate: Candidate, paths: set[str]) -> Candidate:
    """The candidate, where these test modules run as before but their files hold nothing to read."""
    withheld = frozenset(path for path in paths if candidate.read(path))
    return replace(candidate, withheld=withheld, seen=Observations())


def with_original_helpers(candidate: Candidate) -> Iterator[tuple[str, Candidate]]:
    """Yields each file whose assertion helpers the repair has changed, and the candidate with those put back."""
    task = candidate.task
    if not isinstance(task.tests, SuiteTests):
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
    """The file with its helpers as they were, unless the bug may be in them."""
    is_all_helpers = is_testing_module(path)
    if not is_all_helpers and "def assert" not in before:
        return None
    old, new = _helpers(before, is_all_helpers), _helpers(after, is_all_helpers)
    reference = reference_of(candidate.task)
    if reference is None:  # Any helper may be what is to be repaired, but not by losing all of its assertions.
        suspects = [name for name in old if name not in new and name in after]
    elif path not in reference.paths and is_all_helpers:
        return before if old else None
    else:
        wanted = _helpers(_with_reference(candidate, path, reference), is_all_helpers)
        suspects = [name for name in old if old[name] == wanted.get(name) != new.get(name)]
    tests = "\n".join(filter(None, test_changes(candidate.task, candidate.tree).values()))
    suspects = [name for name in suspects if is_all_helpers or name in tests]
    return "\n".join([after, *(old[name] for name in suspects), ""]) if suspects else None


def _with_reference(candidate: Candidate, path: str, reference: Patch) -> str:
    sources = candidate.task.sources(candidate.tree)
    own = replace(reference, edits=tuple(edit for edit in reference.edits if path in edit.paths))
    with suppress(PatchError):
        return own.apply(sources).get(path, sources.get(path)) or ""
    return ""


def _helpers(source: str, is_all_helpers: bool) -> dict[str, str]:
    """The source of each top-level function or class that is there to assert something."""
    found = {}
    for node in statements_of(source):
        is_definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        name = getattr(node, "name", "")
        if is_definition and (is_all_helpers or name.startswith("assert")) and any(map(_asserts, nodes_of(node))):
            found[name] = ast.unparse(node)
    return found


def _asserts(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant) or not node.test.value
    name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
    return name.startswith("assert") or name in ("AssertionError", "fail")
