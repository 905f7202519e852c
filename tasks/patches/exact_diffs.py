"""Writes a diff that gives back every byte, mode and link. It is valid Unicode, and `git apply` accepts it."""

import contextlib
import difflib
import hashlib
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from repairgym.tasks.patches.diffs import diff_text, header_name, parse_diff
from repairgym.tasks.patches.git_headers import HEADER, quoted, write_binary
from repairgym.tasks.patches.patch import LINK, REGULAR, Blob, PatchError, is_text, mode_of, split_lines
from repairgym.tasks.projects.git import NO_USER_SETTINGS, run_git

_MAX_DIFFLIB_LINES = 3000
"""difflib can take quadratic time, so git compares longer files."""
_MIN_HASTY_LINES = 200
"""From this length, difflib passes over frequent lines. If it then finds nothing in common, git is asked too."""
_PLAIN_HEADER = re.compile(rf"{HEADER}.*\n(?:new file mode {REGULAR:o}\n|deleted file mode .*\n)?(?=--- )")
"""Matches git's header where it says nothing that the lines after it do not."""


def join_diffs(parts: Iterable[str]) -> str:
    """A plain unified diff, unless a part needs git's header. Then all keep theirs, which tells git where each ends."""
    parts = list(parts)
    if all(map(_PLAIN_HEADER.match, parts)):
        parts = [_PLAIN_HEADER.sub("", part, count=1) for part in parts]
    return "".join(parts)


def diff_file(path: str, before: Blob | None, after: Blob | None, *, as_binary: bool = False) -> list[str]:
    """What turns one state of a path into another. None stands for no file. A binary diff omits the old text."""
    if before is not None and after is not None:
        if (before, before.mode) == (after, after.mode):
            return []
        if (before.mode == LINK) != (after.mode == LINK):
            return diff_file(path, before, None) + diff_file(path, None, after)
    header = f"{HEADER}{quoted(f'a/{path}')} {quoted(f'b/{path}')}\n{_modes(before, after)}"
    old, new = before or "", after or ""
    if old == new:
        return [header]
    mode = f" {before.mode:o}" if before is not None and after is not None and before.mode == after.mode else ""
    index = f"index {_blob_id(before)}..{_blob_id(after)}{mode}\n"
    if not as_binary and is_text(old) and is_text(new):
        source = header_name(None if before is None else quoted(f"a/{path}"))
        target = header_name(None if after is None else quoted(f"b/{path}"))
        body = f"--- {source}\n+++ {target}\n{_hunks(old, new)}"
        if LINK in (mode_of(before), mode_of(after)):
            return [header + index + body]
        if _reads_back(body, path, before, after):
            return [header + body]
    return [header + index + write_binary(new.encode(errors="surrogateescape"))]


def _modes(before: Blob | None, after: Blob | None) -> str:
    if before is not None and after is not None:
        return "" if before.mode == after.mode else f"old mode {before.mode:o}\nnew mode {after.mode:o}\n"
    if before is not None:
        return f"deleted file mode {before.mode:o}\n"
    return "" if after is None else f"new file mode {after.mode:o}\n"


def _hunks(old: str, new: str) -> str:
    old_lines, new_lines = split_lines(old), split_lines(new)
    if min(len(old_lines), len(new_lines)) <= _MAX_DIFFLIB_LINES:
        lines = list(difflib.unified_diff(old_lines, new_lines))[2:]
        if not old_lines or len(lines) < len(new_lines) or len(new_lines) < _MIN_HASTY_LINES:
            return diff_text(lines)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "old").write_bytes(old.encode())
        Path(folder, "new").write_bytes(new.encode())
        alone = NO_USER_SETTINGS | {"GIT_DIR": folder}
        output = run_git(Path(folder), ["diff", "--no-index", "--no-ext-diff", "old", "new"], variables=alone).stdout
    hunks = output[output.find(b"\n@@ ") + 1 :]
    return re.sub(rb"(?m)^(@@ [^@]* @@).*", rb"\1", hunks).decode()


def _reads_back(body: str, path: str, before: Blob | None, after: Blob | None) -> bool:
    """Our reader refuses a few sound diffs, such as one that looks as if it had been applied already."""
    with contextlib.suppress(PatchError):
        return parse_diff(body).apply({} if before is None else {path: before}) == {path: after}
    return False


def _blob_id(blob: Blob | None) -> str:
    if blob is None:
        return "0" * 40
    data = blob.encode(errors="surrogateescape")
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()
