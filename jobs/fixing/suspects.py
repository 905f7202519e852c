"""Finds the code that is most likely to hold the bug, from coverage, tracebacks and the words of the failure."""

import posixpath
import re
from collections.abc import Mapping

from repairgym.envs.prompts.suspects import Suspect, parts_of, weigh_evidence
from repairgym.jobs.fixing.project import Project
from repairgym.jobs.fixing.trials import Trial
from repairgym.sandbox.containers.command import ROOT
from repairgym.tasks import names_in, split_lines

MAX_SUSPECTS = 5
_INNERMOST_FRAME, _OUTER_FRAME, _WORDS, _INHERITED = 0.5, 0.2, 0.1, 0.7
_PLACE = re.compile(r'File "(.+?)", line (\d+)|^(\w[\w ./-]*\.\w+):(\d+)|([\w./-]+\.\w+):(\d+)', re.MULTILINE)
_ASSIGNED = re.compile(r"^\s*(\w+)\s*(?::[^=\n]+)?=(?!=)", re.MULTILINE)

Location = tuple[str, int]


def find_suspects(project: Project, trial: Trial) -> list[Suspect]:
    """Returns the likeliest suspects first. Without coverage, every source is searched."""
    texts, stacks = project.texts(trial.changed), _stacks(trial, project.tree)
    own_stacks = [[place for place in stack if place[0] in texts] for stack in stacks]
    frames = {place: _OUTER_FRAME for stack in own_stacks for place in stack}
    frames |= {stack[-1]: _INNERMOST_FRAME for stack in own_stacks if stack}
    # A Python test may run another language's code, and a constant leaves no trace in the tests that read it.
    ran = {path for test in trial.failing.values() for path in test.lines if path in texts}
    paths = [path for path, source in project.sources.items() if source.language != "python" or not ran or path in ran]
    paths += sorted(({path for path, _ in frames} | _imported(ran, texts)) - set(paths))
    parts = [part for path in paths for part in parts_of(path, texts[path], project.sources[path].language or "python")]
    query = "\n".join([*trial.failing, trial.failure, *(_line(project, stack[0]) for stack in stacks if stack)])
    pieces = weigh_evidence(parts, trial.coverage, frames, query, _WORDS)
    scores = {each.suspect: each.score for each in sorted(pieces, key=lambda each: each.score)}
    read = {name: score for part, score in scores.items() for name in names_in(part.text)}
    for part in parts:
        # A constant inherits most of its readers' score, and a function without coverage that of its callers.
        if part.function is None or part.path not in ran:
            defined = [part.function] if part.function else _ASSIGNED.findall(part.text)
            scores[part] = max([scores[part], *(_INHERITED * read.get(name, 0) for name in defined)])
    ranked = sorted(parts, key=scores.__getitem__, reverse=True)[:MAX_SUSPECTS]
    return [part for part in ranked if 4 * scores[part] >= scores[ranked[0]]]


def _stacks(trial: Trial, tree: Mapping[str, str]) -> list[list[Location]]:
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


def _line(project: Project, place: Location) -> str:
    return "".join(split_lines(project.tree.get(place[0], ""))[place[1] - 1 : place[1]])
