"""Finds the test modules of a repository's whole suite."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from repairgym.sandbox.containers.container import guest_source
from repairgym.tasks import CommandTests, SuiteTests, statements_of
from repairgym.tasks.languages import is_source_path, is_test_path
from repairgym.tasks.origins import module_path
from repairgym.tasks.patches.patch import is_text
from repairgym.tasks.projects.runners import (
    PYTEST_SETTINGS,
    is_command_module,
    is_its_own,
    is_pytest_module,
    setting_values,
    within_testpaths,
)

_DOCTEST_MODULE = "test_repairgym_doctests.py"
_SETTINGS = (*PYTEST_SETTINGS, "noxfile.py", "Makefile")
_DOCUMENTS = (".rst", ".txt", ".md")
_Doctest = tuple[str, str, str]
"""A module, the top-level name in it that the examples belong to, and their text. A document has only the text."""


def suite_modules(tests: SuiteTests, files: Mapping[str, str]) -> dict[str, str]:
    """The text of each module. If the project's settings mention doctests, one more module holds them all."""
    if isinstance(tests, CommandTests):
        return _texts(files, filter(is_command_module, files))
    workflows = [path for path in files if path.startswith(".github/workflows/")]
    settings = "\n".join(files[path] for path in (*_SETTINGS, *workflows) if path in files)
    patterns = re.findall(r"[\w*?.-]+\.py", " ".join(setting_values("python_files", settings)))
    named = [path for path in files if is_pytest_module(path) or _is_named(path, patterns)]
    modules = _texts(files, within_testpaths(named, files))
    if "doctest" in settings and (doctests := dict(_doctests(files))):
        modules[_DOCTEST_MODULE] = f"{guest_source('doctest_cases.py')}\n\nDOCTESTS.update({doctests!a})\n"
    return modules


def _texts(files: Mapping[str, str], paths: Iterable[str]) -> dict[str, str]:
    return {path: files[path] for path in sorted(paths) if is_text(files[path])}


def _is_named(path: str, patterns: list[str]) -> bool:
    """Only among the tests, since a pattern such as `*.py` also matches the code that is being repaired."""
    name = PurePosixPath(path).name
    return any(fnmatchcase(name, each) for each in patterns) and is_test_path(path) and is_its_own(path)


def _doctests(files: Mapping[str, str]) -> Iterator[tuple[str, _Doctest]]:
    for path in filter(is_its_own, files):
        if path.endswith(_DOCUMENTS) and ">>>" in files[path]:
            yield path, ("", "", files[path])
        elif is_source_path(path, "python") and ">>>" in files[path]:
            module = module_path(path).removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            for names, text in _docstrings(ast.Module(statements_of(files[path]), [])):
                yield ".".join([module, *names]), (module, names[0] if names else "", text)


def _docstrings(
    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef, names: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Those with examples, each with the names that lead to it. Private methods, which may go, are left out."""
    text = ast.get_docstring(node) or ""
    if ">>>" in text and not any(re.match(r"_(?!_.*__$)", name) for name in names[1:]):
        yield names, text
    for child in node.body if isinstance(node, ast.Module | ast.ClassDef) else ():
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _docstrings(child, (*names, child.name))
