"""A repository's files on the host, read as they are asked for."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from repairgym.tasks.patch import MAX_PATCH_BYTES


class Tree(Mapping[str, str]):
    """Links are never followed out of it. Bytes that are not UTF-8 survive being read and written back."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def __getitem__(self, path: str) -> str:
        try:
            file = (self._root / path).resolve()
            if file.is_relative_to(self._root) and file.is_file() and file.stat().st_size <= MAX_PATCH_BYTES:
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
        files = (Path(folder, name) for folder, _, names in os.walk(self._root) for name in names)
        readable = (file for file in files if not file.is_symlink() and file.stat().st_size <= MAX_PATCH_BYTES)
        return sorted(str(file.relative_to(self._root)) for file in readable)
