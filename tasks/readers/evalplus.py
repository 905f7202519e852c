"""Reads MBPP+ and HumanEval+ as correct programs with all their tests, into which bugs can be injected.

A test runs the canonical solution for its expected result, as EvalPlus does. Nothing is run while a file is read.
"""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from repairgym.tasks.analysis.syntax import nodes_of, statements_of
from repairgym.tasks.readers.row import PublishedRow
from repairgym.tasks.task import AssertTests, Limits, Task

_IN_ANY_ORDER = """similar_elements find_char_long common_in_nested_lists extract_singly larg_nnum intersection_array
    find_dissimilar Diff""".split()  # noqa: SIM905
_BY_PRESENCE = ("check_str", "text_match_three", "text_starta_endb")
"""These return a match object, so only whether there is one is compared."""
_SETUP = """from copy import deepcopy as _copy
from math import inf, nan
_canonical = {{"__name__": "canonical"}}
exec({code!r}, _canonical)
def _close(got, wanted):
    if isinstance(wanted, (list, tuple)):
        return type(got) is type(wanted) and len(got) == len(wanted) and all(map(_close, got, wanted))
    if type(got) is type(wanted) and isinstance(wanted, (int, float, complex)) and got != wanted:
        allowed = {atol!r} or 1e-6 * isinstance(wanted, float)
        return bool(allowed) and abs(got - wanted) <= allowed + 1e-7 * abs(wanted)
    return got == wanted
def _agrees(function, given):
    wanted, got = _canonical[{name!r}](*_copy(given)), function(*_copy(given))
    return {comparison}
"""


class EvalPlusRow(PublishedRow):
    """A row of EvalPlus's own releases, whose inputs are JSON."""

    task_id: str
    prompt: str
    entry_point: str
    canonical_solution: str
    base_input: list[list[Any]]
    plus_input: list[list[Any]] | dict[str, Any]
    """One row has `{}` for no inputs."""
    atol: float = 0
    assertion: str = ""

    def task(self) -> Task:
        examples = _example_arguments(self.assertion, self.entry_point)
        inputs = [*self.base_input, *(self.plus_input if isinstance(self.plus_input, list) else ())]
        typed = (
            [_like(each, [own[at] for own in examples if at < len(own)]) for at, each in enumerate(i)] for i in inputs
        )
        is_whole = self.task_id.startswith("Mbpp")
        code = self.canonical_solution if is_whole else self.prompt + self.canonical_solution
        description = self.prompt.strip().strip("\"'").strip() if is_whole else ""
        return _task(self.task_id, description, code, self.entry_point, list(map(repr, typed)), self.atol)


class EvalPlusHubRow(PublishedRow):
    """A row of the editions on Hugging Face, whose inputs are in a script. The script needs NumPy, and is not run."""

    task_id: str
    prompt: str
    test: str
    code: str | None = None
    canonical_solution: str = ""
    entry_point: str | None = None

    def task(self) -> Task:
        nodes = nodes_of(*statements_of(self.test))
        lists = (
            node.value for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "inputs"
        )
        if not isinstance(inputs := next(lists, None), ast.List):
            raise ValueError("test: it has no list of `inputs`; HumanEval is read as HumanEval+ or HumanEvalFix")
        code = self.code or self.prompt + self.canonical_solution
        defined = [node.name for node in statements_of(code) if isinstance(node, ast.FunctionDef)]
        if (name := self.entry_point or next((n for n in defined[::-1] if f"{n}(*inp" in self.test), None)) is None:
            raise ValueError("test: it calls none of the functions in `code`")
        tolerance = re.search(r"assertion\(.*\*inp.*, ([\d.e-]+)\)$", self.test, re.MULTILINE)
        task_id, description = (f"Mbpp/{self.task_id}", self.prompt) if self.code else (self.task_id, "")
        atol = float(tolerance[1]) if tolerance else 0
        return _task(task_id, description, code, name, list(map(ast.unparse, inputs.elts)), atol)


def _task(task_id: str, description: str, code: str, name: str, inputs: Sequence[str], atol: float) -> Task:
    if not name.isidentifier():
        raise ValueError(f"entry_point: {name!r} is not a name")
    comparison = "got == wanted or _close(got, wanted)"
    if name in _IN_ANY_ORDER:
        comparison = "set(got) == set(wanted)"
    elif name in _BY_PRESENCE:
        comparison = "bool(got) == bool(wanted)"
    elif name == "find_zero":  # Any root of the polynomial will do.
        comparison = f"got == wanted or abs(sum(c * got**n for n, c in enumerate(given[0]))) <= {atol or 1e-4!r}"
    files, (family, _, number) = {"main.py": code.replace("\r\n", "\n").strip("\n") + "\n"}, task_id.partition("/")
    setup = _SETUP.format(code=code, name=name, atol=atol, comparison=comparison)
    return Task(
        id=f"{family.lower()}+/{number}",
        program=f"{family.lower()}/{number}",
        description=description,
        files=files,
        reference=files,
        tests=AssertTests(cases=tuple(f"assert _agrees({name}, {given})" for given in inputs), setup=setup),
        limits=Limits(cpu_seconds=20),
    )


def _example_arguments(assertions: str, name: str) -> list[list[object]]:
    examples = []
    for node in nodes_of(*statements_of(assertions)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == name:
            with suppress(ValueError, TypeError):
                examples.append(list(map(ast.literal_eval, node.args)))
    return examples


def _like(value: object, examples: Sequence[object]) -> object:
    """Gives a value of JSON back the tuples, sets and complex numbers that the examples have in its place."""
    if isinstance(value, str) and examples and not any(isinstance(each, str) for each in examples):
        with suppress(ValueError):
            return complex(value) if any(isinstance(each, complex) for each in examples) else float(value)
    if isinstance(value, dict):
        inner = [item for each in examples if isinstance(each, dict) for item in each.values()]
        return {key: _like(item, inner) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    collections = [each for each in examples if isinstance(each, list | tuple | set)]
    items = [_like(item, [inner for each in collections for inner in each]) for item in value]
    with suppress(TypeError):
        return type(collections[0])(items) if collections else items
    return items
