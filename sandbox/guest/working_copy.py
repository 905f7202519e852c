"""Fills a session's working copy, and tells which of its files have changed since."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import stat
import time
from typing import Any, Iterator

from . import workspace

_TICK_NS = 50_000_000
"""Longer than a tick of the clock that files' times come from."""


def receive(frames: Iterator[bytearray]) -> None:
    """Writes a repository from the host: a frame that describes each entry, and then frames with its bytes."""
    for frame in frames:
        name, mode, size, modified = json.loads(frame)
        path = os.path.join(workspace.ROOT, name)
        if stat.S_ISDIR(mode):
            os.mkdir(path)
        elif stat.S_ISLNK(mode):
            os.symlink(bytes(next(frames)), os.fsencode(path))
        else:
            with open(path, "wb") as file:
                while size > 0:
                    size -= file.write(next(frames))
            os.chmod(path, stat.S_IMODE(mode))
            os.utime(path, ns=(modified, modified))


class WorkingCopy:
    """Remembers the files' status in the runner, out of every command's reach."""

    def __init__(self, written: list[str]) -> None:
        earlier = time.time_ns() - _TICK_NS  # A change within the same tick would otherwise leave the same times.
        for path in written:
            os.utime(os.path.join(workspace.ROOT, path), ns=(earlier, earlier))
        self._before, self._bytes_before = _listing(), workspace.bytes_used()

    def bytes_added(self) -> int:
        return workspace.bytes_used() - self._bytes_before

    def changes(self) -> dict[str, Any]:
        """An answer with the status before and now of each path that may have changed, and of each .gitignore."""
        now = _listing()
        pairs = ((path, self._before.get(path), now.get(path)) for path in self._before.keys() | now.keys())
        return {"entries": [each for each in pairs if each[1] != each[2] or each[0].endswith(".gitignore")]}


def read(paths: list[str]) -> dict[str, Any]:
    """An answer with the bytes of the regular files among these."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            whole = workspace.ROOT
            for part in path.split("/"):
                whole = os.path.join(whole, part)
                _make_readable(whole, os.lstat(whole).st_mode, undo)
            if stat.S_ISREG(os.lstat(whole).st_mode):
                with open(whole, "rb") as file:
                    found[path] = base64.b64encode(file.read()).decode()
    return {"collected": found}


def _listing() -> dict[str, tuple[int, int, str, str]]:
    """The mode, size, stamp and link's target of each file and empty folder, but for git's own."""
    found = {}
    pending = [""]
    with contextlib.ExitStack() as undo:
        while pending:
            folder = pending.pop()
            whole = os.path.join(workspace.ROOT, folder)
            with contextlib.suppress(OSError):  # Its path is too long.
                _make_readable(whole, os.lstat(whole).st_mode, undo)
                entries = list(os.scandir(whole))
                if folder and not entries:
                    found[folder[:-1]] = (stat.S_IFDIR, 0, "", "")
                for entry in entries:
                    if entry.name == ".git":
                        continue
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(f"{folder}{entry.name}/")
                    else:
                        stamp = f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
                        target = os.readlink(entry.path) if stat.S_ISLNK(status.st_mode) else ""
                        found[folder + entry.name] = (status.st_mode, status.st_size, stamp, target)
    return found


def _make_readable(path: str, mode: int, undo: contextlib.ExitStack) -> None:
    needed = 0o500 if stat.S_ISDIR(mode) else 0o400
    if mode & needed != needed:
        os.chmod(path, stat.S_IMODE(mode) | needed)
        undo.callback(os.chmod, path, stat.S_IMODE(mode))
