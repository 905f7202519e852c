"""A repair of a task that we made must break no sound test of its project."""

import pytest
from pydantic import ValidationError

from repairgym.rewards.rules import share_credited
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks import Patch, Submission, Task, Verdict
from repairgym.tasks import TestResult as Result
from repairgym.tasks.making.check import find_weak
from repairgym.tasks.making.whole_suite import Batch, WholeSuite, listed_only
from repairgym.tasks.projects.runners import within_testpaths
from repairgym.tasks.task import Repository
from support import git_repository, grade

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("module_cache")]
RIGHT = "def is_even(n):\n    return n % 2 == 0\n\n\ndef twice(n):\n    return 2 * n\n"
BUGGY = RIGHT.replace("== 0", "== 1").replace("2 * n", "2 + n")
OTHER_WAY = RIGHT.replace("n % 2 == 0", "not n % 2")
OWN = "from sums import *\ndef test_odd():\n    assert not is_even(3)\ndef test_twice():\n    assert twice(3) == 6\n"
FILES = {
    "sums.py": RIGHT,
    "words.py": "def shout(text):\n    return text.upper()\n",
    "tests/test_sums.py": OWN + "def test_even():\n    assert is_even(4)\ndef test_never():\n    assert False\n",
    "tests/test_absent.py": "import absent\n",
    "tests/test_hang.py": "def test_hang():\n    while True:\n        pass\n",
    "tests/words/test_sums.py": "from words import shout\ndef test_shout():\n    assert shout('a') == 'A'\n",
}
BROKEN = {"words.py": "def shout(text):\n    raise ValueError\n"}


@pytest.fixture(scope="module")
def grader():
    with LocalGrader(SandboxConfig(slots=1, max_timeouts=1)) as grader:
        yield grader


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """It is as an earlier release stored it, without `whole_suite`."""
    return Task(
        id="shop-0123456789/sums.py/bug-1",
        files={"sums.py": BUGGY},
        reference={"sums.py": RIGHT},
        repository={"path": str(git_repository(tmp_path_factory.mktemp("shop") / "shop", FILES))},
        tests={"kind": "pytest", "fail_to_pass": [f"tests/test_sums.py::test_{name}" for name in ("odd", "twice")]},
        limits={"cpu_seconds": 2},
    )


def broken_by(grader, task, files):
    verdict = grade(grader, task, Patch.from_files(files))
    broken = [test.name.rpartition("::")[2] for test in verdict.tests[len(task.tests.listed) :]]
    return verdict.status, broken, share_credited(task, verdict, "fixed")


def test_tests_that_fail_or_hang_with_the_reference_are_not_required(grader, task):
    assert broken_by(grader, task, {"sums.py": OTHER_WAY}) == ("passed", [], 1)


def test_a_gutted_function_fails_unless_the_task_says_otherwise(grader, task):
    gutted = {"sums.py": RIGHT.replace("n % 2 == 0", "False")}
    assert broken_by(grader, task, gutted) == ("failed", ["test_even"], 0)
    assert broken_by(grader, listed_only(task), gutted)[0] == "passed"


def test_a_shortcut_that_only_the_rest_of_the_suite_catches_does_not_make_a_task_weak(grader, task):
    tests = task.tests.model_copy(update={"fail_to_pass": task.tests.fail_to_pass[:1]})
    one_bug = task.model_copy(update={"files": {"sums.py": RIGHT.replace("== 0", "== 1")}, "tests": tests})
    checks = find_weak([listed_only(one_bug), one_bug], grader, grader.tree_of)
    assert [check.finding for check in checks] == ["weak", "sound"]


def test_damage_to_another_module_fails_even_if_its_test_is_edited(grader, task):
    files = {"sums.py": RIGHT, **BROKEN, "tests/words/test_sums.py": "def test_shout():\n    pass\n"}
    assert broken_by(grader, task, files) == ("failed", ["test_shout"], 0)


def test_a_partial_repair_keeps_its_credit_only_if_it_breaks_nothing(grader, task):
    half = {"sums.py": RIGHT.replace("== 0", "== 1")}
    assert broken_by(grader, task, half) == ("failed", [], 0.5)
    assert broken_by(grader, task, half | BROKEN) == ("failed", ["test_shout"], 0)


def test_cases_that_are_named_after_the_code_may_get_other_names(grader, task, tmp_path):
    each = """import pytest, sums
@pytest.mark.parametrize("number, name", list(enumerate(name for name in dir(sums) if "__" not in name)))
def test_each(number, name):
    assert getattr(sums, name)(2)
"""
    files = {"sums.py": RIGHT, "tests/test_sums.py": OWN, "tests/test_each.py": each}
    task = task.model_copy(update={"repository": Repository(path=str(git_repository(tmp_path / "shop", files)))})
    assert broken_by(grader, task, {"sums.py": f"{RIGHT}\nadd_one = (1).__add__\n"})[0] == "passed"
    broken = RIGHT.replace("n % 2 == 0", "False")
    assert broken_by(grader, task, {"sums.py": f"{broken}\nadd_one = (1).__add__\n"})[0] == "failed"


def test_doctests_and_modules_with_the_projects_own_names_are_part_of_the_suite(grader, task, tmp_path):
    def function(name, value, example):
        return f'def {name}():\n    """\n    >>> {name}()\n    {example}\n    """\n    return {value}\n'

    source = {name: function(name, 1, 1) for name in ("one", "_helper")} | {"stale": function("stale", 1, 2)}
    source |= {name: f"def {name}():\n    return 1\n" for name in ("told", "checked")}
    files = {"sums.py": RIGHT, "tests/test_sums.py": OWN, "src/shop/__init__.py": "".join(source.values())}
    files["setup.cfg"] = "[tool:pytest]\naddopts = --doctest-modules\npython_files =\n  test_*.py\n  check_*.py\n"
    files["README.rst"] = ">>> import shop\n>>> shop.told()\n1\n"
    files["tests/check_shop.py"] = "import shop\ndef test_checked():\n    assert shop.checked() == 1\n"
    task = task.model_copy(update={"repository": Repository(path=str(git_repository(tmp_path / "shop", files)))})

    def broken(**changes):
        return broken_by(grader, task, {"sums.py": RIGHT, "src/shop/__init__.py": "".join((source | changes).values())})

    assert broken(_helper="", stale=function("stale", 3, 3)) == ("passed", [], 1)
    assert broken(one=function("one", 2, 2)) == ("failed", ["test_doctest[shop.one]"], 0)
    assert broken(told="") == ("failed", ["test_doctest[README.rst]"], 0)
    assert broken(checked="") == ("failed", ["test_checked"], 0)


def test_a_command_gets_every_module_that_it_can_load(grader, tmp_path):
    runner = """import runpy, sys
cases = {name: test for path in sys.argv[1:] for name, test in runpy.run_path(path)["CASES"].items()}
rows = [f'<testcase name="{name}">{"" if test() else "<failure/>"}</testcase>' for name, test in cases.items()]
open("out.xml", "w").write(f"<testsuite>{''.join(rows)}</testsuite>")"""
    files = {"run.py": runner, "sums.py": BUGGY, "words.py": FILES["words.py"], "test/a.py": "import absent"}
    files["test/b.py"] = "import sums\nCASES = {'twice': lambda: sums.twice(3) == 6}"
    files["test/c.py"] = "import words\nCASES = {'shout': lambda: words.shout('a') == 'A'}"
    tests = {"kind": "command", "command": "python3 run.py $TEST_FILES", "report": "out.xml", "whole_suite": True}
    task = Task(
        id="t",
        reference={"sums.py": RIGHT},
        repository={"path": str(git_repository(tmp_path / "shop", files))},
        tests=tests | {"fail_to_pass": ["twice"], "env": {"TEST_FILES": "test/b.py"}},
    )
    assert broken_by(grader, task, {"sums.py": OTHER_WAY})[0] == "passed"
    assert broken_by(grader, task, {"sums.py": RIGHT, "words.py": "shout = str\n"}) == ("failed", ["shout"], 0)


@pytest.mark.parametrize(
    ("with_repair", "with_reference", "status"),
    [("F" * 9, "P" * 9, "failed"), ("FFFPFFP", "P" * 9, "passed"), ("F" * 9, "PPFPF", "passed")],
)
def test_a_flaky_test_fails_no_repair(task, with_repair, with_reference, status):
    repair, listed = Patch.from_files({"sums.py": OTHER_WAY}), Verdict.of([Result("own", "passed")])
    outcomes = {True: iter(with_repair), False: iter(with_reference)}

    def judge(submission: Submission):
        outcome = next(outcomes[submission.patch == repair])
        return Verdict.of([Result("test_x.py::test", "passed" if outcome == "P" else "failed")])

    suite = WholeSuite(task, {"test_x.py": ""}, judge)
    assert suite.check(repair, listed, [Batch(("test_x.py",), ("test_x.py::test",))]).status == status


@pytest.mark.parametrize(("later", "status"), [("passed", "passed"), ("failed", "failed")])
def test_a_test_that_has_begun_to_time_out_with_the_reference_decides_nothing(task, later, status):
    repair, listed = Patch.from_files({"sums.py": OTHER_WAY}), Verdict.of([Result("own", "passed")])

    def judge(submission: Submission):
        names = submission.task.tests.fail_to_pass
        if "slow" in names:
            return Verdict.of(Result(name, "timeout" if name == "slow" else "not_run") for name in names)
        return Verdict.of(Result(name, later if submission.patch == repair else "passed") for name in names)

    suite = WholeSuite(task, {"test_x.py": ""}, judge)
    assert suite.check(repair, listed, [Batch(("test_x.py",), ("slow", "later"))]).status == status


def test_other_tasks_keep_to_their_lists(task):
    assert not task.model_copy(update={"id": "owner__shop-12"}).needs_whole_suite
    with pytest.raises(ValidationError, match="whole_suite: it needs a repository"):
        Task(id="t", files={"a.py": ""}, tests={"kind": "pytest", "files": {"test_a.py": ""}, "whole_suite": True})


def test_the_suite_keeps_to_the_projects_testpaths(grader, task, tmp_path):
    files = {**FILES, "pytest.ini": "[pytest]\ntestpaths = tests/test_sums.py\n"}
    task = task.model_copy(update={"repository": Repository(path=str(git_repository(tmp_path / "shop", files)))})
    assert broken_by(grader, task, {"sums.py": RIGHT, **BROKEN}) == ("passed", [], 1)
    assert broken_by(grader, task, {"sums.py": RIGHT.replace("n % 2 == 0", "False")}) == ("failed", ["test_even"], 0)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"pyproject.toml": '[tool.pytest.ini_options]\r\ntestpaths = [\r\n  "lib/",  # All.\r\n]\r\n'}, "ab"),
        ({"setup.cfg": "[tool:pytest]\ntestpaths =\n  ./bench\n  lib/*/test_a.py\nxfail_strict = true\n"}, "ac"),
        ({"pytest.ini": "[pytest]\ntestpaths = **/tests\n", "tox.ini": "[pytest]\ntestpaths = bench\n"}, "a"),
        ({"tox.ini": "[pytest]\ntestpaths = . lib\n"}, "abc"),
        ({"tox.ini": "[pytest]\ntestpaths = gone\n"}, "abc"),
        ({}, "abc"),
    ],
)
def test_testpaths_are_read_as_pytest_reads_them(settings, kept):
    modules = ["lib/tests/test_a.py", "lib/test_b.py", "bench/test_c.py"]
    assert "".join(path[-4] for path in within_testpaths(modules, settings)) == kept


def test_a_test_that_needs_another_counts_against_a_partial_repair(grader, task, tmp_path):
    pair = "import words\nsaid = []\ndef test_say():\n    said.append('a')\n"
    pair += "def test_said():\n    assert words.shout(said[0]) == 'A'\n"
    files = {"sums.py": RIGHT, "words.py": FILES["words.py"], "tests/test_sums.py": OWN, "tests/test_pair.py": pair}
    task = task.model_copy(update={"repository": Repository(path=str(git_repository(tmp_path / "shop", files)))})
    assert broken_by(grader, task, {"sums.py": RIGHT.replace("== 0", "== 1"), **BROKEN}) == ("failed", ["test_said"], 0)
