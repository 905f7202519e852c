"""Sessions keep their files, hold their limits, and give nothing away."""

import gc
import os
import socket
from contextlib import closing

import psutil
import pytest

from repairgym.sandbox import ContainerError, SessionLimits
from repairgym.tasks import Task, read_diff, write_diff
from support import asserts_task, git_repository, grade

TASK = asserts_task("x = 1\n", "assert x == 2")


@pytest.fixture
def open_session(grader):
    opened = []

    def start(task=TASK, **limits):
        opened.append(grader.open_session(task, SessionLimits(**limits)))
        return opened[-1]

    yield start
    for session in opened:
        session.close()


def test_files_stay_between_commands_and_only_the_diff_is_graded(open_session, grader):
    session = open_session()
    assert session.run("sed -i s/1/2/ main.py; echo kept > /tmp/note; cd /tmp; A=1; sleep 99 &").exit_code == 0
    result = session.run("cat /tmp/note; pwd; echo $A >&2; grep -l sleep /proc/[0-9]*/comm; exit 3")
    assert (result.output, result.exit_code) == ("kept\n/testbed\n\n", 3)
    assert session.diff() == write_diff(TASK.files, {"main.py": "x = 2\n"})
    assert grade(grader, TASK, read_diff(session.diff())).status == "passed"


def test_reading_and_writing_agree_with_what_commands_see_before_and_after_the_first(open_session):
    session = open_session()
    assert session.read("main.py") == "x = 1\n"
    session.write("main.py", "x = 2\r\n")
    assert (session.read("main.py"), session.work().changes) == ("x = 2\r\n", {"main.py": "x = 2\r\n"})
    assert (
        session.run("cat main.py; mv main.py real.py; ln -s real.py main.py; echo x = 3 > real.py").output
        == "x = 2\r\n"
    )
    assert session.read("main.py") == "x = 3\n"
    session.write("main.py", "x = 4\n")
    assert session.read("real.py") == "x = 4\n"


def test_a_held_back_test_among_the_tasks_own_files_cannot_be_read(grader):
    files = {"main.py": "x = 1\n", "test_held.py": "def test_a():\n    pass\n"}
    listed = ["test_held.py::test_a"]
    task = Task(id="t", files=files, tests={"kind": "pytest", "fail_to_pass": listed, "held_back": listed})
    with closing(grader.open_session(task)) as session, pytest.raises(OSError, match="No such file"):
        session.read("test_held.py")


def test_the_next_session_finds_nothing_of_the_last(open_session):
    first = open_session()
    first.run("echo 2 > main.py; mkdir -p a/b /tmp/c; touch /dev/shm/d; chmod 0 a /tmp/c")
    first.close()
    second = open_session()
    assert second.run("find /testbed /tmp /dev/shm -mindepth 1; cat main.py").output == "/testbed/main.py\nx = 1\n"
    with pytest.raises(ContainerError, match="closed"):
        first.run("true")


def test_the_diff_has_new_changed_and_deleted_text_and_no_litter(open_session):
    files = {"main.py": "x = 1\n", "gone.py": "g\n", "same.py": "s\n", "dos.txt": "a\r\nb\r\n"}
    session = open_session(Task(id="t", files=files, tests=TASK.tests))
    session.run(r"""printf 'x = 3\n' > main.py; touch -d @0 main.py; rm gone.py; touch same.py; sed -i s/b/c/ dos.txt
        mkdir -p 'new dir' __pycache__ .git; echo n > 'new dir/[a].py'; echo c > __pycache__/c; echo g > .git/g
        mkfifo pipe; echo t > $'tab\tname'""")
    expected = {"dos.txt": "a\r\nc\r\n", "gone.py": None, "main.py": "x = 3\n", "new dir/[a].py": "n\n"}
    expected["tab\tname"] = "t\n"
    assert session.work().changes == read_diff(session.diff()).apply(files) == expected


@pytest.mark.parametrize(
    ("command", "limits", "limit"),
    [
        ("echo begun; sleep 99", {"command_seconds": 0.2}, "timeout"),
        (
            'echo begun; python3 -c \'b = b"x" * 2**28; __import__("time").sleep(9)\'',
            {"memory_mb": 64},
            "out_of_memory",
        ),
        ("echo begun; yes", {}, "output_limit"),
    ],
)
def test_a_command_is_stopped_at_a_limit_and_the_session_goes_on(open_session, command, limits, limit):
    session = open_session(**limits)
    result = session.run(command)
    assert (result.limit, result.exit_code, result.output[:5]) == (limit, None, "begun")
    assert len(result.output) < 10_100
    assert (session.run("cat main.py").output, session.spent) == ("x = 1\n", None)


def test_the_session_is_spent_by_the_sum_of_its_commands(open_session):
    slow, large = open_session(max_seconds=0.3), open_session(disk_mb=1)
    assert [slow.run("sleep 0.2").limit for _ in range(2)][1] == "timeout"
    spent = [large.run(f"head -c 700000 /dev/zero > /tmp/{name}") and large.spent for name in "ab"]
    assert (slow.spent, spent) == ("max_seconds", [None, "disk_mb"])


@pytest.mark.parametrize(
    "command", ["kill -9 1; kill -9 -1", "a\0b", "x" * 200_000, "echo \ud800", "rm -rf /testbed /tmp"]
)
def test_no_command_is_a_failure_of_ours(open_session, command):
    session = open_session()
    session.run(command)
    assert session.run("echo alive").output == "alive\n"
    assert session.work().changes in ({}, {"main.py": None})


def test_reading_and_writing_fail_as_files_do(open_session):
    session = open_session(command_seconds=0.5)
    session.write("a b/c.txt", "caf\udce9\n")
    assert session.read("a b/c.txt") == "caf\udce9\n"
    session.run("mkfifo pipe")
    for attempt in (lambda: session.read("none"), lambda: session.write("/usr/x", ""), lambda: session.read("pipe")):
        with pytest.raises(OSError, match=r"No such file|Read-only|timeout"):
            attempt()


def test_a_command_reaches_neither_the_host_nor_the_network(open_session, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("s")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [f"cat {tmp_path}/secret", f": < /dev/tcp/127.0.0.1/{server.getsockname()[1]}", "env | grep secret"]
        attempts += ["test $(id -u) = 0", "cat /proc/1/environ", "touch /usr/x", "unshare -U true"]
        session = open_session()
        assert [each for each in attempts if session.run(each).exit_code == 0] == []


def test_no_command_finds_the_fix_or_a_hidden_test(grader_with, tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    files = {"pkg/__init__.py": "", "pkg/core.py": "WORD = 'needle'\n", "test_held.py": "def test_a():\n    'needle'\n"}
    setup = "python3 -m compileall -q pkg; mkdir -p /opt/env/lib/python3/site-packages; cp -r pkg /opt/env/lib/*/site*"
    tests = {"kind": "pytest", "files": {"test_new.py": "def test_b():\n    'needle'\n"}}
    tests |= {"fail_to_pass": ["test_new.py::test_b", "test_held.py::test_a"], "held_back": ["test_held.py::test_a"]}
    repository = {"path": str(git_repository(tmp_path / "repository", files)), "setup": setup}
    task = Task(id="t", repository=repository, files={"pkg/core.py": "WORD = 'straw'\n"}, tests=tests)
    with grader_with() as grader:
        session = grader.open_session(task)
        search = "grep -rls {} /pristine /testbed /opt/env /tmp; find / -name .git -not -path '/usr/*' 2>/dev/null"
        assert session.run(search.format("straw")).output == "/testbed/pkg/core.py\n"
        assert session.run(search.format("needle")).output == ""
        assert session.diff() == ""


def test_a_container_that_dies_fails_its_session_and_is_never_handed_out(grader_with):
    with grader_with() as grader:
        busy, idle = grader.open_session(TASK), grader.open_session(TASK)
        containers = [busy._container, idle._container]
        idle.close()
        for container in containers:
            container.close()
        with pytest.raises(ContainerError):
            busy.run("true")
        assert grader.open_session(TASK).run("echo new").output == "new\n"


def test_many_sessions_leave_nothing_behind(grader_with):
    def held():
        gc.collect()  # An earlier test's grader may still hold its environments.
        return len(os.listdir("/proc/self/fd")), {each.pid for each in psutil.Process().children(recursive=True)}

    before = held()
    with grader_with(sessions=3) as grader:
        for _ in range(40):
            for session in [grader.open_session(TASK) for _ in range(3)]:
                assert (
                    session.run("ls -A . /tmp; touch litter /tmp/litter; sleep 99 &").output == ".:\nmain.py\n\n/tmp:\n"
                )
                session.close()
        assert grader.num_sessions == 0
        grader.open_session(TASK)
    assert held() == before
