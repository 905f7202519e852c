"""Finds the Python files of a project that may use a file, erring towards too many."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath

from repairgym.tasks.languages import is_test_path

_LONG_STRING = r'"""(?:[^\\]|\\.)*?"""'
_OTHER_STRING = r"""\'\'\'(?:[^\\]|\\.)*?\'\'\'|"(?:[^\\"\n]|\\.)*"|'(?:[^\\'\n]|\\.)*'"""
_TOKEN = re.compile(
    rf"(?P<prose>#[^\n]*|^[ \t]*[rRuU]?{_LONG_STRING})|{_LONG_STRING}|{_OTHER_STRING}", re.MULTILINE | re.DOTALL
)
_IMPORTS_ANYTHING = re.compile(r"\b(import_module|__import__|spec_from_\w+|pkgutil|runpy|entry_points)\b")
_RUNS_ANYTHING = re.compile(r"\b(exec\(|eval\(|doctest|sys\.modules)")
"""A test that does so may run a document or an example. Other code runs what its callers name."""


class Importers:
    """A file may use each module whose name is a word of its code, and each package that it is in.

    One that imports modules by a computed name may use any.
    """

    def __init__(self, files: Mapping[str, str]) -> None:
        self._by_word: dict[str, set[str]] = defaultdict(set)
        self._of_anything: set[str] = set()
        for path in files:
            if path.endswith(".py"):
                code = _code_of(files[path])
                for word in {*re.findall(r"\w+", code), *PurePosixPath(path).parent.parts}:
                    self._by_word[word].add(path)
                if _IMPORTS_ANYTHING.search(code) or (is_test_path(path) and _RUNS_ANYTHING.search(code)):
                    self._of_anything.add(path)

    def of(self, path: str) -> set[str]:
        """The file, those that may use it, those that may use these, and so on."""
        found = {path, *self._of_anything}
        waiting = list(found)
        while waiting:
            file = PurePosixPath(waiting.pop())
            name = file.parent.name if file.name == "__init__.py" else file.stem
            new = self._by_word.get(name, set()) - found
            found |= new
            waiting += new
        return found


def _code_of(text: str) -> str:
    """The text without comments and docstrings, which mention many modules that are not used."""
    return _TOKEN.sub(lambda token: "" if token["prose"] else token[0], text)
