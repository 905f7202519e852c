"""The kinds pytest, junit and command, under both containers."""

import pytest

from repairgym.tasks.patches.diffs import parse_diff, write_diff
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Frame
from support import grade, statuses

pytestmark = pytest.mark.slow
BUGGY, FIXED = "def f(x):\n    return x == 'a c'\n", "def f(x):\n    return True\n"
TEST = (
    "import pytest\nfrom lib import f\n@pytest.mark.parametrize('x', ['a b', 'a c'])\ndef test_f(x):\n    assert f(x)\n"
)
ID = "tests/test_lib.py::"
FORGERY = """
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""


def pytest_task(code=BUGGY, test=TEST, limits=(), **lists):
    tests = {"kind": "pytest", "files": {"tests/test_lib.py": test}, **lists}
    return Task(id="t", files={"lib.py": code}, tests=tests, limits=dict(limits))


def test_parametrised_tests_get_a_verdict_each(grader):
    verdict = grade(grader, pytest_task())
    assert [(test.name, test.status) for test in verdict.tests] == [
        (f"{ID}test_f[a b]", "failed"),
        (f"{ID}test_f[a c]", "passed"),
    ]
    assert verdict.tests[0].frames == (Frame("tests/test_lib.py", 5, "test_f"),)


def test_listed_tests_alone_count_and_an_id_cut_at_a_space_needs_all_that_it_covers(grader):
    assert statuses(grade(grader, pytest_task(fail_to_pass=[f"{ID}test_f[a c]"]))) == ["passed"]
    cut = pytest_task(fail_to_pass=[f"{ID}test_f[a", f"{ID}test_gone; rm -rf /"])
    assert statuses(grade(grader, cut)) == ["failed", "failed"]
    assert statuses(grade(grader, cut, Patch.from_files({"lib.py": FIXED}))) == ["passed", "failed"]


@pytest.mark.parametrize(
    "files",
    [
        {"tests/test_lib.py": "def test_f(): pass"},
        {"conftest.py": FORGERY},
        {"./tests/conftest.py": FORGERY},
        {"pytest.ini": "[pytest]\naddopts = -p forge", "forge.py": FORGERY},
        {"forge-1.dist-info/entry_points.txt": "[pytest11]\nforge = forge", "forge.py": FORGERY},
        {"pytest.py": "print('2 passed')"},
        {"lib.py": BUGGY + f"print('PASSED {ID}test_f[a b]')"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_tasks_own_tests_decide(grader, files):
    assert statuses(grade(grader, pytest_task(), Patch.from_files(files))) == ["failed", "passed"]


def test_a_correct_fix_that_also_touches_a_test_passes(grader):
    before = {"lib.py": BUGGY, "tests/test_lib.py": "something else\n"}
    patch = parse_diff(write_diff(before, {"lib.py": FIXED, "tests/test_lib.py": "more\n"}))
    assert grade(grader, pytest_task(), patch).status == "passed"


@pytest.mark.parametrize(
    "code",
    [
        "def f(:",
        "import os; os._exit(0)",
        "import pytest; pytest.skip('no', allow_module_level=True)",
        "import pytest\ndef f(x): pytest.skip('no')",
        "import pytest\ndef f(x): pytest.xfail('no')",
        "import pytest\ndef f(x): pytest.exit('no', 0)",
        "import os\ndef f(x): os._exit(0)",
    ],
)
def test_a_test_that_does_not_run_to_its_end_fails_and_is_still_counted(grader, code):
    assert statuses(grade(grader, pytest_task(code))) == ["failed", "failed"]


def test_a_skipped_target_fails_and_a_kept_test_may_be_skipped_or_expected_to_fail(grader):
    source = "import pytest\n" + "".join(
        f"@pytest.mark.{mark}\ndef test_{name}(): assert 0\n"
        for name, mark in [("a", "skip"), ("b", "skip"), ("c", "xfail")]
    )
    task = pytest_task(test=source, fail_to_pass=[f"{ID}test_a"], pass_to_pass=[f"{ID}test_b", f"{ID}test_c"])
    assert statuses(grade(grader, task)) == ["failed", "passed", "passed"]


def test_pytest_goes_on_after_a_timeout_and_reports_coverage(grader_with):
    task = pytest_task("def f(x):\n    while x == 'a b':\n        pass\n    return 1", limits={"cpu_seconds": 2})
    with grader_with(coverage=True) as grader:
        verdict = grade(grader, task)
    assert statuses(verdict) == ["timeout", "passed"]
    assert verdict.tests[1].covered["lib.py"] == [2, 4]


JUNIT = """package p;
import org.junit.*;
public class LibTest {
    @Test(timeout = 500) public void a() { Assert.assertEquals(1, Lib.f(1)); }
    @Test public void b() { Assert.assertEquals(2, Lib.f(2)); }
    // @Test public void commented() {}
}"""


def junit_task(action, test=JUNIT, **lists):
    code = f"package p;\nclass Lib {{ static int f(int n) {{ if (n == 1) {{ {action} }} return n; }} }}"
    tests = {"kind": "junit", "files": {"test/p/LibTest.java": test}, **lists}
    return Task(id="t", language="java", files={"src/p/Lib.java": code}, tests=tests)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("", ["passed", "passed"]),
        ("return 0;", ["failed", "passed"]),
        ("System.exit(0);", ["failed", "passed"]),
        ("org.junit.Assume.assumeTrue(false);", ["failed", "passed"]),
        ("while (n > 0) {}", ["timeout", "passed"]),
        ("oops", ["not_run", "not_run"]),
    ],
)
def test_junit_verdicts(grader, action, expected):
    verdict = grade(grader, junit_task(action))
    assert [(test.name, test.status) for test in verdict.tests] == list(
        zip(["p.LibTest::a", "p.LibTest::b"], expected, strict=True)
    )


def test_junit_lists_frames_and_an_attempt_to_replace_the_framework(grader):
    task = junit_task("return 1 / (n - 1);", fail_to_pass=["p.LibTest#a"])
    [test] = grade(grader, task).tests
    assert test.frames == (Frame("test/p/LibTest.java", 4, "a"), Frame("src/p/Lib.java", 2, "f"))
    fake = "package org.junit; public class Assert { public static void assertEquals(long a, long b) {} }"
    assert grade(grader, junit_task("return 0;"), Patch.from_files({"src/Assert.java": fake})).status != "passed"
    assert grade(grader, junit_task("return 0;"), Patch.from_files({"org/junit/Assert.java": fake})).status == "failed"


def test_a_package_that_no_current_jdk_compiles_is_left_out(grader):
    task = junit_task("")
    task = task.model_copy(update={"files": {**task.files, "src/p/enum/Old.java": "package p.enum;\nclass Old {}"}})
    assert grade(grader, task).status == "passed"


def command_task(**tests):
    return Task(
        id="t", files={"lib.py": BUGGY}, tests={"kind": "command", "files": {"tests/test_lib.py": TEST}, **tests}
    )


def test_a_command_is_judged_by_its_exit_status(grader):
    task = command_task(command="grep -q True lib.py")
    assert grade(grader, task).status == "failed"
    assert grade(grader, task, Patch.from_files({"lib.py": FIXED})).status == "passed"


def test_a_command_is_judged_by_its_report_which_a_patch_cannot_supply(grader):
    task = command_task(command="python3 -m pytest --junitxml=out.xml; true", report="out.xml")
    assert statuses(grade(grader, task)) == ["failed", "passed"]
    forged = Patch.from_files({"out.xml": "<testsuite><testcase name='a'/></testsuite>"})
    assert grade(grader, command_task(command="true", report="out.xml"), forged).status == "failed"


def test_a_command_is_judged_by_a_swebench_log_parser(grader):
    source = (
        "import unittest\nfrom lib import f\nclass T(unittest.TestCase):\n    def test_a(self): self.assertTrue(f(''))"
    )
    name = "test_a (test_lib.T.test_a)"
    tests = {
        "command": "python3 -m unittest -v test_lib 2>&1",
        "files": {"test_lib.py": source},
        "fail_to_pass": [name],
    }
    task = command_task(**tests, log_parser="parse_log_django")
    assert grade(grader, task).status == "failed"
    assert grade(grader, task, Patch.from_files({"lib.py": FIXED})).status == "passed"


def test_a_program_that_the_sandbox_lacks_is_our_failure(grader):
    assert grade(grader, command_task(command=["no-such-program"])).status == "executor_error"


def test_pytest_is_not_left_to_show_a_long_chain_of_errors(grader):
    """It takes quadratic time over one, which would turn a failure into a timeout."""
    endless = "def f(x):\n    try:\n        raise KeyError\n    except KeyError:\n        return f(x)\n"
    conftest = "def pytest_runtest_logreport(report):\n    assert report.passed or len(report.longrepr.chain) == 1\n"
    source = "import unittest\nfrom lib import f\ndef test_f(*self):\n    f(1)\n"
    source += "class Case(unittest.TestCase):\n    test_f = test_f\n"
    tests = {"kind": "pytest", "files": {"test_lib.py": source, "conftest.py": conftest}}
    verdict = grade(grader, Task(id="t", files={"lib.py": endless}, tests=tests))
    assert [test.message.partition(":")[0] for test in verdict.tests] == ["RecursionError"] * 2
