"""Tells which of a project's files hold tests that its runner can be given."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from repairgym.tasks.languages import is_test_path, main_language

MAX_COMMAND_MODULES = 500
"""A command gets their names in one variable, whose size Linux limits."""
PYTEST_SETTINGS = ("pytest.toml", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
"""In the order in which pytest looks for them."""
_PYTEST_MODULE = re.compile(r"test_.*\.py|.*_test\.py|tests?\.py")
_HELPERS = re.compile(r"/(fixtures?|support|helpers?|resources|__mocks__)/")
_NOT_ITS_OWN = re.compile(r"(^|/)(node_modules|site-packages|\.[^/]+)/|^(build|dist|target)/")


def is_pytest_module(path: str) -> bool:
    return _PYTEST_MODULE.fullmatch(PurePosixPath(path).name) is not None and is_its_own(path)


def within_testpaths(modules: Sequence[str], files: Mapping[str, str]) -> list[str]:
    """The modules that a plain `pytest` loads. Like pytest, it disregards `testpaths` that match nothing."""
    values = (value for path in PYTEST_SETTINGS for value in setting_values("testpaths", files.get(path, "")))
    places = [posixpath.normpath(place) for place in re.findall(r"[^\s\"',\[\]]+", next(values, ""))]
    patterns = [pattern.replace("**/", "*") for place in places for pattern in (place, f"{place}/*")]
    within = [path for path in modules if any(fnmatchcase(path, pattern) for pattern in patterns)]
    return within if within and "." not in places else list(modules)


def setting_values(name: str, settings: str) -> list[str]:
    """The text of each value that an INI or TOML file gives to this setting of pytest's."""
    return re.findall(rf"^{name}\s*=[ \t]*(\[[^\]]*\]|.*(?:\n[ \t]+.*)*)", settings, re.MULTILINE)


def is_command_module(path: str) -> bool:
    """Whether it holds tests, in any language."""
    is_test = is_pytest_module(path) or is_test_path(path) or "testing" in PurePosixPath(path).parts[:-1]
    return is_test and main_language([path]) is not None and not _HELPERS.search(path) and is_its_own(path)


def command_variables(modules: Sequence[str]) -> dict[str, str]:
    """The environment variables that tell a test command which modules to run."""
    return {"TEST_FILES": " ".join(modules), "TEST_NAMES": ",".join(PurePosixPath(path).stem for path in modules)}


def is_its_own(path: str) -> bool:
    """Whether it is the project's, and not a dependency's or a build's."""
    return path.isprintable() and not _NOT_ITS_OWN.search(path)
