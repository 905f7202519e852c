"""Writes a repair into the user's files."""

import contextlib
import os
import tempfile
from pathlib import Path

from repairgym.common.errors import InputError
from repairgym.jobs.fixing.project import Project, Texts


def apply_repair(project: Project, repair: Texts) -> None:
    """Every new file is on the disk, and every old one is checked, before the first is replaced."""
    staged: dict[str, Path] = {}
    try:
        try:
            for path, text in repair.items():
                descriptor, name = tempfile.mkstemp(".partial", ".repairgym-", (project.root / path).parent)
                staged[path] = Path(name)
                _fill(descriptor, project.sources[path].encode(text), like=project.root / path)
            for path in repair:
                if (project.root / path).read_bytes() != project.sources[path].data:
                    raise InputError(f"{path} has changed since it was tested, so nothing was applied")
        except OSError as error:
            raise InputError(f"cannot write {path}, so nothing was applied: {error.strerror}") from None
        for path, partial in staged.items():
            partial.replace(project.root / path)
    finally:
        for partial in staged.values():
            partial.unlink(missing_ok=True)


def _fill(descriptor: int, data: bytes, like: Path) -> None:
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        status = like.stat()
        with contextlib.suppress(PermissionError):
            os.fchown(descriptor, status.st_uid, status.st_gid)
        os.fchmod(descriptor, status.st_mode & 0o7777)
        os.fsync(descriptor)
