"""Finds the tests that a repair has made vanish, in a task that has no list to hold the run against."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from repairgym.sandbox.grading.candidate import Candidate, Observations
from repairgym.sandbox.grading.protection import patched_files
from repairgym.tasks import Patch, SuiteTests, TestResult, reference_of
from repairgym.tasks.making.whole_suite import function_of

_SCRIPT = re.compile(r"\.[cm]?[jt]s$")
Observe = Callable[[Candidate], Observations]
"""Runs another version of the code on the same tests."""


def lost_cases(candidate: Candidate, observe: Observe) -> list[TestResult]:
    """A failure for each parametrised test that has fewer cases than with the reference, and than with the bug.

    Cases are counted, since their names may come from the code.
    """
    own = _cases(candidate.seen.tests_run)
    if not own or not _is_comparable(candidate) or reference_of(candidate.task) is None:
        return []
    wanted = _cases(candidate.from_baseline(observe).tests_run)
    if any(own[name] < count for name, count in wanted.items()):
        wanted &= _cases(observe(_unrepaired(candidate)).tests_run)
    return [
        TestResult(name, "failed", message=f"only {own[name]} of its {count} cases ran")
        for name, count in wanted.items()
        if 0 < own[name] < count
    ]


def lost_names(candidate: Candidate, reported: set[str], observe: Observe) -> list[str]:
    """The tests of the baseline that a run has left out, as when it ends early or a file of tests does not load."""
    if not _is_comparable(candidate):
        return []
    baseline = candidate.from_baseline(observe)
    missing, new = baseline.tests_reported - reported, reported - baseline.tests_reported
    # A run that fails also has names that are no tests, such as that of a file that did not load.
    text = "\n".join(reported)
    missing = {name for name in missing if name in baseline.tests_passed or not _is_part_of(name, text)}
    functions = set(map(function_of, reported))
    missing = {name for name in missing if function_of(name) not in functions}
    new = {name for name in new if not _SCRIPT.search(name)}  # Node reports a file that ran no test as one that passed.
    if new:  # Names may vary from run to run, or with the code.
        missing &= baseline.tests_passed
    return sorted(missing) if len(missing) > len(new) else []


def _is_comparable(candidate: Candidate) -> bool:
    tests = candidate.task.tests
    assert isinstance(tests, SuiteTests)
    if candidate.fail_fast and candidate.seen.tests_run != candidate.seen.tests_passed:
        return False
    return not tests.listed and bool(candidate.seen.tests_passed) and not candidate.is_like_baseline


def _unrepaired(candidate: Candidate) -> Candidate:
    files = patched_files(candidate.task, Patch(), candidate.tree)
    return replace(candidate, files=files, is_baseline=True, coverage=False, fail_fast=False, seen=Observations())


def _cases(names: Iterable[str]) -> Counter[str]:
    return Counter(function_of(name) for name in names if name.endswith("]") and "[" in name)


def _is_part_of(name: str, text: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) is not None
