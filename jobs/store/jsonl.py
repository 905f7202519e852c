"""The one store for costly results: a JSON Lines file from which interrupted work resumes."""

import errno
import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from repairgym.common import FORMAT_VERSION, InputError
from repairgym.jobs.console import progress

Item = TypeVar("Item")
Row = dict[str, Any]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class JsonlStore(Mapping[Any, Row]):
    """Rows that are appended as they are computed, by their key fields. Only their places are held in memory."""

    def __init__(self, path: Path, *key_fields: str) -> None:
        self._path, self._key_of = path, itemgetter(*key_fields)
        self._places: dict[Any, tuple[int, int]] = {}
        """The offset and the length of each row's line."""
        self._descriptor: int | None = None
        if path.exists():
            self._read_places()

    def __getitem__(self, key: Any) -> Row:
        offset, length = self._places[key]
        row: Row = json.loads(os.pread(self._open(), length, offset))
        return row

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[Any]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def fill(self, title: str, items: Mapping[Any, Item], compute: Callable[[list[Item]], Iterable[Row]]) -> None:
        """Gives `compute` the items whose keys have no row yet, and stores the rows that it yields, in any order."""
        missing = [item for key, item in items.items() if key not in self]
        if not missing:
            return
        self._open()  # Nothing costly is begun that could not be stored.
        with progress(title, len(items), len(items) - len(missing)) as advance:
            for row in compute(missing):
                self.append(row)
                advance("")

    def append(self, row: Row) -> None:
        line = json.dumps({"version": FORMAT_VERSION, **row}).encode() + b"\n"
        num_written = os.write(self._open(), line)
        offset = os.lseek(self._open(), 0, os.SEEK_CUR) - num_written
        if num_written < len(line):
            os.ftruncate(self._open(), offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))
        self._places[self._key_of(row)] = offset, len(line)

    def _open(self) -> int:
        """Makes the file if need be. It stays open, so that its rows can be read even if another command deletes it."""
        if self._descriptor is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def _read_places(self) -> None:
        offset = 0
        with open(self._open(), "rb", closefd=False) as file:
            for number, line in enumerate(file, 1):
                if _is_half(line):
                    os.ftruncate(self._open(), offset)
                    return
                if line.strip():
                    self._places[self._key_in(line, number)] = offset, len(line)
                if not line.endswith(b"\n"):  # An editor may have taken away the last line's end.
                    os.write(self._open(), b"\n")
                    return
                offset += len(line)

    def _key_in(self, line: bytes, number: int) -> Any:
        try:
            key = self._key_of(json.loads(line))
            hash(key)
        except (ValueError, KeyError, TypeError, RecursionError):
            remedy = "move the file away, and what it held is computed again"
            raise InputError(f"{self._path} is damaged in line {number}; {remedy}") from None
        return key


def _is_half(line: bytes) -> bool:
    """Whether this is the start of a row, as a killed run may leave it. No row of ours holds a carriage return."""
    if line.endswith(b"\n") or b"\r" in line:
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


class JsonlCache(JsonlStore):
    """A store of values under a digest of their inputs, so that changed inputs never get an old value."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "key")

    def resolve(
        self, title: str, keyed: Sequence[tuple[str, Item]], compute: Callable[[list[Item]], Iterable[tuple[int, Any]]]
    ) -> list[Any]:
        """The value for each key. `compute` yields indices and values, and an item that it leaves out gets None."""

        def new_rows(missing: list[tuple[str, Item]]) -> Iterator[Row]:
            for index, value in compute([item for _, item in missing]):
                yield {"key": missing[index][0], "value": value}

        self.fill(title, {key: (key, item) for key, item in keyed}, new_rows)
        return [self.get(key, {}).get("value") for key, _ in keyed]
