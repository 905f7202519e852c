"""Hands a repair over to the user: as a diff, or written into their files."""

import contextlib
import os
import stat
import tempfile
from itertools import takewhile
from pathlib import Path

from repairgym.common import InputError
from repairgym.jobs.fixing.project import Project
from repairgym.tasks import EXECUTABLE, LINK, REGULAR, Blob, Changes, mode_of, write_diff
from repairgym.tasks.patches.exact_diffs import diff_file, join_diffs


def diff_of(project: Project, repair: Changes) -> bytes:
    """A plain diff in the files' own encodings if only their lines change, and otherwise one in git's format."""
    sides = {path: (_blob_at(project.copy.root / path), repair[path]) for path in sorted(repair)}
    if all(_changes_only_lines(*each) for each in sides.values()):
        return write_diff(project.tree, dict(sorted(repair.items()))).encode(errors="surrogateescape")
    parts = (part for path, (old, new) in sides.items() for part in diff_file(path, old, _with_mode(new, old)))
    return join_diffs(parts).encode()


def apply_repair(project: Project, repair: Changes) -> None:
    """Writes a repair into the user's files. All are staged on disk and checked before the first is replaced."""
    staged: dict[str, Path] = {}
    with contextlib.ExitStack() as cleanup:
        try:
            for path, text in repair.items():
                _check_untouched(project, path, repair)
                if text is not None:
                    folders = takewhile(_is_folder, (project.root / each for each in reversed(Path(path).parents)))
                    *_, folder = folders
                    scratch = cleanup.enter_context(tempfile.TemporaryDirectory(".partial", ".repairgym-", folder))
                    staged[path] = Path(scratch, "file")
                    _write(staged[path], text, like=project.root / path)
        except OSError as error:
            raise InputError(f"cannot write {path}, so nothing was applied: {error.strerror}") from None
        for path in repair.keys() - staged.keys():
            (project.root / path).unlink()
            with contextlib.suppress(OSError):
                for folder in Path(path).parents[:-1]:
                    (project.root / folder).rmdir()
        for path, partial in staged.items():
            (project.root / path).parent.mkdir(parents=True, exist_ok=True)
            partial.replace(project.root / path)


def _check_untouched(project: Project, path: str, repair: Changes) -> None:
    """Raises unless the file, and whatever is on the way to it, is as it was when the project was copied."""
    for each in (path, *map(str, Path(path).parents[:-1])):
        if _blob_at(project.root / each) != _blob_at(project.copy.root / each):
            raise InputError(f"{each} has changed since it was tested, so nothing was applied")
    if _is_folder(project.root / path):
        inside = (
            str(file.relative_to(project.root)) for file in (project.root / path).rglob("*") if not _is_folder(file)
        )
        if other := next((each for each in inside if each not in repair), None):
            raise InputError(f"{path} is to become a file, but it holds {other}, so nothing was applied")


def _changes_only_lines(old: Blob | None, new: str | None) -> bool:
    if not old or not new or old.mode == LINK:
        return False
    return mode_of(new) in (None, old.mode) and "\0" not in old + new


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _blob_at(file: Path) -> Blob | None:
    if file.is_symlink():
        return Blob(os.readlink(file), LINK)
    if not file.is_file():
        return None
    mode = EXECUTABLE if file.stat().st_mode & stat.S_IXUSR else REGULAR
    return Blob(file.read_bytes().decode(errors="surrogateescape"), mode)


def _with_mode(text: str | None, before: Blob | None) -> Blob | None:
    return None if text is None else Blob(text, mode_of(text) or mode_of(before) or REGULAR)


def _write(partial: Path, text: str, like: Path) -> None:
    """A file that is replaced passes on its owner and its permissions, but for a change of whether it can be run."""
    if mode_of(text) == LINK:
        partial.symlink_to(text)
        return
    with partial.open("wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        status = (like if like.is_file() else partial).stat()
        mode = stat.S_IMODE(status.st_mode)
        if mode_of(text) == EXECUTABLE and not mode & stat.S_IXUSR:
            mode |= (mode & 0o444) >> 2
        elif mode_of(text) == REGULAR and mode & stat.S_IXUSR:
            mode &= ~0o111
        with contextlib.suppress(PermissionError):
            os.fchown(file.fileno(), status.st_uid, status.st_gid)
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
