"""Keeps what runs have shown of an environment beside its prepared repository, for the node's other processes."""

import contextlib
import hashlib
import marshal
from pathlib import Path
from typing import Any

from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.bubblewrap import host_packages
from repairgym.sandbox.containers.container import ContainerSpec
from repairgym.sandbox.environments import preparation
from repairgym.sandbox.environments.disk_cache import add_to_entry
from repairgym.sandbox.grading.pytest_guard import harness_files

_FORMAT = 1
"""Raise it when a record's fields, or what they mean, change."""


class KeptFile:
    """The fields of one record. Another `key`, Python, list of packages or harness has another file."""

    def __init__(self, config: SandboxConfig, environment: ContainerSpec, kind: str, key: object) -> None:
        self._path = None
        if environment.tree is not None:
            name = digest(repr([_FORMAT, key, _software(config, environment)]))
            self._path = environment.tree.with_name(f"{kind}-{name}")

    def read(self) -> dict[str, Any]:
        """Empty if there is no file, or if it is damaged. The record is then made again."""
        if self._path is not None:
            with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
                return dict(marshal.loads(self._path.read_bytes()))
        return {}

    def write(self, fields: dict[str, Any]) -> None:
        if self._path is not None:
            with contextlib.suppress(OSError):  # The disk may be full, and only other processes lose by that.
                add_to_entry(self._path, marshal.dumps(fields))


def digest(text: str | None) -> str:
    return "" if text is None else hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _software(config: SandboxConfig, environment: ContainerSpec) -> list[object]:
    image = config.image_for(environment.image)
    folders = (Path(folder).parent for folder in environment.bin_folders)
    installed = sorted(path.name for folder in folders for path in folder.glob("lib/*/*/*-info"))
    return [preparation.identify(image), () if image else host_packages(), installed, harness_files()]
