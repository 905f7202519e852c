"""Finds the answers to evaluated tasks in training tasks, and in the code that their prompts would show."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import pairwise

from repairgym.tasks.fingerprints import (
    answer_fingerprint,
    bug_fingerprint,
    function_fingerprints,
    is_distinctive,
    program_fingerprint,
)
from repairgym.tasks.origins import fix_date, fix_hunks, module_path, project_of, repaired_texts
from repairgym.tasks.patches.patch import Hunk, bare_lines, joined
from repairgym.tasks.task import Task

_MIN_PIECE_CHARS, _MIN_MOVED_CHARS = 16, 25
"""Less code than this turns up by chance."""
_MAX_GAP_LINES = 4
_COMMENT = re.compile(r"#|//|/\*|\*( |/|$)")
_IMPORT = re.compile(r"\s*(import |from \S+ import )")
Piece = tuple[str, ...]
"""Consecutive lines of code, without their spaces."""


@dataclass(frozen=True, eq=False)
class _Change:
    """One hunk of an evaluated task's fix, as the pieces that the fixed code has and the buggy code lacks."""

    task_id: str
    project: str
    path: str
    pieces: frozenset[Piece]


class Answers:
    """The answers to a set of tasks.

    That of a program is its correct code, or a function that its reference changes, up to renaming. That of a
    repository task is each hunk of its fix, wherever that stands in the same project or in a file of the same path.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._programs: dict[str, set[str]] = defaultdict(set)
        self._by_first_line: dict[str, list[tuple[Piece, _Change]]] = defaultdict(list)
        self._by_project: dict[str, list[tuple[str, date | None, set[str]]]] = defaultdict(list)
        for task in tasks:
            if task.repository is not None:
                self._add_fix(task)
                continue
            fixed, language = repaired_texts(task).values(), task.language
            changed = _functions(fixed, language) - _functions(task.files.values(), language)
            marks = {mark for mark in changed if is_distinctive(mark)}
            for mark in {*marks, answer_fingerprint(task), bug_fingerprint(task)}:
                self._programs[mark].add(task.id)

    def given_by(self, task: Task) -> set[str]:
        """The ids of the tasks whose answer this training task holds, in what it shows or in its own reference."""
        if task.repository is None:
            if not self._programs:
                return set()
            marks = {bug_fingerprint(task)}
            for texts in (task.shown.values(), repaired_texts(task).values()):
                marks |= {program_fingerprint(texts, task.language), *_functions(texts, task.language)}
            return {task_id for mark in marks for task_id in self._programs.get(mark, ())}
        if not self._by_first_line:
            return set()
        texts_by_path = [(path, bare_lines(text)) for path, text in (task.context or {}).items()]
        texts_by_path.append(("", bare_lines(task.description)))
        for path, hunks in fix_hunks(task).items():
            texts_by_path += [(path, list(lines)) for hunk in hunks for lines in (hunk.old, hunk.new)]
        found = (self._changes_in(task, path, dict(enumerate(lines))) for path, lines in texts_by_path)
        return {change.task_id for own in found for change in own}

    def readable_from(self, task: Task) -> set[str]:
        """The ids of the tasks whose fix may be somewhere in this training task's repository."""
        return {task_id for task_id, _ in self._fixed_by_then(task)}

    def withheld_lines(self, task: Task, code: Mapping[str, Mapping[int, str]]) -> dict[str, set[int]]:
        """Which of these numbered lines a training task's prompt must not show, by path.

        A file that may hold a fix goes whole, since its lines may have been reworded, unless the task's bug is in it.
        """
        files = {path for _, paths in self._fixed_by_then(task) for path in paths}
        own = set(map(module_path, fix_hunks(task))) if files else set()
        withheld = {}
        for path, lines in code.items():
            if own and module_path(path) in files and module_path(path) not in own:
                withheld[path] = set(lines)
            else:
                withheld[path] = set().union(*self._changes_in(task, path, lines).values())
        return withheld

    def _add_fix(self, task: Task) -> None:
        project, hunks = project_of(task), fix_hunks(task)
        self._by_project[project].append((task.id, fix_date(task), set(map(module_path, hunks))))
        for with_imports in (False, True):
            pieces = [(path, _pieces(hunk, with_imports)) for path, own in hunks.items() for hunk in own]
            if changes := [_Change(task.id, project, module_path(path), own) for path, own in pieces if own]:
                break
        for change in changes:
            for piece in change.pieces:
                self._by_first_line[piece[0]].append((piece, change))

    def _fixed_by_then(self, task: Task) -> Iterator[tuple[str, set[str]]]:
        """The id and the files of each task of the same project, unless its fix is known to have come later."""
        if task.repository is not None:
            day = fix_date(task)
            for task_id, other_day, paths in self._by_project.get(project_of(task), ()):
                if not (day and other_day and day < other_day):
                    yield task_id, paths

    def _changes_in(self, task: Task, path: str, lines: Mapping[int, str]) -> dict[_Change, set[int]]:
        """The changes of which these lines show at least half, each with the numbers of the lines that do.

        A change that may have been made already may also have been revised or moved. One piece of it is then
        enough, unless it is short and in another file, and the lines between pieces count.
        """
        numbered = [(number, code) for number in sorted(lines) if (code := _code(lines[number]))]
        codes, project, path = [code for _, code in numbered], project_of(task), module_path(path)
        places: dict[_Change, set[int]] = defaultdict(set)
        seen: dict[_Change, set[Piece]] = defaultdict(set)
        for start, code in enumerate(codes):
            for piece, change in self._by_first_line.get(code, ()):
                end = start + len(piece)
                if (change.project == project or change.path == path) and tuple(codes[start:end]) == piece:
                    places[change].update(number for number, _ in numbered[start:end])
                    seen[change].add(piece)
        made, found = self.readable_from(task) if places else set(), {}
        for change, pieces in seen.items():
            is_telling = change.path == path or sum(len(code) for piece in pieces for code in piece) >= _MIN_MOVED_CHARS
            if is_telling and change.task_id in made:
                found[change] = _without_gaps(places[change])
            elif 2 * len(pieces) >= len(change.pieces):
                found[change] = places[change]
        return found


def _without_gaps(numbers: set[int]) -> set[int]:
    gaps = (range(low, high) for low, high in pairwise(sorted(numbers)) if high - low <= _MAX_GAP_LINES)
    return numbers.union(*gaps)


def _functions(texts: Iterable[str], language: str) -> set[str]:
    return {mark for text in texts for mark in function_fingerprints(text, language)}


def _code(line: str) -> str:
    """The line without its spaces, or nothing if it is a comment."""
    return "" if _COMMENT.match(line.strip()) else "".join(line.split()).replace('"', "'")


def _pieces(hunk: Hunk, with_imports: bool) -> frozenset[Piece]:
    """Each line that the hunk adds or else leaves beside a deletion, with as many neighbours as make it telling."""
    kept = [[line for line in side if with_imports or not _IMPORT.match(line)] for side in (hunk.old, hunk.new)]
    old, new = ([code for line in side if (code := _code(line))] for side in kept)
    old_lines, old_pairs, old_text = set(old), set(zip(["", *old], old, strict=False)), joined(old)
    added = [at for at, code in enumerate(new) if code not in old_lines]
    moved = [at for at, pair in enumerate(zip(["", *new], new, strict=False)) if at and pair not in old_pairs]
    pieces = set()
    for at in added or moved:
        start, end = at, at + 1
        while sum(map(len, new[start:end])) < _MIN_PIECE_CHARS or (not added and joined(new[start:end]) in old_text):
            if start > 0 and (at - start < end - at or end == len(new)):
                start -= 1
            elif end < len(new):
                end += 1
            else:
                break
        pieces.add(tuple(new[start:end]))
    return frozenset(pieces)
