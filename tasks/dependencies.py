"""The packages that a Python project declares for itself and its tests. None of its code is run."""

import ast
import configparser
import contextlib
import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from repairgym.common import encoding_of
from repairgym.tasks.syntax import nodes_of, statements_of

_LIST = re.compile(r"(?:tests?/)?(?:(\w+)[-_])?requirements(?:[-_./](\w+))?\.txt")
_NEEDED = ("", "base", "test", "tests", "testing")
_FOR_DEVELOPERS = ("dev", "develop", "development")

Groups = dict[str, list[str]]
"""Requirements by the name of their extra or group. The project's own are under ""."""


def declared_requirements(files: Mapping[str, str]) -> tuple[str, ...]:
    """The requirements and pytest, or none if that is all. Of development tools, only pytest's plugins count."""
    found: list[Requirement] = []
    lists = filter(None, map(_LIST.fullmatch, files))
    listed = [{name[2] or name[1] or "": list(_lines(files, name[0], set()))} for name in lists]
    for groups in (_pyproject(files), _setup_cfg(files), _setup_py(files), *listed):
        for group, lines in groups.items():
            if group in _NEEDED or group in _FOR_DEVELOPERS:
                found += [each for each in _parse(lines) if group in _NEEDED or each.name.startswith("pytest")]
    own = canonicalize_name(str(_toml(files).get("project", {}).get("name", "")))
    found = [each for each in found if canonicalize_name(each.name) != own]
    if all(each.name == "pytest" for each in found):
        return ()
    return tuple(sorted({"pytest", *map(str, found)}))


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


def _toml(files: Mapping[str, str]) -> dict[str, Any]:
    try:
        content = tomllib.loads(_text(files, "pyproject.toml"))
    except tomllib.TOMLDecodeError:
        return {}
    return {name: table for name, table in content.items() if isinstance(table, dict)}


def _pyproject(files: Mapping[str, str]) -> Groups:
    content = _toml(files)
    project = content.get("project", {})
    groups = _groups(project.get("dependencies"), project.get("optional-dependencies"))
    for name, lines in _groups(None, content.get("dependency-groups")).items():
        groups.setdefault(name, []).extend(lines)
    return groups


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
