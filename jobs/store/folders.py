"""What the folders of runs and of evaluations share: one writer at a time, and JSON files with a version."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repairgym.common import FORMAT_VERSION, InputError, as_input_error, write_whole


@contextlib.contextmanager
def exclusive_folder(path: Path, *, marker: str, kind: str, name: str | None = None) -> Iterator[None]:
    """Locks a folder for this process. It must be new, empty or hold our `marker`, so no user's file is lost."""
    if path.is_dir() and not (path / marker).exists() and any(path.iterdir()):
        raise InputError(f"{path} is not empty and is not {kind}; choose another")
    with as_input_error(f"cannot use {path} as {kind}", OSError):
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {name or path}") from None
        (path / marker).touch()
        yield
    finally:
        os.close(descriptor)


def delete(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, [json.dumps({"version": FORMAT_VERSION, **content}, indent=2), "\n"])


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with as_input_error(f"{path} is damaged", ValueError, RecursionError):
        content: dict[str, Any] = json.loads(path.read_text())
    version = content.pop("version", None)
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; this release reads version {FORMAT_VERSION}")
    return content
