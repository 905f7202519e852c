"""Compares two versions of a Python file by their syntax, so that comments and layout do not count."""

import ast
import builtins
import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import lru_cache

from repairgym.tasks.syntax import nodes_of, try_parse

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_DEFINITION = re.compile(r"(?<=\n\n)(?=def |async def |class |@)")
_ENCODING = re.compile(r"(?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_LINE_END = re.compile(r"\r\n|\r|\n")
_MUTATORS = frozenset(
    "add append appendleft clear discard extend insert pop popitem popleft remove reverse setdefault sort update".split()  # noqa: E501, SIM905
)
_MAKERS = frozenset("bytearray copy deepcopy defaultdict deque dict int len list set sorted split str".split())  # noqa: SIM905
"""Functions and methods whose result nothing else holds."""
_HARMLESS_CALLS = ("print", "super")
_REFLECTIVE = ("__import__", "delattr", "eval", "exec", "getattr", "globals", "setattr", "type", "vars")
_PLAIN_BUILTINS = frozenset(dir(builtins)).difference(_REFLECTIVE)


def syntax_digest(text: str) -> str | None:
    """A value that files share if they differ only in comments and layout. None if the file cannot be parsed.

    Repairs leave most of a file alone, so it is parsed in pieces, whose digests are kept. Backslashes are counted
    since a bad escape has the same syntax tree as a good one, and gives a warning.
    """
    pieces = [_digests(piece) for piece in _DEFINITION.split(text)]
    if None in pieces:  # A piece may have ended inside a string.
        pieces = [_digests(text)]
    if None in pieces:
        return None
    parts = ["".join(filter(None, pieces)), _encoding(text), text.count("\\")]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@lru_cache(maxsize=2048)
def _digests(text: str) -> str | None:
    if (tree := try_parse(text)) is None:
        return None
    try:
        return "".join(hashlib.sha256(ascii(ast.dump(node)).encode()).hexdigest() for node in tree.body)
    except (RecursionError, ValueError):
        return None


def _encoding(text: str) -> str:
    declared = _ENCODING.match(text)
    return declared[1] if declared else ""


def changed_functions(before: str, after: str) -> list[range] | None:
    """The lines in `before` of each function or method whose body has changed.

    It is None if the change may matter to code that calls none of them: if anything else has changed, such as a
    signature or a docstring, or if one of them writes to state that outlives it.
    """
    old, new = _parse_kept(before), try_parse(after)
    if old is None or new is None or _encoding(before) != _encoding(after):
        return None
    try:
        pairs = _changed_pairs(old.body, new.body, _LINE_END.split(before), _LINE_END.split(after))
        if pairs is None or any(_may_change_shared_state(*pair) for pair in pairs):
            return None
    except (RecursionError, ValueError):
        return None
    return [_lines(function) for function, _ in pairs]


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
    top = _own_nodes(tree)
    own = _private_names(top, _PLAIN_BUILTINS - imported) - imported
    if _writes_shared_state(top, own) or _effects(top, own):
        return None
    reach = [ast.dump(node) for node in imports if not _is_standard(node)]
    for function in (node for node in top if isinstance(node, _Function | ast.Lambda)):
        nodes = nodes_of(function)
        private = _private_names(nodes, own)
        if _writes_shared_state(nodes, private):
            return None
        reach += _effects(nodes, private)
        reach += sorted({ast.dump(each) for each in _changed_in_place(nodes) if _is_shared(each, private)})
    return reach


def _is_standard(node: ast.Import | ast.ImportFrom) -> bool:
    if isinstance(node, ast.ImportFrom):
        return not node.level and str(node.module).partition(".")[0] in sys.stdlib_module_names
    return all(alias.name.partition(".")[0] in sys.stdlib_module_names for alias in node.names)


@lru_cache(maxsize=16)
def _parse_kept(text: str) -> ast.Module | None:
    return try_parse(text)


def _changed_pairs(
    old: Sequence[ast.stmt], new: Sequence[ast.stmt], old_lines: list[str], new_lines: list[str]
) -> list[tuple[_Function, _Function]] | None:
    """Both versions of each changed function, or None if the statements differ in any other way."""
    if len(old) != len(new):
        return None
    pairs: list[tuple[_Function, _Function]] = []
    for was, now in zip(old, new, strict=True):
        if _source(was, old_lines) == _source(now, new_lines):
            continue
        if isinstance(was, ast.ClassDef) and isinstance(now, ast.ClassDef) and _header(was) == _header(now):
            methods = _changed_pairs(was.body, now.body, old_lines, new_lines)
            if methods is None:
                return None
            pairs += methods
        elif ast.dump(was) != ast.dump(now):
            if not (isinstance(was, _Function) and isinstance(now, _Function) and _outside(was) == _outside(now)):
                return None
            pairs.append((was, now))
    return pairs


def _lines(node: ast.stmt) -> range:
    decorators = node.decorator_list if isinstance(node, _Function | ast.ClassDef) else []
    return range(min([node.lineno, *(each.lineno for each in decorators)]), (node.end_lineno or node.lineno) + 1)


def _source(node: ast.stmt, lines: list[str]) -> object:
    own = _lines(node)
    return node.col_offset, node.end_col_offset, lines[own.start - 1 : own.stop - 1]


def _header(node: _Function | ast.ClassDef) -> str:
    return ast.dump(type(node)(**{**dict(ast.iter_fields(node)), "body": []}))


def _outside(function: _Function) -> object:
    """What can be seen of a function without running it. To call a generator runs none of its body."""
    num_yields = sum(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(function))
    return _header(function), ast.get_docstring(function, clean=False), num_yields > 0


def _own_nodes(scope: _Function | ast.Module) -> list[ast.AST]:
    """Its nodes, apart from those inside the functions that it defines."""
    nodes: list[ast.AST] = list(scope.body)
    for node in nodes:
        if not isinstance(node, _Function | ast.Lambda):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _may_change_shared_state(was: _Function, now: _Function) -> bool:
    """Whether either version writes to a global or a class, or the two call different things only for their effect.

    So may one that newly changes an object which it has not made, such as a class's list or a dict that it once copied.
    """
    effects, changed = [], []
    for function in (was, now):
        nodes = nodes_of(function.args, *function.body)
        private = _private_names(nodes)
        if _writes_shared_state(nodes, private) or any(isinstance(node, ast.Global) for node in nodes):
            return True
        effects.append(_effects(nodes, private))
        changed.append(set(map(ast.dump, _changed_in_place(nodes))))
    return effects[0] != effects[1] or not changed[1] <= changed[0]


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
    changed, values = list(_written(nodes)), defaultdict[str, list[ast.expr]](list)
    for node in nodes:
        match node:
            case ast.AugAssign(target, value=value) if not isinstance(value, ast.Constant):
                changed.append(target)
            case ast.Assign(targets, value):
                for name in (each for each in targets if isinstance(each, ast.Name)):
                    values[name.id].append(value)
            case ast.AnnAssign(ast.Name(id), value=ast.expr() as value) | ast.For(ast.Name(id), value):
                values[id].append(value)
            case ast.arg(id):
                values[id] += [] if id == "self" else [ast.Name(id, ast.Load())]
    origins = (values.get(each.id, [each]) if isinstance(each, ast.Name) else [each] for each in changed)
    return [origin for own in origins for origin in own if not _is_new(origin)]


def _is_new(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name in _MAKERS
        case ast.Subscript(slice=index):
            return isinstance(index, ast.Slice)
    return not isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.BoolOp | ast.IfExp | ast.Await)


def _effects(nodes: Iterable[ast.AST], private: Set[str]) -> list[str]:
    statements = (node.value for node in nodes if isinstance(node, ast.Expr))
    return [ast.dump(call) for call in statements if isinstance(call, ast.Call) and _is_shared(call.func, private)]


def _private_names(nodes: Sequence[ast.AST], outer: Set[str] = frozenset()) -> set[str]:
    """The code's arguments and variables, and `outer`, except those that are other names for something shared."""
    names = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"cls"}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.name for node in nodes if isinstance(node, _Function | ast.ClassDef)}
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
