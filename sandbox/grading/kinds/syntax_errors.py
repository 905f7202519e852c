"""Spares the runs of repairs that break the syntax of a file without which none of the task's tests can load.

A run shows that once for each task and file. It counts only if the tests' Python has the version of ours, and so
refuses the same text.
"""

import sys
import traceback
from collections.abc import Callable
from dataclasses import replace

from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.reports import printable
from repairgym.tasks import PytestTests, TestResult
from repairgym.tasks.analysis.code_changes import syntax_digest
from repairgym.tasks.analysis.syntax import parse_module, try_parse


def unless_unloadable(
    candidate: Candidate, tests: PytestTests, run: Callable[[], list[TestResult]]
) -> list[TestResult]:
    """The results of `run`, which is not called if they are known."""
    if not (candidate.task.repository and tests.listed and len(candidate.changed) == 1):
        return run()
    [path] = candidate.changed
    if (error := _syntax_error(candidate, path)) is None:
        return run()
    known, key = candidate.baseline_cache(), ("unloadable", path, tests.listed)
    if key not in known or not candidate.slot.config.cache_size:
        results = run()
        is_refused = not candidate.seen.tests_run and all(type(error).__name__ in each.message for each in results)
        # A project may have an import hook for a syntax of its own.
        if not is_refused or candidate.seen.python != sys.version_info[:2] or not _parses(candidate.baseline(), path):
            return results
        known[key] = True
    failure = TestResult("", "failed", message=printable("".join(traceback.format_exception_only(error)).rstrip()))
    return [replace(failure, name=name) for name in tests.listed]


def _syntax_error(candidate: Candidate, path: str) -> SyntaxError | None:
    text = candidate.read(path)
    if text is None or not path.endswith(".py") or syntax_digest(text) is not None:
        return None
    try:
        parse_module(text.encode(errors="surrogateescape"))
    except SyntaxError as error:
        error.filename = path
        return error
    except (ValueError, RecursionError, MemoryError):
        pass
    return None


def _parses(candidate: Candidate, path: str) -> bool:
    text = candidate.read(path)
    return text is not None and try_parse(text) is not None
