"""Imports libraries ahead of a run, and hides each until the run imports it. It suits Python 3.6.

So a run finds in `sys.modules` what a new process would. An import that the code forgets still fails, and a file of
the project's still wins over a library of the same name.
"""

import builtins
import importlib
import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Dict, List, Optional, Set

from _pytest import assertion

from .. import evidence


def file_of(module: object) -> str:
    """No code of the module's runs, as it would for an attribute of a lazy one."""
    return str(_namespace(module).get("__file__") or "")


def libraries_since(before: Set[str]) -> List[str]:
    """The modules that have been imported since those, and that are neither the project's nor temporary."""
    found = []
    for name, module in list(sys.modules.items()):
        spec = _namespace(module).get("__spec__")
        is_ordinary = isinstance(spec, ModuleSpec) and spec.name == name and not name.endswith("__main__")
        if name not in before and is_ordinary and not file_of(module).startswith((evidence.ROOT, *evidence.OUR_CODE)):
            found.append(name)
    return found


def _namespace(module: object) -> Dict[str, Any]:
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: Dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


class Preloader:
    """Notes which module imports which. At the end of its `with` block, all that was loaded in it is hidden."""

    def __init__(self) -> None:
        self._before, self._import = set(sys.modules), builtins.__import__
        self._needs: Dict[str, Set[str]] = {}
        self._is_noting = True

    def __enter__(self) -> "Preloader":
        builtins.__import__ = self._import_and_note
        return self

    def __exit__(self, *exception: object) -> None:
        builtins.__import__, self._is_noting = self._import, False
        modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name not in self._before}
        if modules:
            _Hidden(modules, self._needs).install()

    def load(self, name: str) -> None:
        with suppress(Exception):  # The run will meet the same error, or find the module by a path of its own.
            self._import_and_note(name)

    def _import_and_note(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not self._is_noting:  # A library has kept this function.
            return self._import(name, globals, locals, fromlist, level)
        importer = globals if isinstance(globals, dict) else {}
        whole = importlib.util.resolve_name("." * level + name, importer.get("__package__")) if level > 0 else name
        wanted = [whole, *(whole + "." + each for each in fromlist or ())]
        self._needs.setdefault(importer.get("__name__", ""), set()).update(wanted)
        parent = whole.rpartition(".")[0]
        if parent and parent not in sys.modules:  # So that what it loads is not put down to its child.
            self._import_and_note(parent)
        num_before, was_loaded = len(sys.modules), whole in sys.modules
        try:
            return self._import(name, globals, locals, fromlist, level)
        finally:
            if len(sys.modules) > num_before:  # These may have come by other means than a statement.
                new = list(sys.modules)[num_before:]
                for each in set(wanted[was_loaded:]).intersection(new):
                    self._needs.setdefault(each, set()).update(new)


class _Hidden:
    """The finder and loader that shows a hidden module, and all that its import would have loaded."""

    def __init__(self, modules: Dict[str, Any], needs: Dict[str, Set[str]]) -> None:
        self._modules, self._hidden, self._path = modules, set(modules), set(sys.path)
        self._needs = {
            name: {each for each in needs.get(name, ()) if each in modules or "." not in each} for name in modules
        }
        self._order = {name: number for number, name in enumerate(modules)}
        self._unbound = set()
        for name, module in modules.items():
            parent, _, child = name.rpartition(".")
            if parent:
                self._needs[name].add(parent)
                namespace = _namespace(modules.get(parent, sys.modules.get(parent)))
                if namespace.get(child, self) is module:
                    del namespace[child]
                    self._unbound.add(name)

    def install(self) -> None:
        """It stays ahead of pytest's own finder, which would load the plugins again."""
        install_pytests = assertion.install_importhook

        def install_both(config: Any) -> Any:
            hook = install_pytests(config)
            with suppress(ValueError):
                sys.meta_path.remove(self)
                sys.meta_path.insert(0, self)
            return hook

        assertion.install_importhook = install_both
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> Optional[ModuleSpec]:
        # Whoever only looks for a module gets its real spec, from the other finders.
        if name not in self._hidden or sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":
            return None
        group = self._group_of(name)
        return None if group is None else ModuleSpec(name, self, loader_state=group)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        """An import gives whatever is in `sys.modules` afterwards."""
        group = sorted(placeholder.__spec__.loader_state, key=self._order.__getitem__)
        self._hidden.difference_update(group)
        sys.modules.update((name, self._modules[name]) for name in group)
        for name in self._unbound.intersection(group):
            parent, _, child = name.rpartition(".")
            _namespace(sys.modules.get(parent))[child] = self._modules[name]
        if "numpy.random" in group:  # Unlike Python's own generator, it is not seeded again in a fork.
            self._modules["numpy.random"].seed()

    def _group_of(self, name: str) -> Optional[Set[str]]:
        """The hidden modules that this one needs. None if this run has others under the names that it imports."""
        folders = [each for each in sys.path if each not in self._path or (str(each) + "/").startswith(evidence.ROOT)]
        seen, pending = {name}, [name]
        while pending:
            each = pending.pop()
            if each in sys.modules:
                if self._is_replaced(each):
                    return None
            elif "." not in each and _is_in(each, folders):
                return None
            elif each in self._hidden:
                pending.extend(self._needs[each] - seen)
                seen.update(self._needs[each])
        return seen & self._hidden

    def _is_replaced(self, name: str) -> bool:
        module = sys.modules[name]
        if name in self._modules:
            return module is not self._modules[name]
        return module is None or file_of(module).startswith(evidence.ROOT)


def _is_in(name: str, folders: List[str]) -> bool:
    """A folder without `__init__.py` does not count, since any module of its name wins over it."""
    spec = PathFinder.find_spec(name, folders)
    return spec is not None and spec.has_location
