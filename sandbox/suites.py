"""Runs the rest of a repository's tests on repairs, and remembers which of them pass with each reference."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from repairgym.sandbox.protection import test_changes
from repairgym.sandbox.suite_modules import suite_modules
from repairgym.sandbox.tree import ChangedTree
from repairgym.tasks import Patch, PatchError, Submission, SuiteTests, Task, Verdict, reference_of
from repairgym.tasks.patch import mode_of
from repairgym.tasks.whole_suite import Batch, WholeSuite

_MAX_REMEMBERED = 256
_Differences = dict[str, tuple[str | None, int | None]]
"""The text and the mode of each path."""


@dataclass
class _Measurement:
    """What passes with one reference. The lock lets one thread measure it while the others wait."""

    batches: list[Batch] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Suites:
    """The whole suites of one grader's tasks. Threads may share it."""

    def __init__(self, judge: Callable[[Submission], Verdict]) -> None:
        self._judge, self._lock = judge, threading.Lock()
        self._measurement: Callable[[bytes], _Measurement] = lru_cache(_MAX_REMEMBERED)(lambda key: _Measurement())

    def check(self, task: Task, patch: Patch, verdict: Verdict, tree: Mapping[str, str]) -> Verdict:
        """Completes the verdict on the listed tests. Raises InfrastructureError."""
        reference = reference_of(task) or Patch()
        repaired = _differences(task, reference, tree)
        if _differences(task, patch, tree) in (repaired, _differences(task, Patch(), tree)) and repaired is not None:
            return verdict
        files = ChangedTree(task.sources(tree), test_changes(task, tree))
        assert isinstance(task.tests, SuiteTests)
        modules = suite_modules(task.tests, files)
        suite = WholeSuite(task, {path: modules[path] for path in modules if path not in reference.paths}, self._judge)
        with self._lock:
            measurement = self._measurement(_key(task, repaired))
        with measurement.lock:
            if measurement.batches is None:
                measurement.batches = suite.measure()
        return suite.check(patch, verdict, measurement.batches)


def _differences(task: Task, patch: Patch, tree: Mapping[str, str]) -> _Differences | None:
    """How the patched code differs from the repository. None if the patch applies only without its edits to tests."""
    try:
        files = {**task.files, **patch.apply(task.sources(tree))}
    except PatchError:
        return None
    return {
        path: (text, mode_of(text)) for path, text in sorted(files.items()) if text != tree.get(path) or mode_of(text)
    }


def _key(task: Task, repaired: _Differences | None) -> bytes:
    """All the bugs that are injected in one commit have the same repaired code, and so share a key."""
    tests = vars(task.tests) | dict.fromkeys(["fail_to_pass", "pass_to_pass", "held_back", "whole_suite"])
    return hashlib.sha256(ascii([task.image, vars(task.repository), task.limits, tests, repaired]).encode()).digest()
