"""Chooses the code that the prompt of a repository task shows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from repairgym.common import InputError, as_input_error
from repairgym.tasks import Language, Patch, PatchError, Task, reference_of, split_lines

PASSAGE_LINES = 40
MAX_FILE_CHARACTERS = 1 << 20
_SUFFIXES: dict[Language, tuple[str, ...]] = {
    "python": (".py",),
    "java": (".java",),
    "c": (".c", ".h"),
    "cpp": (".cpp", ".cc", ".cxx", ".h", ".hpp"),
    "javascript": (".js", ".mjs", ".cjs"),
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_TEST_PATH = re.compile(r"(^|/)(tests?/|test_|conftest\.py)|_test\.\w+$|Test\.java$")


@dataclass(frozen=True, order=True)
class _Passage:
    """Consecutive lines of a file, which are retrieved as one unit. `first_line` counts from 0."""

    path: str
    first_line: int
    text: str


def with_context(
    task: Task,
    tree: Mapping[str, str],
    retrieval: Literal["bm25", "oracle"],
    fits: Callable[[Task], bool],
    query: str | None = None,
) -> Task:
    """The task with as many of the best passages as `fits` allows, and with its reference as whole files.

    Passages are ranked by BM25 against the `query`, or else the description. `oracle` takes them from the files that
    the reference changes, and puts the passages that it changes first.
    """
    sources = task.sources(tree)
    patch = reference_of(task)
    with as_input_error(f"the reference of task {task.id} does not apply", PatchError):
        changes = (patch or Patch()).apply(sources)
    if retrieval == "oracle":
        if patch is None:
            raise InputError(f"oracle retrieval needs a reference, and task {task.id} has none")
        paths = [path for path in changes if path in sources]
    else:
        paths = [path for path in sources if path.endswith(_SUFFIXES[task.language]) and not _TEST_PATH.search(path)]
    passages = [passage for path in paths for passage in _passages(path, sources[path])]
    ranked = _rank(query or task.description, passages)
    if retrieval == "oracle":
        ranked.sort(key=lambda passage: passage.text in (changes[passage.path] or ""))
    shown = _fill(task, ranked, sources, fits)
    if patch is None or any(text is None or _UNDECODED_BYTE.search(text) for text in changes.values()):
        return shown
    files = {**task.files, **{path: sources[path] for path in changes if path in sources}}
    return shown.model_copy(update={"files": files, "reference": changes, "reference_patch": None})


def hides_the_repair(task: Task) -> bool:
    """Whether its context lacks a passage that its reference changes."""
    return any(
        passage.text not in (after or "") and passage.text not in task.shown.get(path, "")
        for path, after in (task.reference or {}).items()
        for passage in _passages(path, task.files.get(path, ""))
    )


def around(task: Task, places: Sequence[tuple[str, range]], fits: Callable[[Task], bool]) -> Task:
    """The task with a context of these lines of its files, in this order, and then as many nearby ones as fit."""

    def nearness(passage: _Passage) -> tuple[int, int]:
        first, last = passage.first_line + 1, passage.first_line + PASSAGE_LINES
        own = [(number, lines) for number, (path, lines) in enumerate(places) if path == passage.path]
        return min((max(lines[0] - last, first - lines[-1], 0), number) for number, lines in own)

    passages = [passage for path in dict(places) for passage in _passages(path, task.files[path])]
    return _fill(task, sorted(passages, key=nearness), task.files, fits)


def language_of(path: str) -> Language | None:
    return next((language for language, suffixes in _SUFFIXES.items() if path.endswith(suffixes)), None)


def relevance(query: str, texts: Sequence[str]) -> list[float]:
    """Each text's BM25 score."""
    import bm25s

    if not texts or not (words := _words(query)):
        return [0.0] * len(texts)
    index = bm25s.BM25()
    index.index([_words(text) for text in texts], show_progress=False)
    return list(map(float, index.get_scores(list(dict.fromkeys(words)))))


def _fill(task: Task, ranked: list[_Passage], sources: Mapping[str, str], fits: Callable[[Task], bool]) -> Task:
    def showing(count: int) -> Task:
        return task.model_copy(update={"context": _join(ranked[:count], sources)})

    # Doubling first keeps the prompts that are tried close to the budget, however large the repository.
    low, high = 1, 2
    while high <= len(ranked) and fits(showing(high)):
        low, high = high, 2 * high
    high = min(high, len(ranked) + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(showing(middle)) else (low, middle)
    return showing(low)


def _passages(path: str, text: str) -> list[_Passage]:
    lines = split_lines(text.encode("utf-8", "replace").decode()) if len(text) <= MAX_FILE_CHARACTERS else []
    return [_Passage(path, at, "".join(lines[at : at + PASSAGE_LINES])) for at in range(0, len(lines), PASSAGE_LINES)]


def _words(text: str) -> list[str]:
    """Splits text into search terms: each name whole, and its snake-case and camel-case parts."""
    return [word.lower() for word in re.findall(r"\w+", text) + re.findall(r"[A-Z]?[a-z]{2,}", text)]


def _rank(query: str, passages: list[_Passage]) -> list[_Passage]:
    scores = relevance(query, [f"{passage.path} {passage.text}" for passage in passages])
    return [passages[number] for number in sorted(range(len(passages)), key=lambda number: -scores[number])]


def _join(passages: list[_Passage], sources: Mapping[str, str]) -> dict[str, str]:
    """Each file's passages in order, with a mark wherever lines are left out."""
    texts: dict[str, str] = {}
    ends: dict[str, int] = {}
    for passage in sorted(passages):
        gap = "" if passage.first_line == ends.get(passage.path, 0) else f"[... line {passage.first_line + 1} ...]\n"
        texts[passage.path] = texts.get(passage.path, "") + gap + passage.text
        ends[passage.path] = passage.first_line + PASSAGE_LINES
    return {path: text + "[...]\n" * (ends[path] < len(split_lines(sources[path]))) for path, text in texts.items()}
