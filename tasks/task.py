"""A repair task: buggy code, and the tests that judge a repair."""

import ast
import re
from collections import ChainMap
from collections.abc import Mapping
from datetime import date as Date
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from repairgym.common.schema import Record
from repairgym.tasks.analysis.syntax import nodes_of, statements_of


@lru_cache(maxsize=4096)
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
Language = Literal["python", "java", "c", "cpp", "javascript"]
Line = Annotated[str, Field(min_length=1, pattern=r"^[^\x00\t\r\n]*$")]
MAIN_FILES = {"python": "main.py", "java": "Main.java", "c": "main.c", "cpp": "main.cpp", "javascript": "main.js"}
IN_JOB = "job:"
"""It begins a path in the working directory of a Ray job, which is in another place on each node."""
_MADE_ID = re.compile(r".+-[0-9a-f]{10}(/.+/bug-\d+)?")
_ALIASES = {"c++": "cpp", "js": "javascript", "ts": "typescript", "python3": "python", "py": "python", "c#": "csharp"}


def host_path(path: str) -> Path:
    return Path(path.removeprefix(IN_JOB)).expanduser().absolute()


def _language_name(name: object) -> object:
    return _ALIASES.get(name.strip().lower(), name.strip().lower()) if isinstance(name, str) else name


class Limits(Record):
    """What one test may use."""

    cpu_seconds: float = Field(default=10, gt=0, le=7200)
    wall_seconds: float | None = Field(default=None, gt=0, le=36000)
    """By default four times the CPU limit and two seconds more, so that a busy machine fails nothing."""
    memory_mb: int = Field(default=1024, ge=16)
    output_mb: float = Field(default=8, gt=0, le=64)
    disk_mb: int = Field(default=256, ge=1)
    processes: int = Field(default=128, ge=1, le=1024)
    """Processes and threads together."""

    @property
    def resolved(self) -> "Limits":
        return self.model_copy(update={"wall_seconds": self.wall_seconds or 4 * self.cpu_seconds + 2})


class _Tests(Record):
    """The settings that every kind of tests has."""

    held_back: tuple[Identifier, ...] = ()
    """Tests that count but are never shown, so that hard-coding fails: numbers of cases from 0, or tests' ids."""


class StdioCase(Record):
    """An input to a program, and the output that it should print."""

    input: str = ""
    output: str


class StdioTests(_Tests):
    """Tests that give a program standard input, and compare what it prints."""

    kind: Literal["stdio"] = "stdio"
    cases: tuple[StdioCase, ...] = Field(min_length=1)
    compare: Literal["lines", "exact", "tokens", "float"] = "lines"
    tolerance: float = Field(default=1e-6, ge=0)
    """Absolute or relative, for `compare: float`."""


class AssertTests(_Tests):
    """Tests that are snippets of code, each run after the task's own."""

    kind: Literal["asserts"] = "asserts"
    cases: tuple[str, ...] = Field(min_length=1)
    prelude: str = ""
    """Source that runs before the task's code, such as common imports."""
    setup: str = ""
    """Source that runs after the task's code and before each case."""


class SuiteTests(_Tests):
    """Tests that a framework runs and names. A repair cannot change their files."""

    files: dict[RelativePath, str] = Field(default_factory=dict)
    patch: str | None = None
    """A diff that adds tests to the repository."""
    fail_to_pass: tuple[str, ...] = ()
    pass_to_pass: tuple[str, ...] = ()
    """Tests that must not start to fail, but may be skipped. With neither list, every test must pass."""
    env: dict[Annotated[str, Field(pattern=r"^\w+$")], Line] = Field(default_factory=dict)
    build: str = ""
    """Bash that runs on each repair, before `pytest` or `command` tests. The tests run even if it fails."""
    whole_suite: bool | None = None
    """Whether a repair must also break no other test of the repository that passes reliably with the reference.

    By default it is true of the tasks that `tasks mine` and `tasks inject` made, which are known by their ids.
    """

    @property
    def listed(self) -> tuple[str, ...]:
        """SWE-bench's log parser took pytest's progress mark for a test, and two of its rows list that."""
        return tuple(name for name in dict.fromkeys(self.fail_to_pass + self.pass_to_pass) if name != "[100%]")


class PytestTests(SuiteTests):
    """Python tests that pytest runs."""

    kind: Literal["pytest"] = "pytest"
    options: tuple[Line, ...] = ()
    activate: str = ""
    """Bash that puts the right Python on PATH."""


class JunitTests(SuiteTests):
    """Java tests that JUnit runs."""

    kind: Literal["junit"] = "junit"
    sources: tuple[Line, ...] = (".",)
    """Folders whose Java files are all compiled."""
    test_sources: tuple[Line, ...] = ()
    """Folders from which the tests that run, and what they use, are compiled."""
    classes: tuple[Line, ...] = ()
    """Test classes to run whole, all of whose tests are then required."""
    classpath: tuple[Line, ...] = ("/usr/share/java/junit4.jar", "/usr/share/java/hamcrest-core.jar")


class CommandTests(SuiteTests):
    """Tests that any command runs, judged by its report, its log or else its exit status."""

    kind: Literal["command"] = "command"
    command: str | tuple[str, ...] = Field(min_length=1)
    """A line for `sh`, or a program and its arguments. The limits hold for all of it."""
    report: RelativePath | None = None
    """The JUnit XML file that the command writes, or a glob pattern for several."""
    log_parser: str | None = None
    """What reads its output: a parser of the `swebench` package, `r2e_gym` or `defects4j`."""
    expected: dict[str, str] | None = None
    """The status that the parser must give each test, even `FAILED`. The whole log then counts as one test."""

    @property
    def argv(self) -> tuple[str, ...]:
        return ("sh", "-c", self.command) if isinstance(self.command, str) else self.command

    @model_validator(mode="after")
    def _lists_need_names(self) -> Self:
        if self.listed and self.report is None and self.log_parser is None:
            raise ValueError("fail_to_pass and pass_to_pass need a `report` that names the tests")
        if self.expected is not None and (self.log_parser is None or self.listed):
            raise ValueError("expected: it needs a `log_parser`, and takes the place of fail_to_pass and pass_to_pass")
        return self


class HarborTests(SuiteTests):
    """The verifier of a Harbor task. A repair is the script `solve.sh`, and the state that it leaves is judged."""

    kind: Literal["harbor"] = "harbor"
    folder: Line
    """The folder that holds `test.sh`."""


Tests = Annotated[
    StdioTests | AssertTests | PytestTests | JunitTests | CommandTests | HarborTests, Field(discriminator="kind")
]


class Repository(Record):
    """The git repository that holds a task's code, and the environment that its tests need."""

    path: Line | None = None
    """A local git repository. Without one, the code is what the task's image has in /testbed."""
    commit: Line = "HEAD"
    setup: str | None = None
    """Run once by `sh`, with the network and before any repair. What it writes here or to /opt/env is kept."""
    requirements: tuple[Line, ...] = ()
    """What pip installs in a new virtual environment, which all tasks with the same list share."""
    venv: Line | None = None
    """A virtual environment of the host's, to mount read-only."""
    mounts: tuple[Line, ...] = ()
    """More of the host's folders or files, such as jars, to mount read-only at their own paths."""
    folder: Line | None = None
    """Where the code is: a folder of the git repository, or another folder of the image than /testbed."""
    patch: str | None = None
    """A diff that puts the bug in the code."""
    install: bool = False
    """Builds a Python project in place, once, with its `requirements`: its version, metadata and compiled modules."""
    shared_as: Line | None = None
    """Tasks with this value and the same `setup` share one /opt/env. What that set-up writes elsewhere is not kept."""
    setup_mounts: tuple[Line, ...] = ()
    """What `setup` sees in place of `mounts`. With these and neither `path` nor an image, it must fetch the code."""
    writable: bool = False
    """Runs as root in a new container of the task's image, all of which may be written, for builds that need that."""
    image_setup: str | None = None
    """Run once by `bash` as root, with the network and before any repair. It makes a new image from the task's."""
    dockerfile: Line | None = None
    """A Dockerfile that builds the image, from the files in its folder."""
    hidden: tuple[Line, ...] = ()
    """Paths in a `writable` image, such as its tests, that an agent's session does not have."""

    @model_validator(mode="after")
    def _has_one_environment(self) -> Self:
        if self.requirements and (self.setup or self.venv):
            raise ValueError("requirements: give these, or `setup` or `venv`, not both")
        if self.install and not self.requirements:
            raise ValueError("install: it needs `requirements`, with the project's build tools among them")
        if self.writable and (self.path or self.setup or self.requirements or self.venv or self.mounts):
            raise ValueError("writable: the code and all that it needs must be in the image")
        return self


class Feedback(Record):
    """Advice on a task's bug."""

    text: str = Field(min_length=1)
    correct: bool
    repair: dict[RelativePath, str] | None = None
    """The files that result from following it. For correct feedback, the default is the task's reference."""
    source: str = ""
    """Who wrote it, such as `model:NAME`."""


class Task(Record):
    """Buggy code, the tests that judge a repair of it, and perhaps a correct repair."""

    version: Literal[1] = 1
    id: Identifier
    language: Annotated[str, Field(pattern=r"^\w+$"), BeforeValidator(_language_name)] = "python"
    """With `command` tests, any language."""
    description: str = ""
    files: dict[RelativePath, str] = Field(default_factory=dict)
    """In a repository, these replace or add to its files."""
    reference: dict[RelativePath, str] | None = None
    """The new text of each file that a correct repair changes."""
    reference_patch: str | None = None
    """The same as a diff, in place of `reference`."""
    tests: Tests
    limits: Limits = Limits()
    entry: RelativePath | None = None
    """The file to run or load, where there are several and none is called `main`."""
    program: Identifier | None = None
    """Tasks made from one program share this name, and are never split between training and held-out sets."""
    compile_flags: tuple[Line, ...] | None = None
    """Compiler flags. They replace the default ones for C and C++, and are added to them for Java."""
    image: Line | None = None
    """A Docker image to run in."""
    repository: Repository | None = None
    context: dict[str, str] | None = None
    """The code that a prompt shows, by path, if not `files`."""
    hint: str | None = None
    """Feedback that a prompt shows."""
    feedback: tuple[Feedback, ...] = ()
    """Examples of correct and wrong feedback, on which editors and feedback models are trained."""
    date: Date | None = None
    """When the bug was reported or fixed, for a split by date."""
    weight: float = Field(default=1.0, gt=0)
    """How often training draws it, against other tasks."""
    suspects: tuple[tuple[RelativePath, int, int], ...] = ()
    """The code that its failing tests point to, likeliest first, as a path with a first and a last line."""
    described_by: str | None = None
    """What wrote the description, if RepairGym had it written: `tests` or `model:NAME`."""
    caveat: str | None = None
    """Why it is expected to fail in the sandbox, whatever the repair."""

    @property
    def has_environment(self) -> bool:
        """Whether it needs an image or a repository, which a node must prepare."""
        return self.image is not None or self.repository is not None

    @property
    def shown(self) -> dict[str, str]:
        return self.files if self.context is None else self.context

    def sources(self, tree: Mapping[str, str]) -> Mapping[str, str]:
        """Its own files, laid over the `tree` of its repository."""
        return ChainMap(self.files, tree)  # type: ignore[arg-type]

    @property
    def family(self) -> str:
        return self.program or self.id

    @property
    def needs_whole_suite(self) -> bool:
        tests = self.tests
        if not (isinstance(tests, PytestTests | CommandTests) and tests.listed and self.repository):
            return False
        if tests.whole_suite is not None:
            return tests.whole_suite
        return self.repository.path is not None and _MADE_ID.fullmatch(self.id) is not None

    @property
    def entry_path(self) -> str:
        if self.entry is not None:
            return self.entry
        if len(self.files) == 1:
            return next(iter(self.files))
        mains = [path for path in self.files if PurePosixPath(path).stem.lower() == "main"]
        return (mains or list(self.files))[0]

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if self.reference is not None and self.reference_patch is not None:
            raise ValueError("reference_patch: give this or `reference`, not both")
        if self.repository is None and not self.files:
            raise ValueError("files: a task needs at least one file, or a repository")
        if self.repository is not None:
            self._check_repository(self.repository)
        if self.language not in MAIN_FILES and not isinstance(self.tests, CommandTests | HarborTests):
            raise ValueError(f"language: {self.tests.kind} tests need one of {', '.join(MAIN_FILES)}")
        if isinstance(self.tests, SuiteTests):
            self._check_suite(self.tests)
        else:
            self._check_program()
        tests = self.tests
        names = tests.listed if isinstance(tests, SuiteTests) else tuple(map(str, range(len(tests.cases))))
        for name in tests.held_back:
            if name not in names:
                raise ValueError(f"tests.held_back: {name!r} is neither the number of a case nor a listed test")
        return self

    def _check_repository(self, repository: Repository) -> None:
        has_image = bool(self.image or repository.dockerfile)
        if not (repository.path or has_image or (repository.setup and repository.setup_mounts)):
            raise ValueError("repository: give its `path`, or the task's `image`")
        if repository.image_setup and not has_image:
            raise ValueError("repository.image_setup: it needs the task's `image`")
        if repository.writable and not isinstance(self.tests, CommandTests | HarborTests):
            raise ValueError("repository.writable: it needs `command` tests")

    def _check_suite(self, tests: SuiteTests) -> None:
        if isinstance(tests, HarborTests) and not (self.repository and self.repository.writable):
            raise ValueError("tests.kind: harbor tests need a `writable` repository")
        if tests.whole_suite and not self.needs_whole_suite:
            raise ValueError("tests.whole_suite: it needs a repository, and listed `pytest` or `command` tests")
        needed = {PytestTests: "python", JunitTests: "java"}.get(type(tests))
        if needed not in (None, self.language):
            raise ValueError(f"language: {self.tests.kind} tests need {needed}")
        has_classes = isinstance(tests, JunitTests) and tests.classes
        if needed and not (tests.files or tests.patch or tests.listed or has_classes):
            raise ValueError("tests: give the tests' `files`, or list them in `fail_to_pass`")

    def _check_program(self) -> None:
        if self.repository is not None:
            raise ValueError("tests.kind: a repository's tests are pytest, junit or command")
        if self.entry is not None and self.entry not in self.files:
            raise ValueError(f"entry: {self.entry!r} is not one of the task's files")
        if len(self.files) > 1 and self.entry is None and PurePosixPath(self.entry_path).stem.lower() != "main":
            raise ValueError("entry: there are several files and none is called main, so name the one to run")
        if isinstance(self.tests, AssertTests):
            for number, case in enumerate(self.tests.cases):
                problem = _why_vacuous(case, self.language)
                if problem:
                    raise ValueError(f"tests.cases.{number}: {problem}")


def _why_vacuous(case: str, language: str) -> str | None:
    """Why this case would pass without testing anything, if it would."""
    if not case.strip():
        return "the case is empty"
    if language != "python" or ("def " not in case and "__main__" not in case):
        return None
    statements = statements_of(case)
    used = {node.id for node in nodes_of(*statements) if isinstance(node, ast.Name)}
    for node in statements:
        if isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test):
            return "a case does not run as __main__, so what it guards with that would be skipped"
        if isinstance(node, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in node.bases):
            return f"nothing would judge the tests of {node.name}; use the kind `pytest`"
        if isinstance(node, ast.FunctionDef) and node.name.startswith(("check", "test")) and node.name not in used:
            return f"the case defines {node.name}() and never calls it"
    return None
