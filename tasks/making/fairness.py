"""Finds what makes a task unfair: a description that gives the fix away, or tests that need what nobody could guess."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from repairgym.tasks.analysis.functions import names_in
from repairgym.tasks.languages import is_source_path
from repairgym.tasks.patches.diffs import read_diff, reference_changes
from repairgym.tasks.patches.patch import bare_lines
from repairgym.tasks.task import AssertTests, StdioTests, Task

_DEFINITION = re.compile(
    r"(?:\b(?:def|class|function|func|fn|interface|enum)\s+|\b(?:self|this|exports)\.(?=\w+\s*[:=][^=])"
    r"|^(?=\w+\s*[:=][^=])|^\s*(?:public|protected)\s[\w<>\[\], .]*?\s(?=\w+\s*[(=;]))([^\W\d]\w*)",
    re.MULTILINE,
)
_STRING = re.compile(r""""((?:\\.|[^"\\\n])*)"|'((?:\\.|[^'\\\n])*)'""")
_PLACEHOLDER = re.compile(r"\$?\{[^{}]*\}|%[srd]|\\n")
_QUOTED_CODE = re.compile(r"`+([^`\n]+)`+")
_CODE_NAME = re.compile(r"\b(?:[a-z]\w*_\w+|[a-z]+[A-Z]\w*|[A-Z][a-z]+[A-Z]\w*|[a-z]\w*(?=\())")
_COMMENT = ("#", "//", "*", "/*")
_MIN_LINE, _MIN_TEXT = 12, 12
"""Shorter lines and texts turn up by chance."""


def unfairness(task: Task, tree: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields `leak` or `unguessable`, with what was found. It compares words, so it misses a paraphrased fix."""
    sources = task.sources(tree)
    changes = reference_changes(task, sources)
    changes = {path: text for path, text in changes.items() if is_source_path(path, task.language)}
    before = "\n".join(sources.get(path, "") for path in changes)
    old, new = set(bare_lines(before)), (line for text in changes.values() for line in bare_lines(text or ""))
    added = "\n".join(line for line in new if line not in old and not line.lstrip().startswith(_COMMENT))
    tests, told = added_test_text(task), "\n".join([task.description, task.hint or ""])
    new_names, tested = names_in(added) - names_in(before), names_in(tests)
    written = (task.hint or "") if task.described_by == "tests" else told  # Failing tests know nothing of the fix.
    if leaked := next(_leaks(written, added, before, tests, new_names - tested), None):
        yield "leak", f"the description has `{leaked}`, which the fix adds"
    needed = (set(_DEFINITION.findall(added)) & new_names & tested) - names_in(told)
    needed = {name for name in needed if not name.startswith("__")}
    texts = {text for text in _texts(added) if text in tests and text not in before and text not in told}
    for path in sources if needed or texts else ():  # What the project has elsewhere can be found there.
        if is_source_path(path, task.language):
            text = sources[path]
            needed -= names_in(text)
            texts = {each for each in texts if each not in text}
    if needed:
        yield "unguessable", f"the tests use the new name `{min(needed)}`, which the description does not give"
    if texts:
        yield "unguessable", f"the tests want the exact text {min(texts)!r}, which the description does not give"


def _leaks(told: str, added: str, before: str, tests: str, own_names: Iterable[str]) -> Iterator[str]:
    """Yields new code that the description quotes. What the tests need may be told, and so is no leak."""
    known, said, fix = _squeezed(before + tests), _squeezed(told), _squeezed(added)
    lines = (line.strip() for line in added.split("\n") if len(_squeezed(line)) >= _MIN_LINE)
    for text in chain(lines, _QUOTED_CODE.findall(told)):
        if len(bare := _squeezed(text)) > 3 and bare in said and bare in fix and bare not in known:
            yield text
    yield from sorted(set(own_names).intersection(_CODE_NAME.findall(told)))


def _texts(code: str) -> Iterator[str]:
    """The fixed parts of the code's strings that read as messages."""
    for literal in ("".join(found) for found in _STRING.findall(code)):
        parts = (part.strip(" .:,'\"") for part in _PLACEHOLDER.split(literal))
        yield from (part for part in parts if len(part) >= _MIN_TEXT and " " in part)


def added_test_text(task: Task) -> str:
    """The tests that the task brings, without what its repository already has."""
    if isinstance(tests := task.tests, AssertTests):
        return "\n".join(tests.cases)
    if isinstance(tests, StdioTests):
        return "\n".join(case.output for case in tests.cases)
    hunks = (hunk for edit in read_diff(tests.patch or "").edits for hunk in edit.hunks)
    return "\n".join([*tests.files.values(), *(line for hunk in hunks for line in hunk.new if line not in hunk.old)])


def _squeezed(text: str) -> str:
    return "".join(text.split())
