"""Turns a patch into lines to show, with the credit given to each span (a block of changed lines)."""

from collections.abc import Iterator, Sequence
from itertools import groupby, repeat

from repairgym.jobs.report.content import DiffLine
from repairgym.rewards import Attempt, Credit
from repairgym.rewards.placement import Extent, span_extents
from repairgym.tasks import Span, find_spans

_Shares = tuple[float | None, float | None]
"""A span's reward and its bonus."""


def credited_diff(attempt: Attempt, credits: Sequence[Credit]) -> list[DiffLine]:
    """Returns the attempt's diff. Each credit covers part of the attempt's text, and goes to the spans there."""
    spans = find_spans(attempt.reply.patch, attempt.task.shown)
    if not spans and attempt.reply.patch.problem is None:
        return [DiffLine("@", "No line is changed.")]
    return diff_lines(spans, [_shares(extents, credits) for extents in span_extents(attempt)] if credits else ())


def diff_lines(spans: Sequence[Span], shares: Sequence[_Shares] = ()) -> list[DiffLine]:
    pairs = sorted(zip(spans, shares or repeat((None, None)), strict=False), key=lambda pair: pair[0].path)
    return [line for path, own in groupby(pairs, lambda pair: pair[0].path) for line in _file_lines(path, list(own))]


def _shares(extents: Sequence[Extent], credits: Sequence[Credit]) -> _Shares:
    """Totals a span's credit. A reward is divided among its characters, and a bonus goes in full to each."""
    rewards, bonuses = [], []
    for credit in credits:
        covered = [(credit.start, credit.end), *credit.also]
        if overlap := _length([(max(a, c), min(b, d)) for a, b in extents for c, d in covered]):
            if credit.is_bonus:
                bonuses.append(credit.value * overlap / _length(extents))
            else:
                rewards.append(credit.value * overlap / _length(covered))
    return sum(rewards) if rewards else None, sum(bonuses) if bonuses else None


def _length(extents: Sequence[Extent]) -> int:
    return sum(max(end - start, 0) for start, end in extents)


def _file_lines(path: str, spans: list[tuple[Span, _Shares]]) -> Iterator[DiffLine]:
    """Yields one file's diff, in which close spans share context. Lines are numbered as in the patched file."""
    context: dict[int, str] = {}
    changes: dict[int, list[DiffLine]] = {}
    for span, shares in spans:
        context |= dict(enumerate(span.before, span.line - len(span.before)))
        context |= dict(enumerate(span.after, span.line + len(span.added)))
        changes.setdefault(span.line, []).extend(DiffLine("-", text, *shares) for text in span.removed)
        for number, text in enumerate(span.added, span.line):
            changes.setdefault(number, []).append(DiffLine("+", text, *shares))
    previous = None
    for number in sorted(context.keys() | changes.keys()):
        if number - 1 != previous:
            yield DiffLine("@", f"{path}:{number}")
        yield from (changed := changes.get(number, []))
        if number in context and all(line.sign == "-" for line in changed):
            yield DiffLine(" ", context[number])
        previous = number
