"""Compares two versions of a Python file by their syntax, so that comments and layout do not count."""

import ast
import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache

from repairgym.tasks.analysis.side_effects import Function, may_change_shared_state, own_nodes
from repairgym.tasks.analysis.syntax import source_lines, try_parse

_DEFINITION = re.compile(r"(?<=\n\n)(?=def |async def |class |@)")
_ENCODING = re.compile(r"(?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")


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
        pairs = _changed_pairs(old.body, new.body, source_lines(before), source_lines(after))
        if pairs is None or any(may_change_shared_state(*pair) for pair in pairs):
            return None
    except (RecursionError, ValueError):
        return None
    return [_lines(function) for function, _ in pairs]


_parse_kept = lru_cache(maxsize=16)(try_parse)


def _changed_pairs(
    old: Sequence[ast.stmt], new: Sequence[ast.stmt], old_lines: list[str], new_lines: list[str]
) -> list[tuple[Function, Function]] | None:
    """Both versions of each changed function, or None if the statements differ in any other way."""
    if len(old) != len(new):
        return None
    pairs: list[tuple[Function, Function]] = []
    for was, now in zip(old, new, strict=True):
        if _source(was, old_lines) == _source(now, new_lines):
            continue
        if isinstance(was, ast.ClassDef) and isinstance(now, ast.ClassDef) and _header(was) == _header(now):
            methods = _changed_pairs(was.body, now.body, old_lines, new_lines)
            if methods is None:
                return None
            pairs += methods
        elif ast.dump(was) != ast.dump(now):
            if not (isinstance(was, Function) and isinstance(now, Function) and _outside(was) == _outside(now)):
                return None
            pairs.append((was, now))
    return pairs


def _lines(node: ast.stmt) -> range:
    decorators = node.decorator_list if isinstance(node, Function | ast.ClassDef) else []
    return range(min([node.lineno, *(each.lineno for each in decorators)]), (node.end_lineno or node.lineno) + 1)


def _source(node: ast.stmt, lines: list[str]) -> object:
    own = _lines(node)
    return node.col_offset, node.end_col_offset, lines[own.start - 1 : own.stop - 1]


def _header(node: Function | ast.ClassDef) -> str:
    return ast.dump(type(node)(**{**dict(ast.iter_fields(node)), "body": []}))


def _outside(function: Function) -> object:
    """What can be seen of a function without running it. To call a generator runs none of its body."""
    num_yields = sum(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(function))
    return _header(function), ast.get_docstring(function, clean=False), num_yields > 0
