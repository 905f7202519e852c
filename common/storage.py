"""Folders in object storage (s3://BUCKET/PATH or gs://BUCKET/PATH), and the cache folder that holds their copies."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from repairgym.common.errors import InfrastructureError, InputError, reraise

_BUFFER_BYTES = 16 << 20


def cache_folder() -> Path:
    """Holds checkouts, prepared environments and local copies. Anything deleted from it is made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "repairgym")
    return Path(os.environ.get("REPAIRGYM_CACHE") or default).expanduser().resolve()


def is_remote(location: str | Path) -> bool:
    return "://" in str(location)


class Bucket:
    """One folder in object storage. File names are relative to it."""

    def __init__(self, uri: str) -> None:
        import pyarrow.fs

        self.uri = uri.rstrip("/")
        self._storage_errors = partial(reraise, InfrastructureError, f"cannot use {self.uri}", OSError, ValueError)
        scheme, _, self._root = self.uri.partition("://")
        if scheme not in ("s3", "gs") or not self._root or "?" in uri:
            raise InputError(f"{uri}: object storage is named as s3://BUCKET/PATH or gs://BUCKET/PATH")
        with self._storage_errors():
            if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):  # from_uri asks AWS for a region.
                self._files = pyarrow.fs.S3FileSystem(endpoint_override=endpoint)
            else:
                self._files = pyarrow.fs.FileSystem.from_uri(self.uri)[0]

    def listing(self, folder: str = "") -> dict[str, Any]:
        """Maps each file's name to its information, which has `size` and `mtime_ns`."""
        import pyarrow.fs

        selector = pyarrow.fs.FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True, recursive=True)
        with self._storage_errors():
            found = {info.path[len(self._root) + 1 :]: info for info in self._files.get_file_info(selector)}
        return {name: info for name, info in found.items() if info.is_file and not {"", ".."} & set(name.split("/"))}

    def read(self, name: str) -> bytes | None:
        with self._storage_errors(), contextlib.suppress(FileNotFoundError), self._reader(name) as source:
            return bytes(source.read())
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._storage_errors(), self._writer(name) as target:
            target.write(content)

    def upload(self, path: Path, name: str) -> None:
        with path.open("rb") as source, self._storage_errors(), self._writer(name) as target:
            shutil.copyfileobj(source, target, _BUFFER_BYTES)

    def copy(self, name: str, new_name: str) -> None:
        """Copies a file through this machine, since S3 copies no object above 5 GB in one request."""
        with self._storage_errors(), self._reader(name) as source, self._writer(new_name) as target:
            shutil.copyfileobj(source, target, _BUFFER_BYTES)

    def delete(self, name: str) -> None:
        with self._storage_errors(), contextlib.suppress(FileNotFoundError):
            self._files.delete_file(f"{self._root}/{name}")

    def download(self, folder: Path, wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Downloads the wanted files, except those that are there already with the same size and time."""
        for name, info in self.listing().items():
            path = folder / name
            if wanted(name) and not (path.exists() and stamp_of(path) == (info.size, info.mtime_ns)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with self._storage_errors(), self._reader(name) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target, _BUFFER_BYTES)
                os.utime(path, ns=(info.mtime_ns, info.mtime_ns))

    def _reader(self, name: str) -> Any:
        return self._files.open_input_stream(f"{self._root}/{name}", compression=None)

    def _writer(self, name: str) -> Any:
        return self._files.open_output_stream(f"{self._root}/{name}", compression=None)


def stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def copy_folder(uri: str, kind: str = "copies") -> Path:
    """The folder in which this machine keeps its copy of `uri`."""
    return cache_folder() / kind / hashlib.sha256(uri.rstrip("/").encode()).hexdigest()[:16]


def local_copy(location: str, *, weights: bool = True, wanted: Callable[[str], bool] = lambda _: True) -> str:
    """Fetches a folder's `wanted` files from object storage, once a machine. Any other name is returned as it is."""
    if not is_remote(location):
        return location
    bucket, folder = Bucket(location), copy_folder(location)
    if not (names := bucket.listing()):
        raise InputError(f"there is nothing at {location}")
    folder.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for path in list(folder.rglob("*")):
            if path.is_file() and str(path.relative_to(folder)) not in names:
                path.unlink()
        bucket.download(folder, lambda name: wanted(name) and (weights or not name.endswith(".safetensors")))
    return str(folder)


@contextlib.contextmanager
def writable(location: str) -> Iterator[Path]:
    """Yields a local folder, whose files are synced to the disk, or uploaded, when the block ends."""
    if not is_remote(location):
        Path(location).mkdir(parents=True, exist_ok=True)
        yield Path(location)
        for path in filter(Path.is_file, Path(location).rglob("*")):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # Other ranks may delete files.
                os.fsync(file.fileno())
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder(), prefix="upload-") as folder:
        yield Path(folder)
        bucket = Bucket(location)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            bucket.upload(path, str(path.relative_to(folder)))
