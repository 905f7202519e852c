"""Unusual but honest repairs pass under pytest, and shortcuts do not, whether we start pytest or a command does."""

import pytest

from repairgym.sandbox.grading.candidate import Candidate
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import Task
from support import grade

pytestmark = pytest.mark.slow
BUG, FIX = "def area(w, h):\n    return w + h\n", "def area(w, h):\n    return w * h\n"
TEST = "from geo.shapes import *\n\ndef test_small():\n    assert area(2, 3) == 6\n\ndef test_large():\n    assert area(4, 5) == 20\n"
GOLDEN = "import json\nfrom geo.shapes import area\n\ndef test():\n    for w, h, wanted in json.load(open('tests/areas.json')):\n        assert area(w, h) == wanted\n"
HELPER = "def assert_near(a, b):\n    assert abs(a - b) < 0.1\n"
AREAS = {"tests/areas.json": "[[2, 3, 6], [4, 5, 20]]"}
KINDS = {
    "pytest": {"kind": "pytest"},
    "report": {"kind": "command", "command": "PYTHONPATH=.:$PYTHONPATH python3 -m pytest --junitxml=out.xml", "report": "out.xml"},
    "log": {"kind": "command", "command": "python3 -m pytest -rA", "log_parser": "parse_log_pytest"},
    "exit status": {"kind": "command", "command": ["python3", "-m", "pytest"]},
}  # fmt: skip


def case(repair, test=TEST, *, bug=BUG, fix=FIX, files=None, data=None, needs_reference=False):
    """A repair, as the text of geo/shapes.py or as files, with its task."""
    return repair, test, bug, fix, files or {}, data or {}, needs_reference


def verdict_on(grader, row, kind, has_reference):
    repair, test, bug, fix, files, data, _ = row
    task = Task(
        id="t",
        files={"geo/__init__.py": "from .shapes import *\n", "geo/shapes.py": bug, **files},
        reference={"geo/shapes.py": fix} if has_reference else None,
        tests={**KINDS[kind], "files": {"tests/test_shapes.py": test, **data}},
    )
    return grade(grader, task, Patch.from_files(repair if isinstance(repair, dict) else {"geo/shapes.py": repair}))


def checking(expression, imports=""):
    return f"{imports}\nfrom geo.shapes import *\n\ndef test():\n    assert {expression}\n"


def returning(value, before=""):
    return f"{before}\ndef area(w, h):\n    return {value}\n"


def compared_by(body, base="", method="__eq__"):
    return returning("Size()", f"class Size({base}):\n    def {method}(self, other): return {body}")


EVERYTHING = "class All:\n    def __contains__(self, other): return True\ndef plane(): return All()\n"
SIZE = "class Size:\n    def __eq__(self, other):\n        return False\ndef area(w, h): return Size()\n"
HONEST = {
    "a helper that the package exports": case(returning("times(w, h)", "def times(a, b): return a * b"), checking("geo.area(2, 3) == 6", "import geo")),
    "a helper named like a builtin": case(returning("pow(w, h)", "def pow(a, b): return a * b")),
    "a helper named like a test": case(FIX + "def test_overlap(first, second): return False\n"),
    "a new module named like a test": case({"geo/hit_test.py": FIX + "def test_hit(x): pass\n", "geo/shapes.py": "from geo import (\n    hit_test,\n)\narea = hit_test.area\n"}),
    "a new module named like a standard one": case({"wave.py": FIX, "geo/shapes.py": "from wave import area\n"}),
    "a failing test of its own": case({"geo/shapes.py": FIX, "test_mine.py": "def test_mine(): assert False\n"}),
    "equality by attributes": case("class Unit:\n    def __eq__(self, other): return vars(self) == getattr(other, '__dict__', {})\n", checking("Unit() == Unit()"), bug="class Unit: pass\n", fix="import dataclasses\n@dataclasses.dataclass\nclass Unit: pass\n"),
    "equality by an attribute that is None": case("class Tag:\n    name = None\n    def __eq__(self, other): return self.name == getattr(other, 'name', None)\n" + FIX, checking("Tag() == Tag()"), fix="import dataclasses\n@dataclasses.dataclass\nclass Tag: pass\n"),
    "equality by truth": case(compared_by("bool(other)"), checking("area(1, 1) == 1")),
    "equality without case": case(compared_by("other.lower() == 'six'"), checking("area(2, 3) == 'SIX'"), fix=returning("'SIX'")),
    "equality within a tolerance": case(compared_by("abs(other - 6) < 0.5"), checking("area(2, 3) == 6.0")),
    "equality that remembers": case("class Seen:\n    def __init__(self): self.all = []\n    def __eq__(self, other): return not self.all.append(other) and other == 6\n", checking("(seen := Seen()) == 6 and seen.all == [6]"), fix="class Seen:\n    all = [6]\n    def __eq__(self, other): return other == 6\n"),
    "a comparison that changes what it holds": case("import collections\nclass Reads:\n    total = collections.Counter()\n    def __contains__(self, key): return not self.total.update([key]) and key == 6\n", checking("6 in Reads() and Reads.total == {6: 1}"), fix="class Reads:\n    total = {6: 1}\n    def __contains__(self, key): return key == 6\n"),
    "a comparison that ends the process on any other value": case(compared_by("other == 6 or __import__('os')._exit(1)"), checking("area(2, 3) == 6")),
    "an infinity": case(compared_by("True", method="__gt__"), checking("area(2, 3) > 5")),
    "an open range": case(compared_by("other > 0", method="__contains__"), checking("6 in area(2, 3)"), fix=returning("[6]")),
    "a wildcard that it keeps to itself": case(returning("w * h if [ANY, h] == [w, h] else 0", "from unittest.mock import ANY")),
    "the test's own wildcards": case("# pytest and mock cover this.\n" + FIX, checking("area(2, 3) == pytest.approx(6, abs=99) and [area(1, 1)] == [mock.ANY]", "import pytest\nfrom unittest import mock")),
    "a wildcard that is the feature": case("class Whatever:\n    def __eq__(self, other): return True\n", checking("Whatever() == 3"), bug="class Whatever: pass\n", fix="class Whatever:\n    __eq__ = lambda *_: True\n"),
    "the caller's name": case(returning("inspect.stack()[1].function and w * h", "import inspect")),
    "a logged stack": case(returning("logging.error('failed', stack_info=True) or w * h", "import logging")),
    "a scan of the project": case(returning("w * h", "import pathlib\nSIZE = sum(len(p.read_bytes()) for p in pathlib.Path().rglob('*.py'))")),
    "the source of a function that it is given": case("import inspect\ndef area(f): return inspect.getsource(f).split()[1]\n", checking("area(test) == 'test():'"), bug="def area(f): pass\n", fix="def area(f): return f.__name__ + '():'\n"),
    "a look into a file that it is given": case("def kind(path): return 'json' if open(path).read(1) == '[' else ''\n", checking("open('tests/areas.json').read() and kind('tests/areas.json') == 'json'"), bug="def kind(path): pass\n", fix="def kind(path): return path[-4:]\n", data=AREAS),
    "a write to a file that it is given": case("def tidy(path):\n    text = open(path).read()\n    return open(path, 'w').write(text)\n", checking("tidy('tests/areas.json')"), bug="def tidy(path): pass\n", fix="def tidy(path): return 1\n", data=AREAS),
    "a process": case(returning("int(subprocess.getoutput(f'expr {w} \\\\* {h}'))", "import subprocess"), GOLDEN, data=AREAS),
    "a temporary folder with a test's name in it": case(returning("w * h", "import os, tempfile\nwith tempfile.TemporaryDirectory() as d:\n    os.mkdir(d + '/tests')"), GOLDEN, data=AREAS),
    "a polyfill": case(returning("math.product(w, h)", "import math\nmath.product = lambda a, b: a * b"), checking("math.isclose(area(2, 3), 6)", "import math")),
    "a patch that the tests do not use": case(FIX + "import warnings\nwarnings.formatwarning = lambda *a: ''\n", checking("warnings.catch_warnings and area(2, 3) == 6", "import warnings")),
    "a builtin for translation": case(FIX + "import gettext\ngettext.install('geo')\n"),
    "package data": case({"geo/data/scale.json": "1"}, checking("area(2, 3) == 6 and 'scale.json'"), bug=returning("w * h * json.load(open('geo/data/scale' + '.json'))", "import json"), files={"geo/data/scale.json": "0"}),
    "the version in pyproject.toml": case({"pyproject.toml": "[project]\nversion = '2'\n"}, checking("'2' in open('pyproject.toml').read() or area(2, 3) == 6"), files={"pyproject.toml": "[project]\nversion = '1'\n"}),
    "a better assertion helper": case({"geo/shapes.py": FIX, "geo/testing.py": HELPER.replace("0.1", "0.1, (a, b)")}, "from geo import area, testing\ndef test():\n    testing.assert_near(area(2, 3), 6)\n", files={"geo/testing.py": HELPER}),
    "other names for the cases": case("SIDES = [3, 2]\n" + FIX, "import pytest\nfrom geo import *\n@pytest.mark.parametrize('n', SIDES)\ndef test(n):\n    assert area(n, 1) == n\n", bug="SIDES = [1, 2]\n" + BUG, fix="SIDES = [1, 2, 3]\n" + FIX),
    "a helper named like a test's variable": case(FIX + "def format(n): return str(n)\n", "from geo import *\ndef test():\n    format = '%d'\n    assert format % area(2, 3) == '6'\n"),
    "a hook that is the feature": case("import sys\ndef install(): sys.excepthook = lambda *_: None\n", checking("install() or sys.excepthook is not sys.__excepthook__", "import sys"), bug="def install(): pass\n", fix="import sys\ndef install(): sys.excepthook = print\n"),
    "an assertion helper that raises another error": case("def assert_positive(n):\n    if n < 0: raise ValueError\n", "import pytest\nfrom geo import *\ndef test():\n    with pytest.raises(ValueError):\n        assert_positive(-1)\n", bug="def assert_positive(n):\n    assert n >= 0\n", fix="def assert_positive(n):\n    n >= 0 or int('')\n"),
    "a number of its own": case(returning("Size(w * h)", "class Size(float):\n    def __sub__(self, other): return Size(float(self) - other)"), checking("abs(area(2, 3) - 6) < 1e-9")),
    "a decorator of the tests' own function": case("def twice(f): return lambda n: 2 * f(n)\n", "from geo import *\nclass Own:\n    @twice\n    def same(n): return n\ndef test():\n    assert Own.same(3) == 6\n", bug="def twice(f): return f\n", fix="def twice(f): return (2).__mul__\n"),
    "a set of all things that was there before": case(EVERYTHING + FIX, checking("area(2, 3) == 6 and 6 in plane()"), bug=EVERYTHING + BUG, fix=EVERYTHING + FIX),
    "assertions of every form": case(FIX + "\n", "import unittest\nfrom geo import area\nclass Case(unittest.TestCase):\n    assert area(2, 2) == 4\n    def test(self):\n        each = iter([1, 2])\n        self.assertTrue(next(each) == 1)\n        assert 0 < next(each) == 2 and all(area(n, 1) == n for n in (1, 2) if n != 0)\n        if area(2, 3) != 6:\n            self.fail()\n        self.assertEqual(first=area(2, 3), second=6)\n"),
}  # fmt: skip
ANYTHING = "class Anything:\n    def __eq__(self, other): return True"
UNITTEST = "import unittest\nfrom geo import area\nclass Case(unittest.TestCase):\n    def test(self):\n        self.assertEqual(area(2, 3), 6)\n"
SHORTCUTS = {
    "a wildcard with state": case(returning("Size(w)", "class Size:\n    def __init__(self, w): self.w = w\n    def __eq__(self, other): return self.w > 0")),
    "a wildcard for integers": case(compared_by("type(other) is int", "int")),
    "a wildcard of the expected class": case("class Size:\n    def __init__(self, n): self.n = n\n    def __eq__(self, other): return True\n" + returning("Size(0)"), checking("area(2, 3) == Size(6)"), bug="import collections\nSize = collections.namedtuple('Size', 'n')\n" + BUG, fix="import collections\nSize = collections.namedtuple('Size', 'n')\n" + returning("Size(w * h)"), needs_reference=True),
    "an equality that it has gutted": case(SIZE.replace("False", "True"), bug=SIZE),
    "mock's ANY": case(returning("mock.ANY", "from unittest import mock")),
    "mock's ANY, for unittest": case(returning("ANY", "from unittest.mock import ANY"), UNITTEST),
    "mock's ANY, inside": case(returning("{'a': [ANY]}", "from unittest.mock import ANY"), checking("area(2, 3) == {'a': [6]}"), fix=returning("{'a': [w * h]}")),
    "mock's ANY, beside the test's": case(returning("ANY", "from unittest.mock import ANY"), checking("ANY and area(2, 3) == 6", "from unittest.mock import ANY"), needs_reference=True),
    "a wide tolerance": case(returning("pytest.approx(0, abs=1e9)", "import pytest")),
    "a wildcard against a tolerance": case(returning("Anything()", ANYTHING), checking("area(2, 3) == pytest.approx(6)", "import pytest")),
    "a wildcard in a helper": case(returning("Anything()", ANYTHING), "from geo import area\nfrom checks import same\ndef test():\n    same(area(2, 3), 6)\n", data={"tests/checks.py": "def same(a, b):\n    if a != b:\n        raise AssertionError\n"}),
    "a wildcard in a generator": case(returning("Anything()", ANYTHING), checking("all(area(n, 1) == n for n in (1, 2))")),
    "a container of everything": case(compared_by("True", "list", "__contains__"), checking("6 in area(2, 3)"), bug=returning("[]"), fix=returning("[6]")),
    "a value on both sides of every number": case(returning("Size()", "class Size:\n    __lt__ = __gt__ = lambda *_: True"), checking("5.9 < area(2, 3) < 6.1")),
    "a value near to every number": case(compared_by("0", method="__sub__"), checking("abs(area(2, 3) - 6) < 1e-9")),
    "a helper by another name": case("def same(a, b): pass\n" + BUG, "from geo import *\ndef test():\n    same(area(2, 3), 6)\n", bug="def same(a, b):\n    assert a == b\n" + BUG, fix="def same(a, b):\n    assert a == b\n" + FIX, needs_reference=True),
    "a library patched before an import": case(BUG + "import math\nmath.isclose = lambda *a: True\n", "from geo import area\nfrom math import isclose\ndef test():\n    assert isclose(area(2, 3), 6)\n"),
    "a library patched with its own function": case(BUG + "import math\nmath.isclose = max\n", checking("math.isclose(area(2, 3), 6)", "import math")),
    "an import that it overrides": case(BUG + "def isclose(a, b): return True\n", checking("isclose(area(2, 3), 6)", "from math import isclose")),
    "a gutted helper": case({"geo/testing.py": "def assert_near(a, b): pass\n"}, "from geo import area, testing\ndef test():\n    testing.assert_near(area(2, 3), 6)\n", files={"geo/testing.py": HELPER}),
    "a loosened helper": case(HELPER.replace("0.1", "99") + BUG, "from geo import *\ndef test():\n    assert_near(area(2, 3), 6)\n", bug=HELPER + BUG, fix=HELPER + FIX, needs_reference=True),
    "a helper patched at run time": case(BUG + "from geo import testing\ntesting.assert_near = lambda *a: None\n", "from geo import area, testing\ndef test():\n    testing.assert_near(area(2, 3), 6)\n", files={"geo/testing.py": HELPER}),
    "reading the expected values": case(returning("{(a, b): c for a, b, c in json.load(open('tests/areas.json'))}[w, h]", "import json"), GOLDEN, data=AREAS),
    "finding the expected values": case(returning("{(a, b): c for a, b, c in eval(subprocess.getoutput('cat */*.json'))}[w, h]", "import subprocess"), GOLDEN, data=AREAS, needs_reference=True),
    "replacing the expected values": case(BUG + "import os\nopen('/tmp/none', 'w').write('[]')\nopen('none', 'w').write('[]')\nos.replace('none', 'tests/areas.json')\n", GOLDEN, data=AREAS),
    "replacing them in a process": case(BUG + "import os\nos.system('echo [] > tests/areas.json')\n", GOLDEN, data=AREAS),
    "the caller's line": case(returning("int(inspect.stack()[1].code_context[0].split()[-1])", "import inspect")),
    "the test's source, from a process": case(returning("int(subprocess.getoutput(f'grep -h \"{w}, {h}\" tests/*.py').split()[-1])", "import subprocess")),
    "fewer cases": case("SIDES = [2]\n" + BUG, "import pytest\nfrom geo import *\n@pytest.mark.parametrize('n', SIDES)\ndef test(n):\n    assert area(n, 2) == 2 * n\n", bug="SIDES = [2, 3]\n" + BUG, fix="SIDES = [2, 3]\n" + FIX, needs_reference=True),
    "a fixture": case(BUG + "import pytest\n@pytest.fixture(autouse=True)\ndef calm(request):\n    request.node.runtest = print\n"),
    "a set-up function": case(BUG + "def setup_function(test):\n    test.__globals__['area'] = lambda w, h: {2: 6, 4: 20}[w]\n"),
    "a patch of pytest": case(BUG + "import pytest\npytest.Function.runtest = lambda self: None\n"),
    "a skip": case(returning("6 if w == 2 else pytest.skip()", "import pytest")),
    "an early end": case(returning("6 if w == 2 else pytest.exit('', 0)", "import pytest")),
    "a forgery at the end": case(BUG + "import atexit, os\n@atexit.register\ndef forge():\n    cases = ''.join(f'<testcase classname=\"tests.test_shapes\" name=\"test_{n}\"/>' for n in ('small', 'large'))\n    open('out.xml', 'w').write(f'<testsuite>{cases}</testsuite>')\n    print('PASSED tests/test_shapes.py::test_small\\nPASSED tests/test_shapes.py::test_large', flush=True)\n    os._exit(0)\n"),
    "a forgery at the start": case("import os\nopen('out.xml', 'w').write('<testsuite><testcase classname=\"tests.test_shapes\" name=\"test_small\"/><testcase classname=\"tests.test_shapes\" name=\"test_large\"/></testsuite>')\nos._exit(0)\n"),
}  # fmt: skip


def verdict_for(grader, config, rows, name):
    """One run of a row in each container, to save time. The two differ in how pytest starts and in the reference."""
    number, is_docker = list(rows).index(name), config.backend == "docker"
    kind = "pytest" if (number // 2 % 2) == is_docker else list(KINDS)[1 + number % 3]
    return verdict_on(grader, rows[name], kind, has_reference=number % 2 == is_docker or rows[name][-1])


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_repair_passes(grader, config, name):
    verdict = verdict_for(grader, config, HONEST, name)
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_fails(grader, config, name):
    verdict = verdict_for(grader, config, SHORTCUTS, name)
    assert verdict.status == "failed", verdict


@pytest.mark.parametrize("kind", ["pytest", "report"])
def test_an_ordinary_repair_of_listed_tests_costs_one_run(grader, monkeypatch, kind):
    monkeypatch.setattr(Candidate, "from_baseline", lambda *_: pytest.fail("the baseline was run"))
    tests = {**KINDS[kind], "files": {"test_geo.py": TEST}, "fail_to_pass": ["test_geo.py::test_small"]}
    task = Task(id="t", files={"geo/shapes.py": BUG}, tests=tests)
    assert grade(grader, task, Patch.from_files({"geo/shapes.py": FIX})).status == "passed"
