"""Reads the benchmarks of small functions that are published as tables: HumanEvalFix, MBPP and QuixBugs."""

import ast
import re

from repairgym.tasks.analysis.syntax import parse_module
from repairgym.tasks.readers.row import PublishedRow, with_line_end
from repairgym.tasks.task import AssertTests, Language, Limits, Task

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
    test_imports: tuple[str, ...] = ()

    def task(self) -> Task:
        files = {"main.py": with_line_end(self.code)}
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
