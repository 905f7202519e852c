"""Replaces the bodies of the functions that a fix changes, to find out whether the tests would notice."""

import ast
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from repairgym.tasks.analysis.functions import find_functions
from repairgym.tasks.analysis.syntax import line_offsets, nodes_of, statements_of
from repairgym.tasks.languages import main_language

_ARGUMENT = "its first argument"
_PYTHON_RESULTS = ("None", "True", "False", "''", "[]", _ARGUMENT)
_BRACE_RESULTS = ("nothing", "true", "false", "0", "null")
_TRIVIAL = re.compile(r"""\s*(return\s*(\w*|''|""|\[\])|pass)[;\s]*""")


@dataclass(frozen=True)
class _Body:
    """The statements of a function, as offsets into its file's UTF-8."""

    path: str
    function: str
    lines: range
    start: int
    end: int
    argument: str = "None"


def gutted(before: Mapping[str, str], after: Mapping[str, str], named: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields what was done to the repaired files `after`, and their texts.

    The changed functions are gutted together, and each that the text `named` has in backticks also alone.
    """
    bodies = [body for path, text in after.items() for body in _changed_bodies(path, before.get(path, ""), text)]
    alone = [[body] for body in bodies if len(bodies) > 1 and re.search(rf"[`.]{body.function}`", named)]
    for group in filter(None, [bodies, *alone]):
        names = " and ".join(f"`{body.function}`" for body in group)
        for result in _PYTHON_RESULTS if group[0].path.endswith(".py") else _BRACE_RESULTS:
            yield f"makes {names} only return {result}", _returning(result, group, after)


def _returning(result: str, bodies: Sequence[_Body], texts: Mapping[str, str]) -> dict[str, str]:
    files = dict(texts)
    for body in sorted(bodies, key=lambda body: -body.start):
        value = {_ARGUMENT: body.argument, "nothing": ""}.get(result, result)
        statement = f"return {value}" if body.path.endswith(".py") else f"return {value};"
        data = _encoded(files[body.path])
        data = data[: body.start] + statement.encode() + data[body.end :]
        files[body.path] = data.decode("utf-8", "surrogateescape")
    return files


def _changed_bodies(path: str, before: str, after: str) -> Iterator[_Body]:
    """The outermost functions that differ, except those that rightly do no more than return something."""
    opcodes = difflib.SequenceMatcher(None, before.split("\n"), after.split("\n"), autojunk=False).get_opcodes()
    changed = {n for tag, _, _, start, end in opcodes if tag != "equal" for n in range(min(start + 1, end), end + 1)}
    bodies = _python_bodies(path, after) if path.endswith(".py") else _brace_bodies(path, after)
    data, covered = _encoded(after), 0
    for body in sorted(bodies, key=lambda body: body.start):
        if body.start >= covered and not changed.isdisjoint(body.lines):
            covered = body.end
            if not _TRIVIAL.fullmatch(data[body.start : body.end].decode(errors="replace")):
                yield body


def _python_bodies(path: str, text: str) -> Iterator[_Body]:
    code = text.removeprefix("\ufeff")
    mark_size = len(_encoded(text)) - len(_encoded(code))
    starts = [mark_size + offset for offset in line_offsets(_encoded(code))]
    for node in nodes_of(*statements_of(code)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = node.body[min(ast.get_docstring(node) is not None, len(node.body) - 1)]
            decorators = first.decorator_list if isinstance(first, ast.FunctionDef | ast.ClassDef) else []
            line, last = (decorators[0] if decorators else first).lineno, node.end_lineno or node.lineno
            span = starts[line - 1] + first.col_offset, starts[last - 1] + (node.end_col_offset or 0)
            arguments = (each.arg for each in [*node.args.posonlyargs, *node.args.args])
            argument = next((name for name in arguments if name not in ("self", "cls")), "None")
            yield _Body(path, node.name, range(node.lineno, last + 1), *span, argument)


def _brace_bodies(path: str, text: str) -> Iterator[_Body]:
    if (language := main_language([path])) is None:
        return
    data = _encoded(text)
    starts = [0, *(found.end() for found in re.finditer(rb"\n|\Z", data))]
    for function in find_functions(text, language):
        low, high = starts[function.lines.start - 1], starts[function.lines[-1]]
        yield _Body(path, function.name, function.lines, data.find(b"{", low, high) + 1, data.rfind(b"}", low, high))


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
