"""`tasks check --shortcuts` finds tests that would pass a function with nothing in it."""

import pytest

from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks import Task
from repairgym.tasks.making.check import find_weak
from repairgym.tasks.making.gutting import gutted

RIGHT = '''class Lock:
    def opens(self, code):
        """Whether it is the code, déjà."""
        return code == 7

    def size(self):
        return 1
'''
REFUSES = "from lock import Lock\ndef test_wrong():\n    assert not Lock().opens(1)\n"
ACCEPTS = "def test_right():\n    assert Lock().opens(7)\n"


@pytest.mark.slow
def test_a_method_that_only_needs_to_refuse_is_weak():
    tasks = [
        Task(
            id="t",
            files={"lock.py": RIGHT.replace("==", "!=")},
            reference={"lock.py": RIGHT},
            tests={"kind": "pytest", "files": {"test_lock.py": tests}},
        )
        for tests in (REFUSES, REFUSES + ACCEPTS)
    ]
    with LocalGrader(SandboxConfig(slots=1)) as grader:
        weak, sound = find_weak(tasks, grader, grader.tree_of)
    assert (weak.finding, sound.finding) == ("weak", "sound")
    assert "makes `opens` only return None" in weak.reason


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_only_the_changed_function_is_gutted_and_not_one_that_is_rightly_a_constant(mark):
    before = {"lock.py": mark + RIGHT.replace("==", "!=").replace("return 1", "return 2")}
    made = dict(gutted(before, {"lock.py": mark + RIGHT}, ""))
    assert made["makes `opens` only return its first argument"] == {"lock.py": mark + RIGHT.replace(" == 7", "")}


def test_functions_in_braces_are_gutted_together_and_alone_if_they_are_named():
    right = "int f(int a) {\n  if (a) { a++; }\n  return a + 1;\n}\nint g(int a) { return a + 2; }\n"
    made = dict(gutted({"a.c": right.replace("a + ", "a - ")}, {"a.c": right}, "The bug is in `g`."))
    assert made["makes `f` and `g` only return 0"] == {"a.c": "int f(int a) {return 0;}\nint g(int a) {return 0;}\n"}
    assert made["makes `g` only return 0"] == {"a.c": right.replace(" return a + 2; ", "return 0;")}
