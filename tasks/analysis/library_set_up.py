"""Finds the changes to a project that a library would not notice if it had been imported before the project."""

import ast
import re
from collections.abc import Mapping
from functools import lru_cache

from repairgym.tasks.analysis.syntax import nodes_of, source_lines, try_parse

_VARIABLES = re.compile(r"environ\b(?!\.get\()|putenv|unsetenv|dotenv")
_IMPORT = re.compile(r"\s*(import|from) ")
_Written = Mapping[str, str | None]


def changes_set_up(tree: Mapping[str, str], before: _Written, after: _Written) -> bool:
    """Whether `after` drops an import that is there for its effect, or may give an import other variables.

    Both are the files that are written over the tree.
    """

    def text(files: _Written, path: str) -> str:
        return (files[path] if path in files else tree.get(path)) or ""

    paths = (path for path in {*before, *after} if path.endswith(".py"))
    return any(_differs(text(before, path), text(after, path)) for path in paths)


def _differs(before: str, after: str) -> bool:
    if before == after:
        return False
    if _variables_and_imports(before) != _variables_and_imports(after):
        return True
    lost = _imports(before) - _imports(after)
    return bool(lost) and not lost.isdisjoint(_unused_imports(before))


def _variables_and_imports(text: str) -> list[str]:
    """The lines that may set environment variables, in their order among the imports."""
    if not _VARIABLES.search(text):
        return []
    return [line for line in text.splitlines() if _VARIABLES.search(line) or _IMPORT.match(line)]


def _imports(text: str) -> set[str]:
    return set(filter(_IMPORT.match, text.splitlines()))


@lru_cache(maxsize=64)
def _unused_imports(text: str) -> set[str]:
    """The first line of each import that has a name which the file does not use."""
    if (tree := try_parse(text)) is None:
        return _imports(text)
    nodes, lines = nodes_of(tree), source_lines(text)
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    used |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return {
        lines[node.lineno - 1]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        and not used.issuperset(alias.asname or alias.name.rpartition(".")[2] for alias in node.names)
    }
