"""Sends a repository into a session, so that nothing there tells the task's own files from the commit's.

A mount of the commit would have the correct version of a buggy file, or a mask in its place. And a file that was
written over a copy would have a time and an inode of its own.
"""

import json
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from repairgym.tasks import LINK, REGULAR, Changes, mode_of

_CHUNK_BYTES = 1 << 20
_TICK_NS = 50_000_000
"""Files are dated this far back, so that a change gives them another time however soon it comes."""
_COMPILED = (".pyc", ".class", ".o")


def repository_frames(
    root: Path, files: Changes, is_tracked: Callable[[str], bool], hidden: Collection[str]
) -> Iterator[bytes]:
    """Yields what the guest's `working_copy.receive` reads: the tree with `files` over it, less the `hidden` paths.

    If `files` change anything, all sources get one new time, and what was compiled from the old ones is left out.
    """
    found = dict(_walk(root, "", hidden, (".git", "__pycache__")))
    now = time.time_ns() - _TICK_NS
    files = {_beyond_links(root, path): text for path, text in files.items()}
    own = {path: None if text is None else text.encode(errors="surrogateescape") for path, text in files.items()}
    is_altered = any(data is not None and not _holds(root / path, data) for path, data in own.items())
    folders = {str(folder) for path, data in own.items() if data is not None for folder in Path(path).parents[:-1]}
    for path in sorted(found.keys() | own.keys() | folders):
        status = found.get(path)
        if path in own and path not in folders:
            if (data := own[path]) is not None:
                kept = status.st_mode if status and stat.S_ISREG(status.st_mode) else REGULAR
                modified = now if is_altered or status is None else status.st_mtime_ns
                yield from _file(path, mode_of(files[path]) or kept, modified, data)
        elif path in folders or status is None or stat.S_ISDIR(status.st_mode):
            yield json.dumps([path, stat.S_IFDIR, 0, 0]).encode()
        elif stat.S_ISLNK(status.st_mode):
            yield from _file(path, LINK, 0, os.fsencode(os.readlink(root / path)))
        elif stat.S_ISREG(status.st_mode):
            is_source = is_altered and is_tracked(path)
            if is_source or not (is_altered and path.endswith(_COMPILED)):
                modified = now if is_source else status.st_mtime_ns
                yield from _file(path, status.st_mode, modified, (root / path).read_bytes())


def tree_frames(root: Path) -> Iterator[bytes]:
    """Yields frames of the same form for a whole tree as it is."""
    for path, status in _walk(root, "", (), ()):
        if stat.S_ISDIR(status.st_mode):
            yield from _file(path, status.st_mode, 0, b"")
        elif stat.S_ISLNK(status.st_mode):
            yield from _file(path, LINK, 0, os.fsencode(os.readlink(root / path)))
        elif stat.S_ISREG(status.st_mode):
            yield from _file(path, status.st_mode, status.st_mtime_ns, (root / path).read_bytes())


def _file(path: str, mode: int, modified: int, data: bytes) -> Iterator[bytes]:
    yield json.dumps([path, mode, len(data), modified]).encode()
    for at in range(0, len(data), _CHUNK_BYTES):
        yield data[at : at + _CHUNK_BYTES]


def _beyond_links(root: Path, path: str) -> str:
    """Where a file lands if one of its folders is a link."""
    real = Path(os.path.realpath((root / path).parent), Path(path).name)
    return str(real.relative_to(root)) if real.is_relative_to(root) else path


def _holds(file: Path, data: bytes) -> bool:
    return file.is_file() and file.read_bytes() == data


def _walk(
    root: Path, folder: str, hidden: Collection[str], unwanted: Collection[str]
) -> Iterator[tuple[str, os.stat_result]]:
    for entry in os.scandir(root / folder):
        path = folder + entry.name
        if entry.name not in unwanted and path not in hidden:
            yield path, entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(root, f"{path}/", hidden, unwanted)
