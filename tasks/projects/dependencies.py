"""The packages that a Python project declares for itself and its tests. None of its code is run."""

import ast
import configparser
import contextlib
import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from repairgym.common import encoding_of
from repairgym.tasks.analysis.syntax import nodes_of, statements_of
from repairgym.tasks.languages import is_test_path
from repairgym.tasks.projects.lock_files import LOCK_FILES, locked_versions, poetry_groups

_LIST = re.compile(r"(?:tests?/)?(?:(\w+)[-_])?requirements(?:[-_./](\w+))?\.txt")
_NEEDED = ("", "base", "test", "tests", "testing")
_FOR_DEVELOPERS = ("dev", "develop", "development")
_NEEDS_BUILD = re.compile("setuptools.scm|hatch.vcs|dynamic.versioning|cython", re.IGNORECASE)
_METADATA = re.compile(r"(?m)^ {0,4}(from|import) (importlib[._]metadata|importlib import metadata|pkg_resources)")

Groups = dict[str, list[str]]
"""Requirements by the name of their extra or group. The project's own are under ""."""


def declared_requirements(files: Mapping[str, str]) -> tuple[str, ...]:
    """The requirements and pytest, or none if that is all. A lock file pins the project's own.

    Of development tools, only pytest's plugins and what the tests import count.
    """
    found: list[Requirement] = []
    lists = filter(None, map(_LIST.fullmatch, files))
    listed = [{name[2] or name[1] or "": list(_lines(files, name[0], set()))} for name in lists]
    content = _toml(files)
    project, poetry = content.get("project", {}), content.get("tool", {}).get("poetry")
    poetry = poetry if isinstance(poetry, dict) else {}
    locked = locked_versions(_document(files, name) for name in LOCK_FILES)
    imported = cache(lambda: _imported_by_tests(files))  # The tests are read only if that is needed.
    standard = _groups(project.get("dependencies"), project.get("optional-dependencies"))
    development = _groups(None, content.get("dependency-groups"))
    for groups in (standard, development, poetry_groups(poetry), _setup_cfg(files), _setup_py(files), *listed):
        for group, lines in groups.items():
            for each in _parse(lines) if group in _NEEDED or group in _FOR_DEVELOPERS else ():
                # An old version of a test tool may not run on the sandbox's Python, and makes no difference to a bug.
                if group == "" and not each.url and (version := locked.get(canonicalize_name(each.name))):
                    with contextlib.suppress(InvalidSpecifier):
                        each.specifier = SpecifierSet(f"=={version}")
                if group in _NEEDED or each.name.startswith("pytest"):
                    found.append(each)
                elif re.sub(r"^py(thon[-_])?|[-_]", "", each.name.lower()) in imported():
                    found.append(Requirement(each.name))
    own = canonicalize_name(str(project.get("name", poetry.get("name", ""))))
    found = [each for each in found if canonicalize_name(each.name) != own]
    if all(each.name == "pytest" for each in found):
        return ()
    return tuple(sorted({"pytest", *map(str, found)}))


def build_requirements(files: Mapping[str, str]) -> tuple[str, ...]:
    """The tools that build the project, if its tests need that: for a version from git, metadata or compiled code."""
    declared = _strings(_toml(files).get("build-system", {}).get("requires")) or ["setuptools", "wheel"]
    settings = "\n".join(_text(files, name) for name in ("setup.py", "setup.cfg"))
    if re.search("setuptools.scm|use_scm_version", settings):
        declared.append("setuptools-scm")
    if "cythonize" in settings:
        declared.append("Cython")
    packages = (files[path] for path in files if re.fullmatch(r"(src/)?\w+/(__init__|_?_?version_?_?)\.py", path))
    needs_it = _NEEDS_BUILD.search(" ".join(declared)) or has_extensions(files) or any(map(_METADATA.search, packages))
    if not (needs_it and {"pyproject.toml", "setup.py"}.intersection(files)):
        return ()
    return tuple(sorted({*map(str, _parse(declared)), "editables", "wheel"}))


def has_extensions(files: Mapping[str, str]) -> bool:
    """Whether setuptools compiles modules for the project."""
    return bool(re.search("ext.modules", _text(files, "setup.py") + _text(files, "pyproject.toml")))


def _imported_by_tests(files: Mapping[str, str]) -> set[str]:
    """The packages that the tests import, in a loose form of their names."""
    texts = (files[path] for path in files if path.endswith(".py") and is_test_path(path))
    names = {name.lower() for text in texts for name in re.findall(r"(?m)^(?:from|import) (\w+)", text)}
    return {re.sub(r"^py(thon_)?|_", "", name) for name in names}


def _parse(lines: list[str]) -> Iterator[Requirement]:
    """Parses lines of requirements, and skips options, local paths and hashes."""
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            yield Requirement(re.split(r"(?:^|\s)(?:#|--)", line)[0].strip())


def _text(files: Mapping[str, str], path: str) -> str:
    data = files.get(path, "").encode("utf-8", "surrogateescape")
    return data.decode(encoding_of(data), "replace")


def _strings(value: object) -> list[str]:
    if isinstance(value, str):
        return value.splitlines()
    return [each for each in value if isinstance(each, str)] if isinstance(value, list | tuple) else []


def _groups(own: object, extras: object) -> Groups:
    named = extras.items() if isinstance(extras, dict) else ()
    return {str(name).lower(): _strings(lines) for name, lines in named} | {"": _strings(own)}


def _document(files: Mapping[str, str], path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(files, path))
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}


def _toml(files: Mapping[str, str]) -> dict[str, Any]:
    return {name: table for name, table in _document(files, "pyproject.toml").items() if isinstance(table, dict)}


def _setup_cfg(files: Mapping[str, str]) -> Groups:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(_text(files, "setup.cfg"))
    except configparser.Error:
        return {}
    own = "\n".join(parser.get("options", name, fallback="") for name in ("install_requires", "tests_require"))
    return _groups(own, dict(parser["options.extras_require"]) if "options.extras_require" in parser else None)


def _setup_py(files: Mapping[str, str]) -> Groups:
    """Reads those arguments in setup.py that are literals, or names of literals."""
    nodes = nodes_of(*statements_of(_text(files, "setup.py")))
    names = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    given = {}
    for node in nodes:
        if isinstance(node, ast.keyword):
            with contextlib.suppress(ValueError, TypeError):
                given[node.arg] = ast.literal_eval(names.get(ast.unparse(node.value), node.value))
    own = _strings(given.get("install_requires")) + _strings(given.get("tests_require"))
    return _groups(own, given.get("extras_require"))


def _lines(files: Mapping[str, str], path: str, seen: set[str]) -> Iterator[str]:
    seen.add(path)
    for line in re.sub(r"\\\r?\n", " ", _text(files, path)).splitlines():
        if not (included := re.match(r"\s*(?:-r|--requirement)[\s=]*(\S+)", line)):
            yield line
        elif (other := posixpath.normpath(posixpath.join(posixpath.dirname(path), included[1]))) not in seen:
            yield from _lines(files, other, seen)


def installed_in(venv: Path) -> list[str]:
    """The packages in a virtual environment, with their versions. It is for keys, since a task does not record them."""
    return sorted(path.name for path in venv.expanduser().glob("lib/*/*/*-info"))
