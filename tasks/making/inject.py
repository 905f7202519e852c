"""Makes repair tasks from correct programs."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from repairgym.common import InputError, as_input_error
from repairgym.tasks.making.mutations import mutate, mutations
from repairgym.tasks.patches.diffs import reference_of
from repairgym.tasks.patches.patch import Patch, PatchError
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Grader, Submission, Verdict

NUM_ROUNDS = 4
"""How many times a program gets new mutants in place of those that were no use."""


@dataclass(frozen=True)
class Injection:
    """The tasks that were made, and how many programs and mutants were skipped for each reason."""

    tasks: list[Task]
    skipped: Counter[str]

    def describe(self) -> str:
        programs = len({task.family for task in self.tasks})
        reasons = "".join(f"; left out {count} {reason}" for reason, count in self.skipped.items())
        return f"{len(self.tasks)} tasks from {programs} programs{reasons}"


def inject_bugs(programs: Sequence[Task], grader: Grader, per_program: int, seed: int = 0) -> Injection:
    """Mutates each task's reference, or else its files, and keeps the mutants on which a test fails."""
    skipped: Counter[str] = Counter()
    correct = [_repaired(task) for task in programs]
    sound = []
    for task, verdict in zip(correct, _grade(grader, correct), strict=True):
        if task.language != "python":
            skipped["programs not in Python"] += 1
        elif verdict.status != "passed":
            skipped["programs that fail their own tests"] += 1
        else:
            sound.append(task)
    kept, useless = failing_mutants(sound, grader, per_program, seed)
    skipped += useless
    skipped["programs with no useful mutant"] += sum(not own for own in kept)
    return Injection([task for own in kept for task in own], +skipped)


def failing_mutants(
    programs: Sequence[Task], grader: Grader, per_program: int, seed: int = 0
) -> tuple[list[list[Task]], Counter[str]]:
    """For each task, mutants of its Python files on which a test fails. It also counts why others were no use."""
    skipped: Counter[str] = Counter()
    untried = [_mutants(task, seed) for task in programs]
    kept: list[list[Task]] = [[] for _ in programs]
    for _ in range(NUM_ROUNDS):
        trials = [
            (own, mutant)
            for own, mutants in zip(kept, untried, strict=True)
            for mutant in islice(mutants, per_program - len(own))
        ]
        for (own, mutant), verdict in zip(trials, _grade(grader, [mutant for _, mutant in trials]), strict=True):
            # A bug that only hangs would cost its whole time limit at every unchanged sample.
            if all(test.status in ("passed", "failed") for test in verdict.tests) and verdict.status == "failed":
                own.append(mutant)
            else:
                reason = "mutants that no test catches" if verdict.status == "passed" else "mutants that hit a limit"
                skipped[reason] += 1
    return kept, skipped


def _repaired(task: Task) -> Task:
    if task.repository is not None:
        raise InputError(f"task {task.id} is in a repository; bugs can be injected only into a task's own files")
    return task.model_copy(update={"files": repaired_files(task), "reference_patch": None})


def repaired_files(task: Task) -> dict[str, str]:
    """A task's own files, after its reference repair if it has one."""
    with as_input_error(f"the reference of task {task.id} does not apply", PatchError):
        files = {**task.files, **(reference_of(task) or Patch()).apply(task.files)}
    return {path: text for path, text in files.items() if text is not None}


def _grade(grader: Grader, tasks: Sequence[Task]) -> Iterator[Verdict]:
    return map(Verdict.or_raise, grader.grade(Submission(task, Patch()) for task in tasks), tasks)


def _mutants(task: Task, seed: int) -> Iterator[Task]:
    try:
        options = [(path, m) for path, text in task.files.items() if path.endswith(".py") for m in mutations(text)]
    except SyntaxError:  # The sandbox's Python may be newer than ours.
        return
    numbered = list(enumerate(options))
    random.Random(f"{seed}/{task.id}").shuffle(numbered)
    for number, (path, mutation) in numbered:
        changed = {"files": {**task.files, path: mutate(task.files[path], [mutation])}}
        names = {"id": f"{task.id}/bug-{number}", "program": task.family, "reference": {path: task.files[path]}}
        yield task.model_copy(update=changed | names)
