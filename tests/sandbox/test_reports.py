"""A command's report or log is read as its runner meant it."""

import pytest

from repairgym.common import InputError
from repairgym.sandbox.grading.junit_xml import read_report
from repairgym.sandbox.grading.kinds import harbor
from repairgym.sandbox.log_parsers import without_noise
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import HarborTests, Task
from support import grade

GOOD = '<testcase name="a"/>'
REPORTS = {
    "a case beside a suite": (f'<testsuites><testsuite>{GOOD}</testsuite><testcase name="b"><failure/></testcase></testsuites>', {"a": True, "b": False}),
    "nested suites": ('<testsuite><testsuite><testsuite><testcase classname="c" name="b"><error/></testcase></testsuite></testsuite></testsuite>', {"c::b": False}),
    "a namespace": (f'<testsuite xmlns="urn:x">{GOOD}</testsuite>', {"a": True}),
    "colours": (f'<testsuite>{GOOD}<testcase name="b&#233;"><failure message="\x1b[1m&#27;&#x0;"/></testcase></testsuite>', {"a": True, "bé": False}),
    "a byte that is not UTF-8": (b'<testsuite><testcase name="a"><system-out>\xff</system-out></testcase></testsuite>', {"a": True}),
    "Latin-1": ('<?xml version="1.0" encoding="ISO-8859-1"?><testsuite><testcase name="é"/></testsuite>'.encode("latin-1"), {"é": True}),
    "UTF-16": (f'<?xml version="1.0" encoding="UTF-16"?><testsuite>{GOOD}</testsuite>'.encode("utf-16"), {"a": True}),
    "a mark and a blank line": (f'\ufeff\n<?xml version="1.0"?><testsuite>{GOOD}</testsuite>', {"a": True}),
    "odd times": ('<testsuite><testcase name="a" time="1,234.5"/><testcase name="b" time=""/><testcase name="c" time="nan"/></testsuite>', {"a": True, "b": True, "c": True}),
    "cases that did not run": ('<testsuite><testcase name="a" status="notrun"/><testcase name="b" status="run" result="suppressed"/><testcase name="c" status="run" result="completed"/></testsuite>', {"a": False, "b": False, "c": True}),
    "a failure in an attribute": ('<testsuite><testcase name="a" status="fail"/></testsuite>', {"a": False}),
    "a pass at the second try": ('<testsuite><testcase name="a"><flakyFailure/></testcase></testsuite>', {"a": True}),
    "a suite that did not load": (f'<testsuites><testsuite>{GOOD}</testsuite><testsuite name="s"><error/></testsuite><testsuite name="t" errors="1"/></testsuites>', {"a": True, "s": False, "t": False}),
    "a failure with no name": (f"<testsuite>{GOOD}<testcase/><testcase><error/></testcase></testsuite>", {"a": True, "out.xml": False}),
    "a report that is cut off": (f"<testsuite>{GOOD}<testc", {"out.xml": False}),
    "a bomb": ('<!DOCTYPE t [<!ENTITY e0 "xxxxxxxxxx">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9)) + "]><testsuite>&e9;</testsuite>", {"out.xml": False}),
}  # fmt: skip


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_is_read(name):
    report, passes = REPORTS[name]
    results = read_report("out.xml", report if isinstance(report, bytes) else report.encode())
    assert {result.name: result.status == "passed" for result in results} == passes


def test_a_programs_own_logging_is_not_taken_for_tests():
    real = {"t.py::test_a": "PASSED", "t.py::test_b": "FAILED", "broken.py": "ERROR"}
    assert without_noise(real | {"root:test_t.py:3": "ERROR", "connection": "ERROR"}) == real


def verdict_on(grader, code, reference=None, **tests):
    task = Task(id="t", files={"lib.py": "N = 1\n"}, reference=reference, tests={"kind": "command", **tests})
    return grade(grader, task, Patch.from_files({"lib.py": code}))


@pytest.mark.slow
@pytest.mark.parametrize("padding", [0, 50_000])
@pytest.mark.parametrize("listed", [[], ["test_n (test_lib.Case.test_n)"]])
def test_a_log_on_standard_error_is_read_whatever_else_is_there(grader, padding, listed):
    test = "import unittest, lib\nclass Case(unittest.TestCase):\n    def test_n(self): self.assertEqual(lib.N, 2)\n"
    tests = {"command": "python3 -m unittest -v", "log_parser": "parse_log_django", "files": {"test_lib.py": test}}
    noise = f"import atexit, sys\natexit.register(print, 'ERROR: no cache', '.' * {padding}, file=sys.stderr)\n"
    assert verdict_on(grader, noise + "N = 2", **tests, fail_to_pass=listed).status == "passed"
    assert verdict_on(grader, noise + "N = 3", **tests, fail_to_pass=listed).status == "failed"


@pytest.mark.slow
def test_a_command_that_fails_with_a_clean_report_passes_only_if_the_references_does_too(grader):
    tests = {"command": f"echo '<testsuite>{GOOD}</testsuite>' >out.xml; grep -q 2 lib.py", "report": "out.xml"}
    assert verdict_on(grader, "N = 3", **tests).status == "failed"
    assert verdict_on(grader, "N = 3", {"lib.py": "N = 2"}, **tests).status == "failed"
    assert verdict_on(grader, "N = 3", {"lib.py": "N = 4"}, **tests).status == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status"),
    [("exports.n = 2", "passed"), ("exports.n = 3", "failed"), ("oops(", "failed"), ("process.exit(0)", "failed")],
)
def test_nodes_cases_outside_a_suite_count(grader, code, status):
    test = "const lib = require('./lib.js')\nrequire('node:test')('n', () => require('assert').equal(lib.n, 2))"
    other = "const { describe, it } = require('node:test')\ndescribe('other', () => { it('holds', () => {}) })"
    command = "node --test --test-reporter=junit --test-reporter-destination=out.xml a.test.js b.test.js; true"
    tests = {
        "kind": "command",
        "command": command,
        "report": "out.xml",
        "files": {"a.test.js": test, "b.test.js": other},
    }
    task = Task(id="t", language="javascript", files={"lib.js": "exports.n = 1"}, tests=tests)
    assert grade(grader, task, Patch.from_files({"lib.js": code})).status == status


def test_a_harbor_tasks_tests_are_bounded(tmp_path):
    with open(tmp_path / "test.sh", "wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(InputError, match="more than 256 MB"):
        harbor.run(None, HarborTests(folder=str(tmp_path)))
