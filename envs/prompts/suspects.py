"""Locates a task's bug from its failing tests: the lines that they run, their tracebacks and their words."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from repairgym.envs.prompts.context import MAX_FILE_CHARACTERS, PASSAGE_LINES, LineRange, relevance
from repairgym.sandbox import Coverage, LocalGrader, measure_coverage
from repairgym.sandbox.grading.protection import test_changes
from repairgym.tasks import Task, Verdict, find_functions, names_in, split_lines
from repairgym.tasks.analysis.functions import qualified_functions
from repairgym.tasks.languages import is_source_path
from repairgym.tasks.making.fairness import added_test_text

_MAX_PLACES, _MAX_QUOTED, _PIECE_LINES = 100, 10, 25
_FRAME, _NAMED, _WORDS, _IMPORTS = 0.3, 0.3, 0.6, 0.7
_IMPORT = re.compile(r"(?m)^(import|from) |require\(")


@dataclass(frozen=True)
class Suspect:
    """A function, or a passage outside all functions."""

    path: str
    lines: range
    text: str
    function: str | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.lines.start}" + (f" ({self.function})" if self.function else "")


@dataclass(frozen=True)
class ScoredLines:
    """Some lines of a suspect, and the weight of the evidence against them."""

    suspect: Suspect
    lines: range
    score: float


def locate(sandbox: LocalGrader, task: Task) -> tuple[LineRange, ...]:
    """Runs the task's tests on its bug, and returns the value for its `suspects`. The reference is not used."""
    coverage = measure_coverage(sandbox, task) if task.language == "python" else Coverage(Verdict.of(()), {})
    tree = sandbox.tree_of(task)
    sources, failing = task.sources(tree), {n: t for n, t in coverage.tests.items() if t.status != "passed"}
    texts = ((path, sources[path]) for path in sources if is_source_path(path, task.language))
    parts = [
        each for path, text in texts if len(text) <= MAX_FILE_CHARACTERS for each in parts_of(path, text, task.language)
    ]
    frames = {(frame.path, frame.line): _FRAME for test in failing.values() for frame in test.frames}
    tests = "\n".join([*failing_test_sources(task, tree, list(failing)[:_MAX_QUOTED]).values(), added_test_text(task)])
    query = "\n".join([task.description, tests, *(test.message for test in failing.values())])
    pieces = weigh_evidence(parts, coverage, frames, query, _WORDS)
    best = {each.suspect.path: each.score for each in sorted(pieces, key=lambda each: each.score)}

    def score(piece: ScoredLines) -> float:
        """A repair often adds an import, which no test can point to."""
        is_import = piece.suspect.function is None and _IMPORT.search(_text(piece.suspect, piece.lines))
        return max(piece.score, _IMPORTS * best[piece.suspect.path]) if is_import else piece.score

    ranked = sorted(filter(score, pieces), key=score, reverse=True)[:_MAX_PLACES]
    return tuple((each.suspect.path, max(each.lines[0] - 1, 1), each.lines[-1] + 1) for each in ranked)


def weigh_evidence(
    parts: Sequence[Suspect], coverage: Coverage, frames: Mapping[tuple[str, int], float], query: str, by_words: float
) -> list[ScoredLines]:
    """Scores each piece of the code, for a task's prompt or for `fix`.

    `frames` gives the weight of each path and line in a traceback, and `by_words` that of the best match to `query`.
    """
    suspicion, named, namesakes = _ochiai(coverage), names_in(query), Counter(part.function for part in parts)
    pieces = [(part, lines) for part in parts for lines in _pieces(part.lines)]
    matches = relevance(query, [f"{part.path} {part.function} {_text(part, lines)}" for part, lines in pieces])
    most, scored = max(matches, default=0) or 1, []
    for (part, lines), match in zip(pieces, matches, strict=True):
        score = by_words * match / most
        if part.function:  # A `def` line runs on import, as does all code outside functions.
            own, body = suspicion.get(part.path, {}), part.lines[1:] or part.lines
            score += sum(max(own.get(line, 0) for line in each) for each in (lines, body)) / 2
        score += max(frames.get((part.path, line), 0) for line in lines)
        if part.function in named:
            score += _NAMED / namesakes[part.function]
        scored.append(ScoredLines(part, lines, score))
    return scored


def _pieces(lines: range) -> list[range]:
    """Divides a long function evenly, so that it cannot take up a prompt."""
    count = math.ceil(len(lines) / _PIECE_LINES)
    return [lines[len(lines) * n // count : len(lines) * (n + 1) // count] for n in range(count)]


def _text(part: Suspect, lines: range) -> str:
    return "".join(split_lines(part.text)[lines.start - part.lines.start : lines.stop - part.lines.start])


def failing_test_sources(task: Task, tree: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """The source of each of these tests that is a function in a file which the task adds, changes or lists."""
    files, found = {**test_changes(task, tree)}, {}
    for name in names:
        path, words = name.partition("::")[0], re.split(r"::|#|[./]", re.split(r"[\[( ]", name)[0])
        others = sorted(files, key=lambda each: PurePosixPath(each).stem not in words)
        for text in filter(None, [files.get(path) or task.sources(tree).get(path), *map(files.get, others)]):
            if own := _lines_of_test(text, words, task.language):
                lines, start = split_lines(text), own.start - 1
                while start and lines[start - 1].strip():  # Decorators hold a test's parameters.
                    start -= 1
                found[name] = "".join(lines[start : own.stop - 1])
                break
    return found


def _lines_of_test(text: str, words: list[str], language: str) -> range | None:
    """Finds the function with which a test's id ends. An inherited one is known only if it has no namesake."""
    by_class = dict(qualified_functions(text)) if language == "python" else {}
    if name := next((own for at in range(len(words)) if (own := ".".join(words[at:])) in by_class), None):
        return by_class[name]
    namesakes = [each.lines for each in find_functions(text, language) if each.name == words[-1]]
    return namesakes[0] if len(namesakes) == 1 else None


def _ochiai(coverage: Coverage) -> dict[str, dict[int, float]]:
    """The Ochiai score of each line that a failing test ran. It is 1 if all failing tests ran it, and no others."""
    failed, total = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    num_failing = sum(test.status != "passed" for test in coverage.tests.values())
    for test in coverage.tests.values():
        places = [(path, line) for path, lines in test.lines.items() for line in lines]
        total.update(places)
        failed.update(places if test.status != "passed" else ())
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    for (path, line), count in failed.items():
        scores[path][line] = count / math.sqrt(num_failing * total[path, line])
    return scores


def parts_of(path: str, text: str, language: str) -> Iterator[Suspect]:
    """The outermost functions, and the passages between them."""
    lines, end = split_lines(text), 1

    def part(numbers: range, function: str | None = None) -> Suspect:
        return Suspect(path, numbers, "".join(lines[numbers.start - 1 : numbers.stop - 1]), function)

    def passages(start: int, stop: int) -> Iterator[Suspect]:
        for at in range(start, stop, PASSAGE_LINES):
            if filled := [n for n in range(at, min(at + PASSAGE_LINES, stop)) if lines[n - 1].strip()]:
                yield part(range(filled[0], filled[-1] + 1))

    for function in sorted(find_functions(text, language), key=lambda each: (each.lines.start, -each.lines.stop)):
        if end <= function.lines.start and function.lines[-1] <= len(lines):
            yield from passages(end, function.lines.start)
            yield part(function.lines, function.name)
            end = function.lines.stop
    yield from passages(end, len(lines) + 1)
