"""The one record for a change to code, whatever format it was written in."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field

from repairgym.tasks.task import check_path

MAX_PATCH_BYTES = 8 << 20

Changes = dict[str, str | None]
"""The new text of each changed path, or None where it is deleted."""


class PatchError(Exception):
    """The patch cannot be read, or does not fit the code."""


@dataclass(frozen=True)
class Hunk:
    """Lines to find and the lines to put in their place, without line ends."""

    old: tuple[str, ...]
    new: tuple[str, ...]
    line: int | None = None
    """Where `old` should start, from 0: the nearest match is taken. With None the match must be unique."""
    final_newline: bool | None = None
    """Whether the file ends with a newline afterwards, where the hunk says."""
    signs: str | None = field(default=None, compare=False)
    """The first character of each line, where the hunk was written as a diff."""


@dataclass(frozen=True)
class FileEdit:
    source: str | None
    """The file that the hunks apply to. None for a new or wholly rewritten file."""
    target: str | None
    """Where the result goes. None deletes the source, and another path renames it."""
    hunks: tuple[Hunk, ...] = ()
    text: str | None = None
    """The whole new text, in place of hunks."""

    @property
    def paths(self) -> set[str]:
        return {posixpath.normpath(path) for path in (self.source, self.target) if path is not None}


@dataclass(frozen=True)
class Patch:
    edits: tuple[FileEdit, ...] = ()
    problem: str | None = None
    """Why the text of this patch could not be read. Such a patch never applies."""

    @classmethod
    def from_files(cls, files: Mapping[str, str]) -> "Patch":
        return cls(tuple(FileEdit(None, path, text=text) for path, text in files.items()))

    @property
    def paths(self) -> set[str]:
        return {path for edit in self.edits for path in edit.paths}

    def apply(self, files: Mapping[str, str]) -> Changes:
        """All of the patch applies, or PatchError is raised. `files` is left as it is."""
        if self.problem is not None:
            raise PatchError(self.problem)
        changes: Changes = {}

        def current(path: str) -> str | None:
            return changes[path] if path in changes else files.get(path)

        for edit in self.edits:
            source, target = _checked(edit.source), _checked(edit.target)
            before = "" if source is None else current(source)
            if before is None:
                raise PatchError(f"{source}: no such file")
            if edit.text is None and target not in (None, source) and current(str(target)) is not None:
                raise PatchError(f"{target}: the file already exists")
            after = edit.text if edit.text is not None else _apply_hunks(before, edit.hunks, str(source or target))
            if source is not None and source != target:
                changes[source] = None
            if target is not None:
                changes[target] = after
        if sum(len(text or "") for text in changes.values()) > MAX_PATCH_BYTES:
            raise PatchError(f"the changed files are larger than {MAX_PATCH_BYTES >> 20} MB")
        return changes


def split_lines(text: str) -> list[str]:
    """Lines with their ends. Unlike str.splitlines, a form feed is not a line end."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])


def bare_lines(text: str) -> list[str]:
    return [line.rstrip("\r\n") for line in split_lines(text)]


def _checked(path: str | None) -> str | None:
    try:
        return path if path is None else check_path(path)
    except ValueError as error:
        raise PatchError(str(error)) from None


def _apply_hunks(text: str, hunks: tuple[Hunk, ...], path: str) -> str:
    """Lines match whatever their line ends, and new lines get the file's own."""
    lines = split_lines(text)
    ending = "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
    final_newline = not lines or text.endswith("\n")
    if not final_newline:
        lines[-1] += ending
    bare = [line.rstrip("\r\n") for line in lines]
    shift = 0
    for number, hunk in enumerate(hunks, 1):
        start = locate_hunk(bare, hunk, shift, f"{path}: change {number}")
        span = slice(start, start + len(hunk.old))
        kept = dict(zip(bare[span], lines[span], strict=True))
        lines[span] = [kept.get(line, line + ending) for line in hunk.new]
        bare[span] = hunk.new
        if hunk.line is not None:
            shift = start - hunk.line + len(hunk.new) - len(hunk.old)
        if hunk.final_newline is not None:
            final_newline = hunk.final_newline
    result = "".join(lines)
    return result if final_newline else result.removesuffix("\n").removesuffix("\r")


def locate_hunk(lines: list[str], hunk: Hunk, shift: int, name: str) -> int:
    old, new = list(hunk.old), list(hunk.new)
    expected = (hunk.line or 0) + shift
    if not old:
        starts = [expected] if 0 <= expected <= len(lines) else []
    else:
        starts = [at for at, line in enumerate(lines) if line == old[0] and lines[at : at + len(old)] == old]
    if not starts:
        raise PatchError(f"{name} does not match the file")
    if hunk.line is None:
        if len(starts) > 1:
            raise PatchError(f"{name} matches {len(starts)} places")
        return starts[0]
    start = min(starts, key=lambda at: abs(at - expected))
    # Lines added at one end of a hunk leave its context intact, so it would match a second time.
    end = start + len(old)
    if len(new) > len(old) and new in (lines[start : start + len(new)], lines[max(end - len(new), 0) : end]):
        has_context_on_both_sides = bool(old) and old[0] == new[0] and old[-1] == new[-1]
        if not has_context_on_both_sides:
            raise PatchError(f"{name} is already applied")
    return start
