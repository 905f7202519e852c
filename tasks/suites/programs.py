"""Short, varied, correct programs, into which the demo injects bugs.

In `programs.txt` each is a paragraph: a line of description, the code, and a last line with the calls that test it.
"""

import ast
from importlib.resources import files

from repairgym.tasks.task import AssertTests, Limits, Task


def program_tasks() -> list[Task]:
    return [_task(paragraph) for paragraph in (files(__package__) / "programs.txt").read_text().strip().split("\n\n")]


def _task(paragraph: str) -> Task:
    description, *lines, calls = paragraph.split("\n")
    source = "\n".join(lines) + "\n"
    name = lines[0].removeprefix("def ").partition("(")[0]
    cases = []
    for arguments in calls.removeprefix("? ").split(" | "):
        namespace: dict[str, object] = {}
        exec(source, namespace)  # Our own program gives the expected results.
        result = repr(eval(f"{name}({arguments})", namespace))
        ast.literal_eval(result)
        cases.append(f"assert {name}({arguments}) == {result}")
    return Task(
        id=f"programs/{name}",
        description=description,
        files={"main.py": source},
        reference={"main.py": source},
        tests=AssertTests(cases=tuple(cases)),
        limits=Limits(cpu_seconds=0.5, memory_mb=256),
    )
