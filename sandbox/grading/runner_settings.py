"""Tells whether an edit to a project's settings or build files could change how its tests are run."""

import configparser
import difflib
import json
import re
import tomllib
from collections.abc import Callable, Collection
from typing import Any

SHARED_FILES = ("pyproject.toml", "setup.cfg", "tox.ini", "package.json")
"""Files that hold a test runner's settings among others."""
_RUNNERS = re.compile(r"test|nose|tox|nox|coverage|aliases")
_TASK_RUNNERS = ("hatch", "pdm", "poe", "taskipy", "pixi", "rye", "uv")
_PACKAGE_KEYS = {"name", "version", "description", "keywords", "author", "contributors", "license", "repository"}
_PACKAGE_KEYS |= {"homepage", "bugs", "files", "main", "module", "browser", "exports", "imports", "types", "typings"}
_PACKAGE_KEYS |= {"bin", "type", "engines", "sideEffects", "dependencies", "devDependencies", "peerDependencies"}


def changes_the_runner(name: str, before: str, after: str, *, is_pytest: bool) -> bool:
    """Compares the parts of one of the `SHARED_FILES` that a runner reads. One that cannot be read counts."""
    readers: dict[str, Callable[[str, bool], object]] = {"pyproject.toml": _of_toml, "package.json": _of_package}
    read = readers.get(name, _of_ini)
    try:
        return read(before, is_pytest) != read(after, is_pytest)
    except (ValueError, AttributeError, TypeError, RecursionError, configparser.Error):
        return True


def _of_toml(text: str, is_pytest: bool) -> object:
    settings = tomllib.loads(text)
    tools: dict[str, Any] = settings.get("tool", {})
    own = {name: value for name, value in tools.items() if _is_runner(name, is_pytest)}
    return own, "pytest11" in text and settings.get("project", {}).get("entry-points", text)


def _of_ini(text: str, is_pytest: bool) -> object:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(text)
    sections = {name: dict(parser[name]) for name in parser.sections()}
    return {name: own for name, own in sections.items() if _is_runner(name, is_pytest) or "pytest11" in str(own)}


def _of_package(text: str, is_pytest: bool) -> object:
    return {} if is_pytest else {key: value for key, value in json.loads(text).items() if key not in _PACKAGE_KEYS}


def _is_runner(section: str, is_pytest: bool) -> bool:
    if is_pytest:
        return "pytest" in section or "coverage" in section
    return section in _TASK_RUNNERS or _RUNNERS.search(section) is not None


def only_lists_files(before: str, after: str, stems: Collection[str]) -> bool:
    """Whether all that an edit does to a build file is to add the names of the repair's new files to its lists."""
    old, new = (re.findall(r"[\w./-]+|[^\s\\,'\"]", text) for text in (before, after))
    if not stems or not 0 < len(new) - len(old) <= 4 * len(stems):
        return False
    for tag, _, _, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        names = (word.rpartition("/")[2].partition(".")[0] for word in new[start:end])
        if tag != "equal" and not (tag == "insert" and all(name in stems for name in names)):
            return False
    return True
