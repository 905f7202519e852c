"""Generates small projects for a tiny agent. Only the tests tell which of a project's many files has the bug."""

import random
from itertools import count, islice

from repairgym.tasks.making.mutations import mutate, mutations
from repairgym.tasks.suites.micro import LIMITS, STEPS, results_of
from repairgym.tasks.task import AssertTests, Task

_MODULES = "area bonus cost depth fare gain load mass price rate score size speed tax toll width".split()  # noqa: SIM905
_ENDINGS = (("", ""), (" + {n}", ", then add {n}"), (" - {n}", ", then subtract {n}"))
_NUM_HELD_BACK_CALLS = 4


def project_tasks(size: int, seed: int = 0) -> list[Task]:
    """Each module has one function, a comment that says what it returns, a visible test and one that is held back."""
    rng = random.Random(seed)
    return list(islice(filter(None, (_project(rng, number) for number in count())), size))


def _project(rng: random.Random, number: int) -> Task | None:
    """Returns None if the visible test does not catch the bug."""
    sources, broken = {name: _module(rng) for name in _MODULES}, rng.choice(_MODULES)
    buggy = mutate(sources[broken], [rng.choice(mutations(sources[broken]))])
    visible, held_back = [], []
    for name, source in sources.items():
        inputs: list[tuple[object, ...]] = [(rng.randint(1, 9), rng.randint(1, 9))]
        inputs += [(rng.randint(-9, 20), rng.randint(-9, 20)) for _ in range(_NUM_HELD_BACK_CALLS)]
        expected = results_of(source, inputs)
        if name == broken and results_of(buggy, inputs[:1]) == expected[:1]:
            return None
        first, *others = (f"assert f{each} == {result}" for each, result in zip(inputs, expected, strict=True))
        visible.append(f"from {name} import f\n{first}")
        held_back.append("\n".join([f"from {name} import f", *others]))
    hidden = tuple(str(len(visible) + at) for at in range(len(held_back)))
    return Task(
        id=f"micro-project/{number}",
        description="A test fails.",
        files={"main.py": ""} | {f"{name}.py": buggy if name == broken else text for name, text in sources.items()},
        reference={f"{broken}.py": sources[broken]},
        tests=AssertTests(cases=(*visible, *held_back), held_back=hidden),
        limits=LIMITS,
    )


def _module(rng: random.Random) -> str:
    """A function of one step. Most then add or subtract a constant."""
    expression, phrases = rng.choice([step for step in STEPS if "{s}" not in step[0]])
    slots = dict(zip("xy", rng.sample("ab", 2), strict=True)) | {key: str(rng.randint(2, 8)) for key in "kn"}
    code, words = rng.choice(_ENDINGS) if " if " not in expression else ("", "")
    comment = (rng.choice(phrases.split("; ")) + words).format(**slots)
    return f"def f(a, b):\n    # {comment}\n    return {(expression + code).format(**slots)}\n"
