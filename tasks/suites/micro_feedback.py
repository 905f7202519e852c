"""Micro tasks with one bug, and generated feedback that names one change: the right one, or one that does not help."""

import random
from collections.abc import Iterator
from itertools import islice

from repairgym.tasks.mutations import Mutation, mutate, mutations
from repairgym.tasks.suites.micro import endless_tasks, passes
from repairgym.tasks.task import Feedback, Task

_STEPS = {2: "first", 3: "second", 4: "last"}
_NUMBERS = dict(
    zip("0123456789", ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"), strict=True)
)
_SOURCE = "generated"


def feedback_tasks(size: int, seed: int = 0) -> list[Task]:
    return list(islice(_tasks(random.Random(seed)), size))


def _tasks(rng: random.Random) -> Iterator[Task]:
    """Both kinds of feedback have one form, so only the description shows which is right."""
    for task in endless_tasks(rng, bug_counts=(1,)):
        code, reference = task.files["main.py"], (task.reference or {})["main.py"]
        changes = {mutate(code, [change]): change for change in mutations(code) if _is_plain(code, change)}
        futile = [edited for edited in changes if not passes(task, edited)]
        if reference in changes and futile:
            wrong = rng.choice(futile)
            feedback = (
                Feedback(text=_say(code, changes[reference]), correct=True, source=_SOURCE),
                Feedback(text=_say(code, changes[wrong]), correct=False, repair={"main.py": wrong}, source=_SOURCE),
            )
            yield task.model_copy(update={"feedback": feedback})


def _is_plain(code: str, change: Mutation) -> bool:
    """Whether what it replaces occurs only once in its line."""
    return code.splitlines()[change.line - 1].count(code[change.start : change.end]) == 1


def _say(code: str, change: Mutation) -> str:
    """A tokenizer that is learnt from these makes a token of each line. On one line, a whole sentence would be one."""
    new, old = (_NUMBERS.get(text, text) for text in (change.text, code[change.start : change.end]))
    return f"Use {new}\nin the {_STEPS[change.line]} step\nin place of {old}"
