"""A description by tests quotes the tests that fail, and is the same in every run."""

import pytest

from repairgym.jobs.datasets.descriptions import description_of
from repairgym.tasks import Task

CLASSES = """class TestA:
    def test_repr(self):
        assert 'of A'


class TestB:
    def test_repr(self):
        assert 'of B'

    def test_alone(self):
        assert 'inherited'


class TestC(TestB):
    pass
"""
FILES = {"tests/test_a.py": CLASSES, "tests/test_b.py": "def test_repr():\n    assert 'of the module'\n"}
TASK = Task(id="t", files={"a.py": ""}, tests={"kind": "pytest", "files": FILES})


@pytest.mark.parametrize(
    ("name", "quoted"),
    [
        ("tests/test_a.py::TestB::test_repr[a.b]", ["of B"]),
        ("tests.test_a.TestA::test_repr", ["of A"]),
        ("tests.test_b::test_repr", ["of the module"]),
        ("tests/test_a.py::TestC::test_alone", ["inherited"]),
    ],
)
def test_a_test_is_not_taken_for_its_namesake(name, quoted):
    assert description_of(TASK, {}, {name: "failed"}).split("'")[1::2] == quoted


def test_no_part_of_an_address_is_quoted():
    messages = (f"assert '<shop.Cart....{end}>' == '<Cart at 0x{end}>'" for end in ("7fdcdd1ff590", "7f0a12bc3d10"))
    assert len({description_of(TASK, {}, {"tests/test_b.py::test_repr": each}) for each in messages}) == 1


@pytest.mark.parametrize("cause", ["E   ImportError: cannot import name 'Cart'", "A.java:3: error: cannot find symbol"])
def test_long_output_is_quoted_from_its_cause(cause):
    output = "\n".join(["starting"] * 100 + [cause] + ["summary"] * 100)
    assert f"```\n{cause}\n" in description_of(TASK, {}, {"tests/test_b.py::test_repr": output})
