"""Finds the code that is most likely to hold the bug, from coverage, tracebacks and the words of the failure."""

import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from repairgym.envs import PASSAGE_LINES, relevance
from repairgym.jobs.fixing.project import Project
from repairgym.jobs.fixing.trials import Trial
from repairgym.sandbox.command import ROOT
from repairgym.tasks import Language, find_functions, names_in, split_lines

MAX_SUSPECTS = 5
_INNERMOST_FRAME, _OUTER_FRAME, _NAMED, _WORDS = 0.5, 0.2, 0.2, 0.1
_PLACE = re.compile(r'File "(.+?)", line (\d+)|^(\w[\w ./-]*\.\w+):(\d+)|([\w./-]+\.\w+):(\d+)', re.MULTILINE)
_ASSIGNED = re.compile(r"^\s*(\w+)\s*(?::[^=\n]+)?=(?!=)", re.MULTILINE)

Place = tuple[str, int]


@dataclass(frozen=True)
class Suspect:
    """A function, or a passage outside all functions."""

    path: str
    lines: range
    text: str
    function: str | None = None
    score: float = 0.0

    def __str__(self) -> str:
        return f"{self.path}:{self.lines.start}" + (f" ({self.function})" if self.function else "")


def find_suspects(project: Project, trial: Trial) -> list[Suspect]:
    """Returns the likeliest suspects first. Without coverage, every source is searched."""
    texts, suspicion = project.texts(trial.changed), _ochiai(trial)
    stacks = _stacks(trial, project.tree)
    own_stacks = [[place for place in stack if place[0] in texts] for stack in stacks]
    frames = {place: _OUTER_FRAME for stack in own_stacks for place in stack}
    frames |= {stack[-1]: _INNERMOST_FRAME for stack in own_stacks if stack}
    # A Python test may run another language's code, and a constant leaves no trace in the tests that read it.
    ran = suspicion.keys() & texts.keys()
    paths = [path for path, source in project.sources.items() if source.language != "python" or not ran or path in ran]
    paths += sorted(({path for path, _ in frames} | _imported(ran, texts)) - set(paths))
    parts = [part for path in paths for part in _parts(path, texts[path], project.sources[path].language or "python")]
    query = "\n".join([*trial.failing, trial.failure, *(_line(project, stack[0]) for stack in stacks if stack)])
    words, named = relevance(query, [f"{part.path} {part.text}" for part in parts]), names_in(query)
    most = max(words, default=0) or 1

    def evidence(part: Suspect) -> float:
        body = part.lines[1:] or part.lines  # A `def` line runs on import, as does all code outside functions.
        covered = max(suspicion.get(part.path, {}).get(line, 0) for line in body) if part.function else 0
        framed = max(frames.get((part.path, line), 0) for line in part.lines) * (1 if part.function else 2)
        return covered + framed + _NAMED * (part.function in named)

    scored = [replace(part, score=evidence(part)) for part in parts]
    read = {name: part.score for part in sorted(scored, key=lambda part: part.score) for name in names_in(part.text)}

    def inherited(part: Suspect) -> float:
        """A constant inherits most of its readers' score, and a function without coverage that of its callers."""
        defined = _ASSIGNED.findall(part.text) if part.function is None else [] if part.path in ran else [part.function]
        return 0.7 * max((read.get(name, 0) for name in defined), default=0)

    final = [
        replace(part, score=max(part.score, inherited(part)) + _WORDS * own / most)
        for part, own in zip(scored, words, strict=True)
    ]
    ranked = sorted(final, key=lambda part: -part.score)[:MAX_SUSPECTS]
    return [part for part in ranked if 4 * part.score >= ranked[0].score]


def _ochiai(trial: Trial) -> dict[str, dict[int, float]]:
    """The Ochiai score of each line that a failing test ran. It is 1 if all failing tests ran it, and no others."""
    failed, total = Counter[Place](), Counter[Place]()
    for test in trial.coverage.tests.values():
        places = [(path, line) for path, lines in test.lines.items() for line in lines]
        total.update(places)
        failed.update(places if test.status != "passed" else ())
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    num_failing = len(trial.failing)
    for (path, line), count in failed.items():
        scores[path][line] = count / math.sqrt(num_failing * total[path, line])
    return scores


def _stacks(trial: Trial, tree: Mapping[str, str]) -> list[list[Place]]:
    """Returns tracebacks, outermost call first. Where the sandbox saw none, they are read from the output."""
    stacks = [[(frame.path, frame.line) for frame in test.frames] for test in trial.failing.values() if test.frames]
    if stacks and "SyntaxError" not in trial.output and "IndentationError" not in trial.output:
        return stacks
    by_name = {posixpath.basename(path): path for path in tree}
    printed = []
    for found in _PLACE.finditer(trial.output):
        written, line = filter(None, found.groups())
        path = posixpath.normpath(written.rpartition(f"{ROOT}/")[2])
        printed.append((path if path in tree else by_name.get(path, path), int(line)))
    printed = [place for place in printed if place[0] in tree]
    return [*stacks, printed if printed and printed[0][0].endswith(".py") else printed[::-1]]


def _imported(paths: set[str], texts: Mapping[str, str]) -> set[str]:
    imports = (line for path in paths for line in re.findall(r"^(?:from|import) .*", texts[path], re.MULTILINE))
    names = names_in("\n".join(imports))
    return {path for path in texts if posixpath.basename(path).removesuffix(".py") in names}


def _line(project: Project, place: Place) -> str:
    return "".join(split_lines(project.tree.get(place[0], ""))[place[1] - 1 : place[1]])


def _parts(path: str, text: str, language: Language) -> Iterator[Suspect]:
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
