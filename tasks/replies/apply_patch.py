"""Reads the `*** Begin Patch` format, which models learn for the `apply_patch` tool. It is a diff without numbers."""

import re
from itertools import groupby, pairwise

from repairgym.tasks.patches.patch import FileEdit, Hunk, Patch, PatchError

BEGIN, END = "*** Begin Patch", "*** End Patch"
_FILE = re.compile(r"\*\*\* (Add|Delete|Update) File: (.+)")
_MOVE, _END_OF_FILE = "*** Move to: ", "*** End of File"


def read_apply_patch(lines: list[str]) -> Patch:
    """Reads every such patch among the lines, and joins them into one. Raises PatchError."""
    inside, is_open = [], False
    for line in lines:
        if line.rstrip() in (BEGIN, END):
            is_open = line.rstrip() == BEGIN
        elif is_open:
            inside.append(line)
    if is_open:
        raise PatchError(f"the patch has no line {END}")
    headers = {number: found for number, line in enumerate(inside) if (found := _FILE.fullmatch(line.rstrip()))}
    if not headers:
        raise PatchError("the patch names no file")
    extents = pairwise([*headers, len(inside)])
    return Patch(tuple(_edit(headers[at][1], headers[at][2].strip(), inside[at + 1 : end]) for at, end in extents))


def _edit(action: str, path: str, body: list[str]) -> FileEdit:
    while body and not body[-1]:
        body.pop()
    if action == "Delete":
        return FileEdit(path, None)
    if action == "Add":
        return FileEdit(None, path, (Hunk.of_rows([f"+{line.removeprefix('+')}\n" for line in body]),))
    target = body.pop(0).removeprefix(_MOVE).strip() if body and body[0].startswith(_MOVE) else path
    hunks: list[Hunk] = []
    anchors: tuple[str, ...] = ()
    for is_header, group in groupby(body, lambda line: line.startswith("@@")):
        if is_header:
            # Some models write a unified diff's line numbers in the header, where they mean nothing.
            anchors = tuple(filter(None, (line[2:].strip() for line in group if not re.match(r"@@ -\d", line))))
        else:
            hunks.append(_hunk([line or " " for line in group if line.rstrip() != _END_OF_FILE], anchors, path))
    if not hunks and target == path:
        raise PatchError(f"{path}: the patch has no changes for it")
    return FileEdit(path, target, tuple(hunks))


def _hunk(rows: list[str], anchors: tuple[str, ...], path: str) -> Hunk:
    if stray := next((row for row in rows if row[0] not in " +-"), None):
        raise PatchError(f"{path}: a line of the patch begins with none of a space, + and -: {stray[:80]!r}")
    return Hunk.of_rows([f"{row}\n" for row in rows], anchors=anchors)
