"""Reads a model's reply, in any of three formats, into a patch, and writes a known repair as a reply."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from repairgym.tasks.patches.diffs import normalize_diff, parse_diff, read_fenced_diff, write_diff
from repairgym.tasks.patches.patch import MAX_PATCH_BYTES, Patch, PatchError, bare_lines
from repairgym.tasks.replies.apply_patch import BEGIN, read_apply_patch
from repairgym.tasks.replies.edits import SEARCH, read_edits, reindent_edits, write_edits
from repairgym.tasks.replies.fences import fence, find_blocks, named_path, prose_lines, unindent_blocks
from repairgym.tasks.replies.thinking import answer_of, answer_start
from repairgym.tasks.replies.whole_files import read_whole

ReplyFormat = Literal["diff", "edits", "whole"]
Form = Literal["valid", "recoverable", "malformed", "missing"]

_DIFF_MARKER = re.compile(r"^(diff --git |@@ |@@\r?$|--- .*\n\+\+\+ )", re.MULTILINE)


@dataclass(frozen=True)
class Reply:
    """The patch in a model's reply, the format that it was written in, and how well formed it was."""

    format: ReplyFormat | None
    form: Form
    """`recoverable` is a patch that fits once its slips are corrected; `missing` is a reply with no patch in it."""
    patch: Patch


def read_reply(text: str, paths: Collection[str], *, lenient: bool = False) -> Reply:
    """Reads a reply in whichever format it has. A recoverable patch applies only if `lenient` is set.

    `paths` are the files that the prompt showed, as names or as a mapping from name to text.
    """
    if len(text) > MAX_PATCH_BYTES:
        return Reply(None, "malformed", Patch(problem=f"the reply is larger than {MAX_PATCH_BYTES >> 20} MB"))
    if (exact := read_fenced_diff(text)) is not None and exact.problem is None:
        return Reply("diff", "valid", exact)
    if (start := answer_start(text)) is None:
        return Reply(None, "missing", Patch(problem="the reply ends inside its thinking, so it has no answer"))
    files = paths if isinstance(paths, Mapping) else dict.fromkeys(paths, "")
    lines = unindent_blocks(bare_lines(text[start:]))
    blocks, marks, answer = find_blocks(lines), {line.rstrip() for line in lines}, "\n".join(lines)
    reply_format: ReplyFormat = "whole"
    try:
        if SEARCH in marks:
            reply_format = "edits"
            return _read_edits(lines, files, lenient)
        if BEGIN in marks:
            reply_format = "diff"
            return Reply("diff", "valid", read_apply_patch(lines))
        if _DIFF_MARKER.search(answer):
            reply_format = "diff"
            fenced = [block.text for block in blocks if _DIFF_MARKER.search(block.text)]
            return _read_diff("".join(fenced) or f"{answer}\n", files, lenient)
        if blocks:
            return Reply("whole", "valid", read_whole(blocks, files))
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
            parts += [label + edit for edit in write_edits(files.get(path, ""), after or "")]
    return "\n".join(parts)


def reasoning_of(text: str, paths: Collection[str]) -> str:
    """The prose before an answer's patch, or before the last of its code blocks. Code that it quotes is left out."""
    answer = "\n".join(unindent_blocks(bare_lines(answer_of(text))))
    patch = re.search(f"^{SEARCH}|^{re.escape(BEGIN)}|{_DIFF_MARKER.pattern}", answer, re.MULTILINE)
    parts = prose_lines(bare_lines(answer[: patch.start() if patch else None]))
    prose = [line for part in (parts if patch else parts[:-1]) for line in part]
    return "\n".join(line for line in prose if named_path(line, paths) is None).strip()


def code_blocks(text: str) -> list[str]:
    """The text of each closed code block in a reply's answer."""
    return [block.text for block in find_blocks(bare_lines(answer_of(text))) if block.closed]


def _read_diff(text: str, paths: Collection[str], lenient: bool) -> Reply:
    try:
        return Reply("diff", "valid", parse_diff(text))
    except PatchError as error:
        recovered = parse_diff(normalize_diff(text, next(iter(paths)) if len(paths) == 1 else None))
        return Reply("diff", "recoverable", recovered if lenient else Patch(problem=str(error)))


def _read_edits(lines: list[str], files: Mapping[str, str], lenient: bool) -> Reply:
    patch = read_edits(lines, files)
    try:
        patch.apply(files)
    except PatchError as error:
        if (shifted := reindent_edits(patch, files)) != patch:
            refused = Patch(problem=f"{error}: its indentation is off")
            return Reply("edits", "recoverable", shifted if lenient else refused)
    return Reply("edits", "valid", patch)
