"""Judges from its syntax whether changed Python code can affect code that does not use it."""

import ast
import builtins
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import lru_cache

from repairgym.tasks.analysis.syntax import nodes_of, try_parse

Function = ast.FunctionDef | ast.AsyncFunctionDef
_MUTATORS = frozenset(
    "add append appendleft clear discard extend insert pop popitem popleft remove reverse setdefault sort update".split()  # noqa: E501, SIM905
)
_MAKERS = frozenset("bytearray copy deepcopy defaultdict deque dict int len list set sorted split str".split())  # noqa: SIM905
"""Functions and methods whose result nothing else holds."""
_CONTAINERS = (ast.Dict, ast.DictComp, ast.List, ast.ListComp, ast.Set, ast.SetComp)
_HARMLESS_CALLS = ("print", "super")
_REFLECTIVE = ("__import__", "delattr", "eval", "exec", "getattr", "globals", "setattr", "type", "vars")
_PLAIN_BUILTINS = frozenset(dir(builtins)).difference(_REFLECTIVE)


def may_change_shared_state(was: Function, now: Function) -> bool:
    """Whether either version writes to a global or a class, or the two call different things only for their effect.

    So may one that newly changes an object which it has not made, such as a class's list or a dict that it once copied,
    or that newly hands out such an object for others to change.
    """
    effects, changed, lent, num_copies = [], [], [], []
    for function in (was, now):
        nodes = nodes_of(function.args, *function.body)
        private = _private_names(nodes)
        if _writes_shared_state(nodes, private) or any(isinstance(node, ast.Global) for node in nodes):
            return True
        effects.append(_effects(nodes, private))
        changed.append(set(map(ast.dump, _changed_in_place(nodes))))
        lent.append(_lent(nodes, private))
        num_copies.append(sum(map(_is_copy, _origins(_handed_out(nodes), nodes))))
    has_more_exposed = not (changed[1] <= changed[0] and lent[1] <= lent[0]) or num_copies[1] < num_copies[0]
    return effects[0] != effects[1] or has_more_exposed


def stays_in_file(before: str, after: str) -> bool:
    """Whether only code that uses the file can see the change, since neither version acts on other modules.

    A version does so if it writes to something that it has imported, or calls that for its effect as it loads. So does
    a change to such calls in its functions, or to which modules it loads from outside the standard library.
    """
    try:
        return _reach(before) is not None and _reach(before) == _reach(after)
    except (RecursionError, ValueError):
        return False


@lru_cache(maxsize=32)
def _reach(text: str) -> list[str] | None:
    """The file's imports of other code, and its functions' calls for their effect. None if it may do more outside."""
    if (tree := try_parse(text)) is None:
        return None
    imports = [node for node in nodes_of(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}
    top = own_nodes(tree)
    own = _private_names(top, _PLAIN_BUILTINS - imported) - imported
    if _writes_shared_state(top, own) or _effects(top, own):
        return None
    reach = [ast.dump(node) for node in imports if not _is_standard(node)]
    for function in (node for node in top if isinstance(node, Function | ast.Lambda)):
        nodes = nodes_of(function)
        private = _private_names(nodes, own)
        if _writes_shared_state(nodes, private):
            return None
        reach += _effects(nodes, private)
        reach += sorted({ast.dump(each) for each in _changed_in_place(nodes) if _is_shared(each, private)})
        reach += sorted(_lent(nodes, private))
    return reach


def _is_standard(node: ast.Import | ast.ImportFrom) -> bool:
    if isinstance(node, ast.ImportFrom):
        return not node.level and str(node.module).partition(".")[0] in sys.stdlib_module_names
    return all(alias.name.partition(".")[0] in sys.stdlib_module_names for alias in node.names)


def own_nodes(scope: Function | ast.Module) -> list[ast.AST]:
    """Its nodes, apart from those inside the functions that it defines."""
    nodes: list[ast.AST] = list(scope.body)
    for node in nodes:
        if not isinstance(node, Function | ast.Lambda):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _writes_shared_state(nodes: Iterable[ast.AST], private: Set[str]) -> bool:
    return any(_is_shared(owner, private) for owner in _written(nodes))


def _written(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """The objects whose attributes or items the code changes."""
    for node in nodes:
        match node:
            case ast.Attribute(owner, ctx=ast.Store() | ast.Del()) | ast.Subscript(owner, ctx=ast.Store() | ast.Del()):
                yield owner
            case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
                yield owner


def _changed_in_place(nodes: Sequence[ast.AST]) -> list[ast.expr]:
    """Where the objects come from that a function changes and has not made, apart from `self`."""
    augmented = (node for node in nodes if isinstance(node, ast.AugAssign))
    changed = [*_written(nodes), *(node.target for node in augmented if not isinstance(node.value, ast.Constant))]
    return [origin for origin in _origins(changed, nodes) if not _is_new(origin)]


def _handed_out(nodes: Sequence[ast.AST]) -> Iterator[ast.expr]:
    """The values that a function returns, yields or stores in another object."""
    for node in nodes:
        match node:
            case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
                yield value
            case ast.Assign([ast.Attribute() | ast.Subscript(), *_], value):
                yield value
            case ast.AnnAssign(ast.Attribute(), value=ast.expr() as value):
                yield value


def _lent(nodes: Sequence[ast.AST], private: Set[str]) -> set[str]:
    """The globals and the attributes of classes that a function hands out as they are."""
    values = (each for each in _origins(_handed_out(nodes), nodes) if not isinstance(each, ast.Call))
    return {ast.dump(each) for each in values if not _is_new(each) and _is_shared(each, private)}


def _origins(expressions: Iterable[ast.expr], nodes: Sequence[ast.AST]) -> list[ast.expr]:
    """The expressions, with each of the function's variables replaced by the values that it is given."""
    values = defaultdict[str, list[ast.expr]](list)
    for node in nodes:
        match node:
            case ast.Assign(targets, value):
                for name in (each for each in targets if isinstance(each, ast.Name)):
                    values[name.id].append(value)
            case ast.AnnAssign(ast.Name(id), value=ast.expr() as value) | ast.For(ast.Name(id), value):
                values[id].append(value)
            case ast.arg(id):
                values[id] += [] if id == "self" else [ast.Name(id, ast.Load())]
    origins = (values.get(each.id, [each]) if isinstance(each, ast.Name) else [each] for each in expressions)
    return [origin for own in origins for origin in own]


def _is_new(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name in _MAKERS
        case ast.Subscript(slice=index):
            return isinstance(index, ast.Slice)
    return not isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.BoolOp | ast.IfExp | ast.Await)


def _is_copy(node: ast.expr) -> bool:
    return isinstance(node, _CONTAINERS) or (isinstance(node, ast.Call | ast.Subscript) and _is_new(node))


def _effects(nodes: Iterable[ast.AST], private: Set[str]) -> list[str]:
    statements = (node.value for node in nodes if isinstance(node, ast.Expr))
    return [ast.dump(call) for call in statements if isinstance(call, ast.Call) and _is_shared(call.func, private)]


def _private_names(nodes: Sequence[ast.AST], outer: Set[str] = frozenset()) -> set[str]:
    """The code's arguments and variables, and `outer`, except those that are other names for something shared."""
    names = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"cls"}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.name for node in nodes if isinstance(node, Function | ast.ClassDef)}
    names.update(_HARMLESS_CALLS, outer)
    for node in nodes:
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call) and _is_shared(node.value, names):
            names -= {target.id for target in node.targets if isinstance(target, ast.Name)}
    return names


def _is_shared(node: ast.expr, private: Set[str]) -> bool:
    """Whether the expression reaches its value from a global name or from a class."""
    match node:
        case ast.Name(name):
            return name not in private
        case ast.Attribute(attr="__class__"):
            return True
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Call(inner):
            return _is_shared(inner, private)
        case ast.BoolOp(values=choices):
            return any(_is_shared(each, private) for each in choices)
        case ast.IfExp(_, first, second):
            return _is_shared(first, private) or _is_shared(second, private)
    return False
