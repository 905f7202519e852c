"""Tasks from a repository's history, and bugs injected in a repository."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from repairgym.common.errors import InfrastructureError
from repairgym.envs.prompts.context import retrieve
from repairgym.jobs.datasets.mining.suite_coverage import slowest
from repairgym.jobs.datasets.mining.trials import UNRUN, TrialResult, TrialRunner, confirm
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.environments.prepared import Environments
from repairgym.sandbox.grader import LocalGrader
from repairgym.tasks.sources import load_tasks
from repairgym.tasks.task import Task
from support import COMMAND, git_repository, read_lines, run_command, wait_for

pytestmark = pytest.mark.usefixtures("module_cache")
SOURCE, TESTS = "src/shop/prices.py", "tests/test_prices.py"
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
PRICES = """def total(price, count):
    return price + count


def unused(price):
    return price - 1
"""
FIXED = PRICES.replace("price + count", "price * count")
FIRST = "from shop.prices import total\n\n\ndef test_two():\n    assert total(2, 2) == 4\n"
SECOND = FIRST + "\n\ndef test_three():\n    assert total(5, 3) == 15\n"
DISCOUNT = "\ufeffOFF = 5\r\ndef discount(price):\r\n    return price - OFF\r\n"
DISCOUNT_TESTS = """import pytest
from shop.discounts import discount
@pytest.mark.parametrize("price", [10, 10.0])
def test_discount(price):
    assert discount(price) == 5
def test_never():
    pytest.has_run = True
    assert False
def test_only_after_the_other():
    assert discount(10) == 5 and pytest.has_run
"""
HISTORY = {
    "Begin": {"src/shop/__init__.py": "", SOURCE: PRICES, TESTS: FIRST},
    "Multiply by the count\n\nSigned-off-by: A <a@example.invalid>": {SOURCE: FIXED, TESTS: SECOND, "NEWS": "Fixed\n"},
    "Comment": {SOURCE: FIXED + "# The end.\n"},
    "Refactor": {SOURCE: FIXED, TESTS: SECOND + "# The end.\n"},
    "Add discounts": {"src/shop/discounts.py": DISCOUNT, "tests/test_discounts.py": DISCOUNT_TESTS},
    "Document": {"docs/conf.py": "", TESTS: SECOND},
}


def state(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its checkout is dirty, and nothing in it may change."""
    folder = tmp_path_factory.mktemp("work") / "project"
    for message, files in HISTORY.items():
        git_repository(folder, files)
        subprocess.run([*GIT, "commit", "--amend", "-qm", message], cwd=folder, check=True)
    (folder / SOURCE).write_text("not committed")
    subprocess.run(["git", "config", "core.splitIndex", "true"], cwd=folder, check=True)
    before = state(folder)
    yield folder
    assert state(folder) == before


@pytest.fixture(scope="module")
def documented(project):
    """The folder in which the manual's first commands have run."""
    page = (Path(__file__).parents[2] / "docs/repository.md").read_text()
    folder, commands = project.parent, re.findall(r"^repairgym (tasks .*)", page.split("```")[1], re.MULTILINE)
    assert len(commands) == 3
    for command in commands:
        result = run_command(*shlex.split(command, comments=True), cwd=folder)
        assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return folder


@pytest.mark.slow
def test_commits_whose_tests_fail_before_become_tasks_and_the_others_have_reasons(documented):
    added, fixed = load_tasks(documented / "tasks/mined.jsonl")
    assert "assert total(5, 3) == 15" in fixed.description and "assert 8 == 15" in fixed.description
    assert "Multiply" not in fixed.description and fixed.tests.whole_suite
    assert (fixed.described_by, fixed.tests.fail_to_pass, fixed.tests.pass_to_pass) == (
        "tests",
        (f"{TESTS}::test_three",),
        (f"{TESTS}::test_two",),
    )
    assert "NEWS" not in fixed.reference_patch
    assert added.tests.listed == tuple(f"tests/test_discounts.py::test_discount[{price}]" for price in (10, 10.0))
    assert [row["reason"] for row in read_lines(documented / "tasks/.mined.jsonl.work/dropped.jsonl")] == [
        "no change to Python source",
        "no change to a test module",
        "no parent",
        "no test fails before",
    ]


@pytest.mark.slow
def test_bugs_go_in_covered_lines_and_bring_the_passing_tests_that_run_them(documented):
    tasks = load_tasks(documented / "tasks/injected.jsonl")
    assert sorted((task.program, len(task.tests.listed)) for task in tasks) == [
        ("project/src/shop/discounts.py::discount", 2),
        (f"project/{SOURCE}::total", 2),
    ]
    [total] = [task for task in tasks if SOURCE in task.files]
    assert (total.files[SOURCE], total.tests.fail_to_pass) == (PRICES, (f"{TESTS}::test_three",))
    assert "test_three: AssertionError: assert 8 == 15" in total.description
    tree = Environments(SandboxConfig()).prepare(total).tree
    shown = retrieve(total, tree, "bm25").fill(lambda task: len(task.context) == 1)
    assert (shown.context, shown.reference) == ({SOURCE: PRICES}, {SOURCE: FIXED})
    assert len(load_tasks(documented / "sound.jsonl")) == len(tasks) + 2


@pytest.mark.slow
def test_an_interrupted_run_goes_on_to_the_same_tasks(documented, tmp_path):
    out, trials = tmp_path / "again.jsonl", tmp_path / ".again.jsonl.work/trials.jsonl"
    arguments = ["tasks", "mine", str(documented / "project"), "--out", str(out), "--slots", "1"]
    arguments += ["--revision", "HEAD~5..HEAD~2"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as first:
        wait_for(lambda: trials.exists() and trials.read_text(), 60)
        first.send_signal(signal.SIGINT)
        assert "Traceback" not in first.communicate(timeout=30)[1]
    assert (first.returncode, out.exists()) == (130, False)
    assert run_command(*arguments).returncode == 0
    assert read_lines(out) == read_lines(documented / "tasks/mined.jsonl")[1:]
    assert len(read_lines(trials)) == 2


@pytest.mark.slow
def test_modules_that_are_measured_together_do_not_hide_each_other(tmp_path):
    uses = "import lib\ndef test_{0}():\n    assert lib.{0}(1) == 2\n"
    files = {"lib.py": "".join(f"def {name}(n):\n    return n + 1\n" for name in "abc")}
    files |= {"tests/a/test_same.py": uses.format("a"), "tests/b/test_same.py": uses.format("b")}
    files |= {"tests/test_exits.py": "import os\nos._exit(1)\n", "tests/test_last.py": uses.format("c")}
    project = git_repository(tmp_path / "project", files)
    result = run_command("tasks", "inject", project, "--out", tmp_path / "out.jsonl", "--per-program", 1)
    assert sorted(task.program[-1] for task in load_tasks(tmp_path / "out.jsonl")) == ["a", "b", "c"], result.stderr


@pytest.mark.slow
def test_a_mutant_that_hangs_is_dropped_but_one_that_is_slow_to_start_is_kept(tmp_path):
    code = """import time
def late():
    return False
def ends():
    return True
while late() and time.process_time() < 3:
    pass
"""
    tests = "import lib\ndef test():\n    assert not lib.late()\n    while not lib.ends():\n        pass\n"
    project = git_repository(tmp_path / "project", {"lib.py": code, "test_lib.py": tests})
    result = run_command("tasks", "inject", project, "--out", tmp_path / "out.jsonl")
    assert {task.program for task in load_tasks(tmp_path / "out.jsonl")} == {"project/lib.py::late"}, result.stderr
    assert "tests that hit a limit" in result.stderr


def test_only_a_few_tests_are_left_out_for_being_slower_than_the_rest():
    quick = {str(number): 0.01 for number in range(37)}
    assert slowest(quick | {"a": 0.3, "b": 0.9, "c": 0.5}) == {"b", "c"}
    assert slowest(quick) == slowest({"a": 1.0, "b": 1.5}) == set()


@pytest.mark.slow
def test_a_test_that_does_not_do_the_same_again_is_not_required():
    tests = "import lib\ndef test_a():\n    assert lib.a\ndef test_b():\n    pass\ndef test_c():\n    assert lib.c\n"
    task = Task(
        id="t",
        files={"lib.py": "a = c = 0"},
        reference={"lib.py": "a, c = 1, 0"},
        tests={"kind": "pytest", "files": {"test_x.py": tests}},
    )
    a, b, c = (f"test_x.py::test_{name}" for name in "abc")
    with LocalGrader(SandboxConfig(slots=1, cache_size=0)) as grader:
        found = confirm(grader, task, [a, b], [c], num_runs=1)
        assert (found.fail_to_pass, found.pass_to_pass, found.reason) == ([a], [], "")
        assert confirm(grader, task, [c], [b], num_runs=1).reason == "flaky tests"


@pytest.mark.slow
def test_a_failed_set_up_is_not_held_against_a_commit(project, tmp_path):
    arguments = ("tasks", "mine", project, "--out", tmp_path / "out.jsonl", "--setup", "echo no network; exit 1")
    result = run_command(*arguments)
    assert (result.returncode, "no network" in result.stderr) == (3, True)
    assert not read_lines(tmp_path / ".out.jsonl.work/trials.jsonl")


def candidates(*families):
    tests = {"kind": "pytest", "files": {"test_x.py": ""}}
    return [Task(id=str(n), program=name, files={"x.py": ""}, tests=tests) for n, name in enumerate(families)]


def test_limits_are_met_exactly_and_a_higher_one_tries_only_what_is_new(tmp_path):
    tried = []

    def trial(task):
        tried.append(task.id)
        return TrialResult(reason="no use") if task.id == "0" else TrialResult(["test"])

    def collect(limit):
        return [task.id for task in TrialRunner(tmp_path, 3, "").collect(candidates(*"aaaabbb"), trial, limit, 2).tasks]

    assert collect(3) == ["1", "2", "4"]
    assert collect(None) == ["1", "2", "4", "5"]
    assert sorted(tried) == ["0", "1", "2", "4", "5"]


def test_what_was_found_is_kept_when_the_sandbox_keeps_failing(tmp_path):
    def trial(task):
        if task.id != "0":
            raise InfrastructureError("it broke")
        return TrialResult(["test"])

    mined = TrialRunner(tmp_path, 1, "").collect(candidates(*map(str, range(600))), trial, None)
    assert ([task.id for task in mined.tasks], {each.reason for each in mined.dropped}) == (["0"], {UNRUN})
    assert len(mined.dropped) < 599


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("mine {project}/absent", "is not a folder"),
        ("mine {plain}", "not a git repository"),
        ("inject {plain}", "not a git repository"),
        ("mine {project} --test true", "needs --report"),
        ("mine {project} --revision v9", "v9"),
        ("mine {project} --revision HEAD..HEAD", "there are no commits"),
        ("mine {project} --revision HEAD~1..HEAD", "made 0 tasks from 1 commits"),
        ("inject {project} --venv {plain}", "not a virtual environment"),
        ("inject builtin:programs --limit 3", "are for a repository"),
    ],
)
def test_bad_input_is_explained(project, tmp_path, command, message):
    (tmp_path / "test_x.py").touch()
    arguments = command.format(project=project, plain=tmp_path).split()
    result = run_command("tasks", *arguments, "--out", tmp_path / "out.jsonl", env=os.environ | {"LC_ALL": "C"})
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False), (
        result.stderr
    )
