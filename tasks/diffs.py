"""Reading and writing unified diffs."""

import codecs
import difflib
import re
from collections.abc import Mapping
from itertools import pairwise

import unidiff

from repairgym.tasks.patch import MAX_PATCH_BYTES, FileEdit, Hunk, Patch, PatchError, split_lines
from repairgym.tasks.task import Task

NO_NEWLINE = "\\ No newline at end of file\n"
_HUNK_HEADER = re.compile(r"@@(?: -(\d+)(?:,\d+)? \+(\d+))?")
_HUGE_NUMBER = re.compile(r"@@[^@]*?\d{10}")
_BINARY_ENDINGS = (" differ\n", " has changed\n")


def parse_diff(text: str) -> Patch:
    """Reads a diff exactly as written, or raises PatchError. An empty diff changes nothing."""
    if len(text) > MAX_PATCH_BYTES:
        raise PatchError(f"the patch is larger than {MAX_PATCH_BYTES >> 20} MB")
    if not text.strip():
        return Patch()
    lines, binary_files = _without_binary_files([line.rstrip("\r\n") + "\n" for line in split_lines(text)])
    # unidiff takes cubic time over a header with a URL, and Python refuses to convert a huge number to an int.
    if any(line.startswith("diff --git ") and "://" in line for line in lines):
        raise PatchError("not a valid diff: a file is named by a URL")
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
                raise PatchError(f"not a valid diff: the hunk that ends at line {end} is longer than its header says")
    if sum(len(file) for file in files) != sum(line.startswith("@@") for line in lines):
        raise PatchError("not a valid diff: a hunk header is malformed")
    edits = tuple(_edit(file) for file in files)
    if not any(edit.hunks or edit.source != edit.target for edit in edits) and "\nnew mode " not in text:
        if binary_files:
            raise PatchError(f"{binary_files[0]}: binary patches are not supported")
        raise PatchError("not a valid diff: it has no changes")
    return Patch(edits, binary_files=binary_files)


def _without_binary_files(lines: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """Takes binary files out of a diff. Returns the remaining lines, and the names of those files."""
    kept: list[str] = []
    names, header, is_in_data = [], None, False
    for line in lines:
        if line.startswith("diff --git "):
            header, is_in_data = len(kept), False
        elif line.startswith(("@@", "--- ")):
            header, is_in_data = None, False
        if line == "GIT binary patch\n" or (line.startswith("Binary file") and line.endswith(_BINARY_ENDINGS)):
            naming = line if header is None else kept[header]
            names.append(naming.removesuffix(" differ\n").rpartition(" b/")[2].strip()[:200])
            del kept[len(kept) if header is None else header :]
            header, is_in_data = None, line.startswith("GIT")
        elif not is_in_data:
            # unidiff takes quadratic time over prose that begins like git's notice of a binary file.
            kept.append("Binary\n" if line.startswith("Binary file") else line)
    return kept, tuple(names)


def normalize_diff(text: str, only_path: str | None = None) -> str:
    """Repairs mechanical slips: wrong hunk counts, context lines that lost their space, a missing file header."""
    lines = split_lines(text.rstrip("\r\n") + "\n")
    normalized: list[str] = []
    at, has_file_header = 0, False
    while at < len(lines):
        has_file_header |= lines[at].startswith("+++ ")
        header = _HUNK_HEADER.match(lines[at])
        if header is None:
            normalized.append(lines[at])
            at += 1
            continue
        if only_path is not None and not has_file_header:
            normalized += [f"--- a/{only_path}\n", f"+++ b/{only_path}\n"]
            has_file_header = True
        end = at + 1
        while end < len(lines) and not lines[end].startswith(("@@", "diff ")) and not _is_file_header(lines, end):
            end += 1
        body = [line if line[0] in " +-\\" else " " + line for line in lines[at + 1 : end]]
        num_old, num_new = (sum(line[0] in signs for line in body) for signs in (" -", " +"))
        normalized += [f"@@ -{header[1] or 1},{num_old} +{header[2] or 1},{num_new} @@\n", *body]
        at = end
    return "".join(normalized)


def write_diff(files: Mapping[str, str], changes: Mapping[str, str | None], context: int = 3) -> str:
    """A diff that `git apply` and `patch` accept."""
    lines: list[str] = []
    for path, after in changes.items():
        before = files.get(path)
        name = f"{path}\t" if " " in path else path  # Without the tab, `patch` ends the name at its first space.
        lines += difflib.unified_diff(
            split_lines(before or ""),
            split_lines(after or ""),
            "/dev/null" if before is None else f"a/{name}",
            "/dev/null" if after is None else f"b/{name}",
            n=context,
        )
    return "".join(line if line.endswith("\n") else f"{line}\n{NO_NEWLINE}" for line in lines)


def reverse_diff(text: str) -> str:
    """The diff that undoes this one. Raises PatchError."""
    lines = []
    for edit in reversed(parse_diff(text).edits):
        before, after = (
            f"{side}/{path}" + "\t" * (" " in path) if path else "/dev/null"
            for side, path in (("a", edit.target), ("b", edit.source))
        )
        if edit.source and edit.target and edit.source != edit.target:
            lines += [f"diff --git {before} {after}\n", f"rename from {edit.target}\n", f"rename to {edit.source}\n"]
        lines += [f"--- {before}\n", f"+++ {after}\n"] * bool(edit.hunks)
        shift = 0
        for hunk in edit.hunks:
            start, old, new = hunk.line or 0, iter(hunk.old), iter(hunk.new)
            sides = ((start + shift, hunk.new), (start, hunk.old))
            lines.append("@@ -{} +{} @@\n".format(*(f"{at + bool(own)},{len(own)}" for at, own in sides)))
            shift += len(hunk.new) - len(hunk.old)
            body, signs = [], hunk.signs or ""
            for sign in signs:
                gone, come = next(new) if sign != "-" else "", next(old) if sign != "+" else ""
                body.append({" ": f" {gone}\n", "+": f"-{gone}\n", "-": f"+{come}\n"}[sign])
            if hunk.final_newline is not None:  # The markers change sides, as their lines do.
                ends = {max(at for at, sign in enumerate(signs) if sign in (" ", side)) for side in hunk.unterminated}
                body = [line + NO_NEWLINE * (at in ends) for at, line in enumerate(body)]
            lines += body
    return "".join(lines)


def _is_file_header(lines: list[str], at: int) -> bool:
    return lines[at].startswith("--- ") and at + 1 < len(lines) and lines[at + 1].startswith("+++ ")


def _is_change(lines: list[str], at: int) -> bool:
    is_mail_signature = lines[at] == "-- \n"
    return lines[at][0] in "+-" and not _is_file_header(lines, at) and not is_mail_signature


def _edit(file: unidiff.PatchedFile) -> FileEdit:
    source, target = _path(file.source_file, "a/"), _path(file.target_file, "b/")
    if source is None and target is None:
        raise PatchError("not a valid diff: a file has no name")
    info = str(file.patch_info or "")
    if source and target and "rename from" not in info:
        if "copy from" in info:
            raise PatchError(f"{target}: copied files are not supported")
        source = target  # As in `diff -u main.py.orig main.py`.
    return FileEdit(source, target, tuple(_hunk(hunk) for hunk in file))


def _path(name: str, prefix: str) -> str | None:
    name = name.strip()
    if len(name) > 1 and name[0] == name[-1] == '"':  # git's quoting of unusual names
        try:
            name = codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode()
        except UnicodeError:
            raise PatchError(f"not a valid diff: cannot read the file name {name}") from None
    return None if name == "/dev/null" else name.removeprefix(prefix)


def _hunk(hunk: unidiff.Hunk) -> Hunk:
    lines = [line for line in hunk if line.line_type in (" ", "-", "+")]
    old, new = (tuple(line.value.rstrip("\n") for line in lines if line.line_type != other) for other in "+-")
    # "No newline at end of file" is about the line before it.
    unterminated = "".join(sign for sign, kind in pairwise([" ", *(line.line_type for line in hunk)]) if kind == "\\")
    final_newline = set(unterminated) == {"-"} if unterminated else None
    start = hunk.source_start - 1 if old else hunk.source_start
    return Hunk(old, new, start, final_newline, "".join(line.line_type for line in lines), unterminated)


def read_diff(text: str) -> Patch:
    """Like `parse_diff`, but a diff that cannot be read gives a patch that does not apply."""
    try:
        return parse_diff(text)
    except PatchError as error:
        return Patch(problem=str(error))


def read_whole_diff(text: str) -> Patch:
    """Like `read_diff`, but refuses binary files too. It is for a task's own diffs, which must apply in full."""
    patch = read_diff(text)
    return Patch(problem=f"{patch.binary_files[0]}: binary patches are not supported") if patch.binary_files else patch


def reference_of(task: Task) -> Patch | None:
    if task.reference_patch is not None:
        return read_diff(task.reference_patch)
    return None if task.reference is None else Patch.from_files(task.reference)
