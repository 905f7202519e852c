"""Chooses the code that the prompt of a repository task shows."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Literal

from repairgym.common import InputError, as_input_error
from repairgym.tasks import MAIN_FILES, Patch, PatchError, Task, reference_of, split_lines
from repairgym.tasks.analysis.functions import qualified_functions
from repairgym.tasks.languages import is_source_path, main_language

PASSAGE_LINES = 40
MAX_FILE_CHARACTERS = 1 << 20
Retrieval = Literal["bm25", "tests", "oracle"]
LineRange = tuple[str, int, int]
"""A path, with a first and a last line counted from 1."""
_NAMED_FUNCTION = re.compile(r"`([\w.]+)` of (.+?\.py)\b")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_GAP = re.compile(r"\[\.\.\.(?: line (\d+) \.\.\.)?\]\n")


@dataclass(frozen=True, order=True)
class _Passage:
    """Consecutive lines of a file, which are retrieved as one unit. Lines count from 0, and `end` is not among them."""

    path: str
    first_line: int
    end: int
    is_last: bool
    text: str

    def overlaps(self, place: LineRange) -> bool:
        path, first, last = place
        return path == self.path and first <= self.end and last > self.first_line


@dataclass(frozen=True)
class Retrieved:
    """A task with its reference as whole files, and the passages that its prompt could show, the best first."""

    task: Task
    passages: Sequence[_Passage]

    @property
    def lines(self) -> dict[str, dict[int, str]]:
        """The passages' lines, by path and by number from 0."""
        lines: dict[str, dict[int, str]] = defaultdict(dict)
        for passage in self.passages:
            lines[passage.path].update(enumerate(split_lines(passage.text), passage.first_line))
        return lines

    def without(self, withheld: Mapping[str, set[int]]) -> "Retrieved":
        """The same passages, less these lines."""
        lines, parts = self.lines, []
        for each in self.passages:
            for run in _runs(at for at in range(each.first_line, each.end) if at not in withheld.get(each.path, ())):
                text = "".join(lines[each.path][at] for at in run)
                parts.append(_Passage(each.path, run.start, run.stop, each.is_last and run.stop == each.end, text))
        return Retrieved(self.task, parts)

    def fill(self, fits: Callable[[Task], bool]) -> Task:
        """The task with as many of the passages as `fits` allows."""

        def showing(count: int) -> Task:
            return self.task.model_copy(update={"context": _join(self.passages[:count])})

        # Doubling first keeps the prompts that are tried close to the budget, however large the repository.
        low, high = 1, 2
        while high <= len(self.passages) and fits(showing(high)):
            low, high = high, 2 * high
        high = min(high, len(self.passages) + 1)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(showing(middle)) else (low, middle)
        return showing(low)


def retrieve(
    task: Task, tree: Mapping[str, str], retrieval: Retrieval, query: str | None = None, max_chars: int | None = None
) -> Retrieved:
    """Ranks the code: the functions that the description names, the task's `suspects`, and the rest by BM25.

    BM25 compares with the `query` or else the description.

    `oracle` takes the passages from the files that the reference changes, and puts those that it changes first.
    """
    sources, patch = task.sources(tree), reference_of(task)
    with as_input_error(f"the reference of task {task.id} does not apply", PatchError):
        changes = (patch or Patch()).apply(sources)
    named = list(_named_functions(task.description, sources))
    if retrieval == "oracle":
        if patch is None:
            raise InputError(f"oracle retrieval needs a reference, and task {task.id} has none")
        ranked = _rank(task.description, [each for p in changes if p in sources for each in _passages(p, sources[p])])
        ranked.sort(key=lambda each: (each.text in (changes[each.path] or ""), not any(map(each.overlaps, named))))
    else:
        taken: dict[str, set[int]] = defaultdict(set)
        ranked = []
        for path, first, last in [*named, *task.suspects]:
            ranked += _passages(path, sources.get(path, ""), set(range(first - 1, last)) - taken[path])
            taken[path].update(range(first - 1, last))
        paths = (path for path in sources if is_source_path(path, task.language))
        others = [each for path in paths for each in _passages(path, sources[path], without=taken[path])]
        ranked += _rank(query or task.description, others)
    if max_chars is not None:
        del ranked[1 + sum(size < max_chars for size in accumulate(len(each.text) for each in ranked)) :]
    if patch is None or any(text is None or _UNDECODED_BYTE.search(text) for text in changes.values()):
        return Retrieved(task, ranked)
    files = {**task.files, **{path: sources[path] for path in changes if path in sources}}
    return Retrieved(task.model_copy(update={"files": files, "reference": changes, "reference_patch": None}), ranked)


def hides_the_repair(task: Task) -> bool:
    """Whether its context lacks a line that its reference changes, or both lines between which it adds some."""
    for path, after in (task.reference or {}).items():
        if before := split_lines(task.files.get(path, "")):
            shown = set(_shown_lines(task.shown.get(path, "")))
            matcher = difflib.SequenceMatcher(None, before, split_lines(after), autojunk=False)
            for _, start, end, _, _ in (each for each in matcher.get_opcodes() if each[0] != "equal"):
                if not (shown.issuperset(range(start, end)) if end > start else shown & {start - 1, start}):
                    return True
    return False


def around(task: Task, places: Sequence[tuple[str, range]], fits: Callable[[Task], bool]) -> Task:
    """The task with a context of these lines of its files, in this order, and then as many nearby ones as fit."""

    def nearness(passage: _Passage) -> tuple[int, int]:
        first, last = passage.first_line + 1, passage.first_line + PASSAGE_LINES
        own = [(number, lines) for number, (path, lines) in enumerate(places) if path == passage.path]
        return min((max(lines[0] - last, first - lines[-1], 0), number) for number, lines in own)

    passages = [passage for path in dict(places) for passage in _passages(path, task.files[path])]
    return Retrieved(task, sorted(passages, key=nearness)).fill(fits)


def language_of(path: str) -> str | None:
    """The language of a file, if the sandbox has a toolchain for it."""
    language = main_language([path])
    return language if language in MAIN_FILES else None


def relevance(query: str, texts: Sequence[str]) -> list[float]:
    """Each text's BM25 score."""
    import bm25s

    if not texts or not (words := _words(query)):
        return [0.0] * len(texts)
    index = bm25s.BM25()
    index.index([_words(text) for text in texts], show_progress=False)
    return list(map(float, index.get_scores(list(dict.fromkeys(words)))))


def _named_functions(description: str, sources: Mapping[str, str]) -> Iterator[LineRange]:
    """The functions that are named as they are for an injected bug: "`Class.method` of path"."""
    for wanted, path in _NAMED_FUNCTION.findall(description):
        functions = qualified_functions(sources.get(path, ""))
        yield from ((path, lines[0], lines[-1]) for name, lines in functions if name == wanted)


def _passages(path: str, text: str, only: set[int] | None = None, without: set[int] | None = None) -> list[_Passage]:
    """Divides a file, or some of its lines, at every multiple of PASSAGE_LINES and wherever lines are left out."""
    lines = split_lines(text.encode("utf-8", "replace").decode()) if len(text) <= MAX_FILE_CHARACTERS else []
    numbers = [at for at in range(len(lines)) if (only is None or at in only) and at not in (without or ())]
    bounds = ((run.start, run.stop) for run in _runs(numbers))
    return [_Passage(path, first, end, end == len(lines), "".join(lines[first:end])) for first, end in bounds]


def _runs(numbers: Iterable[int]) -> list[range]:
    runs = groupby(enumerate(numbers), lambda pair: (pair[1] - pair[0], pair[1] // PASSAGE_LINES))
    return [range(own[0][1], own[-1][1] + 1) for own in (list(run) for _, run in runs)]


def _words(text: str) -> list[str]:
    """Splits text into search terms: each name whole, and its snake-case and camel-case parts."""
    return [word.lower() for word in re.findall(r"\w+", text) + re.findall(r"[A-Z]?[a-z]{2,}", text)]


def _rank(query: str, passages: list[_Passage]) -> list[_Passage]:
    scores = relevance(query, [f"{passage.path} {passage.text}" for passage in passages])
    return [passages[number] for number in sorted(range(len(passages)), key=lambda number: -scores[number])]


def _join(passages: Sequence[_Passage]) -> dict[str, str]:
    """Each file's passages in order, with a mark wherever lines are left out."""
    texts: dict[str, str] = {}
    latest: dict[str, _Passage] = {}
    for passage in sorted(passages):
        end = latest[passage.path].end if passage.path in latest else 0
        gap = "" if passage.first_line == end else f"[... line {passage.first_line + 1} ...]\n"
        texts[passage.path], latest[passage.path] = texts.get(passage.path, "") + gap + passage.text, passage
    return {path: text if latest[path].is_last else f"{text}[...]\n" for path, text in texts.items()}


def _shown_lines(context: str) -> Iterator[int]:
    number = 0
    for line in split_lines(context):
        if gap := _GAP.fullmatch(line):
            number = int(gap[1] or 1) - 1
        else:
            yield number
            number += 1
