"""Reads the benchmarks that are published as tables: HumanEvalFix, MBPP, QuixBugs and SWE-bench."""

import ast
import json
import re
from abc import abstractmethod
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from repairgym.tasks.syntax import parse_module
from repairgym.tasks.task import AssertTests, CommandTests, Language, Limits, PytestTests, Repository, Task

_LANGUAGES: dict[str, tuple[Language, str]] = {
    "Python": ("python", "main.py"),
    "Java": ("java", "Solution.java"),
    "CPP": ("cpp", "main.cpp"),
    "JavaScript": ("javascript", "main.js"),
}
# HumanEvalFix's official harness gives programs common imports.
_CPP_HEADERS = "stdlib.h algorithm cmath math.h numeric stdio.h vector set map queue string climits cstring iostream"
_PRELUDES = {
    "python": "import collections, copy, datetime, functools, heapq, itertools, math, re, string, sys\n"
    "from typing import *\nfrom collections import *\n",
    "cpp": "".join(f"#include <{header}>\n" for header in _CPP_HEADERS.split()) + "using namespace std;\n",
}
# These describe SWE-bench's images and evaluation scripts.
_ACTIVATE = "source /opt/miniconda3/bin/activate\nconda activate testbed"
_START, _END = ": '>>>>> Start Test Output'", ": '>>>>> End Test Output'"
_HERE_DOCUMENT = re.compile(r"<<'(EOF\w*)'\n.*?\n\1\n", re.DOTALL)
_LIMITS = Limits(cpu_seconds=1800, wall_seconds=1800, memory_mb=8192, output_mb=64, disk_mb=2048, processes=1024)
TestIds = Annotated[list[str], BeforeValidator(lambda ids: json.loads(ids) if isinstance(ids, str) else ids)]


class PublishedRow(BaseModel):
    """One row of a benchmark, which is recognised by its required fields. Other columns are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @abstractmethod
    def task(self) -> Task: ...


class HumanEvalFixRow(PublishedRow):
    """A bug from HumanEvalPack, in one of four languages. The prompt gets the docstring; the tests stay hidden."""

    task_id: str
    declaration: str
    buggy_solution: str
    canonical_solution: str
    test: str
    docstring: str = ""

    def task(self) -> Task:
        prefix = self.task_id.partition("/")[0]
        if prefix not in _LANGUAGES:
            raise ValueError(f"task_id: HumanEvalFix is supported in {', '.join(_LANGUAGES)}, not in {prefix}")
        language, path = _LANGUAGES[prefix]
        libraries = ("-lcrypto",) if "openssl/" in self.declaration else ()
        return Task(
            id=self.task_id,
            language=language,
            description=self.docstring,
            files={path: self.declaration + self.buggy_solution},
            reference={path: self.declaration + self.canonical_solution},
            tests=AssertTests(cases=(self._case(language),), prelude=_PRELUDES.get(language, "")),
            compile_flags=("-std=c++11", "-w", *libraries) if language == "cpp" else None,
        )

    def _case(self, language: Language) -> str:
        """Calls a test function that the published row only defines."""
        defined = re.search(r"^const (test\w*) = \(\)", self.test, re.MULTILINE) if language == "javascript" else None
        return f"{self.test}\n;{defined[1]}()" if defined and f"{defined[1]}()" not in self.test else self.test


class MbppRow(PublishedRow):
    """A correct program from MBPP, into which bugs can be injected."""

    task_id: str
    code: str
    test_list: list[str]
    text: str = ""
    test_setup_code: str = ""
    prompt: str = ""
    """The sanitized edition has this and `test_imports` in place of the two above."""
    test_imports: list[str] = []

    def task(self) -> Task:
        files = {"main.py": self.code.replace("\r\n", "\n").rstrip() + "\n"}
        setup = "\n".join([*self.test_imports, self.test_setup_code]).strip()
        return Task(
            id=f"mbpp/{self.task_id}",
            description=self.text or self.prompt,
            files=files,
            reference=files,
            tests=AssertTests(cases=tuple(self.test_list), setup=setup),
            limits=Limits(cpu_seconds=2),
        )


class QuixBugsRow(PublishedRow):
    """A Python program from QuixBugs, with its tests as one script."""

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
            tests=AssertTests(cases=self._cases()),
        )

    def _cases(self) -> tuple[str, ...]:
        """A plain list of assertions gives one case each. Any other script may build up state, so it stays whole."""
        try:
            statements = parse_module(self.tests).body
        except SyntaxError as error:
            raise ValueError(f"tests: {error}") from None
        if all(isinstance(statement, ast.Assert) for statement in statements):
            return tuple(ast.get_source_segment(self.tests, statement) or "" for statement in statements)
        return (self.tests,)


class SweBenchRow(PublishedRow):
    """An issue from SWE-bench or SWE-Gym, which runs in its official image."""

    instance_id: str
    repo: str
    patch: str
    test_patch: str
    problem_statement: str
    fail_to_pass: TestIds = Field(alias="FAIL_TO_PASS")
    pass_to_pass: TestIds = Field(alias="PASS_TO_PASS")
    environment_setup_commit: str | None = None
    """SWE-Gym's rows have none."""
    image: str | None = None
    eval_script: str | None = None
    log_parser: str | None = None

    def task(self) -> Task:
        owner, separator = ("swebench", "_1776_") if self.environment_setup_commit else ("xingyaoww", "_s_")
        official_image = f"{owner}/sweb.eval.x86_64.{self.instance_id.replace('__', separator)}:latest".lower()
        return Task(
            id=self.instance_id,
            description=self.problem_statement,
            image=self.image or official_image,
            repository=Repository(),
            reference_patch=self.patch,
            tests=self._tests(),
            limits=_LIMITS,
        )

    def _tests(self) -> PytestTests | CommandTests:
        shared = {"patch": self.test_patch, "fail_to_pass": self.fail_to_pass, "pass_to_pass": self.pass_to_pass}
        if self.eval_script is None:
            if not all("::" in name for name in self.fail_to_pass):
                raise ValueError("eval_script: these tests are not pytest's, so use an edition that has this column")
            return PytestTests.model_validate({**shared, "activate": _ACTIVATE})
        before, found, rest = _HERE_DOCUMENT.sub("\n", self.eval_script).partition(_START)
        if not found:
            raise ValueError("eval_script: the start of the test output is not marked")
        # We apply the patches ourselves, and a run has no network to install with.
        settings = [line for line in before.split("\n") if line.startswith(("source ", "conda ", "export "))]
        activate, command = "\n".join(dict.fromkeys(settings)), rest.partition(_END)[0].strip()
        if command.startswith("pytest ") and "\n" not in command:
            return PytestTests.model_validate({**shared, "activate": activate})
        script = f"exec 2>&1\n{activate}\ncd /testbed\n{command}"
        return CommandTests.model_validate({**shared, "command": ("bash", "-c", script), "log_parser": self.log_parser})


def task_from_fields(fields: dict[str, Any]) -> Task:
    """Reads a task in our format or a benchmark's. Raises ValueError.

    Most of a benchmark's columns are enough to choose it, so that a row that lacks one is told which.
    """

    def share(reader: type[PublishedRow]) -> float:
        required = {field.alias or name for name, field in reader.model_fields.items() if field.is_required()}
        return len(required.intersection(fields)) / len(required)

    readers: list[type[PublishedRow]] = [HumanEvalFixRow, MbppRow, QuixBugsRow, SweBenchRow]
    best = max(readers, key=share)
    is_published = "files" not in fields and share(best) > 0.5
    return best.model_validate(fields).task() if is_published else Task.model_validate(fields)
