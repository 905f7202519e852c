"""Lays out a run's files, and removes every trace of the run afterwards."""

from __future__ import annotations

import base64
import contextlib
import functools
import glob
import os
import shutil
import signal
import stat
import time
from typing import Any, Iterator

from .clean_copy import CleanCopy
from .trees import Mounted, Tree

ROOT = "/testbed"
SCRATCH = (ROOT, "/tmp", "/dev/shm")
MAX_COLLECTED_BYTES = 64 << 20
_NUM_SWEEPS = 20
_LONG_AGO = 946_684_800
source: Tree = Mounted()
"""The container's repository."""
kept: list[CleanCopy] = []
"""The copy of a repository that is in the task's folder, if one stays between runs."""


@contextlib.contextmanager
def acting_as(user: int | None) -> Iterator[None]:
    """Switches to the candidate's user, so that files are never written or read with the runner's rights."""
    if user is None:
        yield
        return
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def fix_permissions() -> None:
    """Opens the scratch folders to candidates. Docker gives each the mode of the image's own folder beneath it."""
    for folder in SCRATCH:
        os.chmod(folder, 0o1777)
    if os.path.ismount("/root"):
        with contextlib.suppress(OSError):  # It may be the task's own read-only mount.
            os.chmod("/root", 0o755)


def lay_out(request: dict[str, Any]) -> None:
    if kept and not request["pristine"] and request["session"] in (None, "open"):
        kept.pop().close()
        _empty(ROOT)
    if request["pristine"] and not kept:
        copy = CleanCopy(source, ROOT)
        if copy.keep(has_short_runs=request["is_fork"] or request["stays_warm"]):
            kept.append(copy)
    files, modes = request["files"], request["modes"]
    for path in files:
        if files[path] is None:
            _delete(os.path.join(ROOT, path))
    # Links come last, so that nothing is written through one that a repair has made.
    for path in sorted(files, key=lambda path: stat.S_ISLNK(modes.get(path, 0))):
        if files[path] is not None:
            _put(os.path.join(ROOT, path), files[path].encode("utf-8", "surrogateescape"), modes.get(path, 0))
            if "\0" in files[path]:  # It may have been built from older sources, so `make` must not take it for new.
                os.utime(os.path.join(ROOT, path), (_LONG_AGO, _LONG_AGO))
    for path, encoded in request["blobs"].items():
        _put(os.path.join(ROOT, path), base64.b64decode(encoded), 0o755)


def _delete(path: str) -> None:
    """Like git, it also removes the folders that this leaves empty."""
    if os.path.lexists(path):
        os.unlink(path)
        folder = os.path.dirname(path)
        while folder.startswith(ROOT + "/") and _remove_if_empty(folder):
            folder = os.path.dirname(folder)


def _remove_if_empty(folder: str) -> bool:
    is_empty = not os.path.islink(folder) and set(os.listdir(folder)) <= {"__pycache__"}
    if is_empty:
        shutil.rmtree(folder)
    return is_empty


def _put(path: str, data: bytes, mode: int) -> None:
    """With a mode of 0, a file that is there keeps its own."""
    if os.path.lexists(path):
        if os.path.isdir(path) and not os.path.islink(path):
            _remove_if_empty(path)
        elif mode or os.path.islink(path):
            os.unlink(path)
    elif os.path.dirname(path) != ROOT:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    if stat.S_ISLNK(mode):
        if not data or b"\0" in data:
            raise OSError("a link has no valid target")
        os.symlink(data, os.fsencode(path))
        return
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, stat.S_IMODE(mode) or 0o644)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def collect(patterns: list[str]) -> dict[str, str]:
    found, room = {}, MAX_COLLECTED_BYTES
    for pattern in patterns:
        for path in sorted(glob.glob(os.path.join(ROOT, pattern), recursive=True)):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode) and status.st_size <= room and not path.startswith("/proc"):
                    room -= status.st_size
                    with open(path, "rb") as file:
                        found[path] = base64.b64encode(file.read()).decode()
    return found


def bytes_used() -> int:
    """The space used in the scratch folders, plus the kilobyte of kernel memory that even an empty file takes."""
    disks = [os.statvfs(folder) for folder in SCRATCH]
    return sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize + (disk.f_files - disk.f_ffree) * 1024 for disk in disks)


def other_processes(spared: int) -> list[int]:
    """The candidate's processes, which are all in the runner's namespace but the runner and the `spared` one."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) not in (1, spared)]


def kill_everything(spared: int) -> None:
    """Kills and reaps all of the candidate's processes. If they keep multiplying, the `spared` one dies with them.

    None can slip past a listing, since the eldest of any line is our child, and is listed until we reap it.
    """
    for _ in range(_NUM_SWEEPS if spared else 0):
        pids = other_processes(spared)
        if not pids:
            return
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, 0)


def wipe(user: int | None) -> None:
    if kept:
        try:
            with acting_as(user):
                kept[0].restore()
        except OSError:
            kept.pop().close()
    for folder in (*SCRATCH, "/dev/mqueue"):
        if not (kept and folder == ROOT):
            _empty(folder)


def _empty(folder: str) -> None:
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry.path)
        else:
            os.unlink(entry.path)


@functools.lru_cache(maxsize=None)
def _kernel_tables() -> list[int]:
    paths = ("/proc/self/limits", "/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg")
    return [os.open(path, os.O_RDONLY) for path in paths if os.path.exists(path)]


def fingerprint() -> list[object]:
    """State that a candidate can change and `wipe` cannot restore. If it changes, the container is replaced."""
    state: list[object] = [os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0), os.sched_getscheduler(0)]
    state += [os.pread(descriptor, 4096, 0) for descriptor in _kernel_tables()]
    for folder in SCRATCH:
        state.append(os.stat(folder).st_mode)
        with contextlib.suppress(OSError):
            state.append(os.listxattr(folder))
    return state
