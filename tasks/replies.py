"""A model's reply, in any of three formats, read into a patch; and a known repair written as a reply."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from repairgym.tasks.diffs import mend_diff, parse_diff, write_diff
from repairgym.tasks.patch import MAX_PATCH_BYTES, FileEdit, Hunk, Patch, PatchError, bare_lines

ReplyFormat = Literal["diff", "edits", "whole"]
Form = Literal["valid", "recoverable", "malformed", "missing"]

SEARCH, DIVIDER, REPLACE = "<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE"
_DIFF_MARKER = re.compile(r"^(diff --git |@@ |@@\r?$|--- .*\n\+\+\+ )", re.MULTILINE)
_FENCE = re.compile(r"(`{3,})[^`]*")


@dataclass(frozen=True)
class Reply:
    format: ReplyFormat | None
    form: Form
    """`recoverable` is a diff that parses once mended; `missing` is a reply with no patch in it."""
    patch: Patch


@dataclass(frozen=True)
class _Block:
    label: str
    """The line before the fence, which may name a file."""
    text: str
    closed: bool


def read_reply(text: str, paths: Collection[str], *, mend: bool = False) -> Reply:
    """Detects the format. `paths` are the files that were shown. Without `mend`, a recoverable diff does not apply."""
    if len(text) > MAX_PATCH_BYTES:
        return Reply(None, "malformed", Patch(problem=f"the reply is larger than {MAX_PATCH_BYTES >> 20} MB"))
    lines = bare_lines(text)
    blocks = _code_blocks(lines)
    reply_format: ReplyFormat = "whole"
    try:
        if any(line.rstrip() == SEARCH for line in lines):
            reply_format = "edits"
            return Reply("edits", "valid", _read_edits(lines, paths))
        if _DIFF_MARKER.search(text):
            reply_format = "diff"
            fenced = [block.text for block in blocks if _DIFF_MARKER.search(block.text)]
            return _read_diff("".join(fenced) or text, paths, mend)
        if blocks:
            return Reply("whole", "valid", _read_whole(blocks, paths))
    except PatchError as error:
        return Reply(reply_format, "malformed", Patch(problem=str(error)))
    return Reply(None, "missing", Patch(problem="the reply has no diff, edit or code block"))


def write_reply(
    files: Mapping[str, str], changes: Mapping[str, str | None], reply_format: ReplyFormat, *, name_files: bool = True
) -> str:
    """The reply that makes these changes. Only a diff can delete a file."""
    if reply_format == "diff":
        return fence(write_diff(files, changes, context=1), "diff")
    parts = []
    for path, after in changes.items():
        label = f"{path}\n" if name_files else ""
        if reply_format == "whole":
            parts.append(label + fence(after or ""))
        else:
            parts += [label + edit for edit in _write_edits(files.get(path, ""), after or "")]
    return "\n".join(parts)


def reasoning_of(text: str, paths: Collection[str]) -> str:
    """The prose before a reply's patch, or before the last of its code blocks. Code that it quotes is left out."""
    patch = re.search(f"^{SEARCH}|{_DIFF_MARKER.pattern}", text, re.MULTILINE)
    prose: list[str] = []
    before, ticks = [], ""
    for line in bare_lines(text[: patch.start() if patch else None]):
        if ticks:
            ticks = "" if line.startswith(ticks) else ticks
        elif opening := _FENCE.fullmatch(line):
            ticks, before = opening[1], list(prose)
        elif _named_path(line, paths) is None:
            prose.append(line)
    return "\n".join(prose if patch else before).strip()


def fence(text: str, language: str = "") -> str:
    """A Markdown code block whose fence is longer than any in the text."""
    ticks = "`" * max([2, *(len(run) for run in re.findall(r"`+", text))]) + "`"
    ending = "" if text.endswith("\n") or not text else "\n"
    return f"{ticks}{language}\n{text}{ending}{ticks}"


def code_blocks(text: str) -> list[str]:
    """The contents of those that are closed."""
    return [block.text for block in _code_blocks(bare_lines(text)) if block.closed]


def _code_blocks(lines: list[str]) -> list[_Block]:
    blocks = []
    ticks, start = "", 0
    for at, line in enumerate([*lines, None]):
        if not ticks:
            if line is not None and (opening := _FENCE.fullmatch(line)):
                ticks, start = opening[1], at
        elif line is None or (line.startswith(ticks) and not line.rstrip().strip("`")):
            body = "".join(f"{row}\n" for row in lines[start + 1 : at])
            blocks.append(_Block(lines[start - 1] if start else "", body, closed=line is not None))
            ticks = ""
    return blocks


def _named_path(label: str, paths: Collection[str]) -> str | None:
    """The file that a line such as `**src/a.py**:` names."""
    name = label.strip().strip("#*`: ")
    looks_like_path = re.fullmatch(r"[\w./-]+\.\w+", name) is not None
    return name if name in paths or looks_like_path else None


def _only(paths: Collection[str]) -> str | None:
    return next(iter(paths)) if len(paths) == 1 else None


def _read_diff(text: str, paths: Collection[str], mend: bool) -> Reply:
    try:
        return Reply("diff", "valid", parse_diff(text))
    except PatchError as error:
        mended = parse_diff(mend_diff(text, _only(paths)))
        return Reply("diff", "recoverable", mended if mend else Patch(problem=str(error)))


def _read_edits(lines: list[str], paths: Collection[str]) -> Patch:
    marks = [line.rstrip() for line in lines]
    edits = []
    path = _only(paths)
    at = 0
    while at < len(lines):
        if marks[at] != SEARCH:
            at += 1
            continue
        try:
            divider = marks.index(DIVIDER, at)
            end = marks.index(REPLACE, divider)
        except ValueError:
            raise PatchError("a search/replace edit is not closed") from None
        labels = [line for line in lines[max(at - 2, 0) : at] if not _FENCE.fullmatch(line)]
        path = (_named_path(labels[-1], paths) if labels else None) or path
        if path is None:
            raise PatchError("a search/replace edit does not say which file it is for")
        old, new = tuple(lines[at + 1 : divider]), tuple(lines[divider + 1 : end])
        edits.append(FileEdit(path if old else None, path, (Hunk(old, new),)))
        at = end + 1
    return Patch(tuple(edits))


def _read_whole(blocks: list[_Block], paths: Collection[str]) -> Patch:
    closed = [block for block in blocks if block.closed]
    if not closed:
        raise PatchError("the code block is not closed")
    named = {path: block.text for block in closed if (path := _named_path(block.label, paths))}
    path = _only(paths)
    if named and (path is None or path in named):
        return Patch.from_files(named)
    if path is None:
        raise PatchError("a code block does not say which file it is for")
    # Models often quote the bug first and add a short example last.
    longest = max(len(block.text) for block in closed)
    return Patch.from_files({path: [block.text for block in closed if 2 * len(block.text) >= longest][-1]})


def _write_edits(before: str, after: str) -> list[str]:
    """One edit for each run of changed lines, widened until its search text is unique."""
    old, new = bare_lines(before), bare_lines(after)
    current, edits = list(old), []
    for tag, old_start, old_end, start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if tag == "equal":
            continue
        end = start + old_end - old_start  # Earlier edits are in `current`, so positions are those of `new`.
        low, high = start, end
        while (low > 0 or high < len(current)) and not _is_unique(current, low, high):
            low, high = (low - 1, high) if low > 0 else (low, high + 1)
        replacement = current[low:start] + new[start:new_end] + current[end:high]
        edits.append("\n".join([SEARCH, *current[low:high], DIVIDER, *replacement, REPLACE]))
        current[low:high] = replacement
    return edits


def _is_unique(lines: list[str], low: int, high: int) -> bool:
    wanted = lines[low:high]
    return bool(wanted) and sum(lines[at : at + len(wanted)] == wanted for at in range(len(lines))) == 1
