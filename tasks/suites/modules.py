"""Generates modules of several functions with several independent bugs, on which to compare forms of line credit."""

import random
from typing import NamedTuple

from repairgym.tasks.making.mutations import mutate, mutations
from repairgym.tasks.suites.micro import LIMITS, STEPS, results_of
from repairgym.tasks.task import AssertTests, Task

_NAMES = "fghpqr"
_STEPS = [step for step in STEPS if "{s}" not in step[0] and " if " not in step[0]]
_NUM_CALLS = 4


class _Function(NamedTuple):
    """One function of a module: its right and buggy source, its line of the description, and its test."""

    right: str
    buggy: str
    description: str
    test: str


def module_tasks(size: int, seed: int = 0) -> list[Task]:
    """Each module has six functions, with a line of description and a test for each. From one to six have a bug."""
    rng = random.Random(seed)
    return [_module(rng, number) for number in range(size)]


def _module(rng: random.Random, number: int) -> Task:
    functions = [_function(rng, name) for name in _NAMES]
    broken = rng.sample(functions, rng.randint(1, len(functions)))
    return Task(
        id=f"micro-module/{number}",
        description="\n".join(each.description for each in functions),
        files={"main.py": "\n".join(each.buggy if each in broken else each.right for each in functions)},
        reference={"main.py": "\n".join(each.right for each in functions)},
        tests=AssertTests(cases=tuple(each.test for each in functions)),
        limits=LIMITS,
    )


def _function(rng: random.Random, name: str) -> _Function:
    """Draws functions of one line until one has a bug that its test catches."""
    while True:
        expression, wordings = rng.choice(_STEPS)
        slots = {"x": "value"} | dict.fromkeys("yk", str(rng.randint(2, 8)))
        right = f"def f(value): return {expression.format(**slots)}\n"
        buggy = mutate(right, [rng.choice(mutations(right))])
        inputs: list[tuple[object, ...]] = [(rng.randint(-9, 20),) for _ in range(_NUM_CALLS)]
        if (expected := results_of(right, inputs)) != results_of(buggy, inputs):
            description = f"{name} should be {rng.choice(wordings.split('; ')).format(**slots)}."
            calls = zip(inputs, expected, strict=True)
            test = "\n".join(f"assert {name}({value}) == {result}" for (value,), result in calls)
            right, buggy = (text.replace("def f(", f"def {name}(") for text in (right, buggy))
            return _Function(right, buggy, description, test)
