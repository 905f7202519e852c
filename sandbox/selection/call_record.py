"""Which of a suite's tests call each function, and so which of them a change to it can affect.

The suite is recorded twice, the second time in reverse. A function that some test calls more often in one order than
in the other leaves something that later tests use, as in a cache, a singleton or a shared fixture. Such a function
does not show who can see a change to it, and nor does one that runs on import.
"""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from repairgym.tasks import TestResult
from repairgym.tasks.making.whole_suite import module_of

_READ = 0
"""The line under which guest/plugins/call_counts.py counts a read of a file's source."""
_OUTSIDE_TESTS = ""
LOOKS_AT_CODE = re.compile(r"lineno|\bco_[a-z]|\bdis\.|\bline \d|\.py:\d")
"""Finds code that may depend on the line numbers or the bytecode of a function that it does not change or call."""
_Place = tuple[str, int]
"""The path and the first line of a function."""


class CountedRun(NamedTuple):
    """The results of one run, and its reports of each test's calls, in the order in which the tests ran."""

    results: Sequence[TestResult]
    reports: Sequence[dict[str, Any]]


@dataclass(frozen=True)
class CallRecord:
    """What the tests of one batch call, with the reference."""

    tests: set[str]
    """It leaves out the cases that no run finds again, such as those that are named after the time."""
    callers: Mapping[str, Mapping[int, set[str]]]
    """The tests that call each function, by its path and its first line."""
    shared: set[_Place]
    """The functions whose work is used by tests that do not call them."""
    always: set[str]
    """The tests that any change may affect, such as those that start a process."""

    def calling(self, path: str, functions: Sequence[range]) -> set[str] | None:
        """The tests that can see a change to the functions at these lines. None if that is not known."""
        callers = self.callers.get(path, {})
        starts = [[line for line in callers if line in lines] for lines in functions]
        lines = [_READ, *(line for own in starts for line in own)]
        if not all(starts) or any((path, line) in self.shared for line in lines):
            return None
        return {test for line in lines for test in callers.get(line, ())}

    def using(self, path: str, importers: Set[str]) -> set[str] | None:
        """The tests that can see any change to a file with these importers. None if that is not known."""
        if (path, _READ) in self.shared or any(PurePosixPath(each).name == "conftest.py" for each in importers):
            return None
        tests = {test for each in importers for own in self.callers.get(each, {}).values() for test in own}
        return tests.union(test for test in self.tests if module_of(test) in importers)


def read_record(usual: CountedRun, backwards: CountedRun, modules: Mapping[str, str]) -> CallRecord | None:
    """Combines the two runs. None if they cannot be trusted, as when a plugin shuffles the tests."""
    try:
        (first, spawners), (second, other_spawners) = _counts(usual), _counts(backwards)
    except (KeyError, TypeError, ValueError):
        return None
    names = {test.name for test in usual.results if test.name in first or not test.may_be_renamed}
    in_both = first.keys() & second.keys() & names
    is_reversed = [name for name in first if name in in_both] == [name for name in reversed(second) if name in in_both]
    is_complete = _OUTSIDE_TESTS in first and _OUTSIDE_TESTS in second
    # A process that one test starts for others, such as a server, may run any function for any test.
    shares_a_process = _OUTSIDE_TESTS in spawners or not in_both.isdisjoint(spawners ^ other_spawners)
    if not is_reversed or not is_complete or shares_a_process:
        return None
    callers: dict[str, dict[int, set[str]]] = {}
    for name, counts in (*first.items(), *second.items()):
        for path, line in counts:
            callers.setdefault(path, {}).setdefault(line, set()).add(name)
    shared = {*first[_OUTSIDE_TESTS], *second[_OUTSIDE_TESTS]}
    shared.update(place for name in in_both for place, _ in first[name].items() ^ second[name].items())
    passed, passed_backwards = (_passed(run) for run in (usual, backwards))
    whole_modules = {module_of(name) for name in passed - passed_backwards}  # They need the tests before them.
    whole_modules.update(path for path, text in modules.items() if LOOKS_AT_CODE.search(text))
    known = (passed & in_both) - spawners
    always = {name for name in names if name not in known or module_of(name) in whole_modules}
    return CallRecord(names, callers, shared, always)


def _counts(run: CountedRun) -> tuple[dict[str, dict[_Place, int]], set[str]]:
    """Each test's calls, and the tests that start a process."""
    counts: dict[str, dict[_Place, int]] = {}
    for report in run.reports:
        own = {(str(path), int(line)): int(count) for path, line, count in report["calls"]}
        counts.setdefault(str(report["calls_of"]), {}).update(own)
    return counts, {str(report["calls_of"]) for report in run.reports if report["has_spawned"]}


def _passed(run: CountedRun) -> set[str]:
    return {test.name for test in run.results if test.status == "passed"}
