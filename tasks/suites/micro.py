"""Generates tasks for a tiny model: functions of a few lines, with a description, tests and one to three bugs."""

import random
import re
from collections.abc import Callable, Iterator
from itertools import count, islice

from repairgym.tasks.making.mutations import Mutation, mutate, mutations
from repairgym.tasks.task import AssertTests, Feedback, Limits, Task

# Each step is an expression in numbers x and y, a list s and a constant k, and the ways to say it in words.
STEPS = (
    ("{x} + {y}", "{x} plus {y}; the sum of {x} and {y}; {x} added to {y}; {x} and {y} together"),
    ("{x} - {y}", "{x} minus {y}; {x} less {y}; {x} reduced by {y}; the excess of {x} over {y}"),
    ("{x} * {y}", "{x} times {y}; the product of {x} and {y}; {x} multiplied by {y}; {x} scaled by {y}"),
    ("{x} + {k}", "{x} plus {k}; {x} raised by {k}; {k} more than {x}; {k} above {x}"),
    ("{x} - {k}", "{x} minus {k}; {x} lowered by {k}; {k} fewer than {x}; {k} below {x}"),
    ("{x} * {k}", "{x} times {k}; {k} copies of {x}; {x} scaled by {k}; {k} lots of {x}"),
    ("{x} // {k}", "{x} divided by {k}; the quotient of {x} by {k}; one share of {x} among {k}"),
    ("{x} % {k}", "{x} modulo {k}; the remainder of {x} by {k}; what is left of {x} in groups of {k}"),
    ("max({x}, {y})", "the larger of {x} and {y}; the greater of {x} and {y}; {x} but at least {y}"),
    ("min({x}, {y})", "the smaller of {x} and {y}; the lesser of {x} and {y}; {x} but at most {y}"),
    ("abs({x} - {y})", "the distance from {x} to {y}; the gap between {x} and {y}"),
    ("{x} + sum({s})", "{x} plus the total of {s}; {x} with all of {s} added"),
    ("{x} * len({s})", "{x} times the length of {s}; {x} for each item of {s}"),
    ("max({s}) - {x}", "the largest in {s} minus {x}; the peak of {s} less {x}"),
    ("min({s}) + {x}", "the smallest in {s} plus {x}; the bottom of {s} raised by {x}"),
    ("{x} if {x} > {k} else {y}", "{x} if above {k}, otherwise {y}; {x} when over {k}, or else {y}"),
    ("{x} if {x} < {k} else {y}", "{x} if below {k}, otherwise {y}; {x} when under {k}, or else {y}"),
)
_NUM_TESTS = 4
LIMITS = Limits(cpu_seconds=1, memory_mb=256)
_ORDINALS = {2: "first", 3: "second", 4: "last"}
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_NUMBERS = {str(digit): name for digit, name in enumerate(_DIGIT_NAMES)}
_SOURCE = "generated"


def micro_tasks(size: int, seed: int = 0) -> list[Task]:
    """Generates tasks, each from a program of its own."""
    return list(islice(_endless_tasks(random.Random(seed)), size))


def spaced(task: Task) -> Task:
    """Puts a blank line between a task's statements, so that a change to each is a span of its own."""

    def space(files: dict[str, str]) -> dict[str, str]:
        return {path: re.sub(r"(?<!:)\n(?=.)", "\n\n", text) for path, text in files.items()}

    return task.model_copy(update={"files": space(task.files), "reference": space(task.reference or {})})


def _passes(task: Task, source: str) -> bool:
    """Whether a mutant of one of these programs passes the task's tests."""
    assert isinstance(task.tests, AssertTests)
    try:
        exec("\n".join([source, *task.tests.cases]), {})
    except (AssertionError, ArithmeticError):
        return False
    return True


def _endless_tasks(rng: random.Random, bug_counts: tuple[int, ...] = (1, 1, 2, 2, 3)) -> Iterator[Task]:
    seen: set[str] = set()
    numbers = count()
    while True:
        source, description = _program(rng)
        if source in seen:
            continue
        seen.add(source)
        inputs = [_arguments(rng) for _ in range(_NUM_TESTS)]
        expected = results_of(source, inputs)
        bugs = _choose_bugs(source, rng, bug_counts)
        trials = [[bug] for bug in bugs] + ([bugs] if len(bugs) > 1 else [])  # Tests must catch each, and all together.
        if all(results_of(mutate(source, trial), inputs) != expected for trial in trials) and len(set(expected)) > 1:
            cases = tuple(f"assert f{args} == {result}" for args, result in zip(inputs, expected, strict=True))
            yield Task(
                id=f"micro/{next(numbers)}",
                description=description,
                files={"main.py": mutate(source, bugs)},
                reference={"main.py": source},
                tests=AssertTests(cases=cases),
                limits=LIMITS,
            )


def _program(rng: random.Random) -> tuple[str, str]:
    """Generates source and its description. Each line uses the previous result, so that every line matters."""
    known = ["b", "a"]
    lines, sentences = ["def f(a, b, s):"], []
    for name in ["p", "q", None]:
        expression, phrases = rng.choice(STEPS)
        slots = {"x": known[-1], "y": rng.choice(known[:-1]), "k": rng.randint(2, 8), "s": "s"}
        code, phrase = expression.format(**slots), rng.choice(phrases.split("; ")).format(**slots)
        lines.append(f"    {name} = {code}" if name else f"    return {code}")
        sentences.append(f"{name} is {phrase}." if name else f"Return {phrase}.")
        known.append(name or "")
    return "\n".join(lines) + "\n", "\n".join(sentences)


def _arguments(rng: random.Random) -> tuple[object, ...]:
    return rng.randint(-9, 20), rng.randint(-9, 20), [rng.randint(-5, 12) for _ in range(rng.randint(2, 4))]


def _choose_bugs(source: str, rng: random.Random, counts: tuple[int, ...]) -> list[Mutation]:
    """Chooses mutations on different lines."""
    options = mutations(source)
    lines = sorted({mutation.line for mutation in options})
    chosen_lines = rng.sample(lines, rng.choice(counts))
    return [rng.choice([mutation for mutation in options if mutation.line == line]) for line in chosen_lines]


def results_of(source: str, inputs: list[tuple[object, ...]]) -> list[int]:
    """Calls a generated function in this process, which is safe because it has no loops or imports."""
    namespace: dict[str, Callable[..., int]] = {}
    exec(source, namespace)
    return [namespace["f"](*arguments) for arguments in inputs]


def feedback_tasks(size: int, seed: int = 0) -> list[Task]:
    """Generates tasks with one bug and two pieces of feedback: one names the fix, the other a useless change."""
    return list(islice(_with_feedback(random.Random(seed)), size))


def _with_feedback(rng: random.Random) -> Iterator[Task]:
    """Adds feedback to tasks. Both kinds have one form, so only the description shows which is right."""
    for task in _endless_tasks(rng, bug_counts=(1,)):
        code, reference = task.files["main.py"], (task.reference or {})["main.py"]
        changes = {mutate(code, [change]): change for change in mutations(code) if _is_unambiguous(code, change)}
        futile = [edited for edited in changes if not _passes(task, edited)]
        if reference in changes and futile:
            wrong = rng.choice(futile)
            feedback = (
                Feedback(text=_advice(code, changes[reference]), correct=True, source=_SOURCE),
                Feedback(text=_advice(code, changes[wrong]), correct=False, repair={"main.py": wrong}, source=_SOURCE),
            )
            yield task.model_copy(update={"feedback": feedback})


def _is_unambiguous(code: str, change: Mutation) -> bool:
    """Whether the text that a mutation replaces occurs only once in its line."""
    return code.splitlines()[change.line - 1].count(code[change.start : change.end]) == 1


def _advice(code: str, change: Mutation) -> str:
    """Words a change on three lines. A tokenizer trained on these makes a token of each line, not of the whole."""
    new, old = (_NUMBERS.get(text, text) for text in (change.text, code[change.start : change.end]))
    return f"Use {new}\nin the {_ORDINALS[change.line]} step\nin place of {old}"
