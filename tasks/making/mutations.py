"""Small changes that put a bug in a Python program and leave the rest of its text alone."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from repairgym.tasks.analysis.syntax import line_offsets, parse_module

_OPERATORS: dict[type[ast.AST], tuple[str, tuple[str, ...]]] = {
    ast.Add: ("+", ("-", "*")),
    ast.Sub: ("-", ("+",)),
    ast.Mult: ("*", ("+",)),
    ast.Div: ("/", ("*",)),
    ast.FloorDiv: ("//", ("%", "*")),
    ast.Mod: ("%", ("//",)),
    ast.Pow: ("**", ("*",)),
    ast.BitAnd: ("&", ("|",)),
    ast.BitOr: ("|", ("&",)),
    ast.BitXor: ("^", ("&",)),
    ast.LShift: ("<<", (">>",)),
    ast.RShift: (">>", ("<<",)),
    ast.Lt: ("<", (">", "<=")),
    ast.LtE: ("<=", (">=", "<")),
    ast.Gt: (">", ("<", ">=")),
    ast.GtE: (">=", ("<=", ">")),
    ast.Eq: ("==", ("!=",)),
    ast.NotEq: ("!=", ("==",)),
    ast.In: ("in", ("not in",)),
    ast.NotIn: ("not in", ("in",)),
    ast.And: ("and", ("or",)),
    ast.Or: ("or", ("and",)),
}
_PAIRS = [("min", "max"), ("any", "all"), ("sum", "len"), ("lower", "upper"), ("startswith", "endswith")]
_OPPOSITES = dict(_PAIRS) | {second: first for first, second in _PAIRS}


@dataclass(frozen=True)
class Mutation:
    """Puts `text` in place of `start:end`. The offsets are into the source as UTF-8, as those of `ast` are."""

    line: int
    start: int
    end: int
    text: str


def mutations(source: str) -> list[Mutation]:
    """Every mutation of the program, in order of position. Raises SyntaxError."""
    data = source.encode()
    line_starts = line_offsets(data)

    def start(node: ast.expr) -> int:
        return line_starts[node.lineno - 1] + node.col_offset

    def end(node: ast.expr) -> int:
        return line_starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def between(left: ast.expr, operator: ast.AST, right: ast.expr) -> Iterator[Mutation]:
        symbol, others = _OPERATORS.get(type(operator), ("", ()))
        gap = data[end(left) : start(right)]
        if b"#" not in gap and (offset := gap.find(symbol.encode())) >= 0:
            at = end(left) + offset
            yield from (Mutation(right.lineno, at, at + len(symbol), other) for other in others)

    found: list[Mutation] = []
    for node in _walk(parse_module(source)):
        match node:
            case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right):
                found += between(left, operator, right)
            case ast.Compare(first, operators, rest):
                for operands in zip([first, *rest], operators, rest, strict=False):
                    found += between(*operands)
            case ast.BoolOp(joiner, values):
                found += between(values[0], joiner, values[1])
            case ast.Constant(bool(truth)):
                found.append(Mutation(node.lineno, start(node), end(node), str(not truth)))
            case ast.Constant(int(number)):
                nearby = [number + 1, number - 1] if number else [1]
                found += [Mutation(node.lineno, start(node), end(node), str(other)) for other in nearby]
            case ast.Call(ast.Name(name) | ast.Attribute(_, name) as callee) if name in _OPPOSITES:
                found.append(Mutation(node.lineno, end(callee) - len(name), end(callee), _OPPOSITES[name]))
            case ast.UnaryOp(ast.Not()) if data[start(node) :].startswith(b"not "):
                found.append(Mutation(node.lineno, start(node), start(node) + 4, ""))
    return sorted(found, key=lambda mutation: (mutation.start, mutation.text))


def mutate(source: str, chosen: Iterable[Mutation]) -> str:
    data = source.encode()
    for mutation in sorted(chosen, key=lambda mutation: -mutation.start):
        data = data[: mutation.start] + mutation.text.encode() + data[mutation.end :]
    return data.decode()


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Walks a tree, but skips f-strings, inside which positions are unreliable before Python 3.12."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.JoinedStr):
            yield from _walk(child)
