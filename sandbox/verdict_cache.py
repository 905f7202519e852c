"""Keeps verdicts, so that a repair that has been run, or that is being run, does not run again."""

import contextlib
import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePosixPath

from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.selection.call_record import LOOKS_AT_CODE
from repairgym.tasks import PatchError, PytestTests, Submission, Verdict, mode_of
from repairgym.tasks.analysis.code_changes import syntax_digest
from repairgym.tasks.making.whole_suite import module_of

_NOT_GRADED = ("id", "program", "description", "context", "hint", "feedback", "date", "weight", "suspects")
_READS_SOURCE = re.compile(
    r"getsource|findsource|getcomments|linecache|traceback|tokenize|inspect\.(stack|trace|getframe)|subprocess"
    r"""|os\.system|\w\.__file__|\.py["']|\b(flake8|pycodestyle|pylint|mypy|ruff|black)\b"""
)


class VerdictCache:
    """The verdicts that were last asked for, finished or not. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._futures: OrderedDict[bytes, Future[Verdict]] = OrderedDict()

    def find(self, key: bytes, start: Callable[[], Future[Verdict]]) -> Future[Verdict]:
        """The verdict under this key, or else the one that `start` begins."""
        with self._lock:
            future = self._futures.pop(key, None)
            if future is None or (future.done() and not _is_reusable(future)):
                future = start()
            self._futures[key] = future
            if len(self._futures) > self._size:
                self._futures.popitem(last=False)
        return future

    def share(self, submission: Submission, candidate: Candidate, run: Callable[[], Verdict]) -> Verdict:
        """The verdict of a repair that gave the same code, or else that of `run`.

        Where only a reward is wanted, code that differs in comments and layout is the same. A verdict that is shared
        in that way has no tracebacks, since their line numbers would be another repair's.
        """
        by_syntax = submission.detail != "tests" and not candidate.wants_coverage and _ignores_layout(candidate)
        paths = {*candidate.changed, *(path for path, text in candidate.files.items() if mode_of(text))}
        code = {path: _identity(path, candidate.files[path], by_syntax) for path in sorted(paths)}
        own: Future[Verdict] = Future()
        found = self.find(_key(submission, code), lambda: own)
        if found is own:
            try:
                own.set_result(run())
            except BaseException as error:
                own.set_exception(error)
            return own.result()
        verdict = found.result()
        if not by_syntax:
            return verdict
        if verdict.void_reason is not None:  # The words of a comment can be evidence.
            return run()
        return replace(verdict, tests=tuple(replace(test, frames=()) for test in verdict.tests))


def content_key(submission: Submission) -> bytes:
    """The cache key of a verdict. Outside a repository, different patches that give the same code share one."""
    task, change = submission.task, repr(submission.patch)
    if task.repository is None:
        with contextlib.suppress(PatchError):
            change = repr({**task.files, **submission.patch.apply(task.files)})
    return _key(submission, [change, submission.patch.notes])


def _key(submission: Submission, change: object) -> bytes:
    task = submission.task
    content = vars(task) | dict.fromkeys(_NOT_GRADED)
    options = vars(submission) | {"task": None, "patch": None}
    return hashlib.sha256(ascii([content, change, options]).encode()).digest()


def _identity(path: str, text: str | None, by_syntax: bool) -> object:
    digest = syntax_digest(text) if by_syntax and text is not None and path.endswith(".py") else None
    return (text if digest is None else [digest]), mode_of(text)


def _ignores_layout(candidate: Candidate) -> bool:
    """Whether neither the tests that will run nor the changed files show any sign of reading source or line numbers."""
    tests = candidate.task.tests
    if not isinstance(tests, PytestTests) or not all(".py::" in name for name in tests.listed or [""]):
        return False
    modules = set(map(module_of, tests.listed))
    folders = {folder for path in modules for folder in PurePosixPath(path).parents}
    helpers = {str(folder / name) for folder in folders for name in ("conftest.py", "__init__.py")}
    texts = map(candidate.read, {*modules, *helpers, *candidate.changed})
    return not any(map(_reads_source, filter(None, texts)))


@lru_cache(maxsize=256)
def _reads_source(text: str) -> bool:
    return bool(_READS_SOURCE.search(text) or LOOKS_AT_CODE.search(text))


def _is_reusable(future: Future[Verdict]) -> bool:
    """Whether a finished run may be served from the cache. A timeout may not: a busy machine can cause one."""
    if future.exception() is not None or future.result().status == "executor_error":
        return False
    return all(test.status != "timeout" for test in future.result().tests)
