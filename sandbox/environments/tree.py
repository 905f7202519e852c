"""The files of a prepared repository, as mappings from path to text."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from repairgym.tasks import EXECUTABLE, MAX_CHANGED_BYTES, MAX_PATCH_BYTES, Blob, Changes

_TRACKED = "tracked"
"""A file beside a tree's folder."""


class Tree(Mapping[str, str]):
    """A repository's files on the host, read on demand.

    Links are never followed out of it. Bytes that are not UTF-8 survive being read and written back. Links and
    files above 8 MB can be read, but are not listed.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def __getitem__(self, path: str) -> str:
        with suppress(OSError, ValueError):  # A loop of links, or a name that no file can have.
            file = os.path.realpath(os.path.join(self.root, path))
            status = os.stat(file)
            is_inside = file.startswith(f"{self.root}/")
            if is_inside and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_CHANGED_BYTES:
                with open(file, encoding="utf-8", errors="surrogateescape", newline="") as stream:
                    text = stream.read()
                return Blob(text, EXECUTABLE) if status.st_mode & stat.S_IXUSR else text
        raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def resolve(self, path: str) -> str | None:
        """The path of the file that this one is or leads to, if it is in the tree."""
        file = Path(os.path.realpath(self.root / path))
        return str(file.relative_to(self.root)) if file.is_relative_to(self.root) and file.is_file() else None

    def is_tracked(self, path: str) -> bool:
        """Whether git tracks the file, so that no `.gitignore` applies to it. Without a record, text files count."""
        return "\0" not in self.get(path, "\0") if self._tracked is None else path in self._tracked

    def record_tracked(self, paths: Iterable[str]) -> None:
        (self.root.parent / _TRACKED).write_bytes(b"\0".join(map(os.fsencode, paths)))

    @cached_property
    def _tracked(self) -> frozenset[str] | None:
        record = self.root.parent / _TRACKED
        return frozenset(os.fsdecode(record.read_bytes()).split("\0")) if record.exists() else None

    @cached_property
    def _paths(self) -> list[str]:
        files = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        readable = (file for file in files if not file.is_symlink() and file.stat().st_size <= MAX_PATCH_BYTES)
        return sorted(str(file.relative_to(self.root)) for file in readable)


class ChangedTree(Mapping[str, str]):
    """A tree with some files changed or deleted."""

    def __init__(self, tree: Mapping[str, str], changes: Changes) -> None:
        self._tree, self._changes = tree, changes

    def __getitem__(self, path: str) -> str:
        if (text := self._changes[path] if path in self._changes else self._tree[path]) is None:
            raise KeyError(path)
        return text

    def __iter__(self) -> Iterator[str]:
        return (
            path for path in dict.fromkeys([*self._tree, *self._changes]) if self._changes.get(path, "") is not None
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)
