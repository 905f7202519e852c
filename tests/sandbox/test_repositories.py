"""Tasks in a repository or an image."""

import io
import os
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import CancelledError

import pytest

from repairgym.tasks.patches.diffs import parse_diff, reference_of, write_diff
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.readers.swe_bench import SweBenchRow
from repairgym.tasks.task import Task
from support import git_repository, grade, statuses, wait_for

pytestmark = pytest.mark.slow
FILES = {
    "src/lib.py": "def f():\n    return 1\n",
    "tests/test_lib.py": "from lib import f\ndef test_old():\n    assert f()\n",
}
FIX = write_diff(FILES, {"src/lib.py": "def f():\n    return 2\n"})
NEW_TEST = write_diff(
    FILES, {"tests/test_lib.py": FILES["tests/test_lib.py"] + "def test_new():\n    assert f() == 2\n"}
)
LISTS = {"fail_to_pass": ["tests/test_lib.py::test_new"], "pass_to_pass": ["tests/test_lib.py::test_old"]}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    return git_repository(tmp_path / "repository", FILES)


def task_in(path, tests=None, **settings):
    tests = tests or {"kind": "pytest", "patch": NEW_TEST, **LISTS}
    return Task(id="t", repository={"path": str(path), **settings}, reference_patch=FIX, tests=tests)


def test_each_run_gets_a_clean_copy_of_the_commit_and_the_checkout_is_untouched(grader_with, repository):
    (repository / "src/lib.py").write_text("uncommitted")
    task = task_in(repository)
    with grader_with() as grader:
        assert statuses(grade(grader, task, reference_of(task))) == ["passed", "passed"]
        vandal = task_in(
            repository, {"kind": "command", "command": "rm -r src && ! touch /pristine/x && ! test -e .git"}
        )
        assert grade(grader, vandal).status == "passed"
        assert statuses(grade(grader, task)) == ["failed", "passed"]
    assert subprocess.check_output(["git", "status", "--short"], cwd=repository, text=True) == " M src/lib.py\n"


def test_files_can_be_added_deleted_and_renamed(grader_with, repository):
    diff = "diff --git a/src/lib.py b/new.py\nsimilarity index 100%\nrename from src/lib.py\nrename to new.py\n"
    task = task_in(repository, {"kind": "command", "command": "grep -q return new.py && ! test -e src/lib.py"})
    with grader_with() as grader:
        assert grade(grader, task, parse_diff(diff)).status == "passed"


def test_a_link_does_not_lead_a_patch_out_of_the_repository(grader_with, tmp_path, repository):
    (tmp_path / "secret").write_text("s\n")
    (repository / "link").symlink_to(tmp_path / "secret")
    git_repository(repository, {})
    patch = parse_diff(write_diff({"link": "s\n"}, {"link": "s\nt\n"}))
    with grader_with() as grader:
        assert grade(grader, task_in(repository), patch).status == "patch_error"


def test_set_up_runs_once_and_sees_no_candidate(grader_with, repository):
    setup = "cp src/lib.py /opt/env/seen; head -c 9 /dev/urandom | od -An -tx1 > stamp"
    task = task_in(repository, {"kind": "command", "command": "cat stamp /opt/env/seen; false"}, setup=setup)
    messages = set()
    for _ in range(2):
        with grader_with() as grader:
            messages.add(grade(grader, task, Patch.from_files({"src/lib.py": "candidate"})).tests[0].message)
    [message] = messages
    assert "return 1" in message


def test_a_failed_set_up_is_our_failure_with_its_output_and_leaves_no_copy(grader_with, repository, tmp_path):
    with grader_with() as grader:
        verdict = grade(grader, task_in(repository, setup="echo no such package; exit 7"))
    assert (verdict.status, verdict.total) == ("executor_error", 2)
    assert "status 7: no such package" in verdict.message
    assert not list((tmp_path / "cache").rglob("lib.py"))


def test_closing_the_grader_ends_a_set_up_and_leaves_no_copy(grader_with, repository, tmp_path):
    with grader_with() as grader:
        preparing = grader.inspect(type(grader).tree_of, task_in(repository, setup="touch /opt/env/begun; sleep 900"))
        wait_for(lambda: list((tmp_path / "cache").rglob("begun")))
    with pytest.raises(CancelledError, match="closed"):
        preparing()
    assert not list((tmp_path / "cache").rglob("lib.py"))


def test_a_users_virtual_environment_is_mounted_read_only(grader_with, repository, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (next((tmp_path / "venv").glob("lib/*/site-packages")) / "mine.py").write_text("")
    command = f"python -c 'import mine, lib' && ! touch {tmp_path}/venv/x"
    with grader_with() as grader:
        verdict = grade(
            grader, task_in(repository, {"kind": "command", "command": command}, venv=str(tmp_path / "venv"))
        )
    assert verdict.status == "passed", verdict


def test_a_repair_finds_no_correct_copy_of_a_file_with_an_injected_bug(grader_with, tmp_path, repository):
    """The commit has one, and so have its bytecode, its build folder and the installed package."""
    correct, buggy = "def f():\n    return 'needle'\n", {"src/pkg/core.py": "def f():\n    return 0\n"}
    git_repository(repository, {"src/pkg/__init__.py": "", "src/pkg/core.py": correct, "other.py": "'needle'\n"})
    setup = """python3 -m compileall -q src
        for to in build/lib /opt/env/lib/python3/site-packages; do mkdir -p $to; cp -r src/pkg $to; done"""
    search = "grep -rl needle /pristine /testbed /opt/env; python3 -c 'import pkg.core as c; print(c.f())'; false"
    tests, where = {"kind": "command", "command": search, "env": {"PYTHONPATH": "src"}}, {"path": str(repository)}
    with grader_with() as grader:
        plain = Task(id="t", repository={**where, "setup": setup}, tests=tests)
        assert grade(grader, plain).tests[0].message.count("core.") == 10
        message = grade(grader, plain.model_copy(update={"files": buggy})).tests[0].message
    assert message.splitlines()[1:] == ["/pristine/other.py", "/testbed/other.py", "0"]


@pytest.mark.docker
def test_a_swe_gym_row_runs_in_an_image_of_the_official_layout(grader_with, repository):
    import docker

    client, archive = docker.from_env(), io.BytesIO()
    activate = repository.parent / "activate"
    activate.write_text("conda() { export ACTIVE=$2; }\n")
    with tarfile.open(fileobj=archive, mode="w") as files:
        files.add(repository, "testbed")
        files.add(activate, "opt/miniconda3/bin/activate")
    container = client.containers.create(os.environ["REPAIRGYM_TEST_IMAGE"], ["true"])
    container.put_archive("/", archive.getvalue())
    image = container.commit("xingyaoww/sweb.eval.x86_64.project-monai_s_monai-0")
    container.remove()
    row = {"instance_id": "Project-MONAI__MONAI-0", "repo": "Project-MONAI/MONAI", "problem_statement": ""}
    row |= {"patch": FIX, "test_patch": NEW_TEST, **{name.upper(): ids for name, ids in LISTS.items()}}
    try:
        task = SweBenchRow.model_validate(row).task()
        with grader_with() as grader:
            assert statuses(grade(grader, task)) == ["failed", "passed"]
            assert grade(grader, task, reference_of(task)).status == "passed"
    finally:
        image.remove(force=True)


def test_requirements_are_installed_once_for_all_commits(grader_with, repository, tmp_path):
    wheel = tmp_path / "needed-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("needed.py", "")
        files.writestr("needed-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: needed\nVersion: 1\n")
        files.writestr("needed-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        files.writestr("needed-1.dist-info/RECORD", "")
    git_repository(repository, {"later": ""})
    tests, settings = {"kind": "command", "command": "python -c 'import needed, lib'"}, {"mounts": [str(wheel)]}
    with grader_with() as grader:
        for commit in ("HEAD", "HEAD~1"):
            verdict = grade(grader, task_in(repository, tests, commit=commit, requirements=[str(wheel)], **settings))
            assert verdict.status == "passed", verdict
            wheel.write_text("no longer a wheel")


VANDALISM = """
import mmap, os, shutil
before = os.stat("a/same-size")
open("a/same-size", "w").write("evil")
os.utime("a/same-size", ns=(before.st_atime_ns, before.st_mtime_ns))
with open("a/mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:4] = memory[:4].upper()
os.makedirs("new/deep")
os.link("a/linked", "new/deep/link")
open("new/deep/link", "w").write("evil")
os.rename("b", "moved")
os.symlink("/etc", "b")
shutil.rmtree("c")
os.chmod("d", 0)
"""


def test_a_large_copy_is_kept_between_runs_and_nothing_that_a_run_did_stays(grader_with, repository):
    names = ["a/same-size", "a/mapped", "a/linked", "b/b/file", "c/file", "d/file"]
    git_repository(repository, dict.fromkeys(names, "good") | {f"large/{n}": "x" * (6 << 20) for n in range(3)})
    state = "stat -c %i%z large/0; find . -printf '%p %m %y\\n' | sort | cksum; cat a/* b/b/* c/* d/*; false"
    with grader_with(slots=1, cache_size=0) as grader:

        def run(command):
            return grade(grader, task_in(repository, {"kind": "command", "command": command})).tests[0]

        first = run(state).message
        assert first.endswith("good" * 6)
        for script in (VANDALISM.replace('os.chmod("d", 0)', ""), VANDALISM.replace('"d", 0', '"d", 0o777')):
            assert run(["python3", "-c", script]).status == "passed"
            assert run(state).message == first
        assert run(["python3", "-c", VANDALISM]).status == "passed"
        assert run(state).message.splitlines()[2:] == first.splitlines()[2:]
