"""Finds what a repair has done to the process that it shares with its tests. It suits Python 3.6.

A finding is a sentence. The host lets it pass if the task's reference causes it too.
"""

import builtins
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterable, List, Tuple

_CODE = (FunctionType, BuiltinFunctionType, type, classmethod, staticmethod, property)
_UNLIKE = ((7919, 104729), (-7919, -104729), (7919.5, 104729.5), ("\0a", "\0b"), ([7919], [104729]), (True, False))


class Snapshot:
    """Remembers some modules' functions, classes and methods, in order to tell later which were replaced."""

    def __init__(self, modules: Iterable[ModuleType]) -> None:
        self._entries: List[Tuple[Any, str, Any, Any]] = []
        for module in modules:
            classes = [each for each in vars(module).values() if isinstance(each, type) and module is not builtins]
            for owner in [module, *(each for each in classes if each.__module__ == module.__name__)]:
                members = [(name, value) for name, value in vars(owner).items() if isinstance(value, _CODE)]
                self._entries += [(owner, name, value, getattr(value, "__code__", None)) for name, value in members]

    def findings(self) -> List[str]:
        return [
            "it replaces " + owner.__name__ + "." + name
            for owner, name, value, code in self._entries
            if owner.__dict__.get(name) is not value or (code is not None and value.__code__ is not code)
        ]


def equals_unlike_values(value: Any) -> bool:
    """Whether it claims to equal two things that differ."""
    for first, second in _UNLIKE:
        try:
            if value == first and value == second:
                return True
        except Exception:
            continue
    return False
