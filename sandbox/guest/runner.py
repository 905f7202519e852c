"""The warm runner: takes one request at a time, forks for it, and answers with one JSON line."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import fcntl
import gc
import json
import os
import resource
import signal
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from . import confinement, evidence, interpreter, supervisor, tester, trees, working_copy, workspace
from .warm_process import WarmProcess

if TYPE_CHECKING:
    from subprocess import Popen

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _ALL_SEALS = 1033, 0xF
_libc = ctypes.CDLL(None)
_warm: list[WarmProcess] = []
"""The warm pytest, if there is one."""
_attachment: list[int] = []
"""The file with the latest attachment, which the host sends only when it changes."""


def serve() -> None:
    if os.getpid() != 1:
        raise SystemExit("the runner must be process 1 of its own namespace")
    # Where candidates share our user, these keep them from reading our memory or interrupting us.
    confinement.set_dumpable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    child_exits, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    user = _pick_user()
    workspace.fix_permissions()
    helpers: dict[str, Popen[bytes]] = {}
    interpreter.warm_up()
    clean = workspace.fingerprint()
    gc.freeze()
    getattr(_libc, "malloc_trim", int)(0)  # Every fork pays for each page that is held.
    session: list[working_copy.WorkingCopy] = []
    _answer({"ready": True})
    workspace.source = trees.receive(iter(_receive, bytearray()), _memory_file)
    _answer({})
    while True:
        secret = _receive_secret()
        request = json.loads(_receive())
        if request["has_new_attachment"]:
            _receive_attachment()
        if request["is_fork"] and _warm:
            request["files"].update(_warm[0].files)
        try:
            with workspace.acting_as(user):
                workspace.lay_out(request)
                if request["has_frames"]:
                    _receive_repository()
        except (OSError, UnicodeError) as error:
            answer: dict[str, Any] = {"layout_error": str(error), "errno": getattr(error, "errno", None)}
        else:
            if request["session"] in ("open", "diff", "read", "close"):
                answer = _manage_session(request, session, user)
            elif request["ask"]:
                answer = _ask_helper(request, user, helpers)
            else:
                answer = _run(request, secret, user, child_exits)
            if request["collect"] and request["session"] != "read":
                with workspace.acting_as(user):
                    answer["collected"] = workspace.collect(request["collect"])
        if session:  # Its files stay.
            answer.update(is_clean=True, bytes_added=session[0].bytes_added())
        else:
            answer["is_clean"] = _wipe(user) == clean
        answer["kept_bytes"] = sum(copy.cost for copy in workspace.kept) + sum(each.resident_bytes for each in _warm)
        answer["kept_bytes"] += workspace.source.resident_bytes
        answer["is_warm"] = bool(_warm)
        os.close(secret)
        _answer(answer)
        del request, answer


def _receive_repository() -> None:
    frames = iter(_receive, bytearray())
    try:
        working_copy.receive(frames)
    finally:
        for _ in frames:  # The next request comes after them.
            pass


def _wipe(user: int | None) -> list[object] | None:
    """Removes all files, and returns the fingerprint of what is left, or None if that fails."""
    try:
        workspace.wipe(user)
        return workspace.fingerprint()
    except (OSError, RecursionError):
        return None


def _manage_session(
    request: dict[str, Any], session: list[working_copy.WorkingCopy], user: int | None
) -> dict[str, Any]:
    """Opens, compares, reads or closes the working copy in `session`. Opening answers with the shell to use."""
    with workspace.acting_as(user):
        if request["session"] == "diff":
            return session[0].changes()
        if request["session"] == "read":
            return working_copy.read(request["collect"])
        session.clear()
        if request["session"] == "open":
            session.append(working_copy.WorkingCopy([path for path, text in request["files"].items() if text]))
    return {"stdout": "/bin/bash" if os.path.exists("/bin/bash") else "sh"}


def _receive() -> bytearray:
    """Reads one length-prefixed message, without buffering. Exits if the host has gone."""
    return _read_exactly(int.from_bytes(_read_exactly(8), "big"))


def _read_exactly(size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = os.readv(0, [rest])
        if not count:
            raise SystemExit
        rest = rest[count:]
    return data


def _memory_file(name: bytes) -> int:
    """A Python that was built for old systems, as conda's is, has no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError("cannot create a file in memory")
    return descriptor


def _receive_secret() -> int:
    """Reads the secret into an in-memory file. No copy is left in this process, whose memory every fork inherits."""
    data, descriptor = _receive(), _memory_file(b"secret")
    os.pwrite(descriptor, data, 0)
    data[:] = bytes(len(data))
    return descriptor


def _receive_attachment() -> None:
    """It is sealed, so that no run can change it for the next."""
    if _attachment:
        os.close(_attachment.pop())
    _attachment.append(_receive_secret())
    fcntl.fcntl(_attachment[0], _F_ADD_SEALS, _ALL_SEALS)


def _answer(answer: dict[str, Any]) -> None:
    sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
    sys.stdout.buffer.flush()


def _pick_user() -> int | None:
    """As root, picks a random user id for candidates, since the kernel counts processes by user across containers."""
    if os.getuid() != 0:
        return None
    with open("/proc/self/uid_map") as file:
        num_ids = max(int(row.split()[0]) + int(row.split()[2]) for row in file)
    first, end = (1 << 30, 1 << 31) if num_ids > 1 << 31 else (20000, 60000)
    return first + int.from_bytes(os.urandom(4), "big") % (end - first)


def _drop_privileges(user: int | None) -> None:
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)


def _run(request: dict[str, Any], secret: int, user: int | None, child_exits: int) -> dict[str, Any]:
    stdin = _memory_file(b"stdin")
    if request["stdin"]:
        with open(stdin, "wb", closefd=False) as file:
            file.write(request["stdin"].encode("utf-8", "surrogateescape"))
        os.lseek(stdin, 0, os.SEEK_SET)
    readers, writers = zip(*(os.pipe() for _ in range(3)))
    for writer in writers:
        os.fchmod(writer, 0o666)  # So that /dev/stdout opens.
    interpreter.prepare(request["python"] or {})
    descriptors = [stdin, writers[0], writers[0 if request["session"] else 1], writers[2]]
    if request["has_secret"]:
        descriptors.append(secret)
    if request["has_attachment"]:
        os.lseek(_attachment[0], 0, os.SEEK_SET)
        descriptors.append(_attachment[0])
    starting = None
    if request["stays_warm"]:
        _end_warm_process()
        starting = WarmProcess(request["files"])
        descriptors.append(starting.descriptor)
    watcher = supervisor.Supervisor(request, list(readers))
    pid = _start(request, user, descriptors)
    for descriptor in (stdin, *writers):
        os.close(descriptor)
    watcher.watch(pid, child_exits, _warm[0].pid if _warm else 0)
    if starting is not None:
        os.close(starting.descriptor)
        starting.adopt(watcher.reports())
        _warm.append(starting)
    workspace.kill_everything(_warm[0].pid if _warm else 0)
    if _warm and not _warm[0].is_intact():
        _end_warm_process()
    answer = watcher.answer()
    for descriptor in readers:
        os.close(descriptor)
    return answer


def _start(request: dict[str, Any], user: int | None, descriptors: list[int]) -> int:
    """Starts the run's process, as a fork of the warm pytest if the request asks for that and there is one."""
    if _warm:
        os.kill(_warm[0].pid, signal.SIGCONT)  # The last run may have stopped it.
    if request["is_fork"] and _warm:
        pid = _warm[0].fork(descriptors, _resource_limits(request))
        if pid is not None:
            return pid
        _end_warm_process()
    limits = _resource_limits(request)
    pid = os.fork()
    if pid == 0:
        _become_candidate(request, user, descriptors, limits)
    return pid


def _end_warm_process() -> None:
    if _warm:
        _warm.pop().close()


def _resource_limits(request: dict[str, Any]) -> list[list[int]]:
    if request["stays_warm"]:  # Its forks could not raise them.
        return []
    limits = request["limits"]
    return [
        [resource.RLIMIT_CORE, 0],
        [resource.RLIMIT_FSIZE, limits["disk"]],
        [resource.RLIMIT_NPROC, limits["processes"] + len(_warm)],
        [resource.RLIMIT_DATA, limits["data"]],
    ]


def _become_candidate(
    request: dict[str, Any], user: int | None, descriptors: list[int], limits: list[list[int]]
) -> NoReturn:
    status, exit_now = 126, os._exit
    try:
        signal.set_wakeup_fd(-1)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # The wrapper's enums cost a fork dozens of page faults.
        confinement.take_descriptors(descriptors)
        os.setsid()
        _drop_privileges(user)
        confinement.set_dumpable(True)
        _raise_oom_score()
        confinement.lower_limits(limits)
        if request["limits"]["deep_stack"]:  # The supervisor bounds it. A finite limit would size each thread's stack.
            resource.setrlimit(resource.RLIMIT_STACK, (resource.getrlimit(resource.RLIMIT_STACK)[1],) * 2)
        os.chdir(workspace.ROOT)
        job = request["python"]
        if job is None:
            _execute(request["argv"], request["env"], request["key"])
        if "names" in job:
            status = tester.run(job, request["env"])
        else:
            status = interpreter.run(job, "REPAIRGYM_COVERAGE" in request["env"])
    except BaseException as error:
        os.write(2, evidence.describe(error).encode("utf-8", "replace"))
    finally:
        exit_now(status)


def _raise_oom_score() -> None:
    try:
        descriptor = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(descriptor, b"1000")
        os.close(descriptor)
    except OSError:
        pass  # Some sandboxed kernels lack it.


def _execute(argv: list[str], settings: dict[str, str], key: str) -> NoReturn:
    os.environ.update(settings)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        evidence.Reporter(key).send(cannot_start=argv[0] + ": " + evidence.describe(error))
        raise


def _ask_helper(request: dict[str, Any], user: int | None, helpers: dict[str, Popen[bytes]]) -> dict[str, Any]:
    """Sends a line to a long-lived helper, such as a compiler. No candidate runs in a container that has one."""
    from subprocess import PIPE, Popen  # Imported late: it brings in `threading`, which makes every fork slower.

    name = " ".join(request["argv"])
    if name not in helpers:
        helpers[name] = Popen(
            request["argv"], stdin=PIPE, stdout=PIPE, cwd=workspace.ROOT, preexec_fn=lambda: _drop_privileges(user)
        )
    helper = helpers[name]
    assert helper.stdin is not None and helper.stdout is not None
    helper.stdin.write(request["ask"].encode() + b"\n")
    helper.stdin.flush()
    answer = dict(json.loads(helper.stdout.readline()))
    if answer.get("limit"):  # It may still be busy.
        helpers.pop(name).kill()
        helper.wait()
    return answer
