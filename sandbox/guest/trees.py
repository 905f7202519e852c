"""The repository that each run gets a copy of. A path in it is empty for its top, and otherwise begins with a slash."""

from __future__ import annotations

import json
import os
import shutil
import stat
from typing import Callable, Iterator, Union

_PRISTINE = "/pristine"


class Mounted:
    """A repository in a read-only folder, which runs can read too."""

    resident_bytes = 0

    def names(self, folder: str) -> list[str]:
        return os.listdir(_PRISTINE + folder)

    def mode_and_size(self, path: str) -> tuple[int, int]:
        status = os.lstat(_PRISTINE + path)
        return status.st_mode, status.st_size

    def copy(self, path: str, target: str) -> None:
        shutil.copy2(_PRISTINE + path, target, follow_symlinks=False)


class Private:
    """A repository in an in-memory file that only the runner has open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.resident_bytes = descriptor, 0
        self._names: dict[str, list[str]] = {"": []}
        self._entries: dict[str, tuple[int, int, int, int]] = {}

    def add(self, description: bytearray, frames: Iterator[bytearray]) -> None:
        """Reads one entry. No copy of its bytes is left in this process, whose memory every fork inherits."""
        name, mode, size, modified = json.loads(description)
        path, start = "/" + name, self.resident_bytes
        folder, _, last = path.rpartition("/")
        self._names[folder].append(last)
        self._entries[path] = (mode, size, modified, start)
        if stat.S_ISDIR(mode):
            self._names[path] = []
        while self.resident_bytes < start + size:
            data = next(frames)
            self.resident_bytes += os.write(self._descriptor, data)
            data[:] = bytes(len(data))

    def names(self, folder: str) -> list[str]:
        return self._names[folder]

    def mode_and_size(self, path: str) -> tuple[int, int]:
        return self._entries[path][:2]

    def copy(self, path: str, target: str) -> None:
        mode, size, modified, start = self._entries[path]
        if stat.S_ISLNK(mode):
            os.symlink(os.pread(self._descriptor, size, start), os.fsencode(target))
            return
        with open(target, "xb", buffering=0) as file:
            end = start + size
            while start < end:
                start += os.sendfile(file.fileno(), self._descriptor, start, end - start)
        os.chmod(target, stat.S_IMODE(mode))
        os.utime(target, ns=(modified, modified))


Tree = Union[Mounted, Private]


def receive(frames: Iterator[bytearray], memory_file: Callable[[bytes], int]) -> Tree:
    """The repository in these frames, which have the form of a session's. If there are none, it is mounted."""
    tree = None
    for description in frames:
        tree = tree or Private(memory_file(b"repository"))
        tree.add(description, frames)
    return tree or Mounted()
