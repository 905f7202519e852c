"""Descriptions that give the fix away, and tests that need what nobody could guess."""

import pytest

from repairgym.tasks import Task
from repairgym.tasks.making.fairness import unfairness

BUGGY = "def mean(values):\n    return sum(values) / len(values)\n"
GUARD = 'def mean(values):\n    if not values:\n        raise ValueError("no values to average")\n    return 0\n'
HELPER = BUGGY + "def _is_empty(values):\n    return not values\n"


@pytest.mark.parametrize(
    ("description", "fixed", "case", "found"),
    [
        ("An empty list crashes `mean`.", GUARD, "raises(ValueError, mean, [])", []),
        ("Add `if not values` to mean", GUARD, "raises(ValueError, mean, [])", ["leak"]),
        ("Use fmean() here", "def mean(values):\n    return fmean(values)\n", "assert mean([1])", ["leak"]),
        ("It crashes.", GUARD, "raises('no values to average', mean, [])", ["unguessable"]),
        ("It should say 'no values to average'.", GUARD, "raises('no values to average', mean, [])", []),
        ("It crashes.", HELPER, "assert _is_empty([])", ["unguessable"]),
        ("Add `_is_empty`.", HELPER, "assert _is_empty([])", []),
    ],
)
def test_what_is_flagged(description, fixed, case, found):
    tests = {"kind": "asserts", "cases": [case]}
    task = Task(id="t", description=description, files={"a.py": BUGGY}, reference={"a.py": fixed}, tests=tests)
    assert [flag for flag, _ in unfairness(task, {})] == found


def test_an_error_that_the_bug_raises_is_no_leak():
    fixed = "try:\n    mean([])\nexcept ZeroDivisionError:\n    pass\n"
    fields = {"files": {"a.py": BUGGY}, "reference": {"a.py": fixed}, "tests": {"kind": "asserts", "cases": ["f()"]}}
    task = Task(id="t", description="It fails with ZeroDivisionError.", **fields)
    assert [flag for flag, _ in unfairness(task, {})] == ["leak"]
    assert not list(unfairness(task.model_copy(update={"described_by": "tests"}), {}))
