"""Joins small programs into modules with several independent bugs, which one reply may mend in part."""

import ast
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from repairgym.common import InputError
from repairgym.tasks.analysis.syntax import parse_module
from repairgym.tasks.making.inject import Injection
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import MAIN_FILES, AssertTests, Task
from repairgym.tasks.verdict import Grader, Submission

_PATH = MAIN_FILES["python"]
Bugs = Sequence[Task]
"""The tasks that were made from one program."""


def join_bugs(injection: Injection, grader: Grader, size: int, per_module: int, seed: int = 0) -> Injection:
    """Makes modules of `size` programs, of which from one to all have a bug.

    Each program is in one module only, so a split by module is also a split by program.
    """
    by_program = defaultdict(list)
    for task in injection.tasks:
        by_program[task.family].append(_joinable(task))
    rng, programs, skipped = random.Random(seed), list(by_program.values()), Counter(injection.skipped)
    rng.shuffle(programs)
    groups = list(_without_shared_names(programs, size))
    skipped["programs that fill no module"] += len(programs) - size * len(groups)
    variants = (_module(group, rng) for group in groups for _ in range(per_module))
    tasks = list({task.id: task for task in variants}.values())
    runs = [Submission(task, Patch.from_files(files)) for task in tasks for files in (task.reference or {}, task.files)]
    statuses = [verdict.or_raise(run.task).status for run, verdict in zip(runs, grader.grade(runs), strict=True)]
    outcomes = zip(tasks, statuses[::2], statuses[1::2], strict=True)
    sound = [task for task, repaired, buggy in outcomes if (repaired, buggy) == ("passed", "failed")]
    skipped["modules whose programs disturb each other"] += len(tasks) - len(sound)
    return Injection(sound, +skipped)


def _joinable(task: Task) -> Task:
    if not isinstance(task.tests, AssertTests) or len(task.files) != 1:
        raise InputError(f"{task.family} cannot be joined: a program must be one file, with tests of the kind asserts")
    return task


def _without_shared_names(programs: Sequence[Bugs], size: int) -> Iterator[list[Bugs]]:
    """Puts each program in the first unfilled module that defines none of its names, and yields the full ones."""
    unfilled: list[tuple[list[Bugs], set[str]]] = []
    for bugs in programs:
        names = _defined_names(_source(bugs[0], is_buggy=False))
        module = next((each for each in unfilled if not each[1] & names), None)
        if module is None:
            module = [], set()
            unfilled.append(module)
        module[0].append(bugs)
        module[1].update(names)
        if len(module[0]) == size:
            unfilled.remove(module)
            yield module[0]


def _defined_names(source: str) -> set[str]:
    body = parse_module(source).body
    targets = (target for node in body if isinstance(node, ast.Assign) for target in node.targets)
    assigned = {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return assigned | {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def _source(task: Task, *, is_buggy: bool) -> str:
    [text] = (task.files if is_buggy else task.reference or {}).values()
    return text.rstrip("\n") + "\n"


def _module(group: Sequence[Bugs], rng: random.Random) -> Task:
    parts = [rng.choice(bugs) for bugs in group]
    broken = {task.id for task in rng.sample(parts, rng.randint(1, len(parts)))}
    tests = [task.tests for task in parts if isinstance(task.tests, AssertTests)]
    cases = [
        ("\n".join(filter(None, [own.setup, case])), str(number) in own.held_back)
        for own in tests
        for number, case in enumerate(own.cases)
    ]
    return Task(
        id="+".join(task.id if task.id in broken else task.family for task in parts),
        program="+".join(task.family for task in parts),
        description="\n".join(task.description.strip() for task in parts),
        files={_PATH: "\n".join(_source(task, is_buggy=task.id in broken) for task in parts)},
        reference={_PATH: "\n".join(_source(task, is_buggy=False) for task in parts)},
        tests=AssertTests(
            cases=tuple(case for case, _ in cases),
            prelude="\n".join(dict.fromkeys(own.prelude for own in tests if own.prelude)),
            held_back=tuple(str(number) for number, (_, is_held_back) in enumerate(cases) if is_held_back),
        ),
        limits=max((task.limits for task in parts), key=lambda limits: limits.cpu_seconds),
    )
