"""Parses Python, from any thread."""

import ast
import re
import threading

_LINE_END = r"\r\n|\r|\n"
_LOCK = threading.RLock()
"""Python 3.11 may raise SystemError when two threads build syntax trees at once."""


def parse_module(source: str | bytes) -> ast.Module:
    with _LOCK:
        return ast.parse(source)


def try_parse(source: str) -> ast.Module | None:
    """Returns None for source that this Python cannot parse. The sandbox's may be newer, and still run it."""
    try:
        return parse_module(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def statements_of(source: str) -> list[ast.stmt]:
    """The top-level statements, or none if the source cannot be parsed."""
    tree = try_parse(source)
    return tree.body if tree else []


def source_lines(source: str) -> list[str]:
    """The lines as Python numbers them. A lone carriage return ends one, and a form feed does not."""
    return re.split(_LINE_END, source)


def line_offsets(data: bytes) -> list[int]:
    """Where each line starts, which turns a node's line and column into an offset."""
    return [0, *(match.end() for match in re.finditer(_LINE_END.encode(), data))]


def parse_expression(source: str) -> ast.Expression:
    with _LOCK:
        return ast.parse(source, mode="eval")


def nodes_of(*trees: ast.AST) -> list[ast.AST]:
    """What `ast.walk` yields for these trees, in a third of the time."""
    nodes = list(trees)
    for node in nodes:
        for value in vars(node).values():
            if type(value) is list:
                nodes += [item for item in value if isinstance(item, ast.AST)]
            elif isinstance(value, ast.AST):
                nodes.append(value)
    return nodes
