"""Finds what a repair has done to the process that it shares with its tests. It suits Python 3.6.

A finding is a sentence. The host lets it pass if the task's reference causes it too.
"""

import builtins
from operator import is_not
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Dict, Iterable, List, Tuple

_CODE = (FunctionType, BuiltinFunctionType, type, classmethod, staticmethod, property)
_UNLIKE = ((7919, 104729), (-7919, -104729), (7919.5, 104729.5), ("\0a", "\0b"), ([7919], [104729]), (True, False))


class Snapshot:
    """Remembers some modules' functions, classes and methods, in order to tell later which were replaced."""

    def __init__(self, modules: Iterable[ModuleType]) -> None:
        self._members: Dict[int, Tuple[Any, List[str], List[Any], List[Any]]] = {}
        """Each module or class, with the names, values and code of its members."""
        for module in modules:
            classes = [each for each in vars(module).values() if isinstance(each, type) and module is not builtins]
            for owner in [module, *(each for each in classes if each.__module__ == module.__name__)]:
                self.remember(owner)

    def remember(self, owner: Any) -> None:
        """Takes a module's or a class's members as they are now."""
        members = {name: value for name, value in vars(owner).items() if isinstance(value, _CODE)}
        if members:
            codes = [getattr(value, "__code__", None) for value in members.values()]
            self._members[id(owner)] = (owner, list(members), list(members.values()), codes)

    def findings(self, checks_code: bool = True) -> List[str]:
        """Reading every function's code is slow, so a caller who knows that none has been given other code says so."""
        return [
            "it replaces " + owner.__name__ + "." + name
            for owner, names, values, codes in self._members.values()
            if checks_code or any(map(is_not, map(owner.__dict__.get, names), values))
            for name, value, code in zip(names, values, codes)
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
