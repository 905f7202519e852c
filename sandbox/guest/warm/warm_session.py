"""The warm pytest of an agent's container. A pytest that the agent starts asks it for a fork. It suits Python 3.6."""

import _socket
import atexit
import fcntl
import marshal
import os
import runpy
import struct
import sys
import threading
import traceback
from importlib.machinery import PathFinder
from typing import Any, Dict, List

from .. import confinement, evidence
from . import preloading, rehearsal, session_bytecode, session_client, warm_pytest

_MAX_REQUEST_BYTES = 1 << 18
_WRITABLE = (evidence.ROOT, "/tmp/", "/dev/shm/")
_UNIMPORTANT = """PWD OLDPWD SHLVL _ PYTHONPATH PYTEST_ADDOPTS TEST_FILES TEST_NAMES PAGER MANPAGER LESS GIT_PAGER
    PIP_PROGRESS_BAR TQDM_DISABLE""".split()  # noqa: SIM905
"""Variables that do not count as a change, since neither Python's start nor a library's import rests on them."""


def main() -> None:
    key, job = evidence.read_secret()
    reporter = evidence.Reporter(key)
    sys.argv[0] = "pytest"
    with preloading.Preloader() as preloader:
        rehearsal.rehearse()
        warm_pytest.preload(job["preload"], preloader, reporter, bool)
    prologue = rehearsal.Prologue([[], ["-p", "no:cacheprovider"]])
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    listener.bind(session_client.ADDRESS)
    listener.listen(16)
    with warm_pytest.in_the_background(reporter, listener.detach()):
        request = _start_run(_fork_for_each_connection())
    prologue.install()
    session_bytecode.keep()
    os._exit(_run(request["words"]))


def _fork_for_each_connection() -> Any:
    """Forks twice, so that the runner reaps what is left of a run. Returns the connection, in the second fork."""
    listener: Any = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, evidence.EXTRA_FD)
    while True:
        descriptor, _ = listener._accept()
        between = os.fork()
        if not between:
            if os.fork():
                os._exit(0)
            listener.close()
            return _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, descriptor)
        os.close(descriptor)
        os.waitpid(between, 0)


def _start_run(connection: Any) -> Dict[str, Any]:
    """Returns in a fork that has the client's settings. This process stays to tell the client how that one ended."""
    pid = -1
    try:
        connection.send(b"?")  # This fails if the client is gone, as one of an earlier command or session is.
        message, rights, _, _ = connection.recvmsg(_MAX_REQUEST_BYTES, _socket.CMSG_SPACE(12))
        request: Dict[str, Any] = marshal.loads(message)
        if _starts_alike(request):
            connection.send(session_client.ACCEPTED)
            pid = os.fork()
        if pid > 0:
            fcntl.fcntl(connection, fcntl.F_SETOWN, pid)  # The fork is sent a signal that ends it if the client ends.
            fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
            status = os.waitpid(pid, 0)[1]
            connection.send(str(status).encode())
    finally:
        if pid:
            os._exit(0)
    connection.detach()
    confinement.take_descriptors(struct.unpack("3i", rights[0][2]))
    confinement.lower_limits([[kind, value] for kind, value in request["limits"] if value >= 0])
    os.chdir(request["folder"])
    os.umask(request["mask"])
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.path[:] = request["path"]
    return request


def _starts_alike(request: Dict[str, Any]) -> bool:
    """Whether the client's own process would have come to the state that this one is in."""
    ours, theirs = os.environ, request["variables"]
    if any(ours.get(name) != theirs.get(name) for name in {*ours, *theirs}.difference(_UNIMPORTANT)):
        return False
    if _installation(request["python"]) != _installation(sys.executable):
        return False
    if any(file.startswith(_WRITABLE) for file in [*request["loaded"], request["words"][0]]):
        return False
    folders = [each for each in request["path"] if (each + "/").startswith(_WRITABLE) and os.path.isdir(each)]
    names = {name.partition(".")[0] for folder in folders for name in os.listdir(folder)}.intersection(sys.modules)
    return not any(getattr(PathFinder.find_spec(name, folders), "has_location", False) for name in names)


def _installation(python: str) -> List[str]:
    return [os.path.dirname(python), os.path.realpath(python)]


def _run(words: List[str]) -> int:
    """Does what the interpreter would with these arguments, without the cost of tearing down the warm modules."""
    status: Any = 0
    try:
        if words[0] == "-m":
            sys.argv[:] = words[1:]
            runpy.run_module("pytest", run_name="__main__", alter_sys=True)
        else:
            sys.argv[:] = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as request:
        status = request.code or 0
    except BaseException:
        status = traceback.format_exc().rstrip()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return int(status) if isinstance(status, int) else 1


if __name__ == "__main__":
    main()
