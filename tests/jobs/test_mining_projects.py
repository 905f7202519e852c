"""Mining where projects are less plain, and the commands that make mined tasks fair."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from repairgym.envs.prompts.context import hides_the_repair, retrieve
from repairgym.sandbox import LocalGrader
from repairgym.tasks import load_tasks, read_diff
from support import git_repository, run_command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("module_cache")]
FILLER = "".join(f"def other_{n}(cost):\n    return 'The total cost is wrong', cost + {n}\n\n\n" for n in range(40))
CODE = FILLER + "def _add(old, tax):\n    return old %s tax\n\n\ndef price(old):\n    return _add(old, 1)\n"
TEST = "from shop import price\n\n\ndef test_price():\n    assert price(3) == 4\n"


def git(folder, *arguments):
    user = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *user, *arguments], cwd=folder, check=True, capture_output=True)


def succeed(*arguments):
    result = run_command("tasks", *arguments)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def mined(tmp_path_factory):
    """One project of a monorepo, with a pull request whose test and fix are separate commits."""
    top = git_repository(tmp_path_factory.mktemp("work") / "mono", {"apps/a/shop.py": CODE % "-", "apps/b/b.py": ""})
    git(top, "checkout", "-b", "topic")
    git_repository(top, {"apps/a/test_shop.py": TEST})
    git_repository(top, {"apps/a/shop.py": CODE % "+", "apps/b/b.py": "b = 1\n"})
    git(top, "checkout", "-")
    git(
        top, "merge", "--no-ff", "topic", "-m", "Merge pull request #1 from a/topic\n\nThe total cost needs `old + tax`"
    )
    succeed("mine", top / "apps/a", "--out", top.parent / "tasks.jsonl", "--commit-messages")
    return top.parent / "tasks.jsonl"


def test_a_merged_pull_request_is_one_change_and_its_tests_point_to_the_code(mined):
    [task] = load_tasks(mined)
    assert (task.description, task.repository.folder) == ("The total cost needs `old + tax`", "apps/a")
    assert read_diff(task.reference_patch).paths == {"shop.py"} and task.date
    with LocalGrader() as grader:
        tree = grader.tree_of(task)
        own, by_words = (
            retrieve(each, tree, "bm25").fill(lambda shown: len(shown.context["shop.py"]) < 400)
            for each in (task, task.model_copy(update={"suspects": (), "description": "The total cost is wrong"}))
        )
    assert (hides_the_repair(own), hides_the_repair(by_words)) == (False, True)


def test_the_commit_that_makes_a_projects_folder_is_dropped_for_good(tmp_path):
    top = git_repository(tmp_path / "mono", {"other.py": ""})
    git_repository(top, {"a/shop.py": "def price(old):\n    return old + 1\n", "a/test_shop.py": TEST})
    result = run_command("tasks", "mine", top / "a", "--out", tmp_path / "tasks.jsonl")
    assert result.returncode != 3 and "the project's first commit" in result.stdout + result.stderr


def test_a_leak_is_flagged_and_descriptions_by_tests_or_a_model_say_who_wrote_them(mined, tmp_path, tiny_model):
    class Writer(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Prices are too low."}}]}).encode())

    flagged, asked = succeed("check", mined, "--fair", "--out", tmp_path / "fair.jsonl"), []
    assert flagged.stdout.startswith("leak\t") and "`old + tax`" in flagged.stdout and "1 sound" in flagged.stderr
    assert not (tmp_path / "fair.jsonl").read_text()
    succeed("describe", mined, "--out", tmp_path / "by-tests.jsonl")
    [task] = load_tasks(tmp_path / "by-tests.jsonl")
    assert task.described_by == "tests" and "price(3) == 4" in task.description and "assert 2 == 4" in task.description
    with ThreadingHTTPServer(("127.0.0.1", 0), Writer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        succeed("describe", mined, "--out", tmp_path / "by-model.jsonl", "--model", "writer", "--endpoint", url)
        server.shutdown()
    [task] = load_tasks(tmp_path / "by-model.jsonl")
    assert (task.description, task.described_by) == ("Prices are too low.", "model:writer")
    assert "assert 2 == 4" in asked[0] and "old + tax" not in asked[0]
    shown = succeed("show", tmp_path / "by-model.jsonl", "--model", tiny_model, "--max-prompt-tokens", 400)
    assert "Prices are too low." in shown.stdout and "return old - tax" in shown.stdout and "<|" in shown.stdout


def test_any_command_with_a_report_is_mined(tmp_path):
    runner = """const cases = process.argv.slice(2).flatMap(file => Object.entries(require('./' + file)));
    const rows = cases.map(([name, test]) => `<testcase name="${name}">${test() ? '' : '<failure/>'}</testcase>`);
    require('fs').writeFileSync('TEST-all.xml', `<testsuite>${rows.join('')}</testsuite>`);"""
    tests = "const f = require('../lib/f');\nexports.old = () => f(0) === 0;\n"
    files = {"run.js": runner, "lib/f.js": "module.exports = n => n;\n", "test/f.js": tests, "package.json": "{}"}
    git_repository(top := tmp_path / "js", files | {"test/other.js": "exports.other = () => false;"})
    git_repository(
        top, {"lib/f.js": "module.exports = n => 2 * n;\n", "test/f.js": tests + "exports.new = () => f(1) === 2;\n"}
    )
    succeed("mine", top, "--out", tmp_path / "out.jsonl", "--test", "node run.js $TEST_FILES", "--report", "TEST-*.xml")
    [task] = load_tasks(tmp_path / "out.jsonl")
    assert (task.language, task.tests.fail_to_pass, task.tests.pass_to_pass) == ("javascript", ("new",), ("old",))


def test_a_bug_of_several_edits_needs_them_all(tmp_path):
    files = {f"{name}.py": f"def {name}(a):\n    return a + 1\n" for name in "fg"}
    tests = (
        "from f import f\nfrom g import g\ndef test_f():\n    assert f(2) == 3\ndef test_g():\n    assert g(2) == 3\n"
    )
    git_repository(tmp_path / "two", files | {"test_both.py": tests})
    succeed("inject", tmp_path / "two", "--out", tmp_path / "out.jsonl", "--edits", 2, "--limit", 1)
    [task] = load_tasks(tmp_path / "out.jsonl")
    assert read_diff(task.reference_patch).paths == files.keys() and len(task.tests.fail_to_pass) == 2


MODULE = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast"};
PyMODINIT_FUNC PyInit_fast(void) {
    PyObject *own = PyModule_Create(&module);
    PyModule_AddIntConstant(own, "ANSWER", %d);
    return own;
}
"""
SETUP = """from setuptools import Extension, setup
modules = [Extension("fast", ["fast.c"])]
setup(name="own", py_modules=[], use_scm_version={"write_to": "version.py"}, ext_modules=modules)
"""


@pytest.mark.long
def test_a_version_from_git_and_a_c_extension_need_no_set_up_command(tmp_path):
    """pip fetches the build tools."""
    tests = "import fast, version\ndef test_version():\n    assert version.version == '1.2'\n"
    top = git_repository(tmp_path / "c", {"setup.py": SETUP, "fast.c": MODULE % 1, "test_fast.py": tests})
    git(top, "tag", "v1.2")
    git_repository(
        top, {"fast.c": MODULE % 2, "test_fast.py": tests + "def test_two():\n    assert fast.ANSWER == 2\n"}
    )
    succeed("mine", top, "--out", tmp_path / "out.jsonl")
    [task] = load_tasks(tmp_path / "out.jsonl")
    assert task.tests.listed == ("test_fast.py::test_two", "test_fast.py::test_version")
