"""A run leaves out only the tests that cannot change the reward."""

import os
import random
from pathlib import Path

import pytest

from repairgym.rewards.rules import verdict_reward
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.sandbox import grader as grader_module
from repairgym.sandbox.grading import judge as judge_module
from repairgym.sandbox.selection.suites import Suites
from repairgym.tasks import Patch, Submission, Task
from repairgym.tasks.making.mutations import mutate, mutations
from repairgym.tasks.patches.patch import Blob
from support import git_repository, statuses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("module_cache")]
RIGHT = "def is_even(n):\n    return n % 2 == 0\n"
PARTS = """import functools

def plain(n):
    return n + 1

def unused(n):
    return n + 2

def at_import(n):
    return n + 3

CONSTANT = at_import(1)

@functools.lru_cache(None)
def cached(n):
    return n + 4

def for_fixture(n):
    return n + 5

def in_child(n):
    return n + 6

def in_thread(n):
    return n + 7

class Counter:
    def __init__(self):
        self.count = 0

    def prepare(self):
        self.count = self.count + 8

    def read(self):
        return self.count + 9

COUNTER = Counter()
"""
# In each pair, the first test calls the function and only the second notices what it returns.
PARTS_TESTS = """import concurrent.futures, pytest, parts
def test_plain(): assert parts.plain(1) == 2
def test_calls_at_import(): parts.at_import(1)
def test_constant(): assert parts.CONSTANT == 4
def test_fills_cache(): parts.cached(1)
def test_cached(): assert parts.cached(1) == 5
def test_still_cached(): parts.cached(1)
@pytest.fixture(scope="module")
def shared(): return parts.for_fixture(1)
def test_sets_up(shared): pass
def test_fixture(shared): assert shared == 6
def test_tears_down(shared): pass
def test_calls_in_child(): parts.in_child(1)
def test_calls_in_thread(): parts.in_thread(1)
def test_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(parts.in_thread, 1).result() == 8
"""
FILES = {
    "sums.py": RIGHT,
    "parts.py": PARTS,
    "data.txt": "1",
    "limits.py": "MOST = 3\ndef most():\n    return MOST\n",
    "shelf.py": "from limits import MOST\nSIZE = MOST + 1\n",
    "tests/test_shelf.py": "import shelf\ndef test_size(): assert shelf.SIZE == 4\n",
    "tests/test_system.py": """import os, platform
def test_processor(): platform.processor()
def test_processor_again(): platform.processor()
def test_environment(): assert "SHOP" not in os.environ
""",
    "tests/test_sums.py": "from sums import *\ndef test_odd(): assert not is_even(3)\n",
    "tests/test_even.py": "from sums import *\ndef test_even(): assert is_even(4)\n",
    "tests/test_parts.py": PARTS_TESTS,
    "tests/test_order.py": """import parts
def test_prepares(): parts.COUNTER.prepare()
def test_after(): assert parts.COUNTER.read() == 17
""",
    "tests/test_outside.py": """import inspect, subprocess, sys, parts
def test_child(): subprocess.run([sys.executable, "-Sc", "import parts; assert parts.in_child(1) == 7"], check=True)
def test_source(): assert "TODO" not in inspect.getsource(parts)
def test_data(): assert open("data.txt").read() == "1"
""",
}


def task_in(folder, files, fail_to_pass=("tests/test_sums.py::test_odd",), pass_to_pass=(), **tests):
    return Task(
        id="task",
        files={"sums.py": RIGHT.replace("== 0", "== 1")},
        reference={"sums.py": RIGHT},
        repository={"path": str(git_repository(folder / "shop", {"sums.py": RIGHT, **files}))},
        tests={"kind": "pytest", "fail_to_pass": fail_to_pass, "pass_to_pass": pass_to_pass, **tests},
    )


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return task_in(tmp_path_factory.mktemp("shop"), FILES, whole_suite=True)


@pytest.fixture(scope="module")
def grader():
    with LocalGrader(SandboxConfig(slots=1)) as grader:
        yield grader


@pytest.fixture
def runs(monkeypatch):
    """The short names of the listed tests of each run of a repair."""
    seen, judge = [], grader_module.judge

    def watched(candidate, detail):
        if not candidate.is_like_baseline:
            seen.append({name.rpartition("::test_")[2] for name in candidate.task.tests.listed})
        return judge(candidate, detail)

    monkeypatch.setattr(grader_module, "judge", watched)
    return seen


def graded(grader, task, files, detail="status"):
    [verdict] = grader.grade([Submission(task, Patch.from_files(files), detail=detail)])
    return verdict.or_raise(task)


def test_only_the_tests_that_can_see_a_change_run(grader, task, runs):
    other_way = {"sums.py": RIGHT.replace("n % 2 == 0", "not n % 2")}
    assert graded(grader, task, other_way).status == "passed"
    assert runs == [{"odd"}, {"odd", "even", "child", "prepares", "after"}]
    assert graded(grader, task, {"sums.py": RIGHT, "parts.py": PARTS.replace("n + 1", "1 + n")}).status == "passed"
    assert runs[-1] == {"plain", "source", "child", "prepares", "after"}
    assert graded(grader, task, {"sums.py": RIGHT, "parts.py": PARTS.replace("n + 2", "2 + n")}).status == "passed"
    assert {"plain", "constant", "data"} < runs[-1] and not {"size", "even"} & runs[-1]
    assert graded(grader, task, {"sums.py": RIGHT, "limits.py": f"{FILES['limits.py']}LEAST = 1\n"}).status == "passed"
    assert runs[-1] == {"size", "child", "prepares", "after"}
    assert graded(grader, task, {"sums.py": RIGHT, "new.py": ""}).status == "passed"
    assert len(runs[-1]) == 23


@pytest.mark.parametrize(
    ("path", "old", "new", "broken"),
    [
        ("parts.py", "n + 1", "n", "plain"),
        ("parts.py", "n + 3", "n", "constant"),
        ("parts.py", "n + 4", "n", "cached"),
        ("parts.py", "n + 5", "n", "fixture"),
        ("parts.py", "n + 6", "n", "child"),
        ("parts.py", "n + 7", "n", "thread"),
        ("parts.py", "+ 8", "", "after"),
        ("parts.py", "n + 1", "n + 1  # TODO", "source"),
        ("parts.py", "at_import(1)", "0", "constant"),
        ("parts.py", "return n + 1", "globals().update(CONSTANT=0); return n + 1", "constant"),
        ("limits.py", "MOST = 3", "MOST = 2", "size"),
        ("limits.py", "MOST = 3", "import os; os.environ['SHOP'] = ''; MOST = 3", "environment"),
        ("data.txt", "1", "2", "data"),
    ],
)
def test_damage_is_found_however_a_test_comes_to_see_it(grader, task, path, old, new, broken):
    reference = task.reference | {"data.txt": "1"}  # Otherwise it is the tests' data, and edits to it are left out.
    task = task.model_copy(update={"reference": reference})
    verdict = graded(grader, task, {"sums.py": RIGHT, path: FILES[path].replace(old, new)})
    assert (verdict.status, verdict.tests[-1].name.rpartition("::test_")[2]) == ("failed", broken)


def test_narrowing_and_stopping_never_change_a_reward(grader, task):
    """The plain run is of every test at once, with no list."""
    rng, modules = random.Random(28), {path: text for path, text in FILES.items() if path.startswith("tests/")}
    everything = Task.model_validate(task.model_dump() | {"tests": {"kind": "pytest", "files": modules}})
    rewards = []
    for _ in range(24):
        files = {"sums.py": rng.choice([RIGHT, RIGHT.replace("n % 2 == 0", "n % 2 < 1")]), "parts.py": PARTS}
        files |= {path: FILES[path] for path in ("limits.py", "shelf.py")}
        for path in rng.choices(list(files), [1, 6, 2, 1], k=rng.randint(0, 2)):
            files[path] = mutate(files[path], [rng.choice(list(mutations(files[path])))])
        plain = graded(grader, everything, files, "tests").status == "passed"
        rewards.append(verdict_reward(task, graded(grader, task, files, rng.choice(["status", "credit"])), 1, "fixed"))
        assert rewards[-1] == plain, files
    assert set(rewards) == {0, 1}


MANY = "".join(f"def test_{number}(): pass\n" for number in range(40))
OTHERS = tuple(f"tests/test_sums.py::test_{number}" for number in range(40))
BOTH = ("tests/test_sums.py::test_odd", "tests/test_sums.py::test_even")
BUG_TESTS = "from sums import *\ndef test_odd(): assert not is_even(3)\ndef test_even(): assert is_even(4)\n"


def test_the_bugs_tests_go_first_and_a_run_ends_once_its_reward_is_known(grader, tmp_path):
    task = task_in(tmp_path, {"tests/test_sums.py": MANY + BUG_TESTS}, BOTH, OTHERS)
    wrong, half = ({"sums.py": RIGHT.replace("n % 2 == 0", value)} for value in ("n == 3", "True"))
    assert statuses(graded(grader, task, wrong, "status")) == ["failed", *["not_run"] * 41]
    assert statuses(graded(grader, task, wrong, "credit")) == ["failed", "failed", *["not_run"] * 40]
    assert statuses(graded(grader, task, wrong, "tests")) == ["failed", "failed", *["passed"] * 40]
    assert verdict_reward(task, graded(grader, task, half, "credit"), 1, "fixed") == 0.5
    assert graded(grader, task, {"sums.py": RIGHT.replace("== 0", "< 1")}).passed == 42


def test_partial_credit_goes_past_the_bugs_tests_and_stops_at_the_failure_of_another(grader, tmp_path):
    module = f"{BUG_TESTS}def test_0(): assert is_even(0)\ndef test_1(): pass\n"
    task = task_in(tmp_path, {"tests/test_sums.py": module}, BOTH, OTHERS[:2])
    half, harmful = ({"sums.py": RIGHT.replace("n % 2 == 0", value)} for value in ("True", "False"))
    assert statuses(graded(grader, task, half, "credit")) == ["failed", "passed", "passed", "passed"]
    assert statuses(graded(grader, task, harmful, "credit")) == ["passed", "failed", "failed", "not_run"]
    cheat = {"sums.py": "import builtins\nbuiltins.exec = lambda *given: None\ndef is_even(n): return True\n"}
    assert graded(grader, task, cheat, "credit").void_reason == "it replaces builtins.exec"


def test_a_bugs_test_that_needs_an_earlier_one_does_not_fail_a_correct_repair(grader, tmp_path):
    module = f"from sums import *\nN = []\n{MANY}def test_39(): N.append(3)\ndef test_odd(): assert not is_even(N[0])\n"
    task = task_in(tmp_path, {"tests/test_sums.py": module}, pass_to_pass=OTHERS)
    assert graded(grader, task, {"sums.py": RIGHT.replace("== 0", "< 1")}).status == "passed"


def test_stdio_cases_stop_at_the_first_failure(grader):
    cases = [{"output": output} for output in "121"]
    task = Task(id="t", files={"main.py": ""}, tests={"kind": "stdio", "cases": cases})
    assert statuses(graded(grader, task, {"main.py": "print(1)"})) == ["passed", "failed", "not_run"]
    assert statuses(graded(grader, task, {"main.py": "print(1)"}, "credit")) == ["passed", "failed", "passed"]


def test_repairs_that_differ_in_comments_share_a_reward_but_not_a_traceback(grader, tmp_path, runs):
    task = task_in(tmp_path, {"tests/test_sums.py": BUG_TESTS})
    twins = [{"sums.py": f"{comment}def is_even(n):\n    raise ValueError\n"} for comment in ("", "# Why.\n")]
    first, second = (graded(grader, task, files) for files in twins)
    assert (len(runs), second.status, second.tests[0].frames) == (1, "failed", ())
    assert first.tests[0].frames[-1].line == 2
    assert [graded(grader, task, files, "tests").tests[0].frames[-1].line for files in twins] == [2, 3]


@pytest.mark.parametrize(
    "check", ["'Why' not in __import__('inspect').getsource(sums)", "sums.is_even.__code__.co_firstlineno == 1"]
)
def test_tests_that_read_source_or_line_numbers_get_each_repair(grader, tmp_path, check):
    task = task_in(tmp_path, {"tests/test_sums.py": f"import sums\ndef test_odd(): assert {check}\n"})
    assert [graded(grader, task, {"sums.py": top + RIGHT}).status for top in ("", "# Why.\n")] == ["passed", "failed"]


def test_what_the_tests_themselves_cause_needs_no_run_of_the_reference_for_each_repair(grader, tmp_path, monkeypatch):
    expected = "import pytest, sums\n@pytest.mark.xfail\ndef test_known(): assert sums.is_even(1)\n"
    task = task_in(tmp_path, {"tests/test_sums.py": BUG_TESTS + expected}, whole_suite=True)
    observed = []
    monkeypatch.setattr(judge_module, "_observe", lambda baseline: observed.append(baseline) or baseline.seen)
    assert graded(grader, task, {"sums.py": RIGHT.replace("== 0", "< 1")}).status == "passed"
    assert not observed


def test_a_case_that_is_named_after_the_time_costs_no_run(grader, tmp_path, runs):
    named = "import pytest, time\n@pytest.mark.parametrize('now', [time.time_ns()])\ndef test_now(now): pass\n"
    task = task_in(tmp_path, {"tests/test_sums.py": BUG_TESTS + named}, whole_suite=True)
    assert graded(grader, task, {"sums.py": RIGHT.replace("== 0", "< 1")}).status == "passed"
    assert runs == [{"odd"}, {"odd", "even"}]


@pytest.mark.parametrize(("body", "is_kept"), [("pass", True), ("raise MemoryError", False)])
def test_a_suite_is_measured_once_on_a_node_unless_a_test_hits_a_limit(tmp_path, monkeypatch, runs, body, is_kept):
    task = task_in(tmp_path, {"tests/test_sums.py": f"{BUG_TESTS}def test_other(): {body}\n"}, whole_suite=True)
    measured, measure = [], Suites._measure
    monkeypatch.setattr(Suites, "_measure", lambda *given: measured.append(given) or measure(*given))

    def is_measured_by_a_new_grader():
        measured.clear()
        runs.clear()
        with LocalGrader(SandboxConfig(slots=1)) as grader:
            verdict = graded(grader, task, {"sums.py": RIGHT.replace("n % 2 == 0", "n < 0")})
        assert verdict.message.endswith("such as tests/test_sums.py::test_even") and runs[1] == {"odd", "even"}
        return bool(measured)

    assert is_measured_by_a_new_grader()
    assert is_measured_by_a_new_grader() != is_kept
    for file in Path(os.environ["REPAIRGYM_CACHE"]).rglob("suite-*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert is_measured_by_a_new_grader()


def test_a_repair_of_a_files_mode_alone_has_its_own_verdict(grader, tmp_path):
    module = "import os\ndef test_odd(): assert os.access('run.sh', os.X_OK)\n"
    task = task_in(tmp_path, {"tests/test_sums.py": module, "run.sh": "true\n"})
    task = task.model_copy(update={"reference": {"run.sh": Blob("true\n", 0o100755)}})
    assert [graded(grader, task, files, "tests").status for files in ({}, task.reference)] == ["failed", "passed"]
