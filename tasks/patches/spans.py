"""Finds a patch's spans, which are its maximal runs of removed and added lines, and can undo them."""

import difflib
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from repairgym.tasks.patches.patch import (
    FileEdit,
    Hunk,
    Patch,
    PatchError,
    WorkBudget,
    bare_lines,
    is_text,
    locate_hunk,
    shift_after,
    split_lines,
)

CONTEXT_LINES = 3
_MAX_HUNKS, _MAX_HUNK_LINES = 200, 5000
_MAX_COMPARISONS = 200_000_000


@dataclass(frozen=True)
class ChangedLines:
    """A span's place within its hunk."""

    old: slice
    new: slice


@dataclass(frozen=True)
class Span:
    """One run of removed and added lines, with the lines of context before and after it."""

    path: str
    line: int
    """Where the added lines start in the patched file, from 1."""
    removed: tuple[str, ...]
    added: tuple[str, ...]
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    @property
    def lines(self) -> range:
        """Its lines in the patched file. A removal has none, so its two neighbours stand for it."""
        return range(self.line, self.line + len(self.added)) or range(self.line - 1, self.line + 1)

    def __str__(self) -> str:
        parts = [(" ", self.before), ("-", self.removed), ("+", self.added), (" ", self.after)]
        return "\n".join([f"{self.path}:{self.line}", *(sign + line for sign, lines in parts for line in lines)])


def hunks_of(edit: FileEdit, before: str) -> tuple[Hunk, ...]:
    """The edit's hunks. A wholly rewritten file counts as one hunk."""
    return edit.hunks if edit.text is None else (Hunk(tuple(bare_lines(before)), tuple(bare_lines(edit.text)), 0),)


def changed_runs(hunk: Hunk) -> list[ChangedLines]:
    """The runs of changed lines in a hunk: as its diff marked them, or else by comparing old and new."""
    if not hunk.rows:
        return _compare(hunk.old, hunk.new)
    signs = "".join(row[0] for row in hunk.rows)

    def counted(run: re.Match[str], other_side: str) -> slice:
        return slice(*(end - signs.count(other_side, 0, end) for end in run.span()))

    return [ChangedLines(counted(run, "+"), counted(run, "-")) for run in re.finditer(r"[-+]+", signs)]


def _compare(old: tuple[str, ...], new: tuple[str, ...]) -> list[ChangedLines]:
    """Finds the changed runs. difflib is cubic at worst, so long texts get one run over all their differences."""
    counts = Counter(new)
    if sum(counts[line] + 1 for line in old) * min(len(old), len(new)) <= _MAX_COMPARISONS or old == new:
        opcodes = [] if old == new else difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        return [ChangedLines(slice(*bounds[:2]), slice(*bounds[2:])) for tag, *bounds in opcodes if tag != "equal"]
    head = len(posixpath.commonprefix([old, new]))
    tail = len(posixpath.commonprefix([old[head:][::-1], new[head:][::-1]]))
    return [ChangedLines(slice(head, len(old) - tail), slice(head, len(new) - tail))]


def edits_with_spans(patch: Patch, sources: Mapping[str, str]) -> tuple[FileEdit, ...]:
    """The patch's edits, or none if it is so large that finding its spans would hold up other work."""
    hunks, budget = [hunk for edit in patch.edits for hunk in edit.hunks], WorkBudget()
    if max(len(hunks), len(patch.edits)) > _MAX_HUNKS or sum(len(h.old + h.new) for h in hunks) > _MAX_HUNK_LINES:
        return ()
    try:
        for edit in patch.edits:
            budget.spend(sources.get(edit.source or "", ""), edit.text or "", times=len(edit.hunks) or 1)
    except PatchError:
        return ()
    return tuple(edit for edit in patch.edits if is_text(path_of(edit)))


def path_of(edit: FileEdit) -> str:
    return posixpath.normpath(str(edit.target or edit.source))


def find_spans(patch: Patch, sources: Mapping[str, str]) -> list[Span]:
    """Lists the spans in the order written. A hunk that does not fit keeps the place and context that it claims."""
    spans: list[Span] = []
    files: dict[str, list[str]] = {}
    for edit in edits_with_spans(patch, sources):
        path, origin = path_of(edit), posixpath.normpath(edit.source or path_of(edit))
        text = sources.get(origin, "")
        lines = files[path] = files[origin] if origin in files and edit.text is None else bare_lines(text)
        shift = 0
        for hunk in hunks_of(edit, text):
            growth = len(hunk.new) - len(hunk.old)
            try:
                start = locate_hunk(lines, hunk, shift, path)
            except PatchError:
                claimed = (hunk.line or 0) + shift
                spans += [replace(s, line=s.line + claimed) for s in _hunk_spans(path, hunk, list(hunk.new), 0)]
                shift += growth
                continue
            below = start + len(hunk.old)
            lines[start:below] = hunk.new
            spans = [replace(s, line=s.line + growth) if s.path == path and s.line > below else s for s in spans]
            spans += _hunk_spans(path, hunk, lines, start)
            shift = shift_after(hunk, start, shift)
    return spans


def _hunk_spans(path: str, hunk: Hunk, lines: list[str], start: int) -> Iterator[Span]:
    """Yields one hunk's spans. `lines` must hold the hunk's new lines, beginning at index `start`."""
    for run in changed_runs(hunk):
        first, end = start + run.new.start, start + run.new.stop
        before, after = lines[max(first - CONTEXT_LINES, 0) : first], lines[end : end + CONTEXT_LINES]
        yield Span(path, first + 1, hunk.old[run.old], hunk.new[run.new], tuple(before), tuple(after))


def undo_spans(patch: Patch, sources: Mapping[str, str], spans: Sequence[Span], undone: Collection[int]) -> Patch:
    """The patch without some of its spans. Raises PatchError if it does not apply, or if its spans overlap."""
    changes = patch.apply(sources)
    files = {spans[number].path: split_lines(changes[spans[number].path] or "") for number in undone}
    for number in sorted(undone, key=lambda number: (spans[number].line, len(spans[number].added)), reverse=True):
        span, lines = spans[number], files[spans[number].path]
        place = slice(span.line - 1, span.line - 1 + len(span.added))
        if tuple(line.rstrip("\r\n") for line in lines[place]) != span.added:
            raise PatchError(f"{span.path}: one change rewrites another")
        lines[place] = span.removed
    texts = {path: "".join(line.removesuffix("\n") + "\n" for line in lines) for path, lines in files.items()}
    return Patch(patch.edits + Patch.from_files(texts).edits)
