"""A repair task: buggy code, and the tests that judge a repair."""

import ast
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from repairgym.tasks.schema import Record

MAX_TASK_BYTES = 64 << 20


def check_path(path: str) -> str:
    """The path in normal form. Raises ValueError unless it names a file inside the task's folder."""
    pure = PurePosixPath(path)
    if pure.is_absolute() or ".." in pure.parts or not pure.parts or not path.isprintable():
        raise ValueError(f"the path {path!r} is not inside the task's folder")
    if len(path) > 1024 or any(len(part.encode()) > 255 for part in pure.parts):
        raise ValueError(f"the path {path[:60]!r}... is too long")
    return str(pure)


RelativePath = Annotated[str, AfterValidator(check_path)]
Identifier = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Language = Literal["python"]


class Limits(Record):
    """What one test may use."""

    cpu_seconds: float = Field(10, gt=0, le=7200)
    wall_seconds: float | None = Field(None, gt=0, le=36000)
    """By default four times the CPU limit and two seconds more, so that a busy machine fails nothing."""
    memory_mb: int = Field(1024, ge=16)
    output_mb: float = Field(8, gt=0, le=64)
    disk_mb: int = Field(256, ge=1)
    processes: int = Field(128, ge=1, le=1024)
    """Processes and threads together."""


class StdioCase(Record):
    input: str = ""
    output: str


class StdioTests(Record):
    kind: Literal["stdio"] = "stdio"
    cases: tuple[StdioCase, ...] = Field(min_length=1)
    compare: Literal["lines", "exact", "float"] = "lines"
    tolerance: float = Field(1e-6, ge=0)
    """Absolute or relative, for `compare: float`."""


class AssertTests(Record):
    kind: Literal["asserts"] = "asserts"
    cases: tuple[str, ...] = Field(min_length=1)
    prelude: str = ""
    """Source that runs before the task's code, such as common imports."""
    setup: str = ""
    """Source that runs after the task's code and before each case."""


Tests = Annotated[StdioTests | AssertTests, Field(discriminator="kind")]


class Task(Record):
    version: Literal[1] = 1
    id: Identifier
    language: Language = "python"
    description: str = ""
    files: dict[RelativePath, str] = Field(default_factory=dict)
    reference: dict[RelativePath, str] | None = None
    """The new text of each file that a correct repair changes."""
    tests: Tests
    limits: Limits = Limits()
    entry: RelativePath | None = None
    """The file to run or load, where there are several and none is called `main`."""
    program: Identifier | None = None
    """Tasks made from one program share this name, and are never split between training and held-out sets."""

    @property
    def family(self) -> str:
        return self.program or self.id

    @property
    def entry_path(self) -> str:
        if self.entry is not None:
            return self.entry
        mains = [path for path in self.files if PurePosixPath(path).stem.lower() == "main"]
        return (mains or list(self.files))[0]

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if not self.files:
            raise ValueError("files: a task needs at least one file")
        if self.entry is not None and self.entry not in self.files:
            raise ValueError(f"entry: {self.entry!r} is not one of the task's files")
        if len(self.files) > 1 and self.entry is None and PurePosixPath(self.entry_path).stem.lower() != "main":
            raise ValueError("entry: there are several files and none is called main, so name the one to run")
        if isinstance(self.tests, AssertTests):
            for number, case in enumerate(self.tests.cases):
                if problem := _idle_case(case, self.language):
                    raise ValueError(f"tests.cases.{number}: {problem}")
        return self


def _idle_case(case: str, language: Language) -> str | None:
    """Why this case would pass without testing anything, if it would."""
    if not case.strip():
        return "the case is empty"
    if language != "python" or "def " not in case:
        return None
    try:
        tree = ast.parse(case)
    except SyntaxError:
        return None  # It fails in the sandbox, whose Python may be newer than ours.
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith(("check", "test")) and node.name not in used:
            return f"the case defines {node.name}() and never calls it"
    return None
