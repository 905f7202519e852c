"""Where in a reply's text each span of its patch was written."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from repairgym.rewards.attempt import Attempt, Credit
from repairgym.tasks import DIVIDER, REPLACE, SEARCH, Hunk, ReplyFormat, answer_start, split_lines
from repairgym.tasks.patches.spans import changed_runs, edits_with_spans, hunks_of, path_of

Extent = tuple[int, int]
"""The start and end of some text, in characters."""


def span_extents(attempt: Attempt) -> list[list[Extent]]:
    """Finds each span's edited lines in the reply. Removed lines have no place in a reply of whole files."""
    hunks = _written_hunks(attempt)
    return [list(_joined(old[run.old] + new[run.new])) for _, hunk, old, new in hunks for run in changed_runs(hunk)]


def line_extents(attempt: Attempt) -> dict[tuple[str, int], Extent]:
    """Finds every line of a reply of whole files, edited or not, by its path and its number in the patched file."""
    hunks = _written_hunks(attempt)
    return {(path, number): extent for path, _, _, new in hunks for number, extent in enumerate(new, 1)}


def _written_hunks(attempt: Attempt) -> Iterator[tuple[str, Hunk, list[Extent], list[Extent]]]:
    """Each hunk's path, the hunk, and where the reply has its old and its new lines, if they can be found."""
    reply_format = attempt.reply.format or "whole"
    answer = answer_start(attempt.text) or 0
    lines = split_lines(attempt.text[answer:])
    # Lines are compared without their indentation, which a list, a normalised diff or a reindented edit changes.
    rows = [
        (line.strip(), (start, start + len(line)))
        for line, start in zip(lines, accumulate(map(len, lines), initial=answer), strict=False)
        if not (reply_format == "diff" and line.lstrip().startswith("\\ No newline"))
    ]
    texts, cursor = [text for text, _ in rows], 0
    for edit in edits_with_spans(attempt.reply.patch, attempt.task.shown):
        for hunk in hunks_of(edit, attempt.task.shown.get(path_of(edit), "")):
            written = _as_written(hunk, reply_format)
            wanted = [line.strip() for _, line in written]
            starts = [at for at in range(cursor, len(texts)) if texts[at : at + len(wanted)] == wanted]
            if not starts:
                yield path_of(edit), hunk, [], []
                continue
            # If the reply has several copies of a whole file, the parser takes the last.
            start = starts[-1 if reply_format == "whole" else 0]
            cursor = 0 if reply_format == "whole" else start + len(wanted)
            old, new = (
                [rows[at][1] for at, (sign, _) in enumerate(written, start) if sign in (" ", side)] for side in "-+"
            )
            yield path_of(edit), hunk, old, new


def spread(attempt: Attempt, values: Sequence[float], *, is_bonus: bool = False) -> list[Credit]:
    """Gives each span's value to its edited lines."""
    return [credit_at(*each, is_bonus=is_bonus) for each in zip(span_extents(attempt), values, strict=True)]


def credit_at(extents: Sequence[Extent], value: float, *, is_bonus: bool = False) -> Credit:
    return Credit(*(extents[0] if extents else (0, 0)), value, tuple(extents[1:]), is_bonus)


def _as_written(hunk: Hunk, reply_format: ReplyFormat) -> list[tuple[str, str]]:
    """The hunk's lines in this format, each after the sign that a diff would give it. A marker has no sign."""
    if reply_format == "diff":
        return [(row[0], row) for row in hunk.rows]
    old, new = [("-", line) for line in hunk.old], [("+", line) for line in hunk.new]
    return new if reply_format == "whole" else [("", SEARCH), *old, ("", DIVIDER), *new, ("", REPLACE)]


def _joined(extents: list[Extent]) -> Iterator[Extent]:
    """Merges the extents that touch."""
    starts, ends = ({extent[side] for extent in extents} for side in (0, 1))
    return zip(sorted(starts - ends), sorted(ends - starts), strict=True)
