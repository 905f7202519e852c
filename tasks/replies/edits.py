"""Reads and writes search/replace edits."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from repairgym.tasks.patches.patch import FileEdit, Hunk, Patch, PatchError, WorkBudget, bare_lines, joined
from repairgym.tasks.replies.fences import FENCE, named_path

SEARCH, DIVIDER, REPLACE = "<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE"


def read_edits(lines: list[str], files: Mapping[str, str]) -> Patch:
    """Reads the edits in a reply's lines. `files` are those that the prompt showed. Raises PatchError."""
    marks, edits, budget = [line.rstrip() for line in lines], [], WorkBudget()
    path, at = next(iter(files)) if len(files) == 1 else None, 0
    text_of = cache(lambda name: joined(bare_lines(files.get(name, ""))))
    while at < len(lines):
        if marks[at] != SEARCH:
            at += 1
            continue
        try:
            end = marks.index(REPLACE, marks.index(DIVIDER, at))
        except ValueError:
            raise PatchError("a search/replace edit is not closed") from None
        labels = [line for line in lines[max(at - 2, 0) : at] if not FENCE.fullmatch(line)]
        path = (named_path(labels[-1], files) if labels else None) or path
        if path is None:
            raise PatchError("a search/replace edit does not say which file it is for")
        body = lines[at + 1 : end]
        dividers = [number for number, mark in enumerate(marks[at + 1 : end]) if mark == DIVIDER]
        divider = dividers[0] if len(dividers) == 1 else _true_divider(body, dividers, text_of(path), budget)
        old, new = tuple(body[:divider]), tuple(body[divider + 1 :])
        edits.append(FileEdit(path if old else None, path, (Hunk(old, new),)))
        at = end + 1
    return Patch(tuple(edits))


def _true_divider(body: list[str], dividers: list[int], text: str, budget: WorkBudget) -> int:
    """Chooses among several dividers. The others must be lines of the file, as they may be in reStructuredText."""
    for divider in reversed(dividers):
        budget.spend(text, *body[:divider])
        if f"\n{DIVIDER}\n" in text and joined(body[:divider]) in text:
            return divider
    raise PatchError(f"a search/replace edit has {len(dividers)} lines of {DIVIDER}")


def reindent_edits(patch: Patch, files: Mapping[str, str]) -> Patch:
    """Corrects each edit that would match its file if all its lines were indented more, or less, by one amount."""
    budget, edits = WorkBudget(), []
    for edit in patch.edits:
        text = files.get(edit.source or "", "")
        budget.spend(text)
        edits.append(replace(edit, hunks=tuple(_reindented(hunk, bare_lines(text)) for hunk in edit.hunks)))
    return replace(patch, edits=tuple(edits))


def _reindented(hunk: Hunk, lines: list[str]) -> Hunk:
    text, wanted = joined([line.lstrip() for line in lines]), joined([line.lstrip() for line in hunk.old])
    offset = text.find(wanted)
    if not wanted.strip() or offset < 0 or text.find(wanted, offset + 1) >= 0:
        return hunk
    found = lines[text.count("\n", 0, offset) :][: len(hunk.old)]
    written, real = next((own, other) for own, other in zip(hunk.old, found, strict=True) if own.strip())
    missing = real.removesuffix(written) if real.endswith(written) else ""
    extra = written.removesuffix(real) if written.endswith(real) else ""

    def shifted(rows: tuple[str, ...]) -> list[str]:
        return [missing + row.removeprefix(extra) if row.strip() else "" for row in rows]

    is_uniform = shifted(hunk.old) == [line if line.strip() else "" for line in found]
    if written == real or not is_uniform or not all(row.startswith(extra) for row in hunk.new if row.strip()):
        return hunk
    return replace(hunk, old=tuple(found), new=tuple(shifted(hunk.new)))


def write_edits(before: str, after: str) -> list[str]:
    return ["\n".join([SEARCH, *old, DIVIDER, *new, REPLACE]) for _, old, new in unique_edits(before, after)]


def unique_edits(before: str, after: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields an edit for each run of changed lines, widened until it is unique: its place, old lines and new lines."""
    old, new = bare_lines(before), bare_lines(after)
    current = list(old)
    for tag, old_start, old_end, start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if tag == "equal":
            continue
        end = start + old_end - old_start  # Earlier edits are in `current`, so positions are those of `new`.
        low, high = start, end
        while (low > 0 or high < len(current)) and not _is_unique(current, low, high):
            low, high = (low - 1, high) if low > 0 else (low, high + 1)
        replacement = current[low:start] + new[start:new_end] + current[end:high]
        yield low, current[low:high], replacement
        current[low:high] = replacement


def _is_unique(lines: list[str], low: int, high: int) -> bool:
    wanted = lines[low:high]
    return bool(wanted) and sum(lines[at : at + len(wanted)] == wanted for at in range(len(lines))) == 1
