"""Finds a repair's code where a test module expects a builtin, a library's or a helper's. It suits Python 3.6.

Only names that the module uses count. So a repair may add to a library, or patch a part that the tests leave alone.
"""

import ast
import builtins
import sys
from types import ModuleType
from typing import Any, Dict, Iterator, List, Set, Tuple

from . import ownership

_HOOKS = ("pytest_", "setup_function", "setup_module", "setUpModule", "teardown_function", "teardown_module")
_MEANT_FOR_REPLACING = ("hook", "showwarning", "formatwarning")
_MAX_DOTS = 3


class Uses:
    """The names that a test module's source takes from elsewhere."""

    def __init__(self) -> None:
        self.imports: Dict[str, Tuple[str, str]] = {}
        """For each name that an import binds, the module and the name in it."""
        self.defined: Set[str] = set()
        self.variables: Set[str] = set()
        """The names that it binds to a computed value, such as a decorator's result, which may be the project's."""
        self.chains: Set[Tuple[str, ...]] = set()
        """Each name that is read, with the attributes that follow it."""

    def read(self, tree: Any) -> None:
        for node in ast.walk(tree):
            kind = type(node)
            if kind is ast.Name or kind is ast.Attribute:
                self._add_chain(node)
            elif isinstance(node, ast.arg):
                self.variables.add(node.arg)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.imports[alias.asname or module] = (module, "")
            elif isinstance(node, ast.ImportFrom):
                module = "." * (node.level or 0) + (node.module or "")
                self.imports.update((each.asname or each.name, (module, each.name)) for each in node.names)
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                self.defined.add(node.name)
                if node.decorator_list:
                    self.variables.add(node.name)

    def means_builtin(self, name: str) -> bool:
        return name in vars(builtins) and name not in self.defined

    def _add_chain(self, node: Any) -> None:
        names: List[str] = []
        while type(node) is ast.Attribute:
            names.append(node.attr)
            node = node.value
        if type(node) is ast.Name:
            self.chains.add((node.id, *names[::-1][:_MAX_DOTS]))
            if type(node.ctx) is ast.Store:
                self.variables.add(node.id)


class Libraries:
    """The modules that are loaded now, and what each holds."""

    def __init__(self) -> None:
        self.modules = {name: each for name, each in list(sys.modules.items()) if type(each) is ModuleType}
        self.members = {id(each): dict(vars(each)) for each in self.modules.values()}


class Watch:
    """Knows the test modules that were loaded, and the libraries as they were before the repair was."""

    def __init__(self, owners: ownership.Owners, libraries: Libraries) -> None:
        self._owners, self._libraries, self._before = owners, libraries.modules, libraries.members
        self.uses: Dict[str, Uses] = {}
        """What each test module uses, by its path."""

    def findings(self) -> Iterator[Tuple[str, bool]]:
        """Yields each finding, and whether the tests themselves may be its cause."""
        for name, module in list(sys.modules.items()):
            is_new = self._libraries.get(name) is not module and type(module) is ModuleType
            uses = self.uses.get(ownership.file_of(module)) if is_new else None
            if uses is not None:
                yield from self._in_module(vars(module), uses)

    def _in_module(self, namespace: Dict[str, Any], uses: Uses) -> Iterator[Tuple[str, bool]]:
        for name, value in list(namespace.items()):
            if name.startswith(_HOOKS) and self._owners.is_from_repair(value):
                yield "it gives the tests its own " + name, False
        for name, *attributes in uses.chains:
            if name not in namespace:
                continue
            value = namespace[name]
            if name in uses.variables:
                pass
            elif name in uses.imports:
                module_name, member = uses.imports[name]
                source = _imported(module_name, namespace)
                if member:
                    yield from self._in_member(source, member, value)
                elif source is not value and self._is_foreign(source) and self._owners.is_from_repair(value):
                    yield "it gives the tests its own " + name, False
            elif uses.means_builtin(name) and self._owners.is_from_repair(value):
                yield "it gives the tests its own " + name, False
            for attribute in attributes:
                owner, value = value, ownership.member_of(value, attribute)
                yield from self._in_member(owner, attribute, value)

    def _in_member(self, owner: Any, name: str, value: Any) -> Iterator[Tuple[str, bool]]:
        is_code = callable(value) or type(value) in (staticmethod, classmethod)
        if not is_code or name.endswith(_MEANT_FOR_REPLACING) or not self._is_foreign(owner):
            return
        helper = self.uses.get(ownership.file_of(owner))
        is_helpers_own = helper is not None and name in helper.defined - helper.variables and name in vars(owner)
        if self._owners.is_project(ownership.file_of(owner)) and not is_helpers_own:
            return  # A helper may pass on what it has imported, or inherited, from the project.
        finding, before = "it replaces " + owner.__name__ + "." + name, self._before.get(id(owner))
        if before is not None and name not in before:
            return  # It fills in for a newer version of the library.
        if self._owners.is_from_repair(value):
            yield finding, False
        elif before is not None and before[name] is not value:
            yield finding, name not in self._owners.repair_words

    def _is_foreign(self, owner: Any) -> bool:
        """Whether it is a module or a class of a library or of the tests."""
        if type(owner) is not ModuleType and not issubclass(type(owner), type):
            return False
        path = ownership.file_of(owner)
        if not path:  # It is built in, unless the project has made it.
            return id(owner) in self._before or owner.__name__ in sys.builtin_module_names
        return self._owners.is_test(path) or not self._owners.is_project(path)


def _imported(name: str, namespace: Dict[str, Any]) -> Any:
    """The loaded module that an import statement in this namespace names."""
    rest = name.lstrip(".")
    if rest != name:
        package = str(namespace.get("__package__") or "").rsplit(".", len(name) - len(rest) - 1)[0]
        name = (package + "." + rest).strip(".")
    return sys.modules.get(name)
