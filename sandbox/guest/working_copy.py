"""Tells which files of a session's working copy have changed since it was laid out."""

from __future__ import annotations

import glob
import os
import stat
from typing import Any

from . import workspace

_IGNORED = (".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", "node_modules")
_MAX_CHANGED_FILES = 1000


class WorkingCopy:
    """Remembers the files' status in the runner, out of every command's reach."""

    def __init__(self, written: list[str]) -> None:
        for path in written:  # A change within the same tick of the clock would otherwise leave the same times.
            os.utime(os.path.join(workspace.ROOT, path), (0, 0))
        self._before, self._bytes_before = _stamps(), workspace.bytes_used()

    def bytes_added(self) -> int:
        return workspace.bytes_used() - self._bytes_before

    def changes(self) -> dict[str, Any]:
        """An answer with the new and changed files, and the paths of the deleted ones."""
        now = _stamps()
        changed = [path for path, stamp in now.items() if self._before.get(path) != stamp]
        changed.sort(key=lambda path: (path not in self._before, now[path][0], path))  # Litter is what does not fit.
        collected = workspace.collect([glob.escape(path) for path in changed[:_MAX_CHANGED_FILES]])
        return {"collected": collected, "deleted": sorted(self._before.keys() - now.keys())}


def _stamps() -> dict[str, tuple[int, ...]]:
    """The size, times and inode of each regular file. What cannot be listed counts as absent."""
    found: dict[str, tuple[int, ...]] = {}
    pending = [workspace.ROOT]
    while pending:
        try:
            for entry in os.scandir(pending.pop()):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    found[entry.path] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
                elif stat.S_ISDIR(status.st_mode) and entry.name not in _IGNORED:
                    pending.append(entry.path)
        except OSError:
            continue
    return found
