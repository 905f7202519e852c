"""Python cases that only compare calls with literals. The calls go to the sandbox, and the literals never do.

Such a case needs no second process for its tests, which would double the cost of a short run.
"""

import ast
import operator
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from repairgym.tasks.analysis.syntax import nodes_of, parse_expression, parse_module

_UNREADABLE = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, ArithmeticError)
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class NotLiteral(Exception):
    """A case, or the result of one of its calls, cannot be expressed with literals."""


@dataclass(frozen=True)
class Assertion:
    """One `assert`, split into a call for the sandbox to make and a check of its result for the host."""

    line: int
    call: str
    holds: Callable[[Any], bool]
    message: str | None
    accepted: set[str] = field(default_factory=set)
    """The first few short answers that were seen to hold, which need not be read again."""


@dataclass(frozen=True)
class LiteralCase:
    """A case whose assertions can all be checked on the host."""

    assertions: tuple[Assertion, ...]

    @cached_property
    def source(self) -> str:
        """The code for the sandbox, which reports each call's result from the line that its assertion is on."""
        lines = [""] * max((each.line for each in self.assertions), default=0)
        for each in self.assertions:
            lines[each.line - 1] += f"__answer__({each.call});"
        return "\n".join(lines)

    def first_failure(self, answers: Sequence[str]) -> tuple[int, str] | None:
        """The line and the message of the first assertion that its answer fails. Raises NotLiteral."""
        for assertion, answer in zip(self.assertions, answers, strict=False):
            if answer in assertion.accepted:
                continue
            value = _literal(answer)
            try:
                if not assertion.holds(value):
                    shown = assertion.message or f"the last value compared was {reprlib.repr(value)}"
                    return assertion.line, f"AssertionError: {shown}"
            except (TypeError, OverflowError) as error:
                return assertion.line, f"{type(error).__name__}: {error}"
            if len(assertion.accepted) < 2 and len(answer) < 1000:
                assertion.accepted.add(answer)
        return None


@lru_cache(maxsize=8192)
def literal_case(source: str, functions: tuple[str, ...]) -> LiteralCase | None:
    """Parses a case that calls the repair's `functions`, or returns None. HumanEval's `check` is read as its body."""
    try:
        statements, aliases = list(filter(_has_effect, parse_module(source).body)), {name: name for name in functions}
        match statements:
            case [
                ast.FunctionDef(name, ast.arguments(args=[parameter]), body, []),
                ast.Expr(ast.Call(ast.Name(called), [ast.Name(given)], [])),
            ] if name == called and given in aliases:
                statements, aliases = list(filter(_has_effect, body)), {**aliases, parameter.arg: given}
        return LiteralCase(tuple(_assertion(statement, aliases) for statement in statements))
    except (NotLiteral, *_UNREADABLE):
        return None


def _has_effect(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant() | ast.Name("print")) | ast.Assert(ast.Constant(True)):
            return False
        case ast.Assign([ast.Name("METADATA")]):
            return False
    return True


def _assertion(statement: ast.stmt, aliases: dict[str, str]) -> Assertion:
    if not isinstance(statement, ast.Assert):
        raise NotLiteral
    # A computed message is dropped. It often shows the result, which our default message does too.
    message = str(statement.msg.value) if isinstance(statement.msg, ast.Constant) else None

    def found(call: ast.expr, holds: Callable[[Any], bool], form: str = "{}") -> Assertion:
        return Assertion(statement.lineno, form.format(_call(call, aliases)), holds, message)

    match statement.test:
        case ast.Compare(ast.Call(ast.Name("tuple"), [call]), [ast.Eq()], [ast.Call(ast.Name("tuple"), [items])]) if (
            "tuple" not in aliases and isinstance(items, ast.List)
        ):
            expected = tuple(_literal(items))
            return found(call, lambda value: tuple(value) == expected)
        case ast.Compare(left, [ast.Eq()], [right]):
            call, expected = (left, _constant(right)) if isinstance(left, ast.Call) else (right, _constant(left))
            return found(call, lambda value: bool(value == expected))
        case ast.Compare(call, [ast.Is()], [ast.Constant(True | False | None as constant)]):
            return found(call, lambda value: value is constant)
        case ast.Compare(ast.Call(ast.Name("abs"), [ast.BinOp(call, ast.Sub(), other)], []), [ast.Lt()], [bound]):
            if "abs" in aliases:
                raise NotLiteral
            expected, tolerance = _constant(other), _constant(bound)
            return found(call, lambda value: bool(abs(value - expected) < tolerance))
        case ast.UnaryOp(ast.Not(), call):
            return found(call, lambda value: not value, "not not {}")
    return found(statement.test, bool, "not not {}")


def _call(node: ast.expr, aliases: dict[str, str]) -> str:
    """A call of one of the repair's functions, whose arguments use no name."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in aliases):
        raise NotLiteral
    if any(isinstance(each, ast.Name) for part in (*node.args, *node.keywords) for each in nodes_of(part)):
        raise NotLiteral
    return ast.unparse(ast.Call(ast.Name(aliases[node.func.id]), node.args, node.keywords))


def _constant(node: ast.expr) -> Any:
    """A literal, in which numbers may be written as arithmetic."""
    if isinstance(node, ast.Tuple):
        return tuple(map(_constant, node.elts))
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        operands = _constant(node.left), _constant(node.right)
        if all(isinstance(each, int | float) for each in operands):
            return _ARITHMETIC[type(node.op)](*operands)
    return _literal(node)


def _literal(source: str | ast.expr) -> Any:
    try:
        return ast.literal_eval(parse_expression(source) if isinstance(source, str) else source)
    except _UNREADABLE:
        raise NotLiteral from None
