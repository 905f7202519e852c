"""Tells which of a project's files hold tests that its runner can be given."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from repairgym.tasks.languages import is_test_path, main_language

MAX_COMMAND_MODULES = 500
"""A command gets their names in one variable, whose size Linux limits."""
_PYTEST_MODULE = re.compile(r"test_.*\.py|.*_test\.py|tests?\.py")
_HELPERS = re.compile(r"/(fixtures?|support|helpers?|resources|__mocks__)/")
_NOT_ITS_OWN = re.compile(r"(^|/)(node_modules|site-packages|\.[^/]+)/|^(build|dist|target)/")


def is_pytest_module(path: str) -> bool:
    return _PYTEST_MODULE.fullmatch(PurePosixPath(path).name) is not None and is_its_own(path)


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
