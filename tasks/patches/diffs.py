"""Reading and writing unified diffs."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import unidiff

from repairgym.tasks.patches.git_headers import BINARY, HEADER, GitHeader, read_binary, unquoted
from repairgym.tasks.patches.patch import (
    LINK,
    MAX_CHANGED_BYTES,
    MAX_PATCH_BYTES,
    Changes,
    FileEdit,
    Hunk,
    Patch,
    PatchError,
    side_of,
    split_lines,
)
from repairgym.tasks.task import Task

NO_NEWLINE = "\\ No newline at end of file\n"
_LOOSE_HUNK = re.compile(r"(?m)^@@(?: -(\d+)(?:,\d+)? \+(\d+))?.*\n((?:(?!@@|diff |--- .*\n\+\+\+ ).*\n)*+)")
"""A hunk whose counts cannot be trusted: its two starts, if it gives them, and its lines up to the next header."""
_HUGE_NUMBER = re.compile(r"@@[^@]*?\d{10}")
_OPPOSITE = {" ": " ", "+": "-", "-": "+"}
_BINARY_ENDINGS = (" differ\n", " has changed\n")
LEFT_OUT = "Left out, "
"""It begins each note that follows an agent's diff."""
_OPENING = re.compile(r"(`{3,}+)diff\n(?=--- |diff --git )")


def parse_diff(text: str) -> Patch:
    """Reads a diff exactly as written, or raises PatchError. An empty diff changes nothing."""
    if len(text) > MAX_PATCH_BYTES:
        raise PatchError(f"the patch is larger than {MAX_PATCH_BYTES >> 20} MB")
    if not text.strip():
        return Patch()
    written = split_lines(text)
    starts = [at for at, line in enumerate(written) if at == 0 or line.startswith(HEADER)]
    edits: list[FileEdit] = []
    left_out: list[str] = []
    room = MAX_CHANGED_BYTES
    for start, end in pairwise([*starts, len(written)]):
        own = _read_section(written[start:end], start, room, left_out)
        room = max(room - sum(len(edit.data or "") for edit in own), 0)
        edits += own
    if not any(edit.hunks or edit.source != edit.target or edit.mode or edit.data is not None for edit in edits):
        if left_out:
            raise PatchError(f"{left_out[0]}: the diff does not hold this binary file whole")
        raise PatchError("not a valid diff: it has no changes")
    notes = (f"binary files were left out: {', '.join(left_out)}",) if left_out else ()
    return Patch(tuple(edits), notes=notes)


def _read_section(written: list[str], offset: int, room: int, left_out: list[str]) -> list[FileEdit]:
    """Reads the lines up to git's next header. Adds to `left_out` each binary file whose new bytes are not given."""
    lines = [line.rstrip("\r\n") + "\n" for line in written]
    header = GitHeader.read(lines)
    written, lines = written[header.num_lines :], lines[header.num_lines :]
    if "copy from" in header.fields:
        raise PatchError(f"{header.fields.get('copy to')}: copied files are not supported")
    if header.names and lines and (lines[0] == BINARY or _is_binary_notice(lines[0])):
        source, target = header.paths
        if target is None:
            return [FileEdit(source, None, data="")]
        if lines[0] != BINARY or not "".join(lines[1:2]).startswith("literal "):
            left_out.append(target[:200])
            return [] if lines[0] == BINARY else _read_files(written[1:], lines[1:], offset, GitHeader())
        data = read_binary(lines[2:], room).decode(errors="surrogateescape")
        return [FileEdit(source, target, data=data, mode=LINK if header.is_link else header.new_mode)]
    for line in filter(_is_binary_notice, lines):
        left_out.append(line.removesuffix(" differ\n").rpartition(" b/")[2].strip()[:200])
    edits = _read_files(written, lines, offset + header.num_lines, header)
    if edits or not header.names:
        return edits
    return [FileEdit(*header.paths, mode=header.new_mode)]


def _is_binary_notice(line: str) -> bool:
    return line.startswith("Binary file") and line.endswith(_BINARY_ENDINGS)


def _read_files(written: list[str], lines: list[str], offset: int, header: GitHeader) -> list[FileEdit]:
    """Reads plain unified diffs. The header is that of the first."""
    # unidiff takes quadratic time over prose that begins like git's notice of a binary file.
    lines = ["Binary\n" if line.startswith("Binary file") else line for line in lines]
    # Python refuses to convert a huge number to an int.
    if any(line.startswith("@@") and _HUGE_NUMBER.match(line) for line in lines):
        raise PatchError("not a valid diff: a number in a hunk header is too large")
    try:
        files = unidiff.PatchSet(lines)
    except unidiff.UnidiffParseError as error:
        raise PatchError(f"not a valid diff: {str(error).strip()}") from None
    # unidiff passes over lines that follow a full hunk; they mean that its header undercounts.
    for file in files:
        for hunk in file:
            end = max((line.diff_line_no or 0 for line in hunk), default=0)
            after = end + (lines[end : end + 1] == [NO_NEWLINE])
            if after < len(lines) and _is_change(lines, after):
                place = f"the hunk that ends at line {offset + end}"
                raise PatchError(f"not a valid diff: {place} is longer than its header says")
    if sum(len(file) for file in files) != sum(line.startswith("@@") for line in lines):
        raise PatchError("not a valid diff: a hunk header is malformed")
    # If even the hunks' headers end with a carriage return, the diff's line ends say nothing about the files'.
    is_converted = any(line.startswith("@@") and line.endswith("\r\n") for line in written)
    own = lines if is_converted else written
    return [_edit(file, GitHeader() if number else header, own) for number, file in enumerate(files)]


def normalize_diff(text: str, only_path: str | None = None) -> str:
    """Repairs mechanical slips: wrong hunk counts, context lines that lost their space, a missing file header."""
    text = text.rstrip("\r\n") + "\n"
    first = re.search(r"(?m)^(@@|\+\+\+ )", text)
    if only_path is not None and first and first[0] == "@@":
        text = f"{text[: first.start()]}--- a/{only_path}\n+++ b/{only_path}\n{text[first.start() :]}"

    def recounted(hunk: re.Match[str]) -> str:
        rows = [line if line[0] in " +-\\" else " " + line for line in split_lines(hunk[3])]
        num_old, num_new = len(side_of(rows, "-")), len(side_of(rows, "+"))
        return f"@@ -{hunk[1] or 1},{num_old} +{hunk[2] or 1},{num_new} @@\n{''.join(rows)}"

    return _LOOSE_HUNK.sub(recounted, text)


def write_diff(files: Mapping[str, str], changes: Mapping[str, str | None], context: int = 3) -> str:
    """A diff that `git apply` and `patch` accept."""
    lines: list[str] = []
    for path, after in changes.items():
        before = files.get(path)
        source = header_name(None if before is None else f"a/{path}")
        target = header_name(None if after is None else f"b/{path}")
        lines += difflib.unified_diff(split_lines(before or ""), split_lines(after or ""), source, target, n=context)
    return diff_text(lines)


def header_name(name: str | None) -> str:
    """A side of a diff, or None if it has no file. Without the tab, `patch` would end a name at its first space."""
    if name is None:
        return "/dev/null"
    return f"{name}\t" if " " in name else name


def diff_text(lines: Iterable[str]) -> str:
    return "".join(line if line.endswith("\n") else f"{line}\n{NO_NEWLINE}" for line in lines)


def reverse_diff(text: str) -> str:
    """The diff that undoes this one. Raises PatchError."""
    lines = []
    for edit in reversed(parse_diff(text).edits):
        before = header_name(edit.target and f"a/{edit.target}")
        after = header_name(edit.source and f"b/{edit.source}")
        if edit.source and edit.target and edit.source != edit.target:
            lines += [f"diff --git {before} {after}\n", f"rename from {edit.target}\n", f"rename to {edit.source}\n"]
        if edit.hunks:
            lines += [f"--- {before}\n", f"+++ {after}\n"]
        shift = 0
        for hunk in edit.hunks:
            start = hunk.line or 0
            sides = ((start + shift, hunk.new), (start, hunk.old))
            lines.append("@@ -{} +{} @@\n".format(*(f"{at + bool(own)},{len(own)}" for at, own in sides)))
            shift += len(hunk.new) - len(hunk.old)
            for row in hunk.rows:
                end = "\n" if row.endswith("\n") else ""
                lines.append(_OPPOSITE[row[0]] + row[1:].rstrip("\r\n") + end)
    return diff_text(lines)


def _is_change(lines: list[str], at: int) -> bool:
    is_file_header = lines[at].startswith("--- ") and at + 1 < len(lines) and lines[at + 1].startswith("+++ ")
    is_mail_signature = lines[at] == "-- \n"
    return lines[at][0] in "+-" and not is_file_header and not is_mail_signature


def _edit(file: unidiff.PatchedFile, header: GitHeader, written: list[str]) -> FileEdit:
    source, target = _path(file.source_file, "a/"), _path(file.target_file, "b/")
    if source is None and target is None:
        raise PatchError("not a valid diff: a file has no name")
    if source and target and "rename from" not in header.fields:
        source = target  # As in `diff -u main.py.orig main.py`.
    source = None if "new file mode" in header.fields else source
    target = None if "deleted file mode" in header.fields else target
    hunks = tuple(_hunk(hunk, written) for hunk in file)
    if header.is_link:
        return FileEdit(source, target, data="\n".join("".join(side_of(hunk.rows, "+")) for hunk in hunks), mode=LINK)
    return FileEdit(source, target, hunks, mode=header.new_mode)


def _path(name: str, prefix: str) -> str | None:
    name = unquoted(name)
    return None if name == "/dev/null" else name.removeprefix(prefix)


def _hunk(hunk: unidiff.Hunk, written: list[str]) -> Hunk:
    rows = []
    for line in hunk:
        if line.line_type in (" ", "-", "+"):
            row = written[(line.diff_line_no or 0) - 1].removesuffix("\n") + "\n"
            rows.append(row if row[0] == line.line_type else f" {row}")  # An empty line of context may lack its space.
        elif line.line_type == "\\" and rows:  # "No newline at end of file" is about the line before it.
            rows[-1] = rows[-1].removesuffix("\n")
    return Hunk.of_rows(rows, hunk.source_start - 1 if hunk.source_length else hunk.source_start)


def read_diff(text: str) -> Patch:
    """Like `parse_diff`, but a diff that cannot be read gives a patch that does not apply."""
    try:
        return parse_diff(text)
    except PatchError as error:
        return Patch(problem=str(error))


def read_whole_diff(text: str) -> Patch:
    """Like `read_diff`, but nothing may be left out. It is for a task's own diffs, which must apply in full."""
    patch = read_diff(text)
    return Patch(problem=patch.notes[0]) if patch.notes else patch


def read_fenced_diff(text: str) -> Patch | None:
    """Reads an agent's answer, which is a fenced diff and notes, byte for byte. Returns None for any other text."""
    if not (opening := _OPENING.match(text)):
        return None
    diff, closing, rest = text[opening.end() :].partition(f"\n{opening[1]}")
    notes = tuple(filter(None, rest.split("\n")))
    if not closing or not all(note.startswith(LEFT_OUT) for note in notes):
        return None
    patch = read_diff(f"{diff}\n")
    return replace(patch, notes=patch.notes + notes, diff=f"{diff}\n")


_read_reference = lru_cache(maxsize=64)(read_diff)
"""Each verdict asks for its task's reference several times."""


def reference_of(task: Task) -> Patch | None:
    if task.reference_patch is not None:
        return _read_reference(task.reference_patch)
    return None if task.reference is None else Patch.from_files(task.reference)


def reference_changes(task: Task, sources: Mapping[str, str]) -> Changes:
    """What the task's reference changes in these files. That is nothing if it has none, or if it does not apply."""
    try:
        return (reference_of(task) or Patch()).apply(sources)
    except PatchError:
        return {}
