"""The lines that each test ran."""

import pytest

from repairgym.sandbox.coverage import measure_coverage
from repairgym.tasks.task import Task

pytestmark = pytest.mark.slow
LIB = "def sign(n):\n    if n < 0:\n        return 1 // 0\n    return 1\n"
TESTS = """import pytest
from lib import sign
def test_up():
    assert sign(2) == 1
def test_down():
    assert sign(-2) == -1
@pytest.mark.skip
def test_skipped():
    pass
"""


def measure(grader, tests, lib=LIB, **limits):
    task = Task(id="t", files={"lib.py": lib}, tests={"files": {"test_lib.py": TESTS}, **tests}, limits=limits)
    return measure_coverage(grader, task)


@pytest.mark.parametrize(
    "tests",
    [
        {"kind": "pytest"},
        {"kind": "command", "command": "python3 -m pytest --junitxml=r.xml", "report": "r.xml"},
        {
            "kind": "command",
            "command": ["python3", "-c", "import subprocess as s; exit(s.call('python3 -m pytest'.split()))"],
        },
    ],
)
def test_under_pytest_each_test_has_its_outcome_and_lines(grader, tests):
    coverage = measure(grader, tests)
    assert coverage.verdict.status == "failed"
    assert {name: (test.status, test.lines["lib.py"]) for name, test in coverage.tests.items()} == {
        "test_lib.py::test_up": ("passed", {2, 4}),
        "test_lib.py::test_down": ("failed", {2, 3}),
    }
    assert coverage.tests["test_lib.py::test_down"].frames[-1].line == 3


def test_what_pytest_runs_to_show_a_failure_is_not_covered(grader):
    lib = "class Box:\n    def __repr__(self):\n        return 'box'\n"
    lib += "def crash(box):\n    return 1 // 0\ndef sign(n):\n    return crash(Box())\n"
    coverage = measure(grader, {"kind": "command", "command": "python3 -m pytest"}, lib)
    assert coverage.tests["test_lib.py::test_down"].lines["lib.py"] == {5, 7}


def test_a_generator_that_two_tests_share_gives_each_the_lines_that_it_ran(grader):
    lib = "def numbers():\n    yield 1\n    yield -1\nshared = numbers()\ndef sign(n):\n    return next(shared)\n"
    coverage = measure(grader, {"kind": "pytest"}, lib)
    assert [test.lines["lib.py"] for test in coverage.tests.values()] == [{2, 6}, {3, 6}]


def test_another_command_is_one_test_with_the_lines_of_all_its_processes(grader):
    command = "python3 -c 'import lib; lib.sign(1)' && python3 -c 'import lib; lib.sign(-1)'"
    [(name, test)] = measure(grader, {"kind": "command", "command": command}).tests.items()
    assert (name, test.status, test.lines) == ("command", "failed", {"lib.py": {1, 2, 3, 4}})
    assert (test.frames[-1].path, test.frames[-1].line) == ("lib.py", 3)


def test_a_module_that_fails_on_import_is_blamed_on_the_command(grader):
    coverage = measure(grader, {"kind": "command", "command": "python3 -m pytest"}, lib="a = 1\nb = c\nd = 2\n")
    assert {name: test.lines["lib.py"] for name, test in coverage.tests.items()} == {"command": {1, 2}}


def test_the_test_that_hangs_in_a_command_is_named(grader):
    hanging = LIB.replace("return 1 // 0", "while True: pass")
    coverage = measure(grader, {"kind": "command", "command": "python3 -m pytest"}, hanging, cpu_seconds=2.5)
    assert [test.status for test in coverage.tests.values()] == ["passed", "timeout"]
