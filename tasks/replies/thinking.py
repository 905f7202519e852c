"""Finds where a reasoning model's thinking ends and its answer begins."""

import re

from repairgym.tasks.patches.patch import split_lines
from repairgym.tasks.replies.edits import REPLACE, SEARCH
from repairgym.tasks.replies.fences import FENCE

TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
}
"""What opens thinking, and what closes it."""
_CLOSING = re.compile(f"(?<![`'\"])(?:{'|'.join(map(re.escape, TAGS.values()))})")
"""Matches a closing tag, unless it is in quotes, where the model is only mentioning it."""


def answer_start(text: str) -> int | None:
    """The offset at which the answer begins, or None if the reply was cut off inside its thinking."""
    start = len(text) - len(text.lstrip())
    for opening, closing in TAGS.items():
        if text.startswith(opening, start):
            found = _CLOSING.search(text, start)
            if found and found[0] == closing:
                return found.end()
            return text.index(closing) + len(closing) if closing in text else None
    return _after_lone_closing(text) if _CLOSING.search(text) else 0


def answer_of(text: str) -> str:
    start = answer_start(text)
    return "" if start is None else text[start:]


def _after_lone_closing(text: str) -> int:
    """Finds the end of thinking that a chat template opened. A tag in a code block, an edit or a hunk is code."""
    offset, ticks, in_edit, in_hunk = 0, "", False, False
    for line in split_lines(text):
        in_hunk = line.startswith(("@@", "*** Add File:")) or (in_hunk and line.startswith(("+", "-", " ", "\\")))
        if not (ticks or in_edit or in_hunk) and (found := _CLOSING.search(line)):
            return offset + found.end()
        bare = line.strip()
        if fence := FENCE.fullmatch(bare):
            ticks = "" if ticks and fence[2].startswith(ticks) else ticks or fence[2]
        in_edit = bare == SEARCH or (in_edit and bare != REPLACE)
        offset += len(line)
    return 0
