"""Generated functions of a few lines, with a description, tests and one to three bugs: tasks for a tiny model."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

from repairgym.tasks.mutations import mutate, mutations
from repairgym.tasks.task import AssertTests, Limits, Task


@dataclass(frozen=True)
class _Step:
    """An expression in numbers x and y, a list s and a constant k, and the ways to say it."""

    code: str
    phrases: tuple[str, ...]


def _step(code: str, phrases: str) -> _Step:
    return _Step(code, tuple(phrases.split("; ")))


_STEPS = (
    _step("{x} + {y}", "{x} plus {y}; the sum of {x} and {y}; {x} added to {y}; {x} and {y} together"),
    _step("{x} - {y}", "{x} minus {y}; {x} less {y}; {x} reduced by {y}; the excess of {x} over {y}"),
    _step("{x} * {y}", "{x} times {y}; the product of {x} and {y}; {x} multiplied by {y}; {x} scaled by {y}"),
    _step("{x} + {k}", "{x} plus {k}; {x} raised by {k}; {k} more than {x}; {k} above {x}"),
    _step("{x} - {k}", "{x} minus {k}; {x} lowered by {k}; {k} fewer than {x}; {k} below {x}"),
    _step("{x} * {k}", "{x} times {k}; {k} copies of {x}; {x} scaled by {k}; {k} lots of {x}"),
    _step("{x} // {k}", "{x} divided by {k}; the quotient of {x} by {k}; one share of {x} among {k}"),
    _step("{x} % {k}", "{x} modulo {k}; the remainder of {x} by {k}; what is left of {x} in groups of {k}"),
    _step("max({x}, {y})", "the larger of {x} and {y}; the greater of {x} and {y}; {x} but at least {y}"),
    _step("min({x}, {y})", "the smaller of {x} and {y}; the lesser of {x} and {y}; {x} but at most {y}"),
    _step("abs({x} - {y})", "the distance from {x} to {y}; the gap between {x} and {y}"),
    _step("{x} + sum({s})", "{x} plus the total of {s}; {x} with all of {s} added"),
    _step("{x} * len({s})", "{x} times the length of {s}; {x} for each item of {s}"),
    _step("max({s}) - {x}", "the largest in {s} minus {x}; the peak of {s} less {x}"),
    _step("min({s}) + {x}", "the smallest in {s} plus {x}; the bottom of {s} raised by {x}"),
    _step("{x} if {x} > {k} else {y}", "{x} if above {k}, otherwise {y}; {x} when over {k}, or else {y}"),
    _step("{x} if {x} < {k} else {y}", "{x} if below {k}, otherwise {y}; {x} when under {k}, or else {y}"),
)
_NUM_TESTS = 4
_LIMITS = Limits(cpu_seconds=1, memory_mb=256)


def micro_tasks(size: int, seed: int = 0) -> list[Task]:
    """Each task is made from a program of its own."""
    return list(islice(endless_tasks(random.Random(seed)), size))


def spaced(task: Task) -> Task:
    """With a blank line between statements, so that a change to each is a span of its own."""

    def space(files: dict[str, str]) -> dict[str, str]:
        return {path: re.sub(r"(?<!:)\n(?=.)", "\n\n", text) for path, text in files.items()}

    return task.model_copy(update={"files": space(task.files), "reference": space(task.reference or {})})


def passes(task: Task, source: str) -> bool:
    """For a mutant of one of these programs."""
    assert isinstance(task.tests, AssertTests)
    try:
        exec("\n".join([source, *task.tests.cases]), {})
    except (AssertionError, ArithmeticError):
        return False
    return True


def endless_tasks(rng: random.Random, bug_counts: tuple[int, ...] = (1, 1, 2, 2, 3)) -> Iterator[Task]:
    seen: set[str] = set()
    numbers = count()
    while True:
        source, description = _program(rng)
        if source in seen:
            continue
        seen.add(source)
        inputs = [_arguments(rng) for _ in range(_NUM_TESTS)]
        expected = _results(source, inputs)
        buggy = _break(source, rng, bug_counts, partial(_differs, inputs, expected))
        if buggy is not None and len(set(expected)) > 1:
            cases = tuple(f"assert f{args} == {result}" for args, result in zip(inputs, expected, strict=True))
            yield Task(
                id=f"micro/{next(numbers)}",
                description=description,
                files={"main.py": buggy},
                reference={"main.py": source},
                tests=AssertTests(cases=cases),
                limits=_LIMITS,
            )


def _program(rng: random.Random) -> tuple[str, str]:
    """Each line uses the result of the one before, so that every line matters."""
    known = ["b", "a"]
    lines, sentences = ["def f(a, b, s):"], []
    for name in ["p", "q", None]:
        step = rng.choice(_STEPS)
        slots = {"x": known[-1], "y": rng.choice(known[:-1]), "k": rng.randint(2, 8), "s": "s"}
        code, phrase = step.code.format(**slots), rng.choice(step.phrases).format(**slots)
        lines.append(f"    {name} = {code}" if name else f"    return {code}")
        sentences.append(f"{name} is {phrase}." if name else f"Return {phrase}.")
        known.append(name or "")
    return "\n".join(lines) + "\n", "\n".join(sentences)


def _arguments(rng: random.Random) -> tuple[object, ...]:
    return rng.randint(-9, 20), rng.randint(-9, 20), [rng.randint(-5, 12) for _ in range(rng.randint(2, 4))]


def _break(source: str, rng: random.Random, counts: tuple[int, ...], is_caught: Callable[[str], bool]) -> str | None:
    """Bugs on different lines, which the tests catch singly and together."""
    options = mutations(source)
    lines = sorted({mutation.line for mutation in options})
    chosen_lines = rng.sample(lines, rng.choice(counts))
    bugs = [rng.choice([mutation for mutation in options if mutation.line == line]) for line in chosen_lines]
    trials = [[bug] for bug in bugs] + ([bugs] if len(bugs) > 1 else [])
    return mutate(source, bugs) if all(is_caught(mutate(source, trial)) for trial in trials) else None


def _differs(inputs: list[tuple[object, ...]], expected: list[int], mutant: str) -> bool:
    return _results(mutant, inputs) != expected


def _results(source: str, inputs: list[tuple[object, ...]]) -> list[int]:
    """The generator's own arithmetic, which has no loops or imports, runs in this process."""
    namespace: dict[str, Callable[..., int]] = {}
    exec(source, namespace)
    return [namespace["f"](*arguments) for arguments in inputs]
