"""QuixBugs."""

import ast

from repairgym.tasks.readers.published import PublishedRow
from repairgym.tasks.syntax import parse_module
from repairgym.tasks.task import AssertTests, Task


class QuixBugsRow(PublishedRow):
    """The Python programs, one a row, with their tests as a script."""

    name: str
    buggy_program: str
    solution: str
    tests: str
    docstring: str = ""

    def task(self) -> Task:
        path = f"{self.name}.py"
        return Task(
            id=f"quixbugs/{self.name}",
            description=self.docstring.strip().strip('"').strip(),
            files={path: self.buggy_program.rstrip() + "\n"},
            reference={path: self.solution.rstrip() + "\n"},
            tests=AssertTests(cases=_cases(self.tests)),
        )


def _cases(script: str) -> tuple[str, ...]:
    """A plain list of assertions is a case each. Any other script may build on its own state, and stays whole."""
    try:
        statements = parse_module(script).body
    except SyntaxError as error:
        raise ValueError(f"tests: {error}") from None
    if all(isinstance(statement, ast.Assert) for statement in statements):
        return tuple(ast.get_source_segment(script, statement) or "" for statement in statements)
    return (script,)
