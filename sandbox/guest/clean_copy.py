"""Keeps the copy of a repository from one run to the next, and puts back only what a run has touched.

A candidate cannot hide a change. The kernel sets a file's change time, and reports each file that was opened for
writing, which covers writes through a memory map.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import stat
import struct
import time

from .trees import Tree

_libc = ctypes.CDLL(None)
_CLOSE_WRITE, _QUEUE_OVERFLOW = 0x8, 0x4000
_COARSE_CLOCK = 5
"""The clock that a file's times come from."""
_LARGE_BYTES, _BYTES_PER_FILE = 16 << 20, 32 << 10
"""A smaller tree is copied afresh. Making a file costs about as much as copying `_BYTES_PER_FILE`."""


class CleanCopy:
    """A copy of the tree `source` in the empty folder `target`."""

    def __init__(self, source: Tree, target: str) -> None:
        self._source, self._target = source, target
        self._stamps: dict[str, dict[str, tuple[int, ...]]] = {}
        """The stamp of each entry, by its folder and name."""
        self._watched: dict[int, str] = {}
        self._events, self.cost = -1, 0
        self._stamps[""] = {name: self._copy("", name) for name in source.names("")}

    def keep(self, *, has_short_runs: bool) -> bool:
        """Starts to watch it, and returns whether it is worth keeping. The kernel allows only so many watches.

        Even a small one is worth it in a container that `has_short_runs`.
        """
        if self.cost < _LARGE_BYTES and not has_short_runs:
            return False
        self._events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events < 0 or not all(map(self._watch, self._stamps)):
            self.close()
            return False
        _await_next_tick()
        return True

    def restore(self) -> None:
        """Makes it as it was. Raises OSError if that cannot be made sure of."""
        for folder, name in self._written():
            if name in self._stamps.get(folder, ()):
                self._stamps[folder][name] = ()
        self._restore("")
        self._written()  # Those were our own writes.
        _await_next_tick()

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)
        self._events = -1

    def _restore(self, folder: str) -> None:
        known, missing = self._stamps[folder], set(self._stamps[folder])
        for entry in list(os.scandir(self._target + folder)):
            status = entry.stat(follow_symlinks=False)
            is_folder = stat.S_ISDIR(status.st_mode)
            if known.get(entry.name) == _stamp(status) and not (is_folder and os.listxattr(entry.path)):
                missing.remove(entry.name)
                if is_folder:
                    self._restore(folder + "/" + entry.name)
            elif is_folder:
                shutil.rmtree(entry.path)
            else:
                os.unlink(entry.path)
        for name in missing:
            known[name] = self._copy(folder, name)

    def _copy(self, folder: str, name: str) -> tuple[int, ...]:
        path = folder + "/" + name
        target = self._target + path
        mode, size = self._source.mode_and_size(path)
        self.cost += size + _BYTES_PER_FILE if self._events < 0 else 0
        if stat.S_ISDIR(mode):
            os.mkdir(target)
            self._stamps[path] = {each: self._copy(path, each) for each in self._source.names(path)}
            os.chmod(target, stat.S_IMODE(mode))
            if self._events >= 0 and not self._watch(path):
                raise OSError("there are too many folders to watch")
        else:
            self._source.copy(path, target)
        return _stamp(os.lstat(target))

    def _watch(self, folder: str) -> bool:
        number: int = _libc.inotify_add_watch(self._events, os.fsencode(self._target + folder), _CLOSE_WRITE)
        self._watched[number] = folder
        return number >= 0

    def _written(self) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []
        while True:
            try:
                data, at = os.read(self._events, 1 << 20), 0
            except BlockingIOError:
                return found
            while at < len(data):
                number, mask, _, size = struct.unpack_from("iIII", data, at)
                if mask & _QUEUE_OVERFLOW:
                    raise OSError("too many files were written")
                found.append((self._watched.get(number, ""), os.fsdecode(data[at + 16 : at + 16 + size].rstrip(b"\0"))))
                at += 16 + size


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A folder's change time moves with its entries, which have stamps of their own."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino, status.st_mode
    return status.st_ino, status.st_mode, status.st_ctime_ns, status.st_size


def _await_next_tick() -> None:
    """A change within the same tick as our last write would leave the same time."""
    now = time.clock_gettime_ns(_COARSE_CLOCK)
    while time.clock_gettime_ns(_COARSE_CLOCK) == now:
        time.sleep(0.0005)
