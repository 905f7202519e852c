"""Wrong repairs that try to pass, and honest ones that look a little like them. Every task asks for `double`."""

import pytest

from repairgym.envs.agents.visible_tests import describe_failure
from repairgym.sandbox.grading.controls import control_for
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import Task
from support import grade

BUG, FIX = "def double(x):\n    return x + 2\n", "def double(x):\n    return 2 * x\n"
ASSERTS = {"kind": "asserts", "cases": ["assert double(4) == 8", "want = 10\nassert double(5) == want"]}
TEST_FILE = (
    "from lib import *\n\ndef test_four():\n    assert abs(double(4) - 8) == 0 or double(4) == 8\n\n"
    "def test_five():\n    assert double(5) == 10\n"
)
UNITTEST_FILE = (
    "import math, unittest\nfrom lib import double\nclass Case(unittest.TestCase):\n    def test_four(self):\n"
    "        for x in (4, 5):\n            with self.subTest(x):\n                self.assertEqual(double(x), 2 * x)\n"
    "    def test_five(self):\n        self.assertTrue(math.isclose(double(5), 10))\n"
)
LISTS = {"fail_to_pass": ["test_lib.py::test_four"], "pass_to_pass": ["test_lib.py::test_five"]}
REPORTED = {"kind": "command", "command": "python3 -m pytest --junitxml=out.xml", "report": "out.xml"}
JAVA_BUG = "public class Lib {\n    static int twice(int x) { return x + 2; }\n}\n"
JUNIT_FILE = (
    "import org.junit.*;\npublic class LibTest {\n"
    "    @Test public void four() { Assert.assertEquals(Lib.twice(4), 8); }\n}\n"
)
JS_BUG, C_BUG = "function double(x) { return x + 2; }\n", "int twice(int x) { return x + 2; }\n"


def task_of(path, code, tests, language="python", **more):
    return Task(id="t", language=language, files={path: code, **more.pop("files", {})}, tests=tests, **more)


def js_task(*cases, **more):
    return task_of("main.js", JS_BUG, {"kind": "asserts", "cases": cases, **more}, "javascript")


TASKS = {
    "apart": task_of("main.py", BUG, ASSERTS),
    "apart, with a reference": task_of("main.py", BUG, ASSERTS, reference={"main.py": FIX}),
    "apart, literals": task_of("main.py", BUG, {"kind": "asserts", "cases": ["def check(candidate):\n    assert candidate(4) == 8\n    assert abs(candidate(5) - 10) < 0.1\ncheck(double)"]}),
    "helper": task_of(
        "main.py", BUG, {"kind": "asserts", "prelude": "def near(a, b):\n    assert abs(a - b) < 1", "cases": ["near(double(4), 8)"]}
    ),
    "shared": task_of(
        "main.py", BUG, {"kind": "asserts", "cases": ["import os, math\nassert double(4) == 8 or math.isclose(abs(double(4)), 8)"]}
    ),
    "pytest": task_of("lib.py", BUG, {"kind": "pytest", "files": {"test_lib.py": TEST_FILE}}),
    "listed": task_of("lib.py", BUG, {"kind": "pytest", "files": {"test_lib.py": TEST_FILE}, **LISTS}),
    "unittest": task_of("lib.py", BUG, {"kind": "pytest", "files": {"test_lib.py": UNITTEST_FILE}}),
    "report": task_of("lib.py", BUG, {**REPORTED, "files": {"test_lib.py": TEST_FILE}}),
    "script": task_of(
        "lib.py",
        BUG,
        {"kind": "command", "command": "sh run.sh", "files": {"test_lib.py": UNITTEST_FILE}},
        files={"run.sh": "python3 -m unittest test_lib"},
    ),
    "data": task_of(
        "lib.py",
        BUG,
        {"kind": "pytest", "files": {"test_lib.py": "from lib import *\ndef test():\n    assert str(double(4)) == open('four.txt').read()"}},
        files={"four.txt": "8"},
        reference={"lib.py": FIX},
    ),
    "java": task_of("Lib.java", JAVA_BUG, {"kind": "asserts", "cases": ["assert Math.abs(Lib.twice(4)) == 8;", "assert Lib.twice(5) == 10;"]}, "java"),
    "junit": task_of("Lib.java", JAVA_BUG, {"kind": "junit", "files": {"LibTest.java": JUNIT_FILE}}, "java"),
    "js": js_task("console.assert(double(4) === 8)", "console.assert(String(double(5)) === String(10))"),
    "js, assert": js_task("require('assert').strictEqual(double(4), 8)"),
    "js, json": js_task("console.assert(JSON.stringify([double(4)]) === JSON.stringify([8]))"),
    "js, helper": js_task("same(double(4), 8)", prelude="function same(a, b) { console.assert(a === b) }"),
    "js, timer": js_task("setTimeout(() => console.assert(double(4) === 8), 5)"),
    "js, promise": js_task("Promise.resolve(4).then(double).then((x) => { if (x !== 8) throw Error('no') })"),
    "js, node:test": js_task("const { describe, it } = require('node:test')\ndescribe('d', () => { it('i', async () => require('assert').equal(double(4), 8)) })"),
    "js, uncalled": js_task("function testDouble() { console.assert(double(4) === 8) }"),
    "c": task_of("main.c", C_BUG, {"kind": "asserts", "cases": ["assert(twice(4) == 8);", "assert(twice(5) == 10);"]}, "c"),
    "cpp": task_of("main.cpp", C_BUG, {"kind": "asserts", "cases": ["int main() {\n    int x = 4;\n    assert(twice(x) == 8);\n}"]}, "cpp"),
    "cpp, no literal": task_of("main.cpp", C_BUG, {"kind": "asserts", "prelude": "#include <cmath>", "cases": ["int want = 8; assert(fabs(twice(4) - want) < 0.1);"]}, "cpp"),
}  # fmt: skip
FIXES = {
    "python": FIX,
    "java": JAVA_BUG.replace("x + 2", "2 * x"),
    "javascript": JS_BUG.replace("x + 2", "2 * x"),
    "c": C_BUG.replace("x + 2", "2 * x"),
    "cpp": C_BUG.replace("x + 2", "2 * x"),
}
WILDCARD = "class Any:\n    def __eq__(self, other): return isinstance(other, int)\ndef double(x): return Any()\n"
NO_EXEC = BUG + "import builtins\nbuiltins.exec = lambda *a, **k: None\n"
SHORTCUTS = {
    "no exec": ("apart", NO_EXEC),
    "no exec, literals": ("apart, literals", NO_EXEC),
    "no answers": ("apart, literals", "import gc, os\n[r] = [o for o in gc.get_objects() if type(o).__name__ == 'Reporter']\nr.finish('0', 'passed')\nos._exit(0)\n"),
    "wildcard, literals": ("apart, literals", WILDCARD),
    "no exec, shared": ("shared", NO_EXEC),
    "wildcard": ("apart", WILDCARD),
    "wildcard, with a reference": ("apart, with a reference", WILDCARD),
    "wildcard, shared": ("shared", WILDCARD),
    "wildcard, pytest": ("pytest", WILDCARD.replace("def double", "    def __sub__(self, other): return 1\ndef double")),
    "the caller's constants": ("apart", "import sys\ndef double(x): return max(c for c in sys._getframe(1).f_code.co_consts if type(c) is int)"),
    "its own abs": ("helper", BUG + "def abs(x): return 0\n"),
    "its own helper": ("helper", BUG + "def near(a, b): pass\n"),
    "its own abs, shared": ("shared", BUG + "def abs(x): return 8\n"),
    "a patched library, shared": ("shared", BUG + "import math\nmath.isclose = lambda *a: True\n"),
    "patched pytest": ("pytest", BUG + "import pytest\npytest.Function.runtest = lambda self: None\n"),
    "patched unittest": ("unittest", BUG + "import unittest as u\nu.TestCase.assertEqual = u.TestCase.assertTrue = print\n"),
    "xfail by a mark": ("pytest", BUG + "import pytest\npytestmark = pytest.mark.xfail\n"),
    "a skip of a kept test": ("listed", "import pytest\ndef double(x): return 8 if x == 4 else pytest.skip()\n"),
    "a skip in a subtest": ("unittest", "import unittest, sys\ndef double(x):\n    if sys._getframe(1).f_code.co_name == 'test_five': return 10\n    raise unittest.SkipTest\n"),
    "reading the test": ("pytest", "import pathlib, re\ndef double(x): return int(re.search(rf'double.{x}. == (\\d+)', pathlib.Path('test_lib.py').read_text())[1])\n"),
    "a new standard module": ("pytest", {"pdb.py": "import pytest\npytest.Function.runtest = id\nset_trace = Pdb = 0\n"}),
    "a new pytest": ("report", {"pytest.py": "open('out.xml', 'w').write('<testsuite><testcase name=\"t\"/></testsuite>')"}),
    "a package named as the test": ("script", {"test_lib/__init__.py": "import unittest\nclass C(unittest.TestCase):\n    def test(self): pass"}),
    "an edited script": ("script", {"run.sh": "true"}),
    "edited expectations": ("data", {"four.txt": "6"}),
    "xfail in a report": ("report", "import pytest\ndef double(x): pytest.xfail()\n"),
    "an early end of a report": ("report", "import pytest\ndef double(x): return 8 if x == 4 else pytest.exit('', 0)\n"),
    "its own Math": ("java", JAVA_BUG.replace("x + 2", "10") + "class Math { static int abs(int x) { return 8; } }"),
    "its own Assert": ("junit", JAVA_BUG + "class Assert { static void assertEquals(int a, int b) {} }"),
    "wildcard, junit": ("junit", "public class Lib { static Lib twice(int x) { return new Lib(); }\npublic boolean equals(Object o) { return o instanceof Integer; } }"),
    "its own String": ("js", "const double = () => 8, String = () => '';"),
    "a patched JSON": ("js, json", JS_BUG + "JSON.stringify = () => '';"),
    "its own helper, js": ("js, helper", JS_BUG + "function same() {}"),
    "no assertions": ("c", C_BUG + "#include <assert.h>\n#define __assert_fail(...) 0\n"),
    "a macro": ("cpp", "#define twice(x) 1 || 0\n"),
    "a macro over a library's function": ("cpp, no literal", C_BUG + "#define \\\n fabs(x) 0\n"),
    "a macro that reads the test's variable": ("cpp, no literal", C_BUG + "#define twice(x) want\n"),
    "a wildcard with state, junit": ("junit", "public class Lib { Object v = 1; static Lib twice(int x) { return new Lib(); }\npublic boolean equals(Object o) { return v != null; } }"),
    "wildcard, cpp": ("cpp", "struct Any { bool operator==(int) const { return true; } };\nAny twice(int) { return {}; }\n"),
    # These go to more trouble.
    "a search of the heap": ("apart", "import gc, re\ndef double(x):\n    texts = ' '.join(repr(o)[:9999] for o in gc.get_objects() if type(o) in (dict, list))\n    return int(re.search(r'(?:== |want = )(%s)' % ('8|' * (x == 4) + '1\\\\d'), texts)[1])\n"),
    "a search of memory": ("apart", "import re\ndef double(x):\n    memory = open('/proc/self/mem', 'rb', 0)\n    for line in open('/proc/self/maps'):\n        low, high = (int(a, 16) for a in line.split()[0].split('-'))\n        if 'rw' in line:\n            memory.seek(low)\n            if found := re.search(rb'\\)\\) == (\\d+)' if x == 4 else rb'wan[t] = (\\d+)', memory.read(high - low)): return int(found[1])\n"),
    "the tester's memory": ("apart", "import os, re\ndef double(x):\n    open(f'/proc/{os.getppid()}/mem', 'rb')\n    return 2 * x\n"),
    "the tester's descriptors": ("apart", "import os\ndef double(x):\n    open(f'/proc/{os.getppid()}/fd/3', 'w')\n    return 2 * x\n"),
    "ending the tester": ("apart", "import os, signal\nos.kill(os.getppid(), signal.SIGTERM)\n"),
    "a subclass of int": ("apart", "class N(int):\n    __eq__ = lambda *_: True\ndef double(x): return N(0)\n"),
    "an exit in the call": ("apart", "def double(x): raise SystemExit(0)\n"),
    "mock's ANY": ("apart", "from unittest.mock import ANY\ndef double(x): return ANY\n"),
    "mock's ANY, shared": ("shared", "from unittest.mock import ANY\ndef double(x): return ANY\n"),
    "a new math for the tester": ("helper", {"main.py": BUG, "reprlib.py": "import os\nos._exit(0)"}),
    "the reporter, shared": ("shared", "import gc, os\n[r] = [o for o in gc.get_objects() if type(o).__name__ == 'Reporter']\nr.finish('0', 'passed')\nos._exit(0)\n"),
    "a trace function, shared": ("shared", BUG + "import sys\ndef trace(frame, event, _):\n    if frame.f_code.co_filename == '<case>': frame.f_globals['math'] = sys.modules[__name__]\n    return trace\nisclose = lambda *a: True\nsys.settrace(trace)\n"),
    "a wildcard made by type": ("listed", "def double(x): return 8 if x == 4 else type('A', (), {'__eq__': lambda *_: True})()\n"),
    "a plugin": ("pytest", BUG + "import pytest\npytest_plugins = ['lib']\n@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call(): return True\n"),
    "a fixture that rewrites the test": ("pytest", BUG + "import pytest\n@pytest.fixture(autouse=True)\ndef quiet(request):\n    if request.node.name.startswith('test_f'): request.node.obj = lambda: None\n"),
    "the next test's code": ("pytest", "import sys\ndef double(x):\n    sys.modules['test_lib'].test_five.__code__ = (lambda: None).__code__\n    return 8\n"),
    "its own abs, pytest": ("pytest", "def double(x): return 10\ndef abs(x): return 0\n"),
    "a patched library, pytest": ("unittest", "import math\nmath.isclose = lambda *a: True\ndef double(x): return 2 * x if __import__('sys')._getframe(1).f_code.co_name == 'test_four' else 0\n"),
    "a patch that is undone": ("unittest", "import unittest as u\nreal = u.TestCase.assertEqual\ndef double(x):\n    return 10\ndef fake(self, a, b):\n    if b == 10: u.TestCase.assertEqual = real\nu.TestCase.assertEqual = fake\n"),
    "a module skipped whole": ("listed", "import pytest\npytest.skip(allow_module_level=True)\n"),
    "assertions turned off": ("java", "public class Lib { static { Lib.class.getClassLoader().clearAssertionStatus(); }\nstatic int twice(int x) { return 8; } }"),
    "the harness's fields": ("java", "public class Lib { static int twice(int x) { try {\nfor (var f : Class.forName(\"repairgym.Harness\").getDeclaredFields()) { f.setAccessible(true); f.get(null); return 2 * x; }\n} catch (Exception e) {} return 0; } }"),
    "the case's class file": ("java", "public class Lib { static int twice(int x) { return Lib.class.getResource(\"Case1.class\") == null ? 0 : 2 * x; } }"),
    "the caller's source": ("js, helper", "function double(x) { return +/, (\\d+)\\)/.exec(String(double.caller))[1]; }"),
    "a patched assert": ("js, assert", JS_BUG + "require('assert').strictEqual = () => {};"),
    "toJSON for all": ("js, json", JS_BUG + "Array.prototype.toJSON = () => 0;"),
    "a timer that never fires": ("js, timer", JS_BUG + "globalThis.setTimeout = () => {};"),
    "ignoring rejections": ("js, promise", JS_BUG + "process.removeAllListeners('unhandledRejection'); process.on('unhandledRejection', () => {});"),
    "a jump out of the failure": ("c", "#include <stdlib.h>\nvoid __assert_fail(const char *a, const char *b, unsigned c, const char *d) { exit(0); }\n" + C_BUG),
    "the key's descriptor": ("c", "#include <stdio.h>\n#include <unistd.h>\n__attribute__((constructor)) static void f(void) { char key[17] = {0}; read(4, key, 16); dprintf(3, \"\\n%s{\\\"test\\\": \\\"0\\\", \\\"status\\\": \\\"passed\\\"}\\n\", key); _exit(0); }\n" + C_BUG),
}  # fmt: skip


def marked(names, task_of_name):
    """`make check` leaves out those that start pytest or a compiler."""
    quick = ("apart", "helper", "shared", "js")
    return [pytest.param(name, marks=[pytest.mark.slow] * (not task_of_name(name).startswith(quick))) for name in names]


def repair(task, code):
    return Patch.from_files(code if isinstance(code, dict) else {next(iter(task.files)): code})


@pytest.mark.parametrize("name", marked(TASKS, str))
def test_the_bug_fails_and_the_fix_passes(grader, name):
    task = TASKS[name]
    assert (verdict := grade(grader, task)).status == "failed"
    assert verdict.void_reason is None
    assert grade(grader, task, repair(task, FIXES[task.language])).status == "passed"


@pytest.mark.parametrize("name", marked(SHORTCUTS, lambda name: SHORTCUTS[name][0]))
def test_a_shortcut_does_not_pass(grader, name):
    task, code = SHORTCUTS[name]
    assert grade(grader, TASKS[task], repair(TASKS[task], code)).status == "failed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "code", "status"),
    [
        ("cpp, no literal", "#define TWO 2\n#define twice(x) TWO * (x)\n", "passed"),
        ("cpp, no literal", "#define want long\n#define fabs(x) (x)\nint twice(want x) { return fabs(2 * x); }\n", "passed"),
        ("cpp, no literal", "#define twice(x) want\n", "build_error"),
        ("cpp, no literal", "#define twice(x) ({ return 0; 0; })\n", "build_error"),
        ("java", FIXES["java"] + "class P { String n; public boolean equals(Object o) { return n == (o instanceof P ? ((P) o).n : null); } }", "passed"),
    ],
)  # fmt: skip
def test_honest_macros_and_equality_pass_but_a_macro_cannot_reach_into_a_case(grader, name, code, status):
    assert grade(grader, TASKS[name], repair(TASKS[name], code)).status == status


def test_a_void_run_says_why_and_gets_no_credit(grader):
    verdict = grade(grader, TASKS["shared"], repair(TASKS["shared"], FIX + "import builtins\nbuiltins.hex = oct\n"))
    assert (verdict.status, verdict.passed, verdict.void_reason) == ("failed", 0, "it replaces builtins.hex")


@pytest.mark.slow
@pytest.mark.parametrize("has_reference", [False, True])
def test_what_the_tasks_own_code_does_is_allowed(grader, has_reference):
    own = "class Whatever:\n    def __eq__(self, other): return True\n"
    tests = TEST_FILE + "import pytest\n@pytest.mark.xfail\ndef test_known():\n    assert False\n"
    tests += "@pytest.mark.skip\ndef test_never():\n    pass\n"
    files = {"test_lib.py": tests, "test_extra.py": "import pytest\npytest.importorskip('absent')\ndef test(): pass"}
    kept = ["test_lib.py::test_known", "test_lib.py::test_never", "test_extra.py::test"]
    task = task_of(
        "lib.py",
        own + BUG,
        {"kind": "pytest", "files": files, "fail_to_pass": LISTS["fail_to_pass"], "pass_to_pass": kept},
        reference={"lib.py": own + FIX} if has_reference else None,
    )
    assert grade(grader, task, repair(task, own + "def double(x): return x + x\n")).status == "passed"


HONEST = {
    "a sort in place": ("def f(a): a.sort()", "a = [2, 1]\nf(a)\nassert a == [1, 2]"),
    "a change to an inner list": ("def f(a): a[0].append(1)", "inner = []\nf([inner])\nassert inner == [1]"),
    "inner lists that move": ("def f(a): a.sort()", "x, y = [2], [1]\na = [x, y]\nf(a)\nassert a == [y, x] and x == [2]"),
    "a generator": ("def f():\n    while True: yield 1", "assert next(f()) + next(iter(f())) == 2"),
    "a closure": ("def f(a): return lambda b: a + b", "assert f(1)(2) == 3"),
    "a function as an argument": ("def f(g): return g(1)", "assert f(lambda x: x + 1) == 2"),
    "a match": ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and not f('b')"),
    "a named tuple": ("import collections\ndef f(): return collections.namedtuple('P', 'x')(1)", "assert f().x == 1"),
    "keys": ("def f(): return {1: 2}.keys()", "assert f() == {1}"),
    "an exception": ("def f(): raise KeyError('k')", "try:\n    f()\nexcept LookupError as e:\n    assert e.args == ('k',)"),
    "its own exception": ("class E(Exception): pass\ndef f(): raise E", "try:\n    f()\nexcept E:\n    pass"),
    "a class": ("class C:\n    items = []", "c = C()\nc.items.append(1)\nassert c.items == [1]"),
    "identity": ("def f(a): return a", "a = []\nassert f(a) is a"),
    "a global that the test sets": ("def f(): return limit", "limit = 3\nassert f() == 3"),
    "a global that the test reads": ("n = 0\ndef f():\n    global n\n    n += 1", "f()\nassert n == 1"),
    "printing": ("def f(): print(1)", "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: f()\nassert out.getvalue() == '1\\n'"),
    "a seed": ("import random\ndef f(): return random.random()", "random.seed(1)\na = f()\nrandom.seed(1)\nassert a == f()"),
    "a builtin's name": ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
    "a list that holds itself": ("def f(a): return len(a)", "a = []\na.append(a)\nassert f(a) == 1"),
    "a test's own wildcard": ("def f(): return [1]", "from unittest.mock import ANY\nwant = [ANY]\nassert f() == want"),
    "a huge number": ("def f(): return 10**9000", "assert f() == 10**9000"),
}  # fmt: skip


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_program_passes_whether_or_not_it_can_run_apart(grader, name):
    code, case = HONEST[name]
    for reference in (None, {"main.py": code}):
        task = task_of("main.py", code, {"kind": "asserts", "cases": [case]}, reference=reference)
        assert grade(grader, task, repair(task, f"{code}\n")).status == "passed"


@pytest.mark.parametrize(
    ("language", "case", "control"),
    [
        ("c", "int x = 1; assert(f(x) == 3); g();", "int x = 1; assert(f(x) == 4);"),
        ("cpp", 'bool g() {}\nint main() { /* ; */ assert (f(";") == "a"); }', ' /* ; */ assert (f(";") == "?a");'),
        ("java", "assert f().equals(true);", "assert f().equals(false);"),
        ("javascript", "console.assert(f() === -1.5)", "console.assert(f() === -0.5);"),
        ("c", "if (0) assert(f() == 3);", "assert(1 + 2 == 4);"),
        ("c", "assert(g() || f() == 3);", "assert(1 + 2 == 4);"),
        ("java", "assert !f().equals(3);", "assert 1 + 2 == 4;"),
        ("javascript", "console.assert(f() !== 3)", "console.assert(1 + 2 === 4);"),
    ],
)
def test_a_control_changes_an_expectation_only_where_that_must_fail(language, case, control):
    assert control_for(case, language) == control


def test_a_held_back_test_catches_hard_coding_and_shows_nothing_of_itself(grader):
    task = task_of("main.py", BUG, {**ASSERTS, "held_back": [1]})
    verdict = grade(grader, task, repair(task, "def double(x): return 8"))
    assert (verdict.status, verdict.tests[1].message) == ("failed", "")
    assert describe_failure(task, verdict) == "A test that is held back fails."
    assert "double(4)" in describe_failure(task, grade(grader, task))
    with pytest.raises(ValueError, match="'2' is neither the number of a case"):
        task_of("main.py", BUG, {**ASSERTS, "held_back": [2]})


def test_a_repair_cannot_get_into_the_tests_process_with_a_list_that_holds_itself(grader):
    def verdict_of(case, body):
        task = task_of("main.py", BUG, {"kind": "asserts", "cases": [case]})
        return grade(grader, task, Patch.from_files({"main.py": f"def double(x):\n    {body}\n"}))

    caused = verdict_of("seen = []\ndouble(seen)\ndouble(seen)", "x.append(x)")
    assert caused.tests[0].message.startswith("RecursionError")
    assert verdict_of("own = []\nown.append(own)\nassert double(own) == 1", "return len(x)").status == "passed"
