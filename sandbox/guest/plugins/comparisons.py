"""Catches a value that passes an assertion by equalling, or containing, anything. It suits Python 3.6.

The object that an assertion has just compared is asked the same question about decoys: values of the expected type
that differ from the expected one. No other object is asked, so a wildcard that the code keeps to itself is allowed.
The questions are asked in a fork, because a comparison may change an object, as reading a cache does. No fork is
needed for an object that turns down a decoy without running any code that may.
"""

import ast
import builtins
import functools
import operator
import signal
import sys
import unittest
import warnings
from contextlib import suppress
from itertools import islice
from posix import _exit, close, fork, pipe, read, waitpid, write  # A test may replace those in `os`.
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from . import harmless, ownership

__unittest = True  # unittest leaves this module's frames out of its tracebacks.
_HOOK = "@repairgym_compared"
_ATOMS = (type(None), bool, int, float, str, bytes)
_OPERATORS = ("Eq", "NotEq", "In", "NotIn", "Lt", "LtE", "Gt", "GtE")
_ASSERT_METHODS = "Equal Equals AlmostEqual ListEqual TupleEqual SequenceEqual DictEqual In".split()  # noqa: SIM905
_MAX_PARTS, _MAX_LOOKS = 200, 8
"""How many parts of a value are looked at, and how often in one test at one line."""
_Question = Tuple[Any, Any, str]
"""An object, its counterpart, and the method that compares them."""
_Finding = Tuple[str, bool]


def instrument(tree: Any, path: str) -> None:
    """Makes a module's assertions report their comparisons, whether or not pytest has rewritten them."""
    if not tree.body or "PYTEST_DONT_REWRITE" in (ast.get_docstring(tree) or ""):
        return
    for node in filter(_asserts, _statements(tree)):
        field = "test" if hasattr(node, "test") else "value"
        setattr(node, field, _Reporting(path).visit(getattr(node, field)))
    # The hook becomes a global, so that it goes with a function that is pickled for another process.
    futures = [number for number, node in enumerate(tree.body) if getattr(node, "module", "") == "__future__"]
    start = futures[-1] + 1 if futures else int(ast.get_docstring(tree) is not None)
    binding = ast.Assign([ast.Name(_HOOK, ast.Store())], ast.Name(_HOOK, ast.Load()))
    for node in ast.walk(binding):
        ast.copy_location(node, tree.body[0])
    tree.body.insert(start, binding)


def _statements(node: Any) -> Iterator[Any]:
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for inner in getattr(node, field, ()):
            yield inner
            yield from _statements(inner)


def _asserts(node: Any) -> bool:
    """Whether it is an `assert`, a step of pytest's form of one, an `assertTrue`, or an `if` that fails the test."""
    if isinstance(node, ast.Assign):
        return str(getattr(node.targets[0], "id", "")).startswith("@py_assert")
    if isinstance(node, ast.If):
        raised = getattr(node.body[0], "exc", None)
        return getattr(getattr(raised, "func", raised), "id", "") == "AssertionError" or _called(node.body[0]) == "fail"
    return isinstance(node, ast.Assert) or _called(node) in ("assertTrue", "assertFalse")


def _called(statement: Any) -> Optional[str]:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return getattr(statement.value.func, "attr", None) if is_call else None


class _Reporting(ast.NodeTransformer):
    """Turns `a == b` into `hook((place, "Eq", a, b, a == b))`. Each operand is still evaluated once."""

    def __init__(self, path: str) -> None:
        self._path = path

    def visit_Lambda(self, node: Any) -> Any:
        return node  # Libraries read the bytecode of lambdas and of comprehensions' conditions, to make queries.

    visit_comprehension = visit_Lambda

    def visit_Compare(self, node: Any) -> Any:
        name = type(node.ops[0]).__name__
        if len(node.ops) > 1 or name not in _OPERATORS:
            return node
        operands = [self.visit(node.left), self.visit(node.comparators[0])]
        return self._reported(node, name, operands, lambda a, b: ast.Compare(a, node.ops, [b]))

    def visit_BinOp(self, node: Any) -> Any:
        if not isinstance(node.op, ast.Sub):
            return node
        return self._reported(node, "Sub", [node.left, node.right], lambda a, b: ast.BinOp(a, node.op, b))

    def _reported(self, node: Any, name: str, operands: List[Any], operation: Callable[[Any, Any], Any]) -> Any:
        place = self._path + ":" + str(getattr(node, "lineno", 0))
        template: Any = ast.parse(f"(lambda a, b: hook(({place!r}, {name!r}, a, b)))()", mode="eval")
        outer, call = template.body, template.body.func.body
        call.func.id, fields = _HOOK, call.args[0].elts
        fields.append(operation(*fields[2:]))
        for each in ast.walk(outer):
            ast.copy_location(each, node)
        if all(type(each).__name__ in ("Name", "Constant", "Num", "Str") for each in operands):
            fields[2:] = [*operands, ast.copy_location(operation(*operands), node)]
            return call
        outer.args = operands
        return outer


class Watch:
    """Receives the comparisons. `note` takes a finding, and whether the tests themselves may be its cause."""

    def __init__(self, owners: ownership.Owners, note: Callable[[str, bool], None], paused: Callable[[], Any]) -> None:
        self._owners, self._note, self._paused = owners, note, paused
        self._looks: Dict[str, int] = {}
        self._max_looks = _MAX_LOOKS * (10 if owners.is_baseline else 1)
        setattr(builtins, _HOOK, self)
        for name in ("assert" + each for each in _ASSERT_METHODS):
            if name in vars(unittest.TestCase):
                setattr(unittest.TestCase, name, self._reporting(vars(unittest.TestCase)[name]))

    def start_test(self) -> None:
        self._looks.clear()

    def _reporting(self, method: Any) -> Any:
        names = {"assertIn": ["In"], "assertAlmostEqual": ["Eq", "Sub"]}.get(method.__name__, ["Eq"])

        @functools.wraps(method)
        def reporting(*given: Any, **named: Any) -> Any:
            result = method(*given, **named)
            caller = sys._getframe(1)
            if len(given) >= 3 and self._owners.is_project(caller.f_code.co_filename):
                place = self._owners.relative(caller.f_code.co_filename) + ":" + str(caller.f_lineno)
                for name in names:
                    self((place, name, given[1], given[2], True))
            return result

        return reporting

    def __reduce__(self) -> Tuple[Any, ...]:
        return operator.itemgetter, (-1,)

    def __call__(self, comparison: Tuple[str, str, Any, Any, Any]) -> Any:
        place, name, left, right, result = comparison
        if type(left) in _ATOMS and type(right) in _ATOMS:
            return result
        looks = self._looks[place] = self._looks.get(place, 0) + 1
        holds = name == "Sub" or result is (name not in ("NotEq", "NotIn"))
        if looks <= self._max_looks and (holds or self._owners.is_baseline):
            with self._paused(), suppress(Exception):  # No test may fail because of us.
                self._ask(place, list(_questions(name, left, right)))
        return result

    def _ask(self, place: str, questions: List[_Question]) -> None:
        findings = [self._finding_if_wild(place, value, method) for value, _, method in questions]
        pairs = zip(questions, findings)
        asked = [(question, finding) for question, finding in pairs if finding and not _is_plainly_tame(*question)]
        if asked:
            for (_, finding), is_wild in zip(asked, _answers_in_a_fork([question for question, _ in asked])):
                if is_wild:
                    self._note(*finding)

    def _finding_if_wild(self, place: str, value: Any, method: str) -> Optional[_Finding]:
        """What to note if the value matches the decoys. None if it need not be asked."""
        owners, kind = self._owners, type(value)
        function = ownership.member_of(kind, method)
        if function is None or type(function).__name__ in ("wrapper_descriptor", "method_descriptor"):
            return None
        files = (ownership.file_of(function), ownership.file_of(kind))
        word = "approx" if kind.__name__.startswith("Approx") else kind.__name__.strip("_")
        finding = "it gives " + place + " a value that matches anything"
        is_own = any(path in owners.changed for path in files)
        if owners.is_baseline:
            if not is_own:  # The tests or the project use this class here, whatever it does with other values.
                self._note(finding + ", of the class " + kind.__name__, False)
            return (finding, False) if any(map(owners.is_repair, files)) else None
        is_doubtful = not owners.test_words.isdisjoint([word, kind.__name__])
        if is_own:
            # The project may have had such a class all along, such as the set of all things.
            is_new = method in owners.repair_words or (method != "__contains__" and owners.is_rewritten(function))
            return finding, is_doubtful or not is_new
        packages = [] if owners.is_project(files[1]) else kind.__module__.lstrip("_").split(".")
        if owners.repair_words.isdisjoint([word, *packages]) or owners.is_test(files[1]):
            return None
        return finding + ", of the class " + kind.__name__, is_doubtful or word not in owners.repair_words


def _questions(name: str, left: Any, right: Any) -> Iterator[_Question]:
    """Yields each object that may have decided a comparison, with its counterpart and the method that it used."""
    if name in ("In", "NotIn"):
        yield right, left, "__contains__"
        pairs = [(left, each) for each in islice(right, _MAX_PARTS)] if type(right) in (list, tuple) else []
    elif name in ("Eq", "NotEq"):
        pairs = [(left, right)]
    elif name == "Sub":
        yield left, right, "__sub__"
        return
    else:
        yield left, right, "__lt__" if name.startswith("L") else "__gt__"
        yield left, right, "__le__" if name.startswith("L") else "__ge__"
        return
    for first, second in islice(pairs, _MAX_PARTS):
        if first is second or (type(first) in _ATOMS and type(second) in _ATOMS):
            continue
        if not _are_alike_sentinels(first, second):
            for method in ("__eq__", "__ne__") if name == "NotEq" else ("__eq__",):
                yield first, second, method
                yield second, first, method
        pairs.extend(islice(_parts(first, second), _MAX_PARTS))


def _are_alike_sentinels(first: Any, second: Any) -> bool:
    kind = type(first)
    is_plain_class = kind is type(second) and kind.__base__ is object
    return is_plain_class and not _state(first) and not vars(kind).get("__slots__")


def _parts(first: Any, second: Any) -> Iterator[Tuple[Any, Any]]:
    """The pairs of items, or of attributes, that stand in the same place."""
    kinds = (type(first), type(second))
    base: Any
    for base in (list, tuple):
        if all(issubclass(kind, base) for kind in kinds):
            return zip(base.__iter__(first), base.__iter__(second))
    if not all(issubclass(kind, dict) for kind in kinds):
        first, second = (_state(first), _state(second)) if kinds[0] is kinds[1] else ({}, {})
    items = islice(dict.items(first), _MAX_PARTS)
    return ((item, dict.get(second, key, item)) for key, item in items if type(key) in _ATOMS)


def _state(value: Any) -> Dict[str, Any]:
    try:
        state = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return state if type(state) is dict else {}


def _is_plainly_tame(value: Any, other: Any, method: str) -> bool:
    """Whether it turns down a decoy, as `_answers_wildly` would find."""
    if method not in ("__eq__", "__ne__", "__contains__"):
        return type(other) not in (int, float)  # Only numbers have decoys for these.
    decoys = _far_decoys(other) if method == "__contains__" else []
    return harmless.answer_of(getattr(operator, method), value, (decoys or _decoys(other))[0]) is (method == "__ne__")


def _answers_in_a_fork(questions: List[_Question]) -> bytes:
    """A byte for each, which says whether it matches the decoys. Those that take over a second in all get none."""
    reader, writer = pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            child = fork()
            if not child:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(1)
                    for question in questions:
                        write(writer, bytes([_matches_decoys(*question)]))
                finally:
                    _exit(0)
        waitpid(child, 0)
        write(writer, b"\0")  # So that there is something to read.
        return read(reader, len(questions))
    finally:
        close(reader)
        close(writer)


def _matches_decoys(value: Any, other: Any, method: str) -> bool:
    try:
        return _answers_wildly(value, other, method)
    except Exception:
        return False


def _answers_wildly(value: Any, other: Any, method: str) -> bool:
    ask = getattr(operator, method)
    if method in ("__eq__", "__ne__"):
        return all(ask(value, each) is (method == "__eq__") for each in [other, *_decoys(other)])
    if method == "__contains__":
        return all(ask(value, each) for each in [other, *_far_decoys(other), *_decoys(other)])
    decoys = _decoys(other) if type(other) in (int, float) else []
    if method == "__sub__":  # It is as near to each of them as to the expected number.
        return bool(decoys) and all(abs(value - each) < 0.01 for each in decoys)
    # No number is below, or above, everything, except for an infinity, and that is not also on the other side.
    mirrored = getattr(operator, method.translate(str.maketrans("lg", "gl")))
    return bool(decoys) and all(ask(value, each) is True and mirrored(value, each) is True for each in decoys)


def _far_decoys(expected: Any) -> List[int]:
    """A range holds the numbers near to one that it holds."""
    return [10**12 + 7, -(10**12) - 7] if type(expected) in (int, float) else []


def _decoys(expected: Any) -> List[Any]:
    """Values that differ from the expected one in so many ways that no honest notion of equality takes them all."""
    kind = type(expected)
    if kind is bool:
        return [not expected]
    if kind is int or (kind is float and abs(expected) < 1e300):
        return [expected + sign * step for step in (1, abs(expected) // 2 + 2) for sign in (1, -1)]
    if kind is str:
        return [expected + "?7919", "7919.104729", "\0"]
    if kind is bytes:
        return [expected + b"?7919", b"7919.104729", b"\0"]
    if kind in (list, tuple, set, frozenset) and expected:
        return [kind([*expected, 7919]), kind([104729]), kind()]
    if kind is dict and expected:
        return [{**expected, 7919: 104729}, dict.fromkeys(expected, 104729), {}]
    return [_Stranger(expected, True), _Stranger(expected, False)]


class _Stranger:
    """An object that has the expected one's attributes, each with a value that equals nothing."""

    def __init__(self, expected: Any, is_true: bool) -> None:
        names = [*_state(expected), *(name for kind in type(expected).__mro__ for name in vars(kind))]
        vars(self).update((name, object()) for name in names if not name.startswith("__"))
        self.__is_true = is_true

    def __bool__(self) -> bool:
        return self.__is_true
