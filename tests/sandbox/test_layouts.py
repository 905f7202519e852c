"""A row of each published set runs in an image or a folder of that set's layout: its bug fails, and its fix passes."""

import json
import os

import pytest
from images import image_with

from repairgym.common import InputError
from repairgym.sandbox import LocalGrader, SandboxConfig, SessionLimits
from repairgym.tasks import Patch, load_tasks, read_diff, reference_of, write_diff
from repairgym.tasks.readers.formats import task_from_fields
from support import git_repository, grade, statuses

pytestmark = pytest.mark.slow
BUGGY, FIXED = ({"lib.py": f"def f():\n    return {value}\n"} for value in (1, "2  # needle"))
OLD = {"test_lib.py": "from lib import f\ndef test_old():\n    assert f()\n"}
NEW = {"test_lib.py": OLD["test_lib.py"] + "def test_new():\n    assert f() == 2\n"}
ROW = {
    "instance_id": "owner__lib-1",
    "repo": "owner/lib",
    "problem_statement": "It is wrong.",
    "patch": write_diff(BUGGY, FIXED),
    "test_patch": write_diff(OLD, NEW),
    "FAIL_TO_PASS": ["test_lib.py::test_new"],
    "PASS_TO_PASS": ["test_lib.py::test_old"],
}
CONDA = {"opt/miniconda3/bin/activate": "conda() { :; }\n"}
START, END = (f"echo '>>>>> {word} Test Output'" for word in ("Start", "End"))


def inside(folder, files):
    return {f"{folder}/{path}": text for path, text in files.items()}


@pytest.fixture
def grader(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    with LocalGrader(SandboxConfig(slots=1)) as started:
        yield started


def assert_sound(grader, task, buggy=("failed", "passed")):
    before, after = grade(grader, task), grade(grader, task, reference_of(task))
    assert (statuses(before), after.status) == (list(buggy), "passed"), f"{before}\n{after}"


@pytest.mark.docker
def test_rebench_and_live(grader):
    command = "python3 -m pytest -rA"
    settings = {"install_config": {"test_cmd": command, "log_parser": "parse_log_pytest"}}
    with image_with(inside("testbed", BUGGY | OLD) | inside("srv", BUGGY | OLD) | CONDA) as image:
        assert_sound(grader, task_from_fields(ROW | settings | {"docker_image": image}))
        live = {"docker_image": image, "test_cmds": [command], "log_parser": "pytest"}
        assert_sound(grader, task_from_fields(ROW | live))
        second = ROW | {"image_name": image, "language": "python", "repo": "owner/srv"}
        assert_sound(grader, task_from_fields(second | settings))
        unknown = task_from_fields(second | {"install_config": {"test_cmd": command, "log_parser": "parse_log_lein"}})
        assert "no parser called parse_log_lein" in grade(grader, unknown).message


@pytest.mark.docker
def test_multilingual_builds_as_root_without_python_and_maven_reads_the_trace(grader):
    buggy, fixed = ({"lib.c": f"int main(int n, char **a) {{ return a[1][7] == '{c}'; }}\n"} for c in "BZ")
    maven = '#!/bin/sh\n/root/built "$1" && echo BUILD SUCCESS || echo BUILD FAILURE\n'
    script = (
        f"set -uxo pipefail\ncd /testbed\ngit status\ngcc lib.c -o /root/built\n{START}\n(mvn -Dtest=B; mvn -Dtest=A)"
    )
    row = ROW | {"patch": write_diff(buggy, fixed), "test_patch": "", "FAIL_TO_PASS": ["B"], "PASS_TO_PASS": ["A"]}
    with image_with(inside("testbed", buggy) | {"usr/bin/mvn": maven}, run="rm /usr/bin/python3*") as image:
        task = task_from_fields(
            row | {"image": image, "log_parser": "parse_log_maven", "eval_script": f"{script}\n{END}"}
        )
        assert task.language == "c"
        assert_sound(grader, task)


@pytest.mark.docker
def test_verifieds_downloads_shortened_paths_and_progress_mark(grader):
    tests = {"test_lib.py": "import lib, pytest, downloaded\n@pytest.mark.parametrize('path', ['/a/b/c.py'])\n"}
    tests["test_lib.py"] += "def test_new(path):\n    assert lib.f() == 2\n"
    pip = "#!/bin/sh\ntouch /usr/lib/python3/dist-packages/downloaded.py\n"
    steps = "source /opt/miniconda3/bin/activate\nconda activate testbed\npython -m pip install -q 'downloaded<7'"
    row = ROW | {"FAIL_TO_PASS": ["test_lib.py::test_new[/c.py]"], "PASS_TO_PASS": ["[100%]"]}
    row |= {"test_patch": write_diff({}, tests), "eval_script": f"{steps}\n{START}\npytest -rA test_lib.py\n{END}"}
    with image_with(inside("testbed", BUGGY) | CONDA | {"usr/bin/python": pip}) as image:
        assert_sound(grader, task_from_fields(row | {"image": image}), ["failed"])


@pytest.mark.docker
def test_a_repair_to_compiled_code_is_built_though_the_reference_is_python(grader):
    lib = {"lib.py": "import ctypes\ndef f():\n    return ctypes.CDLL('/testbed/one.so').one()\n"}
    code = {"one.c": "int one() { return 1; }\n", "setup.py": "import os\nos.system('gcc -shared one.c -o one.so')\n"}
    steps = "source /opt/miniconda3/bin/activate\nconda activate testbed\npython -m pip install -e ."
    row = ROW | {"patch": write_diff(lib, FIXED), "eval_script": f"{steps}\n{START}\npytest -rA test_lib.py\n{END}"}
    build = "ln -s python3 /usr/bin/python; cd /testbed; python setup.py"
    with image_with(inside("testbed", lib | code | OLD) | CONDA, build) as image:
        task = task_from_fields(row | {"image": image})
        assert_sound(grader, task)
        assert grade(grader, task, Patch.from_files({"one.c": "int one() { return 2; }\n"})).status == "passed"


@pytest.mark.docker
def test_swe_smith_hides_the_code_that_its_image_has_right(grader):
    with image_with(inside("testbed", FIXED | NEW) | CONDA) as image:
        row = {name: value for name, value in ROW.items() if name != "test_patch"}
        task = task_from_fields(row | {"image_name": image, "patch": write_diff(FIXED, BUGGY)})
        assert_sound(grader, task)
        session = grader.open_session(task)
        assert session.run("grep -rs needle /testbed /pristine; cat lib.py").output == BUGGY["lib.py"]
        assert session.diff() == ""


@pytest.mark.docker
def test_r2e_gym_wants_its_failures_too_and_hides_its_tests_from_a_session(grader):
    tests = {"r2e_tests/test_1.py": NEW["test_lib.py"] + "class TestA:\n    def test_b(self):\n        assert 0\n"}
    files = inside("testbed", BUGGY | {".git/fix": "needle", "old/a.py": "a\n"}) | tests
    changed = {"header": {"file": {"path": "lib.py"}}, "old_file_content": BUGGY["lib.py"]}
    commit = {"file_diffs": [changed | {"new_file_content": FIXED["lib.py"]}], "new_commit_hash": "abc"}
    expected = {"test_old": "PASSED", "\x1b[1mtest_new\x1b[0m": "PASSED", "TestA.test_b - assert 0": "FAILED"}
    row = {
        "repo_name": "lib",
        "parsed_commit_content": json.dumps(commit),
        "expected_output_json": json.dumps(expected),
    }
    with image_with(files | {"run_tests.sh": "python3 -m pytest -rA r2e_tests"}) as image:
        task = task_from_fields(row | {"docker_image": image, "problem_statement": "[ISSUE]\nWrong.\n[/ISSUE]"})
        assert task.description == "Wrong."
        assert_sound(grader, task, ["failed"])
        session = grader.open_session(task, SessionLimits(command_seconds=2, memory_mb=128))
        assert session.run("ls -d /r2e_tests .git 2>/dev/null; ls /sys/class/net").output == "lo\n"
        assert session.run("sleep 99").limit == "timeout"
        assert session.run("kill -9 -1 1; yes").limit == "output_limit"
        assert session.run('python3 -c \'b"x" * 10**9 + b"y"\'; exit $?').limit == "out_of_memory"
        session.write("lib.py", FIXED["lib.py"])
        session.run("rm -r old; ln -s /etc/passwd link")
        assert session.work().changes == FIXED | {"old/a.py": None, "link": "/etc/passwd"}
        assert grade(grader, task, read_diff(session.diff())).status == "passed"
        session.close()


@pytest.mark.docker
def test_a_harbor_task_is_judged_by_the_state_that_a_session_leaves(grader, tmp_path):
    verify = '[ "$(cat hello)" = "$WANTED" ] && [ -e /etc/mine ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt'
    with image_with({}) as image:
        files = {
            "task.toml": '[verifier]\ntimeout_sec = 20\nenv = {WANTED = "it\'s"}\n',
            "instruction.md": "Say hello.",
            "environment/Dockerfile": f"FROM {image}\nWORKDIR /app\n",
            "solution/solve.sh": 'echo "it\'s" > hello; touch /etc/mine\n',
            "tests/test.sh": verify,
        }
        git_repository(tmp_path / "set", inside("hello", files))
        [task] = load_tasks(tmp_path / "set")
        assert_sound(grader, task, ["failed"])
        forged = Patch.from_files({"solve.sh": "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.json"})
        assert grade(grader, task, forged).status == "failed"
        session = grader.open_session(task)
        assert session.run("pwd; echo $WANTED; ls /tests 2>/dev/null; touch /etc/mine").output == "/app\n\n"
        session.write("hello", "it's\n")
        assert grade(grader, task, read_diff(session.diff())).status == "passed"
        session.close()
    (tmp_path / "set/hello/tests/test.sh").unlink()
    with pytest.raises(InputError, match=r"hello: it has no tests/test\.sh"):
        load_tasks(tmp_path / "set")


DEFECTS4J = """#!/bin/sh -e
home=$(dirname "$0")/../..
if [ "$1" = checkout ]; then
  cp -r "$home/project_repos/lib" "$7" && cd "$7" && git apply "$home/framework/projects/Lib/patches/1.src.patch"
else
  test ! -e "$home/framework/projects/Lib/patches" && test ! -e "$home/project_repos/lib" && sh build.sh
  java -cp build T > all_tests 2> failing_tests
fi
"""
TEST = """public class T { public static void main(String[] a) throws Exception {
  System.out.println("one(T)");
  if (One.f() != T.class.getResourceAsStream("/wanted").read() - '0') System.err.println("--- T::one");
  if (One.g() != Generated.TWO) System.err.println("--- U");
} }"""


def test_defects4j_builds_a_project_with_generated_sources_and_resources(grader, tmp_path, monkeypatch):
    """Defects4J's installer needs downloads, so a script in its layout stands in for its command."""
    code = "public class One {\n  static int f() { return %d; }\n  static int g() { return %d; }\n}\n"
    build = "mkdir build gen; echo 'class Generated { static int TWO = 2; }' > gen/Generated.java; cp test/wanted build"
    project = {"src/One.java": code % (1, 2), "test/T.java": TEST, "test/wanted": "1"}
    git_repository(tmp_path / "project_repos/lib", project | {"build.sh": f"{build}; javac -d build */*.java"})
    bug = write_diff(project, {"src/One.java": code % (0, 2)})
    about = {"active-bugs.csv": "bug.id,revision.id.fixed\n1,abc\n", "dir-layout.csv": "abc,src,test\n"}
    about |= {"patches/1.src.patch": bug, "trigger_tests/1": "--- T::one\njava.lang.AssertionError\n"}
    git_repository(tmp_path / "framework", inside("projects/Lib", about) | {"bin/defects4j": DEFECTS4J})
    (tmp_path / "framework/bin/defects4j").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/framework/bin:{os.environ['PATH']}")
    [task] = load_tasks("defects4j:all")
    assert_sound(grader, task)
    assert statuses(grade(grader, task, Patch.from_files({"src/One.java": code % (1, 3)}))) == ["passed", "failed"]
    for source, message in {"Lip": "did you mean 'Lib'", "Lib:2": "no active bug Lib-2", "-x": "expected"}.items():
        with pytest.raises(InputError, match=message):
            load_tasks(f"defects4j:{source}")
