"""Keeps a node's prepared trees and images within a disk budget. All the processes of the node share it.

Each entry is a folder with a record of its size. Whoever uses an entry holds a shared lock on it, and only entries
that nobody holds are evicted, the least recently used first.
"""

import contextlib
import fcntl
import gc
import hashlib
import json
import logging
import os
import secrets
import shutil
import socket
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from repairgym.common import cache_folder

_WAIT_SECONDS = 30
"""How long a new entry waits for room. Its caller may itself hold what is in the way, so it cannot wait for ever."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contents:
    """What an entry holds."""

    kind: str = "tree"
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes of each part. Entries share a part, such as an image's layer, by giving it the same name."""
    image: str | None = None
    engine: str | None = None
    """If we pulled or built the image, the Docker engine that has it. No other image is ever removed."""
    token: str = ""
    """It differs each time that the entry is filled, and is empty until that has finished."""
    image_id: str | None = None
    """Tells our image from one that the user has since given the same name."""
    is_first: bool = False
    """Whether it was begun when the cache had no finished entry of its kind."""


class Lease:
    """Keeps an entry from being evicted, for as long as anything refers to this object."""

    contents: Contents

    def __init__(self, folder: Path) -> None:
        self.folder, descriptor = folder, os.open(folder.with_suffix(".lock"), os.O_CREAT | os.O_WRONLY, 0o600)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)


class DiskCache:
    """The cache of prepared environments. `remove_image` returns whether it could remove an entry's image."""

    def __init__(self, budget_bytes: float | None, remove_image: Callable[[Contents], bool]) -> None:
        self.budget_bytes, self._remove_image = budget_bytes, remove_image
        self.name = f"{socket.gethostname()}:{_root()}"

    def acquire(self, identity: object, fill: Callable[[Path], Contents], planned: Contents | None = None) -> Lease:
        """Leases an entry, and first calls `fill` with its folder if it is new.

        `planned` is recorded meanwhile, so that what a killed process had begun is evicted too.
        """
        _root().mkdir(mode=0o700, parents=True, exist_ok=True)
        lease = Lease(self.folder_of(identity))
        if not (contents := _read(lease.folder)).token:
            with _locked(lease.folder.with_suffix(".fill")):
                if not (contents := _read(lease.folder)).token:
                    contents = self._fill(lease.folder, fill, planned or Contents())
        lease.contents = contents
        return lease

    def folder_of(self, identity: object) -> Path:
        return _root() / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

    def peek(self, identity: object) -> Contents:
        return _read(self.folder_of(identity))

    def images(self) -> list[str]:
        return [each.image for each in _entries().values() if each.image and each.token]

    def capacity(self) -> int | None:
        """About how many tasks' environments fit in the budget at once, if there is one."""
        if self.budget_bytes is None:
            return None
        if not (entries := {folder: each for folder, each in _entries().items() if each.token}):
            return 2  # No size is known until the first has been prepared.
        own = _own_bytes(entries)
        each_task = sum(_largest(kind, entries) for kind in {each.kind for each in entries.values()})
        return max(int((self.budget_bytes - _total(entries) + sum(own.values())) / max(each_task, 1)), 1)

    def _fill(self, folder: Path, fill: Callable[[Path], Contents], planned: Contents) -> Contents:
        is_first = not _finished(planned.kind, _entries())
        self._reserve(folder, planned)
        try:
            contents = replace(fill(folder), token=secrets.token_hex(8), is_first=is_first)
        except BaseException:
            remove_folder(folder)
            raise
        _write(folder, contents)
        if self.budget_bytes is not None:
            with _locked(_root() / "budget.lock"):
                self._evict(_entries(), self.budget_bytes)
        return contents

    def _reserve(self, folder: Path, planned: Contents) -> None:
        """Makes room for as much as the largest entry of its kind, since its own size is not known beforehand."""
        remove_folder(folder)
        deadline = time.monotonic() + _WAIT_SECONDS
        while self.budget_bytes is not None:
            with _locked(_root() / "budget.lock"):
                entries = _entries()
                size = _expected_bytes(planned.kind, entries)
                fits = self._evict(entries, max(self.budget_bytes - size, 0))
                if fits or time.monotonic() > deadline or size > self.budget_bytes:
                    if not fits:
                        _log.warning("The environments in use need more than the disk budget, which is exceeded")
                    _write(folder, replace(planned, parts={folder.name: size}))
                    return
            gc.collect()  # A lease in a cycle of references is held until this.
            time.sleep(0.5)
        _write(folder, planned)

    def _evict(self, entries: dict[Path, Contents], limit: float) -> bool:
        """Returns whether the entries now take at most `limit` bytes."""
        for folder in sorted(entries, key=_last_use):
            if _total(entries) <= limit:
                break
            with contextlib.suppress(BlockingIOError), _locked(folder.with_suffix(".lock"), fcntl.LOCK_NB):
                if entries[folder].engine is None or self._remove_image(entries[folder]):
                    remove_folder(folder)
                    del entries[folder]
        return _total(entries) <= limit


def folder_contents(folder: Path) -> Contents:
    """Measures a folder, by the blocks that it takes."""
    names = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)
    return Contents(parts={folder.name: sum(512 * os.lstat(name).st_blocks for name in names)})


def add_to_entry(file: Path, data: bytes) -> None:
    """Writes a file into an entry that is leased, and counts it towards the budget."""
    folder = file.parent
    with _locked(folder.with_suffix(".fill")):
        partial = file.with_suffix(".partial")
        partial.write_bytes(data)
        partial.replace(file)
        contents = _read(folder)
        _write(folder, replace(contents, parts={**contents.parts, f"{folder.name}/{file.name}": len(data)}))


def remove_folder(folder: Path) -> None:
    """The record goes first, so that a folder which is half removed never counts as ready."""
    (folder / "ready").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _root() -> Path:
    return cache_folder() / "environments"


@contextlib.contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        yield


def _read(folder: Path) -> Contents:
    """An entry whose record is missing or cannot be read counts as unfinished, and is filled again."""
    try:
        return Contents(**json.loads((folder / "ready").read_text()))
    except (FileNotFoundError, ValueError):
        return Contents()


def _write(folder: Path, contents: Contents) -> None:
    folder.mkdir(exist_ok=True)
    partial = folder / f"ready.{secrets.token_hex(4)}"
    partial.write_text(json.dumps(asdict(contents)))
    partial.replace(folder / "ready")


def _entries() -> dict[Path, Contents]:
    return {path.parent: _read(path.parent) for path in _root().glob("*/ready")}


def _last_use(folder: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return folder.with_suffix(".lock").stat().st_mtime
    return 0


def _total(entries: dict[Path, Contents]) -> int:
    return sum({name: size for each in entries.values() for name, size in each.parts.items()}.values())


def _own_bytes(entries: dict[Path, Contents]) -> dict[Path, int]:
    holders = Counter(name for each in entries.values() for name in each.parts)
    return {at: sum(size for name, size in each.parts.items() if holders[name] == 1) for at, each in entries.items()}


def _expected_bytes(kind: str, entries: dict[Path, Contents]) -> int:
    """The first entry alone tells nothing, as most of it may be layers that the next one shares."""
    finished = list(_finished(kind, entries).values())
    return 0 if len(finished) == 1 and finished[0].is_first else _largest(kind, entries)


def _largest(kind: str, entries: dict[Path, Contents]) -> int:
    return max(_own_bytes(_finished(kind, entries)).values(), default=0)


def _finished(kind: str, entries: dict[Path, Contents]) -> dict[Path, Contents]:
    return {folder: each for folder, each in entries.items() if each.token and each.kind == kind}
