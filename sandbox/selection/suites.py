"""Runs the rest of a repository's tests on repairs, and remembers which of them pass with each reference."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Protocol

from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.environments.prepared import Prepared
from repairgym.sandbox.environments.tree import ChangedTree
from repairgym.sandbox.grading.candidate import CallLog, Finding
from repairgym.sandbox.grading.protection import test_changes
from repairgym.sandbox.selection.call_record import CallRecord, CountedRun, read_record
from repairgym.sandbox.selection.measurement import Measurement
from repairgym.sandbox.selection.suite_modules import suite_modules
from repairgym.sandbox.warm.kept_files import KeptFile
from repairgym.tasks import Patch, PatchError, PytestTests, Submission, SuiteTests, Task, Verdict, reference_of
from repairgym.tasks.analysis.code_changes import changed_functions
from repairgym.tasks.analysis.importers import Importers
from repairgym.tasks.analysis.side_effects import stays_in_file
from repairgym.tasks.languages import is_test_path
from repairgym.tasks.making.whole_suite import Batch, WholeSuite
from repairgym.tasks.patches.patch import mode_of

_MAX_REMEMBERED = 256
_RUNS_BEFORE_RECORDING = 3
"""A record costs about as much as this many runs of the suite, so a reference that only one task has waits as long."""
_Differences = dict[str, tuple[str | None, int | None]]
"""The text and the mode of each path."""
_Versions = dict[str, tuple[str, str]]
"""The text of each path with the reference, and with a repair."""


class _Judge(Protocol):
    """Runs a submission's listed tests."""

    def __call__(
        self, submission: Submission, call_log: CallLog | None = None, *, usual_findings: set[Finding]
    ) -> Verdict: ...


class Suites:
    """The whole suites of one grader's tasks. Threads may share it."""

    def __init__(self, judge: _Judge, config: SandboxConfig) -> None:
        self._judge, self._config, self._lock = judge, config, threading.Lock()
        self._measurement: Callable[[bytes, int], Measurement]
        self._measurement = lru_cache(_MAX_REMEMBERED)(lambda key, num_runs: Measurement(num_runs))

    def check(self, submission: Submission, verdict: Verdict, prepared: Prepared) -> Verdict:
        """Completes the verdict on the listed tests. Raises InfrastructureError."""
        task, reference, tree = submission.task, reference_of(submission.task) or Patch(), prepared.tree
        repaired, own = _differences(task, reference, tree), _differences(task, submission.patch, tree)
        if repaired is not None and own in (repaired, _differences(task, Patch(), tree)):
            return verdict
        key = _key(task, repaired)
        with self._lock:
            known = self._measurement(key, _RUNS_BEFORE_RECORDING if repaired else 0)
        with known.lock:
            if known.batches is None:
                assert isinstance(task.tests, SuiteTests)
                modules = suite_modules(task.tests, ChangedTree(task.sources(tree), test_changes(task, tree)))
                known.modules = {path: modules[path] for path in modules if path not in reference.paths}
                known.file = KeptFile(self._config, prepared.environment, "suite", [key, known.modules])
                known.load()
            if known.batches is None:
                known.batches = WholeSuite(task, known.modules, partial(self._measure, known)).measure()
                known.save()
        suite = WholeSuite(task, known.modules, partial(self._judge, usual_findings=known.findings), known.control_runs)
        if not (self._config.narrow_suite and isinstance(task.tests, PytestTests)) or repaired is None or own is None:
            return suite.check(submission.patch, verdict, known.batches, detail=submission.detail)
        files = ChangedTree(tree, {path: text for path, (text, _) in repaired.items()} | test_changes(task, tree))
        narrow = partial(self._narrow, suite, known, files, _changed_code(repaired, own, tree))
        return suite.check(submission.patch, verdict, known.batches, narrow, submission.detail)

    def _narrow(
        self, suite: WholeSuite, known: Measurement, files: Mapping[str, str], changes: _Versions | None, batch: Batch
    ) -> Batch:
        """The tests of the batch that can tell the repair from the reference, whose `files` these are."""
        if changes is None:
            return batch
        with known.lock:
            if batch not in known.records:
                if known.runs_before_recording:
                    known.runs_before_recording -= 1
                    return batch
                known.records[batch] = self._record(suite, known, batch)
                known.save()
        if (record := known.records[batch]) is None:
            return batch
        affected = set(record.always)
        for path, versions in changes.items():
            functions = changed_functions(*versions)
            tests = None if functions is None else record.calling(path, functions)
            if tests is None and stays_in_file(*versions):
                known.importers = known.importers or Importers(ChangedTree(files, dict(known.modules)))
                tests = record.using(path, known.importers.of(path))
            affected |= record.tests if tests is None else tests
        return batch.only(affected)

    def _record(self, suite: WholeSuite, known: Measurement, batch: Batch) -> CallRecord | None:
        submission, runs = suite.submission(suite.reference, batch.modules, batch.passing), []
        for log in (CallLog("usual"), CallLog("reversed")):
            verdict = self._measure(known, submission, log)
            runs.append(CountedRun(verdict.or_raise(suite.task).tests, log.reports))
            if not log.reports:
                return None
        return read_record(runs[0], runs[1], suite.modules)

    def _measure(self, known: Measurement, submission: Submission, call_log: CallLog | None = None) -> Verdict:
        """Once a test has hit a limit, nothing more is kept on disk, since a busy machine can cause that."""
        verdict = self._judge(submission, call_log, usual_findings=known.findings)
        if any(test.status not in ("passed", "failed") for test in verdict.tests):
            known.file = None
        return verdict


def _changed_code(repaired: _Differences, own: _Differences, tree: Mapping[str, str]) -> _Versions | None:
    """The Python sources whose text a repair and the reference differ in. None if they differ in anything else."""
    changes = {}
    for path in repaired.keys() | own.keys():
        untouched = (tree.get(path), None)
        (before, old_mode), (after, new_mode) = repaired.get(path, untouched), own.get(path, untouched)
        if (before, old_mode) == (after, new_mode):
            continue
        if before is None or after is None or old_mode != new_mode or not path.endswith(".py") or is_test_path(path):
            return None
        changes[path] = before, after
    return changes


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
