"""Works out, from a Python task alone, which names its tests take from the repair and whether they can run apart."""

import ast
import builtins
import collections
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from repairgym.tasks import nodes_of, statements_of, try_parse

_PURE_MODULES = frozenset(
    """__future__ array bisect cmath collections copy datetime decimal fractions functools hashlib heapq itertools json
    math operator random re statistics string typing""".split()  # noqa: SIM905
)
"""A test that uses only these cannot tell which process the repair is in."""
_INTROSPECTION = {"eval", "exec", "globals", "locals", "vars", "dir", "id", "hasattr", "getattr", "__import__"}
_DATA_TYPES = (int, float, complex, str, bytes, list, tuple, dict, set, collections.Counter, collections.deque)
_DATA_METHODS = frozenset(name for kind in _DATA_TYPES for name in dir(kind) if not name.startswith("_"))
_EMPTY = ast.Module([], [])
_DEFINITION = re.compile(r"^(?:async[ \t]++)?(?:def|class)[ \t]++(\w++)|^(\w++)[ \t]*+=", re.MULTILINE)


@dataclass(frozen=True)
class Names:
    """The names that a task's tests use, grouped by where their values must come from."""

    defined: tuple[str, ...]
    """Those that the tests use and the task's own code defines. They always come from the repair."""
    unbound: tuple[str, ...]
    """Those that nothing is seen to define. They come from the repair unless the prelude has them."""
    kept: tuple[str, ...]
    """All others that the tests use, which a repair cannot redefine for them."""
    modules: tuple[str, ...]
    """The standard modules that the tests may use."""
    prelude: str | None
    """What the tests need of the prelude and of the code's imports, or None if they must share the repair's process."""


@lru_cache(maxsize=4096)
def names_of(tests: tuple[str, ...], prelude: str, codes: tuple[str, ...], own_modules: frozenset[str]) -> Names:
    """Groups the tests' names. `codes` are the entry file as the task gives it and as its reference, if any, does."""
    test_trees, prelude_tree = [try_parse(source) for source in tests], try_parse(prelude)
    helpers = [node for node in (prelude_tree or _EMPTY).body if not isinstance(node, ast.Import | ast.ImportFrom)]
    test_nodes = nodes_of(*filter(None, test_trees))
    nodes = [*test_nodes, *nodes_of(*helpers)]
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    code_statements = [node for code in codes for node in statements_of(code)]
    imports = list(_imports([*(prelude_tree or _EMPTY).body, *code_statements]))
    defined = {"".join(pair) for code in codes for pair in _DEFINITION.findall(code)}
    defined |= {name for name, module, _ in imports if module in own_modules}
    imported = {name: (module, line) for name, module, line in imports if name not in defined}
    unbound = used - defined - set(imported) - set(_bound(nodes)) - set(dir(builtins))
    modules = {module for name, (module, _) in imported.items() if name in used}
    modules |= {module for _, module, _ in _imports(nodes)} | (unbound & _PURE_MODULES)

    lines = [f"import {name}" for name in unbound & _PURE_MODULES]
    lines += [line for name, module, line in imports if name == "*" and module in _PURE_MODULES and unbound]
    lines += [line for name, (_, line) in imported.items() if name in used]
    is_separable = (
        None not in (*test_trees, prelude_tree)
        and modules <= _PURE_MODULES - own_modules
        and all(isinstance(helper, ast.FunctionDef) for helper in helpers)
        and not used & (_INTROSPECTION | {n.name for n in code_statements if isinstance(n, ast.ClassDef)})
        and not any(map(_needs_identity, nodes))
        and not _shares_variables(test_trees, test_nodes, [*code_statements, *helpers])
        and not ("random" in modules and any(module == "random" for _, module, _ in _imports(code_statements)))
        and (len(codes) > 1 or not any(_uses_an_object(node, modules | set(imported)) for node in nodes))
    )
    return Names(
        tuple(sorted(used & defined)),
        tuple(sorted(unbound)),
        tuple(sorted(used - defined)),
        tuple(sorted(modules)),
        "\n".join([*dict.fromkeys(lines), *map(ast.unparse, helpers)]) if is_separable else None,
    )


def _imports(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str, str]]:
    """Each name that is imported, the top-level module that it comes from, and a statement that imports it alone."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                module = alias.name.partition(".")[0]
                yield alias.asname or module, module, ast.unparse(ast.Import([alias]))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                line = ast.unparse(ast.ImportFrom(node.module, [alias], node.level))
                yield alias.asname or alias.name, (node.module or "").partition(".")[0], line


def _bound(nodes: list[ast.AST]) -> Iterator[str]:
    yield from (name for name, _, _ in _imports(nodes))
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            yield node.name


def _needs_identity(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        sides = (node.left, node.comparators[0])
        return not any(isinstance(side, ast.Constant) or _is_one_of(side, dir(builtins)) for side in sides)
    return isinstance(node, ast.Global | ast.ClassDef)


def _shares_variables(tests: list[ast.Module | None], test_nodes: list[ast.AST], code: list[ast.stmt]) -> bool:
    """Whether the tests set a global that the code reads, or read one that it may change."""
    nodes = nodes_of(*code)
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assignments = [each for each in code if isinstance(each, ast.Assign | ast.AnnAssign)]
    variables = {name for each in assignments if not isinstance(each.value, ast.Lambda) for name in _bound_here(each)}
    variables |= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    in_tests = {node.id for node in test_nodes if isinstance(node, ast.Name)}
    set_by_tests = {name for tree in tests for each in (tree or _EMPTY).body for name in _bound_here(each)}
    functions = {each.name for each in code if isinstance(each, ast.FunctionDef)}
    return bool(variables & in_tests or set_by_tests & (read - set(_bound(nodes)) | read & functions))


def _bound_here(statement: ast.stmt) -> Iterator[str]:
    return _bound([statement] if isinstance(statement, ast.FunctionDef) else nodes_of(statement))


def _uses_an_object(node: ast.AST, modules: set[str]) -> bool:
    """Whether it uses an attribute that plain data lacks. With no reference, that implies an object of the repair's."""
    return isinstance(node, ast.Attribute) and node.attr not in _DATA_METHODS and not _is_one_of(node.value, modules)


def _is_one_of(node: ast.expr, names: Container[str]) -> bool:
    return isinstance(node, ast.Name) and node.id in names
