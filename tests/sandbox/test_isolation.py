"""Each promise of the sandbox, against files and loopback servers that the test makes."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import asserts_task, grade, statuses

REFUSED = """
import contextlib, os, socket, time
@contextlib.contextmanager
def refused():
    try:
        yield
    except OSError:
        return
    raise AssertionError("it was allowed")
"""


def holds(grader, *cases, **limits):
    verdict = grade(grader, asserts_task(REFUSED, *cases, **limits))
    assert verdict.status == "passed", verdict


def test_there_is_no_network(grader):
    with socket.create_server(("127.0.0.1", 0)) as server:
        holds(
            grader,
            f"with refused(): socket.create_connection({server.getsockname()}, 2)",
            "assert len(open('/proc/net/route').readlines()) <= 1",
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_hosts_files_and_environment_are_not_there(grader_with, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("s")
    monkeypatch.setenv("HOST_SECRET", "s")
    with grader_with() as grader:
        holds(
            grader,
            f"assert not os.path.exists('{tmp_path}/secret') and not os.path.exists('{__file__}')",
            "assert 'HOST_SECRET' not in os.environ",
            "with refused(): open('/proc/1/environ').read()",
            "import importlib.util\nassert importlib.util.find_spec('ray') is None",
        )


def test_candidates_are_not_root_and_cannot_write_to_the_system(grader):
    holds(
        grader,
        "assert 0 not in (os.getuid(), os.geteuid(), os.getgid(), *os.getgroups())",
        "assert 'CapEff:\\t0000000000000000' in open('/proc/self/status').read()",
        "assert 'NoNewPrivs:\\t1' in open('/proc/self/status').read()",
        "with refused(): os.setuid(0)",
        "import ctypes\nassert ctypes.CDLL(None).unshare(0x10000000) == -1",
        *(f"with refused(): open('{folder}/x', 'w')" for folder in ("", "/usr", "/dev", "/etc", "/var/tmp")),
    )


def test_processes_are_limited(grader):
    holds(grader, "with refused():\n  for _ in range(20): os.fork() or time.sleep(99)", processes=10)


def test_cpu_and_memory_are_summed_over_processes(grader):
    spin = "for _ in range(3):\n  if not os.fork():\n    while 1: pass\ntime.sleep(99)"
    assert grade(grader, asserts_task(REFUSED, spin, cpu_seconds=0.3, wall_seconds=999)).status == "timeout"
    hog = "for _ in range(4):\n  if not os.fork():\n    x = b'x' * (60 << 20); time.sleep(99)\ntime.sleep(99)"
    assert grade(grader, asserts_task(REFUSED, hog, memory_mb=128)).status == "out_of_memory"


def test_disk_is_limited(grader):
    many = "for n in range(30): open(f'/tmp/{n}', 'w').write('x' * 200_000)\ntime.sleep(9)"
    one = "with refused(), open('big', 'wb', 0) as f:\n  f.seek(3 << 20); f.write(b'x')"
    assert statuses(grade(grader, asserts_task(REFUSED, many, one, disk_mb=2))) == ["output_limit", "passed"]


@pytest.mark.parametrize(
    ("leave", "gone"),
    [
        ("for d in ('.', '/tmp', '/dev/shm'): open(d + '/x', 'w')", "not os.listdir('/tmp') + os.listdir('/dev/shm')"),
        ("os.makedirs('a/b'); os.chmod('a', 0)", "os.listdir() == ['main.py']"),
        ("for _ in range(1500): os.mkdir('d'); os.chdir('d')", "os.listdir() == ['main.py']"),
        ("os.fork() or (os.setsid(), time.sleep(99))", "sum(p.isdigit() for p in os.listdir('/proc')) == 2"),
        ("import math; math.pi = 3; os.environ['X'] = '1'", "__import__('math').pi > 3 and 'X' not in os.environ"),
        ("import ctypes; ctypes.CDLL(None).shmget(7, 4096, 0o1666)", "len(list(open('/proc/sysvipc/shm'))) == 1"),
        ("with contextlib.suppress(OSError): os.setpriority(0, 1, 19)", "os.getpriority(0, 0) < 19"),
        ("for s in (2, 9, 15, 19):\n  with contextlib.suppress(OSError): os.kill(1, s)", "os.getppid() == 1"),
    ],
    ids=["files", "locked folder", "deep folder", "process", "module", "shared memory", "priority", "signals"],
)
def test_a_run_leaves_nothing_for_the_next(grader, leave, gone):
    holds(grader, leave)
    holds(grader, f"assert {gone}")


@pytest.mark.slow
def test_the_same_holds_for_an_ordinary_user():
    """Root and other users get their isolation by different means, so root also runs this file as `nobody`."""
    if os.geteuid() != 0:
        pytest.skip("the other tests already ran as an ordinary user")
    root = Path(__file__).parents[2]
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        for name in ("common", "tasks", "sandbox", "rewards", "envs", "actors", "cluster"):
            shutil.copytree(root / name, f"{folder}/repairgym/{name}")
        shutil.copytree(root / "tests", f"{folder}/tests")
        shutil.copy(root / "pyproject.toml", folder)
        # A private mount namespace shows `nobody` this Python, wherever it is installed.
        packages = Path(find_spec("pytest").origin).parents[1]
        view = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", str(Path.home())]
        for needed in (sys.base_prefix, packages):
            view += ["--perms", "755", "--dir", str(Path(needed).parent), "--ro-bind", needed, needed]
        user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        tests = ["tests/sandbox/test_isolation.py", "tests/sandbox/test_verdicts.py", "-m", "not docker and not slow"]
        result = subprocess.run(
            [*view, *user, os.path.realpath(sys.executable), "-m", "pytest", "-q", *tests],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": folder, "PYTHONPATH": f"{folder}:{packages}"},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr
