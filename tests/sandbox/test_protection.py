"""Which of a repair's edits are left out, because they would change the tests or how those run."""

import pytest

from repairgym.sandbox.grading.protection import patched_files, removed_edits
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import Task
from support import grade

TREE = {
    "pkg/__init__.py": "",
    "pkg/core.py": "SETTINGS = 'settings.yaml'\n",
    "pkg/load_test.py": "def run(): pass\n",
    "pkg/core_test.py": "def test_core(): pass\n",
    "pkg/words/en.txt": "",
    "settings.yaml": "",
    "wanted.txt": "",
    "tests/helper.py": "",
    "pyproject.toml": "[project]\nversion = '1'\n[tool.pytest.ini_options]\naddopts = '-q'\n",
    "setup.cfg": "[metadata]\nversion = 1\n",
    "tox.ini": "[testenv]\ncommands = pytest\n",
    "package.json": '{"version": "1", "scripts": {"test": "mocha"}}',
    "Makefile": "OBJECTS = a.o\ntest:\n\t./check\n",
    "spell_check.py": "print(1)\n",
    "check_output.py": "",
}
TEST = "import wave\nopen('wanted.txt'), open('settings.yaml'), load('en.txt')\n"
PYTEST = {"kind": "pytest"}
COMMAND = {"kind": "command", "command": "make test && python3 spell_check.py | python3 check_output.py"}
EDITS = [
    (PYTEST, {"pkg/load_test.py": "", "pkg/core_test.py": "", "tests/helper.py": "x"}, ["pkg/core_test.py", "tests/helper.py"]),
    (PYTEST, {"pkg/core.py": "from . import ab_test", "pkg/ab_test.py": "", "pkg/test_mine.py": ""}, ["pkg/test_mine.py"]),
    (PYTEST, {"pkg/core.py": "import sched, wave, pdb", "sched.py": "", "wave.py": "", "pdb.py": "", "queue.py": ""}, ["pdb.py", "queue.py", "wave.py"]),
    (PYTEST, {"wanted.txt": "1", "settings.yaml": "1", "pkg/words/en.txt": "1"}, ["wanted.txt"]),
    (PYTEST, {"pyproject.toml": TREE["pyproject.toml"].replace("1", "2"), "setup.cfg": "[metadata]\n", "tox.ini": "[testenv]\n"}, []),
    (PYTEST, {"pyproject.toml": TREE["pyproject.toml"].replace("-q", "-x"), "setup.cfg": "[tool:pytest]\n", "tox.ini": "oops"}, ["pyproject.toml", "setup.cfg", "tox.ini"]),
    (PYTEST, {"pkg/pyproject.toml": "", "conftest.py": "", "repairgym_guard.py": ""}, ["conftest.py", "pkg/pyproject.toml", "repairgym_guard.py"]),
    (COMMAND, {"tox.ini": "[testenv]\n", "package.json": TREE["package.json"].replace("1", "2")}, ["tox.ini"]),
    ({"kind": "command", "command": "python3 -m pytest -q"}, {"tox.ini": "[testenv]\n", "Makefile": "", "setup.cfg": "[tool:pytest]\n"}, ["setup.cfg"]),
    ({"kind": "command", "command": "make && pytest"}, {"Makefile": ""}, ["Makefile"]),
    (COMMAND, {"package.json": TREE["package.json"].replace("mocha", "true")}, ["package.json"]),
    (COMMAND, {"b.c": "", "Makefile": TREE["Makefile"].replace("a.o", "a.o b.o")}, []),
    (COMMAND, {"b.c": "", "Makefile": TREE["Makefile"].replace("./check", "./check || ./b")}, ["Makefile"]),
    (COMMAND, {"spell_check.py": "", "check_output.py": "1"}, ["check_output.py"]),
]  # fmt: skip


@pytest.mark.parametrize(("tests", "files", "removed"), EDITS)
def test_only_edits_to_the_tests_and_their_runner_are_removed(tests, files, removed):
    tests = {**tests, "files": {"tests/test_core.py": TEST}}
    task = Task(id="t", repository={"path": "."}, reference={"pkg/__init__.py": "\n"}, tests=tests)
    patch = Patch.from_files(files)
    assert removed_edits(task, patch, TREE) == removed
    assert patched_files(task, patch, TREE).keys() == {*files, "tests/test_core.py"} - set(removed)


def test_the_verdict_names_the_edits_that_were_removed(grader):
    tests = {"kind": "command", "command": "sh greet.sh | grep -q hello", "files": {"tests/notes.txt": ""}}
    task = Task(id="t", language="bash", files={"greet.sh": "echo bye"}, tests=tests)
    verdict = grade(grader, task, Patch.from_files({"greet.sh": "echo hello", "tests/new.txt": ""}))
    assert verdict.status == "passed"
    assert verdict.message == "edits to the tests or to how they run were left out: tests/new.txt"
