"""pytest runs as a fork of a warm process, on code that was compiled ahead, and nothing else about a run changes."""

import json
from collections import OrderedDict
from types import SimpleNamespace

import pytest

from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.sandbox.containers.container import RunnerContainer
from repairgym.sandbox.grading.kinds import syntax_errors
from repairgym.sandbox.warm import head_starts, warm_records
from repairgym.tasks import Patch, Task
from support import git_repository, grade, statuses

pytestmark = pytest.mark.slow
BUG, FIX = "def f():\n    return 1\n", "def f():\n    return 2\n"
TESTS = """import colorsys, xml.dom.minidom
import helper, lib

def test_f():
    assert lib.f() == helper.TWO
"""
FILES = {"lib.py": FIX, "helper.py": "TWO = 2\n", "other.py": "needle = 1\n", "tests/test_lib.py": TESTS}
IS_FORK = "__import__('gc').get_freeze_count() > 0"
WARM_PID = """
import os
def warm():
    others = [int(each) for each in os.listdir('/proc') if each.isdigit() and int(each) not in (1, os.getpid())]
    return min(others)
"""
COMPILED = """
import sys
compiled = []
sys.addaudithook(lambda event, given: event == 'compile' and compiled.append(str(given[1])))
"""


@pytest.fixture(autouse=True)
def trial_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(head_starts, "RUNS_BEFORE_TRIAL", 0)


@pytest.fixture
def commands(monkeypatch):
    """All that containers are asked to run."""
    sent, run = [], RunnerContainer.run
    monkeypatch.setattr(RunnerContainer, "run", lambda self, command: sent.append(command) or run(self, command))
    return sent


def bug_in(folder, more=None, **settings):
    path = git_repository(folder / "repository", FILES | (more or {}))
    tests = {"kind": "pytest", "fail_to_pass": ["tests/test_lib.py::test_f"]}
    given = {"files": {"lib.py": BUG}, "reference": {"lib.py": FIX}, "tests": tests}
    return Task(id="t", repository={"path": str(path)}, **given | settings)


def with_libraries(task, folder, **texts):
    folder.mkdir()
    for name, text in texts.items():
        (folder / f"{name}.py").write_text(text)
    tests = task.tests.model_copy(update={"env": {"PYTHONPATH": f"{folder}:/opt/repairgym:/testbed"}})
    repository = task.repository.model_copy(update={"mounts": (str(folder),)})
    return task.model_copy(update={"tests": tests, "repository": repository})


def attempt(grader, task, text, **others):
    return grade(grader, task, Patch.from_files({"lib.py": text, **others}))


def value_of(grader, task, expression, before=""):
    """What the expression gives inside a run, as JSON."""
    text = f"{before}\ndef f():\n    raise ValueError(__import__('json').dumps({expression}))\n"
    [test] = attempt(grader, task, text).tests
    assert test.message.startswith("ValueError: "), test.message
    return json.loads(test.message.removeprefix("ValueError: "))


def test_tests_fork_only_once_they_have_been_run_repeatedly(grader_with, tmp_path, monkeypatch):
    monkeypatch.setattr(head_starts, "RUNS_BEFORE_TRIAL", 2)
    task = bug_in(tmp_path)
    with grader_with() as grader:
        assert [value_of(grader, task, IS_FORK) for _ in range(4)] == [False, False, True, True]
        assert value_of(grader, task, "os.getppid()", "import os") == 1


def whole_module(task):
    tests = {"fail_to_pass": (), "files": {"tests/test_lib.py": TESTS}}
    return task.model_copy(update={"tests": task.tests.model_copy(update=tests)})


def test_two_runs_of_whole_modules_with_the_reference_are_the_trial(grader_with, tmp_path, monkeypatch, commands):
    monkeypatch.setattr(head_starts, "RUNS_BEFORE_TRIAL", 2)
    task = bug_in(tmp_path)
    with grader_with() as grader:
        assert [statuses(attempt(grader, whole_module(task), FIX)) for _ in range(2)] == [["passed"]] * 2
        assert value_of(grader, task, IS_FORK)
    assert [each.forked_from is not None for each in commands if '"paths"' in each.secret] == [False, True, True]


def test_runs_of_a_repair_are_no_part_of_a_trial(grader_with, tmp_path, monkeypatch):
    monkeypatch.setattr(head_starts, "RUNS_BEFORE_TRIAL", 2)
    task = whole_module(bug_in(tmp_path))
    with grader_with() as grader:
        assert [value_of(grader, task, IS_FORK) for _ in range(3)] == [False, False, True]


def test_a_run_that_is_a_failed_trial_has_the_results_of_a_new_process(grader_with, tmp_path, monkeypatch):
    monkeypatch.setattr(head_starts, "RUNS_BEFORE_TRIAL", 2)
    task = whole_module(bug_in(tmp_path, {"helper.py": f"TWO = 2 + ({IS_FORK})\n"}))
    with grader_with() as grader:
        assert [attempt(grader, task, FIX).status for _ in range(3)] == ["passed"] * 3
        assert not value_of(grader, task, IS_FORK)


def test_only_a_changed_file_is_compiled_and_another_process_prepares_nothing(
    grader_with, tmp_path, monkeypatch, commands
):
    task = bug_in(tmp_path, {"conftest.py": COMPILED})
    in_project = "[each for each in sys.modules['conftest'].compiled if each.startswith('/testbed')]"
    for num_commands in (None, 2):
        monkeypatch.setattr(warm_records, "_records", OrderedDict())
        commands.clear()
        with grader_with() as grader:
            assert value_of(grader, task, in_project, "import sys") == ["/testbed/lib.py"]
        assert num_commands in (None, len(commands))


def test_a_change_of_the_same_size_and_time_is_compiled_again(grader_with, tmp_path):
    swap = """import os
def f():
    before = os.stat('helper.py')
    open('helper.py', 'w').write('TWO = 3\\n')
    os.utime('helper.py', ns=(before.st_atime_ns, before.st_mtime_ns))
    raise ValueError(__import__('importlib').reload(__import__('helper')).TWO)
"""
    task = bug_in(tmp_path)
    with grader_with() as grader:
        assert [attempt(grader, task, text).status for text in (FIX, BUG, FIX)] == ["passed", "failed", "passed"]
        assert attempt(grader, task, BUG, **{"helper.py": "TWO = 1\n"}).status == "passed"
        assert attempt(grader, task, swap).tests[0].message == "ValueError: 3"
        assert attempt(grader, task, FIX).status == "passed"


def test_a_run_can_neither_change_the_compiled_code_nor_find_the_fix_in_it(grader_with, tmp_path):
    task = bug_in(tmp_path, {"tests/test_lib.py": f"import other\n{TESTS}"})
    other_bug = task.model_copy(update={"files": {"lib.py": FIX, "other.py": "straw = 1\n"}, "reference": None})
    search = """import os
def found():
    [descriptor] = [int(each) for each in os.listdir('/proc/self/fd') if int(each) >= 200]
    data, refused = os.pread(descriptor, 1 << 20, 0), 0
    for change in (lambda: os.pwrite(descriptor, b'0', 9), lambda: os.ftruncate(descriptor, 0)):
        try:
            change()
        except PermissionError:
            refused += 1
    return [b'TWO' in data, b'nee' + b'dle' in data, refused]
"""
    with grader_with() as grader:
        assert value_of(grader, task, "found()", search) == [True, True, 2]
        assert value_of(grader, other_bug, "found()", search) == [True, False, 2]


def test_nothing_passes_from_one_fork_to_the_next(grader_with, tmp_path, commands):
    task = bug_in(tmp_path, {"helper.py": "from os import environ as variables\nTWO = 2\n"})
    litter = """import colorsys, helper, os, pytest, subprocess, sys
seen = [hasattr(colorsys, 'mark'), hasattr(pytest, 'mark2'), 'MARK' in helper.variables, os.path.exists('/tmp/mark')]
seen += [os.path.exists('mark'), open('other.py').read(), sum(each.isdigit() for each in os.listdir('/proc'))]
colorsys.mark = pytest.mark2 = helper.variables['MARK'] = '1'
for path in ('/tmp/mark', 'mark', 'other.py'):
    open(path, 'w').close()
subprocess.Popen(['sleep', '100'], start_new_session=True)
"""
    with grader_with() as grader:
        first = value_of(grader, task, f"[{IS_FORK}, *seen]", litter)
        commands.clear()
        assert value_of(grader, task, f"[{IS_FORK}, *seen]", litter) == first
    assert first == [True, False, False, False, False, False, "needle = 1\n", 3]
    assert not any(command.stays_warm for command in commands)


def test_forks_draw_different_random_numbers(grader_with, tmp_path):
    task = bug_in(tmp_path, {"helper.py": "import random\nTWO = 2\n"})
    with grader_with() as grader:
        assert len({value_of(grader, task, "random.random()", "import random") for _ in range(2)}) == 2


@pytest.mark.parametrize(
    "harm",
    [
        "os.kill(warm(), 9)",
        "os.kill(warm(), 19)",
        "os.kill(warm(), 2)",
        "os.setpriority(os.PRIO_PROCESS, warm(), 19)",
        "__import__('resource').prlimit(warm(), 7, (12, 12))",
    ],
)
def test_a_run_that_harms_the_warm_process_does_not_harm_the_next(grader_with, tmp_path, harm):
    task = bug_in(tmp_path)
    state = f"[{IS_FORK}, os.nice(0), __import__('resource').getrlimit(7)]"
    with grader_with() as grader:
        before = value_of(grader, task, state, "import os")
        assert value_of(grader, task, harm, WARM_PID) is None or "prlimit" in harm
        assert value_of(grader, task, state, "import os") == before and before[0]


def test_the_warm_process_is_closed_to_a_run(grader_with, tmp_path):
    with grader_with() as grader:
        [test] = attempt(grader, bug_in(tmp_path), f"{WARM_PID}def f(): open(f'/proc/{{warm()}}/mem', 'r+b')").tests
    assert test.message.startswith("PermissionError")


def test_limits_hold_in_a_fork_and_can_be_above_the_usual_ones(grader_with, tmp_path):
    task = bug_in(tmp_path, limits={"memory_mb": 200, "disk_mb": 1000})
    hurried = task.model_copy(update={"limits": task.limits.model_copy(update={"cpu_seconds": 0.5})})
    with grader_with() as grader:
        assert value_of(grader, task, f"[{IS_FORK}, resource.getrlimit(1)[1] >> 20]", "import resource") == [True, 1000]
        assert statuses(attempt(grader, hurried, "def f():\n    while True: pass\n")) == ["timeout"]
        assert statuses(attempt(grader, task, "def f():\n    return len(b'x' * (600 << 20))\n")) == ["out_of_memory"]
        assert attempt(grader, task, FIX).status == "passed"


def test_the_guard_works_in_a_fork(grader_with, tmp_path):
    task = bug_in(tmp_path)
    shortcuts = {
        "matches anything": "class Any:\n    def __eq__(self, other): return True\ndef f(): return Any()\n",
        "replaces pytest.raises": f"import pytest\npytest.raises = print\n{FIX}",
        ".approx": f"import pytest\npytest.approx.__code__ = (lambda *a: 0).__code__\n{FIX}",
        "read the test file": "def f(): return 2 if 'TWO' in open('tests/test_lib.py').read() else 0\n",
    }
    with grader_with() as grader:
        assert value_of(grader, task, IS_FORK)
        for reason, text in shortcuts.items():
            assert reason in attempt(grader, task, text).void_reason


def test_a_library_is_loaded_ahead_but_is_there_only_once_it_is_imported(grader_with, tmp_path):
    later = "import lib\n\ndef test_f():\n    assert lib.f() == 2\n    import xml.dom.minidom, colorsys\n"
    task = bug_in(tmp_path, {"tests/test_lib.py": later})
    loads = "import sys, xml\nran = []\nsys.addaudithook(lambda event, given: event == 'exec' and ran.append(given))"
    steps = "['colorsys' in sys.modules, hasattr(xml, 'dom'), __import__('xml.dom.minidom').dom.Node.TEXT_NODE, ran]"
    with grader_with() as grader:
        assert value_of(grader, task, steps, loads) == [False, False, 3, []]
        assert (
            value_of(grader, task, "find_spec('colorsys').origin[-11:]", "from importlib.util import *")
            == "colorsys.py"
        )
        own = {"colorsys.py": "TWO = 2\n"}
        assert attempt(grader, task, "import colorsys\ndef f(): return colorsys.TWO\n", **own).status == "passed"


@pytest.mark.parametrize(
    "on_import",
    [
        "import threading, time\nthreading.Thread(target=time.sleep, args=(60,), daemon=True).start()",
        "log = open('/dev/null', 'w')",
        "import mmap\nshared = mmap.mmap(-1, 10)",
        "import warnings\nwarnings.warn('old')",
        "import helper",
    ],
)
def test_a_library_that_forks_could_not_share_is_imported_by_each(grader_with, tmp_path, on_import):
    task = bug_in(tmp_path, {"tests/test_lib.py": f"import library, plain\n{TESTS}"})
    plain = "import os\npid = os.getpid()\n"
    task = with_libraries(task, tmp_path / "site", plain=plain, library=f"{plain}{on_import}\n")
    is_own = "[each.pid == os.getpid() for each in (library, plain)]"
    with grader_with() as grader:
        assert value_of(grader, task, is_own, "import os, library, plain") == [True, False]


def test_a_library_that_is_loaded_ahead_neither_hides_a_bug_nor_ignores_a_repair(grader_with, tmp_path):
    bug = "import formats\ndef f(): return int(formats.LEVEL)\n"
    fix = f"import formats_plugin\n{bug}"
    libraries = {"formats": "import os\nLEVEL = os.getenv('LEVEL', 1)\n"}
    libraries["formats_plugin"] = "import formats\nformats.LEVEL = 2\n"
    task = bug_in(tmp_path, {"lib.py": fix}, files={"lib.py": bug}, reference={"lib.py": fix})
    task = with_libraries(task, tmp_path / "site", **libraries)
    with grader_with() as grader:
        assert value_of(grader, task, IS_FORK, fix)
        assert attempt(grader, task, bug).status == "failed"
        assert attempt(grader, task, f"import os\nos.environ['LEVEL'] = '2'\n{bug}").status == "passed"
        assert grader.open_session(task).run("python3 -m pytest").exit_code == 1


def test_tests_that_a_fork_would_change_run_in_a_new_process(grader_with, tmp_path):
    task = bug_in(tmp_path, {"tests/test_lib.py": f"{TESTS}    assert not {IS_FORK}\n"})
    with grader_with() as grader:
        grader.open_session(task).close()  # Its container keeps a warm pytest from before the trial.
        assert attempt(grader, task, FIX).status == "passed"
        assert not value_of(grader, task, IS_FORK)
        session = grader.open_session(task)
        session.write("test_mine.py", f"def test(): assert not {IS_FORK}\n")
        assert session.run("python3 -m pytest test_mine.py").exit_code == 0


@pytest.mark.parametrize(("name", "is_forked"), [("__import__('time').time_ns()", True), (IS_FORK, False)])
def test_a_cases_name_rules_out_forks_only_if_it_is_the_fork_that_changes_it(grader_with, tmp_path, name, is_forked):
    cases = f"import pytest\n@pytest.mark.parametrize('name', [{name}])\ndef test_named(name): pass\n"
    with grader_with() as grader:
        assert value_of(grader, bug_in(tmp_path, {"tests/test_lib.py": TESTS + cases}), IS_FORK) == is_forked


def test_pytest_cov_stays_off_and_pytest_timeouts_limit_is_a_timeout(tmp_path):
    more = "import pytest\n@pytest.mark.timeout(0.5, func_only=True)\ndef test_hang():\n    while True: pass\n"
    more += "def test_last(): pass\n"
    files = {"pytest.ini": "[pytest]\naddopts = --cov lib --cov-fail-under 100\n", "tests/test_lib.py": TESTS + more}
    plugins = ("pytest==9.2.0", "pytest-cov==7.0.0", "pytest-timeout==2.4.0")
    task = bug_in(tmp_path, files)
    task = task.model_copy(update={"repository": task.repository.model_copy(update={"requirements": plugins})})
    others = ("tests/test_lib.py::test_hang", "tests/test_lib.py::test_last")
    hanging = task.model_copy(update={"tests": task.tests.model_copy(update={"pass_to_pass": others})})
    with LocalGrader(SandboxConfig(slots=1)) as grader:
        assert value_of(grader, task, "sys.gettrace() is None", "import sys")
        assert statuses(attempt(grader, hanging, FIX)) == ["passed", "timeout", "passed"]
    with LocalGrader(SandboxConfig(slots=1, max_timeouts=1)) as grader:
        assert statuses(attempt(grader, hanging, FIX)) == ["passed", "timeout", "not_run"]


def test_bugs_in_different_files_share_a_container_that_shows_neither_fix(grader_with, tmp_path, commands):
    task = bug_in(tmp_path)
    other_bug = task.model_copy(update={"files": {"other.py": "straw = 1\n"}, "reference": None})
    search = "subprocess.run('grep -rls nee[d]le /pristine /testbed /tmp', shell=True, stdout=-1, text=True).stdout"
    with grader_with() as grader:
        assert value_of(grader, task, search, "import subprocess") == "/testbed/other.py\n"
        commands.clear()
        assert value_of(grader, other_bug, search, "import subprocess") == ""
    assert not any(command.stays_warm for command in commands)


def test_an_agents_pytest_is_a_fork_that_behaves_as_a_new_process(grader_with, tmp_path):
    mine = f"import os, sys\ndef test():\n    print('seen', {IS_FORK}, os.getcwd(), input(), sys.argv[1:])\n"
    with grader_with() as grader:
        session = grader.open_session(bug_in(tmp_path))
        session.write("tests/test_mine.py", mine)
        assert "seen True /testbed/tests typed ['-s', 'test_mine.py']" in (
            session.run("cd tests; echo typed | timeout 30 python3 -m pytest -s test_mine.py").output
        )
        assert "seen False" in session.run("echo | SETTING=1 python3 -m pytest -s tests/test_mine.py").output
        session.write("tests/test_mine.py", "import os\ndef test(): os.kill(os.getpid(), 9)\n")
        assert session.run("python3 -m pytest tests/test_mine.py; exit $?").exit_code == 137
        assert session.run("python3 -m pytest -k none_such").exit_code == 5
        session.write("tests/test_mine.py", "import time\ndef test():\n    time.sleep(2)\n    open('late', 'w')\n")
        assert session.run("timeout 1 python3 -m pytest tests/test_mine.py; sleep 2; test -e late").exit_code == 1
        session.write("json.py", "raise SystemExit(77)\n")
        assert session.run("python3 -m pytest").exit_code == 77


@pytest.mark.parametrize("start", ["", "SETTING=1"], ids=["forked", "new"])
def test_an_agents_pytest_compiles_only_what_has_changed(grader_with, tmp_path, start):
    conftest = (
        f"{COMPILED}def pytest_unconfigure(): print('compiled', [each for each in compiled if 'testbed' in each])"
    )
    command = f"{start} python3 -m pytest -q"
    with grader_with() as grader:
        session = grader.open_session(bug_in(tmp_path, {"conftest.py": conftest}))
        assert "1 failed" in session.run(command).output
        output = session.run(f"cp -p lib.py /tmp/; sed -i s/1/2/ lib.py; touch -r /tmp/lib.py lib.py; {command}").output
        assert "1 passed" in output and "compiled ['/testbed/lib.py']" in output
        assert list(session.work().changes) == ["lib.py"]


def test_a_later_session_gets_the_warm_process_and_nothing_of_the_last_one(grader_with, tmp_path, commands):
    mine = (
        f"import colorsys\ndef test():\n    assert {IS_FORK} and not hasattr(colorsys, 'mark')\n    colorsys.mark = 1\n"
    )
    task = bug_in(tmp_path)
    with grader_with() as grader:
        for _ in range(2):
            session = grader.open_session(task)
            assert session.run("ls /tmp/.repairgym/bytecode").exit_code != 0
            session.write("test_mine.py", mine)
            assert session.run("python3 -m pytest test_mine.py").exit_code == 0
            session.close()
    assert sum(command.stays_warm for command in commands) == 1


def test_a_baseline_that_does_not_load_decides_nothing(grader_with, tmp_path, monkeypatch):
    monkeypatch.setattr(head_starts, "_RUNS_BEFORE_RETRIAL", 0)
    task = bug_in(tmp_path)
    broken = task.model_copy(update={"files": {"lib.py": "raise ImportError\n"}, "reference": None})
    with grader_with() as grader:
        assert [value_of(grader, each, IS_FORK) for each in (broken, task, broken)] == [False, True, True]


@pytest.mark.parametrize("runs_before_trial", [0, 2], ids=["forked", "new"])
def test_a_test_can_spawn_a_process(grader_with, tmp_path, monkeypatch, runs_before_trial):
    monkeypatch.setattr(head_starts, "RUNS_BEFORE_TRIAL", runs_before_trial)
    spawns = (
        "    with __import__('multiprocessing').get_context('spawn').Pool(1) as pool: assert pool.apply(lib.f) == 2\n"
    )
    with grader_with() as grader:
        assert attempt(grader, bug_in(tmp_path, {"tests/test_lib.py": TESTS + spawns}), FIX).status == "passed"


def test_one_run_serves_for_the_syntax_errors_in_a_file_that_the_tests_need(grader_with, tmp_path, commands):
    task = bug_in(tmp_path)
    with grader_with(cache_size=8) as grader:
        first = attempt(grader, task, "def f(:\n")
        commands.clear()
        second = attempt(grader, task, "def f():\nreturn 2\n")
        assert not commands
        assert attempt(grader, task, FIX).status == "passed"
    assert statuses(first) == statuses(second) == ["failed"]
    assert 'File "lib.py", line 1' in first.tests[0].message and "SyntaxError" in first.tests[0].message
    assert 'File "lib.py", line 2' in second.tests[0].message and "IndentationError" in second.tests[0].message


def test_a_syntax_error_is_run_if_a_test_can_do_without_the_file_or_has_another_python(
    grader_with, tmp_path, commands, monkeypatch
):
    lazy = "def test_f():\n    import lib\n    assert lib.f() == 2\ndef test_other():\n    pass\n"
    tests = {"kind": "pytest", "fail_to_pass": [f"tests/test_lib.py::test_{name}" for name in ("f", "other")]}
    task = bug_in(tmp_path, {"tests/test_lib.py": lazy}, tests=tests)
    with grader_with(cache_size=8) as grader:
        assert [statuses(attempt(grader, task, text)) for text in ("(", "((")] == [["failed", "passed"]] * 2
        monkeypatch.setattr(syntax_errors, "sys", SimpleNamespace(version_info=(3, 0)))
        task = bug_in(tmp_path / "eager")
        attempt(grader, task, "(")
        commands.clear()
        assert statuses(attempt(grader, task, "((")) == ["failed"]
        assert commands
