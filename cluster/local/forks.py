"""Starts Ray's workers as forks of the driver, so that torch and transformers are imported once and not by each role.

The driver imports what it needs, and forks a server before it has imported Ray. For each worker, Ray then runs
`fork_client.py`, and the server forks a process that takes over the client's arguments, environment and streams.
"""

import contextlib
import gc
import marshal
import os
import runpy
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import NoReturn

from repairgym.cluster.imports import import_quickly
from repairgym.cluster.local.fork_client import SERVER

_NOT_FORK_SAFE = ("ray", "torch", "pyarrow", "tokenizers")
"""Once a program has used one of these, it may have threads or connections that a fork would lack."""
_LONGEST_ADDRESS = 107


@dataclass(frozen=True)
class Preload:
    """The modules that workers start with. Importing them must not touch a GPU, which a fork could then not use."""

    driver: Sequence[str]
    """Those that the driver needs too. None of them may import Ray."""
    workers: Sequence[str]
    """The server imports these while Ray starts. None of them may import Ray either."""


@dataclass(frozen=True)
class _Request:
    """A worker that Ray wants, as its client describes it."""

    streams: list[int]
    command: list[str]
    """Python's own flags, the worker's script, and its arguments."""
    variables: dict[str, str]
    wanted: dict[str, str]
    """Those of the variables that its runtime environment sets. A working directory is among them, in PYTHONPATH."""
    folder: str
    client: int

    @classmethod
    def read(cls, connection: socket.socket) -> "_Request":
        streams = socket.recv_fds(connection, 1, 3)[1]
        with connection.makefile("rb") as file:
            return cls(streams, *marshal.loads(file.read()))


def can_fork() -> bool:
    is_alone = threading.active_count() == 1
    return sys.platform == "linux" and is_alone and not any(name in sys.modules for name in _NOT_FORK_SAFE)


@contextlib.contextmanager
def fork_server(preload: Preload, *, is_job: bool) -> Iterator[str]:
    """Yields the server's address, which is empty if it has none. The workers end with the block, or this process."""
    import_quickly(preload.driver)
    with contextlib.ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="repairgym-")  # Only this user may enter it.
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        address = os.path.join(folder, "forks")
        if len(os.fsencode(address)) > _LONGEST_ADDRESS:
            yield ""
            return
        lifeline, held = socket.socketpair()
        with socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener, lifeline:
            sys.stdout.flush()
            sys.stderr.flush()
            if not (server := os.fork()):
                _exit_after(lambda: _Server(listener, lifeline).serve(preload.workers, is_job))
        stack.callback(os.waitpid, server, 0)
        stack.enter_context(held)
        yield address


class _Server:
    """Forks workers until the driver closes its end of the `lifeline`, and then kills those that are left."""

    def __init__(self, listener: socket.socket, lifeline: socket.socket) -> None:
        self._listener, self._lifeline = listener, lifeline
        self._variables = {**os.environ, SERVER: listener.getsockname()}
        self._workers: set[int] = set()

    def serve(self, modules: Sequence[str], is_job: bool) -> None:
        if is_job and os.fork():  # Ray stops a job by a signal to all below its driver, which must finish its step.
            return
        self._leave_driver()
        try:
            import_quickly(modules)
            while self._lifeline not in (ready := select.select([self._listener, self._lifeline], [], [], 1)[0]):
                self._workers = {worker for worker in self._workers if not os.waitpid(worker, os.WNOHANG)[0]}
                if ready:
                    with contextlib.suppress(OSError, EOFError), self._listener.accept()[0] as connection:
                        self._fork(connection, _Request.read(connection))
        finally:
            for worker in self._workers:
                os.kill(worker, signal.SIGKILL)
            for worker in self._workers:
                os.waitpid(worker, 0)
            shutil.rmtree(os.path.dirname(self._listener.getsockname()), ignore_errors=True)

    def _leave_driver(self) -> None:
        """Lets go of the driver's signals and open files, such as its lock on the run folder."""
        gc.freeze()  # A collection would copy every page that holds an object.
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # Ray does this for all its processes.
        inherited = set(map(int, os.listdir("/proc/self/fd"))) - {2, self._listener.fileno(), self._lifeline.fileno()}
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in inherited - {null}:  # They stay taken, because the driver's objects still name them.
            os.dup2(null, descriptor, inheritable=False)

    def _fork(self, connection: socket.socket, request: _Request) -> None:
        try:
            if not request.wanted.items() <= self._variables.items():  # The modules were imported without these.
                return
            os.environ.clear()
            os.environ.update(request.variables)
            import_quickly(["ray"])  # It reads its settings as it is imported, so it waits for a worker's variables.
            gc.freeze()
            if not (worker := os.fork()):
                self._listener.close()
                self._lifeline.close()
                _exit_after(lambda: _become_worker(connection, request))
            self._workers.add(worker)
        finally:
            for stream in request.streams:
                os.close(stream)


def _become_worker(connection: socket.socket, request: _Request) -> None:
    os.setpgid(0, 0)
    os.chdir(request.folder)
    for number, stream in enumerate(request.streams):
        os.dup2(stream, number)
        os.close(stream)
    with contextlib.suppress(OSError):  # Ray has the kernel kill its workers first when memory runs out.
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{request.client}/oom_score_adj").read_text())
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    connection.sendall(b"!")
    sys.argv = list(dropwhile(lambda word: word.startswith("-"), request.command))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Runs a fork's work. The fork must never return to the driver's code, or run its handlers at exit."""
    status = 1
    try:
        work()
        status = 0
    except SystemExit as stop:
        status = int(bool(stop.code))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
