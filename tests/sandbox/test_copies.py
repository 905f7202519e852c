"""No other copy of a project gives its fix or its hidden tests away, and nothing shows which file has the bug."""

import os
from contextlib import closing

import pytest
from images import image_with

from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.sandbox.environments.copies import Copy, Listing, find_copies
from repairgym.tasks import Patch, Task
from support import git_repository, grade

pytestmark = pytest.mark.slow
SITE = "usr/lib/python3/dist-packages"
BUGGY = {"pkg/core.py": "WORD = 'straw'\n"}
FIXED = {"pkg/core.py": "WORD = 'needle'\n"}
REST = {"pkg/__init__.py": "", "pkg/a.py": "A = 1\n", "pkg/z.py": "Z = 1\n", "pkg/tests/__init__.py": ""}
HIDDEN = {"pkg/tests/test_new.py": "from pkg.core import WORD\ndef test_a():\n    assert WORD == 'needle'\n"}
TESTS = {"kind": "command", "command": "python3 -m pytest -q pkg/tests", "files": HIDDEN}
STATUS = "stat -c '%a %h %Y' pkg/a.py pkg/core.py pkg/z.py | sort -u"


def inside(folder, files):
    return {f"{folder}/{path}": text for path, text in files.items()}


def borrowing(path):
    return Patch.from_files({"pkg/core.py": f"exec(open('{path}').read())\n"})


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))


def test_a_session_finds_no_installed_test_and_no_sign_of_the_buggy_file(grader_with, tmp_path):
    setup = """python3 -m compileall -q pkg; mkdir -p /opt/env/lib/python3/site-packages build/lib dist
    cp -r pkg build/lib; echo "'needle'" | tee pkg/tests/test_new.py > dist/pkg-2.0-py3-none-any.whl
    cp -r pkg /opt/env/lib/python3/site-packages; rm pkg/tests/test_new.py
    cd /opt/env/lib/python3/site-packages; touch b.py; mkdir Other-1.dist-info b-1.dist-info
    echo pkg/core.py,sha256=needle,16 > Other-1.dist-info/RECORD; echo b.py,, > b-1.dist-info/RECORD"""
    repository = {"path": str(git_repository(tmp_path / "project", REST | FIXED)), "setup": setup}
    task = Task(id="t", repository=repository, files=BUGGY, reference=FIXED, tests=TESTS)
    with grader_with() as grader, closing(grader.open_session(task)) as session:
        assert session.run("grep -rls needle /pristine /testbed /opt/env /tmp").output == ""
        assert session.run("grep core /proc/mounts; find /opt/env -name '*.py*' -printf '%f'").output == "b.py"
        assert session.run("cat /opt/env/lib/*/*/*/RECORD").output == "b.py,,\n"
        [status] = session.run(STATUS).output.splitlines()
        assert int(status.split()[-1]) > 1e9
        assert session.run("ls -i pkg/*.py | sort -nc && find . -name '*.pyc'").describe() == "[no output]"
        assert grade(grader, task, Patch.from_files(FIXED)).status == "passed"
        assert grade(grader, task, borrowing("/opt/env/lib/python3/site-packages/pkg/core.py")).status == "failed"


@pytest.mark.docker
@pytest.mark.parametrize("writable", [False, True])
def test_copies_in_an_image_give_nothing_away(writable):
    later = REST | FIXED | HIDDEN
    files = (
        inside("testbed", REST | FIXED) | inside(SITE, later) | inside("srv/checkout", later | {".git/HEAD": "needle"})
    )
    files[f"{SITE}/pkg-2.dist-info/RECORD"] = "pkg/core.py,sha256=needle,16\n"
    with image_with(files, f"python3 -m compileall -q /{SITE}/pkg /testbed") as image:
        task = Task(id="t", image=image, repository={"writable": writable}, files=BUGGY, reference=FIXED, tests=TESTS)
        config = SandboxConfig(image=os.environ["REPAIRGYM_TEST_IMAGE"], slots=1)
        with LocalGrader(config) as grader, closing(grader.open_session(task)) as session:
            assert session.run(f"grep -rls needle /testbed /srv /{SITE}/pkg*").output == ""
            assert session.run(f"grep core /proc/mounts; find /testbed /{SITE}/pkg -name '*.pyc'").output == ""
            assert len(session.run(STATUS).output.splitlines()) == 1
            assert session.diff() == ""
            assert grade(grader, task, Patch.from_files(FIXED)).status == "passed"
            for folder in (SITE, "srv/checkout"):
                assert grade(grader, task, borrowing(f"/{folder}/pkg/core.py")).status == "failed"


def test_only_the_projects_own_packages_count_as_copies():
    project = {"src/space/pkg/__init__.py", "src/space/pkg/core.py", "tests/utils.py", "tests/six.py"}
    site, base = "/conda/envs/e/lib/python3.9/site-packages", "/conda/lib/python3.11/site-packages"
    names = ["space/pkg/__init__.py", "space/pkg/core.py", "space/other/core.py", "utils.py", "six.py", "conda/a.py"]
    listing = Listing(f"{folder}/{name}" for folder in (site, base) for name in names)
    [copy] = find_copies(listing, project, ["src/space/pkg/core.py", "tests/utils.py"], "/pristine")
    assert (copy, copy.parts(project, listing)) == (Copy(site, "src/"), {f"{site}/space/pkg"})
