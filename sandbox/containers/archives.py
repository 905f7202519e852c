"""Reads a container's files through Docker's archives, which need no program there. A missing path raises NotFound."""

import contextlib
import io
import math
import os
import tarfile
from types import SimpleNamespace
from typing import Any

_CHUNK_BYTES = 32 << 10


def open_archive(container: Any, path: str) -> tarfile.TarFile:
    """Streams a folder, without taking its size in memory or on the disk."""
    chunks, _ = container.get_archive(path, _CHUNK_BYTES)
    stream: Any = SimpleNamespace(read=lambda size: next(chunks, b""))
    return tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK_BYTES)


def read_file(container: Any, path: str, max_bytes: float = math.inf) -> bytes | None:
    """The bytes of a regular file, or None if it is something else or is larger."""
    chunks, status = container.get_archive(os.fsencode(path))
    if status["mode"] >> 24 == 0 and status["size"] <= max_bytes:  # The high bits tell its type.
        return next(iter(unpacked(b"".join(chunks)).values()), None)
    return None


def unpacked(data: bytes) -> dict[str, bytes]:
    """The regular files of an archive, as far as it can be read."""
    found = {}
    with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            if (member.isfile() or member.islnk()) and (file := archive.extractfile(member)):
                found[member.name.removeprefix("./")] = file.read()
    return found
