"""Reads and writes Markdown's fenced code blocks."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

FENCE = re.compile(r"([ \t]*+)(`{3,}+)([^`]*+)")


@dataclass(frozen=True)
class Block:
    """One fenced code block. Its `label` is the last line of text before it, which may name a file."""

    label: str
    language: str
    text: str
    closed: bool


def fence(text: str, language: str = "") -> str:
    """A Markdown code block whose fence is longer than any in the text."""
    ticks = "`" * max([2, *(len(run) for run in re.findall(r"`+", text))]) + "`"
    ending = "" if text.endswith("\n") or not text else "\n"
    return f"{ticks}{language}\n{text}{ending}{ticks}"


def unindent_blocks(lines: list[str]) -> list[str]:
    """The same lines, with each block that is indented, as in a list, moved to the margin."""
    moved = list(lines)
    for start, end in _extents(lines):
        if width := _indent(lines[start]):
            moved[start : end + 1] = [line[min(_indent(line), width) :] for line in lines[start : end + 1]]
    return moved


def find_blocks(lines: list[str]) -> list[Block]:
    blocks, after_last = [], 0
    for start, end in _extents(lines):
        label = next((line for line in reversed(lines[after_last:start]) if line.strip()), "")
        width, language = _indent(lines[start]), lines[start].strip().lstrip("`").strip().lower()
        body = "".join(f"{line[min(_indent(line), width) :]}\n" for line in lines[start + 1 : end])
        blocks.append(Block(label, language, body, closed=end < len(lines)))
        after_last = end + 1
    return blocks


def prose_lines(lines: list[str]) -> list[list[str]]:
    """The lines before each block, and last those after all of them."""
    extents = list(_extents(lines))
    starts, ends = [0, *(end + 1 for _, end in extents)], [*(start for start, _ in extents), len(lines)]
    return [lines[start:end] for start, end in zip(starts, ends, strict=True)]


def named_path(label: str, paths: Collection[str]) -> str | None:
    """The file that a line such as `**src/a.py**:` names."""
    name = label.strip().strip("#*`: ")
    looks_like_path = re.fullmatch(r"[\w./-]+\.\w+", name) is not None
    return name if name in paths or looks_like_path else None


def _extents(lines: list[str]) -> Iterator[tuple[int, int]]:
    """The numbers of each block's opening and closing lines. One that is never closed ends past the last line."""
    ticks, start, deepest = "", 0, 0
    for number, line in enumerate(lines):
        if "```" not in line or not (found := FENCE.fullmatch(line)):
            continue
        if not ticks:
            # An indented fence inside a block at the margin is part of its code, such as a docstring's example.
            ticks, start, deepest = found[2], number, len(found[1]) + 3 if found[1] else 0
        elif len(found[2]) >= len(ticks) and not found[3].strip() and len(found[1]) <= deepest:
            yield start, number
            ticks = ""
    if ticks:
        yield start, len(lines)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))
