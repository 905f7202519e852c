"""Turns a patch into lines to show, with the credit given to each span (a block of changed lines)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat

from repairgym.jobs.report.content import DiffLine
from repairgym.jobs.report.stored import StoredReply
from repairgym.rewards import Attempt, Credit
from repairgym.rewards.spans.placement import Extent, span_extents
from repairgym.tasks import Patch, PatchError, Span, Task, find_spans, read_reply
from repairgym.tasks.patches.spans import changed_runs, edits_with_spans, hunks_of, path_of

_Shares = tuple[float | None, float | None]
"""A span's reward and its bonus."""
_NO_SHARES: _Shares = (None, None)


@dataclass(frozen=True)
class ShownPatch:
    """A reply's patch as the page draws it."""

    lines: Sequence[DiffLine] = ()
    unmatched: list[str] | None = None
    """If it does not apply, the paths that it names."""
    problem: str = ""
    """Why it does not apply, for a reply whose verdict was not stored or that was never tested."""


def show_patch(task: Task | None, row: StoredReply, prefix: str = "", credits: Sequence[Credit] = ()) -> ShownPatch:
    """Draws a reply's patch. Its lines are numbered only if it applies, and only where their numbers are known."""
    if task is None or row.status == "dropped":
        return ShownPatch()
    if row.transcript and not row.completion:
        return ShownPatch([DiffLine("@", "No line is changed.")])
    if row.draft:  # The reply was given an earlier round's code.
        task = task.model_copy(update={"files": row.draft})
    was_refused = row.status == "patch_error"
    text = row.completion if row.transcript else prefix + row.completion
    attempt = Attempt(task, row.completion, read_reply(text, task.shown, lenient=not was_refused))
    patch = attempt.reply.patch
    # Most of a repository is not stored, so there only the verdict can say that a patch does not fit.
    problem = patch.problem or (_why_unfit(patch, task.files) if task.repository is None else "")
    if was_refused or (problem and row.status == "not_run"):
        problem = problem if row.completion else "the reply is empty, or the prompt was too long"
        return ShownPatch(_as_written(attempt, credits, "as written, not applied"), sorted(patch.paths), problem)
    unnumbered = (edit for edit in patch.edits if edit.source and any(hunk.line is None for hunk in edit.hunks))
    if problem or any(path_of(edit) not in task.files for edit in unnumbered):
        return ShownPatch(_as_written(attempt, credits, "as written"))
    return ShownPatch(credited_diff(attempt, credits))


def credited_diff(attempt: Attempt, credits: Sequence[Credit]) -> list[DiffLine]:
    """Returns the attempt's diff. Each credit covers part of the attempt's text, and goes to the spans there."""
    task, patch = attempt.task, attempt.reply.patch
    spans = find_spans(patch, task.shown if attempt.reply.format == "whole" else task.files)
    if not spans and patch.problem is None:
        is_too_large = patch.edits and not edits_with_spans(patch, task.files)
        return [DiffLine("@", "The patch is too large to draw." if is_too_large else "No line is changed.")]
    return diff_lines(spans, _span_shares(attempt, credits))


def _why_unfit(patch: Patch, files: Mapping[str, str]) -> str:
    try:
        patch.apply(files)
    except PatchError as error:
        return str(error)
    return ""


def _as_written(attempt: Attempt, credits: Sequence[Credit], note: str) -> list[DiffLine]:
    """Draws each hunk with the context that the reply gave it, and claims no place in the file."""
    shown, shares, lines = attempt.task.shown, iter(_span_shares(attempt, credits)), []
    for edit in edits_with_spans(attempt.reply.patch, shown):
        for hunk in hunks_of(edit, shown.get(path_of(edit), "")):
            lines.append(DiffLine("@", f"{path_of(edit)}, {note}"))
            drawn = 0
            for run in changed_runs(hunk):
                own = next(shares, _NO_SHARES)
                lines += [DiffLine(" ", text) for text in hunk.old[drawn : run.old.start]]
                lines += [DiffLine("-", text, *own) for text in hunk.old[run.old]]
                lines += [DiffLine("+", text, *own) for text in hunk.new[run.new]]
                drawn = run.old.stop
            lines += [DiffLine(" ", text) for text in hunk.old[drawn:]]
    return lines


def _span_shares(attempt: Attempt, credits: Sequence[Credit]) -> list[_Shares]:
    return [_shares(extents, credits) for extents in span_extents(attempt)] if credits else []


def diff_lines(spans: Sequence[Span], shares: Sequence[_Shares] = ()) -> list[DiffLine]:
    pairs = sorted(zip(spans, shares or repeat(_NO_SHARES), strict=False), key=lambda pair: pair[0].path)
    return [line for path, own in groupby(pairs, lambda pair: pair[0].path) for line in _file_lines(path, list(own))]


def _shares(extents: Sequence[Extent], credits: Sequence[Credit]) -> _Shares:
    """Totals a span's credit. A reward is divided among its characters, and a bonus goes in full to each.

    A total of zero is no credit.
    """
    rewards, bonuses = [], []
    for credit in credits:
        covered = [(credit.start, credit.end), *credit.also]
        if overlap := _length([(max(a, c), min(b, d)) for a, b in extents for c, d in covered]):
            if credit.is_bonus:
                bonuses.append(credit.value * overlap / _length(extents))
            else:
                rewards.append(credit.value * overlap / _length(covered))
    return sum(rewards) or None, sum(bonuses) or None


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
        changed = changes.get(number, [])
        yield from changed
        if number in context and all(line.sign == "-" for line in changed):
            yield DiffLine(" ", context[number])
        previous = number
