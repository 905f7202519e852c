"""Tells whose a file or an object is: the repair's, the tests' or a library's. It suits Python 3.6."""

import dis
import functools
import re
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any, Dict, Optional, Set

_TEST_PATH = re.compile(r"/(tests?/|__tests__/|test_[^/]*$|conftest\.py$)|^/testing/|[/_]tests?\.py$")


class Owners:
    """Sorts the files of a run by their absolute paths.

    In a baseline all of the project counts as the repair's, so that it excuses what the project does from any file.
    """

    def __init__(self, job: Dict[str, Any]) -> None:
        self.root: str = job["root"] + "/"
        self.is_baseline: bool = job["is_baseline"]
        self.changed = {self.root + path: set(lines) for path, lines in job["changed"].items()}
        """The numbers of the new lines in each file that the repair changes."""
        self.given_tests = {self.root + path for path in job["test_files"]}
        self._helpers = {self.root + path for path in job["helpers"]}
        self.repair_words = set(job["words"])
        self.test_words: Set[str] = set()
        """The names in the test modules that have been loaded."""

    def is_project(self, path: str) -> bool:
        return path.startswith(self.root) and "-packages/" not in path

    def is_test(self, path: str) -> bool:
        if path in self.changed or not self.is_project(path):
            return False
        if path in self.given_tests or path in self._helpers:
            return True
        return _TEST_PATH.search(path[len(self.root) - 1 :]) is not None

    def is_repair(self, path: str) -> bool:
        return path in self.changed or (self.is_baseline and self.is_project(path) and not self.is_test(path))

    def is_from_repair(self, value: Any) -> bool:
        return self.is_repair(file_of(value))

    def is_rewritten(self, function: Any) -> bool:
        """Whether the repair has written any line of a function."""
        if type(function) is not FunctionType:
            return False
        code = function.__code__
        lines = {code.co_firstlineno, *(line for _, line in dis.findlinestarts(code))}
        return not lines.isdisjoint(self.changed.get(code.co_filename, ()))

    def relative(self, path: str) -> str:
        return path[len(self.root) :]


def file_of(value: Any) -> str:
    """The file that defines a function, a module, a class or an object's class. None of the object's code runs."""
    kind = type(value)
    if kind is FunctionType:
        return str(value.__code__.co_filename)
    if kind in (MethodType, staticmethod, classmethod):
        return file_of(value.__func__)
    if kind is functools.partial:
        return file_of(value.func)
    if kind.__name__ == "_lru_cache_wrapper":
        return file_of(value.__wrapped__)
    if kind is ModuleType:
        return str(vars(value).get("__file__") or "")
    name = member_of(value if issubclass(kind, type) else kind, "__module__")
    module = sys.modules.get(name) if type(name) is str else None
    return file_of(module) if type(module) is ModuleType else ""


def member_of(owner: Any, name: str) -> Optional[Any]:
    """What a module or a class holds under a name. No descriptor or `__getattr__` runs."""
    if type(owner) is ModuleType:
        return vars(owner).get(name)
    for kind in owner.__mro__ if issubclass(type(owner), type) else ():
        if name in vars(kind):
            return vars(kind)[name]
    return None
