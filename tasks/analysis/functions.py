"""Where a source file's functions begin and end."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from repairgym.tasks.analysis.syntax import nodes_of, statements_of

_COMMENT_OR_STRING = re.compile(
    r"""//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n]){0,1000}+"|'(?:\\.|[^'\\\n]){0,1000}+'|`[^`]*`"""
)
_HEADER = re.compile(r"(\w+)\s*(?:=\s*(?:function\s*)?)?\((?:[^()]|\([^()]*\))*\)[\w\s,.=>]*$")
_STATEMENTS = {"if", "for", "while", "switch", "catch", "try", "synchronized"}
_MAX_HEADER = 400


@dataclass(frozen=True)
class Function:
    """A function's name, its lines counted from 1, and the `names` that it mentions and so may call."""

    name: str
    lines: range
    names: frozenset[str]


def names_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d]\w*", text))


def find_functions(text: str, language: str) -> list[Function]:
    """Finds functions, nested ones too. Python is parsed; the rest are read by braces, which macros can defeat."""
    extents = _python_extents(text) if language == "python" else _brace_extents(text)
    lines = text.split("\n")
    return [
        Function(name, range(first, last + 1), names_in("\n".join(lines[first - 1 : last])))
        for name, first, last in extents
    ]


def qualified_functions(text: str) -> Iterator[tuple[str, range]]:
    """Each Python function or method, as `Class.method`, with its lines. What is nested in one is part of it."""

    def within(nodes: Iterable[ast.AST], prefix: str) -> Iterator[tuple[str, range]]:
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield prefix + node.name, range(node.lineno, (node.end_lineno or node.lineno) + 1)
            elif not isinstance(node, ast.expr):
                inner = f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
                yield from within(ast.iter_child_nodes(node), inner)

    return within(statements_of(text.removeprefix("\ufeff")), "")


def _python_extents(text: str) -> list[tuple[str, int, int]]:
    nodes = nodes_of(*statements_of(text))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return [(node.name, node.lineno, node.end_lineno or node.lineno) for node in functions]


def _brace_extents(text: str) -> list[tuple[str, int, int]]:
    code = _COMMENT_OR_STRING.sub(lambda found: "\n" * found[0].count("\n"), text)
    extents: list[tuple[str, int, int]] = []
    opened: list[tuple[str, int] | None] = []
    line, previous = 1, 0
    for brace in re.finditer(r"[{}]", code):
        lead, previous = code[previous : brace.start()], brace.end()
        line += lead.count("\n")
        if brace[0] == "{":
            header = _HEADER.search(lead[-_MAX_HEADER:])
            is_function = header and header[1] not in _STATEMENTS
            opened.append((header[1], line - header[0].count("\n")) if header and is_function else None)
        elif opened and (start := opened.pop()):
            extents.append((*start, line))
    return extents
