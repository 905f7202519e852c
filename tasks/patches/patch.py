"""Represents a change to code, whatever format it was written in, and applies it."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

MAX_PATCH_BYTES = 8 << 20
MAX_CHANGED_BYTES = 128 << 20
"""The most that the files which one patch changes may hold afterwards."""
REGULAR, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000
"""The modes that git tells apart."""
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MAX_WORK = 1 << 30
_WORK_PER_LINE = 50

Changes = dict[str, str | None]
"""The new text of each changed path, or None where it is deleted. A file keeps its mode unless its text is a `Blob`.

Bytes that are not UTF-8 are surrogate escapes, in texts and in paths.
"""


class Blob(str):
    """A file's text together with its mode. The text of a link is its target. Comparisons ignore the mode."""

    mode: int

    def __new__(cls, text: str, mode: int = REGULAR) -> Self:
        blob = super().__new__(cls, text)
        blob.mode = mode
        return blob

    def __repr__(self) -> str:
        return f"Blob({super().__repr__()}, {self.mode:#o})"


def is_text(text: str) -> bool:
    """Whether it is UTF-8 without a null byte, so that a diff or a prompt can quote it."""
    return not _NOT_TEXT.search(text)


def mode_of(text: str | None) -> int | None:
    return text.mode if isinstance(text, Blob) else None


class PatchError(Exception):
    """The patch cannot be read, or does not fit the code."""


class WorkBudget:
    """Bounds the time spent on one patch. Each hunk is sought in its whole file, so the two sizes multiply."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, *texts: str, times: int = 1) -> None:
        self._spent += times * sum(len(text) + _WORK_PER_LINE * (1 + text.count("\n")) for text in texts)
        if self._spent > _MAX_WORK:
            raise PatchError("the patch has too many changes for files of this size")


@dataclass(frozen=True)
class Hunk:
    """Lines to find and the lines to put in their place, without line ends."""

    old: tuple[str, ...]
    new: tuple[str, ...]
    line: int | None = None
    """Where `old` should start, from 0: the nearest match is taken. With None the match must be unique."""
    anchors: tuple[str, ...] | None = None
    """If given, the match is the first that comes after the previous hunk and then after each of these lines."""
    rows: tuple[str, ...] = field(default=(), compare=False)
    """Where it was written as a diff, each line with its sign and with the end that it has in its file, if any."""

    @classmethod
    def of_rows(cls, rows: Sequence[str], line: int | None = None, anchors: tuple[str, ...] | None = None) -> Self:
        old, new = (tuple(text.rstrip("\r\n") for text in side_of(rows, sign)) for sign in "-+")
        return cls(old, new, line, anchors, tuple(rows))


def side_of(rows: Iterable[str], sign: str) -> list[str]:
    """The old lines of a diff's rows if `sign` is "-", and the new ones if it is "+", with their ends."""
    return [row[1:] for row in rows if row[0] in (" ", sign)]


@dataclass(frozen=True)
class FileEdit:
    """What a patch does to one file: it changes, creates, deletes or renames it."""

    source: str | None
    """The file that the hunks apply to. None for a new or wholly rewritten file."""
    target: str | None
    """Where the result goes. None deletes the source, and another path renames it."""
    hunks: tuple[Hunk, ...] = ()
    text: str | None = None
    """The whole new text, in place of hunks."""
    data: str | None = None
    """The same for a binary file or a link, which has no lines. What the path held before is not looked at."""
    mode: int | None = None
    """The mode afterwards, where the patch sets it."""

    @property
    def paths(self) -> set[str]:
        return {posixpath.normpath(path) for path in (self.source, self.target) if path is not None}


@dataclass(frozen=True)
class Patch:
    """A change to any number of files, as edits that apply in order."""

    edits: tuple[FileEdit, ...] = ()
    problem: str | None = None
    """Why the text of this patch could not be read. Such a patch never applies."""
    notes: tuple[str, ...] = ()
    """A sentence for each part of the work that is left out of `edits`. The verdict repeats them."""
    diff: str | None = field(default=None, compare=False, repr=False)
    """Its text, if it was read from a reply that is only a diff, as an agent's answer is."""

    @classmethod
    def from_files(cls, files: Mapping[str, str]) -> "Patch":
        return cls(tuple(FileEdit(None, path, text=text) for path, text in files.items()))

    @property
    def paths(self) -> set[str]:
        return {path for edit in self.edits for path in edit.paths}

    def apply(self, files: Mapping[str, str]) -> Changes:
        """Returns the changes to `files`, which it does not modify. Raises PatchError unless all edits apply."""
        if self.problem is not None:
            raise PatchError(self.problem)
        changes: Changes = {}
        budget = WorkBudget()

        def current(path: str) -> str | None:
            return changes[path] if path in changes else files.get(path)

        def is_taken(path: str) -> bool:
            """A link to a folder may have been deleted, and what lay beyond it is then out of the way."""
            folders = accumulate(path.split("/")[:-1], posixpath.join)
            return current(path) is not None and not any(folder in changes for folder in folders)

        for edit in self.edits:
            source, target = _checked(edit.source), _checked(edit.target)
            before = "" if source is None or edit.data is not None else current(source)
            if before is None:
                raise PatchError(f"{source}: no such file")
            after = edit.text if edit.data is None else edit.data
            if after is None:
                if target not in (None, source) and is_taken(str(target)):
                    raise PatchError(f"{target}: the file already exists")
                budget.spend(before)
                after = _apply_exactly(before, edit.hunks)
            if after is None:
                budget.spend(before, joined(line for hunk in edit.hunks for line in hunk.new), times=len(edit.hunks))
                after = _apply_hunks(before, edit.hunks, str(source or target))
            if mode := edit.mode or mode_of(before):
                after = Blob(after, mode)
            if source is not None and source != target:
                changes[source] = None
            if target is not None:
                changes[target] = after
        if sum(len(text or "") for text in changes.values()) > MAX_CHANGED_BYTES:
            raise PatchError(f"the changed files are larger than {MAX_CHANGED_BYTES >> 20} MB")
        return changes

    def text_after(self, path: str, files: Mapping[str, str]) -> str | None:
        """One file's text after its own edits alone, or None if they delete it or do not apply."""
        own = Patch(tuple(edit for edit in self.edits if path in edit.paths))
        try:
            return own.apply(files).get(path, files.get(path))
        except PatchError:
            return None


def split_lines(text: str) -> list[str]:
    """Splits text into lines with their ends. Unlike in str.splitlines, a form feed is not a line end."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])


def bare_lines(text: str) -> list[str]:
    if "\r" not in text:
        return text.removesuffix("\n").split("\n") if text else []
    return [line.rstrip("\r\n") for line in split_lines(text)]


def joined(lines: Iterable[str]) -> str:
    """Joins lines with a line end on both sides of each, so that a search in the result finds only whole lines."""
    return "\n".join(["", *lines, ""])


def _checked(path: str | None) -> str | None:
    """The path in normal form. It may have any character that a file's name can."""
    if path is None:
        return None
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts or not parts or "\0" in path:
        raise PatchError(f"the path {path!r} is not inside the task's folder")
    if len(path) > 4000 or any(len(part.encode(errors="replace")) > 255 for part in parts):
        raise PatchError(f"the path {path[:60]!r}... is too long")
    return "/".join(parts)


def _apply_exactly(text: str, hunks: tuple[Hunk, ...]) -> str | None:
    """Applies hunks as git does, with the line ends that they give. Returns None unless each fits byte for byte."""
    lines, bare = split_lines(text), bare_lines(text)
    pieces, at = [], 0
    for hunk in hunks:
        if not hunk.rows or hunk.line is None or not at <= hunk.line <= len(lines) or (lines and not hunk.old):
            return None
        new, end = side_of(hunk.rows, "+"), hunk.line + len(hunk.old)
        is_whole = all(line.endswith("\n") for line in (new[:-1] if end == len(lines) else new))
        if not is_whole or lines[hunk.line : end] != side_of(hunk.rows, "-") or _is_applied(bare, hunk, hunk.line):
            return None
        pieces += lines[at : hunk.line] + new
        at = end
    return "".join([*pieces, *lines[at:]])


def _apply_hunks(text: str, hunks: tuple[Hunk, ...], path: str) -> str:
    """Applies hunks in order. Line ends are ignored in matching, and new lines get the file's own."""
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
        shift = shift_after(hunk, start, shift)
        if unterminated := {row[0] for row in hunk.rows if not row.endswith("\n")}:
            final_newline = unterminated == {"-"}
    result = "".join(lines)
    return result if final_newline else result.removesuffix("\n").removesuffix("\r")


def shift_after(hunk: Hunk, start: int, shift: int) -> int:
    """How far the lines after a hunk are from where the next hunk expects them. Unnumbered hunks expect line 0."""
    if hunk.anchors is not None:
        return start + len(hunk.new)
    return shift if hunk.line is None else start - hunk.line + len(hunk.new) - len(hunk.old)


def locate_hunk(lines: list[str], hunk: Hunk, shift: int, name: str) -> int:
    """The index in `lines` at which a hunk applies. Raises PatchError, which calls the hunk `name`."""
    old = list(hunk.old)
    expected = (hunk.line or 0) + shift
    if hunk.anchors is not None:
        start = _after_anchors(lines, hunk, expected)
    elif not old:
        start = expected if 0 <= expected <= len(lines) else None
    elif hunk.line is not None:
        start = _nearest(lines, old, min(max(expected, 0), len(lines)))
    elif (start := _first(lines, old, 0)) is not None and _first(lines, old, start + 1) is not None:
        count = joined(lines).count(joined(old)[:-1])
        raise PatchError(f"{name} matches {max(count, 2)} places")
    if start is None:
        raise PatchError(f"{name} does not match the file")
    if hunk.line is not None and _is_applied(lines, hunk, start):
        raise PatchError(f"{name} is already applied")
    return start


def _is_applied(lines: list[str], hunk: Hunk, start: int) -> bool:
    """Lines added at one end of a hunk leave its context intact, so it would match a second time."""
    old, new, end = hunk.old, list(hunk.new), start + len(hunk.old)
    has_context_on_both_sides = bool(old and new) and old[0] == new[0] and old[-1] == new[-1]
    may_repeat = len(new) > len(old) and not has_context_on_both_sides
    return may_repeat and new in (lines[start : start + len(new)], lines[max(end - len(new), 0) : end])


def _first(lines: list[str], wanted: list[str], start: int) -> int | None:
    """The first match from `start` on. It searches joined text, which takes linear time even if lines repeat."""
    text = joined(lines[start:])
    offset = text.find(joined(wanted))
    return None if offset < 0 else start + text.count("\n", 0, offset)


def _nearest(lines: list[str], wanted: list[str], expected: int) -> int | None:
    if lines[expected : expected + len(wanted)] == wanted:
        return expected
    above = lines[: expected + len(wanted)]
    from_end = _first(above[::-1], wanted[::-1], 0)
    starts = [None if from_end is None else len(above) - from_end - len(wanted), _first(lines, wanted, expected)]
    return min((start for start in starts if start is not None), key=lambda at: abs(at - expected), default=None)


def _after_anchors(lines: list[str], hunk: Hunk, start: int) -> int | None:
    """Locates a hunk below its anchors, but for those already passed. With no context or anchor, it goes last."""
    stripped, after = [line.strip() for line in lines], start
    passed, ahead = set(stripped[:start]), set(stripped[start:])
    for anchor in hunk.anchors or ():
        if anchor in passed and anchor not in ahead:
            continue
        try:
            start = stripped.index(anchor, after)
        except ValueError:
            return None
        after = start + 1
    return _first(lines, list(hunk.old), start) if hunk.old else after if hunk.anchors else len(lines)
