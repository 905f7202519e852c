"""The files of a prepared repository, as mappings from path to text."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from repairgym.tasks import MAX_PATCH_BYTES, Changes


class Tree(Mapping[str, str]):
    """A repository's files on the host, read on demand.

    Links are never followed out of it. Bytes that are not UTF-8 survive being read and written back.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def __getitem__(self, path: str) -> str:
        try:
            file = (self.root / path).resolve()
            if file.is_relative_to(self.root) and file.is_file() and file.stat().st_size <= MAX_PATCH_BYTES:
                return file.read_bytes().decode("utf-8", "surrogateescape")
        except (OSError, RuntimeError, ValueError):  # A loop of links, or a name that no file can have.
            pass
        raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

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
